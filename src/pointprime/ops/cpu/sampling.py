"""Farthest point sampling on the CPU. `pointprime.ops.reference` documents the primitive.

Points are sorted along a Morton curve into buckets with bounding boxes, so that a new sample
updates only the buckets near it. Every distance here is squared.
"""

from typing import Any

import numpy as np
from numba import njit, prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray
from torch import Tensor, from_numpy

from pointprime.ops.cpu.arithmetic import ceil_divide, round_up
from pointprime.ops.cpu.launch import jit_kernel
from pointprime.ops.cpu.memory import allocate_array
from pointprime.ops.cpu.neighbours import compute_squared_distances
from pointprime.ops.cpu.simd import (
    LANES,
    compare_less,
    load,
    reduce_max,
    select_greater,
    splat,
    store,
)

BUCKET_SIZE = 64  # points
GRID_SIZE = 32  # cells along each axis of the Morton grid
_MORTON_BITS = np.array([int(f"{cell:b}", 8) for cell in range(GRID_SIZE)])  # bit i goes to 3 i

# `points` has a column for each point: x, y, z, and the distance to the nearest sample so far.
POINT_DISTANCE = 3
# `buckets` has a column for each bucket: its minimum and maximum x, y, z, and its largest distance.
BUCKET_MIN = 0
BUCKET_MAX = 3
BUCKET_DISTANCE = 6


def sample_farthest_points(xyz: Tensor, cloud_starts: Tensor, sample_count: int) -> Tensor:
    """Return the (clouds, sample_count) indices that farthest point sampling selects."""
    samples = allocate_array(len(cloud_starts) - 1, sample_count, dtype=np.int64)
    _sample_clouds_kernel(samples, xyz, cloud_starts)
    return from_numpy(samples)


@jit_kernel
def _sample_clouds_kernel(samples: ndarray, xyz: ndarray, cloud_starts: ndarray) -> None:
    for cloud in prange(len(samples)):
        start = cloud_starts[cloud]
        _sample_cloud(samples[cloud], xyz[start : cloud_starts[cloud + 1]], start)


@njit
def _sample_cloud(samples: ndarray, xyz: ndarray, first_index: int) -> None:
    """Fill `samples` with indices into `xyz`, plus `first_index`."""
    order = _sort_by_morton_code(xyz)
    points, buckets = _build_buckets(xyz, order)
    samples[:] = first_index
    latest = 0
    for step in range(1, len(samples)):
        x = splat(xyz[latest, 0])
        y = splat(xyz[latest, 1])
        z = splat(xyz[latest, 2])
        for start in range(0, buckets.shape[1], LANES):
            box_distances = (
                _compute_axis_distance(buckets, 0, start, x)
                + _compute_axis_distance(buckets, 1, start, y)
                + _compute_axis_distance(buckets, 2, start, z)
            )
            # A bucket whose box is farther away than its largest distance cannot change.
            bucket_mask = compare_less(box_distances, load(buckets, BUCKET_DISTANCE, start))
            while bucket_mask:
                bucket = start + trailing_zeros(bucket_mask)
                bucket_maxima = splat(-1)
                for i in range(bucket * BUCKET_SIZE, (bucket + 1) * BUCKET_SIZE, LANES):
                    old = load(points, POINT_DISTANCE, i)
                    new = compute_squared_distances(points, i, x, y, z)
                    distances = select_greater(new, old, old, new)
                    store(points, POINT_DISTANCE, i, distances)
                    bucket_maxima = _select_max(bucket_maxima, distances)
                buckets[BUCKET_DISTANCE, bucket] = reduce_max(bucket_maxima)
                bucket_mask &= bucket_mask - 1
        maxima = splat(-1)
        for start in range(0, buckets.shape[1], LANES):
            maxima = _select_max(maxima, load(buckets, BUCKET_DISTANCE, start))
        max_distance = reduce_max(maxima)
        if not max_distance > 0:  # every point coincides with a sample
            return
        latest = _find_farthest_point(points, buckets, order, splat(max_distance))
        samples[step] = first_index + latest


@njit
def _select_max(a: Any, b: Any) -> Any:
    return select_greater(a, b, a, b)


@njit
def _sort_by_morton_code(xyz: ndarray) -> ndarray:
    """Return the indices that sort the points by their grid cells' Morton codes (counting sort)."""
    low = xyz[0].copy()
    high = xyz[0].copy()
    for i in range(len(xyz)):
        for axis in range(3):
            low[axis] = min(low[axis], xyz[i, axis])
            high[axis] = max(high[axis], xyz[i, axis])
    scale = GRID_SIZE / max((high - low).max(), 1e-20)
    codes = np.zeros(len(xyz), np.uint16)
    code_starts = np.zeros(GRID_SIZE**3 + 1, np.uint32)
    for i in range(len(xyz)):
        for axis in range(3):
            cell = min(np.uint64((xyz[i, axis] - low[axis]) * scale), np.uint64(GRID_SIZE - 1))
            codes[i] |= _MORTON_BITS[cell] << axis
        code_starts[codes[i] + 1] += 1
    for code in range(GRID_SIZE**3):
        code_starts[code + 1] += code_starts[code]
    order = np.empty(len(xyz), np.int32)
    for i in range(len(codes)):
        order[code_starts[codes[i]]] = i
        code_starts[codes[i]] += 1
    return order


@njit
def _build_buckets(xyz: ndarray, order: ndarray) -> tuple[ndarray, ndarray]:
    """Return `points`, in `order`, and `buckets`. Distances start at infinity; padding has -1."""
    bucket_count = ceil_divide(len(xyz), BUCKET_SIZE)
    points = np.full((POINT_DISTANCE + 1, bucket_count * BUCKET_SIZE), -1, np.float32)
    points[POINT_DISTANCE, : len(xyz)] = np.inf
    buckets = np.full((BUCKET_DISTANCE + 1, round_up(bucket_count, LANES)), -1, np.float32)
    buckets[BUCKET_DISTANCE, :bucket_count] = np.inf
    for bucket in range(bucket_count):
        for axis in range(3):
            low = high = xyz[order[bucket * BUCKET_SIZE], axis]
            for i in range(bucket * BUCKET_SIZE, min((bucket + 1) * BUCKET_SIZE, len(xyz))):
                value = xyz[np.uint64(order[i]), axis]
                points[axis, i] = value
                low = min(low, value)
                high = max(high, value)
            buckets[BUCKET_MIN + axis, bucket] = low
            buckets[BUCKET_MAX + axis, bucket] = high
    return points, buckets


@njit
def _compute_axis_distance(buckets: ndarray, axis: int, start: int, coordinate: Any) -> Any:
    """Return the squared distances along `axis` to the boxes of `LANES` buckets from `start`."""
    below = load(buckets, BUCKET_MIN + axis, start) - coordinate
    above = coordinate - load(buckets, BUCKET_MAX + axis, start)
    gap = _select_max(below, above)
    return select_greater(gap, splat(0), gap * gap, splat(0))


@njit
def _find_farthest_point(
    points: ndarray, buckets: ndarray, order: ndarray, max_distance: Any
) -> int:
    """Return the lowest original index among the points whose distance is `max_distance`."""
    lowest_index = len(order)
    all_lanes = (1 << LANES) - 1
    for start in range(0, buckets.shape[1], LANES):
        bucket_mask = all_lanes ^ compare_less(load(buckets, BUCKET_DISTANCE, start), max_distance)
        while bucket_mask:
            bucket = start + trailing_zeros(bucket_mask)
            for i in range(bucket * BUCKET_SIZE, (bucket + 1) * BUCKET_SIZE, LANES):
                point_mask = all_lanes ^ compare_less(load(points, POINT_DISTANCE, i), max_distance)
                while point_mask:
                    lowest_index = min(lowest_index, order[i + trailing_zeros(point_mask)])
                    point_mask &= point_mask - 1
            bucket_mask &= bucket_mask - 1
    return lowest_index
