"""Simulated scenes in pretraining: whether they apply, and their batches and head."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from pointprime.backbones.layers import MLPHead
from pointprime.data.batch import Batch
from pointprime.data.codes import UNLABELLED
from pointprime.data.crops import CropSampler
from pointprime.datasets.simulated.crops import SimulatedCropSampler
from pointprime.datasets.simulated.sources import Simulation, find_scene_source
from pointprime.errors import PointprimeError
from pointprime.objectives.shapes import Shapes
from pointprime.objectives.simulated import SimulatedSupervision
from pointprime.pipeline.defaults import Derived
from pointprime.pipeline.spec import ModelBase
from pointprime.pipeline.training_setup import TrainingRequest
from pointprime.seeding import get_crop_key
from pointprime.settings import ResolvedSettings

log = logging.getLogger(__name__)

DEFAULT_SHARE = 5 / 6
DEFAULT_MASK = 0.1  # of `shapes`. Masking more would hide the labelled objects.


def derive_simulation(request: TrainingRequest, derived: Derived) -> Derived:
    """Return `derived` with the share of simulated crops, and what they are simulated from."""
    requested = request.settings.simulation
    if requested.share == 0:
        return derived
    obstacle = _find_unsupported_setting(derived)
    source = None if obstacle else find_scene_source(request.scans)
    if source is None:
        obstacle = obstacle or (
            "only streets are simulated, and the files are not single revolutions of a spinning "
            "LiDAR near the ground, in the sensor's frame"
        )
        if requested.share:
            raise PointprimeError(
                f"Bad setting: simulation.share = {requested.share:g}, but {obstacle}. "
                "Leave it unset, or set it to 0."
            )
        log.info(f"No scenes are simulated: {obstacle}.")
        return derived

    names = [item.name for item in source.classes]
    if unknown := [name for name in requested.ignore if name not in names]:
        raise PointprimeError(
            f"Bad setting: simulation.ignore has '{unknown[0]}'. Use any of {', '.join(names)}."
        )
    class_names = tuple(name for name in names if name not in requested.ignore)
    if len(class_names) < 2:
        raise PointprimeError("Bad setting: simulation.ignore must leave two classes or more.")
    shapes = derived.settings.shapes.model_dump()
    if "mask" not in request.settings.shapes.model_fields_set:
        shapes["mask"] = DEFAULT_MASK
    share = requested.share or DEFAULT_SHARE
    settings = derived.settings.replace(
        simulation=requested.model_dump() | {"share": share}, shapes=shapes
    )
    simulation = Simulation(source=source, class_names=class_names)
    return Derived(settings, derived.spec.model_copy(update={"simulation": simulation}))


def _find_unsupported_setting(derived: Derived) -> str | None:
    if derived.settings.method != "shapes" or derived.settings.backbone != "unet":
        return "simulation needs the method shapes and the backbone unet"
    if fields := derived.spec.preparation.inputs.fields:
        return f"simulated points have no {fields[0]}, which is an input"
    return None


@dataclass(frozen=True)
class MixedBatches:
    """Real and simulated crops. The real ones are evenly spaced in the sequence of all crops."""

    real_sampler: CropSampler
    simulated_sampler: SimulatedCropSampler
    real_share: float
    crop_count: int  # in one step, on all ranks together

    def _contains_real_crop(self, start: int, count: int) -> bool:
        return math.ceil((start + count) * self.real_share) > math.ceil(start * self.real_share)

    def __call__(self, rngs: Sequence[np.random.Generator]) -> Batch:
        """Return one crop for each generator, with the targets of `SimulatedSupervision`."""
        step_start = get_crop_key(rngs[0]).step * self.crop_count
        crops = []
        labels = []
        for rng in rngs:
            if self._contains_real_crop(step_start + get_crop_key(rng).crop_index, 1):
                crops.append(self.real_sampler.sample_crop(rng))
                labels.append(np.full(len(crops[-1]), UNLABELLED))
            else:
                crops.append(self.simulated_sampler.sample_crop(rng))
                labels.append(crops[-1].codes.astype(np.int64))
        flags = [np.array([self._contains_real_crop(step_start, self.crop_count)])] * len(crops)
        return self.simulated_sampler.config.make_batch(crops, labels=labels, has_real_crop=flags)


def prepare_simulated_supervision(
    model: ModelBase, start: ModelBase | None, settings: ResolvedSettings, sampler: CropSampler
) -> tuple[nn.Module, MixedBatches]:
    """Return the module and the batches that pretrain `model`, which has a simulated head."""
    simulation = model.spec.simulation
    share = settings.simulation.share
    assert simulation and share
    head = model.simulated_head
    if start and start.spec.simulation:
        start_names = start.spec.simulation.class_names
        indices = {
            index: start_names.index(name)
            for index, name in enumerate(simulation.class_names)
            if name in start_names
        }
        copy_head_outputs(start.simulated_head, head, indices)
    shapes = Shapes(model.backbone, settings.shapes, settings.augmentation) if share < 1 else None
    frequencies = torch.tensor([item.frequency for item in simulation.classes])
    module = SimulatedSupervision(model.backbone, head, frequencies, shapes, settings.augmentation)
    simulated_sampler = SimulatedCropSampler(
        simulation.source,
        {item.code: index for index, item in enumerate(simulation.classes)},
        model.spec.preparation,
        settings.crop_points,
        settings.rare_crops,
    )
    ignored = ", ".join(settings.simulation.ignore)
    log.info(
        f"{share:.0%} of the crops are simulated {simulation.source.describe_scenes()}, as "
        f"estimated from the data. Their simulated labels of {len(frequencies)} classes supervise "
        f"the backbone{f', without {ignored}' if ignored else ''}. "
        + (
            "The other crops are real, and self-supervised by shapes."
            if shapes
            else "No real scan is trained on, and there is no self-supervision."
        )
    )
    return module, MixedBatches(sampler, simulated_sampler, 1 - share, settings.crops)


@torch.no_grad()
def copy_head_outputs(source: MLPHead, target: MLPHead, source_indices: dict[int, int]) -> None:
    """Copy the hidden layers of `source`, and the outputs that `source_indices` gives by output."""
    target.weights.load_state_dict(source.weights.state_dict())
    target.norms.load_state_dict(source.norms.state_dict())
    for index, source_index in source_indices.items():
        target.output[:, index] = source.output[:, source_index]
        target.bias[index] = source.bias[source_index]
