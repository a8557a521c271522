"""A copy of a LAS or LAZ file that differs from it only in the bytes that must change."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.errors import PointprimeError
from pointprime.io.las_compression import CompressedPoints
from pointprime.io.las_fields import AXES, PointLayout, is_valid_name
from pointprime.io.las_header import (
    COMPRESSION_BITS,
    COPC_USER_ID,
    EXTRA_BYTES_KEY,
    LasHeader,
    Record,
    serialize_header,
)
from pointprime.io.las_points import PointStatistics, UncompressedPoints, read_blocks, write_records
from pointprime.io.pointfile import COLOURS, wrap_read_errors

_COLOUR_FORMATS = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}  # each point format with colour inserted


class LasCopy:
    """A copy of a file with `columns` replaced or added.

    Args:
        header: The input's header.
        layout: The layout of the input's point records.
        points: The input's point data.
        columns: One (points,) array for each field name. Red, green and blue together change the
            point format to one that has colour.
        unchanged: A (points,) mask of those that keep the input's value of each replaced field.
        batch_size: The most points to convert at a time.
    """

    def __init__(
        self,
        header: LasHeader,
        layout: PointLayout,
        points: CompressedPoints | UncompressedPoints,
        columns: Mapping[str, ndarray],
        unchanged: ndarray | None,
        batch_size: int,
    ) -> None:
        self._header = header
        self._source_layout = layout
        self._points = points
        self._columns = columns
        self._batch_size = batch_size
        self._layout = self._extend_layout()
        self._masks = {
            name: ~unchanged
            for name in columns
            if unchanged is not None and self._is_replaced(name)
        }
        self._check_columns()
        self._has_new_descriptors = self._needs_new_descriptors()

    def write_file(self, target: Path) -> None:
        """Write the header, VLRs, padding, points and all that follows them to `target`."""
        header = self._header
        values = header.values.copy()
        vlrs = [vlr for vlr in header.vlrs if vlr.key[0] != COPC_USER_ID]
        if self._has_new_descriptors:
            vlrs = _replace_records(vlrs, self._layout.to_record(header.path))
        settings = None
        if isinstance(self._points, CompressedPoints):
            settings = self._points.settings.adapt_to_layout(self._layout)
            vlrs = _replace_records(vlrs, settings.to_record())
        batches = self._convert_records()
        statistics = PointStatistics(self._layout, values)
        is_miscounted = not header.declares_count(self._points.count)
        if is_miscounted:
            batches = statistics.observe_batches(batches)

        with header.path.open("rb") as source, target.open("wb") as output:
            # The header is written last, when the offsets that it holds are known.
            output.seek(len(serialize_header(values, vlrs, header.user_bytes)))
            output.writelines(read_blocks(source, header.padding))
            values["point_offset"] = output.tell()
            write_records(output, batches, settings)
            trailer_offset = output.tell()
            for byte_range in self._get_trailer_ranges():
                output.writelines(read_blocks(source, byte_range))

            values["vlr_count"] = len(vlrs)
            self._update_header(values, trailer_offset)
            if is_miscounted:
                statistics.update_header()
            if settings:
                offset = self._relocate_offset(settings.special_evlr_offset, trailer_offset)
                settings = settings._replace(special_evlr_offset=offset)
                vlrs = _replace_records(vlrs, settings.to_record())
            output.seek(0)
            output.write(serialize_header(values, vlrs, header.user_bytes))

    def _extend_layout(self) -> PointLayout:
        layout = self._source_layout
        format_id = layout.format_id
        if all(name in self._columns for name in COLOURS):
            format_id = _COLOUR_FORMATS.get(format_id, format_id)
        layout = layout.add_fields({}, format_id)
        added = {}
        for name, values in self._columns.items():
            if name in layout.fields and name not in AXES:
                continue
            if name in layout.names or not is_valid_name(name):
                raise PointprimeError(
                    f"{self._header.path}: its copy cannot take a field named {name!r}. "
                    "Choose another name."
                )
            added[name] = values.dtype
        return layout.add_fields(added, format_id)

    def _is_replaced(self, name: str) -> bool:
        """Return whether the input has this field. Its extra field `red` is not LAS colour."""
        source = self._source_layout
        is_extra = name in self._layout.descriptors
        return name in source.fields and is_extra == (name in source.descriptors)

    def _check_columns(self) -> None:
        """Refuse values that a field would alter, and extend its declared range to the rest."""
        descriptors = self._layout.descriptors
        for name, column in self._columns.items():
            field = self._layout.fields[name]
            for start in range(0, len(column), self._batch_size):
                rows = slice(start, start + self._batch_size)
                values = column[rows]
                if name in self._masks:
                    values = values[self._masks[name][rows]]
                if not field.can_store(values):
                    raise PointprimeError(
                        f"{self._header.path}: its field '{name}' cannot hold values from "
                        f"{values.min()} to {values.max()}. Write them to a new field."
                    )
                if name in descriptors and len(values):
                    descriptors[name] = descriptors[name].extend_range(field.encode_values(values))

    def _needs_new_descriptors(self) -> bool:
        """Return whether the extra bytes records must be replaced by a single valid one."""
        source = self._source_layout
        if self._layout.descriptors != source.descriptors:
            return True
        # Readers take the first record alone, and ignore it if the points have no extra bytes.
        payloads = self._header.get_payloads(EXTRA_BYTES_KEY)
        return bool(source.descriptors and payloads and not source.is_described_by(payloads[0]))

    def _convert_records(self) -> Iterator[ndarray]:
        start = 0
        with wrap_read_errors(self._header.path):
            for source_records in self._points.read_records(self._batch_size, None):
                records = self._extend_records(source_records)
                rows = slice(start, start + len(records))
                for name, column in self._columns.items():
                    mask = self._masks[name][rows] if name in self._masks else True
                    self._layout.fields[name].write_values(records, column[rows], mask)
                yield records
                start = rows.stop

    def _extend_records(self, source_records: ndarray) -> ndarray:
        """Insert zero bytes for colour, and append them for the added fields."""
        source = self._source_layout
        layout = self._layout
        if layout.record_length == source.record_length:
            return source_records
        inserted_size = layout.standard_size - source.standard_size
        split = layout.fields["red"].offset if inserted_size else source.record_length
        records = np.zeros((len(source_records), layout.record_length), np.uint8)
        records[:, :split] = source_records[:, :split]
        moved = slice(split + inserted_size, source.record_length + inserted_size)
        records[:, moved] = source_records[:, split:]
        return records

    def _is_dropped(self, evlr: Record) -> bool:
        is_superseded = self._has_new_descriptors and evlr.key == EXTRA_BYTES_KEY
        return is_superseded or evlr.key[0] == COPC_USER_ID

    def _get_trailer_ranges(self) -> list[range]:
        """Return the byte ranges to copy after the points: EVLRs, waveforms and unknown data."""
        ranges = []
        start = self._points.end_offset
        for evlr in filter(self._is_dropped, self._header.evlrs):
            ranges.append(range(start, evlr.byte_range.start))
            start = evlr.byte_range.stop
        return [*ranges, range(start, self._header.file_size)]

    def _relocate_offset(self, offset: int, trailer_offset: int) -> int:
        """Map an offset into the input's trailer to the copy. Any other is returned as it is."""
        if not self._points.end_offset <= offset < self._header.file_size:
            return offset
        preceding = (
            range(kept.start, min(kept.stop, offset)) for kept in self._get_trailer_ranges()
        )
        return trailer_offset + sum(map(len, preceding))

    def _update_header(self, values: ndarray, trailer_offset: int) -> None:
        header = self._header
        values["record_length"] = self._layout.record_length
        if self._layout.format_id != header.format_id:
            compression_bits = values["point_format"] & COMPRESSION_BITS
            values["point_format"] = compression_bits | self._layout.format_id
            values["minor_version"] = max(values["minor_version"], 2)  # the first with colour
        waveform_offset = int(values["waveform_offset"])
        values["waveform_offset"] = self._relocate_offset(waveform_offset, trailer_offset)
        if header.evlrs:
            evlr_count = sum(not self._is_dropped(evlr) for evlr in header.evlrs)
            evlr_offset = self._relocate_offset(int(values["evlr_offset"]), trailer_offset)
            values["evlr_count"] = evlr_count
            values["evlr_offset"] = evlr_offset if evlr_count else 0


def _replace_records(vlrs: list[Record], record: Record) -> list[Record]:
    """Give the first VLR with `record`'s key its payload and drop the others, or append it."""
    matches = [index for index, vlr in enumerate(vlrs) if vlr.key == record.key]
    if not matches:
        return [*vlrs, record]
    result = [vlr for vlr in vlrs if vlr.key != record.key]
    result.insert(matches[0], vlrs[matches[0]]._replace(payload=record.payload))
    return result
