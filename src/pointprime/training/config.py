"""The settings of the trainer, resolved from a run's settings and its devices."""

import math
import multiprocessing
import os
import shutil
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import torch

from pointprime.distributed import get_world_size
from pointprime.errors import PointprimeError
from pointprime.settings import OptimiserName, Precision, ResolvedSettings, Settings

MAX_DEFAULT_WORKERS = 8
MIN_STEPS_FOR_WORKERS = 200  # a shorter run would not recover the seconds that they take to start
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")  # through which workers send batches, on Linux
SHARED_BYTES_PER_WORKER = 256 << 20


@dataclass(frozen=True, kw_only=True)
class OptimiserConfig:
    """The optimiser and its learning-rate schedule. `Settings` documents the fields."""

    optimiser: OptimiserName
    learning_rate: float
    weight_decay: float
    warm_up: float
    decay: float
    decay_at: tuple[float, ...]

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Copy the fields of the same names from `settings`."""
        return cls(**{field.name: getattr(settings, field.name) for field in fields(cls)})


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """Everything that `Trainer` needs to know about a run."""

    optimisation: OptimiserConfig
    seed: int
    crop_count: int  # in one step, on all ranks together
    micro_batch_count: int  # in one step, on each rank
    precision: Precision
    worker_count: int  # the processes that load batches for each rank

    @classmethod
    def from_settings(
        cls, settings: ResolvedSettings, device: torch.device, step_count: int | None
    ) -> Self:
        """Resolve `settings` for `device`. `step_count` is None if it is not known yet."""
        worker_count = settings.workers
        if worker_count is None:
            worker_count = choose_worker_count(device, step_count)
        return cls(
            optimisation=OptimiserConfig.from_settings(settings),
            seed=settings.seed,
            crop_count=settings.crops,
            micro_batch_count=count_micro_batches(settings),
            precision=settings.precision,
            worker_count=worker_count,
        )


def count_micro_batches(settings: ResolvedSettings) -> int:
    """Return the number of micro-batches in each rank's part of a batch. None may be empty."""
    world_size = get_world_size()
    if settings.crops < world_size:
        raise PointprimeError(
            f"crops = {settings.crops} cannot be shared among {world_size} devices. "
            "Raise crops, or use fewer devices."
        )
    micro_batch_size = settings.crops_at_once or settings.crops
    required_count = math.ceil(settings.crops / (world_size * micro_batch_size))
    return min(required_count, settings.crops // world_size)


def choose_worker_count(device: torch.device, step_count: int | None) -> int:
    """Return the default of the setting `workers`, for one rank.

    On the CPU it is zero, as the network already occupies every core.
    """
    is_short_run = step_count is not None and step_count < MIN_STEPS_FOR_WORKERS
    is_daemon = multiprocessing.current_process().daemon  # which cannot have child processes
    if device.type != "cuda" or is_short_run or is_daemon:
        return 0
    local_rank_count = min(get_world_size(), torch.cuda.device_count())
    limits = [MAX_DEFAULT_WORKERS, _count_usable_cores() // local_rank_count - 1]
    if SHARED_MEMORY_DIRECTORY.is_dir():  # Docker's default is only 64 MB
        free_bytes = shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free
        limits.append(free_bytes // (local_rank_count * SHARED_BYTES_PER_WORKER))
    return max(min(limits), 0)


def _count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
