"""The ground of a scene: a labelled raster in layout coordinates, on a smooth relief.

Layout coordinates (u, v) keep every street parallel to an axis, so painting is array slicing. A
warp to world coordinates (x, y) then bends the streets and skews the junctions.
"""

from typing import NamedTuple

import numba
import numpy as np
import scipy
from numpy import ndarray

EXTENT = 60.0  # metres from the origin to the raster's edge; the edge cells continue beyond it
CELL_SIZE = 0.1
CELL_COUNT = round(2 * EXTENT / CELL_SIZE)
RELIEF_CELL_SIZE = 2.0
RELIEF_CELL_COUNT = 128
TEXTURE_CELL_COUNT = 128


class Ground(NamedTuple):
    """Rasters are indexed by [u, v]. All heights are in metres."""

    heights: ndarray  # above the relief
    roughness: ndarray  # standard deviation of the texture's height
    class_codes: ndarray
    relief: ndarray  # smooth heights in world coordinates, centred on the origin
    texture: ndarray  # periodic noise of unit variance
    curvature: float  # of the u axis, in 1/m
    shear: float


def generate_noise(rng: np.random.Generator, cell_count: int, sigma: float) -> ndarray:
    """Return square periodic noise of unit variance, smoothed over `sigma` cells."""
    noise = scipy.ndimage.gaussian_filter(
        rng.standard_normal((cell_count, cell_count)), sigma, mode="wrap"
    )
    return (noise - noise.mean()) / noise.std()


def create_ground(rng: np.random.Generator, class_code: int, roughness: float) -> Ground:
    """Return a ground of one class, with random relief and warp."""
    axis = RELIEF_CELL_SIZE * (np.arange(RELIEF_CELL_COUNT) - RELIEF_CELL_COUNT / 2)
    relief = rng.normal(0, 0.012) * axis[:, None] + rng.normal(0, 0.015) * axis
    relief += rng.exponential(0.25) * generate_noise(rng, RELIEF_CELL_COUNT, 10)
    relief += rng.uniform(0.005, 0.03) * generate_noise(rng, RELIEF_CELL_COUNT, 1.5)
    texture = 0.6 * generate_noise(rng, TEXTURE_CELL_COUNT, 0.8)
    texture += 0.8 * generate_noise(rng, TEXTURE_CELL_COUNT, 5)
    shape = CELL_COUNT, CELL_COUNT
    return Ground(
        heights=np.zeros(shape, np.float32),
        roughness=np.full(shape, roughness, np.float32),
        class_codes=np.full(shape, class_code, np.uint8),
        relief=relief,
        texture=texture,
        curvature=float(np.clip(rng.laplace(0, 0.004), -0.02, 0.02)),
        shear=rng.normal(0, 0.1),
    )


def warp_to_world(ground: Ground, u: float, v: float) -> tuple[float, float]:
    """Return the world coordinates of a layout position."""
    x = u + ground.shear * v
    return x, v + ground.curvature * x * x / 2


def get_cell_range(start: float, end: float) -> slice:
    """Return the raster cells between two layout coordinates, given in either order."""
    first, last = sorted(round((bound + EXTENT) / CELL_SIZE) for bound in (start, end))
    return slice(min(max(first, 0), CELL_COUNT), min(max(last, 0), CELL_COUNT))


def get_cell_centres(cells: slice) -> ndarray:
    """Return the layout coordinates of a range of raster cells."""
    return (np.arange(cells.start, cells.stop) + 0.5) * CELL_SIZE - EXTENT


@numba.njit(inline="always")
def _interpolate_periodic(grid: ndarray, row: float, column: float) -> float:
    """Interpolate bilinearly in a square grid whose side is a power of two."""
    mask = len(grid) - 1
    i, j = int(np.floor(row)), int(np.floor(column))
    row_weight, column_weight = row - i, column - j
    near = grid[i & mask, j & mask]
    near += column_weight * (grid[i & mask, (j + 1) & mask] - near)
    far = grid[(i + 1) & mask, j & mask]
    far += column_weight * (grid[(i + 1) & mask, (j + 1) & mask] - far)
    return near + row_weight * (far - near)


@numba.njit(fastmath=True, inline="always")
def sample_ground(ground: Ground, x: float, y: float) -> tuple[float, float, int]:
    """Return the height, roughness and class code at a world position."""
    v = y - ground.curvature * x * x / 2
    u = x - ground.shear * v
    i = min(max(int((u + EXTENT) / CELL_SIZE), 0), CELL_COUNT - 1)
    j = min(max(int((v + EXTENT) / CELL_SIZE), 0), CELL_COUNT - 1)
    middle = RELIEF_CELL_COUNT / 2
    height = ground.heights[i, j] + _interpolate_periodic(
        ground.relief, x / RELIEF_CELL_SIZE + middle, y / RELIEF_CELL_SIZE + middle
    )
    roughness = ground.roughness[i, j]
    if roughness > 0:
        height += roughness * _interpolate_periodic(ground.texture, x / CELL_SIZE, y / CELL_SIZE)
    return height, roughness, ground.class_codes[i, j]
