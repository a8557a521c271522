"""The units and CRS that a LAS file states, in WKT or in GeoTIFF keys."""

import math
import re
import struct
from contextlib import suppress
from functools import cache

import pyproj
from pyproj.exceptions import CRSError

from pointprime.io.las_header import GEO_DOUBLES_KEY, GEO_KEYS_KEY, WKT_KEY, LasHeader
from pointprime.io.units import UNITS, StatedUnits, Unit

_MODEL_TYPE_KEY = 1024
_GEODETIC_CRS_KEY = 2048
_PROJECTED_CRS_KEY = 3072
_LINEAR_UNIT_KEY = 3076
_LINEAR_UNIT_SIZE_KEY = 3077
_VERTICAL_CRS_KEY = 4096
_VERTICAL_UNIT_KEY = 4099
_PROJECTED_MODEL = 1
_EPSG_CODES = range(1024, 32767)  # 0 is undefined, and 32767 is user-defined
_COMMON_UNITS = {9001: "m", 9002: "ft", 9003: "us-ft", 1033: "cm", 1025: "mm"}

# WKT 1 and WKT 2 are searched as flat text: in rejected WKT the brackets are often unbalanced.
_WKT_UNIT = re.compile(
    r'\b(?:LENGTH|ANGLE)?UNIT\s*[\[(]\s*"([^"]*)"\s*,\s*(\d*\.?\d+(?:E[-+]?\d+)?)\.?\s*[,\])]',
    re.IGNORECASE,
)
_WKT_PARAMETER_UNIT = re.compile(
    r'\b(?:ELLIPSOID|PARAMETER)\s*\[\s*"[^"]*"[^\[\]]*UNIT', re.IGNORECASE
)
_WKT_VERTICAL = re.compile(r"\bVERT(?:_?CS|(?:ICAL)?CRS)\b", re.IGNORECASE)
_WKT_COMPOUND = re.compile(r"\b(?:COMPD_CS|COMPOUNDCRS)\b", re.IGNORECASE)
_WKT_GEOGRAPHIC = re.compile(r"\bGEOG(?:CS|CRS)\b", re.IGNORECASE)
_WKT_PLANAR = re.compile(r"\b(?:PROJ|LOCAL_CS|ENG(?:INEERING)?CRS)", re.IGNORECASE)
# In these a unit of length does not give distances on the ground, with z up.
_WKT_NEEDS_CRS = re.compile(
    r"\bGEOCCS\b|\bgeocentric|(?:pseudo|web).?mercator|auxiliary.?sphere", re.IGNORECASE
)
_ANGULAR_NAME = re.compile(r"degree|grad|\bgon\b|radian|\barc", re.IGNORECASE)
_FOOT_NAME = re.compile(r"foot|feet|ft", re.IGNORECASE)


def read_stated_units(header: LasHeader) -> StatedUnits:
    """Return the units of the WKT, or else of the GeoTIFF keys.

    If the file states a CRS whose units cannot be determined, `problem` says why.
    """
    keys = _read_geotiff_keys(header)
    geotiff = _get_geotiff_units(keys)
    texts = (payload.decode(errors="replace") for payload in header.get_payloads(WKT_KEY))
    texts = (text.strip("\0").partition("\0")[0] for text in texts)
    wkts = [text for text in texts if re.search(r"\w", text)]  # placeholders such as '' are common
    if not wkts:
        return geotiff
    try:
        crs = pyproj.CRS.from_wkt(wkts[-1])
        stated = StatedUnits.from_crs(crs)
    except CRSError:
        return _recover_units(wkts[-1], geotiff)
    if not all(map(_is_valid_unit, filter(None, (stated.horizontal, stated.vertical)))):
        return _recover_units(wkts[-1], geotiff)
    if not stated.horizontal or (crs.is_geographic and _is_projected(keys)):
        return geotiff._replace(vertical=stated.vertical or geotiff.vertical)
    return stated._replace(vertical=stated.vertical or geotiff.vertical)


def _read_geotiff_keys(header: LasHeader) -> dict[int, float]:
    """Return the keys that have one number as their value, by key id."""
    doubles = b"".join(header.get_payloads(GEO_DOUBLES_KEY)[-1:])
    keys = {}
    for payload in header.get_payloads(GEO_KEYS_KEY):
        for start in range(8, len(payload) - 7, 8):
            key_id, location, _, value = struct.unpack_from("<4H", payload, start)
            if location == 0:
                keys[key_id] = value
            elif location == GEO_DOUBLES_KEY[1] and value < len(doubles) // 8:
                keys[key_id] = struct.unpack_from("<d", doubles, 8 * value)[0]
    return keys


def _is_projected(keys: dict[int, float]) -> bool:
    return keys.get(_MODEL_TYPE_KEY) == _PROJECTED_MODEL or bool(keys.get(_PROJECTED_CRS_KEY))


def _get_geotiff_units(keys: dict[int, float]) -> StatedUnits:
    # The geodetic CRS of a projected file is only its datum.
    crs_code = keys.get(_PROJECTED_CRS_KEY if _is_projected(keys) else _GEODETIC_CRS_KEY, 0)
    crs = _find_crs(crs_code)
    stated = StatedUnits.from_crs(crs)
    horizontal = stated.horizontal
    if not (crs and crs.is_geographic):  # the unit key overrides the unit of an EPSG code
        custom = Unit("user-defined unit", keys.get(_LINEAR_UNIT_SIZE_KEY, 0))
        if _is_valid_unit(custom):
            horizontal = custom
        horizontal = _find_linear_unit(keys.get(_LINEAR_UNIT_KEY, 0)) or horizontal
    vertical = (
        stated.vertical
        or _find_linear_unit(keys.get(_VERTICAL_UNIT_KEY, 0))
        or StatedUnits.from_crs(_find_crs(keys.get(_VERTICAL_CRS_KEY, 0))).vertical
    )
    if crs_code in _EPSG_CODES and not horizontal:
        problem = f"Its GeoTIFF keys give EPSG code {crs_code}, which PROJ does not know."
        return StatedUnits(vertical=vertical, problem=problem)
    return StatedUnits(horizontal, vertical, crs)


def _find_crs(epsg_code: float) -> pyproj.CRS | None:
    if epsg_code in _EPSG_CODES:
        with suppress(CRSError):  # writers also put datum codes in these keys
            return pyproj.CRS.from_epsg(int(epsg_code))
    return None


@cache
def _find_linear_unit(epsg_code: float) -> Unit | None:
    if epsg_code in _COMMON_UNITS:
        return UNITS[_COMMON_UNITS[int(epsg_code)]]
    if epsg_code not in _EPSG_CODES:
        return None
    units = pyproj.get_units_map(auth_name="EPSG", category="linear").values()
    matches = (Unit(unit.name, unit.conv_factor) for unit in units if int(unit.code) == epsg_code)
    return next(matches, None)


def _recover_units(wkt: str, geotiff: StatedUnits) -> StatedUnits:
    """Take the units from the text of rejected WKT and from the GeoTIFF keys, if they agree."""
    horizontal, vertical = _find_wkt_units(wkt)
    horizontal.extend(filter(None, [geotiff.horizontal]))
    vertical.extend(filter(None, [geotiff.vertical]))
    has_vertical_crs = _WKT_VERTICAL.search(wkt) or _WKT_COMPOUND.search(wkt)
    if _WKT_NEEDS_CRS.search(wkt) and not geotiff.crs:
        cause = "it is Web Mercator or geocentric, for which a unit alone is not enough"
    elif not horizontal:
        cause = "it gives no unit for x and y"
    elif has_vertical_crs and not vertical:
        cause = "it gives no unit for z"
    elif conflicting := next(filter(_have_conflict, (horizontal, vertical)), None):
        descriptions = dict.fromkeys(map(_describe_unit, conflicting))
        cause = f"its units are ambiguous: {', '.join(descriptions)}"
    else:
        return StatedUnits(horizontal[0], next(iter(vertical), None), geotiff.crs)
    return StatedUnits(problem=f"PROJ rejects its WKT, and {cause}.")


def _find_wkt_units(wkt: str) -> tuple[list[Unit], list[Unit]]:
    """Return the candidates for the horizontal unit, and for the vertical unit."""
    wkt = _WKT_PARAMETER_UNIT.sub("", wkt)
    vertical_crs = _WKT_VERTICAL.search(wkt)
    is_geographic = _WKT_GEOGRAPHIC.search(wkt) and not _WKT_PLANAR.search(wkt)
    horizontal: list[Unit] = []
    vertical: list[Unit] = []
    for match in _WKT_UNIT.finditer(wkt):
        unit = Unit(match[1], float(match[2]))
        if _ANGULAR_NAME.search(unit.name):
            if is_geographic and "degree" in unit.name.lower():
                horizontal.append(UNITS["degrees"])
        elif vertical_crs and match.start() > vertical_crs.start() and not vertical:
            vertical.append(unit)
        else:
            horizontal.append(unit)
    return horizontal, vertical


def _have_conflict(units: list[Unit]) -> bool:
    """Return whether units differ, or one contradicts its name. The two feet count as equal."""
    sizes = [unit.metres or 0 for unit in units]
    sizes.extend(UNITS["ft"].metres or 0 for unit in units if _FOOT_NAME.search(unit.name))
    are_equal = all(math.isclose(size, sizes[0], rel_tol=1e-4) for size in sizes)
    return not (are_equal and all(map(_is_valid_unit, units)))


def _is_valid_unit(unit: Unit) -> bool:
    return unit.metres is None or 0 < unit.metres < math.inf


def _describe_unit(unit: Unit) -> str:
    return repr(unit.name) if unit.metres is None else f"{unit.name!r} of {unit.metres:g} m"
