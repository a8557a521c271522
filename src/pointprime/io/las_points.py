"""Uncompressed LAS point data, and the writing of point data with or without compression."""

import errno
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO

import lazrs
import numpy as np
from numpy import ndarray

from pointprime.io.las_fields import AXES, PointLayout
from pointprime.io.las_header import LasHeader
from pointprime.io.las_laszip import LaszipSettings

_BLOCK_SIZE = 1 << 20
_MAX_LEGACY_COUNT = 2**32 - 1


class UncompressedPoints:
    """The point data of a LAS file.

    Attributes:
        count: The number of points.
        end_offset: The offset of the first byte after them.
    """

    def __init__(self, header: LasHeader, layout: PointLayout) -> None:
        self._header = header
        self._layout = layout
        self.count = self._count_points()
        self.end_offset = header.point_range.start + self.count * layout.record_length

    def read_records(self, max_points: int, fields: Collection[str] | None) -> Iterator[ndarray]:
        """Yield the point records, at most `max_points` at a time, whichever `fields` are used."""
        batch_size = min(max_points, self._layout.max_batch_size)
        with self._header.path.open("rb") as stream:
            stream.seek(self._header.point_range.start)
            for start in range(0, self.count, batch_size):
                yield self._read_batch(stream, min(batch_size, self.count - start))

    def _read_batch(self, stream: BinaryIO, point_count: int) -> ndarray:
        shape = point_count, self._layout.record_length
        return np.fromfile(stream, np.uint8, shape[0] * shape[1]).reshape(shape)

    def _count_points(self) -> int:
        """Compare the header's counts with the size of the point data.

        Bytes after the declared points are further points if they make whole records and start
        with a plausible point, and other data if they do neither. Anything else is refused.
        """
        header = self._header
        point_range = header.point_range
        capacity, remainder = divmod(len(point_range), header.record_length)
        if capacity in header.declared_counts:
            return capacity
        count = max(header.declared_counts, default=0)
        if count > capacity:
            raise header.make_count_error(f"it has room for {capacity:,}")
        if count == capacity:
            return count
        surplus = range(point_range.start + count * header.record_length, point_range.stop)
        with header.path.open("rb") as stream:
            if not any(block.strip(b"\0") for block in read_blocks(stream, surplus)):
                return count
            stream.seek(surplus.start)
            is_point = not count or self._is_near_bounds(self._read_batch(stream, 1))
        if is_point and not remainder:
            return capacity
        if remainder and not is_point:
            return count
        raise header.make_count_error(f"it has data for {capacity:,}")

    def _is_near_bounds(self, records: ndarray) -> bool:
        """Allow a margin of the bounds' own extent: they may be as stale as the count."""
        maximum, minimum = self._header.values["bounds"].T
        xyz = read_coordinates(records, self._header.values)
        with np.errstate(all="ignore"):
            margin = (maximum - minimum).max()
            return bool(((minimum - margin <= xyz) & (xyz <= maximum + margin)).all())


class PointStatistics:
    """The counts and bounds that a header states, accumulated over point records."""

    def __init__(self, layout: PointLayout, header_values: ndarray) -> None:
        self._layout = layout
        self._values = header_values
        self._counts_by_return = np.zeros(16, np.int64)
        self._minimum = np.full(3, np.inf)
        self._maximum = np.full(3, -np.inf)

    def observe_batches(self, batches: Iterable[ndarray]) -> Iterator[ndarray]:
        """Yield each batch of point records, after adding it to the statistics."""
        for records in batches:
            return_numbers = self._layout.fields["return_number"].read_values(records)
            self._counts_by_return += np.bincount(return_numbers, minlength=16)
            for index, axis in enumerate(read_coordinates(records, self._values).T):
                self._minimum[index] = axis.min(initial=self._minimum[index])
                self._maximum[index] = axis.max(initial=self._maximum[index])
            yield records

    def update_header(self) -> None:
        """Store the statistics in the header values. Bounds that are right to one step stay."""
        values = self._values
        count = self._counts_by_return.sum()
        values["point_count"] = count
        values["counts_by_return"] = self._counts_by_return[1:]
        is_legacy_compatible = self._layout.format_id < 6 and count <= _MAX_LEGACY_COUNT
        if is_legacy_compatible and (values["minor_version"] < 4 or values["legacy_count"]):
            values["legacy_count"] = count
            values["legacy_counts_by_return"] = self._counts_by_return[1:6]
        else:
            values["legacy_count"] = 0
            values["legacy_counts_by_return"] = 0
        if count:
            bounds = np.column_stack([self._maximum, self._minimum])
            step = abs(values["scales"])[:, None]
            is_correct = np.isclose(values["bounds"], bounds, rtol=0, atol=step)
            values["bounds"] = np.where(is_correct, values["bounds"], bounds)


def read_coordinates(records: ndarray, header_values: ndarray) -> ndarray:
    """Return the (points, 3) float64 coordinates of point records, in the file's units."""
    integers = get_integer_coordinates(records)
    xyz = np.empty((len(records), len(AXES)))
    for index in range(len(AXES)):  # faster than broadcasting over rows of three
        scaled = integers[:, index] * header_values["scales"][index]
        np.add(scaled, header_values["offsets"][index], out=xyz[:, index])
    return xyz


def get_integer_coordinates(records: ndarray) -> ndarray:
    """Return a writable (points, 3) int32 view of X, Y and Z, which start every point format."""
    return records[:, :12].view("<i4")


def read_blocks(stream: BinaryIO, byte_range: range) -> Iterator[bytes]:
    """Yield the bytes in `byte_range` of a file, in blocks of bounded size."""
    stream.seek(byte_range.start)
    for start in byte_range[::_BLOCK_SIZE]:
        yield stream.read(min(_BLOCK_SIZE, byte_range.stop - start))


def write_records(
    output: BinaryIO, batches: Iterable[ndarray], settings: LaszipSettings | None
) -> None:
    """Append point records to `output`, compressed with `settings` unless that is None."""
    if settings is None:
        output.writelines(records.data for records in batches)
        return
    try:
        compressor = lazrs.ParLasZipCompressor(output, lazrs.LazVlr(settings.to_bytes()))
        for records in batches:
            compressor.compress_many(records.reshape(-1))
        compressor.done()
    except lazrs.LazrsError as error:  # lazrs does not pass on the OSError
        raise OSError(errno.EIO, "cannot be written. Is the disk full?", output.name) from error
    output.seek(0, 2)
