"""The training set-up of a pretraining objective."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from pointprime.data.crops import SceneBatches
from pointprime.distributed import broadcast_object
from pointprime.objectives.health import CollapseMonitor
from pointprime.objectives.registry import build_objective, get_view_count
from pointprime.pipeline.defaults import DefaultsPolicy
from pointprime.pipeline.simulation import derive_simulation, prepare_simulated_supervision
from pointprime.pipeline.spec import wrap_backbone
from pointprime.pipeline.training_run import fit_micro_batch_size
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.pipeline.validation import ValidationGuard, record_fingerprints
from pointprime.seeding import CropKey, make_crop_generator, seed_torch
from pointprime.training.config import count_micro_batches
from pointprime.training.trainer import Monitor

log = logging.getLogger(__name__)

HEALTH_CHECK_CROPS = 2


def prepare_pretraining(request: TrainingRequest, device: torch.device) -> TrainingSetup:
    """Return a backbone, the objective around it, and batches of unlabelled crops."""
    view_count = get_view_count(request.settings.method)
    derived = request.derive_settings(DefaultsPolicy(view_count=view_count))
    derived = derive_simulation(request, derived)
    spec = derived.spec
    if request.start:  # its backbone may have learned from labels, which later runs must know
        fingerprints = ValidationGuard([]).check_start(request.start.spec, request.settings)
        spec = record_fingerprints(spec, fingerprints)
    model = request.build_model(spec, wrap_backbone)
    sampler = request.make_sampler(derived)
    batches = SceneBatches(sampler)
    setup = TrainingSetup(derived.settings, model, model.network, batches, view_count=view_count)

    settings = fit_micro_batch_size(setup, request, device)
    if spec.simulation:
        with seed_torch(settings.seed + 1):
            module, mixed = prepare_simulated_supervision(model, request.start, settings, sampler)
        return replace(setup, settings=settings, module=module, batches=mixed)

    # A teacher is updated for each micro-batch, and the updates of a step must add up to one.
    ema_decay = settings.scenes.momentum ** (1 / count_micro_batches(settings))
    objective_settings = settings.replace(
        scenes=settings.scenes.model_dump() | {"momentum": ema_decay}
    )
    with seed_torch(settings.seed + 1):
        objective = build_objective(model.backbone, objective_settings)
    log.info(f"Pretraining by {settings.method}.")
    return replace(setup, settings=settings, module=objective)


def make_health_monitor(
    setup: TrainingSetup, device: torch.device, probe: Callable[[int, int], dict[str, float]] | None
) -> Monitor:
    """Return a monitor that stops a collapsed run, and adds the measurements of `probe`."""
    keys = [CropKey(setup.settings.seed, 0, index) for index in range(HEALTH_CHECK_CROPS)]
    rngs = list(map(make_crop_generator, keys))
    health = CollapseMonitor(setup.model.backbone, setup.batches(rngs).to(device))

    def measure_features(step: int, step_count: int) -> dict[str, float]:
        measurements = broadcast_object(health.compute_metrics())  # so that all ranks stop together
        health.check_collapse(measurements)
        return measurements | (probe(step, step_count) if probe else {})

    return measure_features
