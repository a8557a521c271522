"""Loading of training batches with `DataLoader`, in this process or in worker processes.

A micro-batch depends only on the seed and its step, so the number of workers changes no result.
Workers are spawned, as the thread pools of lazrs and Numba do not survive a fork.
"""

import pickle
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pointprime.data.batch import Batch
from pointprime.distributed import get_rank, get_world_size
from pointprime.errors import PointprimeError
from pointprime.seeding import CropKey, make_crop_generator, seed_torch
from pointprime.subprocesses import serialise_for_subprocess
from pointprime.training.config import TrainerConfig
from pointprime.training.signals import STOP_SIGNALS

# Takes one generator for each crop. It may also draw from torch's global generator.
BatchSource = Callable[[Sequence[np.random.Generator]], Batch]
_Key = tuple[int, int]  # a step, and the index of a micro-batch among those of all ranks

_main_module_lock = threading.Lock()


@dataclass(frozen=True)
class MicroBatch:
    """A batch, and the state of torch's generator from which its forward pass continues."""

    batch: Batch
    generator_state: Tensor

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory. `DataLoader` calls this method by its name."""
        batch = replace(
            self.batch,
            xyz=self.batch.xyz.pin_memory(),
            inputs=self.batch.inputs.pin_memory(),
            targets={name: values.pin_memory() for name, values in self.batch.targets.items()},
        )
        return replace(self, batch=batch)


@dataclass(frozen=True)
class _MicroBatchDataset(Dataset[MicroBatch]):
    source: BatchSource
    seed: int
    crop_count: int
    micro_batch_count: int  # in one step, on all ranks together

    def __getitem__(self, key: _Key) -> MicroBatch:
        step, index = key
        entropy = [self.seed, step]
        torch_seeds = np.random.default_rng(entropy).integers(1 << 62, size=self.micro_batch_count)
        rngs = [
            make_crop_generator(CropKey(self.seed, step, crop_index))
            for crop_index in range(index, self.crop_count, self.micro_batch_count)
        ]
        with seed_torch(int(torch_seeds[index])):
            batch = self.source(rngs)
            return MicroBatch(batch, torch.get_rng_state())


class _WorkerDataset(Dataset[MicroBatch | Exception]):
    """A dataset that each worker unpickles from shared memory.

    Sent through the pipe that starts a worker, it would make each start wait for the last.
    """

    def __init__(self, dataset: _MicroBatchDataset) -> None:
        pickled = serialise_for_subprocess(dataset, "The batch source", "Set workers=0.")
        self._pickled = torch.frombuffer(bytearray(pickled), dtype=torch.uint8)

    @cached_property
    def _dataset(self) -> _MicroBatchDataset:
        return pickle.loads(self._pickled.numpy().data)

    def __getitem__(self, key: _Key) -> MicroBatch | Exception:
        try:
            return self._dataset[key]
        except (PointprimeError, OSError) as error:
            return error  # if it were raised, DataLoader would put a traceback in its message


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep multiprocessing from running the user's script again in a process that it spawns."""
    with _main_module_lock:
        main_module = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main_module


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Block `STOP_SIGNALS` within the block, and permanently in the processes that it starts."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class _WorkerProcess(SpawnProcess):
    """Survives a signal to the whole job, so that the trainer can finish its step and save it."""

    def start(self) -> None:
        with _hide_main_module(), _block_stop_signals():
            super().start()

    def terminate(self) -> None:
        self.kill()  # SIGTERM is blocked


class _WorkerContext(SpawnContext):
    Process = _WorkerProcess


def _return_unchanged(item: Any) -> Any:
    return item


def load_micro_batches(
    source: BatchSource, steps: Iterable[int], config: TrainerConfig, device: torch.device
) -> Generator[MicroBatch, None, None]:
    """Yield this rank's micro-batches for each of `steps`. Close it to stop the workers."""
    total_count = config.micro_batch_count * get_world_size()
    local_indices = range(get_rank(), total_count, get_world_size())
    dataset = _MicroBatchDataset(source, config.seed, config.crop_count, total_count)
    has_workers = config.worker_count > 0
    loader: DataLoader[Any] = DataLoader(
        _WorkerDataset(dataset) if has_workers else dataset,
        batch_size=None,
        sampler=((step, index) for step in steps for index in local_indices),
        collate_fn=_return_unchanged,
        num_workers=config.worker_count,
        multiprocessing_context=_WorkerContext() if has_workers else None,
        pin_memory=has_workers and device.type == "cuda",
        generator=torch.Generator(),  # it would otherwise advance the caller's generator
    )
    iterator: Any = iter(loader)
    try:
        for item in iterator:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        if has_workers:  # a traceback may keep the iterator from being finalised
            iterator._shutdown_workers()
