"""The units of a LAS file come from its WKT or GeoTIFF keys, and are never assumed."""

import struct

import pyproj
import pytest
from las_samples import LasSample, make_records, make_vlr

from pointprime.datasets.opening import open_points

US_FOOT = 1200 / 3937
DEGREES = "degrees"


def make_wkt(crs, version="WKT1_GDAL"):
    return pyproj.CRS(crs).to_wkt(version)


FEET_WKT = make_wkt("EPSG:2263")
MIXED_WKT = make_wkt("EPSG:2263+5703")  # z in metres


def read_units(directory, wkt, keys):
    vlrs = []
    if wkt is not None:
        vlrs.append(make_vlr(b"LASF_Projection", 2112, wkt.encode("latin-1", "replace") + b"\0"))
    entries = [struct.pack("<4H", 1, 1, 0, len(keys))]
    for key, value in keys.items():
        if isinstance(value, float):
            vlrs.append(make_vlr(b"LASF_Projection", 34736, struct.pack("<d", value)))
            entries.append(struct.pack("<4H", key, 34736, 1, 0))
        else:
            entries.append(struct.pack("<4H", key, 0, 1, value))
    vlrs.append(make_vlr(b"LASF_Projection", 34735, b"".join(entries)))
    return open_points(LasSample(1, make_records(1, 3), vlrs=vlrs).write_file(directory)).units


def assert_units(units, horizontal, vertical):
    sizes = [unit and (unit.metres or DEGREES) for unit in (units.horizontal, units.vertical)]
    assert sizes == pytest.approx([horizontal, vertical], abs=1e-9)
    assert units.problem is None


@pytest.mark.parametrize(
    "wkt, keys, horizontal, vertical",
    [
        (None, {}, None, None),
        ("''", {}, None, None),
        (None, {1024: 1, 3076: 32632}, None, None),  # not the code of a unit
        ("", {3072: 2263}, US_FOOT, None),
        (MIXED_WKT, {}, US_FOOT, 1),
        (FEET_WKT.replace("Long Island", "Île"), {}, US_FOOT, None),
        (FEET_WKT, {3076: 9001, 4099: 9002}, US_FOOT, 0.3048),
        (None, {3072: 26918, 3076: 9002, 4096: 6360}, 0.3048, US_FOOT),
        (None, {1024: 1, 2048: 4269, 3072: 32767, 3076: 9003}, US_FOOT, None),
        (None, {1024: 1, 3076: 9005}, 0.3047972654, None),
        (None, {1024: 1, 3076: 32767, 3077: 0.5}, 0.5, None),
        (None, {3072: 1234, 3076: 9002}, 0.3048, None),
        (None, {1024: 2, 2048: 4326, 3076: 9001, 4096: 5030}, DEGREES, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_stated_units(wkt, keys, horizontal, vertical, tmp_path):
    assert_units(read_units(tmp_path, wkt, keys), horizontal, vertical)


@pytest.mark.parametrize(
    "wkt, keys, horizontal, vertical",
    [
        (FEET_WKT[:-1], {}, US_FOOT, None),
        (FEET_WKT.replace("]],PROJECTION", "],PROJECTION"), {}, US_FOOT, None),
        (MIXED_WKT[:-1], {}, US_FOOT, 1),
        (make_wkt("EPSG:2263+5703", "WKT2_2019")[:-1], {}, US_FOOT, 1),
        (make_wkt("EPSG:2263", "WKT1_ESRI")[:-1], {}, US_FOOT, None),
        (make_wkt("EPSG:4326")[:-1], {}, DEGREES, None),
        (FEET_WKT[:300], {3072: 2263}, US_FOOT, None),
        ("unknown", {3076: 9002, 4099: 9001}, 0.3048, 1),
        (make_wkt("EPSG:3857")[:-1], {3072: 3857}, 1, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_units_of_rejected_wkt_are_recovered(wkt, keys, horizontal, vertical, tmp_path):
    with pytest.raises(pyproj.exceptions.CRSError):
        pyproj.CRS.from_wkt(wkt)
    assert_units(read_units(tmp_path, wkt, keys), horizontal, vertical)


@pytest.mark.parametrize(
    "wkt, keys, cause",
    [
        (FEET_WKT[:300], {}, "no unit for x and y"),
        (FEET_WKT[: FEET_WKT.index("0.3048") + 3], {}, "no unit for x and y"),
        ("State Plane, feet", {}, "no unit for x and y"),
        (MIXED_WKT[: MIXED_WKT.index("VERT_CS")], {}, "no unit for z"),
        (FEET_WKT[:-1], {3076: 9001}, "ambiguous"),
        ('PROJCS["site",UNIT["foot",1]', {}, "ambiguous"),
        (make_wkt("EPSG:3857")[:-1], {}, "Web Mercator"),
        (make_wkt("EPSG:4978")[:-1], {}, "geocentric"),
        (None, {3072: 1234}, "EPSG code 1234"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unknown_units_are_a_problem_and_not_metres(wkt, keys, cause, tmp_path):
    units = read_units(tmp_path, wkt, keys)
    assert units.horizontal is None
    assert cause in units.problem
