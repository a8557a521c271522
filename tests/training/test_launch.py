"""Jobs on several ranks, in real processes that communicate through Gloo."""

import json
import os
import socket
import subprocess
import sys
import time
from unittest.mock import Mock

import distributed_jobs
import psutil
import pytest
import torch
from samples import QUICK, labels_of

import pointprime as pp
from pointprime.datasets.simulated.room import write_rooms
from pointprime.distributed import join_process_group
from pointprime.training.device import get_device_type

CPU = {"device": "cpu", "devices": 2}


def test_two_ranks_gradients_are_those_of_the_joined_batch():
    expected = distributed_jobs.compute_gradients(devices=1)
    actual = distributed_jobs.compute_gradients(devices=2)
    for case, (loss, gradient) in expected.items():
        assert actual[case][0] == pytest.approx(loss, rel=1e-4), case
        assert (actual[case][1] - gradient).norm() <= 1e-3 * gradient.norm(), case
        assert gradient.any() or len(case) == 3, case


def test_two_ranks_train_on_different_kinds_of_crop(kitti, clicked, tmp_path):
    pretrained, finetuned = distributed_jobs.learn_from_few_labels(kitti, clicked, tmp_path, **CPU)
    assert pretrained["last"]["simulated"] > 0
    assert min(finetuned["last"][name] for name in ("pseudo_labelled", "propagated")) > 0


def test_a_step_that_fails_on_one_rank_is_skipped_on_all():
    assert distributed_jobs.train_with_nan_on_rank_1(devices=2) == [(None, False)] * 2


def test_an_error_on_one_rank_is_raised_to_the_caller():
    with pytest.raises(pp.PointprimeError, match=r"tile9\.laz: is damaged"):
        distributed_jobs.raise_error_on_rank_1(devices=2)


def test_a_crashed_rank_interrupts_a_busy_one_and_the_cpu_never_starts_nccl(monkeypatch):
    aborts = []
    monkeypatch.setattr("pointprime.training.failures.GRACE_SECONDS", 0.2)
    monkeypatch.setattr("pointprime.training.failures.abort_collectives", lambda: aborts.append(1))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    message = "device 1 failed with ZeroDivisionError: with the backend gloo$"
    start = time.monotonic()
    with pytest.raises(pp.PointprimeError, match=message):
        distributed_jobs.crash_while_rank_0_is_busy(**CPU)
    assert aborts and time.monotonic() - start < 60


@pytest.mark.parametrize("device, backend", [("cpu", "gloo"), ("auto", "cpu:gloo,cuda:nccl")])
def test_the_backend_follows_the_device_when_a_gpu_is_visible(device, backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    mock_dist = Mock(**{"get_backend.return_value": backend})
    monkeypatch.setattr("pointprime.distributed.dist", mock_dist)
    with pytest.raises(ZeroDivisionError), join_process_group(None, 0, 2, get_device_type(device)):
        raise ZeroDivisionError
    assert mock_dist.init_process_group.call_args.args == (backend,)
    assert mock_dist.group.WORLD.abort.called == ("nccl" in backend)


def test_files_are_sharded_and_counted_once(trained, tiles, tmp_path):
    results = distributed_jobs.run_inference_verbs(trained, tiles, tmp_path, devices=2)
    scores, single_file_scores, files, repeated_files, features = results
    assert scores == pp.evaluate(trained, tiles)
    assert single_file_scores == pp.evaluate(trained, tiles / "tile0.laz")  # one rank has no file
    expected_files = pp.predict(trained, tiles, tmp_path / "expected")["files"]
    for file, expected in zip(files, expected_files, strict=True):
        assert (labels_of(file["output"]) == labels_of(expected["output"])).all()
    entry_counts = [
        path.read_text().count('"target"') for path in sorted(tmp_path.glob("out/.point*"))
    ]
    assert entry_counts == [2, 1]
    assert all(file["skipped"] for file in repeated_files) and len(features) == 3


def test_a_detector_trains_and_scores_on_two_ranks(tmp_path):
    train, *val = write_rooms(tmp_path, range(4), rays=700)
    result = pp.finetune(train, tmp_path / "run", task="detect", val=val, steps=2, crops=2, **CPU)
    assert result["val"] == pp.evaluate(tmp_path / "run", val)


def test_self_training_spans_two_ranks(tiles, tmp_path):
    last = pp.finetune(tiles, tmp_path, unlabelled=tiles, **QUICK | CPU)["last"]
    assert last["teacher"] > 0 and not last["skipped_steps"]


def test_a_killed_rank_ends_the_job_and_two_nodes_resume_it(tiles, tmp_path):
    options = QUICK | {"steps": 25, "crops": 4, "crops_at_once": 1, "checkpoint_seconds": 0}
    run = tmp_path / "run"
    arguments = ["-m", "pointprime", "pretrain", tiles, "--out", run, "--device=cpu"]
    arguments += ["--json", *(f"--set={name}={value}" for name, value in options.items())]
    job = subprocess.Popen(
        [sys.executable, *arguments, "--devices=2"], stderr=subprocess.PIPE, text=True
    )
    while not (run / "state.pt").exists() and job.poll() is None:
        time.sleep(0.01)
    psutil.Process(job.pid).children()[0].kill()
    assert "device 1 was killed by signal 9" in job.communicate(timeout=120)[1]
    assert job.returncode == 2 and not (run / "model.safetensors").exists()

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    agents = [
        subprocess.Popen(
            [
                *torchrun,
                f"--node-rank={node}",
                *arguments,
                "--resume",
                "--set=checkpoint_seconds=60",
            ],
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        for node in range(2)
    ]
    first, second = (agent.communicate(timeout=300)[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0]
    assert (json.loads(first)["last"]["step"], second) == (25, b"")

    pp.pretrain(tiles, tmp_path / "uninterrupted", **options | CPU | {"checkpoint_seconds": 60})
    models = (
        pp.load_model(path).network.state_dict() for path in (run, tmp_path / "uninterrupted")
    )
    torch.testing.assert_close(*models, atol=0, rtol=0)
