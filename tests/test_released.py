"""Models, configs, runs, comparisons and predictions that version 0.1.0 saved keep working."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from samples import site, write_las

import pointprime as pp
from pointprime.datasets.discovery import find_files
from pointprime.datasets.simulated.room import write_rooms
from pointprime.pipeline.spec import FORMAT_VERSION
from pointprime.training.trainer import Trainer

RELEASED_COMMIT = "fa07b42"
TESTS = Path(__file__).parent
SEGMENTER = "comparison/runs/scratch-100pct-length1-seed0"
SMALL = {"steps": 2, "crops": 1, "crop_points": 500}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A directory with data, and with what the released code wrote from it."""
    if not shutil.which("git"):
        pytest.skip("git is needed to extract the released code")
    command = ["git", "-C", TESTS.parent, "archive", RELEASED_COMMIT, "src"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the released commit {RELEASED_COMMIT}")
    code = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(code, filter="data")
    directory = tmp_path_factory.mktemp("saved")
    write_las(directory / "train.laz", *site(0, 12, 200))
    write_las(directory / "val.laz", *site(1, 12, 200))
    write_rooms(directory / "rooms", range(1), rays=700)
    subprocess.run(
        [sys.executable, "-P", TESTS / "released_script.py"],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(code / "src")},
        check=True,
    )
    return directory


@pytest.fixture
def copy_saved(saved, tmp_path):
    return lambda name: Path(shutil.copytree(saved / name, tmp_path / Path(name).name))


def get_scores(fraction_result):
    return [variant["scores"] for variant in fraction_result["arms"]]


def read_metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["pointprime"])


@pytest.mark.parametrize("run, data", [(SEGMENTER, "val.laz"), ("detector", "rooms")])
def test_a_model_is_migrated_whole_and_computes_the_same(run, data, saved, tmp_path):
    path = saved / run / "model.safetensors"
    model = pp.load_model(path)
    assert read_metadata(path)["format_version"] == 1
    assert model.spec.format_version == FORMAT_VERSION
    assert list(model.spec.classes.codes) == read_metadata(path)["classes"]["codes"]
    expected_tensors = safetensors.torch.load_file(path)
    torch.testing.assert_close(model.network.state_dict(), expected_tensors, atol=0, rtol=0)
    xyz, inputs, expected = torch.load(saved / "features.pt")[run]
    with torch.no_grad():
        features = model.backbone(pp.Batch.from_points([xyz], [inputs])).features
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=1e-3)
    (file,) = pp.predict(path, saved / data, tmp_path)["files"]
    assert Path(file["output"]).stat().st_size > 0


@pytest.mark.parametrize("run", [SEGMENTER, "detector"])
@pytest.mark.parametrize("start, end", [(0.5, 1), (0.1, 0.5), (0.7, 0.72)])
def test_a_partly_zeroed_model_is_refused(run, start, end, saved, tmp_path):
    content = bytearray((saved / run / "model.safetensors").read_bytes())
    start = int(start * len(content))
    end = int(end * len(content))
    content[start:end] = bytes(end - start)
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(pp.PointprimeError, match=r"is damaged.*zeros"):
        pp.load_model(tmp_path)


def test_a_config_repeats_its_run_and_a_run_is_overwritten(copy_saved, saved):
    run = copy_saved(SEGMENTER)
    (run / "labels.png").write_text("mine")
    result = pp.finetune(saved / "train.laz", run, config=run / "config.toml", overwrite=True)
    assert result["settings"].items() >= SMALL.items()
    assert read_metadata(run / "model.safetensors")["format_version"] == FORMAT_VERSION
    assert not list(run.glob("*edited*")) and not (run / "scores.json").exists()
    assert (run / "labels.png").read_text() == "mine"


def test_an_unfinished_run_resumes_from_its_checkpoint(copy_saved, saved):
    run = copy_saved("unfinished")
    first_record = (run / "metrics.jsonl").read_text()
    pp.finetune(saved / "train.laz", run, unlabelled=saved / "train.laz", resume=True)
    metrics = (run / "metrics.jsonl").read_text()
    assert len(first_record.splitlines()) == 1 and metrics.startswith(first_record)
    assert [json.loads(line)["step"] for line in metrics.splitlines()] == [1, 2, 3]
    assert pp.evaluate(run, saved / "val.laz")["points"] == len(site(1, 12, 200)[0])


def test_an_unfinished_run_refuses_data_that_is_newer_than_it(copy_saved, saved):
    run = copy_saved("unfinished")
    os.utime(run / "config.toml", (0, 0))
    with pytest.raises(pp.PointprimeError, match=r"train.laz: has been modified since"):
        pp.finetune(saved / "train.laz", run, unlabelled=saved / "train.laz", resume=True)


def test_a_fine_tuned_start_is_guarded_through_its_list_of_files(saved, tmp_path):
    with pytest.raises(pp.PointprimeError, match="was trained on its labels"):
        pp.finetune(saved / "val.laz", tmp_path, init=saved / SEGMENTER, val=saved / "train.laz")


def test_a_comparison_is_reused(copy_saved, saved, monkeypatch):
    out = copy_saved("comparison")
    (expected,) = json.loads((out / "results.json").read_text())["fractions"]
    monkeypatch.setattr(Trainer, "train_step", lambda *_: pytest.fail("a run was trained again"))
    options = {"labelled": saved / "train.laz", "val": saved / "val.laz", "methods": "shapes"}
    (result,) = pp.compare(out=out, seeds=1, **options, **SMALL)["fractions"]
    assert get_scores(result) == get_scores(expected)
    assert not list(out.rglob("*edited*"))


def test_predictions_are_skipped_and_then_overwritten(copy_saved, saved):
    out = copy_saved("predictions")
    for overwrite in (False, True):
        result = pp.predict(saved / SEGMENTER, saved / "val.laz", out, overwrite=overwrite)
        (file,) = result["files"]
        assert file["skipped"] is not overwrite
    assert [path.name for path in out.glob("[!.]*")] == ["val.laz"]


def test_an_export_is_overwritten(saved, tmp_path):
    target = shutil.copy(saved / "export.pth", tmp_path)
    assert pp.export(saved / SEGMENTER, "spconv", target, overwrite=True)["out"] == target


def test_no_output_is_discovered(saved, caplog):
    assert [path.name for path in find_files(saved)] == ["room0000.npz", "train.laz", "val.laz"]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
