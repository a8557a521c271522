import csv
import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from objective_source import write_objective_module
from samples import QUICK, site, write_las

import pointprime as pp
from pointprime.comparison import compare as compare_module
from pointprime.comparison import run_cache
from pointprime.comparison.significance import Trial
from pointprime.datasets.simulated.room import write_rooms
from pointprime.errors import Collapsed
from pointprime.objectives import registry
from pointprime.training.run_directory import UNLABELLED_LIST, RunDirectory


@pytest.fixture
def data(tiles, tmp_path):
    *labelled, val = sorted(tiles.iterdir())
    return {"unlabelled": labelled, "labelled": labelled, "val": val, "out": tmp_path / "out"}


def fail_on_training(data, out, **options):
    pytest.fail(f"{out.name} was trained again")


def test_all_variants_get_the_same_labels_and_no_run_is_repeated(data, monkeypatch):
    options = data | QUICK | {"methods": ["byol"], "names": {2: "=1+1 | <b>"}}
    result = pp.compare(**options, seeds=2, fractions=[0.5])
    (table,) = result["fractions"]
    file_lists = [
        [Path(run, "files.txt").read_text() for run in variant["runs"]] for variant in table["arms"]
    ]
    assert file_lists[0] == file_lists[1] and len(file_lists[0][0].split()) == 1
    byol = table["arms"][1]
    assert byol["scores"][1] == pp.evaluate(byol["runs"][1], data["val"])["miou"]
    assert not table["settled"] and table["arms"][1]["pretraining_minutes"] > 0

    rows = list(csv.DictReader((data["out"] / "results.csv").read_text().splitlines()))
    assert float(rows[1]["mean"]) == pytest.approx(table["arms"][1]["mean"], abs=0.01)
    assert "'=1+1 | <b>" in {row["class"] for row in rows}
    assert r"| =1+1 \| \<b\> |" in (data["out"] / "results.md").read_text("utf-8")

    monkeypatch.setattr(run_cache, "pretrain", fail_on_training)
    Path(table["arms"][1]["runs"][0], "report.html").unlink()  # as if stopped there
    assert pp.compare(**options, seeds=2, fractions=[0.5]) == result
    monkeypatch.setattr(run_cache, "finetune", fail_on_training)
    for state in data["out"].glob("runs/*/state.pt"):
        state.unlink()
    scratch, _ = pp.compare(**options, seeds=1, fractions=[0.5])["fractions"][0]["arms"]
    assert scratch["scores"] == table["arms"][0]["scores"][:1]
    assert json.loads((data["out"] / "results.json").read_text()) == result  # with both seeds
    with pytest.raises(pp.PointprimeError, match="comparison with other learning_rate"):
        pp.compare(**options, learning_rate=0.1)


@pytest.mark.parametrize("role", ["labelled", "unlabelled"])
def test_a_copy_of_a_validation_file_is_refused(role, data, tmp_path):
    copy = shutil.copy(data["val"], tmp_path / "other.laz")
    with pytest.raises(pp.PointprimeError, match=r"both training and validation data, as .*other"):
        pp.compare(**data | {role: [*data[role], copy]})
    assert not data["out"].exists()


def test_detection_pretrains_the_backbone_that_it_needs_and_survives_a_collapse(
    tmp_path, monkeypatch
):
    def pretrain(*arguments, method, **options):
        if method == "byol":
            raise Collapsed("collapsed")
        return pp.pretrain(*arguments, method=method, **options)

    monkeypatch.setattr(run_cache, "pretrain", pretrain)
    *labelled, val = write_rooms(tmp_path / "rooms", range(2), rays=700)
    options = {"task": "detect", "seeds": 1, "steps": 1, "crops": 1, "methods": ["byol", "volumes"]}
    result = pp.compare(labelled=labelled, val=val, out=tmp_path / "out", **options)
    scratch, byol, volumes = result["fractions"][0]["arms"]
    assert (byol["failed"], byol["verdict"]) == (True, "pretraining collapsed")
    assert (volumes["failed"], volumes["verdict"]) == (False, "one seed cannot tell")
    assert json.loads((tmp_path / "out" / "results.json").read_text()) == result
    first, second = (pp.load_model(variant["runs"][0]).spec for variant in (scratch, volumes))
    assert first == second


@pytest.mark.parametrize(
    "curve, steps, settled",
    [([20, 30, 35, 35.5], 4000, True), ([20, 30, 28], 1000, True), ([2, 4, 6, 8, 10], 8000, False)],
)
def test_scratch_is_trained_until_it_stops_improving(curve, steps, settled, data, monkeypatch):
    def get_trial(runs, variant, fraction, replicate, length=1, steps=None):
        seed = replicate.seed
        iou = curve[int(2 * length).bit_length() - 1] + bool(variant.method) * (5 + seed / 10)
        scores = {"miou": iou, "classes": [{"name": "a", "code": 1, "points": 9, "iou": iou}]}
        settings = {"task": "segment", "steps": int(1000 * length), "seed": seed}
        return Trial(Path(), settings, scores, 1, 0)

    monkeypatch.setattr(run_cache.RunCache, "get_trial", get_trial)
    monkeypatch.setattr(compare_module, "write_comparison_report", lambda *_: None)
    (table,) = pp.compare(**data, methods=["volumes"])["fractions"]
    assert [variant["steps"] for variant in table["arms"]] == [steps] * 2
    assert (table["settled"], table["arms"][1]["verdict"] == "a gain") == (settled, settled)


def test_modifiers_and_equal_time_set_each_variants_training(data, monkeypatch):
    monkeypatch.setattr(
        RunDirectory, "compute_training_seconds", lambda run: run.read_metrics()[-1]["step"]
    )
    names = ["self-training", "self-training+shapes", "shapes+frozen+third"]
    (table,) = pp.compare(**data | QUICK, methods=names, seeds=1, equal_time=True)["fractions"]
    runs = {variant["name"]: RunDirectory(variant["runs"][0]) for variant in table["arms"]}
    actual = {
        name: (saved["steps"], "init" in saved, saved["freeze"], run.has_file(UNLABELLED_LIST))
        for name, run in runs.items()
        for saved in [run.read_settings()]
    }
    assert actual == {
        "scratch": (3, False, False, False),
        "self-training": (3, False, False, True),
        "shapes+self-training": (3, True, False, True),
        "shapes+frozen+third": (1, True, True, False),
        "longer scratch": (6, False, False, False),
    }
    _, *variants, longer = table["arms"]
    for variant in variants:
        assert variant["equal_time"]["gain"] == variant["mean"] - longer["mean"]
    markdown = (data["out"] / "results.md").read_text("utf-8")
    assert "shapes+self-training, against 6 steps" in markdown


@pytest.mark.parametrize("name", ["volume", "shapes+byol", "shapes+"])
def test_an_unknown_variant_is_refused(name, data):
    with pytest.raises(pp.PointprimeError, match="Use one of shapes"):
        pp.compare(**data, methods=[name])


@pytest.fixture
def small_options(tmp_path, monkeypatch):
    """A comparison of tiny runs, without their reports, on two files of different densities."""
    monkeypatch.setattr("pointprime.report.page.get_plotlyjs", lambda: "")
    monkeypatch.setattr("pointprime.report.page.make_preview", lambda *_: None)
    labelled = [
        write_las(tmp_path / "sparse.laz", *site(0, 12, 200)),
        write_las(tmp_path / "dense.laz", *site(1, 32, 600)),
    ]
    val = write_las(tmp_path / "val.las", *site(2, 12, 200))
    options = {"steps": 1, "crops": 1, "crop_points": 500, "seeds": 1, "methods": ["shapes"]}
    return options | {"labelled": labelled, "val": val, "out": tmp_path / "out"}


@pytest.fixture
def trained_names(monkeypatch):
    """The names of the runs that `compare` trains, in order."""
    names = []

    def record_calls(verb):
        return lambda data, out, **options: names.append(out.name) or verb(data, out, **options)

    for name in ("pretrain", "finetune"):
        monkeypatch.setattr(run_cache, name, record_calls(getattr(pp, name)))
    return names


def read_table_seeds(out):
    tables = json.loads((out / "results.json").read_text())["fractions"]
    return {
        table["fraction"]: {variant["name"]: variant["seeds"] for variant in table["arms"]}
        for table in tables
    }


def test_later_calls_add_to_the_tables_with_one_voxel_size(small_options, tmp_path):
    out = small_options["out"]
    pp.compare(**small_options, fractions=[0.5])
    pp.compare(**small_options | {"methods": ["third"]}, fractions=[1])
    pp.compare(**small_options | {"methods": ["third"], "seeds": [1]}, fractions=[0.5])
    expected = {
        0.5: {"scratch": [0, 1], "shapes": [0], "third": [1]},
        1: {"scratch": [0], "third": [0]},
    }
    assert read_table_seeds(out) == expected
    rows = csv.DictReader((out / "results.csv").read_text().splitlines())
    assert {row["fraction"] for row in rows} == {"0.5", "1.0"}
    (voxel_size,) = {run.read_settings()["voxel_size"] for run in run_cache.list_runs(out)}
    assert voxel_size != pp.inspect(small_options["labelled"])["settings"]["voxel_size"]


def test_changed_code_retrains_what_depends_on_it(
    small_options, trained_names, tmp_path, monkeypatch
):
    pp.compare(**small_options)
    trained_names.clear()
    shapes_module = sys.modules[pp.Shapes.__module__]
    edited_source = tmp_path / "shapes.py"
    edited_source.write_text(
        Path(shapes_module.__file__).read_text("utf-8") + "# edited\n", "utf-8"
    )
    monkeypatch.setattr(shapes_module, "__file__", str(edited_source))
    forward = pp.Shapes.forward

    def negate_losses(objective, batch):
        return {name: -loss for name, loss in forward(objective, batch).items()}

    monkeypatch.setattr(pp.Shapes, "forward", negate_losses)
    for _ in range(2):
        pp.compare(**small_options)
        assert trained_names == ["shapes-pretraining-seed0", "shapes-100pct-length1-seed0"]


def test_relabelled_data_is_refused_and_overwriting_keeps_models_until_retrained(
    small_options, trained_names
):
    out = small_options["out"]
    pp.compare(**small_options)
    xyz, codes = site(2, 12, 200)
    size = small_options["val"].stat().st_size
    assert write_las(small_options["val"], xyz, codes[::-1]).stat().st_size == size
    with pytest.raises(pp.PointprimeError, match="comparison with other val data"):
        pp.compare(**small_options)
    trained_names.clear()
    pp.compare(**small_options | {"methods": ["third"]}, overwrite=True)
    assert "scratch-100pct-length1-seed0" in trained_names
    assert read_table_seeds(out) == {1: {"scratch": [0], "third": [0]}}
    assert pp.load_model(out / "runs" / "shapes-100pct-length1-seed0").spec.task == "segment"

    for name in ("results.csv", "plan.json"):
        content = (out / name).read_bytes()
        (out / name).write_bytes(content[:20])
        with pytest.raises(pp.PointprimeError, match=f"{name}: has been edited or damaged"):
            pp.compare(**small_options)
        (out / name).write_bytes(content)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("plan", [b"{}", b"[1]", b"\xff"])
def test_a_users_files_beside_any_plan_are_kept(plan, overwrite, data):
    files = {"plan.json": plan, "results.csv": b"a,b\n", "report.html": b"<p>mine"}
    data["out"].mkdir()
    for name, content in files.items():
        (data["out"] / name).write_bytes(content)
    with pytest.raises(
        pp.PointprimeError, match=r"plan.json: exists, and pointprime did not write"
    ):
        pp.compare(**data, overwrite=overwrite)
    assert {path.name: path.read_bytes() for path in data["out"].iterdir()} == files


def test_a_users_objective_is_retrained_only_when_its_source_or_settings_change(
    small_options, trained_names, tmp_path, monkeypatch
):
    objective_module = write_objective_module(tmp_path)
    monkeypatch.syspath_prepend(objective_module.parent)
    name = "height_objective:Height"
    run_names = [
        "height_objective.Height-pretraining-seed0",
        "height_objective.Height-100pct-length1-seed0",
    ]

    def compare_with(method, weight):
        trained_names.clear()
        options = small_options | {"methods": ["shapes", method], "objective": {"weight": weight}}
        return pp.compare(**options)

    result = compare_with(name, 2)
    assert result["fractions"][0]["arms"][2]["name"] == name
    assert trained_names[-2:] == run_names
    assert compare_with(importlib.import_module("height_objective").Height, 2) == result
    assert trained_names == []

    objective_module.write_text(objective_module.read_text().replace("square()", "abs()"))
    edited_class = importlib.reload(sys.modules["height_objective"]).Height
    compare_with(edited_class, 2)
    assert trained_names == run_names
    compare_with(name, 3)
    assert trained_names == run_names
    pretraining = RunDirectory(small_options["out"] / "runs" / run_names[0])
    assert pretraining.read_settings()["objective"] == {"weight": 3}

    # A later call, in a process that has not loaded the objective, keeps it in the tables.
    monkeypatch.delitem(registry._objectives, name)
    trained_names.clear()
    pp.compare(**small_options)
    assert trained_names == []
    assert read_table_seeds(small_options["out"]) == {1: {"scratch": [0], "shapes": [0], name: [0]}}


def test_objective_settings_without_a_users_objective_are_refused(data):
    with pytest.raises(pp.PointprimeError, match=r"objective.weight is for an objective of your"):
        pp.compare(**data, methods=["shapes"], objective={"weight": 2})
