"""A bounded sample of a model's features, at the labelled points and around them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointprime.data.batch import Batch
from pointprime.data.cloud import Cloud
from pointprime.data.codes import UNLABELLED
from pointprime.data.crops import CropSampler
from pointprime.data.views import augmented
from pointprime.datasets.voxel_defaults import is_airborne
from pointprime.seeding import seed_torch
from pointprime.tasks.segmentation.batches import SegmentationBatches

REGION_POINTS = 150_000  # more than one revolution of a LiDAR
AIRBORNE_REGION_POINTS = 60_000
MAX_POINTS = 10_000_000  # of all regions
CORE_SHARE = 0.8  # of a region's radius, within which points have their surroundings
CENTRE_DRAWS = 2000
MAX_CLASS_POINTS = 64  # of one class in one region
BACKGROUND_POINTS = 3000  # of a whole region

FeatureFunction = Callable[[Batch], Tensor]  # gives (points, width) features


class FeatureSample(NamedTuple):
    """Features of labelled points, and of random points."""

    features: Tensor  # (rows, width)
    labels: Tensor  # (rows,) class indices
    background: Tensor  # (points, width)


class Region(NamedTuple):
    """A large crop of one file."""

    file_index: int
    cloud: Cloud
    rows: ndarray  # of its core, without the points that are in the core of an earlier region


def iterate_regions(
    sampler: CropSampler, sample_codes: Callable[[], list[int] | None], rng: np.random.Generator
) -> Iterator[Region]:
    """Yield regions around random points that no earlier region's core contains.

    `sample_codes` gives the codes of which the next centre has one, or None for any point.
    """
    region_points = AIRBORNE_REGION_POINTS if is_airborne(sampler.cache.config.scale) else None
    sampler = CropSampler(sampler.cache, region_points or REGION_POINTS)
    cores: list[tuple[int, ndarray, float]] = []  # a file's index, a centre and a radius

    def is_covered(file_index: int, xy: ndarray) -> ndarray:
        discs = [
            np.hypot(*(xy - centre[:2]).T) <= radius
            for index, centre, radius in cores
            if index == file_index
        ]
        return np.any([np.zeros(len(xy), bool), *discs], 0)

    for _ in range(CENTRE_DRAWS):
        file_index, centre = sampler.sample_centre(rng, sample_codes())
        if is_covered(file_index, centre[None, :2])[0]:
            continue
        cloud = sampler.read_crop(file_index, centre, rng)
        distances = np.hypot(*cloud.xyz.T[:2])
        is_whole_file = len(sampler.cache.get_index(file_index)) <= sampler.max_points
        radius = distances.max(initial=0) * (1.01 if is_whole_file else CORE_SHARE)
        is_new = (distances <= radius) & ~is_covered(file_index, cloud.xyz[:, :2] + centre[:2])
        cores.append((file_index, centre, radius))
        if is_new.any():
            yield Region(file_index, cloud, np.flatnonzero(is_new))
        if len(cores) * sampler.max_points >= MAX_POINTS:
            return


@torch.no_grad()
def sample_features(
    compute_features: FeatureFunction, batches: SegmentationBatches, seed: int, view_count: int
) -> FeatureSample:
    """Sample regions of the labelled files. Views after the first of `view_count` are augmented."""
    rng = np.random.default_rng(seed)
    config = batches.sampler.cache.config
    parts = []
    regions = iterate_regions(
        batches.sampler, lambda: batches.class_sampler.sample_codes(rng, 1), rng
    )
    for _, cloud, core in regions:
        labels = batches.classes.get_class_indices(cloud.codes)
        rows_by_class = [
            rng.permutation(core[labels[core] == label])[:MAX_CLASS_POINTS]
            for label in np.setdiff1d(labels[core], UNLABELLED)
        ]
        rows = np.concatenate([np.empty(0, np.int64), *rows_by_class])
        batch = config.make_batch([cloud])
        features = compute_features(batch)
        with seed_torch(int(rng.integers(1 << 62))):
            views = [
                compute_features(augmented(batch, batches.stripe_mix.augmentation))[rows]
                for _ in range(view_count - 1)
            ]
        background_count = BACKGROUND_POINTS * len(core) // len(cloud) + 1
        parts.append(
            FeatureSample(
                torch.cat([features[rows], *views]),
                torch.from_numpy(np.tile(labels[rows], view_count)),
                features[rng.permutation(core)[:background_count]],
            )
        )
    return FeatureSample(*map(torch.cat, zip(*parts)))
