"""Class codes in a file beside the cloud."""

import numpy as np
import pytest
from point_files import read_table, save_file, write_copy
from samples import write_las

from pointprime.datasets.opening import open_points
from pointprime.errors import PointprimeError

XYZ = np.array([[1.5, 2, 3], [4.5, 5, 6], [0.5, 8, 9]])


@pytest.fixture
def cloud_path(tmp_path):
    np.savetxt(tmp_path / "station.txt", XYZ, "%g")
    return tmp_path / "station.txt"


def read_codes(path, **options):
    return read_table(path, ["classification"], **options)[:, 3].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "5\n2\n300\n",
        "\ufeff5\r\n2\r\n300",
        "Site 4\nlabel\n5\n\n2\n# checked\n300\n\n",
        '"5";\n"2,0";\n3.0e2;\n',
    ],
)
def test_semantic3d_labels_are_found_without_the_option(text, cloud_path):
    label_path = save_file(cloud_path.with_suffix(".labels"), text)
    assert open_points(cloud_path).label_path == label_path
    assert read_codes(cloud_path) == [5, 2, 300]


@pytest.mark.parametrize(
    "label_file", ["_labels.npy", "./station_labels.npy", "station_labels.npy"]
)
def test_option_is_a_suffix_or_a_path(label_file, cloud_path, monkeypatch):
    monkeypatch.chdir(cloud_path.parent)
    np.save("station_labels.npy", [[5], [2], [-1]])
    assert read_codes(cloud_path, label_file=label_file) == [5, 2, -1]


def test_labels_override_those_of_a_las_file_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("pointprime.io.las.CHUNK_POINTS", 2)
    path = write_las(tmp_path / "a.las", XYZ, np.array([1, 1, 1]), crs="EPSG:2263")
    save_file(tmp_path / "a.codes", "5\n2\n7\n")
    assert read_codes(path, label_file=".codes") == [5, 2, 7]
    cloud = open_points(path, label_file=".codes")
    assert cloud.units == open_points(path).units
    assert cloud.label_scheme is None


def test_cloud_without_its_label_file_is_unlabelled(tmp_path):
    cloud = open_points(
        save_file(tmp_path / "a.csv", "x,y,z,class\n1,2,3,4\n"), label_file=".codes"
    )
    assert cloud.fields == ()
    assert "a.codes does not exist" in str(
        cloud.make_missing_field_error("classification", "so no labels")
    )


def test_copy_gets_a_label_column_and_the_label_file_is_not_modified(cloud_path):
    label_path = save_file(cloud_path.with_suffix(".labels"), "5\n2\n7\n")
    field = open_points(cloud_path).choose_label_field("classification", [1])
    copy = write_copy(cloud_path, {field: [1, 1, 1]}, unchanged=[0, 1, 0])
    assert copy.read_text() == "1.5 2 3 1\n4.5 5 6 2\n0.5 8 9 1\n"
    assert label_path.read_text() == "5\n2\n7\n"


@pytest.mark.parametrize(
    "content, message",
    [
        ("5\n2\n", r"has 3 points, but .*station.labels has 2 labels"),
        ("5\ntree\n2\n", "line 2: has 'tree' where a class code is expected"),
        ("1,5\n2,2\n3,2\n", "line 1: has '1,5'"),
        (np.uint32([5, 2, 7]).tobytes(), "binary or UTF-16"),
    ],
)
def test_malformed_label_file_is_refused(content, message, cloud_path):
    save_file(cloud_path.with_suffix(".labels"), content)
    with pytest.raises(PointprimeError, match=message):
        open_points(cloud_path)


@pytest.mark.parametrize("label_file, message", [("x.txt", "not a file"), (".txt", "point cloud")])
def test_wrong_option_is_refused(label_file, message, cloud_path):
    with pytest.raises(PointprimeError, match=f"--label-file {label_file} .*{message}"):
        open_points(cloud_path, label_file=label_file)
