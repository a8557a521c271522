"""Box files, as users and their programs save them."""

import numpy as np
import pytest
from point_files import save_file

from pointprime.errors import PointprimeError
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import get_box_path, read_boxes, write_boxes

HEADER = "x,y,z,length,width,height,yaw,class\n"
CLEAN = HEADER + "1.5,2,3,4,2,1.5,-0.5,car\n9,8,7,1,1,2,0,street light\n"


@pytest.fixture
def read_text(tmp_path):
    return lambda text, **units: read_boxes(save_file(tmp_path / "a.boxes.csv", text), **units)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        "\ufeffSite 4\r\n" + CLEAN.replace("\n", "\r\n\r\n").replace("yaw,class", "Yaw,Label"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("x,y,z", "x_center,y_center,z_center"),
        CLEAN.replace(",z,", ",z_center,"),
        "id," + CLEAN.replace("\n1", "\n#1,1").replace("\n9", '\n"#2",9'),
        CLEAN.replace("class", "class,note").replace("car", 'car,"two\nlines"'),
        CLEAN + "#5,5,5,1,1,1,0,removed\n",
    ],
)
def test_variant_is_read_like_the_clean_file(text, read_text):
    boxes = read_text(text)
    assert boxes.values.tolist() == [[1.5, 2, 3, 4, 2, 1.5, -0.5], [9, 8, 7, 1, 1, 2, 0]]
    assert boxes.labels == ["car", "street light"]


def test_header_alone_gives_no_boxes(read_text):
    assert read_text(HEADER).values.shape == (0, 7)


@pytest.mark.parametrize("yaw_name, yaw", [("yaw (gon)", 100), ("yaw [°]", 90), ("yaw_deg", 90)])
def test_stated_units_are_converted_to_those_of_the_cloud(yaw_name, yaw, read_text):
    text = f"x,y,z,length (cm),width (cm),height (m),{yaw_name},class\n1,2,3,400,200,1.5,{yaw},car"
    np.testing.assert_allclose(read_text(text).values, [[1, 2, 3, 4, 2, 1.5, np.pi / 2]])
    boxes = read_text(text, horizontal_metres=0.5, vertical_metres=0.001)
    np.testing.assert_allclose(boxes.values, [[1, 2, 3, 8, 4, 1500, np.pi / 2]])


@pytest.mark.parametrize(
    "original, replacement, message",
    [
        (",yaw", "", "line 1: the header lacks yaw"),
        (",z,", ",z_bottom,", "line 1: the header lacks z"),
        (HEADER, "", "line 1: the header lacks x, y, z"),
        (CLEAN, "", "line 1: the header lacks"),
        ("class", "class,X", "line 1: has two columns named 'x'"),
        (",2,0,", ",2,", "line 3: has 7 columns"),
        (",car", ",car,extra", "line 2: has 9 columns"),
        ("9,8", "9,eight", "line 3: has 'eight'"),
        ("9,8", "9,nan", "line 3: .*not finite"),
        ("3,4,2", "3,-4,2", "line 2: .*above zero"),
        ("-0.5", "90", r"line 2: .*radians.*'yaw \(deg\)'"),
        (",car", ",", "line 2: has no class"),
        ("yaw", "yaw (mil)", "unknown unit"),
        ("yaw", "yaw (m)", "is an angle"),
        ("length", "length (deg)", "is a length"),
        ("length", "length (cm)", "'width' states no unit"),
    ],
)
def test_malformed_file_is_refused_with_the_cause(original, replacement, message, read_text):
    with pytest.raises(PointprimeError, match=f"a.boxes.csv.*{message}"):
        read_text(CLEAN.replace(original, replacement))


def test_class_names_are_nfc_normalised(read_text):
    text = CLEAN.replace("car", "caf\xe9").replace("street light", "cafe\u0301")
    assert read_text(text).labels == ["caf\xe9", "caf\xe9"]


def test_class_names_are_not_spreadsheet_formulas(tmp_path):
    names = ["=1+1", 'a, "b"', "'s", "two\nlines"]
    write_boxes(tmp_path / "a.csv", Boxes(np.ones((4, 7)), names), np.ones(4))
    assert ",'=1+1," in (tmp_path / "a.csv").read_text()
    assert read_boxes(tmp_path / "a.csv").labels == names


def test_boxes_in_kilometres_keep_their_size(tmp_path):
    values = np.array([[650.00123, 2, 3, 0.00412, 0.00183, 0.000045, 1]])
    write_boxes(tmp_path / "a.csv", Boxes(values, ["car"]))
    np.testing.assert_allclose(read_boxes(tmp_path / "a.csv").values, values)


def test_box_file_suffix_may_be_capitalised(tmp_path):
    path = save_file(tmp_path / "Room.Boxes.CSV", CLEAN)
    assert get_box_path(tmp_path / "Room.laz").samefile(path)
