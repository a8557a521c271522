"""A run never overwrites a user's file, and resumes only on what it began with."""

import io
import shutil
from pathlib import Path
from unittest.mock import Mock

import laspy
import numpy as np
import pytest
import torch
from samples import QUICK, site

import pointprime as pp
from pointprime.tasks.segmentation.probe import Probe
from pointprime.training.trainer import Trainer


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


@pytest.fixture
def run(pretrained, tmp_path):
    """A finished pretraining run on `tiles`, which a test may change."""
    return Path(shutil.copytree(pretrained, tmp_path / "run"))


@pytest.mark.parametrize("flag", ["resume", "overwrite"])
@pytest.mark.parametrize("name", ["files.txt", "config.toml", "model.safetensors", "report.html"])
def test_a_users_file_with_the_name_of_a_run_file_is_refused(name, flag, tiles, tmp_path):
    (tmp_path / name).write_text("seed = 1\n")
    with pytest.raises(
        pp.PointprimeError, match=f"{name}: exists, and pointprime did not write it"
    ):
        pp.pretrain(tiles, tmp_path, **QUICK, **{flag: True})
    assert read_files(tmp_path) == {name: b"seed = 1\n"}


def test_overwrite_keeps_foreign_edited_and_input_files(run, tiles):
    cloud = run / "unlabelled.txt"
    np.savetxt(cloud, site(0)[0], "%.3f")
    (run / "labels.png").write_text("my picture")
    (run / "scores.json").write_text("my scores")
    with (run / "config.toml").open("a") as stream:
        stream.write("# my note\n")
    before = read_files(run)
    pp.pretrain(cloud, run, overwrite=True, **QUICK)
    after = read_files(run)
    for name in ("unlabelled.txt", "labels.png", "scores.json"):
        assert after[name] == before[name]
    assert after["config.edited.toml"] == before["config.toml"]
    assert after["model.safetensors"] != before["model.safetensors"]


def test_a_list_that_is_an_input_is_never_changed(run):
    before = read_files(run)
    with pytest.raises(pp.PointprimeError, match=r"files.txt: is an input"):
        pp.pretrain(f"@{run}/files.txt", run, overwrite=True, fraction=0.5, **QUICK)
    assert read_files(run) == before
    pp.pretrain(f"@{run}/files.txt", run, overwrite=True, config=run / "config.toml")
    assert read_files(run)["model.safetensors"] == before["model.safetensors"]


def test_the_old_model_survives_until_its_successor_is_complete(run, tiles, monkeypatch):
    old_digest = pp.load_model(run).sha256
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Trainer, "train_step", Mock(side_effect=MemoryError))
        pp.finetune(tiles, run, overwrite=True, **QUICK)
    assert pp.load_model(run).sha256 == old_digest
    assert not (run / "report.html").exists()
    pp.finetune(tiles, run, resume=True)
    assert pp.load_model(run).spec.task == "segment"


def test_resuming_goes_by_the_content_of_the_data(tiles, tmp_path):
    data = Path(shutil.copytree(tiles, tmp_path / "data"))
    pp.finetune(data, tmp_path / "run", **QUICK)
    expected = pp.load_model(tmp_path / "run").sha256
    moved = Path(shutil.copytree(data, tmp_path / "moved", copy_function=shutil.copy))
    pp.finetune(moved, tmp_path / "run", resume=True)

    las = laspy.read(data / "tile1.laz")
    las.classification = np.where(np.array(las.classification) == 2, 9, las.classification)
    las.write(data / "tile1.laz")
    with pytest.raises(pp.PointprimeError, match=r"tile1.laz: its points or labels differ"):
        pp.finetune(data, tmp_path / "run", resume=True)
    assert pp.load_model(tmp_path / "run").sha256 == expected


def test_a_changed_label_file_stops_a_resume(kitti, tmp_path):
    sequence = Path(shutil.copytree(kitti / "sequences" / "08", tmp_path / "08"))
    pp.finetune(sequence, tmp_path / "run", **QUICK)
    labels = sequence / "labels" / "000003.label"
    np.fromfile(labels, "<u4")[::-1].tofile(labels)
    with pytest.raises(pp.PointprimeError, match=r"000003.bin: its points or labels differ"):
        pp.finetune(sequence, tmp_path / "run", resume=True)


def save_to_bytes(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("config.toml", lambda data: data[: data.index(b"[augmentation]")], "is truncated"),
        ("config.toml", lambda data: data[: data.index(b'"unet') + 3], "Cannot use the settings"),
        ("config.toml", lambda data: b"", "is truncated"),
        ("config.toml", lambda data: bytes(range(256)), "Cannot use the settings"),
        ("config.toml", lambda data: data.replace(b"seed = 0", b"seed = 1"), "run began with 0"),
        ("state.pt", lambda data: data[: len(data) // 2], "is damaged"),
        ("state.pt", lambda data: data[:9000] + bytes(9000) + data[18000:], "is damaged"),
        ("state.pt", lambda data: save_to_bytes({"epoch": 3}), "not this run's checkpoint"),
        ("state.pt", lambda data: save_to_bytes([torch.ones(1)]), "not this run's checkpoint"),
        ("provenance.json", lambda data: data[:40], "damaged"),
    ],
)
def test_a_damaged_run_file_is_named_and_kept(name, damage, message, run, tiles):
    (run / name).write_bytes(damage((run / name).read_bytes()))
    before = read_files(run)
    with pytest.raises(pp.PointprimeError, match=message) as raised:
        pp.pretrain(tiles, run, resume=True)
    assert name in str(raised.value) and "--overwrite" in str(raised.value)
    assert read_files(run) == before


def test_a_config_saved_by_notepad_and_a_truncated_log_resume(run, pretrained, tiles):
    config = run / "config.toml"
    metrics = run / "metrics.jsonl"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    metrics.write_bytes(metrics.read_bytes()[:-9])
    assert pp.pretrain(tiles, run, resume=True)["last"]["step"] == 3
    assert metrics.read_bytes() == Path(pretrained, "metrics.jsonl").read_bytes()


def test_the_checkpoint_of_an_overwritten_run_is_refused(run, tiles):
    old_state = (run / "state.pt").read_bytes()
    pp.pretrain(tiles, run, overwrite=True, seed=1, **QUICK)
    (run / "state.pt").write_bytes(old_state)
    with pytest.raises(pp.PointprimeError, match="not this run's checkpoint"):
        pp.pretrain(tiles, run, resume=True)


def test_a_copy_without_the_manifest_is_still_a_run(run, tiles):
    (run / ".pointprime-0.jsonl").unlink()
    names = read_files(run).keys()
    pp.pretrain(tiles, run, overwrite=True, seed=1, **QUICK)
    assert read_files(run).keys() == names


def test_a_probes_features_are_no_input_and_belong_to_their_run(tiles, tmp_path, monkeypatch):
    monkeypatch.setattr(Probe, "compute_feature_maps", lambda _: [])  # t-SNE is slow
    options = QUICK | {"probe": tiles / "tile0.laz", "steps": 1}
    pp.pretrain(tiles, tmp_path, **options)
    pp.pretrain(tiles, tmp_path, resume=True, **options)
    assert (tmp_path / "probe.npz").exists()
    with pytest.raises(pp.PointprimeError, match="has no point cloud files"):
        pp.inspect(tmp_path)
    pp.pretrain(tiles, tmp_path, overwrite=True, **options | {"probe": None})
    assert not (tmp_path / "probe.npz").exists()
