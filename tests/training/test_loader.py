"""Data-loading workers change no result, and need nothing of the calling script."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from numpy.random import default_rng
from samples import QUICK
from trainers import CPU, make_config

import pointprime as pp
from pointprime.data import shared_cache
from pointprime.data.crops import CropSampler
from pointprime.data.inputs import Inputs
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.datasets.opening import open_scan
from pointprime.errors import Stopped
from pointprime.training import config
from pointprime.training.loader import load_micro_batches
from pointprime.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

UNGUARDED_SCRIPT = f"""
import sys
import pointprime as pp
print("started")
pp.pretrain(sys.argv[1], sys.argv[2], workers=1, **{QUICK})
"""


@pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals")
def test_workers_survive_a_signal_to_the_job_and_change_no_weight(tiles, tmp_path, monkeypatch):
    options = QUICK | {"steps": 8, "crops": 3, "crops_at_once": 2, "device": "cpu"}
    pp.finetune(tiles, tmp_path / "expected", workers=0, **options)
    train_step = Trainer.train_step
    run = tmp_path / "run"
    shared_files = []

    def signal_all_processes(trainer, step, *arguments):
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGTERM)
            os.kill(worker.pid, signal.SIGINT)
        if step == 5:
            shared_files.extend(run.glob(".pointprime-points-0/*/*.rows"))
            signal.raise_signal(signal.SIGTERM)
        return train_step(trainer, step, *arguments)

    monkeypatch.setattr(Trainer, "train_step", signal_all_processes)
    with pytest.raises(Stopped, match="after step 6 of 8"):
        pp.finetune(tiles, run, workers=2, **options)
    assert len(shared_files) == 3  # one copy of each tile, for both workers
    assert not multiprocessing.active_children() and not list(run.glob(".pointprime-points*"))
    pp.finetune(tiles, run, resume=True, workers=0, device="cpu")
    assert pp.load_model(run).sha256 == pp.load_model(tmp_path / "expected").sha256


def test_a_script_without_a_main_guard_runs_once(pretrained, tiles, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, script, tiles, tmp_path / "run"]
    assert subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split() == [
        b"started"
    ]
    assert pp.load_model(tmp_path / "run").sha256 == pp.load_model(pretrained).sha256


def test_an_error_in_a_worker_keeps_its_message():
    def read_damaged_file(rngs):
        raise pp.PointprimeError("tile9.laz: is damaged.")

    with pytest.raises(pp.PointprimeError, match=r"^tile9\.laz: is damaged\.$"):
        next(load_micro_batches(read_damaged_file, [0], make_config(workers=1), CPU))
    assert not multiprocessing.active_children()


def test_a_source_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(pp.PointprimeError, match="Set workers=0"):
        next(load_micro_batches(lambda _: lock, [0], make_config(workers=1), CPU))


def test_the_forward_pass_continues_the_random_numbers_of_its_batch():
    def load_batch(count):
        def draw_points(rngs):
            return pp.Batch.from_points([torch.rand(count, 3)])

        with closing(load_micro_batches(draw_points, [4], make_config(), CPU)) as batches:
            return next(batches)

    callers_state = torch.get_rng_state()
    generator = torch.Generator().set_state(load_batch(1).generator_state)
    assert torch.equal(torch.rand(3, generator=generator), load_batch(2).batch.xyz[1])
    assert torch.equal(torch.get_rng_state(), callers_state)


@pytest.mark.parametrize("memory_bytes, shared_count", [(1 << 30, 3), (0, 0)])
def test_a_worker_reads_the_same_crops_from_disk_or_from_raw_files(
    memory_bytes, shared_count, kitti, tmp_path, monkeypatch
):
    monkeypatch.setattr(shared_cache, "MEMORY_BYTES", memory_bytes)
    scans = [open_scan(path) for path in sorted(kitti.glob("sequences/00/velodyne/*.bin"))]
    preprocessing = PreprocessingConfig(voxel_size=(0.1, 0.1, 0.1), inputs=Inputs())
    cache = shared_cache.SharedCloudCache(scans, preprocessing, "classification", tmp_path)
    sampler = CropSampler(cache, 500)

    def sample_rows():
        return [sampler.sample_crop(rng).rows.tobytes() for rng in default_rng(0).spawn(12)]

    expected = sample_rows()
    monkeypatch.setattr(shared_cache, "get_worker_info", object)
    assert sample_rows() == expected
    assert len(list(tmp_path.rglob("*.rows"))) == shared_count


def test_the_default_worker_count_follows_the_device_the_run_and_the_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(config, "_count_usable_cores", lambda: 4)
    monkeypatch.setattr(config, "SHARED_MEMORY_DIRECTORY", Path(__file__).parent)
    monkeypatch.setattr(config, "SHARED_BYTES_PER_WORKER", 1)
    gpu = torch.device("cuda")
    assert config.choose_worker_count(CPU, 1000) == config.choose_worker_count(gpu, 10) == 0
    assert config.choose_worker_count(gpu, 1000) == config.choose_worker_count(gpu, None) == 3
    monkeypatch.setattr(config, "SHARED_BYTES_PER_WORKER", 1 << 60)
    assert config.choose_worker_count(gpu, 1000) == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_batches_for_a_gpu_are_pinned():
    def draw_points(rngs):
        return pp.Batch.from_points([torch.rand(9, 3)], labels=[[0] * 9])

    (item,) = load_micro_batches(draw_points, [0], make_config(workers=1), torch.device("cuda"))
    assert item.batch.xyz.is_pinned() and item.batch.targets["labels"].is_pinned()
