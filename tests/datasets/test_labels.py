"""Reading point and polygon labels, and matching them to clouds."""

import numpy as np
import pyogrio
import pyproj
import pytest
import shapely
from samples import DATA, MAP_ORIGIN, needs_data, write_label_table, write_las

from pointprime.datasets.discovery import find_files
from pointprime.datasets.labels import matching
from pointprime.datasets.labels.assignment import assign_labels
from pointprime.datasets.labels.source import LabelSource
from pointprime.datasets.opening import open_scan
from pointprime.errors import PointprimeError
from pointprime.io.las import LasFile
from pointprime.settings import Settings

CRS = "EPSG:2154"
X, Y, Z = MAP_ORIGIN
GROUND_POINT_COUNT = 1600


def make_scene():
    """A 20 m square of ground with a spacing of 0.5 m, and a canopy 8 m above its first 5 m."""
    x, y = np.mgrid[0:20:0.5, 0:20:0.5].reshape(2, -1)
    ground = np.column_stack([x, y, np.zeros_like(x)])
    canopy = ground[(x < 5) & (y < 5)] + (0.1, 0.1, 8)
    return np.concatenate([ground, canopy])


@pytest.fixture
def tile(tmp_path):
    return write_las(tmp_path / "tile.las", make_scene() + MAP_ORIGIN, crs=CRS)


def assign(path, *clouds, **options):
    scans = list(map(open_scan, clouds))
    return assign_labels(LabelSource.from_path(path), scans, Settings.from_options(**options))


def read_codes(scan):
    return np.concatenate([cloud.codes for cloud in scan.read_clouds((), "classification")])


def read_labelled_points(path, cloud, **options):
    """Return the code of each labelled point, by its position in the scene."""
    codes = read_codes(assign(path, cloud, **options).labelled[0])
    rows = np.flatnonzero(~np.isnan(codes))
    return dict(zip(map(tuple, make_scene()[rows].round(1).tolist()), codes[rows].tolist()))


def write_layer(path, geometries, classes, crs=CRS, column="class", layer=None):
    geometries = shapely.transform(geometries, lambda xy: xy + MAP_ORIGIN[:2])
    if crs not in (CRS, None):
        transformer = pyproj.Transformer.from_crs(CRS, crs, always_xy=True)
        geometries = shapely.transform(geometries, transformer.transform, interleaved=False)
    pyogrio.raw.write(
        path,
        shapely.to_wkb(geometries),
        [np.array(classes, object)],
        [column],
        layer=layer,
        crs=crs,
        geometry_type="Unknown",
    )
    return path


@pytest.mark.parametrize(
    "text",
    [
        "x,y,z,class\n650010,6860010,40,2\n650001.1,6860001.1,48,5\n650003,6860003,40,\n",
        "\ufeffsep=;\r\nClass;X;Y;Z\r\nGround;650010,04;6860010;40\r\n5;650001,1;6860001,1;48\r\n",
        "//X Y Z Classification\n2\n650010 6860010 40 2.000\n650001.1 6860001.1 48 5.000\n",
        "ground,650010.00,6860010.00,40.00\nhigh vegetation,650001.10,6860001.10,48.00\n",
        "650010.0 6860010.0 40.0 2\n650001.1 6860001.1 48.0 5\n",
        'WKT,kind\n"POINT Z (650010 6860010 40)",2\n"MULTIPOINT Z ((650001.1 6860001.1 48))",5\n',
        "X,Y,fid,class\n650010.01,6860010.01,1,ground\n650001.02,6860001.02,2,High-Vegetation\n",
        "X,Y,Z,class\n650010.01,6860010.01,0,ground\n650001.02,6860001.02,0,5\n",
        "file,x,y,z,class\n.\\tile.las,650010,6860010,40,2\ntile.las,650001.1,6860001.1,48,5\n",
    ],
)
def test_table_dialects_give_the_same_labels(tile, tmp_path, text):
    path = tmp_path / "labels.csv"
    path.write_bytes(text.encode())
    assert read_labelled_points(path, tile) == {(10, 10, 0): 2, (1.1, 1.1, 8): 5}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (",650010,6860010,44.00,6", r"row 4: has no point near it.* 4 m away"),
        (",10,10,0,6", "row 4: has no point near it"),
        (",650010.01,6860010,40,6", "row 2 and row 4: give the same point both"),
        ("other.las,650010,6860010,40,2", r"row 4: its file .*other.las is not in DATA"),
        (",650010 m,6860010,40,2", "row 4: its x is '650010 m'"),
        (",650011,6860010,40,2.5", "row 4: its class is 2.5"),
        (",650011,5,6860010,40,2", "row 4: has 6 cells for 5 columns"),
    ],
)
def test_bad_label_is_reported_by_its_row(tile, tmp_path, row, message):
    rows = [("", X + 10, Y + 10, Z, 2), ("", X + 12, Y + 10, Z, 6), (row,)]
    with pytest.raises(PointprimeError, match=message):
        assign(write_label_table(tmp_path / "labels.csv", rows, "file,x,y,z,class"), tile)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Point #1,1.5,2.5,3.5\nPoint #7,1.5,2.5,4.5\n", "rename each label"),
        (b"0,1.5,2.5,3.5\n1,1.5,2.5,4.5\n", "numbers the points"),
        (b"x,y,z\n1,2,3\n", "no column named 'class'"),
        (b"x,y,z,class\n1,2,3,\n", "no row with a class"),
        (b"x,y,z,class\n1,2,3,b\xe2ti\n", "row 2: its class is not UTF-8"),
        ("x,y,z,class\n1,2,3,4\n".encode("utf-16"), "UTF-16"),
        (b"", "Add a header"),
    ],
)
def test_unusable_table_is_refused(tmp_path, content, message):
    path = tmp_path / "labels.txt"
    path.write_bytes(content)
    with pytest.raises(PointprimeError, match=message):
        LabelSource.from_path(path)


def test_label_must_name_its_file_among_sensor_frames(tmp_path):
    clouds = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for path in clouds:
        np.save(path, make_scene() - (10.2, 10.2, 2))
    rows = [(0.3, 0.3, -2, "floor"), (1.3, 0.3, -2, 0)]
    with pytest.raises(PointprimeError, match=r"row 2: fits both .*a.npy and .*b.npy"):
        assign(write_label_table(tmp_path / "labels.csv", rows), *clouds)
    rows = [("b.npy", *row) for row in rows]
    result = assign(write_label_table(tmp_path / "labels.csv", rows, "file,x,y,z,class"), *clouds)
    assert [scan.path for scan in result.labelled] == clouds[1:]
    assert result.settings.names == {1: "floor"}
    assert result.settings.unlabelled_code not in (0, 1)


def test_tiles_whose_bounds_hold_no_label_are_not_decoded(tile, tmp_path, monkeypatch):
    overlapping = write_las(tmp_path / "overlap.las", make_scene() + MAP_ORIGIN + (10, 0, 0))
    distant = write_las(tmp_path / "distant.las", make_scene() + MAP_ORIGIN + 100)
    decoded = set()
    decode_chunks = LasFile.decode_chunks

    def record_decoding(file, fields):
        decoded.add(file.path)
        return decode_chunks(file, fields)

    monkeypatch.setattr(LasFile, "decode_chunks", record_decoding)
    rows = [(X + 15, Y + 10, Z, 2), (X + 1, Y + 10, Z, 6)]
    labels = write_label_table(tmp_path / "labels.csv", rows)
    result = assign(labels, tile, overlapping, distant)
    assert decoded == {tile, overlapping}
    assert [np.nansum(read_codes(scan)) for scan in result.labelled] == [8, 2]

    monkeypatch.setattr(matching, "MAX_UNBOUNDED_POINTS", 0)
    with pytest.raises(PointprimeError, match="row 4: covers no valid point"):
        assign(write_label_table(labels, [*rows, (1, 2, 3, 2)]), tile, distant)
    assert distant not in decoded


def test_fractions_are_balanced_and_nested(tile, tmp_path):
    rows = [(X + x, Y + 10 + code, Z, code) for x in range(8) for code in (2, 6)]
    labels = write_label_table(tmp_path / "labels.csv", rows)
    quarter, half = (read_labelled_points(labels, tile, fraction=value) for value in (0.25, 0.5))
    assert sorted(quarter.values()) == [2, 2, 6, 6]
    assert len(half) == 8
    assert quarter.items() < half.items()


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("name", "crs"), [("a.gpkg", CRS), ("a.geojson", "EPSG:4326"), ("a.shp", None)]
)
def test_polygons_label_one_surface_and_leave_holes_out(tile, tmp_path, name, crs):
    hole = shapely.box(9.8, 9.8, 12.2, 12.2)
    ground = shapely.box(-0.2, -0.2, 15.2, 15.2).difference(hole)
    trees = shapely.MultiPolygon(
        [shapely.box(-0.2, -0.2, 1.8, 1.8), shapely.box(2.8, 2.8, 4.8, 4.8)]
    )
    path = write_layer(tmp_path / name, [ground, trees, hole], ["ground", "5", None], crs, "cover")
    points = read_labelled_points(path, tile)
    assert {(z, code) for (_, _, z), code in points.items()} == {(0, 2), (8, 5)}
    assert list(points.values()).count(2) == 31**2 - 5**2
    assert list(points.values()).count(5) == 2 * 4**2


def test_overlapping_polygons_conflict_unless_the_overlap_is_a_sliver(tile, tmp_path):
    west = shapely.box(5.8, 5.8, 12.2, 19.8)
    path = tmp_path / "labels.gpkg"
    write_layer(path, [west, shapely.box(11.8, 5.8, 19.8, 19.8)], ["ground", "water"])
    points = read_labelled_points(path, tile)
    assert [points.get((x, 10, 0)) for x in (11.5, 12, 12.5)] == [2, None, 9]
    write_layer(path, [west, shapely.box(8.8, 5.8, 19.8, 19.8)], ["ground", "water"])
    with pytest.raises(PointprimeError, match="feature 1 and feature 2: give the same"):
        assign(path, tile)


def test_point_and_polygon_layers_are_combined(tile, tmp_path):
    path = tmp_path / "labels.gpkg"
    write_layer(path, [shapely.Point(1, 1.05)], ["5"], "EPSG:3857", layer="clicks")
    write_layer(path, [shapely.box(9.8, 9.8, 10.2, 10.2)], ["2"], layer="areas")
    write_layer(path, [shapely.box(0, 0, 20, 20)], ["survey"], column="title", layer="extent")
    assert read_labelled_points(path, tile) == {(10, 10, 0): 2, (1.1, 1.1, 8): 5}
    write_layer(path, [shapely.LineString([(0, 0), (1, 1)])], ["2"], layer="roads")
    with pytest.raises(PointprimeError, match="layer 'roads', feature 1: is a LineString"):
        assign(path, tile)


def test_digest_of_a_shapefile_covers_its_attributes(tmp_path):
    path = tmp_path / "labels.shp"
    digests = {
        LabelSource.from_path(write_layer(path, [shapely.Point(1, 1)], [name])).sha256
        for name in ("tree", "roof")
    }
    assert len(digests) == 2


def test_label_tables_beside_clouds_are_not_clouds(tile, tmp_path):
    rows = [(1, 2, 3, 4)] * 3
    write_label_table(tmp_path / "labels-2.csv", rows)
    named = write_label_table(tmp_path / "survey.csv", rows)
    assert find_files(tmp_path) == [named, tile]
    assert find_files(tmp_path, label_sources=[named]) == [tile]


@needs_data
@pytest.mark.parametrize(
    ("name", "data"),
    [("street-0.csv", f"@{DATA}/splits/street-few.txt"), ("aerial-0.csv", "aerial/val")],
)
def test_real_labels_land_on_points_with_that_stored_code(name, data):
    path = DATA / "point-labels" / name
    clouds = find_files(data if data.startswith("@") else DATA / data)
    point_count = 0
    for scan in assign(path, *clouds).labelled:
        codes = np.concatenate(
            [c.fields["classification"] for c in scan.file.read_chunks(["classification"])]
        )
        stored = open_scan(scan.path).file.read_chunks(["classification"])
        stored_codes = np.concatenate([chunk.fields["classification"] for chunk in stored])
        is_labelled = ~np.isnan(codes)
        point_count += is_labelled.sum()
        assert (codes == stored_codes)[is_labelled].mean() > 0.7  # the rest have merged codes
    assert point_count == len(path.read_text().splitlines()) - 1
