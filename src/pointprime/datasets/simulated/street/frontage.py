"""The state of a street scene under construction, and the coordinate frame of one roadside."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from typing import NamedTuple

import numpy as np

from pointprime.datasets.simulated.ground import (
    Ground,
    get_cell_centres,
    get_cell_range,
    sample_ground,
    warp_to_world,
)
from pointprime.datasets.simulated.solids import ObjectBuilder
from pointprime.datasets.simulated.street.classes import COUNTABLE_CLASSES, StreetClass

type Interval = tuple[float, float]
MAX_SEGMENT_LENGTH = 7.0  # metres: longer fences are split, to follow bends and slopes


class Model(NamedTuple):
    """A kind of object. No two footprints of `radius` metres overlap; 0 is exempt."""

    class_code: StreetClass
    add_parts: Callable[[ObjectBuilder, Random], None]
    radius: float = 0.0


@dataclass
class StreetScene:
    """The ground, the solids added so far, and their footprints as (x, y, radius)."""

    rng: Random
    ground: Ground
    solids: list[tuple[float, ...]] = field(default_factory=list)
    footprints: list[tuple[float, float, float]] = field(default_factory=list)

    def reserve_footprint(self, x: float, y: float, radius: float) -> bool:
        """Record a circular footprint unless it overlaps another, and return whether it did."""
        for other_x, other_y, other_radius in self.footprints:
            if math.hypot(x - other_x, y - other_y) < radius + other_radius:
                return False
        self.footprints.append((x, y, radius))
        return True

    def sample_positions(self, interval: Interval, mean_gap: float) -> Iterator[float]:
        """Yield the positions of a Poisson process in `interval`."""
        position = interval[0] + self.rng.expovariate(1 / mean_gap)
        while position < interval[1]:
            yield position
            position += self.rng.expovariate(1 / mean_gap)

    def split_interval(self, interval: Interval, lengths: Interval) -> Iterator[Interval]:
        """Partition `interval` at random. The last part absorbs a remainder that is too short."""
        start, end = interval
        while start < end:
            stop = start + self.rng.uniform(*lengths)
            if end - stop < lengths[0] / 2:
                stop = end
            yield start, stop
            start = stop


@dataclass(frozen=True)
class Frontage:
    """One side of a road. A `station` runs along the road, and an `offset` away from its kerb.

    Attributes:
        axis: The layout axis along the road, 0 for u and 1 for v. Stations are its coordinates.
        kerb: The other layout coordinate of the kerb.
        direction: The sign of that coordinate's change as the offset increases.
    """

    scene: StreetScene
    axis: int
    kerb: float
    direction: int

    def to_world(self, station: float, offset: float) -> tuple[float, float]:
        """Return the world coordinates (x, y) of a position."""
        across = self.kerb + self.direction * offset
        u, v = (across, station) if self.axis else (station, across)
        return warp_to_world(self.scene.ground, u, v)

    def get_class_code(self, station: float, offset: float) -> int:
        """Return the class of the ground at a position."""
        return sample_ground(self.scene.ground, *self.to_world(station, offset))[2]

    def paint_ground(
        self,
        stations: Interval,
        offsets: Interval,
        class_code: StreetClass,
        heights: tuple[float, ...],
        roughness: float = 0.0,
    ) -> None:
        """Overwrite a rectangle. `heights` is a profile at evenly spaced offsets across it."""
        ground = self.scene.ground
        along = get_cell_range(*stations)
        across = get_cell_range(*(self.kerb + self.direction * offset for offset in offsets))
        cell_offsets = self.direction * (get_cell_centres(across) - self.kerb)
        profile = np.interp(cell_offsets, np.linspace(*offsets, len(heights)), heights)
        cells = (across, along) if self.axis else (along, across)
        ground.heights[cells] = profile[:, None] if self.axis else profile
        ground.roughness[cells] = roughness
        ground.class_codes[cells] = class_code

    def create_builder(
        self, class_code: StreetClass, station: float, offset: float, yaw: float = 0.0
    ) -> ObjectBuilder:
        """Return a builder on the ground. At `yaw` 0, x is along the road and y away from it."""
        x, y = self.to_world(station, offset)
        forward = -self.direction if self.axis else self.direction
        ahead_x, ahead_y = self.to_world(station + 0.1 * forward, offset)
        yaw += math.atan2(ahead_y - y, ahead_x - x)
        origin = x, y, sample_ground(self.scene.ground, x, y)[0]
        instance_id = len(self.scene.solids) + 1 if class_code in COUNTABLE_CLASSES else 0
        return ObjectBuilder(self.scene.solids, origin, yaw, class_code, instance_id)

    def add_object(self, model: Model, station: float, offset: float, yaw: float = 0.0) -> None:
        """Add an object, unless its footprint is occupied or it is a fixture on the road."""
        is_fixture = model.class_code not in COUNTABLE_CLASSES
        if is_fixture and self.get_class_code(station, offset) == StreetClass.ROAD:
            return
        position = self.to_world(station, offset)
        if model.radius and not self.scene.reserve_footprint(*position, model.radius):
            return
        builder = self.create_builder(model.class_code, station, offset, yaw)
        model.add_parts(builder, self.scene.rng)

    def add_barrier(
        self,
        class_code: StreetClass,
        add_segment: Callable[[ObjectBuilder, Random, float], None],
        start: tuple[float, float],
        end: tuple[float, float],
    ) -> None:
        """Add a fence or hedge between two (station, offset) positions, in uniform segments."""
        segment_count = math.ceil(math.dist(start, end) / MAX_SEGMENT_LENGTH)
        style_seed = self.scene.rng.getrandbits(32)
        vertices = np.linspace(start, end, segment_count + 1).tolist()
        for first, second in pairwise(vertices):
            if StreetClass.ROAD in (self.get_class_code(*first), self.get_class_code(*second)):
                continue
            middle = (first[0] + second[0]) / 2, (first[1] + second[1]) / 2
            builder = self.create_builder(class_code, *middle)
            first_x, first_y = self.to_world(*first)
            second_x, second_y = self.to_world(*second)
            angle = math.atan2(second_y - first_y, second_x - first_x) - builder.yaw
            builder.yaw += math.remainder(angle, math.pi)  # keeps y pointing away from the road
            length = math.hypot(second_x - first_x, second_y - first_y)
            add_segment(builder, Random(style_seed), length + 0.05)
