"""Points as rows of text: XYZ, PTS, CSV and similar formats."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Literal

import numpy as np
from numpy import ndarray

from pointprime.io.cells import BOM, encode_text, join_records, read_line_blocks, split_cells
from pointprime.io.pointfile import Chunk, PointFile, wrap_read_errors
from pointprime.io.table import read_point_table
from pointprime.io.table_layout import is_data_row, parse_count_line
from pointprime.io.units import StatedUnits

_LINES_PER_CHUNK = 200_000
_SUMMARY_LABEL = re.compile(
    r"\W*(grand |sub)?(totals?|sum|summe|gesamt|mean|average|min(imum)?|max(imum)?|count)\W*",
    re.IGNORECASE,
)

_RecordKind = Literal["point", "header", "count", "other"]


class TextFile(PointFile):
    format = "text"
    _name_pattern = re.compile(r"[^-=+@#\s](.*\S)?")  # spreadsheets run a cell that starts with =
    _name_rule = "printable characters that starts with a letter"

    def __init__(self, path: Path, columns: Sequence[str] | None = None) -> None:
        super().__init__(path)
        table = read_point_table(path, columns)
        self._layout = layout = table.layout
        self._row_format = table.row_format
        self._names = table.names
        text_names = set(table.text_names)
        numeric_names = [name for name in table.names if name and name not in text_names]
        self._set_columns(numeric_names, table.text_names)
        self._axis_indices = [self._names.index(axis) for axis in self._axes]
        self._header = layout.records.get(layout.header_line, "").strip()

        horizontal = self.units.horizontal or layout.units.horizontal
        vertical = self.units.vertical or layout.units.vertical
        self.units = StatedUnits(horizontal, vertical)

        # In PTS a count line starts each scan. CloudCompare writes one below the header.
        self._is_pts = path.suffix.lower() == ".pts"
        self._count_line = min(layout.rows, default=-1) if layout.names else -1

    def _classify_record(self, line: int, record: str) -> _RecordKind:
        if line == self._layout.header_line:
            return "header"
        if self._layout.names and record.strip() == self._header:  # concatenated files repeat it
            return "header"
        if self._is_pts or line == self._count_line:
            # A point number followed by empty cells is a point without coordinates.
            is_point_number = 0 not in self._axis_indices and not record.strip().isdigit()
            if parse_count_line(record) is not None and not is_point_number:
                return "count"
        if line < self._layout.first_line:
            return "other"
        is_point = is_data_row(record, self._layout.separator, self._axis_indices)
        return "point" if is_point else "other"

    def _has_only_points(self, start: int, records: list[str]) -> bool:
        """A fast sufficient test, which avoids classifying each record."""
        if start <= max(self._layout.first_line, self._count_line):
            return False
        initials = set(map(itemgetter(0), records))
        if not initials.isdisjoint(' \t"'):
            initials = {record.lstrip(' \t"')[:1] for record in records}
        if not all(initial.isalnum() or initial in ("+", "-", ".") for initial in initials):
            return False
        if self._header.lstrip('"')[:1] in initials and self._header in map(str.strip, records):
            return False
        return not self._is_pts or not any(
            parse_count_line(record) is not None for record in records if "." not in record
        )

    def _read_runs(self) -> Iterator[tuple[int, list[str], _RecordKind]]:
        """Yield (line index, records, kind) for each run of records of one kind."""
        for start, records in join_records(read_line_blocks(self.path), self._layout.separator):
            if self._has_only_points(start, records):
                yield start, records, "point"
                continue
            offset = 0
            kinds = map(self._classify_record, range(start, start + len(records)), records)
            for kind, run in groupby(kinds):
                length = len(list(run))
                yield start + offset, records[offset : offset + length], kind
                offset += length

    @cached_property
    def point_count(self) -> int:  # type: ignore[override]
        """The number of data rows. A count line that is too low is disregarded."""
        row_count = stated_count = 0
        last_row = ""
        with wrap_read_errors(self.path):
            for _, records, kind in self._read_runs():
                if kind == "point":
                    row_count += len(records)
                    last_row = records[-1]
                elif kind == "count":
                    stated_count += sum(parse_count_line(record) or 0 for record in records)
        first_cell = next(filter(None, split_cells(last_row, self._layout.separator)), "")
        if _SUMMARY_LABEL.fullmatch(first_cell):
            raise self.make_error(
                f"its last row, {last_row.strip()[:80]!r}, is a summary and not a point. Remove it."
            )
        if stated_count > row_count:
            raise self.make_error(
                f"its header promises {stated_count:,} points, but it has {row_count:,}. If the "
                "file is truncated, copy it again. If rows were deleted, correct the count line."
            )
        return row_count

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        indices = [*self._axis_indices, *map(self._names.index, fields)]
        runs = ((start, rows) for start, rows, kind in self._read_runs() if kind == "point")
        for _, chunk_runs in groupby(runs, lambda run: run[0] // _LINES_PER_CHUNK):
            values = np.concatenate(
                [self._row_format.parse_rows(rows, start, indices) for start, rows in chunk_runs]
            )
            yield Chunk(np.ascontiguousarray(values[:, :3]), dict(zip(fields, values.T[3:])))

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        self._check_writable(columns)
        indexed_columns = [
            (self._names.index(name) if name in self.fields else None, values)
            for name, values in columns.items()
        ]
        added_names = [name for name in columns if name not in self.fields]
        bom = encode_text(BOM)
        with self.path.open("rb") as source:
            has_bom = source.read(len(bom)) == bom
        point_index = 0
        with target.open("wb") as stream:
            stream.write(bom if has_bom else b"")
            for _, records, kind in self._read_runs():
                if kind == "point":
                    text = self._row_format.write_columns(
                        records, point_index, indexed_columns, unchanged
                    )
                    point_index += len(records)
                elif kind == "header":
                    text = self._extend_headers(records, added_names)
                else:
                    text = "".join(records)
                stream.write(encode_text(text))

    def _extend_headers(self, headers: list[str], added_names: list[str]) -> str:
        header_format = replace(self._row_format, separator=self._layout.header_separator)
        if not self._layout.names and self._header.startswith("0"):  # pandas' header 0,1,2,...
            added_names = [str(header_format.width + index) for index in range(len(added_names))]
        cells = [[header_format.quote_cell(name)] * len(headers) for name in added_names]
        return header_format.edit_rows(headers, {}, cells)
