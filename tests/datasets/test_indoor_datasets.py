import layouts
import numpy as np
import pytest
import torch

import pointprime as pp
from pointprime.datasets.classes import Classes
from pointprime.datasets.discovery import find_files
from pointprime.datasets.opening import open_points, open_scan
from pointprime.ops.boxes import count_points_inside
from pointprime.settings import Settings
from pointprime.tasks.detection.targets import convert_to_file_coordinates, read_true_boxes

TINY = {"task": "detect", "steps": 1, "crops": 1, "crop_points": 1000}


@pytest.mark.parametrize(
    "layout, label_endings",
    [
        ("raw", [".aggregation.json", "_vh_clean_2.0.010000.segs.json"]),
        ("exported", ["_sem_label.npy", "_bbox.npy"]),
    ],
)
def test_scannet_gives_its_splits_boxes_and_labels(layout, label_endings, tmp_path):
    expected = layouts.scannet(tmp_path)["scene0011_00"]
    root = tmp_path / layout
    assert [len(find_files(root, split)) for split in ("train", "val")] == [2, 1]
    scan = open_scan(find_files(root, "val")[0])
    label_names = [path.name.removeprefix("scene0011_00") for path in scan.list_label_files()]
    assert label_names == label_endings
    classes = Classes.from_box_labels(set(), {"scannet"}, Settings())
    boxes = read_true_boxes(scan, "classification", classes)
    np.testing.assert_allclose(boxes.values[:, :6], expected[:, :6], atol=1e-4)
    assert boxes.labels == [str(int(code)) for code in expected[:, 6]]

    stored = next(scan.file.read_chunks()).xyz
    aligned = next(scan.read_clouds()).xyz
    pairs = [(stored, convert_to_file_coordinates(scan, boxes.values)), (aligned, boxes.values)]
    assert torch.equal(*(count_points_inside(*map(torch.from_numpy, pair)) for pair in pairs))

    result = pp.finetune(root, tmp_path / "run", **TINY)
    assert (len(result["val"]["classes"]), result["val"]["boxes"]) == (18, len(expected))
    assert pp.load_model(tmp_path / "run").spec.boxes.headings == 1
    segmented = pp.finetune(root, tmp_path / "segmenter", **TINY | {"task": "segment"})["val"]
    assert (len(segmented["classes"]), segmented["points"]) == (20, scan.file.point_count)


def test_sunrgbd_from_its_raw_download(tmp_path):
    layouts.sunrgbd(tmp_path)
    files = [open_points(path) for path in find_files(tmp_path, "train")]
    assert [file.read_dataset_boxes().labels for file in files] == [["chair", "lamp"], []]
    np.testing.assert_allclose(
        files[0].read_dataset_boxes().values[0], [0.2, 2.3, -0.7, 0.8, 0.5, 1, np.arctan2(0.8, 0.6)]
    )

    right, forward, up = (next(files[0].read_chunks()).xyz @ layouts.SUN_TILT).T
    columns, rows, _ = layouts.SUN_CAMERA @ [right, -up, forward] / forward
    np.testing.assert_allclose([rows, columns], np.indices((60, 80)).reshape(2, -1)[:, 1:] + 1)
    np.testing.assert_allclose(forward[:2], [8, 2.5])

    scores = pp.finetune(tmp_path, tmp_path / "run", **TINY)["val"]
    assert {row["name"]: row["boxes"] for row in scores["classes"] if row["boxes"]} == {"chair": 1}
    assert len(scores["classes"]) == 10
