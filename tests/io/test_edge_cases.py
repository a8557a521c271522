"""The synthetic files in `edge-cases/` that are not LAS. All hold the points of `plain.las`."""

import laspy
import numpy as np
import pytest
from point_files import read_table
from samples import DATA, needs_data

from pointprime.datasets.opening import open_points
from pointprime.io.field_names import find_field
from pointprime.io.pointfile import COLOURS

pytestmark = needs_data
DIRECTORY = DATA / "edge-cases"
SEMANTIC3D_COLUMNS = ("x", "y", "z", "intensity", *COLOURS)


@pytest.fixture(scope="module")
def control():
    return laspy.read(DIRECTORY / "plain.las")


def assert_same_points(xyz, expected):
    np.testing.assert_allclose(xyz - xyz.min(0), expected - expected.min(0), atol=2e-3)


@pytest.mark.parametrize(
    "name",
    [
        "comment_local_date.ply",
        "dales_layout.ply",
        "header_then_count.txt",
        "semantic3d/station.txt",
    ],
)
def test_points_and_labels_equal_the_control(name, control):
    field = find_field("classification", open_points(DIRECTORY / name).fields)
    table = read_table(DIRECTORY / name, [field])
    assert_same_points(table[:, :3], control.xyz)
    np.testing.assert_array_equal(table[:, 3], control.classification)


def test_copy_keeps_the_comment(tmp_path):
    cloud = open_points(DIRECTORY / "comment_local_date.ply")
    cloud.write_copy(tmp_path / "a.ply", {"confidence": np.ones(3000, np.float32)})
    assert "comment Created 2024年3月5日\n".encode() in (tmp_path / "a.ply").read_bytes()


@pytest.mark.parametrize("name", ["bag_padding.pcd", "bag_count_zero.pcd"])
def test_padded_pcd_has_all_its_rows(name, control, tmp_path):
    table = read_table(DIRECTORY / name)
    is_valid = table[:, :3].any(1)
    assert (len(table), is_valid.sum()) == (4096, 3000)
    assert_same_points(np.sort(table[is_valid, :3], 0), np.sort(control.xyz, 0))
    open_points(DIRECTORY / name).write_copy(tmp_path / name, {"label": is_valid.astype(np.uint8)})
    np.testing.assert_array_equal(read_table(tmp_path / name), np.c_[table, is_valid])


def test_float_colours_equal_those_of_the_named_semantic3d_columns():
    path = DIRECTORY / "header_then_count.txt"
    fields = [find_field(name, open_points(path).fields) for name in COLOURS]
    expected = read_table(DIRECTORY / "semantic3d/station.txt", COLOURS, columns=SEMANTIC3D_COLUMNS)
    np.testing.assert_array_equal((255 * read_table(path, fields)[:, 3:]).round(), expected[:, 3:])
