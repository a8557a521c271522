"""A ground surface through weighted points: local least-squares planes, from coarse to fine.

Each cell of a pyramid of grids has the plane of the 3 x 3 cells around it, regularised towards the
planes of the next coarser level. Those fill the gaps under buildings and dense vegetation. Unlike a
triangulation, the fit takes linear time, and one wrong point has little influence.
"""

import math

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointprime.ops.cpu.launch import jit_kernel

LEVEL_COUNT = 6
COARSEST_CELLS = 1 << (LEVEL_COUNT - 1)  # the side of a coarsest cell, in finest cells
NEIGHBOUR_WEIGHT = 0.25  # of an adjacent cell, relative to the central one
HEIGHT_PENALTY = 0.01  # towards the coarser level, as a share of a full cell's weight
SLOPE_PENALTY = 0.03  # the same for the rise across one cell
COARSEST_PENALTY = 1e-4  # scales both where there is only the lowest point to fall back on
_MOMENT_COUNT = 9  # the weighted sums of 1, x, y, z, xx, xy, yy, xz and yz


def compute_ground_heights(
    xyz: Tensor, weights: Tensor, cell_size: float, surface_count: int = 1
) -> Tensor:
    """Return each point's height above the ground, in the units of `xyz`.

    The grids are anchored to the origin, and a height depends only on the points within two
    coarsest cells. Where none of those has a weight, it is measured from their lowest.

    Args:
        xyz: (points, 3) positions, near the origin and on any device.
        weights: (points,) from 0 to 1: how likely each point is to be ground. A cell counts as
            much as its largest weight, whatever its point count.
        cell_size: The side of the finest cells.
        surface_count: How many of the finest levels to measure from. Each is twice as smooth.

    Returns:
        (points, surface_count) float32, on the device of `xyz`.
    """
    heights = torch.empty(len(xyz), surface_count)
    if len(xyz):
        points = xyz.detach().cpu().float().contiguous()
        _measure_heights(points, weights.detach().cpu().float().contiguous(), cell_size, heights)
    return heights.to(xyz.device)


@jit_kernel
def _measure_heights(xyz: ndarray, weights: ndarray, cell_size: float, heights: ndarray) -> None:
    coarsest_size = COARSEST_CELLS * cell_size
    x_origin = math.floor(xyz[:, 0].min() / coarsest_size) * coarsest_size
    y_origin = math.floor(xyz[:, 1].min() / coarsest_size) * coarsest_size
    x = (xyz[:, 0].astype(np.float64) - x_origin) / cell_size
    y = (xyz[:, 1].astype(np.float64) - y_origin) / cell_size
    z = xyz[:, 2]
    planes = _make_lowest_planes(x / COARSEST_CELLS, y / COARSEST_CELLS, z)
    shape = COARSEST_CELLS * planes.shape[0], COARSEST_CELLS * planes.shape[1]
    pyramid = [_accumulate_moments(x, y, z, weights, shape)]
    for _ in range(LEVEL_COUNT - 1):
        pyramid.append(_halve_resolution(pyramid[-1]))
    for level in range(LEVEL_COUNT - 1, -1, -1):
        side = float(1 << level)
        is_coarsest = level == LEVEL_COUNT - 1
        prior_side = side if is_coarsest else 2 * side
        penalty = COARSEST_PENALTY if is_coarsest else 1.0
        planes = _fit_planes(pyramid[level], side, planes, prior_side, penalty)
        if level < heights.shape[1]:
            for point in range(len(z)):
                offset, x_slope, y_slope = _blend_planes(planes, x[point] / side, y[point] / side)
                heights[point, level] = z[point] - offset - x_slope * x[point] - y_slope * y[point]


@numba.njit(error_model="numpy")
def _make_lowest_planes(x: ndarray, y: ndarray, z: ndarray) -> ndarray:
    """Return (rows, columns, 3) level planes, through the lowest point within two cells."""
    lowest = np.full((int(x.max()) + 1, int(y.max()) + 1), np.inf)
    for point in range(len(z)):
        row, column = int(x[point]), int(y[point])
        lowest[row, column] = min(lowest[row, column], z[point])
    planes = np.zeros((*lowest.shape, 3))
    for row, column in np.ndindex(lowest.shape):
        height = lowest[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3].min()
        planes[row, column, 0] = height if height < np.inf else 0
    return planes


@numba.njit(error_model="numpy")
def _accumulate_moments(
    x: ndarray, y: ndarray, z: ndarray, weights: ndarray, shape: tuple[int, int]
) -> ndarray:
    """Return the (rows, columns, 9) moments, scaled so that each cell has its largest weight."""
    moments = np.zeros((*shape, _MOMENT_COUNT))
    largest = np.zeros(shape)
    for point in np.flatnonzero(weights):
        u, v, w = x[point], y[point], np.float64(z[point])
        row, column = int(u), int(v)
        largest[row, column] = max(largest[row, column], weights[point])
        for index, term in enumerate((1.0, u, v, w, u * u, u * v, v * v, u * w, v * w)):
            moments[row, column, index] += weights[point] * term
    for row, column in np.ndindex(shape):
        if largest[row, column]:
            scale = largest[row, column] / moments[row, column, 0]
            for index in range(_MOMENT_COUNT):
                moments[row, column, index] *= scale
    return moments


@numba.njit(error_model="numpy")
def _halve_resolution(moments: ndarray) -> ndarray:
    """Return the sums of blocks of 2 x 2 cells, with a weight of at most one."""
    sums = np.zeros((moments.shape[0] // 2, moments.shape[1] // 2, _MOMENT_COUNT))
    for row, column, index in np.ndindex(moments.shape):
        sums[row // 2, column // 2, index] += moments[row, column, index]
    for row, column in np.ndindex(sums.shape[:2]):
        scale = 1 / max(sums[row, column, 0], 1.0)
        for index in range(_MOMENT_COUNT):
            sums[row, column, index] *= scale
    return sums


@numba.njit(error_model="numpy")
def _fit_planes(
    moments: ndarray, side: float, priors: ndarray, prior_side: float, penalty: float
) -> ndarray:
    """Return each cell's plane z = a + b x + c y, as (rows, columns, 3) coefficients.

    `side` and `prior_side` are those of the cells of `moments` and of the planes `priors`.
    """
    row_count, column_count, _ = moments.shape
    planes = np.empty((row_count, column_count, 3))
    sums = np.empty(_MOMENT_COUNT)
    height_weight = penalty * HEIGHT_PENALTY
    slope_weight = penalty * SLOPE_PENALTY * side * side
    for row, column in np.ndindex(row_count, column_count):
        u = (row + 0.5) * side
        v = (column + 0.5) * side
        offset, x_slope, y_slope = _blend_planes(priors, u / prior_side, v / prior_side)
        w = offset + x_slope * u + y_slope * v
        for index, term in enumerate((1.0, u, v, w, u * u, u * v, v * v, u * w, v * w)):
            sums[index] = height_weight * term  # the prior is one more point, at the cell's centre
        for other_row in range(max(row - 1, 0), min(row + 2, row_count)):
            for other_column in range(max(column - 1, 0), min(column + 2, column_count)):
                weight = NEIGHBOUR_WEIGHT if other_row != row else 1.0
                weight *= NEIGHBOUR_WEIGHT if other_column != column else 1.0
                for index in range(_MOMENT_COUNT):
                    sums[index] += weight * moments[other_row, other_column, index]
        mean_x, mean_y, mean_z = sums[1] / sums[0], sums[2] / sums[0], sums[3] / sums[0]
        xx = sums[4] - mean_x * sums[1] + slope_weight
        xy = sums[5] - mean_x * sums[2]
        yy = sums[6] - mean_y * sums[2] + slope_weight
        xz = sums[7] - mean_x * sums[3] + slope_weight * x_slope
        yz = sums[8] - mean_y * sums[3] + slope_weight * y_slope
        determinant = xx * yy - xy * xy
        x_slope = (xz * yy - yz * xy) / determinant
        y_slope = (yz * xx - xz * xy) / determinant
        planes[row, column, 0] = mean_z - x_slope * mean_x - y_slope * mean_y
        planes[row, column, 1] = x_slope
        planes[row, column, 2] = y_slope
    return planes


@numba.njit(error_model="numpy", inline="always")
def _blend_planes(planes: ndarray, x: float, y: float) -> tuple[float, float, float]:
    """Interpolate the coefficients of the four cells around a position that is given in cells."""
    x = min(max(x - 0.5, 0.0), planes.shape[0] - 1.0)
    y = min(max(y - 0.5, 0.0), planes.shape[1] - 1.0)
    offset = x_slope = y_slope = 0.0
    for row, row_weight in ((int(x), 1 - x % 1), (math.ceil(x), x % 1)):
        for column, column_weight in ((int(y), 1 - y % 1), (math.ceil(y), y % 1)):
            weight = row_weight * column_weight
            offset += weight * planes[row, column, 0]
            x_slope += weight * planes[row, column, 1]
            y_slope += weight * planes[row, column, 2]
    return offset, x_slope, y_slope
