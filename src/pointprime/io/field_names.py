"""Matching of the field names in files to the names that pointprime uses."""

import re
from collections.abc import Iterable, Sequence

SKIPPED_COLUMN = "_"  # in `columns`, and for padding in PCD headers

# Alternative names of each known field, normalised, in order of precedence.
ALIASES = {
    "x": ("easting", "east", "lon", "long", "longitude", "pointx", "posx", "xcoord", "e"),
    "y": ("northing", "north", "lat", "latitude", "pointy", "posy", "ycoord", "n"),
    "z": ("elevation", "elev", "height", "altitude", "alt", "pointz", "posz", "zcoord", "h"),
    "intensity": ("remission", "reflectance", "reflectivity", "i"),
    "red": ("r", "diffusered", "rf"),
    "green": ("g", "diffusegreen", "gf"),
    "blue": ("b", "diffuseblue", "bf"),
    "classification": (
        *("label", "labels", "class", "semantic", "semanticlabel", "segment"),
        *("semclass", "semanticclass", "semlabel", "classid"),
    ),
    "instance": ("instanceid", "instancelabel", "objectid", "insclass", "inslabel"),
}


def normalise_name(name: str) -> str:
    """Remove case, punctuation, a bracketed suffix and CloudCompare's `scalar_` prefix."""
    return re.sub(r"^scalar_|[(\[].*|[\W_]", "", name.lower())


def find_field(name: str, fields: Sequence[str]) -> str | None:
    """Return the first of `fields` that matches `name` or one of its aliases, or None."""
    if name in fields:
        return name
    by_normalised_name = {normalise_name(field): field for field in reversed(fields)}
    for candidate in (normalise_name(name), *ALIASES.get(name, ())):
        if candidate and candidate in by_normalised_name:
            return by_normalised_name[candidate]
    return None


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Rename the repeats of each name to `name_2`, `name_3`, ... Empty names stay empty."""
    names = list(names)
    taken = set(names)
    last_number: dict[str, int] = {}
    unique_names = []
    for name in names:
        unique_name = name
        if name and name in last_number:
            while unique_name in taken:
                last_number[name] += 1
                unique_name = f"{name}_{last_number[name]}"
            taken.add(unique_name)
        last_number.setdefault(name, 1)
        unique_names.append(unique_name)
    return unique_names
