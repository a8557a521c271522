"""Validation data is checked before training, by its points."""

import shutil

import numpy as np
import pytest
from samples import QUICK, site, write_las

import pointprime as pp
from pointprime.datasets.simulated.room import write_rooms
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import get_box_path, write_boxes
from pointprime.training.trainer import Trainer

US_FOOT = 1200 / 3937


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: pytest.fail("training has begun"))


def write_csv(path, xyz, codes):
    rows = np.random.default_rng(0).permutation(np.c_[xyz, codes])
    np.savetxt(path, rows, "%.2f,%.2f,%.2f,%d", header="x,y,z,label", comments="")
    return path


COPIES = {
    "copy.las": write_las,
    "copy.csv": write_csv,
    "half.laz": lambda path, xyz, codes: write_las(path, xyz[::2], codes[::2]),
    "feet.laz": lambda path, xyz, codes: write_las(path, xyz / US_FOOT, codes, crs="EPSG:2263"),
}


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_in_another_form_is_refused(name, tiles, tmp_path):
    copy = COPIES[name](tmp_path / name, *site(1))
    message = rf"{name}: is both training and validation data, as .*tile1.laz has the same points"
    with pytest.raises(pp.PointprimeError, match=message):
        pp.finetune(tiles, tmp_path / "run", val=copy)
    with pytest.raises(pp.PointprimeError, match=message):
        pp.finetune(tiles / "tile0.laz", tmp_path / "run", unlabelled=tiles, val=copy)
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("no_training")
def test_an_export_that_has_lost_its_units_is_refused(tmp_path):
    xyz, codes = site(1)
    feet = write_las(tmp_path / "feet.laz", xyz / US_FOOT, codes, crs="EPSG:2263")
    with pytest.raises(pp.PointprimeError, match="both training and validation"):
        pp.finetune(feet, tmp_path / "run", val=write_csv(tmp_path / "a.csv", xyz / US_FOOT, codes))


def test_labels_that_any_earlier_model_learned_are_refused(trained, tmp_path):
    start = shutil.copy(pp.load_model(trained).path, tmp_path / "alone.safetensors")
    other = write_las(tmp_path / "other.laz", *site(7))
    copy = write_csv(tmp_path / "copy.csv", *site(1))
    pp.finetune(other, tmp_path / "second", init=start, **QUICK)
    for init in (start, tmp_path / "second"):
        with pytest.raises(pp.PointprimeError, match=r"copy.csv: .* was trained on its labels"):
            pp.finetune(other, tmp_path / "run", init=init, val=copy)


def test_pretraining_on_the_validation_points_is_allowed(pretrained, tiles, tmp_path):
    result = pp.finetune(
        tiles / "tile0.laz", tmp_path, init=pretrained, val=tiles / "tile1.laz", **QUICK
    )
    assert result["val"]["points"] == len(site(1)[0])


def test_official_splits_are_kept_unless_a_file_is_in_both(kitti, tmp_path):
    root = shutil.copytree(kitti, tmp_path / "kitti")
    for name in ("velodyne/000003.bin", "labels/000003.label"):
        shutil.copy(root / "sequences" / "08" / name, root / "sequences" / "00" / name)
    with pytest.raises(pp.PointprimeError, match="both training and validation"):
        pp.finetune(root, tmp_path / "run")
    duplicate = root / "sequences" / "00" / "velodyne" / "000003.bin"
    np.fromfile(duplicate, "<f4").reshape(-1, 4)[::-1].tofile(duplicate)
    assert "val" in pp.finetune(root, tmp_path / "run", **QUICK)
    with pytest.raises(pp.PointprimeError, match="both training and validation"):
        pp.finetune(root, tmp_path / "other", unlabelled=shutil.copy(duplicate, tmp_path))


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("code, options", [(0, {}), (1, {"ignore": [1]})])
def test_validation_data_without_labels_is_refused(code, options, tiles, tmp_path):
    xyz, _ = site(7)
    val = write_las(tmp_path / "unlabelled.laz", xyz, np.full(len(xyz), code))
    with pytest.raises(pp.PointprimeError, match=r"unlabelled.laz: has no labelled point to score"):
        pp.finetune(tiles, tmp_path / "run", val=val, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("no_training")
def test_validation_data_without_boxes_is_refused(tmp_path):
    train, val = write_rooms(tmp_path, range(2), rays=700)
    write_boxes(get_box_path(val), Boxes.from_arrays([], []))
    with pytest.raises(pp.PointprimeError, match=r"room0001.npz: has no box to score"):
        pp.finetune(train, tmp_path / "run", task="detect", val=val)
