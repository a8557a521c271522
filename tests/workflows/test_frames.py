"""Units, axes and radiometric scales: the same scene gives the same result, or a clear refusal."""

import numpy as np
import pyproj
import pytest
from samples import DATA, QUICK, get_totals, needs_data, site, write_las

import pointprime as pp
from pointprime.datasets.classes import Classes
from pointprime.datasets.opening import open_scan
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import get_box_path, write_boxes
from pointprime.settings import ReadOptions, Settings
from pointprime.tasks.detection.targets import convert_to_file_coordinates, read_true_boxes

EDGE_CASES = DATA / "edge-cases"


def read_points(path, fields=(), **options):
    scan = open_scan(path, ReadOptions(**options))
    return np.concatenate([cloud.rows for cloud in scan.read_clouds(fields)])


def save_npz(path, xyz, **fields):
    np.savez(path, xyz=xyz, **fields)
    return path


def make_terrain():
    """Return simulated ground with a block of trees, and its class codes."""
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, 1, (9000, 3)) * [25, 25, 0.05]
    is_tree = (xyz[:, 0] < 8) & (rng.random(len(xyz)) < 0.7)
    xyz[is_tree, 2] = rng.uniform(2, 6, is_tree.sum())
    return xyz + 1, np.where(is_tree, 5, 2)


@pytest.mark.parametrize(
    "crs, latitude", [(3857, 45), (3857, -60), (3395, 50), (4087, 55), (2154, 46), (32631, 60)]
)
def test_map_coordinates_become_true_metres(crs, latitude, tmp_path):
    offsets = make_terrain()[0]
    local = pyproj.Proj(proj="sterea", lon_0=3, lat_0=latitude, ellps="WGS84")
    to_map = pyproj.Transformer.from_crs(4326, crs, always_xy=True)
    xy = to_map.transform(*local(*offsets.T[:2], inverse=True))
    path = write_las(tmp_path / "a.laz", np.c_[*xy, offsets[:, 2]], crs=f"EPSG:{crs}")
    extents = np.ptp(read_points(path)[:, :3], axis=0)
    np.testing.assert_allclose(extents, np.ptp(offsets, axis=0), rtol=0.003)


@pytest.mark.parametrize("axis", ["y", "-y", "x", "-x", "-z"])
def test_up_axis_rotates_points_and_boxes(axis, tmp_path):
    xyz = make_terrain()[0]
    path = save_npz(tmp_path / "a.npz", xyz)
    upright = read_points(path, up_axis=axis)[:, :3]
    sign = -1 if axis.startswith("-") else 1
    np.testing.assert_array_equal(upright[:, 2], sign * xyz[:, "xyz".index(axis[-1])])
    assert np.linalg.det(np.linalg.lstsq(xyz, upright)[0]) == pytest.approx(1)

    stored = np.array([[*xyz[0].round(4), 3, 2, 1, 0.5]])
    write_boxes(get_box_path(path), Boxes(stored, ["car"]))
    scan = open_scan(path, ReadOptions(up_axis=axis))
    values = read_true_boxes(
        scan, "classification", Classes.from_codes((), set(), Settings())
    ).values
    np.testing.assert_allclose(values, [[*upright[0], 3, 2, 1, 0.5]], atol=1e-4)
    np.testing.assert_allclose(convert_to_file_coordinates(scan, values), stored, atol=1e-9)


def test_terrain_with_y_up_is_refused_until_the_axis_is_named(trained, tmp_path):
    xyz, codes = make_terrain()
    upright = save_npz(tmp_path / "z.npz", xyz, label=codes)
    rotated = save_npz(tmp_path / "y.npz", xyz[:, [0, 2, 1]] * [1, 1, -1], label=codes)
    with pytest.raises(pp.PointprimeError, match=r"y\.npz: .* Pass --up-axis y"):
        pp.evaluate(trained, rotated)
    with pytest.raises(pp.PointprimeError, match="--up-axis y"):
        pp.finetune(rotated, tmp_path / "run", **QUICK)
    scores = pp.evaluate(trained, rotated, up_axis="y")
    assert get_totals(scores) == get_totals(pp.evaluate(trained, upright))

    pp.finetune(rotated, tmp_path / "run", up_axis="y", **QUICK)
    assert pp.evaluate(tmp_path / "run", rotated)["points"] == len(xyz)
    with pytest.raises(pp.PointprimeError, match=r"z\.npz: .* Pass --up-axis z"):
        pp.evaluate(tmp_path / "run", upright)


def test_a_narrow_strip_of_tall_forest_is_not_taken_for_another_axis(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 1, (5000, 3)) * [60, 2, 30]
    xyz[:500, 2] = 0
    assert len(read_points(save_npz(tmp_path / "strip.npz", xyz + 1))) == len(xyz)


@needs_data
def test_edge_cases_of_axes_and_no_data(trained, tmp_path):
    with pytest.raises(pp.PointprimeError, match="--up-axis y"):
        pp.predict(trained, EDGE_CASES / "y_up.ply", tmp_path)
    (file,) = pp.predict(trained, EDGE_CASES / "y_up.ply", tmp_path, up_axis="y")["files"]
    assert file["valid_points"] == 3000
    for name, count in (("bag_padding.pcd", 4096), ("withheld_noise.las", 3012)):
        (file,) = pp.predict(trained, EDGE_CASES / name, tmp_path)["files"]
        assert (file["points"], file["valid_points"]) == (count, 3000)
    padded = read_points(tmp_path / "bag_padding.pcd", ["classification"])
    assert padded[:, 4].all()
    labels = next(open_scan(tmp_path / "bag_padding.pcd").file.read_chunks(["classification"]))
    assert np.count_nonzero(labels.fields["classification"]) == 3000


def test_millimetres_are_refused_until_they_are_named(trained, tmp_path):
    xyz, codes = make_terrain()
    path = save_npz(tmp_path / "mm.npz", 1000 * xyz, label=codes)
    with pytest.raises(pp.PointprimeError, match=r"mm\.npz: states no units.*--units mm"):
        pp.predict(trained, path, tmp_path / "out")
    with pytest.raises(pp.PointprimeError, match="--units mm"):
        pp.finetune(path, tmp_path / "run", **QUICK)
    metres = save_npz(tmp_path / "m.npz", xyz, label=codes)
    scores = pp.evaluate(trained, path, units="mm")
    assert get_totals(scores) == get_totals(pp.evaluate(trained, metres))


def test_a_model_keeps_its_units_for_files_that_state_none(tmp_path):
    feet = [
        save_npz(tmp_path / f"{seed}.npz", site(seed)[0] / 0.3048, label=site(seed)[1])
        for seed in range(2)
    ]
    pp.pretrain(feet[0], tmp_path / "start", units="ft", **QUICK)
    result = pp.finetune(feet[0], tmp_path / "run", init=tmp_path / "start", val=feet[1], **QUICK)
    assert result["settings"]["units"] == "ft"
    scores = pp.evaluate(tmp_path / "run", feet[1])
    assert get_totals(scores) == get_totals(result["val"])
    stated = write_las(tmp_path / "m.laz", *site(1), crs="EPSG:2154")
    scores = pp.evaluate(tmp_path / "run", stated)
    assert get_totals(scores) == get_totals(result["val"])


def test_heights_in_unstated_feet_get_a_warning(trained, tmp_path, caplog):
    xyz, codes = site(0)
    metres = write_las(tmp_path / "m.laz", xyz, codes, crs="EPSG:2154")
    feet = write_las(
        tmp_path / "ft.laz", xyz / [1, 1, 0.3048], codes, crs="EPSG:2154", scale=[1e-3, 1e-3, 1e-5]
    )
    scores = pp.evaluate(trained, feet, vertical_units="ft")
    assert get_totals(scores) == get_totals(pp.evaluate(trained, metres))
    assert "vertical" not in caplog.text
    pp.evaluate(trained, feet)
    assert "--vertical-units ft" in caplog.text


@pytest.mark.parametrize("count", [300, 1500])
def test_point_labels_are_not_taken_for_a_cloud(count, tmp_path):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.uniform(0, 1, (count, 3)) * [90, 90, 10], rng.integers(1, 4, count)]
    np.savetxt(tmp_path / "labels.csv", rows, "%.3f", ",", header="x,y,z,class", comments="")
    tile = save_npz(tmp_path / "tile.npz", make_terrain()[0])
    with pytest.raises(pp.PointprimeError, match=r"labels\.csv: .*DATA must be whole clouds"):
        pp.finetune(tmp_path / "labels.csv", tmp_path / "run", unlabelled=tile, **QUICK)


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_one_bright_value_does_not_rescale_colour(white, tmp_path):
    rgb = np.random.default_rng(0).random((9000, 3)) * white
    rgb[5, 0] = 1.004 * white
    path = save_npz(tmp_path / "a.npz", make_terrain()[0], rgb=rgb)
    colours = read_points(path, ["red", "green", "blue"])[:, 4:]
    assert colours.mean() == pytest.approx(0.5, abs=0.01)
    assert colours.max() == 1


@pytest.mark.parametrize("white, saturated", [(1, 256 / 255), (255, 256)])
def test_a_saturated_area_just_above_white_does_not_rescale_colour(white, saturated, tmp_path):
    rgb = np.full((9000, 3), white / 2)
    rgb[:900] = saturated
    path = save_npz(tmp_path / "a.npz", make_terrain()[0], rgb=rgb)
    assert set(read_points(path, ["red", "green", "blue"])[:, 4]) == {0.5, 1}


def test_intensity_is_on_one_scale_across_formats(tmp_path, caplog):
    xyz, codes = site(0)
    intensity = np.random.default_rng(0).integers(20, 140, len(xyz))
    paths = [
        write_las(tmp_path / "16.laz", xyz, codes, intensity=257 * intensity),
        write_las(tmp_path / "8.laz", xyz, codes, intensity=intensity),
        save_npz(tmp_path / "unit.npz", xyz, label=codes, intensity=intensity / 255),
    ]
    pp.finetune(paths, tmp_path / "run", inputs=["intensity"], **QUICK)
    preparation = pp.load_model(tmp_path / "run").spec.preparation
    for path in paths:
        (cloud,) = preparation.read_clouds(open_scan(path), None)
        expected = (intensity - intensity.mean()) / intensity.std()
        np.testing.assert_allclose(preparation.compute_channels(cloud)[:, 0], expected, atol=0.02)
    pp.evaluate(tmp_path / "run", paths)
    assert "intensity is" not in caplog.text
