"""PLY files. plyfile is the independent writer and reader where it supports the layout."""

import numpy as np
import pytest
from plyfile import PlyData, PlyElement
from point_files import read_table, save_file, write_copy

from pointprime.datasets.opening import open_points
from pointprime.errors import PointprimeError

XYZ_FIELDS = [("x", "f4"), ("y", "f4"), ("z", "f4")]
ROWS = [(1, 2, 3, 7), (4, 5, 6, 8), (7, 8, 9, 9)]

for_each_encoding = pytest.mark.parametrize(
    "options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}], ids=str
)


def describe_vertices(name="vertex"):
    return PlyElement.describe(np.array(ROWS, [*XYZ_FIELDS, ("label", "u1")]), name)


def describe_faces(*faces):
    rows = np.array([(np.int32(face),) for face in faces], [("vertex_indices", object)])
    return PlyElement.describe(rows, "face")


@for_each_encoding
@pytest.mark.parametrize("last_face", [[2, 1, 0], [0, 1, 2, 1]])
@pytest.mark.parametrize("order", [1, -1])
def test_copy_keeps_the_faces_and_widens_the_label(options, last_face, order, tmp_path):
    elements = [describe_vertices(), describe_faces([0, 1, 2], last_face)]
    PlyData(elements[::order], **options).write(path := tmp_path / "a.ply")
    columns = {"label": np.int32([300, 1, 2]), "confidence": np.float32([0.5, 1, 0])}
    copy = PlyData.read(write_copy(path, columns, unchanged=[0, 1, 0]))
    assert [face.tolist() for face in copy["face"]["vertex_indices"]] == [[0, 1, 2], last_face]
    assert copy["vertex"].data.tolist() == [(1, 2, 3, 300, 0.5), (4, 5, 6, 8, 1), (7, 8, 9, 2, 0)]


@pytest.mark.parametrize("text", [True, False])
@pytest.mark.parametrize("lists", [[[1], [2]], [[1], [2, 3]]])
def test_list_in_the_vertex_element_is_kept_and_never_replaced(text, lists, tmp_path):
    rows = [(np.int32(items), 1, 2, 3, 4) for items in lists]
    vertices = np.array(rows, [("confidence", object), *XYZ_FIELDS, ("label", "u1")])
    PlyData([PlyElement.describe(vertices, "vertex")], text=text).write(path := tmp_path / "a.ply")
    name = open_points(path).get_unused_field_name("confidence")
    copy = write_copy(path, {"label": [5, 6], name: [0.5, 1]})
    assert read_table(copy, ["label", "confidence_2"]).tolist() == [
        [1, 2, 3, 5, 0.5],
        [1, 2, 3, 6, 1],
    ]
    assert [items.tolist() for items in PlyData.read(copy)["vertex"]["confidence"]] == lists


@for_each_encoding
@pytest.mark.parametrize("comment", ["2024年3月5日".encode(), b"caf\xe9"])
def test_non_ascii_comment_and_other_element_name_are_kept(options, comment, tmp_path):
    path = tmp_path / "a.ply"
    PlyData([describe_vertices("testing")], comments=["DATE"], **options).write(path)
    save_file(path, path.read_bytes().replace(b"DATE", comment))
    np.testing.assert_array_equal(read_table(path), ROWS)
    assert write_copy(path, {"label": [7, 8, 9]}).read_bytes() == path.read_bytes()


def test_repeated_property_and_extra_digits_are_kept(tmp_path):
    properties = "".join(f"property float {name}\r\n" for name in ("x", "y", "z", "time", "time"))
    header = f"ply\r\nformat ascii 1.0\r\nelement vertex 1\r\n{properties}"
    path = save_file(tmp_path / "a.ply", f"{header}end_header\r\n6860000.123 2 3 4 5\r\n")
    assert read_table(path, ["time", "time_2"]).tolist() == [[6860000.123, 2, 3, 4, 5]]
    expected = f"{header}property uchar label\r\nend_header\r\n6860000.123 2 3 4 5 9\r\n"
    assert write_copy(path, {"label": np.uint8([9])}).read_bytes() == expected.encode()


@for_each_encoding
@pytest.mark.parametrize("count", [0, 2])
def test_header_count_that_is_too_low_is_refused_with_both_counts(options, count, tmp_path):
    PlyData([describe_vertices()], **options).write(path := tmp_path / "a.ply")
    save_file(path, path.read_bytes().replace(b"vertex 3", b"vertex %d" % count))
    with pytest.raises(PointprimeError, match=rf"promises {count} points, but it has .* 3\."):
        read_table(path)
