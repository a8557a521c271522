"""The box file beside a cloud: `NAME.boxes.csv`."""

import csv
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.errors import PointprimeError
from pointprime.io.box_array import Boxes
from pointprime.io.cells import join_records, read_line_blocks, split_cells
from pointprime.io.column_units import RADIAN, RADIANS_PER_UNIT, find_columns, get_column_unit
from pointprime.io.field_names import ALIASES, normalise_name
from pointprime.io.pointfile import wrap_read_errors
from pointprime.io.rows import RowFormat
from pointprime.io.table_layout import TableLayout, detect_layout, is_data_row

SUFFIX = ".boxes.csv"
COLUMNS = ("x", "y", "z", "length", "width", "height", "yaw", "class")

_SUFFIX_SPELLINGS = (SUFFIX, ".boxes.CSV", ".Boxes.csv", ".Boxes.CSV", ".BOXES.CSV")
_FORMULA_PREFIXES = tuple("=+-@\t\r'")  # spreadsheets evaluate these, unless after an apostrophe
_MAX_YAW = 2 * np.pi + 0.01  # radians, with a tolerance for rounding
_MIN_DECIMALS = 4


def _get_centre_aliases(axis: str) -> tuple[str, ...]:
    """In a box file `height` is a size, so it is not an alias of z."""
    patterns = ("{}", "{}center", "{}centre", "center{}", "centre{}", "c{}", "{}c")
    point_aliases = (alias for alias in ALIASES[axis] if alias not in ("height", "h", "n", "e"))
    return *(pattern.format(axis) for pattern in patterns), *point_aliases


_COLUMN_ALIASES = (
    *map(_get_centre_aliases, "xyz"),
    ("length", "l"),
    ("width", "w"),
    ("height", "h"),
    ("yaw",),
    ("class", "classification", *ALIASES["classification"], "classname", "category"),
)


def is_box_file(path: Path) -> bool:
    """Return True if `path` ends in `.boxes.csv`, in any case."""
    return path.name.lower().endswith(SUFFIX)


def get_box_path(cloud: Path) -> Path:
    """Return the path of the box file of `cloud`. An existing suffix may be in another case."""
    paths = [cloud.with_suffix(suffix) for suffix in _SUFFIX_SPELLINGS]
    return next(filter(os.path.exists, paths), paths[0])


def read_boxes(path: Path, *, horizontal_metres: float = 1, vertical_metres: float = 1) -> Boxes:
    """Read boxes in the units of their cloud, with yaw in radians.

    `horizontal_metres` and `vertical_metres` are the cloud's metres per unit. Columns that state
    a unit are converted with them, and the others are in the cloud's units already.
    """
    with wrap_read_errors(path):
        layout = detect_layout(path, _is_box_header)
        names = layout.names or []
        box_names = _find_box_columns(path, layout)
        scales = _get_scales(path, layout, box_names[:-1], horizontal_metres, vertical_metres)
        *value_indices, class_index = indices = [names.index(name) for name in box_names]
        row_format = RowFormat(
            path, layout.separator, len(names), max(indices) + 1, layout.decimal_comma
        )
        values = []
        labels = []
        for line, row in _read_rows(path, layout, value_indices[:3]):
            numbers = row_format.parse_row(row, line, value_indices)
            box = [number * scale for number, scale in zip(numbers, scales)]
            label = split_cells(row, layout.separator)[class_index].removeprefix("'")
            if problem := _find_problem(box, label):
                raise PointprimeError(f"{path}, line {line + 1}: {problem}.")
            values.append(box)
            labels.append(label)
    return Boxes.from_arrays(values, labels)


def _is_box_header(names: list[str]) -> bool:
    return sum(map(bool, find_columns(_COLUMN_ALIASES, names))) >= 4


def _find_box_columns(path: Path, layout: TableLayout) -> list[str]:
    """Return the file's name for each of `COLUMNS`."""
    names = layout.names or []
    matches = find_columns(_COLUMN_ALIASES, names)
    location = f"{path}, line {max(layout.header_line, 0) + 1}"
    if missing := [column for column, name in zip(COLUMNS, matches) if not name]:
        raise PointprimeError(
            f"{location}: the header lacks {', '.join(missing)}. "
            f"A box file begins with the line {','.join(COLUMNS)}."
        )
    box_names = [name for name in matches if name]
    normalised_names = list(map(normalise_name, names))
    for name in box_names:
        if normalised_names.count(normalise_name(name)) > 1:
            raise PointprimeError(f"{location}: has two columns named {name!r}. Rename one.")
    return box_names


def _get_scales(
    path: Path,
    layout: TableLayout,
    names: Sequence[str],
    horizontal_metres: float,
    vertical_metres: float,
) -> list[float]:
    """Return the factor that converts each of the seven numeric columns `names`."""
    *units, yaw_unit = (get_column_unit(path, name) for name in names)
    yaw_unit = yaw_unit or RADIAN
    if yaw_unit not in RADIANS_PER_UNIT:
        raise PointprimeError(f"{path}: {names[6]!r} is an angle. State it in rad, deg or gon.")
    horizontal_default = layout.units.horizontal
    vertical_default = layout.units.vertical or horizontal_default
    defaults = [horizontal_default, horizontal_default, vertical_default] * 2
    units = [unit or default for unit, default in zip(units, defaults)]
    cloud_metres = [horizontal_metres, horizontal_metres, vertical_metres] * 2
    scales = []
    for name, unit, metres in zip(names, units, cloud_metres):
        if unit and not unit.metres:
            raise PointprimeError(f"{path}: {name!r} is a length. State it in a unit such as m.")
        scales.append(unit.metres / metres if unit and unit.metres else 1.0)
    # "length (cm), width, height" may mean that all three are in centimetres.
    for group in (range(3), range(3, 6)):
        converted = [names[index] for index in group if not math.isclose(scales[index], 1)]
        unstated = [names[index] for index in group if not units[index]]
        if converted and unstated:
            raise PointprimeError(
                f"{path}: {converted[0]!r} is not in the cloud's unit, and {unstated[0]!r} "
                "states no unit. State a unit for both."
            )
    return [*scales, RADIANS_PER_UNIT[yaw_unit]]


def _read_rows(
    path: Path, layout: TableLayout, centre_indices: Sequence[int]
) -> Iterator[tuple[int, str]]:
    """Yield each data row with its zero-based line index."""
    header = layout.records[layout.header_line].strip()
    for start, records in join_records(read_line_blocks(path), layout.separator):
        for line, record in enumerate(records, start):
            is_below_header = line >= layout.first_line and record.strip() != header
            if is_below_header and is_data_row(record, layout.separator, centre_indices):
                yield line, record


def _find_problem(box: list[float], label: str) -> str | None:
    if not all(map(math.isfinite, box)):
        return "has a number that is missing or not finite"
    if min(box[3:6]) <= 0:
        return "length, width and height must be above zero"
    if abs(box[6]) > _MAX_YAW:
        return (
            f"a yaw of {box[6]:g} radians exceeds a full rotation. "
            "If the column is in degrees, name it 'yaw (deg)'"
        )
    if label.encode(errors="replace").decode() != label:
        return "its class is not UTF-8 text. Save the file as UTF-8"
    return None if label else "has no class"


def escape_spreadsheet_cell(cell: str) -> str:
    """Escape a CSV cell so that no spreadsheet evaluates it as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def write_boxes(path: Path, boxes: Boxes, scores: ndarray | None = None) -> None:
    """Write a box file, with a `score` column if `scores` is given."""
    # In a large unit, such as kilometres, the smallest size still gets three significant digits.
    sizes = boxes.values[:, 3:6]
    smallest_size = sizes[sizes > 0].min(initial=1)
    decimals = max(_MIN_DECIMALS, 2 - math.floor(math.log10(smallest_size)))
    with path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(COLUMNS if scores is None else [*COLUMNS, "score"])
        for index, (box, label) in enumerate(zip(boxes.values, boxes.labels)):
            cells = [f"{value:.{decimals}f}" for value in box] + [escape_spreadsheet_cell(label)]
            writer.writerow(cells if scores is None else [*cells, f"{scores[index]:.4f}"])
