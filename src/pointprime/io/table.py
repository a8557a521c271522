"""The columns of a text table of points, and whether a text file is such a table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pointprime.errors import PointprimeError
from pointprime.io.boxes import is_box_file
from pointprime.io.cells import is_missing, is_number, parse_number, split_cells, strip_filler
from pointprime.io.column_units import find_axes
from pointprime.io.columns import get_default_names, parse_column_option
from pointprime.io.field_names import make_unique_names
from pointprime.io.pointfile import COLOURS
from pointprime.io.rows import RowFormat
from pointprime.io.table_layout import (
    SEPARATORS,
    TableLayout,
    detect_layout,
    has_comment_mark,
    parse_count_line,
    read_sample_lines,
    split_header,
)

_COLUMNS_REMEDY = "Add a header row, or name the columns with an option such as --columns _,x,y,z."
_PTS_NAMES = ("x", "y", "z", "intensity", *COLOURS)  # Leica's order
_MALFORMED_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?\d[\d.,;'\s]*\d ?(m|ft)?")
_HEADER_SEARCH_LINES = 9  # in a file that does not open


@dataclass(frozen=True)
class PointTable:
    """The layout and the column names of a text point cloud."""

    layout: TableLayout
    row_format: RowFormat
    names: list[str]  # one for each cell of a row; "" for a column without a name
    text_names: list[str]  # those of `names` whose columns hold words


def _names_axes(names: Sequence[str]) -> bool:
    return len(find_axes(names)) == 3


def read_point_table(path: Path, columns: Sequence[str] | None = None) -> PointTable:
    """Detect the layout of the file. `columns` applies if no header names x, y and z."""
    if is_box_file(path):
        raise PointprimeError(f"{path}: is a box file. Name the point cloud that it belongs to.")
    layout = detect_layout(path, _names_axes)
    if not layout.names:
        layout = _check_unnamed_rows(path, layout, bool(columns))
    rows = _get_point_rows(layout)
    if layout.names:
        names = _check_header(path, layout.names, rows)
    elif columns:
        names = _apply_column_option(path, columns, rows, layout.width)
    else:
        names = _infer_names(path, rows, layout.width)
    names += [""] * (layout.width - len(names))

    axes = find_axes(names)
    text_names = []
    min_width = 0
    for index, name in enumerate(names):
        values = _get_values(rows, index) if name else []
        if name not in axes and not all(map(is_number, values)):
            text_names.append(name)
        elif values or name in axes:
            min_width = index + 1
    row_format = RowFormat(path, layout.separator, len(names), min_width, layout.decimal_comma)
    return PointTable(layout, row_format, names, text_names)


def _get_point_rows(layout: TableLayout) -> list[list[str]]:
    """Return the sampled rows, without count lines and repeats of the header."""
    header = layout.records.get(layout.header_line, "").strip()
    return [
        cells
        for line, cells in layout.rows.items()
        if parse_count_line(layout.records[line]) is None and layout.records[line].strip() != header
    ]


def _get_values(rows: list[list[str]], index: int) -> list[str]:
    cells = (row[index] for row in rows if index < len(row))
    return [cell for cell in cells if not is_missing(cell)]


def _strip_empty_tail(cells: list[str]) -> list[str]:
    length = max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
    return cells[:length]


def _check_header(path: Path, header: list[str], rows: list[list[str]]) -> list[str]:
    """Return unique names from a `header` that matches the width of the `rows`."""
    has_unnamed_cells = bool(rows) and all(any(row[len(header) :]) for row in rows)
    width = max(map(len, rows), default=len(header))
    if has_unnamed_cells or any(header[width:]):
        raise PointprimeError(
            f"{path}: its header names {len(_strip_empty_tail(header))} columns, and its first "
            f"row has {len(rows[0])}. Give each column one name, and use no comma both in and "
            "between numbers."
        )
    lowercase_names = [name.lower() for name in header]
    for axis in find_axes(header):
        if lowercase_names.count(axis.lower()) > 1:
            raise PointprimeError(f"{path}: has two columns named {axis!r}. Rename one.")
    return make_unique_names(header[:width])


def _check_unnamed_rows(path: Path, layout: TableLayout, has_columns: bool) -> TableLayout:
    """Refuse a file without a recognised header unless it is a table of numbers.

    Return the layout, with the line of an unrecognised header if `has_columns` replaces it.
    """
    titles = {
        line: record
        for line, record in layout.records.items()
        if line < layout.first_line and strip_filler(record) and not has_comment_mark(record)
    }
    rows = _get_point_rows(layout)
    if not _is_table(rows, len(titles), layout.separator):
        raise PointprimeError(
            f"{path}: has neither rows of numbers nor a header that names the columns x, y and z. "
            "Export one point per row, with one kind of decimal mark and no thousands separators."
        )
    # pandas writes 0,1,2,... as the header of a frame without column names.
    is_index_row = rows[0] == [str(index) for index in range(len(rows[0]))]
    if is_index_row and rows[1:] and not any(row[0].isdigit() for row in rows[1:]):
        data_rows = dict(list(layout.rows.items())[1:])
        first_line = layout.first_line + 1
        return replace(layout, header_line=layout.first_line, first_line=first_line, rows=data_rows)
    if not titles:
        return layout

    for line, title in titles.items():
        first_cell, *other_cells = split_cells(title, layout.separator) or [""]
        starts_with_coordinate = is_number(first_cell) and not first_cell.isdigit()
        if starts_with_coordinate and any(map(is_number, other_cells)):
            raise _make_line_error(path, line, title)

    # A line that is as wide as the rows is an unrecognised header or a damaged row.
    line = max(titles)
    cells = split_cells(titles[line], layout.separator)
    names = _strip_empty_tail(cells)
    if len(cells) != layout.width or parse_count_line(titles[line]) is not None:
        return layout
    is_damaged_row = any(map(is_number, cells))
    is_header = len(names) >= len(_strip_empty_tail(rows[0])) and all(names[1:])
    if is_header and has_columns and not is_damaged_row:
        return replace(layout, header_line=line)
    if is_damaged_row or (is_header and (len(names) > 3 or layout.separator or find_axes(names))):
        raise _make_line_error(path, line, titles[line])
    return layout


def _make_line_error(path: Path, line: int, record: str) -> PointprimeError:
    return PointprimeError(
        f"{path}, line {line + 1}: {record.strip()[:80]!r} is neither a row of numbers nor a "
        "header that names the columns x, y and z. Correct the line, or name the columns with "
        "--columns."
    )


def _is_table(rows: list[list[str]], title_count: int, separator: str | None) -> bool:
    """Distinguish a table without a header from prose that contains some numbers."""
    numeric_rows = [row for row in rows if sum(map(is_number, row)) >= 3]
    if not numeric_rows or 2 * len(numeric_rows) < len(rows):
        return False
    widths = [len(_strip_empty_tail(row)) for row in numeric_rows]
    if separator is None and 2 * max(map(widths.count, widths)) <= len(widths):
        return False
    word_count = sum(bool(cell) and not is_number(cell) for cell in numeric_rows[0])
    return len(numeric_rows) >= 3 or max(word_count, title_count) <= 2


def _apply_column_option(
    path: Path, columns: Sequence[str], rows: list[list[str]], width: int
) -> list[str]:
    """Empty cells after a trailing separator need no name."""
    filled_width = min(width, max(len(_strip_empty_tail(row)) for row in rows))
    column_count = len(columns) if filled_width <= len(columns) <= width else filled_width
    return parse_column_option(path, columns, column_count)


def _infer_names(path: Path, rows: list[list[str]], width: int) -> list[str]:
    """Name the numeric columns by convention, and refuse a table where that is ambiguous."""
    values = [_get_values(rows, index) for index in range(width)]
    indices = [
        index for index, cells in enumerate(values) if cells and _is_mostly(is_number, cells)
    ]
    for index in range(indices[2] if len(indices) >= 3 else width):
        if index not in indices and _is_mostly(_MALFORMED_NUMBER.fullmatch, values[index]):
            raise PointprimeError(
                f"{path}: column {index + 1} has {values[index][0][:40]!r}, which may be a "
                f"coordinate with a unit or thousands separators. Remove those. {_COLUMNS_REMEDY}"
            )
    if len(indices) < 3:
        raise PointprimeError(f"{path}: has fewer than three numeric columns. {_COLUMNS_REMEDY}")
    if len(indices) > 3 and _is_point_number(values[indices[0]], values[indices[1]]):
        raise PointprimeError(
            f"{path}: its first numeric column seems to number the points. {_COLUMNS_REMEDY}"
        )
    is_leica_pts = path.suffix.lower() == ".pts" and len(indices) == len(_PTS_NAMES)
    names = dict(zip(indices, _PTS_NAMES if is_leica_pts else get_default_names(len(indices))))
    return [names.get(index, "") for index in range(width)]


def _is_mostly(predicate: Callable[[str], object], cells: list[str]) -> bool:
    return bool(cells) and 2 * sum(bool(predicate(cell)) for cell in cells) >= len(cells)


def _is_point_number(cells: list[str], next_cells: list[str]) -> bool:
    """Return True if the column `cells` holds integers that are unlike the next coordinate."""
    first, second = (
        np.array([parse_number(cell) for cell in column if is_number(cell)])
        for column in (cells, next_cells)
    )
    if not np.isfinite(first).all() or (first != first.round()).any():
        return False
    is_monotonic = (first[1:] > first[:-1]).all() or (first[1:] < first[:-1]).all()
    if len(first) > 2 and is_monotonic:
        return True
    is_identifier = all(map(str.isdigit, cells)) or 2 < len(first) == len(np.unique(first))
    return is_identifier and bool((second < np.ceil(second)).any())


def is_point_table(path: Path) -> bool:
    """Return True if the file opens as a table of points, or is a damaged or ambiguous one.

    Notes, lists of paths, label files and box files give False.
    """
    try:
        read_point_table(path)
    except PointprimeError:
        return not is_box_file(path) and _resembles_table(path)
    except OSError:
        pass  # opening the file reports the cause
    return True


def _resembles_table(path: Path) -> bool:
    try:
        lines = read_sample_lines(path)
    except PointprimeError:
        return False
    if any("\0" in line for line in lines):
        return True
    headers = (
        split_header(line, separator)
        for line in lines[:_HEADER_SEARCH_LINES]
        for separator in SEPARATORS
    )
    if any(map(_names_axes, headers)):
        return True
    contents = [strip_filler(line) for line in lines if not has_comment_mark(line)]
    rows = [re.split(r'[\s,;|"]+', content) for content in contents if content]
    numeric_row_count = sum(sum(map(is_number, row)) >= max(3, len(row) - 4) for row in rows)
    return bool(rows) and 2 * numeric_row_count >= len(rows)
