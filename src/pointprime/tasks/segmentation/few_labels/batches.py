"""The training batches of the procedure for few labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pointprime.data.batch import Batch
from pointprime.data.cloud import Cloud
from pointprime.data.codes import UNLABELLED
from pointprime.data.crops import CropSampler
from pointprime.datasets.simulated.crops import SimulatedCropSampler
from pointprime.seeding import get_crop_key
from pointprime.tasks.segmentation.batches import SegmentationBatches
from pointprime.tasks.segmentation.few_labels.propagation import find_label_sources


@dataclass(frozen=True)
class PropagatedBatches(SegmentationBatches):
    """Labelled crops in which the labels are propagated geometrically."""

    def sample_labelled_crop(self, rng: np.random.Generator) -> Cloud:
        crop = super().sample_labelled_crop(rng)
        # A point with an ignored code is a source too, which keeps other labels off its object.
        is_labelled = ~np.isnan(crop.codes) & (crop.codes != self.classes.unlabelled)
        sources = find_label_sources(crop.xyz, is_labelled, self.stripe_mix.voxel_size)
        crop.codes[:] = np.where(sources >= 0, crop.codes[sources], np.nan)
        return crop


class CropKind(IntEnum):
    """Where a crop's labels come from. The lower-case names are those of the losses."""

    PSEUDO_LABELLED = 0
    SIMULATED = 1
    PROPAGATED = 2


KIND_CYCLE = (
    CropKind.PSEUDO_LABELLED,
    CropKind.SIMULATED,
    CropKind.PSEUDO_LABELLED,
    CropKind.PROPAGATED,
)


@dataclass(frozen=True)
class DistillationBatches:
    """Crops of each `CropKind` in turn, not yet augmented, with the targets `labels` and `kinds`.

    Without `simulated_sampler`, labelled crops replace the simulated ones.
    """

    labelled: SegmentationBatches
    unlabelled_sampler: CropSampler
    simulated_sampler: SimulatedCropSampler | None
    crop_count: int  # in one step, on all ranks together

    def __call__(self, rngs: Sequence[np.random.Generator]) -> Batch:
        crops = []
        labels = []
        kinds = []
        for rng in rngs:
            key = get_crop_key(rng)
            kind = KIND_CYCLE[(key.step * self.crop_count + key.crop_index) % len(KIND_CYCLE)]
            if kind is CropKind.PSEUDO_LABELLED:
                crop = self.unlabelled_sampler.sample_crop(rng)
                labels.append(np.full(len(crop), UNLABELLED))
            elif kind is CropKind.SIMULATED and self.simulated_sampler:
                crop = self.simulated_sampler.sample_crop(rng)
                labels.append(crop.codes.astype(np.int64))
            else:
                kind = CropKind.PROPAGATED
                crop = self.labelled.sample_labelled_crop(rng)
                labels.append(self.labelled.classes.get_class_indices(crop.codes))
            crops.append(crop)
            kinds.append(np.array([kind.value]))
        return self.unlabelled_sampler.cache.config.make_batch(crops, labels=labels, kinds=kinds)
