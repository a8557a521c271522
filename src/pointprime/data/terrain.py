"""Augmentation of airborne crops: random thinning, height errors, sloped ground and pitched roofs.

It is applied before a model's inputs are computed, as heights above the ground depend on it.
"""

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import Cloud, compute_cell_keys
from pointprime.data.inputs import compute_heights_above_minimum
from pointprime.settings import Augmentation

RIDGE_SPACING_VOXELS = (20, 70)  # the range for roofs
GROUND_SPACING_FACTOR = 4  # the ridges of the ground are this many times as far apart
ROOF_HEIGHT_VOXELS = (5, 10)  # above the ground: where a roof's pitch starts, and is complete
ROOF_SLOPE_FACTOR = 3  # relative to the slope of the ground
SLOPE_PROBABILITY = 0.7  # for the ground, and independently for roofs
GROUND_RADIUS_COLUMNS = 16
JITTER_PROBABILITY = 0.5
OCCLUSION_CELL_SIZE = 1  # metres
MIN_VISIBLE_SHARE = 0.03  # of the covered ground


def augment_terrain(
    cloud: Cloud, rng: np.random.Generator, augmentation: Augmentation, voxel_size: float
) -> Cloud:
    """Return `cloud` thinned by `augmentation.thin`, with ridges of up to `augmentation.slope`.

    `voxel_size` is in metres. The heights of `cloud` may be changed in place. Trained on a flat
    town alone, a network otherwise classifies every sloped surface as vegetation.
    """
    if augmentation.thin and augmentation.thin < 1:
        cloud = cloud.take(sample_mask(rng, len(cloud), rng.uniform(augmentation.thin, 1)))
    if augmentation.jitter and rng.random() < JITTER_PROBABILITY:
        cloud.xyz[:, 2] += _sample_height_errors(rng, cloud.xyz[:, :2], augmentation.jitter)
    if not augmentation.slope:
        return cloud
    xy = cloud.xyz[:, :2]
    z = cloud.xyz[:, 2]
    slopes = augmentation.slope * rng.random(2)
    ground_slope, roof_slope = slopes * (rng.random(2) < SLOPE_PROBABILITY)
    if roof_slope:
        (heights,) = compute_heights_above_minimum(cloud.xyz, voxel_size, [GROUND_RADIUS_COLUMNS])
        spacing = rng.uniform(*RIDGE_SPACING_VOXELS) * voxel_size
        point_slopes = np.interp(heights, ROOF_HEIGHT_VOXELS, (0, ROOF_SLOPE_FACTOR * roof_slope))
        z += point_slopes * _sample_ridge_heights(rng, xy, spacing)
    spacing = GROUND_SPACING_FACTOR * rng.uniform(*RIDGE_SPACING_VOXELS) * voxel_size
    z += ground_slope * _sample_ridge_heights(rng, xy, spacing)
    return cloud


def occlude_ground(cloud: Cloud, rng: np.random.Generator, ground_code: int) -> Cloud:
    """Return `cloud` without a random share of the ground that shares a cell with other points.

    Few training sites have undergrowth so dense that most pulses end in it.
    """
    is_ground = cloud.codes == ground_code
    cells = compute_cell_keys(cloud.xyz[:, :2], OCCLUSION_CELL_SIZE)
    is_covered = is_ground & np.isin(cells, cells[~is_ground])
    return cloud.take(~is_covered | sample_mask(rng, len(cloud), MIN_VISIBLE_SHARE ** rng.random()))


def sample_mask(rng: np.random.Generator, count: int, probability: float) -> ndarray:
    """Return a (count,) mask in which each element is set with `probability`, and one always."""
    draws = rng.random(count)
    return draws <= max(probability, draws.min())


def _sample_height_errors(rng: np.random.Generator, xy: ndarray, max_deviation: float) -> ndarray:
    """Return (points,) range noise, plus the offset of a second flight strip over part of `xy`."""
    errors = rng.normal(0, max_deviation * rng.random(), len(xy))
    is_overlapped = (xy - rng.choice(xy)) @ rng.standard_normal(2) > 0
    is_second_strip = is_overlapped & (rng.random(len(xy)) < 0.5)
    return errors + is_second_strip * rng.normal(0, max_deviation)


def _sample_ridge_heights(rng: np.random.Generator, xy: ndarray, spacing: float) -> ndarray:
    """Return the (points,) heights of a triangle wave of slope 1, in a random direction."""
    angle = rng.uniform(0, np.pi)
    phase = (xy[:, 0] * np.cos(angle) + xy[:, 1] * np.sin(angle)) / spacing + rng.random()
    return spacing * abs(phase - phase.round())
