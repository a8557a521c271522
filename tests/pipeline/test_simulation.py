"""Pretraining with simulated scenes, and from an initial model."""

import logging
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from samples import DATA, QUICK, needs_data, write_las

import pointprime as pp
from pointprime.data.inputs import Inputs
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.datasets.opening import open_scan
from pointprime.datasets.simulated.crops import SimulatedCropSampler
from pointprime.datasets.simulated.revolutions import find_spinning_sensor
from pointprime.datasets.simulated.room import simulate_room
from pointprime.datasets.simulated.sensor import SpinningSensor
from pointprime.datasets.simulated.sources import StreetSource
from pointprime.datasets.simulated.street.layout import simulate_street
from pointprime.seeding import CropKey, make_crop_generator
from pointprime.settings import ReadOptions

SENSOR = SpinningSensor(beam_count=24, column_count=700)


def find_sensor(paths):
    return find_spinning_sensor([open_scan(path, ReadOptions()) for path in paths])


def simulate_points(seed):
    return simulate_street(np.random.default_rng(seed), SENSOR).xyz.astype(float)


def load_tensors(run):
    return pp.load_model(run).network.state_dict()


def test_a_revolution_is_recognised_in_any_format_order_and_multiplicity(tmp_path):
    xyz = np.random.default_rng(0).permutation(np.tile(simulate_points(1), (2, 1)))
    sensor = find_sensor([write_las(tmp_path / "scan.laz", xyz)])
    assert sensor.beam_count == pytest.approx(24, rel=0.2)
    assert sensor.height == pytest.approx(SENSOR.height, abs=0.2)


@pytest.mark.parametrize("kind", ["shifted", "raised", "merged", "sector", "room"])
def test_other_data_has_no_sensor(kind, tmp_path):
    xyz = simulate_points(1)
    clouds = {
        "shifted": lambda: xyz + np.array([300, 0, 0]),
        "raised": lambda: xyz - np.array([0, 0, 30]),
        "merged": lambda: np.concatenate(
            [simulate_points(seed) + np.array([10 * seed - 20, 0, 0]) for seed in range(5)]
        ),
        "sector": lambda: xyz[xyz[:, 0] > 0],
        "room": lambda: simulate_room(0)[0][0] - np.array([2, 2, 1.5]),
    }
    assert find_sensor([write_las(tmp_path / "scan.las", clouds[kind]())]) is None


@needs_data
def test_real_revolutions_are_recognised_and_airborne_tiles_are_not():
    for pattern in ("semantickitti/**/*.bin", "kitti-unlabelled/*.laz"):
        sensor = find_sensor(sorted(DATA.glob(pattern))[:2])
        assert sensor.beam_count == pytest.approx(64, abs=4)
        assert sensor.height == pytest.approx(1.73, abs=0.1)
    assert find_sensor(sorted(DATA.glob("aerial/sparse/*.la?"))) is None


def test_a_crop_depends_only_on_its_key():
    config = PreprocessingConfig(voxel_size=(0.1, 0.1, 0.1), inputs=Inputs())

    def sample_last_crop(*steps):
        sampler = SimulatedCropSampler(StreetSource(sensor=SENSOR), {10: 0, 40: 1}, config, 500, 1)
        return [sampler.sample_crop(make_crop_generator(CropKey(3, step, 1))) for step in steps][-1]

    crop = sample_last_crop(2)
    np.testing.assert_array_equal(crop.rows, sample_last_crop(0, 1, 2).rows)
    assert len(crop) == 500
    assert {-1} < set(crop.codes) | {-1} <= {-1, 0, 1}


def test_streets_are_simulated_by_default(simulated_start):
    model = pp.load_model(simulated_start["run"])
    assert simulated_start["settings"]["simulation"]["share"] == pytest.approx(5 / 6)
    assert simulated_start["settings"]["shapes"]["mask"] == 0.1
    assert model.spec.task is None
    assert model.spec.simulation.class_names[:2] == ("car", "bicycle")
    assert model.simulated_head.bias.any()


def test_a_share_of_one_learns_from_no_real_point(kitti, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("pointprime.data.crops.CropSampler.sample_crop", None)
    with caplog.at_level(logging.INFO, "pointprime"):
        result = pp.pretrain(kitti, tmp_path, simulation={"share": 1, "ignore": ["car"]}, **QUICK)
    assert "No real scan is trained on" in caplog.text
    assert "shape" not in result["last"]
    assert "car" not in pp.load_model(tmp_path).spec.simulation.class_names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "volumes"}, "needs the method shapes"),
        ({"inputs": ["intensity"]}, "no intensity"),
        ({"simulation": {"ignore": ["tram"]}}, "has 'tram'"),
    ],
)
def test_unsupported_settings_are_refused(kitti, tmp_path, options, message):
    with pytest.raises(pp.PointprimeError, match=message):
        pp.pretrain(kitti, tmp_path, **{"simulation": {"share": 0.5}} | options | QUICK)


def test_other_data_is_not_simulated(tiles, pretrained, tmp_path):
    assert pp.load_model(pretrained).spec.simulation is None
    with pytest.raises(pp.PointprimeError, match="not single revolutions"):
        pp.pretrain(tiles, tmp_path, simulation={"share": 0.5}, **QUICK)


def test_a_config_from_before_simulation_repeats_its_run(kitti, simulated_start, tmp_path):
    values = tomllib.loads(Path(simulated_start["run"], "config.toml").read_text())
    del values["simulation"], values["few_labels"]
    (tmp_path / "old.toml").write_text(tomli_w.dumps(values))
    result = pp.pretrain(kitti, tmp_path / "run", config=tmp_path / "old.toml")
    assert result["settings"]["simulation"]["share"] == 0


def test_init_continues_the_backbone_and_the_simulated_head(kitti, simulated_start, tmp_path):
    start = simulated_start["run"]
    pp.pretrain(kitti, tmp_path, init=start, seed=1, learning_rate=1e-9, **QUICK)
    for name in ("backbone.stem", "simulated_head.output"):
        torch.testing.assert_close(load_tensors(tmp_path)[name], load_tensors(start)[name])


def test_init_keeps_the_preprocessing_and_the_record_of_labelled_files(tiles, tmp_path):
    start = pp.finetune(tiles, tmp_path / "start", voxel_size=0.3, **QUICK)["run"]
    run = pp.pretrain(tiles, tmp_path / "run", init=start, **QUICK)["run"]
    spec = pp.load_model(run).spec
    assert (spec.task, spec.preparation.scale) == ("segment", 0.3)
    assert spec.training_fingerprints == pp.load_model(start).spec.training_fingerprints != ()
