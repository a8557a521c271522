"""Training a segmenter on the labels of a frozen teacher."""

import logging
from copy import deepcopy
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from pointprime.data.batch import Batch
from pointprime.data.codes import UNLABELLED
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.stripe_mix import StripeMix
from pointprime.ops import ranks
from pointprime.pipeline.spec import ModelBase
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.tasks.segmentation.network import Segmenter
from pointprime.training.trainer import ScheduledModule

log = logging.getLogger(__name__)

ADAPTATION_LEARNING_RATE = 3e-4
MAX_ADAPTATION_STEPS = 300  # by default


def can_teach(model: ModelBase, config: PreprocessingConfig) -> bool:
    """Return whether `model` is a segmenter that takes the batches of a run with `config`."""
    model_config = model.spec.preparation
    has_same_inputs = (
        model_config.voxel_size == config.voxel_size and model_config.inputs == config.inputs
    )
    return isinstance(model.network, Segmenter) and has_same_inputs


class Imitation(nn.Module):
    """Trains `student` on augmented crops, which `teacher` labels before the augmentation.

    `teacher` maps a batch of one cloud to (points, classes) logits. Any `labels` of a batch take
    precedence over it.
    """

    def __init__(self, student: Segmenter, teacher: nn.Module, stripe_mix: StripeMix) -> None:
        super().__init__()
        self.student = student
        self.teacher = teacher.requires_grad_(False).eval()
        self.stripe_mix = stripe_mix

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the student's losses."""
        with torch.no_grad():
            clouds = (batch.select_clouds([index]) for index in range(len(batch)))
            labels = torch.cat([self.teacher.eval()(cloud).argmax(1) for cloud in clouds])
        if (given := batch.targets.get("labels")) is not None:
            labels = torch.where(given == UNLABELLED, labels, given)
        return self.student(self.stripe_mix.augment_batch(batch.with_labels(labels))[0])


class _AnchoredObjective(nn.Module):
    """A pretraining objective, plus the loss of reproducing the initial model's predictions."""

    def __init__(self, objective: nn.Module, student: Segmenter, stripe_mix: StripeMix) -> None:
        super().__init__()
        self.objective = objective
        self.student = student
        self.teacher = deepcopy(student).requires_grad_(False)
        self.stripe_mix = stripe_mix

    def schedule(self, step: int, step_count: int) -> None:
        if issubclass(type(self.objective), ScheduledModule):
            cast(ScheduledModule, self.objective).schedule(step, step_count)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            targets = self.teacher.eval().compute_probabilities(batch)
        view, rows = self.stripe_mix.augment_batch(batch.with_labels(targets.argmax(1)))
        products = targets[rows] * self.student.compute_log_probabilities(view)
        return self.objective(batch) | {"distillation": -ranks.mean(products.sum(1))}


def keep_segmenter_head(request: TrainingRequest, setup: TrainingSetup) -> TrainingSetup:
    """Return the pretraining `setup` with the head of the initial model, if that can teach."""
    start = request.start
    config = setup.model.spec.preparation
    if not start or setup.model.spec.simulation or not can_teach(start, config):
        return setup
    log.info("The classes of --init are kept: the model also learns to repeat its predictions.")
    settings = setup.settings
    if "learning_rate" not in request.settings.model_fields_set:
        settings = settings.replace(learning_rate=ADAPTATION_LEARNING_RATE)
    student = deepcopy(start.network).requires_grad_(True).train()
    assert isinstance(student, Segmenter)
    student.backbone = setup.model.backbone
    spec = setup.model.spec.model_copy(
        update={"task": start.spec.task, "classes": start.spec.classes}
    )
    stripe_mix = StripeMix(setup.settings.augmentation, config.scale)
    return replace(
        setup,
        settings=settings,
        model=ModelBase(spec, student),
        module=_AnchoredObjective(setup.module, student, stripe_mix),
        max_default_steps=MAX_ADAPTATION_STEPS,
    )
