"""The training batches of segmentation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from pointprime.data.batch import Batch
from pointprime.data.cloud import Cloud
from pointprime.data.codes import UNLABELLED
from pointprime.data.crops import CropSampler, sample_index
from pointprime.data.scan import NOT_LAST_RETURN
from pointprime.data.simulated_noise import add_simulated_noise
from pointprime.data.stripe_mix import StripeMix
from pointprime.data.terrain import augment_terrain, occlude_ground
from pointprime.datasets.asprs import ASPRS_GROUND, ASPRS_HIGH_NOISE, ASPRS_LOW_NOISE
from pointprime.datasets.classes import Classes
from pointprime.tasks.segmentation.partial_labels import LabelTable

# Classes are sampled nearly uniformly, but one with only a few points is sampled less often.
CLASS_WEIGHT_EXPONENT = 0.25


class ClassSampler:
    """Chooses the class on which a crop is centred. `code_counts` are the points of each code."""

    def __init__(self, code_counts: Counter[int], classes: Classes) -> None:
        totals = classes.count_class_points(code_counts)
        self._codes_by_class = [
            [code for code in sorted(code_counts) if classes.get_point_class(code) == class_code]
            for class_code in totals
        ]
        self.labelled_codes = [code for codes in self._codes_by_class for code in codes]
        self._weights = np.array(list(totals.values())) ** CLASS_WEIGHT_EXPONENT

    def sample_codes(self, rng: np.random.Generator, one_class_probability: float) -> list[int]:
        """Return the file codes of one class, with that probability, or else all labelled codes."""
        if rng.random() < one_class_probability:
            return self._codes_by_class[sample_index(rng, self._weights)]
        return self.labelled_codes


@dataclass(frozen=True)
class SegmentationBatches:
    """Augmented labelled crops, with each point's class index as the target `labels`."""

    sampler: CropSampler
    class_sampler: ClassSampler
    classes: Classes
    stripe_mix: StripeMix
    one_class_probability: float
    label_table: LabelTable | None = None  # if labels may be sets of classes

    def sample_labelled_crop(self, rng: np.random.Generator) -> Cloud:
        """Return the crop around a labelled point."""
        codes = self.class_sampler.sample_codes(rng, self.one_class_probability)
        return self.sampler.sample_crop(rng, codes)

    def sample_labelled_crops(self, rngs: Sequence[np.random.Generator]) -> list[Cloud]:
        """Return one augmented crop for each generator."""
        return [self._augment_crop(self.sample_labelled_crop(rng), rng) for rng in rngs]

    def _augment_crop(self, crop: Cloud, rng: np.random.Generator) -> Cloud:
        augmentation = self.stripe_mix.augmentation
        if augmentation.occlusion and rng.random() < augmentation.occlusion:
            crop = occlude_ground(crop, rng, ASPRS_GROUND)
        crop = augment_terrain(crop, rng, augmentation, self.stripe_mix.voxel_size)
        if augmentation.noise and rng.random() < augmentation.noise:
            crop = add_simulated_noise(crop, rng, ASPRS_GROUND, ASPRS_LOW_NOISE, ASPRS_HIGH_NOISE)
        fields = self.sampler.cache.config.inputs.fields
        if NOT_LAST_RETURN in fields and rng.random() < augmentation.drop_inputs:
            crop.values[:, fields.index(NOT_LAST_RETURN)] = 0  # as in a file without returns
        return crop

    def get_labels(self, crop: Cloud) -> ndarray:
        """Return the (points,) class indices of `crop`, or its indices in `label_table`."""
        if self.label_table:
            return self.label_table.get_crop_labels(crop)
        return self.classes.get_class_indices(crop.codes)

    def __call__(self, rngs: Sequence[np.random.Generator]) -> Batch:
        crops = self.sample_labelled_crops(rngs)
        labels = [self.get_labels(crop) for crop in crops]
        batch = self.sampler.cache.config.make_batch(crops, labels=labels)
        return self.stripe_mix.augment_batch(batch)[0]


@dataclass(frozen=True)
class SelfTrainingBatches:
    """Labelled crops, and then as many unlabelled ones. `SelfTraining` mixes and augments them."""

    labelled: SegmentationBatches
    unlabelled_sampler: CropSampler

    def __call__(self, rngs: Sequence[np.random.Generator]) -> Batch:
        labelled = self.labelled.sample_labelled_crops(rngs)
        unlabelled = [self.unlabelled_sampler.sample_crop(rng) for rng in rngs]
        labels = [self.labelled.get_labels(crop) for crop in labelled]
        labels += [np.full(len(crop), UNLABELLED) for crop in unlabelled]
        is_labelled = [np.array([True])] * len(labelled) + [np.array([False])] * len(unlabelled)
        config = self.unlabelled_sampler.cache.config
        return config.make_batch(labelled + unlabelled, labels=labels, is_labelled=is_labelled)
