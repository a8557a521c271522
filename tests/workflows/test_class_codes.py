"""Which codes are learned, written and scored."""

import laspy
import numpy as np
import pytest
from samples import BUILDING, CLUTTER, GROUND, QUICK, labels_of, site, write_las

import pointprime as pp
from pointprime.datasets.classes import Classes
from pointprime.settings import Settings


def save_labelled(path, codes):
    np.savez(path, xyz=site(0)[0], label=codes)
    return path


def test_with_chosen_classes_the_score_is_that_of_the_written_files(tiles, tmp_path):
    options = {"steps": 30, "crops": 2, "crop_points": 2000, "voxel_size": 0.2}
    pp.finetune(tiles, tmp_path / "run", classes=["2", "building"], **options)
    tile = tiles / "tile0.laz"
    pp.predict(tmp_path / "run", tile, tmp_path / "out")
    truth, written = labels_of(tile), labels_of(tmp_path / "out" / tile.name)
    assert set(written) == {GROUND, BUILDING, CLUTTER}
    expected = {
        code: 100
        * ((truth == code) & (written == code)).sum()
        / ((truth == code) | (written == code)).sum()
        for code in (GROUND, BUILDING)
    }
    scores = pp.evaluate(tmp_path / "run", tile)
    assert {entry["code"]: entry["iou"] for entry in scores["classes"]} == pytest.approx(expected)
    assert scores["miou"] == pytest.approx(np.mean(list(expected.values())))


def test_minus_one_is_unlabelled_where_classes_count_from_zero(tmp_path):
    codes = np.select([site(0)[1] == GROUND, site(0)[1] == BUILDING], [0, 1], -1)
    path = save_labelled(tmp_path / "a.npz", codes)
    result = pp.finetune(path, tmp_path / "run", **QUICK)
    scores = pp.evaluate(result["run"], path)
    assert [entry["code"] for entry in scores["classes"]] == [0, 1]
    assert scores["points"] == np.count_nonzero(codes >= 0)


def test_training_and_scoring_say_how_many_points_code_zero_leaves_out(tmp_path, caplog):
    codes = np.where(site(0)[1] == GROUND, 0, site(0)[1])
    path = save_labelled(tmp_path / "a.npz", codes)
    pp.finetune(path, tmp_path / "run", **QUICK)
    pp.evaluate(tmp_path / "run", path)
    expected = f"leaves out {np.count_nonzero(codes == 0):,} of {len(codes):,} points"
    messages = [text for text in caplog.messages if "--unlabelled-code" in text]
    assert [expected in text for text in messages] == [True, True]


@pytest.mark.parametrize("value", [np.inf, -np.inf, 1e30, 2.5])
def test_a_label_that_is_no_code_is_refused(value, trained, tmp_path):
    codes = site(0)[1].astype(float)
    codes[7] = value
    path = save_labelled(tmp_path / "a.npz", codes)
    with pytest.raises(pp.PointprimeError, match=r"a\.npz: its field 'label' has the value"):
        pp.finetune(path, tmp_path / "run", **QUICK)
    with pytest.raises(pp.PointprimeError, match="no class code"):
        pp.evaluate(trained, path)
    assert pp.inspect(path)["files"][0]["points"] == len(codes)


def test_class_names_that_differ_in_unicode_form_are_one_class():
    classes = Classes.from_box_labels({"caf\u00e9", "cafe\u0301"}, set(), Settings())
    assert len(classes.codes) == 1


def test_confidence_never_replaces_a_field_of_the_user(trained, tmp_path):
    xyz = site(5)[0]
    confidence = (np.arange(len(xyz)) % 251).astype(np.uint8)
    path = write_las(tmp_path / "a.laz", xyz, confidence=confidence)
    pp.predict(trained, path, tmp_path / "out", confidence=True)
    copy = laspy.read(tmp_path / "out" / "a.laz")
    np.testing.assert_array_equal(copy["confidence"], confidence)
    assert 0.25 <= copy["confidence_2"].min() < copy["confidence_2"].max() <= 1


def test_votes_and_the_teacher_rotate_no_further_than_training_did(tiles, tmp_path, monkeypatch):
    applied = []

    def record_augmentation(batch, augmentation):
        applied.append((augmentation.rotation, augmentation.flip))
        return batch

    monkeypatch.setattr("pointprime.tasks.segmentation.network.augmented", record_augmentation)
    monkeypatch.setattr(
        "pointprime.tasks.segmentation.self_training.augmented", record_augmentation
    )
    labelled, unlabelled, _ = sorted(tiles.iterdir())
    augmentation = {"rotation": 5, "flip": "y"}
    pp.finetune(labelled, tmp_path, unlabelled=unlabelled, augmentation=augmentation, **QUICK)
    assert applied == [(5, "y")]
    pp.evaluate(tmp_path, labelled, votes=2)
    assert applied == [(5, "y")] * 2
