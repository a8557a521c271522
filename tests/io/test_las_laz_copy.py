"""The LAZ copy of a file in another format."""

from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest

from pointprime.datasets.opening import open_points
from pointprime.io.laz_copy import write_laz_copy
from pointprime.io.pointfile import Chunk, PointFile
from pointprime.io.units import UNITS, StatedUnits

XYZ = np.random.default_rng(0).uniform(-50, 50, (40, 3)) + np.array([650_000, 6_860_000, 40])
INDICES = np.arange(40)


class MemoryFile(PointFile):
    """Points in memory, delivered in two chunks."""

    def __init__(self, xyz=XYZ, excluded=None, **columns):
        super().__init__(Path("memory"))
        self.point_count = len(xyz)
        self.fields = tuple(columns)
        self._chunk = Chunk(xyz, columns, excluded)

    def decode_chunks(self, fields):
        xyz, columns, excluded = self._chunk
        for rows in (slice(25), slice(25, None)):
            values = {name: columns[name][rows] for name in fields}
            yield Chunk(xyz[rows], values, None if excluded is None else excluded[rows])

    def write_copy(self, target, columns, unchanged=None):
        write_laz_copy(self, target, columns, unchanged)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "copy.laz"


@pytest.mark.parametrize("count", [0, 1, 40])
def test_header_follows_the_specification(count, target):
    MemoryFile(XYZ[:count]).write_copy(target, {"classification": INDICES[:count]})
    result = laspy.read(target)
    header = result.header
    assert (header.point_format.id, header.global_encoding.wkt) == (7, True)
    assert header.number_of_points_by_return.tolist() == [count] + [0] * 14
    assert target.read_bytes()[107:131] == bytes(24)  # the legacy counts
    np.testing.assert_allclose(result.xyz, XYZ[:count], rtol=0, atol=1e-6)
    if count:
        np.testing.assert_array_equal(header.mins, result.xyz.min(0))
        np.testing.assert_array_equal(header.maxs, result.xyz.max(0))


@pytest.mark.parametrize(
    "horizontal, vertical",
    [(None, None), ("m", "m"), ("us-ft", None), ("ft", "m"), ("degrees", "ft"), (None, "mm")],
)
def test_stated_units_are_kept(horizontal, vertical, target):
    source = MemoryFile()
    source.units = StatedUnits(UNITS.get(horizontal), UNITS.get(vertical))
    source.write_copy(target, {})
    units = open_points(target).units
    for actual, expected in zip(units[:2], source.units[:2]):
        assert (actual is None) == (expected is None)
        assert (actual and actual.metres) == pytest.approx(expected and expected.metres)


@pytest.mark.parametrize("epsg_code", [2263, 4979])
def test_crs_is_kept(epsg_code, target):
    source = MemoryFile()
    source.units = StatedUnits.from_crs(pyproj.CRS(epsg_code))
    source.write_copy(target, {})
    assert laspy.read(target).header.parse_crs().to_epsg() == epsg_code


def test_no_field_replaces_another(target):
    long_name = "n" * 32
    names = ["Confidence", "reflectance", "intensity", "class", "r", "X"]
    names += [f"{long_name}a", f"{long_name}b"]
    source = MemoryFile(**{name: INDICES + index for index, name in enumerate(names)})
    added = {"confidence_2": INDICES / 40, "classification": INDICES + 100, "red": INDICES + 200}
    source.write_copy(target, added)
    result = laspy.read(target)
    copied_names = [*names[:5], "X_value", long_name, f"{long_name[:30]}_2"]
    for index, name in enumerate(copied_names):
        np.testing.assert_array_equal(result[name], INDICES + index, name)
    for name, values in added.items():
        np.testing.assert_array_equal(result[name], values, name)


def test_values_that_a_standard_field_would_alter_get_an_extra_field(target):
    intensity = np.where(INDICES == 30, 0.5, INDICES)
    source = MemoryFile(intensity=intensity, is_flat=INDICES > 9, half=INDICES.astype(np.float16))
    source.write_copy(target, {"classification": INDICES * 10})
    result = laspy.read(target)
    np.testing.assert_array_equal(result["intensity_value"], intensity)
    np.testing.assert_array_equal(result["classification_value"], INDICES * 10)
    np.testing.assert_array_equal(result["is_flat"], INDICES > 9)
    np.testing.assert_array_equal(result["half"], INDICES)


def test_unchanged_points_keep_the_replaced_field_only(target):
    unchanged = INDICES % 3 == 0
    columns = {"label": np.full(40, 2), "confidence": np.ones(40, np.float32)}
    MemoryFile(label=INDICES).write_copy(target, columns, unchanged)
    result = laspy.read(target)
    np.testing.assert_array_equal(result.classification, np.where(unchanged, INDICES, 2))
    assert set(result["confidence"]) == {1}


@pytest.mark.parametrize("value", [np.nan, np.inf, 3.4e38, 1e10, 0])
def test_invalid_points_are_withheld_and_cost_no_precision(value, target, caplog):
    xyz = XYZ.copy()
    xyz[30] = value
    MemoryFile(xyz, excluded=INDICES == 4).write_copy(target, {})
    (chunk,) = open_points(target).read_chunks()
    assert np.flatnonzero(chunk.excluded).tolist() == [4, 30]
    np.testing.assert_allclose(chunk.xyz[INDICES != 30], XYZ[INDICES != 30], rtol=0, atol=5e-4)
    assert ("1 points are too far" in caplog.text) == (value in (1e10, 0))
