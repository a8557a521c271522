"""Random terrain as a height raster. Lengths are in metres."""

import math

import numpy as np
import scipy
from numpy import ndarray

CELL_SIZE = 0.5
NOISE_WAVELENGTHS = (64, 32, 16, 8, 4, 2)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a number between `low` and `high` whose logarithm is uniformly distributed."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_noise(rng: np.random.Generator, side: float, wavelength: float) -> ndarray:
    """Return a smooth random raster of about unit variance, for a square of that `side`."""
    cell_count = round(side / CELL_SIZE)
    node_count = math.ceil(2 * side / wavelength) + 4
    nodes = 2 * rng.standard_normal((node_count, node_count))
    positions = np.arange(cell_count) * (2 * CELL_SIZE / wavelength) + 1 + rng.random()
    distances = abs(positions[:, None] - np.arange(node_count))
    spline = ((2 - distances).clip(0) ** 3 - 4 * (1 - distances).clip(0) ** 3) / 6
    return spline @ nodes @ spline.T


def interpolate_raster(raster: ndarray, x: ndarray | float, y: ndarray | float) -> ndarray:
    """Return the bilinear values of `raster` at positions of any shape."""
    positions = np.reshape([x, y], (2, -1)) / CELL_SIZE
    values = scipy.ndimage.map_coordinates(raster, positions, order=1, mode="nearest")
    return values.reshape(np.shape(x))


def sample_terrain(rng: np.random.Generator, side: float, slope: float) -> ndarray:
    """Return the heights of a square of that `side`, with gradients of about `slope`."""
    coordinates = np.arange(round(side / CELL_SIZE)) * CELL_SIZE
    angle = rng.uniform(0, math.tau)
    along = math.cos(angle) * coordinates[:, None] + math.sin(angle) * coordinates
    heights = slope * rng.uniform(0.3, 1) * along
    falloff = rng.uniform(1.1, 1.7)
    for wavelength in NOISE_WAVELENGTHS:
        amplitude = 5 * slope * (wavelength / NOISE_WAVELENGTHS[0]) ** falloff
        heights += amplitude * sample_noise(rng, side, wavelength)
    if slope > 0.08 and rng.random() < 0.3:
        heights = _cut_terraces(rng, heights, sample_noise(rng, side, side))
    for _ in range(rng.poisson(0.3 + slope)):
        edge_distances = 15 * sample_noise(rng, side, rng.uniform(50, 200))
        drop = sample_log_uniform(rng, 0.5, 2.5 + 15 * slope)
        heights += drop * (edge_distances * rng.uniform(0.7, 4) / drop).clip(0, 1)
    for _ in range(rng.poisson(0.8)):
        heights += _sample_earthwork(rng, coordinates)
    hummock_height = sample_log_uniform(rng, 0.005, 0.04 + 0.25 * slope)
    return heights + hummock_height * sample_noise(rng, side, rng.uniform(2, 6))


def _cut_terraces(rng: np.random.Generator, heights: ndarray, noise: ndarray) -> ndarray:
    """Turn slopes into steps, where `noise` is positive."""
    step_height = rng.uniform(0.8, 4)
    steps, fractions = np.divmod(heights / step_height, 1)
    riser_share = rng.uniform(0.1, 0.4)
    terraced = step_height * (steps + ((fractions - 0.5) / riser_share + 0.5).clip(0, 1))
    return heights + (3 * noise).clip(0, 1) * (terraced - heights)


def _sample_earthwork(rng: np.random.Generator, coordinates: ndarray) -> ndarray:
    """Return the heights of a straight ditch, cutting or embankment."""
    angle = rng.uniform(0, math.tau)
    x, y = (coordinates - rng.choice(coordinates) for _ in range(2))
    distances = abs(math.cos(angle) * x[:, None] + math.sin(angle) * y)
    height = sample_log_uniform(rng, 0.4, 5)
    half_width = height * rng.uniform(0.3, 2.5)
    profile = (height - (distances - half_width) * rng.uniform(0.4, 1.2)).clip(0, height)
    return rng.choice([-1, 1]) * profile
