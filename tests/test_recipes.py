import layouts
import pytest

import pointprime as pp
from pointprime.recipes import RECIPE_NAMES, merge_settings
from pointprime.settings import Settings
from pointprime.training.config import OptimiserConfig
from pointprime.training.schedule import compute_learning_rate


@pytest.fixture(scope="module")
def roots(kitti, tmp_path_factory):
    roots = {name: tmp_path_factory.mktemp(name) for name in ("scannet", "sunrgbd", "waymo")}
    for name, root in roots.items():
        getattr(layouts, name)(root)
    return roots | {"scannet": roots["scannet"] / "raw", "semantickitti": kitti, "debug": kitti}


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_every_recipe_runs_on_its_datasets_layout(name, roots, tmp_path):
    verb = pp.pretrain if name.endswith("pretrain") else pp.finetune
    result = verb(roots[name.partition("-")[0]], tmp_path, recipe=name, steps=2, crops=1)
    assert result["last"]["loss"] > 0
    assert ("val" in result) == (verb is pp.finetune)


@pytest.mark.parametrize(
    "name, rates",
    [
        ("waymo-pretrain", {0: 0.06, 900: 0.03003, 1800: 0.00006}),
        ("scannet-detect", {0: 1e-3, 799: 1e-3, 800: 1e-4, 1201: 1e-5, 1601: 1e-6}),
        ("semantickitti-5pct", {179: 1e-3, 180: 7e-4, 1799: 1e-3 * 0.7**9}),
    ],
)
def test_learning_rates_follow_the_papers_schedules(name, rates):
    config = OptimiserConfig.from_settings(Settings(**merge_settings(name, None, {})))
    actual = {step: compute_learning_rate(config, step, 1800) for step in rates}
    assert actual == pytest.approx(rates)


def test_a_batch_that_exceeds_memory_is_accumulated(kitti, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("pointprime.training.device.CPU_GIGABYTES", 0.1)
    caplog.set_level("INFO")
    result = pp.pretrain(kitti, tmp_path, recipe="semantickitti-pretrain", steps=1, crops=4)
    assert result["settings"]["crops_at_once"] < 4
    assert "Batch norm sees" in caplog.text and "negatives" in caplog.text
