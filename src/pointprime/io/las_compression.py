"""Compressed point data: the chunk table, and decoding through lazrs.

lazrs allocates whatever sizes a file states, and a failed allocation aborts the process. Every
size is therefore checked here first.
"""

import io
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import lazrs
import numpy as np
from numpy import ndarray

from pointprime.errors import PointprimeError
from pointprime.io.las_fields import PointLayout
from pointprime.io.las_header import LasHeader
from pointprime.io.las_laszip import MAX_CHUNK_SIZE, read_laszip_settings

_MAX_POINTS_PER_BYTE = 4096  # identical points compress to fewer than 1,000 a byte
_MAX_COUNTED_POINTS = 1_000_000  # decoded one at a time, for an error message
_FIELD_LAYERS = {
    "classification": lazrs.SELECTIVE_DECOMPRESS_CLASSIFICATION,
    "intensity": lazrs.SELECTIVE_DECOMPRESS_INTENSITY,
    "scan_angle": lazrs.SELECTIVE_DECOMPRESS_SCAN_ANGLE,
    "user_data": lazrs.SELECTIVE_DECOMPRESS_USER_DATA,
    "point_source_id": lazrs.SELECTIVE_DECOMPRESS_POINT_SOURCE_ID,
    "gps_time": lazrs.SELECTIVE_DECOMPRESS_GPS_TIME,
    "nir": lazrs.SELECTIVE_DECOMPRESS_NIR,
    **dict.fromkeys(("red", "green", "blue"), lazrs.SELECTIVE_DECOMPRESS_RGB),
}


class LazChunk(NamedTuple):
    """An entry of the chunk table."""

    point_count: int
    byte_count: int


class CompressedPoints:
    """The point data of a LAZ file.

    Attributes:
        count: The number of points.
        end_offset: The offset of the first byte after the chunk table.
    """

    def __init__(self, header: LasHeader, layout: PointLayout) -> None:
        self._header = header
        self._layout = layout
        self.settings = read_laszip_settings(header, layout)
        # Pointwise chunks of fixed size store no count, so the header's is checked by decoding.
        self._is_count_stored = self.settings.layer_count > 0 or not self.settings.has_fixed_chunks
        with header.path.open("rb") as stream:
            self._chunks, self.end_offset = self._read_chunk_table(stream)
            if self._chunks and self.settings.has_fixed_chunks:
                self._count_last_chunk(stream)
        self.count = sum(chunk.point_count for chunk in self._chunks)
        declared = header.declared_counts
        if self.count not in declared and self.count < max(declared, default=0):
            raise header.make_count_error(f"it holds {self.count:,}")
        for point_count, byte_count in self._chunks:
            if not 0 <= point_count <= byte_count * _MAX_POINTS_PER_BYTE:
                raise header.make_count_error(
                    f"a chunk of {byte_count:,} bytes is said to hold {point_count:,}"
                )

    def read_records(self, max_points: int, fields: Collection[str] | None) -> Iterator[ndarray]:
        """Yield the point records, at most `max_points` at a time.

        Only the coordinates, the flags and `fields` are sure to be decoded. None decodes all.
        """
        batch_size = min(max_points, self._layout.max_batch_size)
        selection = self._select_layers(fields)
        with self._header.path.open("rb") as stream:
            stream.seek(self._header.point_range.start + 8)
            groups = list(_group_chunks(self._chunks, batch_size))
            for group in groups:
                buffers = [self._read_chunk(stream, chunk) for chunk in group]
                entries = [
                    (data, chunk.point_count)
                    for data, chunk in zip(buffers, group)
                    if chunk.point_count
                ]
                is_unverified = group is groups[-1] and not self._is_count_stored
                if group[0].point_count > batch_size:
                    yield from self._decode_sequentially(*entries[0], batch_size, selection)
                elif entries:
                    yield self._decode_in_parallel(entries, selection, is_unverified)

    def _select_layers(self, fields: Collection[str] | None) -> int:
        if fields is None:
            return lazrs.SELECTIVE_DECOMPRESS_ALL
        selection = lazrs.SELECTIVE_DECOMPRESS_Z | lazrs.SELECTIVE_DECOMPRESS_FLAGS
        for name in fields:
            if name in self._layout.descriptors:
                selection |= lazrs.SELECTIVE_DECOMPRESS_ALL_EXTRA_BYTES
            elif not self._layout.fields[name].bit_mask:
                selection |= _FIELD_LAYERS.get(name, lazrs.SELECTIVE_DECOMPRESS_WAVEPACKET)
        return selection

    def _read_chunk_table(self, stream: BinaryIO) -> tuple[list[LazChunk], int]:
        """Return the chunks, and the offset of the first byte after the table."""
        start = self._header.point_range.start
        end = self._header.point_range.stop
        if start == end:
            return [], end
        stream.seek(start)
        table_offset = int.from_bytes(stream.read(8), "little", signed=True)
        if table_offset <= start:  # a writer that cannot seek puts the offset at the end
            stream.seek(-8, io.SEEK_END)
            table_offset = int.from_bytes(stream.read(8), "little", signed=True)
        if not start + 8 <= table_offset <= end - 8:
            raise self._header.make_count_error("its compressed data ends before the chunk table")
        data_size = table_offset - start - 8
        stream.seek(table_offset + 4)
        chunk_count = int.from_bytes(stream.read(4), "little")
        if chunk_count > data_size // self._layout.record_length + 1:
            raise self._header.make_damage_error(
                f"its chunk table lists {chunk_count:,} chunks in {data_size:,} bytes"
            )
        vlr = lazrs.LazVlr(self.settings.to_bytes())
        stream.seek(table_offset)
        table = lazrs.read_chunk_table_only(stream, vlr)
        if sum(byte_count for _, byte_count in table) > data_size:
            raise self._header.make_damage_error(
                f"its chunk table lists more than the {data_size:,} bytes of compressed data"
            )
        # The table does not state its length, but the encoding is deterministic.
        encoded = io.BytesIO()
        lazrs.write_chunk_table(encoded, table, vlr)
        chunks = [
            LazChunk(
                self.settings.chunk_size if self.settings.has_fixed_chunks else count, byte_count
            )
            for count, byte_count in table
        ]
        return chunks, min(table_offset + len(encoded.getvalue()), end)

    def _count_last_chunk(self, stream: BinaryIO) -> None:
        """Set the point count of the last chunk, which a table of fixed chunks does not give."""
        record_length = self._layout.record_length
        byte_count = self._chunks.pop().byte_count
        if byte_count < record_length:  # some writers end with an empty chunk
            return
        preceding_count = len(self._chunks) * self.settings.chunk_size
        preceding_size = sum(chunk.byte_count for chunk in self._chunks)
        stream.seek(self._header.point_range.start + 8 + preceding_size)
        if self._is_count_stored:
            stream.seek(record_length, io.SEEK_CUR)
            point_count = int.from_bytes(stream.read(4), "little")
        else:
            candidates = [
                count - preceding_count
                for count in sorted(self._header.declared_counts)
                if 0 < count - preceding_count <= self.settings.chunk_size
            ]
            if len(candidates) != 1:
                minimum = self._count_decodable_points(stream.read(byte_count))
                candidates = [count for count in candidates if count >= minimum]
                if not candidates:
                    raise self._make_count_error(preceding_count + minimum)
            point_count = candidates[0]
        self._chunks.append(LazChunk(point_count, byte_count))

    def _read_chunk(self, stream: BinaryIO, chunk: LazChunk) -> bytes:
        """Read a chunk, and check that the layers that it lists are inside it."""
        start = stream.tell()
        data = stream.read(chunk.byte_count)
        layer_count = self.settings.layer_count
        if chunk.point_count and layer_count:
            sizes_offset = self._layout.record_length + 4
            available = len(data) - sizes_offset - 4 * layer_count
            if available < 0 or available < sum(
                struct.unpack_from(f"<{layer_count}I", data, sizes_offset)
            ):
                raise self._header.make_damage_error(
                    f"its chunk at byte {start:,} is shorter than its layers"
                )
        return data

    def _decode_in_parallel(
        self, entries: list[tuple[bytes, int]], selection: int, is_last_unverified: bool
    ) -> ndarray:
        """Decode whole chunks, given as pairs of compressed data and point count."""
        records = self._allocate_records(sum(point_count for _, point_count in entries))
        if is_last_unverified:
            *entries, (data, point_count) = entries
            [records[-point_count:]] = self._decode_sequentially(
                data, point_count, point_count, selection
            )
        lazrs.decompress_points_with_chunk_table(
            b"".join(data for data, _ in entries),
            self.settings.to_bytes(),
            records[: sum(point_count for _, point_count in entries)].reshape(-1),
            [(point_count, len(data)) for data, point_count in entries],
            lazrs.DecompressionSelection(selection),
        )
        return records

    def _decode_sequentially(
        self, data: bytes, point_count: int, batch_size: int, selection: int
    ) -> Iterator[ndarray]:
        """Decode one chunk in batches, and check that `point_count` points use all its bytes."""
        decompressor = self._open_chunk(data, selection)
        try:
            for start in range(0, point_count, batch_size):
                records = self._allocate_records(min(batch_size, point_count - start))
                decompressor.decompress_many(records.reshape(-1))
                yield records
        except lazrs.LazrsError:
            is_exact = False
        else:
            is_exact = self._is_count_stored or _is_exhausted(decompressor)
        if not is_exact:
            raise self._make_count_error(
                self.count - point_count + self._count_decodable_points(data)
            )

    def _count_decodable_points(self, data: bytes) -> int:
        """Return the index, from 1, of the point that needs the last byte of a chunk.

        Points after it, if any, take less than one byte together.
        """
        decompressor = self._open_chunk(data[:-1], lazrs.SELECTIVE_DECOMPRESS_ALL)
        record = bytearray(self._layout.record_length)
        point_count = 1
        with suppress(lazrs.LazrsError):
            while point_count < _MAX_COUNTED_POINTS:
                decompressor.decompress_many(record)
                point_count += 1
        return point_count

    def _open_chunk(self, data: bytes, selection: int) -> lazrs.LasZipDecompressor:
        """Return a decompressor whose input ends where the chunk does."""
        table_offset = 8 + len(data)
        empty_table = bytes(8)  # the constructor requires a table, and decoding does not use it
        stream = io.BytesIO(b"".join([struct.pack("<q", table_offset), data, empty_table]))
        settings = self.settings._replace(chunk_size=MAX_CHUNK_SIZE)
        decompressor = lazrs.LasZipDecompressor(
            stream, settings.to_bytes(), lazrs.DecompressionSelection(selection)
        )
        stream.truncate(table_offset)
        return decompressor

    def _allocate_records(self, point_count: int) -> ndarray:
        return np.zeros((point_count, self._layout.record_length), np.uint8)

    def _make_count_error(self, decodable_count: int) -> PointprimeError:
        return self._header.make_count_error(f"its compressed data holds about {decodable_count:,}")


def _group_chunks(chunks: list[LazChunk], batch_size: int) -> Iterator[list[LazChunk]]:
    """Yield runs of chunks with at most `batch_size` points. A larger chunk is alone."""
    group: list[LazChunk] = []
    point_count = 0
    for chunk in chunks:
        if group and point_count + chunk.point_count > batch_size:
            yield group
            group = []
            point_count = 0
        group.append(chunk)
        point_count += chunk.point_count
    if group:
        yield group


def _is_exhausted(decompressor: lazrs.LasZipDecompressor) -> bool:
    try:
        decompressor.read_raw_bytes_into(bytearray(1))
    except lazrs.LazrsError:
        return True
    return False
