"""Labels in delimited text: CSV with coordinates or WKT, and CloudCompare's picking lists."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from pointprime.errors import PointprimeError
from pointprime.io.cells import (
    is_missing,
    is_number,
    join_records,
    parse_number,
    read_line_blocks,
    split_cells,
)
from pointprime.io.column_units import find_columns
from pointprime.io.field_names import ALIASES, make_unique_names, normalise_name
from pointprime.io.label_layers import parse_wkt, split_geometry
from pointprime.io.labels import (
    AttributeParser,
    Label,
    LabelError,
    Position,
    check_label_count,
    find_class_column,
    raise_label_errors,
)
from pointprime.io.table_layout import (
    SEPARATORS,
    detect_layout,
    is_data_row,
    parse_count_line,
    read_sample_lines,
    split_header,
)

_AXIS_ALIASES = [(axis, *ALIASES[axis]) for axis in "xyz"]
_WKT_ALIASES = ("wkt", "wktgeom", "geometry", "geom", "thegeom")
_DEFAULT_PICKING_NAME = re.compile(r"Point #\d+")
_HEADER_REMEDY = "Add a header row such as x,y,z,class."


class _Header(NamedTuple):
    line_index: int  # -1 if the names are inferred
    separator: str | None
    names: list[str]


def read_label_table(path: Path) -> list[Label]:
    """Return the labels of the rows that have a class. Rows are numbered as lines, from 1."""
    header = _find_header(path) or _infer_header(path)
    *axes, wkt_column = find_columns([*_AXIS_ALIASES, _WKT_ALIASES], header.names)
    attribute_names = [name for name in header.names if name not in (*axes, wkt_column)]
    parser = AttributeParser(path, attribute_names)
    _check_unique_names(path, header.names)
    axis_indices = [header.names.index(axis) for axis in axes if axis] or [0]
    labels: list[Label] = []
    errors = []
    decimal_counts = [0, 0, 0]  # spreadsheets drop trailing zeros, so the largest count applies
    for row, cells in _iterate_rows(path, header, axis_indices):
        try:
            if any(cells[len(header.names) :]):
                raise LabelError(
                    f"has {len(cells)} cells for {len(header.names)} columns. Quote cells that "
                    "contain the separator."
                )
            values = dict(zip(header.names, cells))
            label = parser.parse_attributes(row, values)
            if label and wkt_column:
                labels += split_geometry(label, parse_wkt(values.get(wkt_column, "")))
            elif label:
                texts = [values.get(axis, "") if axis else "" for axis in axes]
                labels.append(replace(label, position=_parse_position(texts)))
                decimal_counts = list(map(max, decimal_counts, map(_count_decimals, texts)))
        except LabelError as error:
            errors.append(f"{row}: {error}")
    raise_label_errors(path, errors)
    if wkt_column:
        return labels
    x, y, z = (0.5 * 10.0**-count for count in decimal_counts)
    return [replace(label, rounding=(x, y, z)) for label in labels]


def _find_header(path: Path) -> _Header | None:
    lines = read_sample_lines(path)
    if any("\0" in line for line in lines):
        raise PointprimeError(f"{path}: is binary or UTF-16, not UTF-8 text. Save it as UTF-8.")
    for line_index, line in enumerate(lines):
        for separator in SEPARATORS:
            names = split_header(line, separator)
            x, y, wkt = find_columns([*_AXIS_ALIASES[:2], _WKT_ALIASES], names)
            # Between spaces, any title that mentions x and y could pass for a header.
            is_complete = separator or find_class_column(names, needs_known_name=True)
            if len(names) > 1 and ((x and y) or wkt) and is_complete:
                return _Header(line_index, separator, names)
    return None


def _check_unique_names(path: Path, names: list[str]) -> None:
    keys = list(map(normalise_name, names))
    for name, key, unique_key in zip(names, keys, make_unique_names(keys)):
        if key != unique_key and key in ("x", "y", "z", "class", "file"):
            raise PointprimeError(f"{path}: has two columns named {name!r}. Remove one.")


def _infer_header(path: Path) -> _Header:
    """Without a header, the class is the last of four columns, or CloudCompare's first."""
    layout = detect_layout(path, lambda names: False)
    rows = [cells for cells in layout.rows.values() if len(cells) == 4]
    if layout.width != 4:
        raise PointprimeError(
            f"{path}: has neither a header that names x, y and class, nor four columns. "
            f"{_HEADER_REMEDY} From CloudCompare, export 'label name,x,y,z'."
        )
    first_cells = [cells[0] for cells in rows]
    may_be_first = not any(map(_has_fraction, first_cells))
    may_be_last = not any(_has_fraction(cells[3]) for cells in rows)
    may_be_first &= all(is_number(cells[3]) for cells in rows)
    may_be_last &= all(map(is_number, first_cells))
    if may_be_first == may_be_last:
        raise PointprimeError(f"{path}: it is unclear which column is the class. {_HEADER_REMEDY}")
    if may_be_last:
        return _Header(-1, layout.separator, ["x", "y", "z", "class"])
    is_index = all(map(str.isdigit, first_cells)) and len(set(first_cells)) == len(rows)
    if is_index or any(map(_DEFAULT_PICKING_NAME.fullmatch, first_cells)):
        raise PointprimeError(
            f"{path}: its first column numbers the points, and gives no classes. In CloudCompare, "
            f"rename each label to its class and export 'label name,x,y,z'. Or: {_HEADER_REMEDY}"
        )
    return _Header(-1, layout.separator, ["class", "x", "y", "z"])


def _has_fraction(cell: str) -> bool:
    return is_number(cell) and not parse_number(cell).is_integer()


def _iterate_rows(
    path: Path, header: _Header, axis_indices: list[int]
) -> Iterator[tuple[str, list[str]]]:
    """Yield the name and the cells of each row, without comments, counts and repeated headers."""
    for start, records in join_records(read_line_blocks(path), header.separator):
        check_label_count(path, start + len(records) - 1)
        for line_index, record in enumerate(records, start):
            if line_index <= header.line_index or parse_count_line(record) is not None:
                continue
            cells = split_cells(record, header.separator)
            if cells != header.names and is_data_row(record, header.separator, axis_indices):
                yield f"row {line_index + 1}", cells


def _parse_position(texts: list[str]) -> Position:
    for axis, text in zip("xyz", texts):
        is_finite = is_number(text) and math.isfinite(parse_number(text))
        if not is_finite and not (axis == "z" and is_missing(text)):
            raise LabelError(
                f"its {axis} is {text[:40]!r}. Write a number, without a unit or thousands "
                "separators."
            )
    x, y, z = (math.nan if is_missing(text) else parse_number(text) for text in texts)
    return x, y, z


def _count_decimals(text: str) -> int:
    if is_missing(text):
        return 0
    number = Decimal(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    return -int(number.as_tuple().exponent)
