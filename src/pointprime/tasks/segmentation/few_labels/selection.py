"""Choosing the points to label next, by uncertainty and by the diversity of their features."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointprime.data.cache import CloudCache
from pointprime.data.crops import CropSampler, sample_index
from pointprime.data.platform import check_airborne
from pointprime.data.scan import Scan
from pointprime.pipeline.predictor import Predictor
from pointprime.tasks.segmentation.few_labels.descriptors import Descriptors
from pointprime.tasks.segmentation.few_labels.features import FeatureFunction, iterate_regions
from pointprime.tasks.segmentation.few_labels.prior_probe import MIN_DEVIATION

MAX_POOL_REGIONS = 40
POOL_POINTS = 100_000
CANDIDATES_PER_POINT = 100  # that are drawn from the pool by their weights, and then clustered
MAX_CANDIDATES = 20_000
BASE_WEIGHT = 0.05  # of a point whose class is certain
RARITY_EXPONENT = 0.5  # of the inverse frequency of a point's class
MIN_FREQUENCY = 1e-3
HEIGHT_WEIGHT = 0.5  # of each height step, where all features together have a weight of one
LLOYD_ITERATIONS = 5


class Pool(NamedTuple):
    """Random points of the files, from which some are chosen."""

    file_indices: ndarray  # (points,)
    point_indices: ndarray  # (points,) within each one's file
    rows: Tensor  # (points, columns) of a `PointDescriber`


def sample_pool(
    predictor: Predictor,
    describe_points: FeatureFunction,
    scans: list[Scan],
    spill_directory: Path,
    rng: np.random.Generator,
) -> Pool:
    """Describe random points of at most `MAX_POOL_REGIONS` regions, whatever the data's size."""
    config = predictor.config
    cache = CloudCache(scans, config, None, spill_directory)
    total_points = max(int(cache.point_counts.sum()), 1)
    file_indices = []
    point_indices = []
    parts: list[Tensor] = []
    regions = iterate_regions(CropSampler(cache, 0), lambda: None, rng)
    for _, (file_index, cloud, core) in zip(range(MAX_POOL_REGIONS), regions):
        if config.is_airborne_only and not parts:
            check_airborne(scans[file_index], cloud.xyz)
        share = POOL_POINTS / min(total_points, MAX_POOL_REGIONS * len(cloud))
        rows = rng.permutation(core)[: int(share * len(core)) + 1]
        file_indices.append(np.full(len(rows), file_index))
        point_indices.append(cloud.point_indices[rows])
        parts.append(describe_points(config.make_batch([cloud]))[rows])
    return Pool(np.concatenate(file_indices), np.concatenate(point_indices), torch.cat(parts))


def select_points(
    pool: Descriptors, labelled: Descriptors, count: int, rng: np.random.Generator
) -> ndarray:
    """Return up to `count` distinct rows of `pool`, unlike each other and the `labelled` points.

    Candidates are drawn by the uncertainty of their `probabilities` and the rarity of their likely
    classes. They are clustered by k-means, with the labelled points as fixed centres, and the most
    central one of each cluster is chosen.
    """
    probabilities = pool.probabilities.double()
    first, second = torch.nn.functional.pad(probabilities, (0, 1)).topk(2).values.T
    rarities = probabilities @ (probabilities.mean(0) + MIN_FREQUENCY) ** -RARITY_EXPONENT
    weights = ((BASE_WEIGHT + 1 - (first - second)) * rarities).numpy()
    candidate_count = min(CANDIDATES_PER_POINT * count, MAX_CANDIDATES)
    # A row may be drawn several times, which weights it. Each is still chosen at most once.
    rows = rng.choice(len(weights), candidate_count, p=weights / weights.sum())
    rows, multiplicities = np.unique(rows, return_counts=True)
    mean = pool.features.mean(0)
    scale = (pool.features.std(0).nan_to_num() + MIN_DEVIATION) * len(mean) ** 0.5

    def embed_points(descriptors: Descriptors) -> Tensor:
        features = (descriptors.features - mean) / scale
        return torch.cat([features, HEIGHT_WEIGHT * descriptors.encode_heights()], 1)

    points = embed_points(pool)[rows]
    fixed_distances = torch.full((len(points),), 1e3)
    for block in embed_points(labelled).split(1024) if len(labelled.features) else ():
        fixed_distances = fixed_distances.minimum(torch.cdist(points, block).amin(1))
    point_weights = torch.from_numpy(multiplicities).float()
    centres = _seed_centres(points, point_weights, fixed_distances, min(count, len(rows)), rng)
    for _ in range(LLOYD_ITERATIONS):
        distances, clusters = torch.cdist(points, centres).min(1)
        member_weights = point_weights * (distances < fixed_distances)
        totals = torch.bincount(clusters, member_weights, len(centres))[:, None]
        sums = torch.zeros_like(centres).index_add_(0, clusters, points * member_weights[:, None])
        centres = torch.where(totals > 0, sums / totals, centres)
    chosen: list[int] = []
    for distances in torch.cdist(centres, points):
        distances[chosen] = torch.inf
        chosen.append(int(distances.argmin()))
    return rows[chosen]


def _seed_centres(
    points: Tensor, weights: Tensor, distances: Tensor, count: int, rng: np.random.Generator
) -> Tensor:
    """Draw centres as k-means++ does. `distances` are those from the existing centres."""
    indices = []
    for _ in range(count):
        indices.append(sample_index(rng, (weights * distances.square() + 1e-12).double().numpy()))
        distances = distances.minimum((points - points[indices[-1]]).norm(dim=1))
    return points[indices]
