"""NPY, NPZ and float32 `.bin` files."""

import zipfile

import numpy as np
import pytest
from point_files import read_table, write_copy
from samples import DATA, needs_data

from pointprime.datasets.opening import open_points
from pointprime.errors import ColumnCountError, PointprimeError

POINT_COUNT = 1680  # divisible by 3 to 8, so the file size does not reveal the width
RNG = np.random.default_rng(0)
SCAN = np.c_[
    RNG.normal([0, 0, -1], [20, 12, 0.8], (POINT_COUNT, 3)),
    RNG.random(POINT_COUNT),
    RNG.integers(0, 32, (POINT_COUNT, 4)),
].astype("<f4")
WRITERS = {
    "a.npy": np.save,
    "a.npz": lambda path, matrix: np.savez(path, points=matrix),
    "a.bin": lambda path, matrix: matrix.tofile(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_columns_option_names_and_skips_columns(name, tmp_path):
    WRITERS[name](path := tmp_path / name, SCAN[:, [4, 0, 1, 2, 5, 3]])
    table = read_table(path, columns=["_", "x", "y", "z", "_", "intensity"])
    np.testing.assert_array_equal(table, SCAN[:, :4])
    with pytest.raises(ColumnCountError, match=f"{name}: .*6"):
        open_points(path, ["x", "y", "z", "intensity"])


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_label_column_of_a_matrix_is_replaced_in_that_matrix(name, tmp_path):
    WRITERS[name](path := tmp_path / name, np.array([[9.0, 1, 2, 3, 7], [8, 4, 5, 6, 7]]))
    columns = ["_", "x", "y", "z", "label"]
    copy = np.load(write_copy(path, {"label": [1, 2]}, unchanged=[1, 0], columns=columns))
    matrix = copy if name == "a.npy" else copy["points"]
    assert matrix.tolist() == [[9, 1, 2, 3, 7], [8, 4, 5, 6, 2]]


def test_npz_copy_keeps_other_members_without_unpickling_them(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, pos=SCAN[:2, :3], y=[7, 8], confidence=np.ones((2, 5)), metadata={"site": 4})
    np.testing.assert_array_equal(read_table(path, ["y_2"]), np.c_[SCAN[:2, :3], [7, 8]])
    name = open_points(path).get_unused_field_name("confidence")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(write_copy(path, {name: [1, 0]})) as copy:
        assert copy.namelist() == [*source.namelist(), "confidence_2.npy"]
        assert all(copy.read(member) == source.read(member) for member in source.namelist())


def test_text_field_of_a_structured_array_is_not_a_label_field(tmp_path):
    records = np.rec.fromrecords([(1.0, 2.0, 3.0, "tree")], names="x,y,z,label")
    np.save(path := tmp_path / "a.npy", records)
    field = open_points(path).choose_label_field("label", [5])
    assert np.load(write_copy(path, {field: [5]})).tolist() == [(1, 2, 3, "tree", 5)]


@pytest.mark.parametrize(
    "arrays, message",
    [
        ([np.array([{"xyz": SCAN}])], "Python objects"),
        ([SCAN[:100, :3].T], "Transpose it"),
        ([SCAN[:, 0]], "needs numbers of shape"),
        ([SCAN, SCAN], "promises 1,680 points, but"),
    ],
)
def test_npy_refusal_names_the_cause(arrays, message, tmp_path):
    with (tmp_path / "a.npy").open("wb") as stream:
        for array in arrays:
            np.save(stream, array)
    with pytest.raises(PointprimeError, match=message):
        open_points(tmp_path / "a.npy")


@pytest.mark.parametrize("width", [3, 5, 6, 7, 8])
def test_bin_of_another_width_is_refused_with_that_width(width, tmp_path):
    SCAN[:, :width].tofile(tmp_path / "a.bin")
    with pytest.raises(PointprimeError, match=f"seems to have {width} values per point.*--columns"):
        open_points(tmp_path / "a.bin")


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "<i4"])
def test_bin_of_another_data_type_is_refused(dtype, tmp_path):
    SCAN[:, :4].astype(dtype).tofile(tmp_path / "a.bin")
    with pytest.raises(PointprimeError, match="another data type"):
        open_points(tmp_path / "a.bin")


def test_bin_with_interleaved_beams_and_no_data_points_is_kitti(tmp_path):
    scan = SCAN[:, :4].copy()
    scan[::2, 2] += 10
    scan[::7] = 0
    scan[::11] = np.nan
    scan.tofile(tmp_path / "a.bin")
    np.testing.assert_array_equal(read_table(tmp_path / "a.bin"), scan)


@needs_data
def test_real_scans_are_accepted_only_with_their_true_width(tmp_path):
    paths = sorted(DATA.glob("semantickitti/sequences/*/velodyne/*.bin"))
    for index, path in enumerate(paths):  # without their label files, which confirm the width
        (tmp_path / f"{index}.bin").symlink_to(path)
    assert {open_points(path).format for path in tmp_path.iterdir()} == {"KITTI scan"}
    nuscenes_path = DATA / "formats" / "bin" / "nuscenes_scan.pcd.bin"
    rows = np.fromfile(nuscenes_path, "<f4").reshape(open_points(nuscenes_path).point_count, 5)
    rows[:, :4].tofile(tmp_path / "four.bin")
    assert open_points(tmp_path / "four.bin").point_count == len(rows)
    rows[: len(rows) // 4 * 4].tofile(tmp_path / "five.bin")
    with pytest.raises(PointprimeError, match="seems to have 5 values"):
        open_points(tmp_path / "five.bin")


def test_kitti_predictions_keep_the_labels_of_unchanged_points(tmp_path):
    SCAN[:3, :4].tofile(path := tmp_path / "a.bin")
    np.uint32([10, 5 << 16 | 40, 50]).tofile(tmp_path / "a.label")
    copy = write_copy(path, {"classification": [1, 2, 3]}, unchanged=[0, 1, 0])
    assert np.fromfile(copy, "<u4").tolist() == [1, 40, 3]


def test_kitti_labels_of_the_wrong_length_are_refused(tmp_path):
    SCAN[:500, :4].tofile(tmp_path / "scan.bin")
    np.zeros(499, "<u4").tofile(tmp_path / "scan.label")
    with pytest.raises(PointprimeError, match=r"500 points.*scan.label has 499 labels"):
        open_points(tmp_path / "scan.bin")
