"""Simulated low and high noise for airborne crops, as real data has little of it labelled."""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import Cloud

DEPTH_RANGE = (1.2, 40)  # metres below a ground point
MAX_LOW_CLUSTER_POINTS = 8
LOW_CLUSTER_DEVIATION = 0.25  # metres
HEIGHT_RANGE = (12, 400)  # metres above the highest point
MAX_HIGH_CLUSTER_POINTS = 40
MAX_HIGH_CLUSTER_DEVIATION = 0.15  # of a cluster's height


def add_simulated_noise(
    cloud: Cloud, rng: np.random.Generator, ground_code: int, low_code: int, high_code: int
) -> Cloud:
    """Return `cloud` with clusters below its ground points, and above all its points."""
    parts = [cloud.rows]
    ground_rows = np.flatnonzero(cloud.codes == ground_code)
    for _ in range(rng.poisson(2) if len(ground_rows) else 0):
        rows = _repeat_row(cloud.rows[rng.choice(ground_rows)], rng, MAX_LOW_CLUSTER_POINTS)
        rows[:, :3] += rng.normal(0, LOW_CLUSTER_DEVIATION, (len(rows), 3))
        rows[:, 2] -= np.exp(rng.uniform(*np.log(DEPTH_RANGE)))
        rows[:, 3] = low_code
        parts.append(rows)
    for _ in range(rng.poisson(1)):
        rows = _repeat_row(rng.choice(cloud.rows), rng, MAX_HIGH_CLUSTER_POINTS)
        height = np.exp(rng.uniform(*np.log(HEIGHT_RANGE)))
        rows[:, 2] = cloud.xyz[:, 2].max() + height
        deviation = min(height, 100) * rng.uniform(0, MAX_HIGH_CLUSTER_DEVIATION)
        rows[:, :3] += rng.normal(0, deviation, (len(rows), 3))
        rows[:, 3] = high_code
        parts.append(rows)
    return replace(cloud, rows=np.concatenate(parts))


def _repeat_row(row: ndarray, rng: np.random.Generator, max_count: int) -> ndarray:
    """Return up to `max_count` copies of `row`, and most often one."""
    return np.tile(row, (int((max_count + 1) ** (rng.random() ** 2)), 1))
