"""Ball query and three-nearest-neighbour search on the CPU, by vectorised linear scans.

`pointprime.ops.reference` documents the primitives. `coordinates` is (3, points): one row per axis.
"""

from typing import Any

import numpy as np
from numba import njit, prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray
from torch import Tensor, from_numpy

from pointprime.ops.cpu.arithmetic import ceil_divide
from pointprime.ops.cpu.launch import jit_kernel
from pointprime.ops.cpu.memory import allocate_array
from pointprime.ops.cpu.simd import LANES, compare_less, load, select_greater, splat, store

MASK_BITS = 64  # points whose tests fill one integer mask


@njit
def compute_squared_distances(coordinates: ndarray, start: int, x: Any, y: Any, z: Any) -> Any:
    """Return the squared distances of `LANES` points from `start` to the vectors `x`, `y`, `z`."""
    dx = load(coordinates, 0, start) - x
    dy = load(coordinates, 1, start) - y
    dz = load(coordinates, 2, start) - z
    return dx * dx + dy * dy + dz * dz


def _transpose_coordinates(xyz: Tensor) -> ndarray:
    """Return `coordinates`, padded so that `MASK_BITS` points can be read from any point on."""
    coordinates = allocate_array(3, len(xyz) + MASK_BITS)
    coordinates[:, : len(xyz)] = xyz.numpy().T
    coordinates[:, len(xyz) :] = 0
    return coordinates


def ball_query(
    xyz: Tensor, cloud_starts: Tensor, centres: Tensor, squared_radius: float, max_neighbours: int
) -> tuple[Tensor, Tensor]:
    """Return the concatenated point indices of all balls, and each ball's neighbour count."""
    ball_count = centres.shape[0] * centres.shape[1]
    table = allocate_array(ball_count, max_neighbours, dtype=np.int64)
    counts = allocate_array(ball_count, dtype=np.int64)
    coordinates = _transpose_coordinates(xyz)
    row_count = _ball_query_kernel(
        table, counts, coordinates, cloud_starts, centres, squared_radius
    )
    return from_numpy(table.reshape(-1)[:row_count]), from_numpy(counts)


@jit_kernel
def _ball_query_kernel(
    table: ndarray,
    counts: ndarray,
    coordinates: ndarray,
    cloud_starts: ndarray,
    centres: ndarray,
    squared_radius: float,
) -> int:
    """Fill a row of `table` for each ball, compact it in place, and return its length."""
    for ball in prange(len(table)):
        cloud, centre_index = divmod(np.int64(ball), centres.shape[1])
        start = cloud_starts[cloud]
        stop = cloud_starts[cloud + 1]
        centre = centres[cloud, centre_index]
        counts[ball] = _fill_ball(table[ball], coordinates, start, stop, centre, squared_radius)
    compacted = table.reshape(-1)
    row_count = 0
    for table_row in range(len(table)):
        for column in range(counts[table_row]):
            compacted[np.uint64(row_count + column)] = table[table_row, column]
        row_count += counts[table_row]
    return row_count


@njit
def _fill_ball(
    neighbours: ndarray,
    coordinates: ndarray,
    start: int,
    stop: int,
    centre: ndarray,
    squared_radius: float,
) -> int:
    """Write the first points of `range(start, stop)` within the radius, and return their count.

    A scan in index order stops when `neighbours` is full, which a tree search could not do.
    """
    x = splat(centre[0])
    y = splat(centre[1])
    z = splat(centre[2])
    neighbours[0] = start  # the result for an empty ball
    count = 0
    for chunk_start in range(start, stop, MASK_BITS):
        mask = 0
        for lane in range(0, MASK_BITS, LANES):
            distances = compute_squared_distances(coordinates, chunk_start + lane, x, y, z)
            mask |= compare_less(distances, splat(squared_radius)) << lane
        if stop - chunk_start < MASK_BITS:
            mask &= (1 << (stop - chunk_start)) - 1
        while mask:
            neighbours[count] = chunk_start + trailing_zeros(mask)
            count += 1
            mask &= mask - 1
            if count == len(neighbours):
                return count
    return max(count, 1)


def find_three_nearest(
    xyz: Tensor, cloud_starts: Tensor, source_xyz: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (points, 3) indices and squared distances of each point's 3 nearest sources."""
    indices = allocate_array(len(xyz), 3, dtype=np.int64)
    squared_distances = allocate_array(len(xyz), 3)
    coordinates = _transpose_coordinates(xyz)
    _three_nearest_kernel(indices, squared_distances, coordinates, cloud_starts, source_xyz)
    return from_numpy(indices), from_numpy(squared_distances)


@jit_kernel
def _three_nearest_kernel(
    indices: ndarray,
    squared_distances: ndarray,
    coordinates: ndarray,
    cloud_starts: ndarray,
    source_xyz: ndarray,
) -> None:
    for cloud in range(len(source_xyz)):
        start = cloud_starts[cloud]
        stop = cloud_starts[cloud + 1]
        for vector in prange(ceil_divide(stop - start, LANES)):
            first = start + np.int64(vector) * LANES
            nearest = _find_three_nearest(coordinates, first, source_xyz[cloud])
            for i in range(first, min(first + LANES, stop)):
                for rank in range(3):
                    squared_distances[i, rank] = nearest[rank, i - first]
                    source = int(nearest[3 + rank, i - first])
                    indices[i, rank] = cloud * source_xyz.shape[1] + source


@njit
def _find_three_nearest(coordinates: ndarray, start: int, sources: ndarray) -> ndarray:
    """Return (6, LANES) floats for the points from `start`: 3 squared distances, then 3 indices."""
    best1 = best2 = best3 = splat(np.inf)
    index1 = index2 = index3 = splat(0)
    for i in range(len(sources)):
        x = splat(sources[i, 0])
        y = splat(sources[i, 1])
        z = splat(sources[i, 2])
        distance = compute_squared_distances(coordinates, start, x, y, z)
        index = splat(i)
        # An insertion into the sorted three, without branches.
        index3 = select_greater(best3, distance, index, index3)
        index3 = select_greater(best2, distance, index2, index3)
        index2 = select_greater(best2, distance, index, index2)
        index2 = select_greater(best1, distance, index1, index2)
        index1 = select_greater(best1, distance, index, index1)
        best3 = select_greater(best3, distance, distance, best3)
        best3 = select_greater(best2, distance, best2, best3)
        best2 = select_greater(best2, distance, distance, best2)
        best2 = select_greater(best1, distance, best1, best2)
        best1 = select_greater(best1, distance, distance, best1)
    nearest = np.empty((6, LANES), np.float32)
    for row, values in enumerate((best1, best2, best3, index1, index2, index3)):
        store(nearest, row, 0, values)
    return nearest
