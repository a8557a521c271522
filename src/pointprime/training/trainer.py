"""The training loop of every objective and task.

Batches, random numbers and the learning rate depend only on the seed and the step, so a run is
reproducible, and resumes exactly from any checkpoint.
"""

import itertools
import logging
import reprlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from copy import deepcopy
from statistics import fmean, median
from typing import NamedTuple, Protocol, cast, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pointprime.distributed import (
    all_gather_object,
    all_reduce_sum,
    broadcast_object,
    get_world_size,
    is_main_process,
)
from pointprime.errors import PointprimeError, Stopped
from pointprime.ops.precision import fastest_type, products_in
from pointprime.progress import track_progress
from pointprime.seeding import use_generator_state
from pointprime.training.checkpoint import Checkpoint, Checkpointer
from pointprime.training.config import TrainerConfig
from pointprime.training.loader import BatchSource, MicroBatch, load_micro_batches
from pointprime.training.metrics import MetricsLogger
from pointprime.training.schedule import build_optimiser, compute_learning_rate
from pointprime.training.signals import defer_signals

log = logging.getLogger(__name__)

Monitor = Callable[[int, int], dict[str, float]]  # takes the step and the step count

RECORD_COUNT = 50  # in a run's metrics, unless that exceeds MAX_LOG_INTERVAL
MAX_LOG_INTERVAL = 200  # steps
MAX_GRADIENT_NORM = 5
MAX_CONSECUTIVE_SKIPS = 5
MAX_LISTED_SOURCES = 10
# For a run whose length is in minutes:
TRIAL_TIME_FRACTION = 0.03  # of that time is spent on timing steps
MAX_TRIAL_SECONDS = 20
MIN_TRIAL_PAIRS = 3
TRIAL_STEP_COUNT = 1 << 30  # the length of the hypothetical run whose steps are timed
STEP_TIME_FRACTION = 0.97  # of the remaining time; the rest is for logging and checkpoints


@runtime_checkable
class ScheduledModule(Protocol):
    """A module whose behaviour depends on the progress of training."""

    def schedule(self, step: int, step_count: int, /) -> None:
        """Prepare for the zero-based `step`. It is called once, before the first micro-batch."""


class _BackwardResult(NamedTuple):
    losses: dict[str, Tensor]  # each the mean over the micro-batches
    data_seconds: float  # spent waiting for batches
    sources: list[str]  # the files of the crops


class Trainer:
    """Minimises the sum of the named scalar losses that `module` computes from a `Batch`.

    `module` may implement `ScheduledModule`.
    """

    def __init__(
        self, module: nn.Module, source: BatchSource, config: TrainerConfig, device: torch.device
    ) -> None:
        self.module = module.to(device)
        self.source = source
        self.config = config
        self.device = device
        self.parameters = [tensor for tensor in module.parameters() if tensor.requires_grad]
        self.optimiser = build_optimiser(self.parameters, config.optimisation)
        self._ddp = DistributedDataParallel(module) if get_world_size() > 1 else None
        # A forward pass may change these: batch statistics, queues and teachers.
        frozen_parameters = [tensor for tensor in module.parameters() if not tensor.requires_grad]
        self._forward_state = [*module.buffers(), *frozen_parameters]
        self._forward_state_backup = [tensor.clone() for tensor in self._forward_state]
        self._skipped_sources: list[list[str]] = []  # of each consecutive skipped step
        self._matmul_dtype = fastest_type(device) if config.precision == "auto" else torch.float32
        self._set_training_mode()

    def _set_training_mode(self) -> None:
        """A frozen submodule stays in evaluation mode, so that it keeps its batch statistics."""
        for submodule in self.module.train().modules():
            trainable_flags = [parameter.requires_grad for parameter in submodule.parameters()]
            if trainable_flags and not any(trainable_flags):
                submodule.eval()

    def open_batches(self, steps: Iterable[int]) -> AbstractContextManager[Iterator[MicroBatch]]:
        """Return a context with the micro-batches of the zero-based `steps`, for `train_step`."""
        return closing(load_micro_batches(self.source, steps, self.config, self.device))

    def train_step(
        self, step: int, step_count: int, batches: Iterator[MicroBatch]
    ) -> dict[str, float]:
        """Take the zero-based `step` on the next of `batches`, and return its metrics.

        If a loss, gradient or buffer is not finite on any rank, the step changes nothing.
        """
        start_time = time.perf_counter()
        learning_rate = compute_learning_rate(self.config.optimisation, step, step_count)
        if issubclass(type(self.module), ScheduledModule):  # an instance attribute is no method
            cast(ScheduledModule, self.module).schedule(step, step_count)
        _copy_tensors(self._forward_state_backup, self._forward_state)
        try:
            losses, data_seconds, sources = self._accumulate_gradients(batches)
        except torch.OutOfMemoryError:
            raise PointprimeError(
                f"{self.device} ran out of memory in step {step + 1}. "
                "Set a lower crops_at_once, or crop_points."
            ) from None
        loss = torch.stack(list(losses.values())).sum()
        norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        buffers = [
            tensor.flatten() for tensor in self.module.buffers() if tensor.dtype == loss.dtype
        ]
        # Zero times a value is NaN unless the value is finite, and the sum cannot overflow.
        is_non_finite = (0 * torch.cat([loss[None], norm[None], *buffers])).sum().isnan()
        totals = all_reduce_sum(torch.stack([is_non_finite, loss, *losses.values()]))
        non_finite_fraction, *mean_losses = (totals / get_world_size()).tolist()
        metrics = {}
        if non_finite_fraction:
            self._skip_step(step, step_count, sources if is_non_finite else [])
        else:
            for group in self.optimiser.param_groups:
                group["lr"] = learning_rate
            self.optimiser.step()
            self._skipped_sources = []
            metrics = dict(zip(["loss", *losses], mean_losses))
        return metrics | {
            "learning_rate": learning_rate,
            # A batch with no labels or no pairs has a loss of zero. Many indicate bad settings.
            "empty_steps": float(metrics.get("loss") == 0),
            "skipped_steps": float(bool(non_finite_fraction)),
            "data_seconds": data_seconds,
            "step_seconds": time.perf_counter() - start_time,
        }

    def _accumulate_gradients(self, batches: Iterator[MicroBatch]) -> _BackwardResult:
        count = self.config.micro_batch_count
        mean_losses: dict[str, Tensor] = {}
        data_seconds = 0.0
        sources: list[str] = []
        self.optimiser.zero_grad()
        for index in range(count):
            start_time = time.perf_counter()
            micro_batch = next(batches)
            batch = micro_batch.batch.to(self.device)
            data_seconds += time.perf_counter() - start_time
            with (
                use_generator_state(micro_batch.generator_state),
                products_in(self._matmul_dtype),
                self._ddp.no_sync() if self._ddp and index < count - 1 else nullcontext(),
            ):
                losses = (self._ddp or self.module)(batch)
                self._check_losses(losses)
                (torch.stack(list(losses.values())).sum() / count).backward()
            for name, loss in losses.items():
                mean_losses[name] = mean_losses.get(name, 0) + loss.detach() / count
            sources += batch.sources
        return _BackwardResult(mean_losses, data_seconds, sources)

    def _check_losses(self, losses: object) -> None:
        method = f"{type(self.module).__name__}.forward"
        if not isinstance(losses, Mapping) or not losses:
            raise PointprimeError(
                f"{method} must return a dictionary of named losses, as in {{'height': loss}}, "
                f"not {reprlib.repr(losses)}."
            )
        for name, loss in losses.items():
            if not isinstance(loss, Tensor) or loss.ndim:
                raise PointprimeError(
                    f"{method}: the loss '{name}' must be a tensor of shape (), not "
                    f"{reprlib.repr(getattr(loss, 'shape', loss))}. Return its mean."
                )
        if not any(loss.requires_grad for loss in losses.values()):
            raise PointprimeError(f"{method}: no loss depends on a trainable parameter.")

    def _skip_step(self, step: int, step_count: int, sources: list[str]) -> None:
        _copy_tensors(self._forward_state, self._forward_state_backup)
        self._skipped_sources.append(list(itertools.chain(*all_gather_object(sources))))
        skip_count = len(self._skipped_sources)
        if skip_count < min(MAX_CONSECUTIVE_SKIPS, step_count):
            log.warning(f"Step {step + 1} is skipped: its loss or gradient is not finite.")
            return
        counts = Counter(path for paths in self._skipped_sources for path in dict.fromkeys(paths))
        raise PointprimeError(
            f"Training diverged: {skip_count} steps in a row, up to step {step + 1}, were not "
            "finite. Lower learning_rate, or check the files that their crops came from: "
            f"{', '.join(path for path, _ in counts.most_common(MAX_LISTED_SOURCES))}."
        )

    def estimate_steps_within(self, minutes: float) -> int:
        """Return how many steps fit in `minutes`, less the time that this estimate takes.

        It times a copy of the module, so the run equals any other run with that step count.
        """
        trial = Trainer(deepcopy(self.module), self.source, self.config, self.device)
        trial_seconds = min(TRIAL_TIME_FRACTION * 60 * minutes, MAX_TRIAL_SECONDS)
        pair_seconds: list[float] = []
        steps, steps_to_load = itertools.tee(_generate_trial_steps())
        with trial.open_batches(steps_to_load) as batches:

            def time_next_step() -> float:
                return trial.train_step(next(steps), TRIAL_STEP_COUNT, batches)["step_seconds"]

            time_next_step()  # starts the workers, and compiles any kernels that are not cached
            start_time = time.perf_counter()
            while (
                len(pair_seconds) < MIN_TRIAL_PAIRS
                or broadcast_object(time.perf_counter() - start_time) < trial_seconds
            ):
                pair_seconds.append(fmean([time_next_step(), time_next_step()]))
        remaining_seconds = 60 * minutes - (time.perf_counter() - start_time)
        step_seconds = median(pair_seconds[len(pair_seconds) // 2 :])
        return broadcast_object(max(1, int(STEP_TIME_FRACTION * remaining_seconds / step_seconds)))

    def run_training(
        self,
        step_count: int,
        logger: MetricsLogger,
        checkpointer: Checkpointer,
        monitor: Monitor | None = None,
    ) -> None:
        """Take the steps after the checkpoint, if any. `monitor` adds to each logged record."""
        checkpoint = checkpointer.restore_checkpoint(self.module, self.optimiser)
        logger.start_log(checkpoint.metrics)
        recent = defaultdict(list, checkpoint.recent)
        log_interval = min(max(step_count // RECORD_COUNT, 1), MAX_LOG_INTERVAL)
        steps = range(checkpoint.step, step_count)
        with defer_signals() as signals, self.open_batches(steps) as batches:
            for step in track_progress(steps, "Training", len(steps)):
                for name, value in self.train_step(step, step_count, batches).items():
                    recent[name].append(value)
                completed_count = step + 1
                is_last = completed_count == step_count
                if is_last or completed_count % log_interval == 0:
                    means = {name: fmean(recent.pop(name)) for name in list(recent)}
                    measurements = self._run_monitor(monitor, completed_count, step_count)
                    logger.log_record({"step": completed_count} | means | measurements)
                signal = max(all_gather_object(max(signals, default=0), short_timeout=True))
                if signal or is_last or checkpointer.is_due:
                    checkpoint = Checkpoint(completed_count, dict(recent), logger.text)
                    checkpointer.save_checkpoint(checkpoint, self.module, self.optimiser)
                if signal:
                    raise Stopped(
                        f"Stopped after step {completed_count:,} of {step_count:,}, which is saved "
                        f"in {checkpointer.path.parent}. To continue, repeat the command with "
                        "--resume.",
                        signal,
                    )
        # Each rank has different batch statistics, and all must score the model that is saved.
        for buffer in self.module.buffers():
            buffer.copy_(all_reduce_sum(buffer * is_main_process()))
        self.module.eval()

    @torch.no_grad()
    def _run_monitor(self, monitor: Monitor | None, step: int, step_count: int) -> dict[str, float]:
        self.module.eval()
        measurements = monitor(step, step_count) if monitor else {}
        self._set_training_mode()
        return measurements


def _generate_trial_steps() -> Iterator[int]:
    """Yield step 0, then steps of each half of a run in turn, as a teacher slows the second."""
    yield 0
    for offset in itertools.count():
        yield TRIAL_STEP_COUNT // 4 + offset
        yield 3 * TRIAL_STEP_COUNT // 4 + offset


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
