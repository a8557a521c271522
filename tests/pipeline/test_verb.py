"""What holds for every verb, whatever the state of the program that calls it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from samples import QUICK, site, write_las

import pointprime as pp
from pointprime.storage.lock import lock_directory


def finetune_model(tiles, out, seed=0):
    return pp.load_model(pp.finetune(tiles / "tile0.laz", out, seed=seed, **QUICK)["run"]).sha256


@pytest.fixture(scope="module")
def expected_digests(tiles, tmp_path_factory):
    return [finetune_model(tiles, tmp_path_factory.mktemp("seed"), seed) for seed in range(2)]


def test_threads_keep_their_seeds(expected_digests, tiles, tmp_path):
    random_state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as executor:
        digests = executor.map(
            lambda seed: finetune_model(tiles, tmp_path / str(seed), seed), range(2)
        )
        assert list(digests) == expected_digests
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_callers_torch_state_changes_nothing_and_is_kept(
    expected_digests, trained, tiles, tmp_path
):
    expected_scores = pp.evaluate(trained, tiles / "tile0.laz")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            assert finetune_model(tiles, tmp_path) == expected_digests[0]
            assert pp.evaluate(trained, tiles / "tile0.laz") == expected_scores
            assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
            assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float64, "meta")
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"data": np.zeros((5, 3))}, "data must be a path.*ndarray"),
        ({"data": torch.zeros(5, 3)}, "data must be a path.*Tensor"),
        ({"data": [[0, 0, 0]]}, "data must be a path"),
        ({"data": None}, "data must be a path.*NoneType"),
        ({"data": b"tiles"}, "data must be a path.*bytes"),
        ({"data": ""}, "data is '', which is not a path"),
        ({"val": np.zeros((5, 3))}, "val must be a path"),
        ({"out": None}, "out must be a path, not NoneType"),
        ({"init": 3}, "init must be a path, not int"),
        ({"config": {"steps": 1}}, "config must be a path, not dict"),
        ({"device": 0}, "device must be a name"),
        ({"overwrite": "no"}, "overwrite must be True or False"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(arguments, message, tiles, tmp_path):
    with pytest.raises(pp.PointprimeError, match=message):
        pp.finetune(**{"data": tiles, "out": tmp_path / "run"} | arguments)


def test_an_array_is_refused_by_the_verbs_that_apply_a_model(trained, tmp_path):
    xyz = np.zeros((5, 3))
    for verb, arguments in [
        (pp.predict, (trained, xyz, tmp_path)),
        (pp.embed, (trained, xyz, tmp_path)),
        (pp.evaluate, (trained, xyz)),
        (pp.inspect, (xyz,)),
    ]:
        with pytest.raises(pp.PointprimeError, match="Save points to a file first"):
            verb(*arguments)


def test_data_may_be_an_iterator(trained, tiles, tmp_path):
    assert len(pp.predict(trained, tiles.glob("tile0.*"), tmp_path)["files"]) == 1


def test_every_verb_refuses_a_locked_directory(trained, tiles, tmp_path):
    calls = [
        lambda: pp.pretrain(tiles, tmp_path, overwrite=True),
        lambda: pp.finetune(tiles, tmp_path, resume=True),
        lambda: pp.predict(trained, tiles, tmp_path),
        lambda: pp.embed(trained, tiles, tmp_path),
        lambda: pp.compare(labelled=tiles, val=tiles, out=tmp_path),
        lambda: pp.demo(tmp_path),
    ]
    with lock_directory(tmp_path):
        for call in calls:
            with pytest.raises(pp.PointprimeError, match="locked by another pointprime job"):
                call()
    assert not list(tmp_path.iterdir())


def test_inspect_checks_its_arguments_without_importing_torch(tiles):
    assert len(pp.inspect(tiles.glob("tile0.*"))["files"]) == 1
    with pytest.raises(pp.PointprimeError, match="data must be a path"):
        pp.inspect(None)
    code = "import sys, pointprime.results, pointprime as pp; pp.inspect(sys.argv[1]); "
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tiles / "tile0.laz"], check=True)


def test_the_path_of_a_label_file_is_for_one_cloud(trained, tiles, tmp_path):
    xyz, codes = site(7)
    clouds = [write_las(tmp_path / f"{shift}.laz", xyz + shift) for shift in (0, 500)]
    np.save(tmp_path / "codes.npy", codes)
    option = {"label_file": str(tmp_path / "codes.npy")}
    out = tmp_path / "out"
    for call in (
        lambda: pp.inspect(clouds, **option),
        lambda: pp.evaluate(trained, clouds, **option),
        lambda: pp.predict(trained, clouds, out, **option),
        lambda: pp.finetune(clouds, out, **option),
        lambda: pp.finetune(clouds[0], out, val=clouds[1], **option),
    ):
        with pytest.raises(pp.PointprimeError, match="labels of one cloud, but there are 2 clouds"):
            call()
    assert pp.finetune(clouds[0], out, unlabelled=tiles, **option | QUICK)["last"]["teacher"] > 0
