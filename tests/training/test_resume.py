"""An interrupted run resumes to the same bits."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from samples import QUICK

import pointprime as pp
from pointprime.datasets.simulated.room import write_rooms
from pointprime.errors import Stopped
from pointprime.training.trainer import Trainer

needs_posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals and limits")


def read_outcome(run):
    records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    without_times = [
        {name: value for name, value in record.items() if "seconds" not in name}
        for record in records
    ]
    return pp.load_model(run).sha256, without_times


def raise_signal_in_step(monkeypatch, signalled_step, number):
    train_step = Trainer.train_step

    def signal_and_train(trainer, step, *arguments):
        if step == signalled_step:
            signal.raise_signal(number)
        return train_step(trainer, step, *arguments)

    monkeypatch.setattr(Trainer, "train_step", signal_and_train)


@pytest.mark.parametrize(
    "verb, options",
    [
        ("pretrain", {"method": "shapes"}),
        ("pretrain", {"simulation": {"share": 0.7}, "crops_at_once": 1}),
        ("pretrain", {"method": "volumes"}),
        ("pretrain", {"method": "depthcontrast", "crops_at_once": 1, "optimiser": "sgd"}),
        ("pretrain", {"method": "byol"}),
        ("finetune", {"task": "segment"}),
        ("finetune", {"self_training": {"start": 0}, "crops": 3, "crops_at_once": 2}),
        ("finetune", {"task": "detect", "crops": 1}),
    ],
)
def test_stopped_and_resumed_equals_uninterrupted(
    verb, options, tiles, kitti, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "pointprime.training.trainer.RECORD_COUNT", 2
    )  # to stop between two records
    data = write_rooms(tmp_path, range(2), rays=700) if "detect" in options.values() else tiles
    data = kitti if "simulation" in options else data
    train = getattr(pp, verb)
    options = QUICK | {"steps": 6} | options
    train = partial(train, unlabelled=tiles) if "self_training" in options else train
    train(data, tmp_path / "uninterrupted", **options)
    raise_signal_in_step(monkeypatch, 1, signal.SIGINT if verb == "pretrain" else signal.SIGTERM)
    with pytest.raises(Stopped, match="after step 2 of 6"):
        train(data, tmp_path / "resumed", **options)
    train(data, tmp_path / "resumed", resume=True)
    assert read_outcome(tmp_path / "resumed") == read_outcome(tmp_path / "uninterrupted")


@pytest.mark.parametrize("has_start", [True, False])
def test_few_labels_resume_exactly_with_any_workers(
    has_start, clicked, kitti, simulated_start, tmp_path, monkeypatch
):
    train = partial(pp.finetune, clicked, unlabelled=kitti)
    options = QUICK | {"steps": 4, "init": simulated_start["run"] if has_start else None}
    train(tmp_path / "uninterrupted", crops_at_once=1, **options)
    raise_signal_in_step(monkeypatch, 0, signal.SIGTERM)
    with pytest.raises(Stopped, match="after step 1 of 4"):
        train(tmp_path / "resumed", crops_at_once=1, **options)
    train(tmp_path / "resumed", resume=True, workers=int(has_start))
    assert read_outcome(tmp_path / "resumed") == read_outcome(tmp_path / "uninterrupted")


def test_changed_settings_are_refused_by_name(pretrained, trained, tiles, tmp_path):
    pp.finetune(tiles, tmp_path, init=pretrained, **QUICK)
    for changes, message in [
        ({"seed": 1}, "seed = 0, so cannot resume with 1"),
        ({"augmentation": {"scale": 0.2}}, "augmentation.scale = 0.1"),
        ({"epochs": 50}, "steps = 3"),
        ({"init": trained}, "init_sha256"),
        ({"unlabelled": tiles}, "it had no --unlabelled"),
    ]:
        with pytest.raises(pp.PointprimeError, match=message):
            pp.finetune(tiles, tmp_path, resume=True, **changes)
    with pytest.raises(pp.PointprimeError, match="other files"):
        pp.finetune(tiles / "tile0.laz", tmp_path, resume=True)


# Each child is forked from a process that has imported everything and started no thread.
FORK_SERVER = """
import os, sys, pointprime as pp, torch._dynamo
pp.pretrain
for _ in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        pp.pretrain(sys.argv[1], sys.argv[2], resume=True, **eval(sys.argv[3]))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@needs_posix
def test_twenty_kills_at_random_moments_leave_a_run_that_resumes(tiles, tmp_path):
    options = QUICK | {"method": "depthcontrast", "steps": 150, "checkpoint_seconds": 0}
    run = tmp_path / "killed"
    rng = random.Random(0)
    saved_steps = set()
    command = [sys.executable, "-c", FORK_SERVER, tiles, run, repr(options)]

    def get_modification_times():
        return [path.stat().st_mtime_ns for path in run.glob("[fcs]*")]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        for _ in range(20):
            before = get_modification_times()
            os.write(server.stdin.fileno(), b"go\n")
            child = int(server.stdout.readline())
            deadline = time.monotonic() + 300
            while get_modification_times() == before and time.monotonic() < deadline:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.15) if before else 0)
            os.kill(child, signal.SIGKILL)
            assert int(server.stdout.readline()) == -signal.SIGKILL
            saved_steps.add((run / "state.pt").exists() and torch.load(run / "state.pt")["step"])
    assert len(saved_steps) > 10
    options["checkpoint_seconds"] = 60
    pp.pretrain(tiles, run, resume=True, **options)
    pp.pretrain(tiles, tmp_path / "uninterrupted", **options)
    assert read_outcome(run) == read_outcome(tmp_path / "uninterrupted")


@needs_posix
@pytest.mark.parametrize("max_bytes", [0, 300, 1 << 20])
def test_a_full_disk_leaves_a_run_that_resumes(max_bytes, pretrained, tiles, tmp_path, monkeypatch):
    import resource

    if max_bytes > 1000:  # it fills up after a checkpoint
        raise_signal_in_step(monkeypatch, 0, signal.SIGTERM)
        with pytest.raises(Stopped):
            pp.pretrain(tiles, tmp_path, **QUICK)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            pp.pretrain(tiles, tmp_path, resume=True, **QUICK)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    pp.pretrain(tiles, tmp_path, resume=True, **QUICK)
    assert read_outcome(tmp_path) == read_outcome(pretrained)
