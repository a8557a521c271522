"""The outputs of `suggest`: a CSV of points without classes, and a page to label them in."""

import csv
import io
import os
import secrets
from collections import defaultdict
from pathlib import Path
from typing import Any

from numpy import ndarray

from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.datasets.registry import SCHEMES
from pointprime.errors import PointprimeError
from pointprime.io.atomic import write_atomically
from pointprime.report import surroundings
from pointprime.report.page import render_template
from pointprime.results import SuggestedPoint, SuggestionResult
from pointprime.storage.digests import compute_json_digest
from pointprime.tasks.segmentation.few_labels.suggestion import Suggestions

PAGE_MARKER = b'<meta name="generator" content="pointprime suggest">'
MAX_FILE_BYTES = 1 << 20  # of a CSV of suggestions
COMMON_ASPRS_CODES = (1, 2, 3, 4, 5, 6, 9, 14, 17)
_HEADERS = (["x", "y", "z", "class"], ["x", "y", "z", "file", "class"])
_KEYS = "1234567890qwertyuiopasdfghjklzxcvbnm"


def get_page_path(table_path: Path) -> Path:
    """Return the path of the page that goes with the CSV `table_path`."""
    return table_path.with_suffix(".html")


def _is_unfilled_table(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        return False
    header, *lines = path.read_text("utf-8", "replace").splitlines() or [""]
    return header.split(",") in _HEADERS and all(line.endswith(",") for line in lines)


def _is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return PAGE_MARKER in stream.read(1024)


def check_outputs(table_path: Path, overwrite: bool) -> None:
    """Refuse to replace anything but earlier suggestions that have no class filled in."""
    if table_path.suffix.lower() != ".csv":
        raise PointprimeError(f"{table_path}: --out must name a .csv file.")
    for path, is_ours in ((table_path, _is_unfilled_table), (get_page_path(table_path), _is_page)):
        if os.path.lexists(path) and not is_ours(path):
            raise PointprimeError(
                f"{path}: has labels or other data, so it is never overwritten. "
                "Choose another --out."
            )
        if path.exists() and not overwrite:
            raise PointprimeError(f"{path}: exists. Choose another --out, or pass --overwrite.")


def _format_point(position: ndarray, scan: Scan, directory: Path | None) -> str:
    """Return a CSV line with an empty class. With `directory`, it has the file's relative path."""
    cells = [f"{value:.12g}" for value in position]
    if directory is None:
        return _format_line([*cells, ""])
    path = Path(os.path.relpath(scan.path.absolute(), directory.resolve())).as_posix()
    # With this prefix, no spreadsheet takes a name for a formula or a number.
    return _format_line([*cells, path if path.startswith("../") else f"./{path}", ""])


def _format_line(cells: list[str]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(cells)
    return buffer.getvalue().removesuffix("\r\n")


def _list_choices(classes: Classes) -> list[dict[str, Any]]:
    """Return the classes that the page offers. A code from 1 to 9 is its own key."""
    scheme = SCHEMES.get(classes.scheme or "")
    extra_codes = (
        COMMON_ASPRS_CODES if classes.scheme == "asprs" else scheme.names if scheme else ()
    )
    codes = sorted({*classes.codes, *extra_codes})
    free_keys = (key for key in _KEYS if not (key.isdigit() and int(key) in codes))
    colours = classes.get_colours(codes)
    return [
        {
            "name": (name := classes.get_name(code)),
            "key": str(code) if 0 <= code <= 9 else next(free_keys, ""),
            "cell": _get_class_cell(classes, code),
            "colour": colours[name],
        }
        for code in codes
    ]


def _get_class_cell(classes: Classes, code: int) -> str:
    """Return the code, or a name that the code alone would lose, if that is safe in a cell."""
    name = classes.names.get(code, "")
    is_standard = classes.scheme and name == SCHEMES[classes.scheme].names.get(code)
    return _format_line([name]) if name[:1].isalpha() and not is_standard else str(code)


def write_suggestions(
    suggestions: Suggestions,
    scans: list[Scan],
    voxel_size: float,
    table_path: Path,
    repeats_labels: bool,
) -> SuggestionResult:
    """Write the CSV and its page. With `repeats_labels`, the page also saves the labels so far."""
    directory = table_path.absolute().parent
    has_one_frame = len(scans) == 1 or all(scan.file.units.crs for scan in scans)
    base_directory = None if has_one_frame else directory
    rows_by_scan = defaultdict(list)
    for row, point in enumerate(suggestions.points):
        rows_by_scan[point.scan].append(row)
    found: dict[int, surroundings.Surroundings] = {}
    for scan, rows in rows_by_scan.items():
        indices = [suggestions.points[row].point_index for row in rows]
        found |= dict(
            zip(rows, surroundings.read_surroundings(scan, indices, voxel_size, directory))
        )
    neighbourhoods = [found[row] for row in range(len(found))]
    header = ",".join(_HEADERS[0 if has_one_frame else 1])
    lines = [
        _format_point(item.position, point.scan, base_directory)
        for point, item in zip(suggestions.points, neighbourhoods)
    ]
    content = {
        "storageKey": f"pointprime-{compute_json_digest(lines)}",
        "fileName": table_path.name,
        "header": header,
        "earlierLines": _format_labels(suggestions, scans, base_directory)
        if repeats_labels
        else [],
        "radius": surroundings.RADIUS_VOXELS * voxel_size,
        "voxelSize": voxel_size,
        "stepsPerRadius": surroundings.STEPS_PER_RADIUS,
        "sectionRadius": surroundings.SECTION_VOXELS * voxel_size,
        "classes": _list_choices(suggestions.classes),
        "points": [
            {"line": line, "file": point.scan.path.name, "height": point.height}
            | {"plan": item.plan, "sections": item.sections}
            for line, point, item in zip(lines, suggestions.points, neighbourhoods)
        ],
    }
    page = render_template("labelling", name=table_path.name, content=content)
    outputs = {get_page_path(table_path): page, table_path: "\n".join([header, *lines, ""])}
    for path, text in outputs.items():
        with write_atomically(path, key=secrets.token_hex()) as temporary_path:
            temporary_path.write_bytes(text.encode(errors="replace"))
    points = [
        SuggestedPoint(path=str(point.scan.path), index=point.point_index, x=x, y=y, z=z)
        for point, (x, y, z) in zip(
            suggestions.points, (item.position.tolist() for item in neighbourhoods)
        )
    ]
    return {"out": str(table_path), "page": str(get_page_path(table_path)), "points": points}


def _format_labels(
    suggestions: Suggestions, scans: list[Scan], directory: Path | None
) -> list[str]:
    """Return a CSV line for each point that is labelled already."""
    lines = []
    for scan in (scan for scan in scans if scan.path in suggestions.labelled):
        indices, codes = suggestions.labelled[scan.path]
        for position, code in zip(surroundings.read_positions(scan, indices), codes):
            cell = _get_class_cell(suggestions.classes, int(code))
            lines.append(_format_point(position, scan, directory) + cell)
    return lines
