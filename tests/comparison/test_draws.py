"""`compare --labels`: draws as replicates, simulated variants and the forest."""

import json
import shutil

import numpy as np
import pytest
from samples import QUICK, sample_label_rows, site, write_label_table

import pointprime as pp
from pointprime.cli.arguments import convert_to_arguments
from pointprime.cli.options import join_data_values
from pointprime.comparison import run_cache
from pointprime.comparison.variants import Variant
from pointprime.errors import PointprimeError


@pytest.fixture(scope="module")
def arguments(tiles, tmp_path_factory):
    directory = tmp_path_factory.mktemp("draws")
    labels = [
        write_label_table(directory / f"{seed}.csv", sample_label_rows(*site(0), 20, seed))
        for seed in range(2)
    ]
    data = {"labelled": [tiles / "tile0.laz", tiles / "tile1.laz"], "val": tiles / "tile2.laz"}
    return QUICK | data | {"labels": labels, "pretrain_steps": 2, "voxel_size": 0.2}


def test_runs_of_separate_calls_are_merged_and_draws_share_one_pretraining(
    arguments, tmp_path, monkeypatch
):
    out = tmp_path / "first"
    pp.compare(**arguments, out=out, methods="forest", equal_time=True)
    partial = pp.compare(**arguments, out=tmp_path / "second", methods="shapes", runs_only=True)
    assert partial["fractions"] == []
    names = sorted(path.name.split("-seed0")[0] for path in (tmp_path / "second/runs").iterdir())
    assert names == ["shapes-100pct-length1", "shapes-100pct-length1", "shapes-pretraining"]
    assert not list(out.glob("runs/*/unlabelled.txt")), "scratch must not self-train"

    shutil.copytree(tmp_path / "second/runs", out / "runs", dirs_exist_ok=True)
    monkeypatch.setattr(run_cache, "finetune", lambda *args, **kwargs: pytest.fail("retrained"))
    monkeypatch.setattr(run_cache, "pretrain", lambda *args, **kwargs: pytest.fail("retrained"))
    pp.compare(**arguments, out=out, methods="shapes")
    entry = json.loads((out / "results.json").read_text())["fractions"][0]
    scratch, forest, shapes, longer = entry["arms"]
    assert [forest["name"], shapes["name"], longer["name"]] == [
        "forest",
        "shapes",
        "longer scratch",
    ]
    assert shapes["seeds"] == [0, 0]
    assert shapes["labels"] == list(map(str, arguments["labels"]))
    assert shapes["gain"] == pytest.approx(np.mean(shapes["scores"]) - np.mean(scratch["scores"]))
    assert shapes["margin"] is not None
    assert longer["steps"] >= scratch["steps"] == QUICK["steps"]
    assert forest["mean"] > 50

    saved = json.loads(next(out.glob("runs/forest-*/forest.json")).read_text())["scores"]
    network = json.loads(next(out.glob("runs/scratch-*/scores.json")).read_text())
    assert [item["points"] for item in saved["classes"]] == [
        item["points"] for item in network["classes"]
    ]

    pp.compare(
        **arguments | {"labels": arguments["labels"][1], "seeds": 1}, out=out, methods="shapes"
    )
    entry = json.loads((out / "results.json").read_text())["fractions"][0]
    assert entry["arms"][0]["scores"] == scratch["scores"][1:]
    with pytest.raises(PointprimeError, match="other labels"):
        pp.compare(**arguments | {"labels": None}, out=out, methods="shapes")


def test_each_part_of_pretraining_has_its_variant():
    def get_share(name):
        return Variant.from_name(name, "segment").get_pretraining_settings().get("simulation")

    assert get_share("shapes+self-training") == {"share": 0}
    assert get_share("simulated+self-training") == {"share": 1}
    assert get_share("simulated+shapes") is None
    assert (
        Variant.from_name("frozen+simulated+shapes", "segment").pretraining_name
        == "shapes+simulated"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": "shapes+simulated"}, "simulation.share is 0"),
        ({"methods": "volumes+simulated"}, "alone or with shapes"),
        ({"task": "detect", "methods": "shapes"}, "cannot use it"),
        ({"labels": None, "runs_only": True}, "needs --labels"),
    ],
)
def test_impossible_comparison_is_refused_before_any_run(arguments, tmp_path, changes, message):
    with pytest.raises(PointprimeError, match=message):
        pp.compare(**arguments | changes, out=tmp_path)
    assert not (tmp_path / "runs").exists()


def test_repeated_draw_is_refused(arguments, tmp_path):
    with pytest.raises(PointprimeError, match="same content"):
        pp.compare(**arguments | {"labels": arguments["labels"][:1] * 2}, out=tmp_path)


def test_only_compare_takes_several_label_files():
    command = ["--labels", "a.csv", "b.csv"]
    assert join_data_values(["finetune", *command])[1:] == command
    _, _, value = join_data_values(["compare", *command])
    assert convert_to_arguments({"labels": [value]}) == {"labels": ["a.csv", "b.csv"]}
