"""Parsing and editing of rows of numbers, for text tables and for text PLY and PCD."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.errors import PointprimeError
from pointprime.io.cells import (
    is_missing,
    is_number,
    parse_number,
    read_line_blocks,
    split_cells,
    split_raw_cells,
)

_SWAP_DECIMAL_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class RowFormat:
    """The syntax of the data rows in the file at `path`."""

    path: Path
    separator: str | None  # None for any run of whitespace
    width: int  # cells per row
    min_width: int  # a row may omit the cells after these
    decimal_comma: bool = False

    def parse_rows(self, rows: list[str], first_line: int, indices: Sequence[int]) -> ndarray:
        """Return the columns at `indices` as (rows, indices) float64. A missing value is NaN.

        `first_line` is the zero-based line index of the first row, for error messages.
        """
        try:
            return self._parse_with_numpy(rows, indices)
        except ValueError:
            numbered_rows = enumerate(rows, first_line)
            return np.array([self.parse_row(row, line, indices) for line, row in numbered_rows])

    def _parse_with_numpy(self, rows: list[str], indices: Sequence[int]) -> ndarray:
        if self.decimal_comma and self.separator == ",":
            raise ValueError("only the quotes distinguish decimal commas from separators")
        if self.decimal_comma:  # a dot may separate thousands, so the swap makes it an error
            rows = [row.translate(_SWAP_DECIMAL_MARKS) for row in rows]
        numeric_indices = set(indices)
        dtype = [(str(i), "f8" if i in numeric_indices else "U1") for i in range(self.width)]
        table = np.loadtxt(rows, dtype, None, self.separator, quotechar='"', ndmin=1)
        if len(table) != len(rows):
            raise ValueError("an unpaired quote joined rows")
        return np.stack([table[str(index)] for index in indices], 1)

    def parse_row(self, row: str, line: int, indices: Sequence[int]) -> list[float]:
        """Return the numbers at `indices` of the row at the zero-based `line`."""
        cells = split_cells(row, self.separator)
        if len(cells) < self.min_width or any(cells[self.width :]):
            raise PointprimeError(
                f"{self.path}, line {line + 1}: has {len(cells)} columns, but {self.width} are "
                f"expected: {row.strip()[:80]!r}. Correct or remove the row."
            )
        return [self._parse_cell(cells[i], line) if i < len(cells) else np.nan for i in indices]

    def _parse_cell(self, cell: str, line: int) -> float:
        other_mark = "." if self.decimal_comma else ","
        if is_number(cell) and other_mark not in cell:
            return parse_number(cell)
        if is_missing(cell):
            return np.nan
        raise PointprimeError(
            f"{self.path}, line {line + 1}: has {cell[:40]!r} where a number is expected. Write "
            "numbers with one kind of decimal mark, and no units or thousands separators."
        )

    def quote_cell(self, text: str) -> str:
        """Quote `text` if it would otherwise not be read back as one cell."""
        if '"' in text or (self.separator or " ") in text:
            return '"' + text.replace('"', '""') + '"'
        return text

    def format_cells(self, values: ndarray) -> list[str]:
        """Return the shortest text of each value that reads back exactly."""
        if values.dtype.kind != "f":
            return list(map(cache("{:d}".format), values.tolist()))
        cells = values.astype(str).tolist()
        if self.decimal_comma:
            return [self.quote_cell(cell.replace(".", ",")) for cell in cells]
        return cells

    def write_columns(
        self,
        rows: list[str],
        start: int,
        columns: Sequence[tuple[int | None, ndarray]],
        unchanged: ndarray | None,
    ) -> str:
        """Return the text of `rows`, which begin at point `start`, with `columns` written.

        Each column is a cell index, or None to append it, and one value for each of the file's
        points. Points in the mask `unchanged` keep their cells, but do get the appended ones.
        """
        points = slice(start, start + len(rows))
        replaced: dict[int, list[str | None]] = {}
        appended = []
        for index, values in columns:
            cells = self.format_cells(values[points])
            if index is None:
                appended.append(cells)
                continue
            replaced[index] = list(cells)
            for row_index in () if unchanged is None else np.flatnonzero(unchanged[points]):
                replaced[index][row_index] = None
        return self.edit_rows(rows, replaced, appended)

    def edit_rows(
        self,
        rows: list[str],
        replaced: Mapping[int, Sequence[str | None]],
        appended: Sequence[Sequence[str]],
    ) -> str:
        """Replace and append cells, and keep every other character. None keeps a cell."""
        bodies = list(map(str.rstrip, rows, repeat("\r\n")))
        endings = list(map(str.removeprefix, rows, bodies))
        for index, cells in replaced.items():
            bodies = self._replace_column(bodies, index, cells)
        if appended and self.separator:
            separator_counts = set(map(str.count, bodies, repeat(self.separator)))
            if separator_counts != {self.width - 1} or '"' in "".join(bodies):
                bodies = list(map(self._fit_to_width, bodies))
        elif appended and self.min_width < self.width:
            bodies = list(map(self._fit_to_width, bodies))
        if appended:
            bodies = list(map((self.separator or " ").join, zip(bodies, *appended)))
        return "".join(map(operator.add, bodies, endings))

    def _fit_to_width(self, body: str) -> str:
        """Add or remove empty cells at the end, so that an appended cell is in its column."""
        cells = split_raw_cells(body, self.separator)
        if not self.separator:
            return body + ' ""' * (self.width - len(cells))
        return self.separator.join(cells[: self.width] + [""] * (self.width - len(cells)))

    def _replace_column(
        self, bodies: list[str], index: int, cells: Sequence[str | None]
    ) -> list[str]:
        """Use one regular expression for all rows, unless some are quoted or too short."""
        text = "\n".join(bodies) + "\n"
        if self.separator:
            cell = rf"[^{re.escape(self.separator)}\n]*+"
            prefix = (cell + re.escape(self.separator)) * index
        else:
            cell = r"\S++"
            prefix = r"[^\S\n]*+" + r"\S++[^\S\n]++" * index
        parts = [] if '"' in text else re.split(rf"(?m)^({prefix})({cell})(.*\n)", text)
        if len(parts) != 4 * len(bodies) + 1:
            return list(map(self._replace_cell, bodies, repeat(index), cells))
        if None in cells:
            cells = [stored if new is None else new for stored, new in zip(parts[2::4], cells)]
        parts[2::4] = cells
        return "".join(parts).split("\n")[:-1]

    def _replace_cell(self, body: str, index: int, cell: str | None) -> str:
        if cell is None:
            return body
        cells = split_raw_cells(body, self.separator)
        if index >= len(cells):
            return self._replace_cell(self._fit_to_width(body), index, cell)
        if self.separator:
            cells[index] = cell
            return self.separator.join(cells)
        cells[index] = cells[index].removesuffix(cells[index].lstrip()) + cell
        return "".join(cells) + body[len(body.rstrip()) :]


def read_row_runs(
    path: Path, offset: int, first_line: int
) -> Iterator[tuple[int, list[str], bool]]:
    """Yield (line index, lines, is_data) for runs of non-blank and of blank lines after `offset`.

    `first_line` is the zero-based index of the line at the byte `offset`.
    """
    for lines in read_line_blocks(path, offset):
        start = 0
        contents = list(map(str.strip, lines, repeat(" \t\r\n\0\x1a")))
        blank_indices = [] if all(contents) else [i for i, text in enumerate(contents) if not text]
        for end in (*blank_indices, len(lines)):
            if start < end:
                yield first_line + start, lines[start:end], True
            if end < len(lines):
                yield first_line + end, [lines[end]], False
            start = end + 1
        first_line += len(lines)
