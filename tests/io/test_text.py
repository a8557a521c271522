"""Text point clouds, as users and their programs save them."""

import numpy as np
import pytest
from point_files import read_table, save_file, write_copy

from pointprime.datasets.opening import open_points
from pointprime.errors import ColumnCountError, PointprimeError
from pointprime.io.table import is_point_table

CLEAN = """x,y,z,class
650000.25,6860000.5,-1.75,2
650001.5,6860002.25,3.5,6
650003.75,6860001.5,4.25,2
"""
HEADER, *LINES = CLEAN.splitlines()
BARE = CLEAN.partition("\n")[2]
ROWS = [[float(cell) for cell in line.split(",")] for line in LINES]
XYZ = [row[:3] for row in ROWS]


def add_column(name, cells, template="{cell},{line}\n"):
    pairs = zip([name, *cells], CLEAN.splitlines())
    return "".join(template.format(cell=cell, line=line) for cell, line in pairs)


VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "padded spaces": CLEAN.replace(",", "   "),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "upper case": CLEAN.upper(),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Survey of 3 May 2024, sheet 7\n\n" + CLEAN,
    "commented header": "//" + CLEAN,
    "header with another separator": "# x y z class\n" + BARE,
    "count line": f"//{HEADER}\n3\n{BARE}",
    "count line that is too low": f"//{HEADER}\n2\n{BARE}",
    "units row without units": f"{HEADER}\n-,-,-,-\n{BARE}",
    "repeated header": CLEAN.replace("\n650003", f"\n{HEADER}\n650003"),
    "no final line ending": CLEAN.rstrip(),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "uneven trailing separators": CLEAN.replace(",6\n", ",6,,\n"),
    "quoted decimal commas": "".join(
        '"' + line.replace(",", '"|"').replace(".", ",").replace("|", ",") + '"\n'
        for line in CLEAN.splitlines()
    ),
    "survey names": CLEAN.replace("x,y,z", "Easting (m),Northing (m),Elevation (m)"),
    "Unicode minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "comments": CLEAN.replace("\n650001", "\n# scan 2 of 3\n#1.5,2.5,3.5,2\n650001"),
    "identifiers with #": add_column("id", ["#1", "#2", "#3"]),
    "quoted identifiers with #": add_column("id", ["P1", '"#2"', '"# 3"']),
    "identifiers with # and spaces": add_column("id", ["#1", "#2", "#3"]).replace(",", " "),
    "quoted line breaks": add_column("note", ['"a\nb"', '"c,\r\n\n""d"""', '"\n#"']),
    "ditto marks": add_column("note", ["kerb", '"', '"'], "{line},{cell}\n"),
    "inch marks": add_column("note", ['6" pipe', '8" pipe', "tap"]),
    "omitted last cell": add_column("note", [",a", "", ",c"], "{line}{cell}\n").replace(
        "sn", "s,n"
    ),
    "quoted spaces": add_column("note", ['"a b"', '"c d e"', "f"]).replace(",", " "),
}


@pytest.fixture(params=[1, 1 << 18])
def small_and_large_blocks(request, monkeypatch):
    """With one line per block, the fast path for blocks that hold only points is used too."""
    monkeypatch.setattr("pointprime.io.cells.BLOCK_SIZE", request.param)


@pytest.fixture
def save_text(tmp_path):
    return lambda content, name="cloud.csv": save_file(tmp_path / name, content)


@pytest.mark.usefixtures("small_and_large_blocks")
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_is_read_and_labelled_like_the_clean_file(variant, save_text):
    path = save_text(VARIANTS[variant])
    assert is_point_table(path)
    assert read_table(path).tolist() == ROWS
    field = open_points(path).choose_label_field("classification", [5])
    copy = write_copy(path, {field: [5, 5, 5], "confidence": [0.5, 0.25, 1]}, unchanged=[0, 1, 0])
    assert read_table(copy).tolist() == np.c_[XYZ, [5, 6, 5], [0.5, 0.25, 1]].tolist()


@pytest.mark.usefixtures("small_and_large_blocks")
@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.replace("3.5,6", "3.5 m,6"), "line 3: has '3.5 m' where a number is expected"),
        (CLEAN.replace("650001.5", "#REF!"), "line 3: has '#REF!'"),
        (CLEAN.replace(",3.5,6", ""), "line 3: has 2 columns"),
        (add_column("note", ['"a\nb"', "c", "d"]).replace("4.25", "?"), "line 5: has '[?]'"),
        (add_column("id", ["#1", "#2", "#3"]).replace("3.5", "?"), "line 3: has '[?]'"),
        (CLEAN.replace(".", ","), "use no comma both in and between numbers"),
        (CLEAN.replace("x,y,z", "one,two,three"), "header that names the columns x, y and z"),
        ("lat,lon,depth\n1.5,2.5,3.5\n", "name the columns with --columns"),
        (
            add_column("id", "abc") + "Total,1950005.5,20580004.25,6,10\n",
            "a summary and not a point",
        ),
        ("650009.5,6860000\n" + BARE, "line 1: '650009.5,6860000' is neither a row"),
        (CLEAN.replace("class", "X"), "two columns named"),
        (f"{HEADER}\n4\n{BARE}", "promises 4 points, but it has 3"),
        ("1,234.5\t1.5\t2.5\t3.5\n" * 3, "column 1 has '1,234.5'"),
        (CLEAN.replace("x,", "x (links),"), r"'x \(links\)' states an unknown unit"),
        (CLEAN.replace("z,", "z (0.1 mm),"), "unknown unit"),
        (CLEAN.replace("x,y", "x (m),y (ft)"), "different units"),
        (CLEAN.replace("z,", "z (deg),"), "angular unit"),
        (CLEAN + "1" * 70_000, "line of over 65,536 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_refusal_names_the_cause(content, message, save_text):
    with pytest.raises(PointprimeError, match=f"cloud.csv.*{message}"):
        read_table(save_text(content))


@pytest.mark.parametrize(
    "numbers", ["1 2 3", "1 2 4", "9 7 2", "7 1003 12", "1.0 2.0 5.0", "4 4 5"]
)
def test_numbered_rows_without_a_header_need_the_columns_option(numbers, save_text):
    path = save_text(add_column("id", numbers.split()).partition("\n")[2])
    assert is_point_table(path)
    with pytest.raises(PointprimeError, match=r"seems to number the points.*--columns"):
        open_points(path)
    assert read_table(path, columns=["_", "x", "y", "z", "class"]).tolist() == ROWS


@pytest.mark.parametrize(
    "content",
    [
        BARE,
        "0,1,2,3\n" + BARE,
        BARE.replace("-", "\N{MINUS SIGN}"),
        add_column("id", ["#1", "#2", "#3"]).partition("\n")[2],
        add_column("id", ["P1,a,b", "P2,a,b", "P3,a,b"]).partition("\n")[2],
    ],
)
def test_rows_without_names_are_discovered_and_read(content, save_text):
    path = save_text(content)
    assert is_point_table(path)
    assert read_table(path).tolist() == ROWS
    assert read_table(write_copy(path, {"label": [7, 8, 9]}))[:, 4].tolist() == [7, 8, 9]


def test_integer_coordinates_are_not_point_numbers(save_text):
    path = save_text("1500 200 30 7\n1200 250 35 9\n1800 100 32 8\n")
    assert read_table(path)[:, 0].tolist() == [1500, 1200, 1800]


@pytest.mark.parametrize("content", [BARE, BARE.replace("\n", ",\n"), "a,b,c,d\n" + BARE])
def test_columns_option_names_and_skips_columns(content, save_text):
    path = save_text(content)
    columns = ["y", "x", "z", "_"]
    assert read_table(path, columns=columns).tolist() == [[y, x, z] for x, y, z in XYZ]
    with pytest.raises(ColumnCountError, match="has 4 columns, but --columns x,y,z names 3"):
        open_points(path, ["x", "y", "z"])
    with pytest.raises(PointprimeError, match="must include x, y and z"):
        open_points(path, ["x", "y", "_", "_"])
    with pytest.raises(PointprimeError, match="repeats 'z'"):
        open_points(path, ["x", "y", "z", "Z"])


def test_columns_option_is_ignored_if_the_header_has_names(save_text):
    assert read_table(save_text(CLEAN), columns=["z", "y", "x"]).tolist() == ROWS


US_FOOT = 1200 / 3937


@pytest.mark.parametrize(
    "header, horizontal, vertical",
    [
        ("X (ftUS),Y (ftUS),Z (ftUS)", US_FOOT, US_FOOT),
        ("X (US survey feet),Y (US survey feet),Z [metres]", US_FOOT, 1),
        ("X (in),Y (in),Z (in inches)", 0.0254, 0.0254),
        ("X (km),Y (km),Z (m a.s.l.)", 1000, 1),
        ("x_cm,y_cm,z_mm", 0.01, 0.001),
        ("Easting_us_ft,Northing usft,Elevation (ft NAVD88)", US_FOOT, 0.3048),
        ("X (Easting),Y (ft),Z (NAVD88)", 0.3048, None),
        ("x,y,z\nft,ft,m", 0.3048, 1),
        ("Units: US Survey Feet\nVertical units = m\nx,y,z", US_FOOT, 1),
        ("X (US survey feet) Y (US survey feet) Z (m)", US_FOOT, 1),
    ],
)
def test_units_in_the_header_are_read(header, horizontal, vertical, save_text):
    row = "1.5,2.5,3.5" if "," in header else "1.5 2.5 3.5"
    path = save_text(f"{header}\n{row}\n")
    units = open_points(path).units
    assert units.horizontal.metres == horizontal
    assert (units.vertical and units.vertical.metres) == vertical
    assert read_table(write_copy(path, {"label": [4]})).tolist() == [[1.5, 2.5, 3.5, 4]]


def test_z_with_a_unit_takes_precedence_over_height(save_text):
    assert read_table(save_text("x,y,height,z_ft\n1,2,9,3\n")).tolist() == [[1, 2, 3, 9]]


def test_missing_values_are_nan(save_text):
    path = save_text("x,y,z,class\n1,2,3,NA\n1,2,3,\n1,2,3,#N/A\n1,2,3,5\n")
    np.testing.assert_array_equal(read_table(path)[:, 3], [np.nan, np.nan, np.nan, 5])


def test_repeated_field_is_numbered(save_text):
    path = save_text("x,y,z,time,time\n1,2,3,4,5\n")
    assert read_table(path, ["time_2", "time"]).tolist() == [[1, 2, 3, 5, 4]]


def test_copy_keeps_all_other_bytes(save_text):
    path = save_text(b'\xef\xbb\xbfnote;x;y;z\r\n"caf\xe9;\n007";1.0;2.00;3e0\r\n')
    expected = b'\xef\xbb\xbfnote;x;y;z;label\r\n"caf\xe9;\n007";1.0;2.00;3e0;4\r\n'
    assert write_copy(path, {"label": [4]}).read_bytes() == expected


def test_text_columns_are_never_replaced(save_text):
    path = save_text("x,y,z,Classification,confidence\n1,2,3,tree,high\n")
    cloud = open_points(path)
    names = [
        cloud.choose_label_field("classification", [5]),
        cloud.get_unused_field_name("confidence"),
    ]
    expected = (
        "x,y,z,Classification,confidence,classification_2,confidence_2\n1,2,3,tree,high,5,5\n"
    )
    assert write_copy(path, dict.fromkeys(names, (5,))).read_text() == expected
    assert "'Classification' does not hold one number" in str(
        cloud.make_missing_field_error("classification", "")
    )
    with pytest.raises(PointprimeError, match="'confidence' cannot be replaced"):
        write_copy(path, {"confidence": [0.5]})


@pytest.mark.parametrize(
    "name, content",
    [
        ("notes.txt", "Flown in May.\n"),
        ("notes.txt", "Tiles 1 2 and 3 were flown in May.\n"),
        ("notes.txt", "Survey\nof the\nold site\nOffset 1 2 3\n"),
        ("cloud_labels.txt", "1\n2\n2\n"),
        ("files.txt", "a.laz\nb.laz\n"),
        ("Room.Boxes.CSV", "x,y,z,length,width,height,yaw,class\n1,2,3,1,1,1,0,car\n"),
    ],
)
def test_other_text_files_are_neither_discovered_nor_opened(name, content, save_text):
    path = save_text(content, name)
    assert not is_point_table(path)
    with pytest.raises(PointprimeError, match=name):
        open_points(path)
