"""Detection of unflagged low noise: single points and small clusters below the terrain.

The cloud is reduced to the lowest point of each vertical column. A column is supported if two other
columns, in opposite directions, span a line that passes little above it or below it. That test
does not depend on the slope of the terrain, and sparse ground under a canopy passes it.
"""

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import hash_points

COLUMN_VOXELS = 4  # the side of a column
CLUSTER_COLUMNS = 2  # how far a cluster of noise may reach from its lowest point
RADIUS_COLUMNS = 8  # of the neighbourhood that is searched for support
MIN_DEPTH = 1.5  # metres
MAX_CLUSTER_POINTS = 12  # with more distinct points at its bottom, a pit is real, like a shaft
MAX_ROUGHNESS = 0.4  # metres: the second difference of three columns on a solid surface
MIN_SURFACE_SHARE = 0.03  # of the neighbouring columns. With less, the terrain is unknown.
MAX_ROUNDS = 12  # each removes the deepest noise, which may have supported other noise
SECTOR_COUNT = 8
CANDIDATE_BLOCK = 8192  # columns that are tested at a time


def _make_sector_offsets() -> ndarray:
    """Return (sectors, neighbours, 2) column offsets. Sector `i + 4` is opposite sector `i`.

    The nearest columns are left out, because a cluster of noise may extend into them.
    """
    side = 2 * RADIUS_COLUMNS + 1
    offsets = np.indices((side, side)).reshape(2, -1).T - RADIUS_COLUMNS
    offsets = offsets[
        (abs(offsets).max(1) > CLUSTER_COLUMNS) & (np.hypot(*offsets.T) <= RADIUS_COLUMNS)
    ]
    turns = np.arctan2(offsets[:, 1], offsets[:, 0]) / (2 * np.pi)
    sectors = np.round(SECTOR_COUNT * turns).astype(int) % SECTOR_COUNT
    groups = [offsets[sectors == sector] for sector in range(SECTOR_COUNT)]
    return np.stack([np.resize(group, (max(map(len, groups)), 2)) for group in groups])


_SECTOR_OFFSETS = _make_sector_offsets()
_ADJACENT_OFFSETS = np.indices((3, 3)).reshape(2, -1).T - 1


def find_low_noise(xyz: ndarray, voxel_size: float) -> ndarray:
    """Return a (points,) mask of the points of `xyz`, in metres, that are low noise.

    The columns lie on a grid through the origin, and the result for a point depends only on the
    points within a few times `RADIUS_COLUMNS` columns of it.
    """
    x, y = (np.floor(axis / (COLUMN_VOXELS * voxel_size)).astype(np.int64) for axis in xyz.T[:2])
    padding = RADIUS_COLUMNS + 1
    x -= x.min() - padding
    y -= y.min() - padding
    row_length = int(y.max()) + 1 + padding
    columns = x * row_length + y
    z = xyz[:, 2].astype(np.float64)
    lowest = np.full((x.max() + 1 + padding) * row_length, np.inf)
    np.minimum.at(lowest, columns, z)

    for _ in range(MAX_ROUNDS):
        pits = _find_pits(lowest, row_length)
        if not len(pits):
            break
        adjacent = pits[:, None] + _ADJACENT_OFFSETS @ [row_length, 1]
        rows = np.flatnonzero(np.isin(columns, adjacent, kind="table"))
        distinct = rows[np.unique(hash_points(xyz[rows]), return_index=True)[1]]
        limits = lowest[pits] + MIN_DEPTH
        bottom_counts = _count_below(columns[distinct], z[distinct], adjacent, limits)
        above = rows[z[rows] >= lowest[columns[rows]] + MIN_DEPTH]
        is_covered = np.isin(pits, columns[above[np.isfinite(z[above])]])
        pits = pits[is_covered & (bottom_counts <= MAX_CLUSTER_POINTS)]
        if not len(pits):
            break
        rows = rows[np.isin(columns[rows], pits)]
        z[rows[z[rows] < lowest[columns[rows]] + MIN_DEPTH / 2]] = np.inf
        lowest[pits] = np.inf
        np.minimum.at(lowest, columns[rows], z[rows])
    return np.isinf(z)


def _find_pits(lowest: ndarray, row_length: int) -> ndarray:
    """Return the flat indices of the columns of the padded grid `lowest` that have no support."""
    candidates = np.flatnonzero(np.isfinite(lowest))
    directions = np.array([1, row_length, row_length + 1, row_length - 1])
    for step in (CLUSTER_COLUMNS + 1) * directions:  # a quick test that settles most columns
        midpoint = (lowest[candidates - step] + lowest[candidates + step]) / 2
        candidates = candidates[midpoint >= lowest[candidates] + MIN_DEPTH]

    steps = _SECTOR_OFFSETS @ [row_length, 1]
    distances = np.linalg.norm(_SECTOR_OFFSETS, axis=2)
    pits = []
    for block in np.array_split(candidates, 1 + len(candidates) // CANDIDATE_BLOCK):
        rises = lowest[block[:, None, None] + steps] - lowest[block, None, None]
        slopes = (rises / distances).min(2) - MIN_DEPTH / RADIUS_COLUMNS
        slopes[np.isinf(slopes)] = 0  # beyond the data, the terrain is taken to be level
        forward, backward = np.split(slopes, 2, axis=1)
        unsupported = block[(forward + backward >= 0).all(1)]
        neighbours = unsupported[:, None] + np.unique(steps)
        pits.append(unsupported[_has_solid_surface(lowest, neighbours, row_length)])
    return np.concatenate(pits)


def _has_solid_surface(lowest: ndarray, neighbours: ndarray, row_length: int) -> ndarray:
    """Return whether each row of `neighbours` shows ground or roofs, and not foliage alone.

    Under a closed canopy, an isolated low point is more likely the only return from the ground.
    """
    heights = lowest[neighbours]
    is_occupied = np.isfinite(heights)
    is_smooth = is_occupied.copy()
    for step in (1, row_length):
        sums = lowest[neighbours - step] + lowest[neighbours + step]
        is_smooth &= abs(sums - 2 * heights.clip(max=1e30)) < MAX_ROUGHNESS
    return is_smooth.sum(1) > MIN_SURFACE_SHARE * is_occupied.sum(1)


def _count_below(columns: ndarray, z: ndarray, groups: ndarray, limits: ndarray) -> ndarray:
    """For each row of column indices in `groups`, count its points with `z` under that limit."""
    keys = np.sort(columns + 1j * z.clip(max=np.finfo(z.dtype).max))  # by column, then by height
    starts = keys.real.searchsorted(groups)
    return (keys.searchsorted(groups + 1j * limits[:, None]) - starts).sum(1)
