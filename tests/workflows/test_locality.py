"""A point's label depends on its neighbourhood alone, and invalid points affect nothing."""

import laspy
import numpy as np
import pytest
import torch
from samples import DATA, MAP_ORIGIN, QUICK, get_totals, labels_of, needs_data, site, write_las

import pointprime as pp
from pointprime.data.low_noise import find_low_noise
from pointprime.data.no_data import find_measured
from pointprime.datasets.simulated.room import write_rooms
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import get_box_path, write_boxes

LOW_NOISE = 7
COARSEST_STRIDE = 64 * 0.2  # metres, for the `trained` model


@pytest.fixture(scope="module")
def cloud():
    return site(5)[0]


@pytest.fixture
def predict_array(trained, tmp_path):
    def predict_labels(xyz, **options):
        np.save(tmp_path / "cloud.npy", xyz)
        result = pp.predict(trained, tmp_path / "cloud.npy", tmp_path / "out", **options)
        return np.load(result["files"][0]["output"])[:, 3]

    return predict_labels


@pytest.fixture(scope="module")
def real_tile():
    las = laspy.read(DATA / "aerial" / "val" / "fr0563_6449.laz")
    is_inside = (abs(las.xyz - las.xyz.mean(0))[:, :2] < 35).all(1)
    return las.xyz[is_inside], np.array(las.classification)[is_inside]


def make_low_noise(ground, count, cluster_size):
    rng = np.random.default_rng(0)
    centres = rng.choice(ground, count) - rng.uniform(3, 30, (count, 1)) * [0, 0, 1]
    spread = rng.uniform(-0.5, 0.5, (count, cluster_size, 3)) * (cluster_size > 1)
    return (centres[:, None] + spread).reshape(-1, 3)


@needs_data
@pytest.mark.parametrize("cluster_size", [1, 6])
def test_low_noise_leaves_the_other_labels_of_a_real_tile(cluster_size, real_tile, predict_array):
    xyz, codes = real_tile
    noise = make_low_noise(xyz[codes == 2], 30, cluster_size)
    clean = predict_array(xyz)
    noisy = predict_array(np.r_[xyz, noise])
    assert len(set(clean)) > 2
    assert (noisy[: len(xyz)] == clean).mean() >= 0.995
    assert (noisy[len(xyz) :] == LOW_NOISE).mean() > 0.95


@pytest.mark.parametrize("slope", [0, 0.3])
def test_low_noise_is_found_on_slopes_but_sparse_ground_and_shafts_are_kept(slope):
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, 60, (40_000, 3)) * [1, 1, 0]
    is_canopy = (xyz[:, 0] > 30) & (rng.random(len(xyz)) > 0.02)
    xyz[is_canopy, 2] = rng.uniform(8, 20, is_canopy.sum())
    xyz[(abs(xyz[:, :2] - 10) < 1).all(1), 2] = -6
    noise = np.array([[20, 20, -3.0], [20.3, 40, -30], [20.4, 40.2, -12], [0.5, 50, -6]])
    xyz = np.r_[xyz, noise]
    xyz[:, 2] += slope * xyz[:, 1]
    assert np.flatnonzero(find_low_noise(xyz, 0.3)).tolist() == list(range(40_000, 40_004))


def test_a_cluster_of_low_noise_is_found_when_every_point_is_stored_three_times():
    ground = np.random.default_rng(0).uniform(0, 30, (10_000, 3)) * [1, 1, 0]
    xyz = np.r_[ground, make_low_noise(ground[(abs(ground[:, :2] - 15) < 5).all(1)], 1, 6)]
    expected = np.arange(len(xyz)) >= len(ground)
    np.testing.assert_array_equal(find_low_noise(xyz, 0.3), expected)
    np.testing.assert_array_equal(find_low_noise(np.tile(xyz, (3, 1)), 0.3), np.tile(expected, 3))


def test_low_noise_is_not_learned(tmp_path, monkeypatch):
    xyz = np.random.default_rng(0).uniform(0, 20, (6000, 3)) * [1, 1, 0.001] + MAP_ORIGIN
    noisy = np.r_[xyz, make_low_noise(xyz, 3, 1)]
    depths = []
    forward = pp.Segmenter.forward

    def record_depth(network, batch):
        depths.append(float(batch.inputs.max()))
        return forward(network, batch)

    monkeypatch.setattr(pp.Segmenter, "forward", record_depth)
    path = write_las(tmp_path / "a.laz", noisy, 1 + np.arange(len(noisy)) % 2)
    pp.finetune(path, tmp_path / "run", steps=2, crops=2, voxel_size=0.3, augmentation={"slope": 0})
    assert 0 < max(depths) < 0.2  # a point 3 m down would give 3


@pytest.mark.parametrize(
    "offset", [[5000, 0, 0], [-3e5, 1e6, -40], [3, 3, 9000], [3, 3, -2000], [-(2.0**31)] * 3]
)
def test_one_distant_point_changes_no_label(offset, cloud, predict_array):
    distant = np.array(offset) + (MAP_ORIGIN if offset[0] > -1e9 else 0)
    np.testing.assert_array_equal(predict_array(np.r_[[distant], cloud])[1:], predict_array(cloud))


def test_the_grid_does_not_follow_the_bounds_of_the_cloud(cloud, predict_array):
    is_kept = np.ones(len(cloud), bool)
    is_kept[cloud.argmin(0)] = False
    assert (predict_array(cloud[is_kept]) == predict_array(cloud)[is_kept]).mean() > 0.995


def test_a_move_by_whole_strides_keeps_the_labels_and_any_other_the_score(cloud, predict_array):
    expected = predict_array(cloud)
    truth = site(5)[1]
    moved = predict_array(cloud - COARSEST_STRIDE * np.array([50_000, 535_001, 3]))
    np.testing.assert_array_equal(moved, expected)
    off_grid = predict_array(cloud - [650_003.217, 6_859_990.061, 38.5])
    assert (off_grid == truth).mean() == pytest.approx((expected == truth).mean(), abs=0.02)


@pytest.mark.parametrize(
    "row", [[0, 0, 0], [5, 5, -9999], [-32768] * 3, [2**31 - 1, 5, 5], [np.nan, 5, 5], [3e38] * 3]
)
def test_no_data_coordinates_are_recognised(row):
    xyz = np.random.default_rng(0).uniform(3, 9, (50, 3))
    assert find_measured(np.r_[xyz, [row]]).tolist() == [True] * 50 + [False]


@pytest.mark.parametrize(
    "values",
    [
        [np.nextafter(-9999.0, 0)],  # as a scaled integer may decode
        np.float32([2**31 - 1, 2**32 - 1]),
        [-32767, -32767, -32768, -32768],
        [1 - 2**31],
    ],
)
def test_rounded_and_adjacent_sentinels_are_recognised(values):
    xyz = np.random.default_rng(0).uniform(3, 9, (50, 3))
    xyz[: len(values), 2] = values
    np.testing.assert_array_equal(find_measured(xyz), np.arange(50) >= len(values))


@pytest.mark.parametrize("side", [2, 10])
def test_the_corner_of_a_grid_at_the_origin_is_real(side):
    assert find_measured(np.indices((side,) * 3, float).reshape(3, -1).T).all()


def test_the_origin_and_sentinel_values_are_real_within_a_cloud():
    millimetres = np.indices((41, 3, 3)).reshape(3, -1).T * [-500.0, 1, 1]
    assert find_measured(np.r_[millimetres, [[-9999, 1, 1]]]).all()
    assert find_measured(np.r_[millimetres, np.zeros((5, 3))]).sum() == len(millimetres) - 1


@pytest.mark.parametrize("code, withheld", [(7, 1), (7, 0), (18, 0), (1, 1)])
def test_flagged_points_are_not_learned_scored_or_relabelled(code, withheld, trained, tmp_path):
    xyz, codes = site(5)
    flags = np.r_[np.zeros(len(xyz), int), np.full(200, withheld)]
    flagged = write_las(
        tmp_path / "flagged.laz",
        np.r_[xyz, xyz[:200] - [0, 0, 1]],
        np.r_[codes, np.full(200, code)],
        withheld=flags,
    )
    control = write_las(tmp_path / "control.laz", xyz, codes)
    pp.predict(trained, [flagged, control], tmp_path / "out")
    copy = laspy.read(tmp_path / "out" / "flagged.laz")
    expected = np.r_[labels_of(tmp_path / "out" / "control.laz"), np.full(200, code)]
    np.testing.assert_array_equal(copy.classification, expected)
    np.testing.assert_array_equal(copy.withheld, flags)
    scores = pp.evaluate(trained, flagged)
    assert get_totals(scores) == get_totals(pp.evaluate(trained, control))
    runs = [pp.finetune(p, tmp_path / p.stem, **QUICK | {"steps": 1}) for p in (flagged, control)]
    assert runs[0]["last"]["loss"] == runs[1]["last"]["loss"]


def test_noise_codes_can_be_classes(tmp_path):
    xyz, codes = site(0)
    path = write_las(tmp_path / "a.laz", xyz, np.where(codes == 2, 7, 18))
    pp.finetune(path, tmp_path / "run", noise_codes=[], **QUICK)
    scores = pp.evaluate(tmp_path / "run", path)
    assert [entry["code"] for entry in scores["classes"]] == [7, 18]
    assert scores["points"] == len(xyz)


@pytest.mark.parametrize("duplicated_share", [0.5, 1])
def test_duplicates_and_order_change_no_derived_setting(duplicated_share, tmp_path, monkeypatch):
    monkeypatch.setattr("pointprime.data.statistics.PATCH_POINTS", 5000)
    monkeypatch.setattr("pointprime.io.las.CHUNK_POINTS", 4000)
    xyz, codes = site(0)
    rows = np.r_[np.arange(len(xyz)), np.arange(0, len(xyz), round(1 / duplicated_share))]
    rows = np.random.default_rng(0).permutation(rows)
    paths = (
        write_las(tmp_path / "a.laz", xyz, codes),
        write_las(tmp_path / "b.laz", xyz[rows], codes[rows]),
    )
    options = {"epochs": 0.6, "crops": 1, "crop_points": 2000}
    runs = [pp.finetune(path, tmp_path / path.stem, **options) for path in paths]
    assert runs[0]["settings"] == runs[1]["settings"]
    assert runs[0]["settings"]["steps"] > 1
    once, twice = map(pp.inspect, paths)
    assert once["settings"] == twice["settings"]
    assert once["files"][0]["density"] == twice["files"][0]["density"]


def test_density_is_not_warned_of_for_a_shuffled_training_file(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("pointprime.data.statistics.PATCH_POINTS", 1500)
    xyz, codes = site(0)
    pp.finetune(write_las(tmp_path / "a.laz", xyz, codes), tmp_path / "run", **QUICK)
    shuffled = write_las(tmp_path / "b.laz", np.random.default_rng(0).permutation(xyz))
    pp.predict(tmp_path / "run", [tmp_path / "a.laz", shuffled], tmp_path / "out")
    assert "density" not in caplog.text


def record_windows(run, xyz, tmp_path, monkeypatch):
    """Return the coordinates of each window that the detector is given."""
    windows = []

    def record_window(detector, batch):
        windows.append(batch.xyz)
        return [
            pp.tasks.detection.network.Detections(
                torch.zeros(0, 7).double(), torch.zeros(0, len(detector.sizes))
            )
        ]

    monkeypatch.setattr(pp.Detector, "detect", record_window)
    np.save(tmp_path / "cloud.npy", xyz)
    pp.predict(run, tmp_path / "cloud.npy", tmp_path / "out")
    return windows


def test_a_detector_sees_clouds_as_it_did_in_training(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    options = {"task": "detect", "steps": 1, "crops": 1, "crop_points": 500}
    hall = tmp_path / "hall.npy"
    np.save(hall, rng.uniform(0, 1, (20_000, 3)) * [40, 40, 2])
    write_boxes(get_box_path(hall), Boxes.from_arrays([20, 20, 1, 1, 1, 1, 0], ["crate"]))
    windowed = pp.finetune(hall, tmp_path / "windowed", **options)["run"]
    rooms = write_rooms(tmp_path / "rooms", range(1), rays=700)
    whole = pp.finetune(rooms, tmp_path / "whole", **options)["run"]

    xyz = rng.uniform(0, 1, (5000, 3)) * [16, 16, 2] + 1
    windows = record_windows(windowed, xyz, tmp_path, monkeypatch)
    assert max(float((window.amax(0) - window.amin(0)).max()) for window in windows) <= 10
    changed = np.r_[rng.permutation(xyz), xyz[:2000], [[60, 0, 0]]]
    torch.testing.assert_close(
        record_windows(windowed, changed, tmp_path, monkeypatch)[:-1], windows
    )

    room = xyz * [0.5, 0.5, 1]
    (window,) = record_windows(whole, room, tmp_path, monkeypatch)
    with_outlier = record_windows(whole, np.r_[room, [[60, 0, 0]]], tmp_path, monkeypatch)
    torch.testing.assert_close(with_outlier[0], window)
