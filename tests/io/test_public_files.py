"""Files that other programs wrote."""

import csv

import laspy
import numpy as np
import pytest
from samples import DATA, needs_data

import pointprime as pp
from pointprime.datasets.opening import open_points

pytestmark = needs_data
INDEX = DATA / "formats" / "EXPECTED.tsv"
ROWS = (
    list(csv.DictReader(INDEX.read_text().splitlines(), delimiter="\t")) if INDEX.exists() else []
)
# The index counts every finite point as valid, but these are beams with no echo, at (0, 0, 0).
NO_ECHO_COUNTS = {"ply/cloudcompare_scalar.ply": 5107}
for_each_file = pytest.mark.parametrize("row", ROWS, ids=lambda row: row["file"])


def read_coordinates(path):
    return np.concatenate(
        [np.empty((0, 3)), *(chunk.xyz for chunk in open_points(path).read_chunks())]
    )


@for_each_file
def test_count_and_bounds(row):
    (file,) = pp.inspect(INDEX.parent / row["file"])["files"]
    valid_count = int(row["valid_points"]) - NO_ECHO_COUNTS.get(row["file"], 0)
    assert (file["points"], file["valid_points"]) == (int(row["points"]), valid_count)
    for bound in ("min", "max"):
        expected = [float(number) for number in row[f"{bound}_xyz"].split()]
        assert (file[bound] or []) == pytest.approx(expected, abs=2e-6)


@for_each_file
def test_prediction_preserves_every_point(row, trained, tmp_path):
    source = INDEX.parent / row["file"]
    (file,) = pp.predict(trained, source, tmp_path, confidence=True)["files"]
    copy = tmp_path / file["output"]
    np.testing.assert_allclose(read_coordinates(copy), read_coordinates(source), atol=1e-5, rtol=0)
    if source.suffix in (".las", ".laz"):
        original = laspy.read(source)
        written = laspy.read(copy)
        # laspy calls a field ExtraBytes if a second record describes it. The copy has its name.
        for name, written_name in zip(
            *(las.point_format.dimension_names for las in (original, written))
        ):
            assert name in (written_name, "ExtraBytes")
            if name != "classification":
                np.testing.assert_array_equal(written[written_name], original[name], name)
        assert len(written.point_format.dimensions) > len(original.point_format.dimensions)
        assert written.header.version == original.header.version
        assert written.header.parse_crs() == original.header.parse_crs()
        assert not written.header.vlrs.get_by_id("copc")


def test_directory_of_mixed_formats_and_notes_is_read():
    assert len(pp.inspect(INDEX.parent)["files"]) >= len(ROWS)


@pytest.mark.parametrize(
    "data, min_size, max_size",
    [
        ("semantickitti/sequences/01", 0.1, 0.1),
        ("aerial/train", 0.2, 0.5),
        ("aerial/sparse", 1.5, 3),
        ("sunrgbd/*/000001_pc.npz", 0.02, 0.05),
    ],
)
def test_voxel_sizes_suit_each_kind_of_survey(data, min_size, max_size):
    assert min_size <= pp.inspect(DATA / data)["settings"]["voxel_size"] <= max_size
