"""Objectives and tasks from outside the package, through the verbs."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import QUICK
from toy_extensions import HeightRegression, HeightTask

import pointprime as pp
from pointprime import subprocesses
from pointprime.errors import Stopped
from pointprime.objectives import registry as objective_registry
from pointprime.objectives.registry import build_objective, load_objective
from pointprime.settings import Settings
from pointprime.tasks import registry as task_registry
from pointprime.training.source_digest import compute_source_digest
from pointprime.training.trainer import Trainer

SMALL = QUICK | {"widths": (8, 8), "device": "cpu"}
OBJECTIVE_SOURCE = """
import math
import torch

SCALE = 2

def compute_loss(features):
    return SCALE * math.pi * features.square().mean()

class Shrink(torch.nn.Module):
    def __init__(self, backbone, weight: float = 1):
        super().__init__()
        self.backbone = backbone
        self.weight = weight

    def forward(self, batch):
        return {"size": self.weight * compute_loss(self.backbone(batch).site_features)}
"""


@pytest.fixture(autouse=True)
def _restore_registries(monkeypatch):
    monkeypatch.setattr(objective_registry, "_objectives", dict(objective_registry._objectives))
    monkeypatch.setattr(task_registry, "_tasks", dict(task_registry._tasks))
    monkeypatch.setattr(subprocesses, "_registrations", [])


@pytest.fixture
def tile(tiles):
    return tiles / "tile0.laz"


def define_in_notebook(source=OBJECTIVE_SOURCE):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Shrink"]


def construct_objective(objective, **options):
    settings = Settings.from_options(method=load_objective(objective), objective=options)
    return build_objective(pp.SparseUNet(widths=(8, 8)), settings)


def test_a_class_its_path_and_its_registered_name_train_alike(tile, tmp_path):
    pp.register_objective(HeightRegression, "heights")
    methods = (HeightRegression, "toy_extensions:HeightRegression", "heights")
    results = [
        pp.pretrain(tile, tmp_path / str(index), method=method, **SMALL)
        for index, method in enumerate(methods)
    ]
    assert [result["settings"]["method"] for result in results] == [methods[1], *methods[1:]]
    assert len({pp.load_model(result["run"]).sha256 for result in results}) == 1
    assert results[0]["last"]["height"] > 0
    assert pp.finetune(tile, tmp_path / "tuned", init=results[0]["run"], **QUICK)["last"]["loss"]


def test_an_objectives_settings_are_used_saved_and_resumed(tile, tmp_path, monkeypatch):
    options = SMALL | {"method": HeightRegression, "objective": {"weight": 2, "hidden": (4, 4)}}
    pp.pretrain(tile, tmp_path / "expected", checkpoint_seconds=0, **options)
    default_run = pp.pretrain(tile, tmp_path / "default", **options | {"objective": None})["run"]
    first_losses = [
        json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[0])["height"]
        for run in (tmp_path / "expected", default_run)
    ]
    assert first_losses[0] == 2 * first_losses[1]

    train_step = Trainer.train_step

    def stop_in_second_step(trainer, step, *arguments):
        if step:
            raise Stopped("stopped")
        return train_step(trainer, step, *arguments)

    run = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Trainer, "train_step", stop_in_second_step)
        pp.pretrain(tile, run, checkpoint_seconds=0, **options)
    with pytest.raises(pp.PointprimeError, match="so cannot resume"):
        pp.pretrain(tile, run, resume=True, objective={"weight": 3})
    pp.pretrain(tile, run, resume=True, device="cpu")
    assert pp.load_model(run).sha256 == pp.load_model(tmp_path / "expected").sha256


def test_the_command_imports_from_its_directory_and_loading_imports_nothing(tile, tmp_path):
    (tmp_path / "local_objective.py").write_text(OBJECTIVE_SOURCE)
    command = [sys.executable, "-P", "-m", "pointprime", "pretrain", tile, "--out=run", "--json"]
    command += ["--method=local_objective:Shrink", "--set=objective.weight=0.5", "--steps=1"]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(output)["settings"]["objective"] == {"weight": 0.5}

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        pp.load_model(tmp_path / "run").embed(np.zeros((1, 3)))
        pp.finetune(tile, tmp_path / "tuned", init=tmp_path / "run", **QUICK)
        with pytest.raises(pp.PointprimeError, match="Pass --method local_objective:Shrink again"):
            pp.pretrain(tile, tmp_path / "run", resume=True)
    assert "local_objective" not in sys.modules


def test_a_notebooks_objective_is_registered_on_two_devices(tile, tmp_path):
    pp.register_objective(define_in_notebook(), "shrink")
    result = pp.pretrain(tile, tmp_path, method="shrink", devices=2, **SMALL)
    assert result["last"]["size"] > 0


def test_the_digest_of_a_notebooks_class_follows_its_code_alone():
    expected = compute_source_digest(define_in_notebook())
    assert compute_source_digest(define_in_notebook(f"unused = 1\n{OBJECTIVE_SOURCE}")) == expected
    for old, new in [("= 2", "= 3"), ("square", "abs"), ("float = 1", "float = 2"), ("size", "x")]:
        edited = define_in_notebook(OBJECTIVE_SOURCE.replace(old, new))
        assert compute_source_digest(edited) != expected, old


def test_the_digest_of_a_module_covers_the_files_beside_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "digested_losses.py").write_text("")
    (tmp_path / "digested.py").write_text(f"import sys, digested_losses\n{OBJECTIVE_SOURCE}")
    objective = objective_registry.get_objective(load_objective("digested:Shrink"))
    before = compute_source_digest(objective)
    (tmp_path / "digested_losses.py").write_text("SCALE = 3\n")
    assert compute_source_digest(objective) != before


@dataclass(frozen=True)
class Margins:
    lower: float = 0
    upper: float = 1


class WithTypedSettings(HeightRegression):
    def __init__(self, backbone, settings: Margins = Margins(), weight: "float" = 1):
        super().__init__(backbone, weight)
        self.settings = settings


class WithUntypedSettings(HeightRegression):
    def __init__(self, backbone, settings=None, augmentation=None):
        super().__init__(backbone)
        self.settings = settings
        self.augmentation = augmentation


class WithRequiredSetting(HeightRegression):
    def __init__(self, backbone, rate):
        super().__init__(backbone)


class ExtendedShapes(pp.Shapes):
    def __init__(self, backbone, extra: int = 0, **arguments):
        super().__init__(backbone, **arguments)
        self.extra = extra


class WithoutBackbone(torch.nn.Module):
    def __init__(self, backbone):
        super().__init__()


def test_settings_reach_each_kind_of_constructor():
    assert construct_objective(HeightRegression, hidden=[4, 8]).hidden == (4, 8)
    typed = construct_objective(WithTypedSettings, upper=3, weight="2")
    assert (typed.settings, typed.weight) == (Margins(0, 3), 2)
    assert construct_objective(WithUntypedSettings).settings is None
    untyped = construct_objective(WithUntypedSettings, margin=3)
    assert untyped.settings.margin == 3 and untyped.augmentation == Settings().augmentation
    method = load_objective(ExtendedShapes)
    settings = Settings(method=method, objective={"extra": 3}, shapes={"mask": 0.1, "unit": 1})
    extended = build_objective(pp.SparseUNet(widths=(8, 8)), settings)
    assert (extended.extra, extended.settings.mask) == (3, 0.1)


@pytest.mark.parametrize(
    "objective, options, message",
    [
        (HeightRegression, {"wieght": 1}, "no setting 'objective.wieght'. It has objective.weight"),
        (HeightRegression, {"weight": "heavy"}, "objective.weight = 'heavy'"),
        (HeightRegression, {"hidden": [0.5]}, "objective.hidden.0 = 0.5"),
        (HeightRegression, {"weight": None}, "config.toml can hold only"),
        (WithTypedSettings, {"uper": 1}, "objective.uper = 1"),
        (WithRequiredSetting, {}, "needs --set objective.rate=VALUE"),
        (WithoutBackbone, {}, "saved untrained"),
        ("shapes", {"weight": 1}, "no setting 'objective.weight'"),
        ("no_such_module:Class", {}, "cannot be imported"),
        ("toy_extensions:Missing", {}, "cannot be imported"),
        ("toy_extensions:HeightTask", {}, "subclass of torch.nn.Module"),
        ("heights", {}, "Use one of shapes"),
    ],
)
def test_a_bad_objective_or_setting_is_named(objective, options, message):
    with pytest.raises(pp.PointprimeError, match=message):
        construct_objective(objective, **options)


@pytest.mark.parametrize(
    "convert, message",
    [
        (lambda errors: errors.mean(), "must return a dictionary of named losses"),
        (lambda errors: {"height": errors}, r"'height' must be a tensor of shape \(\)"),
        (lambda errors: {"height": errors.mean().detach()}, "no loss depends on a trainable"),
    ],
)
def test_a_bad_loss_is_named(convert, message, tile, tmp_path):
    class BadLoss(HeightRegression):
        def forward(self, batch):
            return convert(self.compute_errors(batch))

    with pytest.raises(pp.PointprimeError, match=f"BadLoss.forward.*{message}"):
        pp.pretrain(tile, tmp_path, method=BadLoss, **SMALL)


def test_a_registered_task_is_trained_evaluated_and_predicted(tiles, tile, tmp_path):
    pp.register_task(HeightTask())
    run = tmp_path / "run"
    validation = tiles / "tile1.laz"
    result = pp.finetune(tile, run, task="height", val=validation, **SMALL)
    assert result["val"] == pp.evaluate(run, validation, device="cpu")
    assert 0 < result["val"]["accuracy"] < 100
    assert "all sites" in (run / "report.html").read_text()
    (file,) = pp.predict(run, validation, tmp_path / "out", device="cpu")["files"]
    assert file["sites"] == result["val"]["sites"] == len(np.load(file["output"]))

    del task_registry._tasks["height"]
    with pytest.raises(pp.PointprimeError, match="task 'height', which is not registered"):
        pp.load_model(run)
