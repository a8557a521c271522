"""Detection of a text table's separator, decimal mark, header and first data row."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from pointprime.errors import PointprimeError
from pointprime.io.cells import (
    is_missing,
    is_number,
    join_records,
    read_line_blocks,
    split_cells,
    strip_filler,
)
from pointprime.io.column_units import parse_unit, parse_unit_notes
from pointprime.io.units import StatedUnits

SEPARATORS = (";", "\t", "|", ",", None)  # in order of precedence; None is any run of whitespace
SAMPLE_LINE_COUNT = 200  # lines from which the layout is detected

# A spreadsheet's error value, such as #N/A, #REF! or ####, does not start a comment.
_COMMENT_MARK = re.compile(r"//|#(?!N/A|#+[,;\t]|[A-Z/0]+[!?])")
_HEADER_NAME = re.compile(r'"[^"]*+"|[^\s(\[]++(?:\s*+[(\[][^()\[\]]*+[)\]]|\S*+)|\S++')
_COUNT_LINE = re.compile(r"\d{1,18}", re.ASCII)


@dataclass(frozen=True)
class TableLayout:
    """What the first lines of a file show. Line indices are zero-based."""

    separator: str | None
    decimal_comma: bool
    names: list[str] | None  # from the header, if one was recognised
    header_separator: str | None
    header_line: int  # -1 without a recognised header
    first_line: int  # no data row is above this line
    records: dict[int, str]  # the first records, by line index
    rows: dict[int, list[str]]  # the cells of the data rows among them
    units: StatedUnits  # from a title line such as "Units: feet"

    @property
    def width(self) -> int:
        """The most frequent number of cells in a data row, or 0 without rows."""
        widths = Counter(len(cells) for cells in self.rows.values() if len(cells) > 1)
        return widths.most_common(1)[0][0] if widths else 0


def read_sample_lines(path: Path) -> list[str]:
    """Return the first `SAMPLE_LINE_COUNT` lines."""
    return list(islice(chain.from_iterable(read_line_blocks(path)), SAMPLE_LINE_COUNT))


def has_comment_mark(record: str) -> bool:
    """Return True if `record` starts with # or //."""
    return bool(_COMMENT_MARK.match(strip_filler(record)))


def is_data_row(record: str, separator: str | None, coordinate_indices: Sequence[int]) -> bool:
    """Return False for a blank record and for a comment.

    A record that starts with a comment mark is data if the mark belongs to an identifier, such
    as `#1`, and its cells at `coordinate_indices` hold numbers.
    """
    if not has_comment_mark(record):
        return bool(strip_filler(record))
    cells = split_cells(record, separator)
    marked_index = next((index for index, cell in enumerate(cells) if cell), 0)
    is_quoted = record.lstrip().startswith('"')
    if marked_index in coordinate_indices and not is_quoted:
        return False  # a commented-out row
    if len(cells) <= max(coordinate_indices) or (separator is None and not cells[0].strip("#/")):
        return False
    # One damaged coordinate must not turn a row into a comment.
    return sum(is_number(cells[index]) for index in coordinate_indices) >= 2


def parse_count_line(record: str) -> int | None:
    """Return the point count if `record` holds only an integer, and otherwise None."""
    match = _COUNT_LINE.fullmatch(strip_filler(record))
    return int(match[0]) if match else None


def split_header(record: str, separator: str | None) -> list[str]:
    """Return the names in a header, without a comment mark. `X (US feet)` is one name."""
    text = re.sub(r'^ *("?)(?:#+|//) *', r"\1", record)
    if separator is None:
        return [name.strip('"') for name in _HEADER_NAME.findall(text)]
    return split_cells(text, separator)


def _index_records(lines: list[str], separator: str | None) -> dict[int, str]:
    runs = join_records([lines], separator)
    return {index: record for start, records in runs for index, record in enumerate(records, start)}


def _find_numeric_rows(records: dict[int, str], separator: str | None) -> dict[int, list[str]]:
    """Return the cells of the records that have three numbers, by line index."""
    rows = {index: split_cells(record, separator) for index, record in records.items()}
    rows = {index: cells for index, cells in rows.items() if sum(map(is_number, cells)) >= 3}
    unmarked_rows = {i: cells for i, cells in rows.items() if not has_comment_mark(records[i])}
    return unmarked_rows or {i: cells for i, cells in rows.items() if cells[0].strip("#/")}


def _iterate_header_candidates(
    records: dict[int, str], end_line: int, separator: str | None, width: int
) -> Iterator[tuple[int, str | None, list[str]]]:
    """Yield (line index, separator, names) above `end_line`, the nearest line first."""
    for index in reversed([index for index in records if index < end_line]):
        # numpy.savetxt writes its header as given, whatever the separator of the rows.
        for header_separator in dict.fromkeys([separator, *SEPARATORS]):
            names = split_header(records[index], header_separator)
            if len(names) >= 3 and (header_separator == separator or width in (0, len(names))):
                yield index, header_separator, names


def _merge_unit_row(names: list[str], record: str, separator: str | None) -> list[str] | None:
    """Return `names` with the units in `record`, or None if it is not a row of units."""
    cells = split_header(record, separator)
    is_placeholder_row = "-" in cells and set(cells) <= {"-", ""}  # no column has a unit
    has_units = any(map(parse_unit, cells)) and not any(map(is_number, cells))
    if not has_units and not is_placeholder_row:
        return None
    # An unknown unit is merged too, so that it is refused if its column is used.
    units = [cell.strip("()[]") if not is_missing(cell) else "" for cell in cells]
    units += [""] * len(names)
    return [f"{name} ({unit})" if name and unit else name for name, unit in zip(names, units)]


def detect_layout(path: Path, is_header: Callable[[list[str]], bool]) -> TableLayout:
    """Detect the layout. Titles and comments above the header or the first row are skipped.

    `is_header` tells whether the cells of a line are the column names that the caller needs.
    """
    lines = read_sample_lines(path)
    if any("\0" in line for line in lines):
        raise PointprimeError(f"{path}: is binary or UTF-16, not UTF-8 text. Save it as UTF-8.")
    records_by_separator = {
        separator: _index_records(lines, separator)
        for separator in SEPARATORS
        if separator is None or any(separator in line for line in lines)
    }
    rows_by_separator = {
        separator: _find_numeric_rows(records, separator)
        for separator, records in records_by_separator.items()
    }
    separator = max(rows_by_separator, key=lambda candidate: len(rows_by_separator[candidate]))
    records = records_by_separator[separator]
    numeric_rows = rows_by_separator[separator]

    # A title may have three numbers, but it has words where the typical row has numbers.
    # Of equally frequent patterns, the last is taken, as titles come first.
    patterns = Counter(tuple(map(is_number, cells)) for cells in reversed(numeric_rows.values()))
    pattern = patterns.most_common(1)[0][0] if patterns else ()
    numeric_indices = [index for index, is_numeric in enumerate(pattern) if is_numeric]
    first_line = len(lines)
    for index, record in records.items() if pattern else ():
        cells = split_cells(record, separator)
        values = [cell for cell, is_numeric in zip(cells, pattern) if is_numeric]
        values = [cell for cell in values if not is_missing(cell)]
        is_numeric_row = len(values) >= 3 and all(map(is_number, values))
        if is_numeric_row and is_data_row(record, separator, numeric_indices[:3]):
            first_line = index
            break

    candidates = _iterate_header_candidates(records, first_line, separator, len(pattern))
    header_line, header_separator, names = next(
        (candidate for candidate in candidates if is_header(candidate[2])), (-1, separator, None)
    )
    if names:
        separator = separator if pattern else header_separator
        first_line = min((index for index in records if index > header_line), default=len(lines))
        if unit_names := _merge_unit_row(names, records.get(first_line, ""), header_separator):
            names = unit_names
            first_line += 1
    rows = {
        index: split_cells(record, separator)
        for index, record in records.items()
        if index >= first_line and is_data_row(record, separator, numeric_indices[:3] or [0, 1, 2])
    }
    numbers = "".join(cell for cells in rows.values() for cell in cells if is_number(cell))
    return TableLayout(
        separator=separator,
        decimal_comma=numbers.count(",") > numbers.count("."),
        names=names,
        header_separator=header_separator,
        header_line=header_line,
        first_line=first_line,
        records=records,
        rows=rows,
        units=parse_unit_notes(lines[:first_line]),
    )
