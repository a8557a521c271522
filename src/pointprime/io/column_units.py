"""Units in column names, such as `X (ftUS)`, `Elevation [m]` and `yaw_deg`."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pointprime.errors import PointprimeError
from pointprime.io.field_names import ALIASES, normalise_name
from pointprime.io.units import UNITS, StatedUnits, Unit

DEGREE = UNITS["degrees"]
RADIAN = Unit("radian", None)
GON = Unit("gon", None)
RADIANS_PER_UNIT = {RADIAN: 1.0, DEGREE: math.pi / 180, GON: math.pi / 200}

_FOOT = r"(?:ft|feet|foot)"
_METRE = r"met(?:re|er)s?"
# Longer spellings come first: "US survey feet" must not match as "feet".
_SPELLINGS = {
    rf"u ?s ?(?:survey)? ?{_FOOT}|survey ?{_FOOT}|{_FOOT} ?u ?s(?: survey)?|u?s?sft": UNITS[
        "us-ft"
    ],
    rf"(?:international|intl?|i)? ?{_FOOT}": UNITS["ft"],
    rf"km|kilo{_METRE}": UNITS["km"],
    rf"dm|deci{_METRE}": Unit("decimetre", 0.1),
    rf"cm|centi{_METRE}": UNITS["cm"],
    rf"mm|milli{_METRE}": UNITS["mm"],
    rf"m|{_METRE}|masl": UNITS["m"],
    r"in|inch|inches": UNITS["in"],
    r"yd|yards?": Unit("yard", 0.9144),
    r"°|deg|(?:decimal )?degrees?|dd": DEGREE,
    r"rad|radians?": RADIAN,
    r"gons?|grads?|gradians?": GON,
}
_UNIT_PATTERNS = [(re.compile(spelling), unit) for spelling, unit in _SPELLINGS.items()]
# Bracketed text that describes an axis or a datum, and says nothing about its unit.
_QUALIFIER = re.compile(
    r"\b(?:(?:navd|ngvd|nad|wgs|etrs|egm|osgb|gda|ngf|ign|utm|zone) ?\d*[ns]?|a ?[sg] ?l|a?msl"
    r"|nap|ahd|odn|ellipsoid(?:al)?|orthometric|local|global|world|grid|map|cent(?:er|re)"
    r"|[xyz]|easting|northing|east|north|elevation|height|up)\b"
)
_BRACKETED = re.compile(r"[(\[](.*)")
_WORD_BREAK = re.compile(r"[ _/]")
_UNITS_NOTE = re.compile(r"(\w*)\W*\bunits?\s*[:=]([^,;|\t]*)", re.IGNORECASE)
_VERTICAL_WORDS = ("vertical", "z", "elevation", "height")
_LONGEST_NAME = 200  # characters that are searched for a unit suffix


def _remove_qualifiers(text: str) -> str:
    words = " ".join(re.findall(r"[^\W_]+|[°'\"%]", text.lower()))
    return " ".join(_QUALIFIER.sub("", words).split())


def parse_unit(text: str) -> Unit | None:
    """Return the unit that `text` spells, such as "US survey feet" or "in m, NAVD88", or None."""
    spelling = _remove_qualifiers(text).removeprefix("in ")
    return next((unit for pattern, unit in _UNIT_PATTERNS if pattern.fullmatch(spelling)), None)


def _split_unit(name: str) -> tuple[str, str]:
    """Split a column name into its base and its unit text, which is empty if there is none."""
    if bracketed := _BRACKETED.search(name):
        return name[: bracketed.start()], bracketed[1]
    for word_break in _WORD_BREAK.finditer(name, 1, _LONGEST_NAME):
        suffix = name[word_break.end() :]
        if parse_unit(suffix):
            return name[: word_break.start()], suffix
    return name, ""


def find_columns(aliases: Iterable[Sequence[str]], names: Sequence[str]) -> list[str | None]:
    """For each list of normalised `aliases`, return the name that matches first, or None.

    A unit in a name is disregarded, so `z_ft` matches "z".
    """
    by_base_name = {normalise_name(_split_unit(name)[0]): name for name in reversed(names)}
    return [
        next((by_base_name[alias] for alias in candidates if alias in by_base_name), None)
        for candidates in aliases
    ]


def find_axes(names: Sequence[str]) -> list[str]:
    """Return the names of the x, y and z columns. Missing axes are left out."""
    matches = find_columns(((axis, *ALIASES[axis]) for axis in "xyz"), names)
    # An exact name takes precedence: a file may have both `X` and `x`.
    axes = [axis if axis in names else match for axis, match in zip("xyz", matches)]
    return [name for name in axes if name]


def get_column_unit(path: Path, name: str) -> Unit | None:
    """Return the unit that the column `name` states, or None. An unknown unit is refused."""
    unit_text = _split_unit(name)[1]
    unit = parse_unit(unit_text)
    if not unit and _remove_qualifiers(unit_text):
        raise PointprimeError(
            f"{path}: the column {name[:80]!r} states an unknown unit. Write m, cm, mm, km, ft, "
            "ftUS, in, deg, rad or gon in the brackets, or remove them."
        )
    return unit


def parse_unit_notes(lines: Iterable[str]) -> StatedUnits:
    """Return the length units in title lines such as "Units: feet" or "Vertical unit = m"."""
    horizontal = vertical = None
    for line in lines:
        for subject, unit_text in _UNITS_NOTE.findall(line[:_LONGEST_NAME]):
            unit = parse_unit(unit_text)
            if unit and unit.metres and subject.lower() in _VERTICAL_WORDS:
                vertical = unit
            elif unit and unit.metres:
                horizontal = unit
    return StatedUnits(horizontal, vertical)


def get_axis_units(path: Path, axes: Sequence[str]) -> StatedUnits:
    """Return the units that the names of the x, y and z columns state."""
    x_unit, y_unit, z_unit = (get_column_unit(path, name) for name in axes)
    if not x_unit and normalise_name(axes[0]).startswith("lon"):
        x_unit = DEGREE
    if x_unit and y_unit and x_unit != y_unit:
        raise PointprimeError(
            f"{path}: the columns {axes[0]!r} and {axes[1]!r} have different units. "
            "Convert them to the same unit."
        )
    horizontal = x_unit or y_unit
    if horizontal in (RADIAN, GON) or z_unit in RADIANS_PER_UNIT:
        raise PointprimeError(
            f"{path}: the columns {', '.join(map(repr, axes))} state an unsupported angular unit. "
            "Convert x and y to degrees or a length unit, and z to a length unit."
        )
    return StatedUnits(horizontal, z_unit)
