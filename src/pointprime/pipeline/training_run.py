"""The steps that `pretrain` and `finetune` have in common, from settings to a trained network."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pointprime.backbones.registry import BACKBONES
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.shared_cache import clean_shared_caches
from pointprime.distributed import all_gather_object, barrier, get_world_size, is_main_process
from pointprime.pipeline.spec import ModelSpec
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.recipes import add_legacy_defaults, merge_settings, overlay_settings, read_config
from pointprime.results import TrainingResult
from pointprime.settings import DURATION_SETTINGS, ResolvedSettings, Settings
from pointprime.storage.recognition import is_complete_config
from pointprime.training.config import TrainerConfig, count_micro_batches
from pointprime.training.device import get_memory_budget
from pointprime.training.provenance import LabelLister
from pointprime.training.run_directory import LABEL_PICTURE, RunDirectory
from pointprime.training.run_writer import RunWriter
from pointprime.training.trainer import Monitor, Trainer

log = logging.getLogger(__name__)

# The default length is DEFAULT_EPOCHS, within bounds on the steps, but at least MIN_EPOCHS.
DEFAULT_EPOCHS = 600
MIN_EPOCHS = 5
MIN_STEPS = 500
MIN_WINDOW_STEPS = 1500
MAX_STEPS = 6000
WINDOW_COVERAGE = 10  # a window is sampled from about this many times its points
WINDOW_GIGABYTES = 0.25  # that training on one window takes, with a margin
_INHERITED_READ_OPTIONS = ("units", "vertical_units", "up_axis")


def resolve_requested_settings(
    writer: RunWriter,
    recipe: str | None,
    config: str | os.PathLike[str] | None,
    options: dict[str, Any],
) -> Settings:
    """Return the requested settings. A resumed run keeps its saved ones, and its step count."""
    values = merge_settings(recipe, config, options)
    if config and is_complete_config(read_config(Path(config))):  # it repeats an earlier run
        values = add_legacy_defaults(values)
    if writer.is_resumed:
        values = overlay_settings(writer.run.read_settings(), values | {"minutes": None})
    return Settings.from_options(**values)


def inherit_read_options(settings: Settings, start: ModelSpec) -> Settings:
    """Read files that state nothing as the model `start` did, unless `settings` says otherwise."""
    if any(getattr(settings, name) for name in _INHERITED_READ_OPTIONS):
        return settings
    inherited = start.preparation.read_options
    return settings.replace(**{name: getattr(inherited, name) for name in _INHERITED_READ_OPTIONS})


def fit_micro_batch_size(
    setup: TrainingSetup, request: TrainingRequest, device: torch.device
) -> ResolvedSettings:
    """Return the settings with `crops_at_once`, if one device's part of a batch would not fit."""
    settings = setup.settings
    largest_file = max(
        scan.file.estimated_point_count for scan in (*request.scans, *request.unlabelled)
    )
    gigabytes = min(settings.crop_points, largest_file) * setup.model.backbone.gigabytes_per_point
    if setup.model.spec.preparation.window:
        gigabytes += WINDOW_GIGABYTES
    local_count = max(1, int(get_memory_budget(device) / (setup.view_count * gigabytes)))
    crop_count = min(all_gather_object(local_count))
    if settings.crops_at_once or crop_count * get_world_size() >= settings.crops:
        return settings
    return settings.replace(crops_at_once=crop_count)


def compute_step_count(
    settings: ResolvedSettings, point_counts: Sequence[int], config: PreprocessingConfig
) -> int:
    """Return the length of a run that is not set in minutes, on files with `point_counts`."""
    if settings.steps:
        return settings.steps
    covered_points = settings.crop_points * (WINDOW_COVERAGE if config.window else 1)
    distinct_counts = (round(count * config.distinct_share) for count in point_counts if count)
    epoch_steps = sum(max(1, count / covered_points) for count in distinct_counts) / settings.crops
    if settings.epochs:
        return math.ceil(settings.epochs * epoch_steps)
    min_steps = max(MIN_WINDOW_STEPS if config.window else MIN_STEPS, MIN_EPOCHS * epoch_steps)
    return math.ceil(max(min(DEFAULT_EPOCHS * epoch_steps, MAX_STEPS), min_steps))


def train_model(
    writer: RunWriter,
    request: TrainingRequest,
    setup: TrainingSetup,
    device: torch.device,
    list_labels: LabelLister,
    source_digest: str | None,
    monitor: Monitor | None = None,
) -> ResolvedSettings:
    """Begin or resume the run, and train to its last step. Returns the settings that it saved.

    `list_labels` and `source_digest` say which label files and code the run depends on.
    """
    settings = fit_micro_batch_size(setup, request, device)
    step_count = None
    if not settings.minutes:
        point_counts = [scan.file.estimated_point_count for scan in request.scans]
        step_count = compute_step_count(settings, point_counts, setup.model.spec.preparation)
        if setup.max_default_steps and not (settings.steps or settings.epochs):
            step_count = min(step_count, setup.max_default_steps)
    config = TrainerConfig.from_settings(settings, device, step_count)
    trainer = Trainer(setup.module, setup.batches, config, device)
    with clean_shared_caches(request.spill_directory):
        if settings.minutes:
            step_count = trainer.estimate_steps_within(settings.minutes)
        assert step_count
        settings = settings.replace(**dict.fromkeys(DURATION_SETTINGS) | {"steps": step_count})

        if setup.label_picture:
            writer.reserve_file(LABEL_PICTURE)
        writer.begin_run(settings, list_labels, request.scans, request.unlabelled, source_digest)
        _log_settings(settings, step_count, request, device)
        if setup.label_picture and is_main_process():
            with writer.directory.write_file(LABEL_PICTURE) as temporary_path:
                setup.label_picture.save(temporary_path, "png")
        writer.train_module(trainer, step_count, monitor)
    return settings


def _log_settings(
    settings: ResolvedSettings, step_count: int, request: TrainingRequest, device: torch.device
) -> None:
    lengths = []
    if BACKBONES[settings.backbone].has_voxels:
        lengths.append(f"voxel size {settings.voxel_size} m")
    if settings.radius:
        lengths.append(f"radius {settings.radius} m")
    point_count = sum(scan.file.estimated_point_count for scan in request.scans)
    world_size = get_world_size()
    other_devices = f" and {world_size - 1} more devices" if world_size > 1 else ""
    log.info(
        f"{len(request.scans):,} files, {point_count:,} points. Backbone {settings.backbone}, "
        f"{', '.join(lengths)}; inputs: {', '.join(('xyz', *settings.inputs))}. "
        f"{step_count:,} steps of {settings.crops} crops of {settings.crop_points:,} points, "
        f"on {device}{other_devices}."
    )
    if request.unlabelled:
        first_step = math.ceil(settings.self_training.start * step_count) + 1
        log.info(
            f"Self-training on {len(request.unlabelled):,} unlabelled files, "
            f"from step {first_step:,}."
        )
    micro_batch_count = count_micro_batches(settings)
    if micro_batch_count > 1:
        micro_batch_size = math.ceil(settings.crops / (micro_batch_count * world_size))
        log.info(
            f"Each batch is accumulated over {micro_batch_count} micro-batches. Batch norm sees "
            f"one at a time, of about {micro_batch_size} crops, and in pretraining, negatives and "
            "clusters are found within a micro-batch."
        )


def summarise_run(run: RunDirectory, settings: Settings) -> TrainingResult:
    """Return what `pretrain` and `finetune` return, once rank 0 has written everything."""
    barrier()
    values = settings.model_dump(mode="json")
    return {"run": str(run.path), "settings": values, "last": run.read_metrics()[-1]}
