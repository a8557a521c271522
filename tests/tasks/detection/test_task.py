import shutil

import numpy as np
import pytest
import torch
from samples import MAP_ORIGIN, QUICK, write_las

import pointprime as pp
from pointprime.datasets.simulated.rays import rotate_about_z
from pointprime.datasets.simulated.room import simulate_room, write_rooms
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import get_box_path, read_boxes, write_boxes
from pointprime.ops.boxes import compute_box_iou
from pointprime.tasks.detection.network import Detections
from pointprime.tasks.detection.targets import fit_box

TINY = {"task": "detect", "steps": 2, "crops": 1, "crop_points": 1000}


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rooms")
    write_rooms(directory, range(2), rays=1000)
    return directory


@pytest.fixture(scope="module")
def overfitted_run(rooms, tmp_path_factory):
    """The run of a detector that is overfitted to one room."""
    no_augmentation = {"rotation": 0, "flip": False, "scale": 0}
    options = {"task": "detect", "steps": 200, "crops": 1, "augmentation": no_augmentation}
    return pp.finetune(
        rooms / "room0000.npz", tmp_path_factory.mktemp("overfitted_run"), **options
    )["run"]


def predict_boxes(run, path, out):
    return read_boxes(out / pp.predict(run, path, out, min_score=0.3)["files"][0]["output"])


def test_a_detector_overfits_one_room(overfitted_run, rooms):
    assert pp.evaluate(overfitted_run, rooms / "room0000.npz")["map25"] > 70


def test_boxes_are_written_in_the_files_coordinates_and_drawn(overfitted_run, rooms, tmp_path):
    (xyz, _, _), truth = simulate_room(0, 1000)
    foot = 1200 / 3937
    path = write_las(tmp_path / "feet.laz", (xyz + MAP_ORIGIN) / foot, crs="EPSG:2263", scale=1e-5)
    in_feet = predict_boxes(overfitted_run, path, tmp_path / "out")
    in_metres = predict_boxes(overfitted_run, rooms / "room0000.npz", tmp_path / "out")
    assert len(in_metres.labels) >= 3
    feet_order = in_feet.values[:, 0].argsort()
    metres_order = in_metres.values[:, 0].argsort()
    assert np.array_equal(
        np.take(in_feet.labels, feet_order), np.take(in_metres.labels, metres_order)
    )
    np.testing.assert_allclose(
        in_feet.values[feet_order, :6] * foot - [*MAP_ORIGIN, 0, 0, 0],
        in_metres.values[metres_order, :6],
        atol=0.1,
    )
    assert (tmp_path / "out" / "feet.boxes.png").read_bytes().startswith(b"\x89PNG")

    feet_values = (truth.values + np.array([*MAP_ORIGIN, 0, 0, 0, 0])) / [*[foot] * 6, 1]
    write_boxes(get_box_path(path), Boxes(feet_values, truth.labels))
    assert pp.evaluate(overfitted_run, path)["map25"] > 70
    with pytest.raises(pp.PointprimeError, match="is an input"):
        pp.predict(overfitted_run, path, tmp_path, overwrite=True)


def test_a_large_cloud_is_tiled_and_each_object_is_found_once(
    overfitted_run, tmp_path, monkeypatch
):
    """The network is replaced by a stub that finds every cluster, so only tiling is tested."""
    centres = np.indices((16, 7, 1)).reshape(3, -1).T * 2.1 + MAP_ORIGIN
    xyz = (centres[:, None] + np.random.default_rng(0).uniform(-0.4, 0.4, (40, 3))).reshape(-1, 3)
    extents = []

    def detect_clusters(detector, batch):
        extents.append(np.ptp(batch.xyz.numpy(), axis=0).max())
        is_near = (batch.xyz[:, None] - batch.xyz).abs().amax(2) < 1
        means = (is_near.double() @ batch.xyz.double() / is_near.sum(1, keepdim=True)).unique(dim=0)
        boxes = torch.cat([means, torch.tensor([1, 1, 1, 0]).expand(len(means), 4)], 1)
        scores = torch.eye(len(detector.sizes))[[0] * len(boxes)]
        return [Detections(boxes, scores)]

    monkeypatch.setattr(pp.Detector, "detect", detect_clusters)
    values = predict_boxes(
        overfitted_run, write_las(tmp_path / "hall.laz", xyz), tmp_path / "out"
    ).values
    assert len(extents) > 10
    assert max(extents) <= 10
    assert len(values) == len(centres)
    assert np.linalg.norm(values[:, None, :3] - centres, axis=2).min(0).max() < 0.2


def test_cars_get_boxes_from_instances_and_radii_of_their_size(kitti, tmp_path):
    result = pp.finetune(kitti, tmp_path, classes=["car"], **TINY)
    assert [entry["name"] for entry in result["val"]["classes"]] == ["car"]
    assert 0.4 <= result["settings"]["radius"] <= 0.8
    assert (tmp_path / "labels.png").exists()


@pytest.mark.parametrize("yaw", [0.3, 1.2, -0.9])
def test_two_sides_of_a_car_give_its_box(yaw):
    along = np.linspace(0, 1, 50)[:, None]
    sides = np.r_[along * [4, 0, 1.5], along * [0, 2, 1.5]] - [2, 1, 0.75]
    boxes = torch.tensor([fit_box(rotate_about_z(sides, yaw) + 7), [7, 7, 7, 4, 2, 1.5, yaw]])
    assert compute_box_iou(*boxes) > 0.95
    assert boxes[0, 3] > boxes[0, 4]


@pytest.mark.parametrize("backbone", ["pointnet2", "unet"])
def test_either_pretrained_backbone_starts_either_task(backbone, rooms, tmp_path):
    pp.pretrain(rooms, tmp_path / "start", backbone=backbone, **QUICK)
    before = pp.load_model(tmp_path / "start").backbone.state_dict()
    for task in ("detect", "segment"):
        pp.finetune(
            rooms, tmp_path / task, init=tmp_path / "start", freeze=True, **TINY | {"task": task}
        )
        torch.testing.assert_close(pp.load_model(tmp_path / task).backbone.state_dict(), before)
    count = pp.inspect(rooms / "room0000.npz")["files"][0]["points"]
    assert (
        pp.evaluate(tmp_path / "segment", rooms / "room0000.npz", tile_points=2000)["points"]
        == count
    )
    pp.embed(tmp_path / "start", rooms / "room0000.npz", tmp_path / "out")
    assert np.isfinite(np.load(tmp_path / "out" / "room0000.features.npy")).all()


def test_missing_and_empty_boxes_are_reported(rooms, tmp_path, caplog):
    cloud = tmp_path / "room.npz"
    shutil.copy(rooms / "room0000.npz", cloud)
    with pytest.raises(pp.PointprimeError, match=r"has no boxes. Put room.boxes.csv beside it"):
        pp.finetune(cloud, tmp_path / "run", **TINY)
    write_boxes(get_box_path(cloud), Boxes.from_arrays([], []))
    with pytest.raises(pp.PointprimeError, match="no box to learn from"):
        pp.finetune(cloud, tmp_path / "run", **TINY)
    write_boxes(get_box_path(cloud), Boxes.from_arrays([99, 0, 0, 1, 1, 1, 0], ["7"]))
    with pytest.raises(pp.PointprimeError, match="1 of 1 boxes hold no point"):
        pp.finetune(cloud, tmp_path / "run", **TINY)
    assert np.isfinite(pp.finetune([cloud, rooms], tmp_path / "run", **TINY)["last"]["loss"])
    assert "boxes hold no point" in caplog.text


@pytest.mark.parametrize("radius, expected", [(0.3, 0.3), (2, 0.2)])
def test_a_pretrained_radius_is_kept_only_if_it_suits_the_boxes(radius, expected, rooms, tmp_path):
    quick = {"steps": 1, "crops": 1, "crop_points": 500}
    pp.pretrain(rooms, tmp_path / "a", backbone="pointnet2", radius=radius, **quick)
    result = pp.finetune(rooms, tmp_path / "b", task="detect", init=tmp_path / "a", **quick)
    assert result["settings"]["radius"] == expected
