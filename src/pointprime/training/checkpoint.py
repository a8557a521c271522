"""`state.pt`: everything that a run needs to resume."""

import io
import pickle
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from pointprime.distributed import is_main_process
from pointprime.errors import PointprimeError
from pointprime.storage.directory import OutputDirectory
from pointprime.storage.manifest import FileStatus
from pointprime.training.run_directory import STATE_FILE


class Checkpoint(NamedTuple):
    """The progress of a run, besides the state of its module and optimiser."""

    step: int  # the number of steps taken
    recent: dict[str, list[float]]  # each metric's values since the last record
    metrics: str  # the content of metrics.jsonl


class Checkpointer:
    """Saves and restores the checkpoint in `directory`. Every rank restores, and rank 0 saves.

    `run_id` identifies the run's settings and data, and a checkpoint of another run is refused.
    """

    def __init__(self, directory: OutputDirectory, run_id: str, interval_seconds: float) -> None:
        self.path = directory.path / STATE_FILE
        self._directory = directory
        self._run_id = run_id
        self._interval_seconds = interval_seconds
        self._save_time = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether the interval has passed since the last save."""
        return time.monotonic() - self._save_time > self._interval_seconds

    def save_checkpoint(
        self, checkpoint: Checkpoint, module: nn.Module, optimiser: torch.optim.Optimizer
    ) -> None:
        """Replace the saved checkpoint, unless the module's state is not finite."""
        if not is_main_process():
            return
        state = {"module": module.state_dict(), "optimiser": optimiser.state_dict()}
        check_finite(state["module"], self.path)
        buffer = io.BytesIO()  # torch would report a full disk as a RuntimeError
        torch.save(state | checkpoint._asdict() | {"run_id": self._run_id}, buffer)
        with self._directory.write_file(STATE_FILE) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
        self._save_time = time.monotonic()

    def restore_checkpoint(self, module: nn.Module, optimiser: torch.optim.Optimizer) -> Checkpoint:
        """Load the saved state into `module` and `optimiser`. Without one, return step 0."""
        if not self.path.exists():
            return Checkpoint(0, {}, "")
        try:
            state = torch.load(self.path, "cpu", weights_only=True)
            if state.get("run_id", self._run_id) != self._run_id:  # version 0.1.0 saved none
                raise _make_checkpoint_error(self._directory)
            module.load_state_dict(state["module"])
            optimiser.load_state_dict(state["optimiser"])
            return Checkpoint(*(state[name] for name in Checkpoint._fields))
        except (RuntimeError, ValueError, KeyError, EOFError, pickle.UnpicklingError):
            raise _make_checkpoint_error(self._directory) from None


def check_finite(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Refuse to save a diverged network to `path`, where it would replace a good one."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise PointprimeError(
                f"Training diverged: '{name}' is not finite, so {path} is not written. "
                "Lower learning_rate."
            )


def check_checkpoint(directory: OutputDirectory) -> None:
    """Refuse to resume from a `state.pt` that differs from what pointprime saved in `directory`."""
    if directory.get_status(STATE_FILE) in (FileStatus.EDITED, FileStatus.FOREIGN):
        raise _make_checkpoint_error(directory)


def _make_checkpoint_error(directory: OutputDirectory) -> PointprimeError:
    return PointprimeError(
        f"{directory.path / STATE_FILE}: is damaged, or is not this run's checkpoint. "
        "Restore the file, or start again with --overwrite."
    )
