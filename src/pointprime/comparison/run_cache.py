"""The runs of a comparison, as a cache: each is trained unless a current one exists."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pointprime.comparison.draws import Draw, Replicate
from pointprime.comparison.forest_cache import ForestCache
from pointprime.comparison.significance import Trial
from pointprime.comparison.variants import FOREST, SCRATCH, Variant
from pointprime.distributed import run_on_main_process
from pointprime.errors import PointprimeError
from pointprime.objectives.registry import get_objective
from pointprime.recipes import overlay_settings
from pointprime.settings import Settings
from pointprime.storage.digests import get_digest
from pointprime.storage.manifest import FileStatus, Manifest
from pointprime.tasks.registry import get_task
from pointprime.training.run_directory import (
    CONFIG_FILE,
    METRICS_FILE,
    REPORT_FILE,
    SCORES_FILE,
    STATE_FILE,
    RunDirectory,
)
from pointprime.training.source_digest import compute_source_digest
from pointprime.workflows.finetune import finetune
from pointprime.workflows.pretrain import pretrain

log = logging.getLogger(__name__)

# The first run derives these, and all others are given them, so that only their weights differ.
_SHARED_SETTINGS = ("backbone", "voxel_size", "radius", "inputs")


class RunSettings(NamedTuple):
    """The settings that the user has given, as keyword arguments of each stage's verb."""

    finetuning: dict[str, Any]
    pretraining: dict[str, Any]
    objectives: dict[str, dict[str, Any]]  # the table `objective`, by method that is not built in


def list_runs(directory: Path, prefix: str = "*") -> list[RunDirectory]:
    """Return the comparison's started runs named `prefix` plus a seed, the oldest first."""
    configs = sorted(directory.glob(f"runs/{prefix}-seed*/{CONFIG_FILE}"))
    return [
        RunDirectory(path.parent)
        for path in sorted(configs, key=lambda path: path.stat().st_mtime_ns)
    ]


def get_run_prefix(variant: Variant, fraction: float, length: float) -> str:
    """Return a fine-tuning run's name without its seed. `length` is in base step counts."""
    return f"{_convert_to_file_name(variant.name)}-{100 * fraction:g}pct-length{length:g}"


def _is_pretraining(run: RunDirectory) -> bool:
    return "-pretraining-" in run.path.name


class RunCache:
    """The runs under `directory`. `files` are by role: labelled, unlabelled and val.

    `draws` are the files of `--labels`, if any. `plan_digest` identifies the data and settings.
    """

    def __init__(
        self,
        directory: Path,
        files: dict[str, list[Path]],
        settings: RunSettings,
        device: str,
        draws: Sequence[Draw],
        plan_digest: str,
    ) -> None:
        self.draws = draws
        self._forests = ForestCache(files, plan_digest)
        self._directory = directory
        self._files = files
        self._finetuning = settings.finetuning
        self._pretraining = settings.pretraining | {"fraction": 1, "subset": "seeded"}
        self._objectives = settings.objectives
        self._device = device
        self._trials: dict[Path, Trial] = {}
        self._shared: dict[str, Any] = {}
        self.set_shared_settings(run_on_main_process(lambda: self._find_settings("scratch-*")))

    def set_shared_settings(self, settings: dict[str, Any] | None) -> None:
        """Give all runs the network and inputs of `settings`, unless those are already fixed."""
        if settings and not self._shared:
            self._shared = {name: settings.get(name) for name in _SHARED_SETTINGS}

    def _find_settings(self, prefix: str) -> dict[str, Any] | None:
        """Return the settings of the oldest current run with this prefix."""
        current_runs = filter(self._is_current, list_runs(self._directory, prefix))
        return next((run.read_settings() for run in current_runs), None)

    def get_base_steps(self, fraction: float, seed: int) -> int:
        """Return the default step count at `fraction`, which its first scratch run fixes."""
        prefix = get_run_prefix(SCRATCH, fraction, 1)
        settings = run_on_main_process(lambda: self._find_settings(prefix))
        settings = settings or self.get_trial(SCRATCH, fraction, Replicate(seed)).settings
        self.set_shared_settings(settings)
        return settings["steps"]

    def get_trial(
        self,
        variant: Variant,
        fraction: float,
        replicate: Replicate,
        length: float = 1,
        steps: int | None = None,
    ) -> Trial:
        """Return the result of one fine-tuning run, and train whatever that needs first."""
        seed, draw = replicate
        length = 1 if variant == FOREST else length
        prefix = get_run_prefix(variant, fraction, length)
        run = self._get_run(prefix + replicate.run_suffix)
        if run.path in self._trials:
            return self._trials[run.path]
        changes = self._shared | {"fraction": fraction, "seed": seed, "steps": steps}
        settings = overlay_settings(self._finetuning, changes)
        if variant == FOREST:
            trial = self._forests.get_trial(run.path, Settings.from_options(**settings), replicate)
        else:
            start = self._get_pretrained_run(variant, seed)
            changes = {"init": start and start.path, "freeze": variant.is_frozen or None}
            # Seeds that are added to the runs of an earlier version keep its procedure.
            if not draw and (earlier := run_on_main_process(lambda: self._find_settings(prefix))):
                changes["few_labels"] = {"enabled": earlier["few_labels"]["enabled"]}
            train = partial(
                finetune,
                draw.files if draw else self._files["labelled"],
                labels=draw.source.path if draw else None,
                unlabelled=self._files["unlabelled"] if variant.self_trains else None,
                val=self._files["val"],
                **overlay_settings(settings, changes),
            )
            self._update_run(run, train, steps)
            trial = run_on_main_process(lambda: self._load_trial(run))
        self._trials[run.path] = trial
        return trial

    def find_trials(self, prefix: str, steps: int) -> list[Trial]:
        """Return the results of the current, finished runs with this prefix, by seed and draw.

        Runs on label files other than `draws` are left out: those may be earlier versions.
        """
        expected_steps = None if self.draws else steps  # each draw has its default length
        runs = list_runs(self._directory, prefix)
        trials = [
            self._load_trial(run)
            for run in runs
            if self._is_current(run, expected_steps) and _is_finished(run)
        ]
        if not steps:
            paths = self._directory.glob(f"runs/{prefix}-seed*")
            trials += filter(None, map(self._forests.load_trial, paths))
        digests: list[str | None] = [draw.source.sha256 for draw in self.draws] or [None]
        trials = [trial for trial in trials if trial.labels_sha256 in digests]
        return sorted(trials, key=lambda trial: (trial.seed, digests.index(trial.labels_sha256)))

    def _get_run(self, name: str) -> RunDirectory:
        return RunDirectory(self._directory / "runs" / name)

    def _get_pretrained_run(self, variant: Variant, seed: int) -> RunDirectory | None:
        if not (name := variant.pretraining_name):
            return None
        run = self._get_run(f"{_convert_to_file_name(name)}-pretraining-seed{seed}")
        changes = variant.get_pretraining_settings()
        changes |= {"seed": seed, "objective": self._objectives.get(changes["method"])}
        settings = overlay_settings(self._pretraining, self._shared | changes)
        self._update_run(run, partial(pretrain, self._files["unlabelled"], **settings))
        return run

    def _update_run(
        self, run: RunDirectory, train: Callable[..., object], steps: int | None = None
    ) -> None:
        options = run_on_main_process(lambda: self._choose_training_options(run, steps))
        if options:
            stage = "Pretraining" if _is_pretraining(run) else "Fine-tuning"
            log.info(f"{stage} {run.path.name}.")
            train(run.path, device=self._device, **options)

    def _choose_training_options(
        self, run: RunDirectory, steps: int | None
    ) -> dict[str, bool] | None:
        """Return whether to resume or overwrite `run`, or None if it can be used as it is."""
        if not run.has_file(CONFIG_FILE):
            return {"overwrite": True}
        if not self._is_current(run, steps):
            log.info(f"{run.path.name} is out of date: its code, init or settings have changed.")
            return {"overwrite": True}
        can_resume = run.has_file(STATE_FILE) or not run.has_saved_model()
        if _is_finished(run) and (run.has_file(REPORT_FILE) or not can_resume):
            return None
        return {"resume": can_resume, "overwrite": not can_resume}

    def _is_current(self, run: RunDirectory, steps: int | None = None) -> bool:
        """Return whether `run` began with the present settings, code and initial weights."""
        try:
            settings = run.read_settings()
            provenance = run.read_provenance()
        except PointprimeError:
            return False
        expected = self._shared | ({"steps": steps} if steps else {})
        if _is_pretraining(run) and "radius" not in settings:
            expected.pop("radius", None)  # a U-Net has one only when it detects
        if any(settings.get(name) != value for name, value in expected.items()):
            return False
        objective = self._objectives.get(settings["method"]) if _is_pretraining(run) else None
        if objective is not None and objective != settings.get("objective", {}):
            return False
        saved_digest = provenance and provenance.source_sha256
        # An earlier call's objective may not be loaded. Its runs then stay in the tables.
        if saved_digest and _find_source_digest(run, settings) not in (None, saved_digest):
            return False
        if "init" not in settings:
            return True
        start = self._get_start(settings)
        is_start_current = self._is_current(start) and _is_finished(start)
        return is_start_current and get_digest(start.model_path) == settings["init_sha256"]

    def _get_start(self, settings: dict[str, Any]) -> RunDirectory:
        """The comparison's directory may have been moved since `init` was saved."""
        return self._get_run(Path(settings["init"]).name)

    def _load_trial(self, run: RunDirectory) -> Trial:
        settings = run.read_settings()
        start = self._get_start(settings) if "init" in settings else None
        pretraining_seconds = start.compute_training_seconds() if start else 0
        seconds = run.compute_training_seconds()
        return Trial(run.path, settings, run.read_scores(), seconds, pretraining_seconds)


def _find_source_digest(run: RunDirectory, settings: dict[str, Any]) -> str | None:
    """Return the digest of the present code of `run`, or None if its objective is not loaded."""
    if not _is_pretraining(run):
        return get_task(settings["task"]).get_source_digest(self_trains=True)
    try:
        return compute_source_digest(get_objective(settings["method"]))
    except PointprimeError:
        return None


def _convert_to_file_name(name: str) -> str:
    """A name such as `module:Class` has characters that some file systems refuse."""
    return re.sub(r"[^\w+.-]", ".", name)


def _is_finished(run: RunDirectory) -> bool:
    """Return whether `run` has everything that the tables need, as pointprime wrote it."""
    names = [METRICS_FILE] if _is_pretraining(run) else [METRICS_FILE, SCORES_FILE]
    manifest = Manifest(run.path)
    is_edited = any(manifest.get_status(name) is FileStatus.EDITED for name in names)
    return run.has_saved_model() and all(map(run.has_file, names)) and not is_edited
