"""`finetune --labels`, from a label file to a model."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from samples import QUICK, sample_label_rows, site, write_label_table, write_las

import pointprime as pp
from pointprime.errors import PointprimeError
from pointprime.models.loading import load_model

OPTIONS = QUICK | {"voxel_size": 0.2}


@pytest.fixture(scope="module")
def cloud():
    return site(0)


def test_stored_labels_have_no_influence(cloud, tmp_path):
    xyz, codes = cloud
    labels = write_label_table(tmp_path / "labels.csv", sample_label_rows(xyz, codes))
    scrambled = np.random.default_rng(0).choice([0, 2, 7, 9, 18], len(xyz))
    weights = []
    for name, stored_codes in (("true", codes), ("scrambled", scrambled)):
        path = write_las(tmp_path / name / "tile.las", xyz, stored_codes)
        pp.finetune(path, tmp_path / f"{name}-run", labels=labels, **OPTIONS)
        weights.append(load_file(tmp_path / f"{name}-run" / "model.safetensors"))
    for name, tensor in weights[0].items():
        np.testing.assert_array_equal(tensor, weights[1][name])


def test_named_classes_are_scored_on_stored_codes_and_resume_checks_the_file(
    cloud, tiles, tmp_path
):
    xyz, codes = cloud
    names = {1: "Crane", 2: "Ground", 5: "high_vegetation", 6: "6"}
    rows = [(*row[:3], names[row[3]]) for row in sample_label_rows(xyz, codes)]
    data = tmp_path / "data"
    write_las(data / "clicked.las", xyz)
    write_las(data / "other.las", site(1)[0] + 500)
    labels = write_label_table(data / "mine.csv", rows)
    out = tmp_path / "run"
    result = pp.finetune(data, out, labels=labels, val=tiles / "tile2.laz", **OPTIONS)
    classes = load_model(out).spec.classes
    assert (classes.scheme, classes.codes) == ("asprs", (2, 5, 6, 23))
    assert classes.get_name(23) == "Crane"
    assert {entry["code"] for entry in result["val"]["classes"] if entry["points"]} == {1, 2, 5, 6}
    assert (out / "files.txt").read_text().split() == [str(data / "clicked.las")]
    assert (out / "unlabelled.txt").read_text().split() == [str(data / "other.las")]

    assert pp.finetune(data, out, resume=True)["settings"] == result["settings"]
    write_label_table(labels, rows[1:])
    with pytest.raises(PointprimeError, match="labels_sha256"):
        pp.finetune(data, out, resume=True)


def test_model_of_a_fixed_scheme_has_only_the_labelled_classes(kitti, tmp_path):
    shutil.copytree(kitti, tmp_path / "kitti")
    shutil.rmtree(tmp_path / "kitti/sequences/00/labels")
    scan = "kitti/sequences/00/velodyne/000000.bin"
    xyz = np.fromfile(tmp_path / scan, "<f4").reshape(-1, 4)[::500, :3]
    rows = [(scan, *point, name) for point, name in zip(xyz, ["road", "252", "tram"])]
    labels = write_label_table(tmp_path / "labels.csv", rows, "file,x,y,z,class")
    result = pp.finetune(tmp_path / "kitti", tmp_path / "run", labels=labels, **OPTIONS)
    classes = load_model(tmp_path / "run").spec.classes
    assert classes.scheme == "semantickitti"
    assert list(map(classes.get_name, classes.codes)) == ["car", "road", "tram"]
    assert "building" in [entry["name"] for entry in result["val"]["classes"]]


def test_label_on_a_validation_file_is_refused(cloud, tiles, tmp_path):
    labels = write_label_table(tmp_path / "labels.csv", sample_label_rows(*cloud))
    with pytest.raises(PointprimeError, match="both training and validation"):
        pp.finetune(tiles / "tile0.laz", tmp_path / "run", labels=labels, val=tiles, **OPTIONS)


def test_label_table_as_data_names_the_option(cloud, tmp_path):
    labels = write_label_table(tmp_path / "labels.csv", sample_label_rows(*cloud))
    with pytest.raises(PointprimeError, match="--labels"):
        pp.finetune(labels, tmp_path / "run", steps=1)
