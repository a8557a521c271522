"""The Point Cloud Library's PCD format: text, binary and LZF-compressed."""

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy import ndarray

from pointprime.errors import import_optional
from pointprime.io.cells import encode_text, split_cells
from pointprime.io.columns import (
    cast_if_lossless,
    get_storage_dtype,
    iterate_chunks,
    merge_table,
    pack_records,
    unpack_records,
)
from pointprime.io.field_names import find_field
from pointprime.io.pcd_header import PcdField, read_pcd_header
from pointprime.io.pointfile import COLOURS, Chunk, PointFile, wrap_read_errors
from pointprime.io.rows import RowFormat, read_row_runs

_COMPRESSED_SIZES = struct.Struct("<II")  # the compressed and the uncompressed size, in bytes
_MAX_LZF_RATIO = 100


def _get_record_dtype(fields: Sequence[PcdField]) -> np.dtype:
    return np.dtype(
        [
            (field.name, field.dtype, () if field.value_count == 1 else (field.value_count,))
            for field in fields
        ]
    )


class PcdFile(PointFile):
    """A copy keeps the encoding. A packed `rgb` or `rgba` field is read as three colours."""

    _name_pattern = re.compile(r"[!-~]*[!-^`-~][!-~]*")  # "_" alone is padding
    _name_rule = "ASCII characters without spaces"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._header = header = read_pcd_header(path)
        self.format = f"PCD, {header.encoding}"
        self.point_count = header.point_count
        self._dtypes = {
            field.name: field.dtype
            for field in header.fields
            if field.value_count == 1 and not field.is_padding
        }
        names = list(self._dtypes)
        packed_name = find_field("rgb", names) or find_field("rgba", names)
        self._packed_name = None
        if (
            packed_name
            and self._dtypes[packed_name].itemsize == 4
            and set(COLOURS).isdisjoint(names)
        ):
            self._packed_name = packed_name
            names = [name for name in names if name != packed_name] + list(COLOURS)
        field_names = set(names)
        opaque_names = [field.name for field in header.fields if field.name not in field_names]
        self._set_columns(names, opaque_names)

        *starts, width = accumulate((field.value_count for field in header.fields), initial=0)
        self._cell_indices = {field.name: start for field, start in zip(header.fields, starts)}
        self._row_format = RowFormat(path, None, width, width)
        self._stored_fields = [field for field in header.fields if field.value_count]
        self._check_data_size()

    def _check_data_size(self) -> None:
        data_size = self.path.stat().st_size - self._header.size
        if self._header.encoding == "ascii":  # a digit and a separator for each value, but the last
            min_size = 2 * self.point_count * self._row_format.width - 1
        elif self._header.encoding == "binary":
            min_size = self.point_count * sum(field.size for field in self._stored_fields)
        else:
            min_size = self._check_compressed_sizes()
        if data_size < min_size:
            raise self.make_count_mismatch_error(f"its {data_size:,} bytes of data are too few")

    def _check_compressed_sizes(self) -> int:
        """Return the size in bytes that the compressed data needs."""
        with self.path.open("rb") as stream:
            stream.seek(self._header.size)
            prefix = stream.read(_COMPRESSED_SIZES.size)
        if len(prefix) < _COMPRESSED_SIZES.size:
            return _COMPRESSED_SIZES.size if self.point_count else 0
        compressed_size, size = _COMPRESSED_SIZES.unpack(prefix)
        point_size = sum(field.size for field in self._stored_fields)
        if size != self.point_count * point_size:  # PCL leaves padding out of compressed data
            self._stored_fields = [field for field in self._stored_fields if not field.is_padding]
        if size != self.point_count * sum(field.size for field in self._stored_fields):
            raise self.make_count_mismatch_error(
                f"it has compressed data for {size // point_size:,}"
            )
        if size > compressed_size * _MAX_LZF_RATIO:
            raise self.make_count_mismatch_error(
                f"its {compressed_size:,} bytes of compressed data are too few"
            )
        return _COMPRESSED_SIZES.size + compressed_size

    def _import_lzf(self) -> Any:
        return import_optional("lzf", "pcd", f"{self.path}: reading compressed PCD")

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        packed_name = self._packed_name if not set(fields).isdisjoint(COLOURS) else None
        if self._header.encoding == "ascii":
            table = self._read_text([name for name in fields if name in self._dtypes], packed_name)
        else:
            table = self._read_binary()
        if packed_name:
            table |= _unpack_colours(table[packed_name], self._header.encoding == "ascii")
        return iterate_chunks(table, self._axes, fields)

    def _read_binary(self) -> dict[str, ndarray]:
        dtype = _get_record_dtype(self._stored_fields)
        data = np.memmap(self.path, np.uint8, "r")[self._header.size :]
        size = self.point_count * dtype.itemsize
        if self._header.encoding == "binary" or not self.point_count:
            surplus_count = (len(data) - size) // dtype.itemsize
            if surplus_count and data[size:].any():  # PCL pads files with zeros
                raise self.make_count_mismatch_error(
                    f"it has data for {self.point_count + surplus_count:,}"
                )
            return unpack_records(data[:size].view(dtype))
        compressed_size, _ = _COMPRESSED_SIZES.unpack_from(data.data)
        compressed = data[_COMPRESSED_SIZES.size :][:compressed_size].tobytes()
        lzf = self._import_lzf()
        try:
            buffer = lzf.decompress(compressed, size)
        except ValueError:
            buffer = None
        if buffer is None or len(buffer) != size:
            raise self.make_count_mismatch_error("its compressed data does not decode to that many")
        # Compressed data has all points' values of one field, then those of the next.
        table = {}
        offset = 0
        for field in self._stored_fields:
            table[field.name] = np.frombuffer(buffer, dtype[field.name], self.point_count, offset)
            offset += self.point_count * field.size
        return table

    def _read_text_runs(self) -> Iterator[tuple[int, list[str], bool]]:
        return read_row_runs(self.path, self._header.size, len(self._header.lines))

    def _read_text(self, fields: Sequence[str], packed_name: str | None) -> dict[str, ndarray]:
        names = list(dict.fromkeys([*self._axes, *fields, *filter(None, [packed_name])]))
        indices = [self._cell_indices[name] for name in names]
        blocks = [np.empty((0, len(names)))]
        has_integer_colours = True
        for line, rows, is_data in self._read_text_runs():
            if not is_data:
                continue
            blocks.append(self._row_format.parse_rows(rows, line, indices))
            if packed_name and self._dtypes[packed_name].kind == "f" and has_integer_colours:
                cells = (split_cells(row, None)[indices[-1]] for row in rows)
                has_integer_colours = all(map(str.isdigit, cells))
        table = dict(zip(names, np.concatenate(blocks).T))
        if len(table[names[0]]) != self.point_count:
            raise self.make_count_mismatch_error(f"it has {len(table[names[0]]):,}")
        # Coordinates stay float64, as the text may have more digits than its declared type.
        table |= {name: cast_if_lossless(table[name], self._dtypes[name]) for name in fields}
        # Under TYPE F, some PCL versions print the packed integer, and others the float32 with
        # the same bits. The float may be a whole number, such as 4.2108e+06, so the notation
        # decides, and not the value.
        if packed_name and not has_integer_colours:
            with np.errstate(over="ignore"):
                table[packed_name] = table[packed_name].astype("<f4")
        return table

    def choose_label_field(self, field: str, codes: Sequence[int]) -> str:
        name = super().choose_label_field(field, codes)
        if self._packed_name and name in COLOURS:
            raise self.make_error(
                f"--label-field {field!r} names a packed colour. Choose another name."
            )
        return name

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        self._check_writable(columns)
        dtypes = {name: values.dtype for name, values in columns.items()}
        for name in dtypes.keys() & self._dtypes.keys():
            changed_values = columns[name] if unchanged is None else columns[name][~unchanged]
            dtypes[name] = get_storage_dtype(self._dtypes[name], changed_values)
        fields = self._header.update_fields(dtypes)
        dtypes = {field.name: field.dtype for field in fields if field.name in columns}
        with target.open("wb") as stream:
            stream.write(self._header.to_bytes(fields))
            if self._header.encoding == "ascii":
                indexed_columns = [
                    (self._cell_indices.get(name), cast_if_lossless(values, dtypes[name]))
                    for name, values in columns.items()
                ]
                self._write_text(stream, indexed_columns, unchanged)
                return
            with wrap_read_errors(self.path):
                table = merge_table(self._read_binary(), columns, unchanged)
            table |= {name: table[name].astype(dtype) for name, dtype in dtypes.items()}
            if self._header.encoding == "binary":
                stream.write(pack_records(table).view(np.uint8).data)
            else:
                self._write_compressed(stream, table)

    def _write_text(
        self,
        stream: BinaryIO,
        columns: Sequence[tuple[int | None, ndarray]],
        unchanged: ndarray | None,
    ) -> None:
        point_index = 0
        for _, rows, is_data in self._read_text_runs():
            if is_data:
                text = self._row_format.write_columns(rows, point_index, columns, unchanged)
                point_index += len(rows)
            else:
                text = "".join(rows)
            stream.write(encode_text(text))

    def _write_compressed(self, stream: BinaryIO, table: Mapping[str, ndarray]) -> None:
        data = b"".join(values.tobytes() for values in table.values())
        max_size = len(data) + len(data) // 16 + 64  # LZF expands random data by under 4%
        if max_size >= 1 << 32:
            raise self.make_error(
                "its copy exceeds compressed PCD's 4 GB. Convert it to binary PCD."
            )
        compressed = self._import_lzf().compress(data, max_size) if data else b""
        stream.write(_COMPRESSED_SIZES.pack(len(compressed), len(data)))
        stream.write(compressed)


def _unpack_colours(packed: ndarray, is_text: bool) -> dict[str, ndarray]:
    """Split 32-bit ARGB values into colours. From text, float64 values are the integers."""
    is_missing = ~np.isfinite(packed) if is_text else np.zeros(len(packed), bool)
    if packed.dtype == np.float64:
        packed = (np.where(is_missing, 0, packed) % (1 << 32)).astype("<u4")
    blue, green, red, _ = np.ascontiguousarray(packed).view(np.uint8).reshape(-1, 4).T
    colours = dict(zip(COLOURS, (red, green, blue)))
    if is_missing.any():  # printing a NaN loses the bits of its colour
        return {name: np.where(is_missing, np.nan, values) for name, values in colours.items()}
    return colours
