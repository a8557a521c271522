import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import laspy
import layouts
import numpy as np
import pytest
from samples import QUICK

import pointprime as pp
from pointprime.datasets import waymo
from pointprime.datasets.classes import Classes
from pointprime.datasets.discovery import find_files
from pointprime.datasets.opening import open_scan
from pointprime.datasets.registry import find_split_files
from pointprime.datasets.semantickitti import list_community_scans
from pointprime.datasets.subsets import select_fraction
from pointprime.settings import Settings
from pointprime.tasks.detection.targets import read_true_boxes


@pytest.mark.parametrize("even_beams", [False, True])
def test_waymo_reconstructs_points_to_within_a_pixel(even_beams, tmp_path):
    expected = layouts.write_waymo_segment(tmp_path, "a", even_beams)
    for timestamp in (3000, 1000):
        scan = open_scan(tmp_path / "lidar" / "a.parquet" / str(timestamp))
        xyz, codes = expected[timestamp]
        rows = np.concatenate([cloud.rows for cloud in scan.read_clouds((), "classification")])
        assert len(rows) == scan.file.point_count == len(xyz) > 1000
        assert np.array_equal(rows[:, 3], codes)
        errors = (rows[:, :3] - xyz) / np.linalg.norm(xyz, axis=1, keepdims=True).clip(min=8)
        assert np.linalg.norm(errors, axis=1).max() < 0.01
        # An error of half a pixel would show in the mean azimuth or the mean elevation.
        assert abs(np.cross(xyz / np.linalg.norm(xyz, axis=1)[:, None], errors)[:, 2].mean()) < 5e-4
        assert abs(errors[:, 2].mean()) < 5e-4


def test_waymo_from_its_root_to_labelled_frames(tmp_path):
    root = tmp_path / "waymo"
    layouts.waymo(root)
    assert [path.name for path in find_files(root, "pretrain")] == ["1000", "2000", "3000"]
    for data in (root, root / "training", root / "training/lidar", root / "training/lidar/*"):
        assert [path.name for path in find_files(data, "train")] == ["1000", "3000"]
    result = pp.finetune(root, tmp_path / "run", **QUICK)
    assert result["settings"]["voxel_size"] == [0.1, 0.1, 0.15]
    assert find_files(f"@{tmp_path}/run/files.txt") == find_files(root, "train")

    scores = result["val"]
    is_predicted = np.array(scores["confusion"]).any(0)
    official_ious = [
        row["iou"] if row["points"] else 0 if predicted else 100
        for row, predicted in zip(scores["classes"], is_predicted)
    ]
    assert len(official_ious) == 22
    assert scores["official"] == pytest.approx(np.mean(official_ious))

    for skipped in (False, True):
        files = pp.predict(tmp_path / "run", root, tmp_path / "out")["files"]
        assert [file["skipped"] for file in files] == [skipped] * 3
    written = laspy.read(tmp_path / "out/validation/lidar/20_1_000/2000.laz")
    assert len(written) == files[1]["points"]


def test_checking_waymo_frames_decodes_one_frame_per_segment(tmp_path, monkeypatch):
    expected = layouts.write_waymo_segment(tmp_path, "a")
    decoded_timestamps = set()
    read_range_image = waymo._Component.read_range_image

    def record_timestamp(component, timestamp, return_number):
        decoded_timestamps.add(timestamp)
        return read_range_image(component, timestamp, return_number)

    monkeypatch.setattr(waymo._Component, "read_range_image", record_timestamp)
    counts = [
        open_scan(path).file.estimated_point_count for path in find_files(tmp_path, "pretrain")
    ]
    (timestamp,) = decoded_timestamps
    assert counts == [len(expected[timestamp][0])] * 3


def test_the_labels_of_a_waymo_frame_are_in_its_segmentation_file(tmp_path):
    layouts.write_waymo_segment(tmp_path, "a")
    scan = open_scan(tmp_path / "lidar" / "a.parquet" / "1000")
    assert scan.list_label_files() == [tmp_path / "lidar_segmentation" / "a.parquet"]


def test_waymo_names_what_is_missing_or_damaged(tmp_path):
    layouts.write_waymo_segment(tmp_path, "a")
    shutil.rmtree(tmp_path / "lidar_calibration")
    with pytest.raises(pp.PointprimeError, match=r"needs lidar_calibration/a\.parquet"):
        pp.inspect(tmp_path)
    (tmp_path / "lidar" / "a.parquet").write_bytes(b"PAR1")
    with pytest.raises(pp.PointprimeError, match=r"a\.parquet: is truncated"):
        pp.inspect(tmp_path)


def test_nuscenes_uses_the_official_split_classes_and_metric(tmp_path):
    root = tmp_path / "nuscenes"
    layouts.write_nuscenes(root)
    assert [path.name for path in find_files(root, "train")] == ["n1.pcd.bin", "n2.pcd.bin"]
    scores = pp.finetune(root, tmp_path / "run", **QUICK)["val"]
    present = {row["name"]: row["points"] for row in scores["classes"] if row["points"]}
    assert present == {"car": 150, "pedestrian": 300, "driveable surface": 150}
    counts = np.array(scores["confusion"])
    assert counts.shape == (16, 16)
    unions = (counts.any(0) | counts.any(1)).sum()
    assert scores["official"] == pytest.approx(3 * scores["miou"] / unions)


@pytest.mark.parametrize(
    "version, expected",
    [("v1.0-mini", ["n3.pcd.bin"]), ("v1.0-trainval", ["n1.pcd.bin", "n2.pcd.bin", "n3.pcd.bin"])],
)
def test_nuscenes_mini_trains_on_scenes_553_and_796(version, expected, tmp_path):
    layouts.write_nuscenes(tmp_path)
    numbers = enumerate((553, 796, 103), 1)
    scenes = [{"token": f"c{index}", "name": f"scene-{number:04}"} for index, number in numbers]
    (tmp_path / "v1.0-mini" / "scene.json").write_text(json.dumps(scenes))
    (tmp_path / "v1.0-mini").rename(tmp_path / version)
    assert [path.name for path in find_split_files(tmp_path, "val")[1]] == expected
    assert len(find_split_files(tmp_path, "train")[1]) == 3 - len(expected)


def test_fractions_are_seeded_and_nested():
    paths = [Path(f"{number}.bin") for number in range(200)]
    small, large, reseeded = (
        select_fraction(paths, Settings(fraction=fraction, seed=seed))
        for fraction, seed in [(0.05, 0), (0.1, 0), (0.05, 1)]
    )
    assert len(small) == 10 and set(small) < set(large) and small != reseeded


def test_community_subsets_are_complete_or_refused():
    assert [len(list_community_scans(fraction)) for fraction in (0.001, 0.01)] == [17, 188]
    paths = [Path(f"sequences/{s:02}/velodyne/{n:06}.bin") for s in range(11) for n in range(4100)]
    settings = Settings(fraction=0.001, subset="community")
    assert select_fraction(paths, settings)[4] == Path("sequences/01/velodyne/000523.bin")
    with pytest.raises(pp.PointprimeError, match="lacks 1, such as sequences/00/velodyne/000013"):
        select_fraction(paths[14:], settings)
    with pytest.raises(pp.PointprimeError, match="not in a dataset that has published subsets"):
        select_fraction([Path("tile.laz")], settings)


def test_submission_has_the_layout_that_the_validator_expects(kitti, tmp_path, caplog):
    pp.finetune(kitti, tmp_path / "run", **QUICK)
    with pytest.raises(pp.PointprimeError, match="test sequences"):
        pp.predict(tmp_path / "run", kitti, tmp_path / "out", submission=True)
    root = shutil.copytree(kitti, tmp_path / "kitti")
    scans = shutil.copytree(root / "sequences/08/velodyne", root / "sequences/11/velodyne")
    result = pp.predict(tmp_path / "run", root, tmp_path / "out", submission=True)
    archive = ZipFile(result["submission"])
    *directories, labels = archive.namelist()
    assert directories == ["sequences/", "sequences/11/", "sequences/11/predictions/"]
    assert labels == "sequences/11/predictions/000003.label"
    assert 4 * len(archive.read(labels)) == (scans / "000003.bin").stat().st_size
    assert "lacks sequences 12, 13" in caplog.text


def test_two_cars_with_one_id_get_two_boxes(tmp_path):
    car = np.random.default_rng(0).random((200, 4)) * [4, 2, 1.5, 0]
    np.concatenate([car, car + np.array([30, 0, 0, 0])]).astype("<f4").tofile(tmp_path / "a.bin")
    np.full(400, 7 << 16 | 10, "<u4").tofile(tmp_path / "a.label")
    classes = Classes.from_codes((), {"semantickitti"}, Settings())
    boxes = read_true_boxes(open_scan(tmp_path / "a.bin"), "classification", classes)
    assert boxes.values[:, [0, 3]].round().tolist() == [[2, 4], [32, 4]]
