"""The laser pulses over a scene, and the returns that they give. Lengths are in metres."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.datasets.simulated.airborne.terrain import interpolate_raster, sample_log_uniform

MAX_SCAN_ANGLE = math.radians(22)
POSITION_JITTER = 0.3  # in pulse spacings


class AirborneClass(IntEnum):
    """The ASPRS codes of simulated points. Vegetation of every height has one code."""

    UNCLASSIFIED = 1
    GROUND = 2
    VEGETATION = 5
    BUILDING = 6


class AirborneScan(NamedTuple):
    """Simulated points. The returns of each pulse are consecutive."""

    xyz: ndarray  # (points, 3)
    class_codes: ndarray  # (points,) of AirborneClass
    return_numbers: ndarray  # (points,) from 1
    return_counts: ndarray  # (points,): of each point's pulse


class Rectangle(NamedTuple):
    """A footprint. `yaw`, in radians, is the direction of its length."""

    x: float
    y: float
    length: float
    width: float
    yaw: float

    def get_position(self, along: float, across: float) -> tuple[float, float]:
        """Return the x and y of a position that is relative to the centre and the axes."""
        cosine, sine = math.cos(self.yaw), math.sin(self.yaw)
        return self.x + cosine * along - sine * across, self.y + sine * along + cosine * across


@dataclass(frozen=True)
class Footprint:
    """The pulses within a rectangle, and their (pulses,) coordinates along its two axes."""

    indices: ndarray
    along: ndarray
    across: ndarray


class PulseGrid:
    """Jittered scan lines of `density` pulses per square metre, over the square `terrain`.

    Each pulse has one opaque surface, and any number of partial hits above it.
    """

    def __init__(
        self, rng: np.random.Generator, terrain: ndarray, side: float, density: float
    ) -> None:
        self.rng = rng
        self.side = side
        self.density = density
        self.terrain = terrain
        aspect = sample_log_uniform(rng, 0.6, 1.7)
        self._spacings = np.array([aspect, 1 / aspect]) / math.sqrt(density)
        counts = (side / self._spacings).astype(int)
        self._indices = np.arange(counts.prod()).reshape(counts)
        positions = np.indices(counts) + 0.5 + rng.normal(0, POSITION_JITTER, (2, *counts))
        self.x, self.y = positions.reshape(2, -1) * self._spacings[:, None]
        self.ground = interpolate_raster(terrain, self.x, self.y)
        self.surface = self.ground.copy()
        self.surface_codes = np.full(len(self.x), AirborneClass.GROUND, np.uint8)
        self.obliquity = math.tan(rng.uniform(0, MAX_SCAN_ANGLE))
        self._hits = [np.empty((4, 0))]  # pulse, height, class code and probability of stopping

    def get_ground_height(self, x: float, y: float) -> float:
        """Return the height of the terrain at one position."""
        return float(interpolate_raster(self.terrain, x, y))

    def select_pulses(self, rectangle: Rectangle) -> Footprint:
        """Return the pulses within `rectangle`."""
        cosine, sine = math.cos(rectangle.yaw), math.sin(rectangle.yaw)
        extents = abs(np.array([[cosine, sine], [sine, cosine]])) @ rectangle[2:4] / 2
        low = ((rectangle[:2] - extents) / self._spacings - 1).clip(0).astype(int)
        high = ((rectangle[:2] + extents) / self._spacings + 2).clip(0).astype(int)
        indices = self._indices[low[0] : high[0], low[1] : high[1]].ravel()
        x = self.x[indices] - rectangle.x
        y = self.y[indices] - rectangle.y
        along = cosine * x + sine * y
        across = cosine * y - sine * x
        is_inside = (2 * abs(along) < rectangle.length) & (2 * abs(across) < rectangle.width)
        return Footprint(indices[is_inside], along[is_inside], across[is_inside])

    def add_surface(self, indices: ndarray, heights: ndarray | float, code: AirborneClass) -> None:
        """Add an opaque surface, which the pulses `indices` meet at `heights`."""
        is_visible = heights > self.surface[indices]
        self.surface[indices] = np.maximum(self.surface[indices], heights)
        self.surface_codes[indices[is_visible]] = code

    def add_hits(
        self, indices: ndarray, heights: ndarray, code: AirborneClass, stop_probability: float
    ) -> None:
        """Add partial hits, each of which ends its pulse with `stop_probability`."""
        self._hits.append(np.array(np.broadcast_arrays(indices, heights, code, stop_probability)))

    def collect_returns(self) -> AirborneScan:
        """Follow each pulse down through its hits, and return what the receiver resolves."""
        rng = self.rng
        hits = np.concatenate(self._hits, 1)
        hits = hits[:, hits[1] > self.surface[hits[0].astype(int)] + 0.05]
        pulse_count = len(self.x)
        surfaces = [np.arange(pulse_count), self.surface, self.surface_codes, np.ones(pulse_count)]
        hits = np.concatenate([hits, surfaces], 1)
        pulses, z, codes, stop_probabilities = hits[:, np.lexsort((-hits[1], hits[0]))]
        pulses = pulses.astype(int)
        is_first = np.diff(pulses, prepend=-1) > 0
        stops = rng.random(len(z)) < stop_probabilities
        earlier_stops = stops.cumsum() - stops
        is_reached = earlier_stops == earlier_stops[is_first][pulses]
        range_resolution = sample_log_uniform(rng, 0.5, 3)
        is_resolved = is_first | (-np.diff(z, prepend=0) > range_resolution)
        rows = np.flatnonzero(is_reached & is_resolved)
        pulses, z, codes = pulses[rows], z[rows], codes[rows].astype(np.uint8)

        xyz = np.column_stack([self.x[pulses], self.y[pulses], z])
        # A slanted pulse meets foliage beside the point at which it meets the ground.
        is_foliage = codes == AirborneClass.VEGETATION
        lever_arms = (z - self.ground[pulses]).clip(max=15)
        xyz[:, 1] += is_foliage * self.obliquity * lever_arms
        noise = sample_log_uniform(rng, 0.01, 0.06)
        xyz += rng.normal(0, (2 * noise, 2 * noise, noise), xyz.shape)
        counts = np.bincount(pulses)
        return_numbers = np.arange(len(pulses)) - (counts.cumsum() - counts)[pulses] + 1
        return AirborneScan(xyz, codes, return_numbers, counts[pulses])
