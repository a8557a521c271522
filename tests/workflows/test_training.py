"""`pretrain` and `finetune`, from files to run directories."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import QUICK, labels_of, site, write_las

import pointprime as pp


def read_model_bytes(run):
    return Path(run, "model.safetensors").read_bytes()


def test_a_model_generalises_to_an_unseen_site(trained, tmp_path):
    scores = pp.evaluate(trained, write_las(tmp_path / "new.laz", *site(9)))
    assert scores["miou"] > 55
    names = ["unclassified", "ground", "high vegetation", "building"]
    assert [entry["name"] for entry in scores["classes"]] == names


def test_semantickitti_from_pretraining_to_raw_ids(kitti, tmp_path):
    pp.pretrain(kitti, tmp_path / "start", **QUICK)
    result = pp.finetune(kitti, tmp_path / "run", init=tmp_path / "start", **QUICK)
    for run in ("start", "run"):
        assert "sequences/08" not in (tmp_path / run / "files.txt").read_text()
    scores = pp.evaluate(tmp_path / "run", kitti)
    assert scores == result["val"]
    assert len(scores["classes"]) == 19
    assert scores["official"] < scores["miou"]

    pp.predict(tmp_path / "run", kitti, tmp_path / "out", confidence=True)
    predictions = tmp_path / "out" / "sequences" / "08" / "predictions"
    actual = np.fromfile(predictions / "000003.label", "<u4")
    truth = np.fromfile(kitti / "sequences" / "08" / "labels" / "000003.label", "<u4") & 0xFFFF
    assert 100 * (actual == truth).mean() == pytest.approx(scores["accuracy"])
    assert np.load(predictions / "000003.confidence.npy").shape == truth.shape


def test_a_run_directory_has_metrics_settings_and_a_report(pretrained):
    run = Path(pretrained)
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [1, 2, 3]
    assert {"shape", "feature_spread", "effective_rank"} <= records[0].keys()
    assert tomllib.loads((run / "config.toml").read_text())["voxel_size"] > 0
    assert (run / "report.html").stat().st_size > 1000


@pytest.mark.parametrize("verb", ["pretrain", "finetune"])
def test_a_seed_fixes_every_bit(verb, tiles, tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        torch.rand(seed + len(name))
        getattr(pp, verb)(tiles, tmp_path / name, seed=seed, **QUICK)
    assert (
        read_model_bytes(tmp_path / "a")
        == read_model_bytes(tmp_path / "b")
        != read_model_bytes(tmp_path / "c")
    )


def test_a_run_in_minutes_repeats_from_its_config(tiles, tmp_path):
    pp.finetune(tiles, tmp_path / "a", minutes=0.01, crop_points=800)
    pp.finetune(tiles, tmp_path / "b", config=tmp_path / "a" / "config.toml")
    assert read_model_bytes(tmp_path / "a") == read_model_bytes(tmp_path / "b")


def test_freeze_leaves_the_backbone_as_it_was(pretrained, tiles, tmp_path):
    pp.finetune(tiles, tmp_path, init=pretrained, freeze=True, **QUICK)
    before = pp.load_model(pretrained)
    after = pp.load_model(tmp_path)
    torch.testing.assert_close(
        after.backbone.state_dict(), before.backbone.state_dict(), atol=0, rtol=0
    )
    assert after.network.head.bias.any()


def test_a_run_is_never_overwritten_without_overwrite(tiles, tmp_path):
    pp.finetune(tiles, tmp_path, **QUICK)
    before = read_model_bytes(tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    with pytest.raises(pp.PointprimeError, match="already holds a run"):
        pp.pretrain(tiles, tmp_path, **QUICK)
    with pytest.raises(pp.PointprimeError, match="no such file"):
        pp.pretrain(tiles / "typo", tmp_path, overwrite=True, **QUICK)
    with pytest.raises(pp.PointprimeError, match="is the --init run too"):
        pp.finetune(tiles, tmp_path, init=tmp_path, overwrite=True, **QUICK)
    assert read_model_bytes(tmp_path) == before
    pp.pretrain(tiles, tmp_path, overwrite=True, **QUICK)
    assert read_model_bytes(tmp_path) != before
    assert (tmp_path / "notes.md").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"learning_rat": 1}, "unknown setting 'learning_rat'. Did you mean 'learning_rate'"),
        ({"volumes": {"sise": 1}}, "unknown setting 'sise'"),
        ({"steps": 0}, "steps = 0"),
        ({"steps": 1, "minutes": 1}, "only one of"),
        ({"recipe": "nope"}, "no recipe 'nope'"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"inputs": ["colour"]}, "tile0.laz: has no field 'red'"),
        ({"label_field": "kind"}, "tile0.laz: has no field 'kind'"),
        ({"ignore": [1, 2, 5]}, "two classes or more"),
    ],
)
def test_bad_settings_are_named_before_any_work(options, message, tiles, tmp_path):
    with pytest.raises(pp.PointprimeError, match=message):
        pp.finetune(tiles, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_every_bad_header_is_named_before_any_work(tiles, tmp_path):
    (tmp_path / "cut.laz").write_bytes((tiles / "tile0.laz").read_bytes()[:5000])
    (tmp_path / "cut.bin").write_bytes(bytes(100))
    with pytest.raises(
        pp.PointprimeError, match=r"(?s)cut.bin: is truncated.*cut.laz: .*truncated"
    ):
        pp.pretrain([tiles, tmp_path], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_validation_files_are_never_trained_on(tiles, tmp_path):
    with pytest.raises(pp.PointprimeError, match="both training and validation"):
        pp.finetune(tiles, tmp_path, val=tiles / "tile1.laz")


def test_any_codes_are_named_merged_ignored_and_written_back(tmp_path):
    xyz, codes = site(0)
    codes = np.select(
        [xyz[:, 0] < np.median(xyz[:, 0]), codes == 6, codes == 5], [0, 65, 200], codes
    )
    codes[::50] = 9
    tile = write_las(tmp_path / "partly.laz", xyz, codes)
    options = {"names": {65: "crane"}, "merge": {1: 2}, "ignore": [9]}
    pp.finetune(tile, tmp_path / "run", **options, **QUICK)
    scores = pp.evaluate(tmp_path / "run", tile)
    actual = {entry["code"]: (entry["name"], entry["points"]) for entry in scores["classes"]}
    assert actual == {
        2: ("ground", np.isin(codes, [1, 2]).sum()),
        65: ("crane", (codes == 65).sum()),
        200: ("class 200", (codes == 200).sum()),
    }
    pp.predict(tmp_path / "run", tile, tmp_path / "out")
    assert set(labels_of(tmp_path / "out" / "partly.laz")) <= {2, 65, 200}


def test_formats_mix_and_tiny_clouds_change_no_setting(tmp_path):
    xyz, codes = site(0)
    write_las(tmp_path / "a.las", xyz, kind=codes.astype(np.int16))
    np.savez(tmp_path / "b.npz", xyz=xyz[::-1], kind=codes[::-1])
    for count in range(3):
        write_las(tmp_path / f"tiny{count}.laz", xyz[:count], kind=codes[:count])
    expected = pp.inspect(tmp_path / "a.las")["settings"]["voxel_size"]
    result = pp.finetune(tmp_path, tmp_path / "run", label_field="kind", **QUICK)
    assert result["settings"]["voxel_size"] == expected
    assert pp.evaluate(tmp_path / "run", tmp_path / "tiny2.laz")["points"] == 2


def test_steps_without_pairs_are_counted(tmp_path):
    np.save(tmp_path / "dot.npy", np.zeros((1, 3)))
    options = {"method": "volumes", "steps": 2, "crops": 1, "volumes": {"cluster_weight": 0}}
    last = pp.pretrain(tmp_path / "dot.npy", tmp_path / "run", voxel_size=0.1, **options)["last"]
    assert last["empty_steps"] == 1


def test_intensity_scaling_is_stored_and_another_sensor_is_warned_of(tmp_path, caplog):
    xyz, codes = site(0)
    np.savez(tmp_path / "unit.npz", xyz=xyz, label=codes, intensity=codes / 6)
    np.savez(tmp_path / "bytes.npz", xyz=xyz, intensity=codes * 40)
    np.savez(tmp_path / "other.npz", xyz=xyz, intensity=codes * 2)
    np.savez(tmp_path / "xyz_only.npz", xyz=xyz)
    pp.finetune(tmp_path / "unit.npz", tmp_path / "run", inputs=["intensity"], **QUICK)
    inputs = pp.load_model(tmp_path / "run").spec.preparation.inputs
    assert inputs.intensity_mean == pytest.approx(codes.mean() / 6)
    pp.predict(tmp_path / "run", tmp_path / "unit.npz", tmp_path / "out")
    pp.predict(tmp_path / "run", tmp_path / "bytes.npz", tmp_path / "out")  # it is rescaled
    assert "intensity is" not in caplog.text
    pp.predict(tmp_path / "run", tmp_path / "other.npz", tmp_path / "out")
    assert "other.npz: its intensity is" in caplog.text
    with pytest.raises(pp.PointprimeError, match=r"xyz_only.npz: has no field 'intensity'"):
        pp.predict(tmp_path / "run", tmp_path / "xyz_only.npz", tmp_path / "out")


def test_colour_depth_makes_no_difference(tmp_path):
    xyz, codes = site(0)
    for name, white in [("a", 1), ("b", 255), ("c", 65535)]:
        rgb = white * np.c_[codes == 2, codes == 5, codes == 6]
        np.savez(tmp_path / f"{name}.npz", xyz=xyz, label=codes, rgb=rgb)
        pp.finetune(tmp_path / f"{name}.npz", tmp_path / name, inputs=["colour"], **QUICK)
    assert (
        read_model_bytes(tmp_path / "a")
        == read_model_bytes(tmp_path / "b")
        == read_model_bytes(tmp_path / "c")
    )
