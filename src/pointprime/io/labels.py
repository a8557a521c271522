"""Point and polygon labels, as the readers of label tables and GIS vector files return them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pointprime.errors import MAX_LISTED_FILES, PointprimeError
from pointprime.io.cells import is_missing
from pointprime.io.field_names import ALIASES, find_field, normalise_name

if TYPE_CHECKING:
    from pyproj import CRS
    from shapely import Geometry

MAX_LABEL_COUNT = 1_000_000
SURFACES = ("top", "bottom", "all")
CLASS_COLUMNS = (  # normalised, in order of precedence
    *("class", "classification", "classcode", "classid", "classname"),
    *ALIASES["classification"],
    *("code", "category", "labelname"),
)
_FILE_COLUMNS = ("file", "filename", "filepath")
_OTHER_COLUMNS = ("", "id", "fid", "objectid", "index", "surface", *_FILE_COLUMNS)

type Position = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class Label:
    """The class of one position or of one polygon."""

    row: str  # for messages, such as "row 7" or "feature 3"
    class_text: str  # a code or a name
    position: Position | None = None  # z is NaN for a point on a map
    polygon: "Geometry | None" = None
    rounding: Position = (0, 0, 0)  # the largest error of each stored coordinate
    crs: "CRS | None" = None  # None means the cloud's coordinates
    file: Path | None = None  # the cloud that it belongs to
    surface: str | None = None  # one of SURFACES. None leaves the choice to the class.


class LabelError(ValueError):
    """The cause and the remedy for one bad label, without its file and row."""


def raise_label_errors(path: Path, messages: Sequence[str]) -> None:
    """Raise one error for `messages`, each of which starts with its rows in the file `path`."""
    lines = [f"{path}, {message}" for message in messages[:MAX_LISTED_FILES]]
    if len(messages) > MAX_LISTED_FILES:
        lines.append(f"... and {len(messages) - MAX_LISTED_FILES:,} more labels.")
    if lines:
        raise PointprimeError(*lines)


def check_label_count(path: Path, count: int) -> None:
    """Refuse a file with over `MAX_LABEL_COUNT` rows, which is a cloud and no list of labels."""
    if count > MAX_LABEL_COUNT:
        raise PointprimeError(
            f"{path}: has over {MAX_LABEL_COUNT:,} rows, the limit of --labels. "
            "If it is a labelled cloud, give it as DATA."
        )


def _find_column(candidates: Sequence[str], names: Sequence[str]) -> str | None:
    by_normalised_name = {normalise_name(name): name for name in reversed(names)}
    return next(filter(None, map(by_normalised_name.get, candidates)), None)


def find_class_column(names: Sequence[str], needs_known_name: bool = False) -> str | None:
    """Return the class column among the attributes `names`: a known name, or the only candidate."""
    known_name = _find_column(CLASS_COLUMNS, names)
    if known_name or needs_known_name:
        return known_name
    candidates = [name for name in names if normalise_name(name) not in _OTHER_COLUMNS]
    return candidates[0] if len(candidates) == 1 else None


def make_class_column_error(path: Path, names: Sequence[str]) -> PointprimeError:
    """Return the error for a file whose attributes `names` have no recognisable class."""
    listed = ", ".join(filter(None, names))[:400] or "none"
    return PointprimeError(
        f"{path}: has no column named 'class'. Besides coordinates, its columns are: {listed}. "
        "Give the name 'class' to the one that holds class codes or names."
    )


class AttributeParser:
    """Makes labels from the rows of the file `path`, whose attributes have `names`."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        class_column = find_class_column(names)
        if class_column is None:
            raise make_class_column_error(path, names)
        self._directory = path.parent
        self._class_column = class_column
        self._file_column = _find_column(_FILE_COLUMNS, names) or ""
        self._surface_column = find_field("surface", names) or ""

    def parse_attributes(self, row: str, cells: dict[str, str]) -> Label | None:
        """Return a label without a geometry, or None if the row has no class."""
        class_text = cells.get(self._class_column, "")
        if is_missing(class_text):
            return None
        if any("\ud800" <= character <= "\udfff" for character in class_text):
            raise LabelError("its class is not UTF-8 text. Save the file as UTF-8.")
        surface = cells.get(self._surface_column, "").lower() if self._surface_column else ""
        if surface not in SURFACES and not is_missing(surface):
            raise LabelError(f"its surface is {surface[:40]!r}. Use {', '.join(SURFACES)}.")
        file_text = cells.get(self._file_column, "") if self._file_column else ""
        return Label(
            row,
            " ".join(class_text.split()),
            file=None if is_missing(file_text) else self._directory / file_text.replace("\\", "/"),
            surface=surface if surface in SURFACES else None,
        )
