"""PLY, text or binary. A copy keeps the header, the other elements and the other properties."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy import ndarray

from pointprime.io.cells import encode_text
from pointprime.io.column_units import find_axes
from pointprime.io.columns import cast_if_lossless, get_storage_dtype, iterate_chunks, merge_table
from pointprime.io.ply_binary import read_element, write_element
from pointprime.io.ply_header import read_ply_header
from pointprime.io.pointfile import Chunk, PointFile, wrap_read_errors
from pointprime.io.rows import RowFormat, read_row_runs


class PlyFile(PointFile):
    """The points are the element `vertex`, or else the first element with x, y and z."""

    colour_dtype = np.uint8
    _name_pattern = re.compile(r"[!-~]+")
    _name_rule = "ASCII characters without spaces"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._header = header = read_ply_header(path)
        self.format = "PLY, text" if header.is_text else "PLY, binary"
        candidates = [element for element in header.elements if element.name == "vertex"]
        candidates += [
            element for element in header.elements if len(find_axes(element.scalar_names)) == 3
        ]
        if not candidates:
            raise self.make_error("has no element with the properties x, y and z, so no points.")
        self._element = element = candidates[0]
        self.point_count = element.count
        self._set_columns(element.scalar_names, element.list_names)
        self._dtypes = {item.name: item.dtype for item in element.properties}

        data_size = path.stat().st_size - header.size
        if header.is_text:  # a digit and a separator for each value, but the last
            min_size = sum(2 * item.count * len(item.properties) for item in header.elements) - 1
        else:
            min_size = sum(item.count * item.min_row_size for item in header.elements)
        if data_size < min_size:
            raise self.make_count_mismatch_error(f"its {data_size:,} bytes of data are too few")

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        return iterate_chunks(self._read_table(fields), self._axes, fields)

    def _read_table(self, fields: Sequence[str]) -> dict[str, ndarray]:
        """Return the coordinates and at least the named `fields`."""
        if not self._header.is_text:
            table, _, _ = self._read_binary()
            return table
        names = list(dict.fromkeys([*self._axes, *fields]))
        blocks = [np.empty((0, len(names)))]
        for line, rows, row_format, indices in self._read_text_runs():
            if row_format:
                blocks.append(row_format.parse_rows(rows, line, [indices[name] for name in names]))
        # Coordinates stay float64, as the text may have more digits than its declared type.
        return {
            name: values if name in self._axes else cast_if_lossless(values, self._dtypes[name])
            for name, values in zip(names, np.concatenate(blocks).T)
        }

    def _read_binary(self) -> tuple[dict[str, ndarray], ndarray, ndarray]:
        """Return the points' columns, and the bytes of the data before and after them."""
        data = np.memmap(self.path, np.uint8, "r")[self._header.size :]
        offset = 0
        for element in self._header.elements:
            table, end = read_element(data, offset, element)
            if element is self._element:
                result = table, data[:offset], data[end:]
            offset = end
        surplus = data[offset:]
        surplus_count = len(surplus) // self._element.min_row_size
        if surplus_count and surplus.any():  # zero padding is harmless
            raise self.make_count_mismatch_error(
                f"it has data for {self.point_count + surplus_count:,}"
            )
        return result

    def _read_text_runs(self) -> Iterator[tuple[int, list[str], RowFormat | None, dict[str, int]]]:
        """Yield (line index, lines, row format, cell index by name) for all lines of the data.

        The row format is None for lines that are not points.
        """
        elements = [element for element in self._header.elements if element.properties]
        start = sum(element.count for element in elements[: elements.index(self._element)])
        end = start + self.point_count
        width = len(self._dtypes)
        row_format = RowFormat(self.path, None, width, width)
        indices = {name: index for index, name in enumerate(self._dtypes)}
        row_count = 0
        runs = read_row_runs(self.path, self._header.size, len(self._header.lines))
        for line, rows, is_data in runs:
            first, last = (min(max(bound - row_count, 0), len(rows)) for bound in (start, end))
            row_count += len(rows) if is_data else 0
            if not is_data or first == last:
                yield line, rows, None, {}
                continue
            yield line, rows[:first], None, {}
            if self._element.list_names:
                for row_line, row in enumerate(rows[first:last], line + first):
                    row_indices, width = self._locate_cells(row.split())
                    yield (
                        row_line,
                        [row],
                        replace(row_format, width=width, min_width=width),
                        row_indices,
                    )
            else:
                yield line + first, rows[first:last], row_format, indices
            yield line + last, rows[last:], None, {}
        surplus_count = row_count - sum(element.count for element in elements)
        if surplus_count:
            raise self.make_count_mismatch_error(
                f"it has rows for {max(self.point_count + surplus_count, 0):,}"
            )

    def _locate_cells(self, cells: list[str]) -> tuple[dict[str, int], int]:
        """Return the cell index of each property in a row with lists, and the row's width."""
        indices = {}
        index = 0
        for item in self._element.properties:
            indices[item.name] = index
            is_list = item.length_dtype is not None
            if is_list and index < len(cells) and re.fullmatch(r"[0-9]{1,4}", cells[index]):
                index += int(cells[index])
            index += 1
        return indices, index

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        self._check_writable(columns)
        dtypes = {}
        for name, values in columns.items():
            dtype = values.dtype
            if name in self._dtypes:
                changed_values = values if unchanged is None else values[~unchanged]
                dtype = get_storage_dtype(self._dtypes[name], changed_values)
            is_stored_type = name in self._dtypes and dtype == self._dtypes[name]
            dtypes[name] = dtype if is_stored_type else self._header.get_supported_dtype(dtype)
        with target.open("wb") as stream:
            stream.write(self._header.to_bytes(self._element, dtypes))
            if self._header.is_text:
                typed_columns = {
                    name: cast_if_lossless(values, dtypes[name]) for name, values in columns.items()
                }
                self._write_text(stream, typed_columns, unchanged)
                return
            with wrap_read_errors(self.path):
                table, before, after = self._read_binary()
            table = merge_table(table, columns, unchanged)
            table |= {name: table[name].astype(dtype) for name, dtype in dtypes.items()}
            stream.write(before.data)
            write_element(stream, table)
            stream.write(after.data)

    def _write_text(
        self, stream: BinaryIO, columns: Mapping[str, ndarray], unchanged: ndarray | None
    ) -> None:
        point_index = 0
        for _, rows, row_format, indices in self._read_text_runs():
            if row_format:
                indexed_columns = [(indices.get(name), values) for name, values in columns.items()]
                text = row_format.write_columns(rows, point_index, indexed_columns, unchanged)
                point_index += len(rows)
            else:
                text = "".join(rows)
            stream.write(encode_text(text))
