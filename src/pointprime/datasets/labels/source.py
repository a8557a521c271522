"""The file that `--labels` names: its labels, its digest and their class codes."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self

from pointprime.data.codes import MAX_CODE, MAX_CODE_COUNT
from pointprime.datasets.classes import Classes, fold_name, parse_code
from pointprime.datasets.registry import SCHEMES
from pointprime.errors import PointprimeError
from pointprime.io.cells import is_number
from pointprime.io.label_layers import read_label_layers
from pointprime.io.label_table import read_label_table
from pointprime.io.labels import Label, raise_label_errors
from pointprime.settings import Settings
from pointprime.storage.digests import compute_json_digest, get_digest

log = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xyz", ".asc", ".pts", "")
# By the suffix of the main file, those of the other files that a layer is stored in.
_COMPANION_SUFFIXES = {
    ".shp": (".dbf", ".shx", ".prj", ".cpg"),
    ".tab": (".dat", ".map", ".id"),
    ".mif": (".mid",),
    ".gpkg": (".gpkg-wal",),  # edits that QGIS has not yet moved to the main file
}
_GROUND_NAME = re.compile(
    r"(other |ignored |bare )?(ground|earth|soil|terrain)|road( surface)?|street|asphalt|pavement"
    r"|sidewalk|parking|driveable surface|lane marker|water|rail|floor"
)


@dataclass(frozen=True)
class LabelSource:
    """The labels in one file."""

    paths: list[Path]  # the file, and then any companions, such as a shapefile's .dbf
    labels: list[Label]
    sha256: str

    @property
    def path(self) -> Path:
        """The file that the user has named."""
        return self.paths[0]

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read a label table or a GIS vector file, which must have at least one label."""
        if not path.exists():
            raise PointprimeError(f"{path}: no such file. --labels takes a CSV or GIS vector file.")
        is_table = path.is_file() and path.suffix.lower() in _TABLE_SUFFIXES
        labels = read_label_table(path) if is_table else read_label_layers(path)
        if not labels:
            raise PointprimeError(f"{path}: has no row with a class. Fill in its class column.")
        paths = _list_source_paths(path)
        digests = list(map(get_digest, paths))
        sha256 = digests[0] if len(digests) == 1 else compute_json_digest(digests)
        return cls(paths, _remove_placeholder_heights(labels), sha256)


def _list_source_paths(path: Path) -> list[Path]:
    if path.is_dir():  # such as a file geodatabase
        return sorted(filter(Path.is_file, path.iterdir()))
    suffixes = _COMPANION_SUFFIXES.get(path.suffix.lower(), ())
    candidates = (
        path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix) for suffix in suffixes
    )
    return [path, *(item for item in candidates if item.is_file() and item.stat().st_size)]


def _remove_placeholder_heights(labels: list[Label]) -> list[Label]:
    """A GIS gives z = 0 to every point that is drawn on a map in a 3D layer."""
    if any(label.position and abs(label.position[2]) > 0 for label in labels):
        return labels
    return [
        replace(label, position=(*label.position[:2], math.nan)) if label.position else label
        for label in labels
    ]


def _get_name_key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", fold_name(name))


def assign_codes(
    source: LabelSource, schemes: set[str | None], settings: Settings
) -> tuple[list[int], Settings]:
    """Return each label's raw class code, and `settings` with what those codes need.

    A name has its code from the setting `names` or from the clouds' scheme, which is one of
    `schemes`. Other names get the codes after the highest one, in alphabetical order.
    """
    texts = sorted({label.class_text for label in source.labels})
    codes = {text: code for text in texts if (code := parse_code(text)) is not None}
    _check_class_texts(source, texts, codes)
    rules = Classes.from_codes(codes.values(), schemes, settings.replace(classes=None))
    scheme = SCHEMES.get(rules.scheme or "")
    known_names = [*rules.names.items(), *settings.names.items()]
    codes_by_key = {_get_name_key(name): code for code, name in known_names}
    used_codes = [*codes.values(), *rules.names, *rules.merge, *rules.merge.values(), *rules.ignore]
    free_codes = (code for code in count(max([0, *used_codes]) + 1) if code != rules.unlabelled)
    names = dict(settings.names)
    for text in sorted(set(texts) - codes.keys(), key=lambda text: (_get_name_key(text), text)):
        key = _get_name_key(text)
        if key not in codes_by_key:
            codes_by_key[key] = next(free_codes)
            names[codes_by_key[key]] = text
            log.info(f"Class {text!r} gets code {codes_by_key[key]}. --name CODE=NAME chooses one.")
        codes[text] = codes_by_key[key]
    if rules.scheme == "asprs":  # a noise code that is named is a class in validation files too
        names = {code: rules.get_name(code) for code in (7, 18) if code in codes.values()} | names
    settings = settings.replace(names=names)
    if settings.unlabelled_code == 0 and 0 in codes.values() and not (scheme and scheme.is_fixed):
        settings = settings.replace(unlabelled_code=next(free_codes))  # an explicit 0 is a class
    return [codes[label.class_text] for label in source.labels], settings


def _check_class_texts(source: LabelSource, texts: list[str], codes: dict[str, int]) -> None:
    if len(texts) > MAX_CODE_COUNT:
        raise PointprimeError(
            f"{source.path}: has over {MAX_CODE_COUNT} classes. Give the name 'class' to the "
            "column of class codes or names."
        )
    invalid = {
        text for text in texts if is_number(text) and not 0 <= codes.get(text, -1) <= MAX_CODE
    }
    messages = [
        f"{label.row}: its class is {label.class_text}. Use a name, or a whole number from 0."
        for label in source.labels
        if label.class_text in invalid
    ]
    raise_label_errors(source.path, messages)


def choose_surfaces(labels: Sequence[Label], codes: list[int], classes: Classes) -> list[Label]:
    """Set each missing `surface`: the bottom for a kind of ground, and otherwise the top."""
    surfaces = {}
    for code in set(codes):
        name = classes.get_name(code) if code in classes.names else classes.describe_code(code)
        surfaces[code] = "bottom" if _GROUND_NAME.fullmatch(_get_name_key(name)) else "top"
    return [
        replace(label, surface=label.surface or surfaces[code])
        for label, code in zip(labels, codes)
    ]
