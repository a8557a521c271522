"""Buildings and other artificial objects. Lengths are in metres."""

import math

import numpy as np
from numpy import ndarray

from pointprime.datasets.simulated.airborne.pulses import (
    AirborneClass,
    Footprint,
    PulseGrid,
    Rectangle,
)
from pointprime.datasets.simulated.airborne.terrain import sample_log_uniform

MIN_EAVES_HEIGHT = 0.6  # above the uphill side of the terrain
EDGE_WIDTH = 0.15  # of the strip of a roof in which a pulse also reaches what is below
ROOF_SHAPES = ("flat", "gable", "hip", "shed", "sawtooth", "barrel")
HOUSE_ROOF_PROBABILITIES = (0.22, 0.36, 0.27, 0.14, 0, 0.01)
HALL_ROOF_PROBABILITIES = (0.6, 0.2, 0.03, 0.05, 0.07, 0.05)
MAX_HOUSE_WIDTH = 16


def add_building(pulses: PulseGrid, outline: Rectangle, height: float) -> None:
    """Add a building whose eaves are `height` above the terrain, with up to three wings."""
    rng = pulses.rng
    eaves_level = pulses.get_ground_height(outline.x, outline.y) + height
    _add_block(pulses, outline, eaves_level)
    for _ in range(rng.choice(4, p=(0.4, 0.35, 0.17, 0.08))):
        along, across = rng.uniform(-0.55, 0.55, 2) * outline[2:4]
        length, width = (rng.uniform(0.3, 0.9, 2) * outline.width).clip(2)
        yaw = outline.yaw + rng.integers(2) * math.pi / 2
        wing = Rectangle(*outline.get_position(along, across), 1.3 * length, width, yaw)
        wing_height = max(2.2, height * rng.uniform(0.4, 1.3))
        _add_block(pulses, wing, eaves_level - height + wing_height)


def _add_block(pulses: PulseGrid, outline: Rectangle, eaves_level: float) -> None:
    rng = pulses.rng
    footprint = pulses.select_pulses(outline)
    if not len(footprint.indices):
        return
    ground = pulses.ground[footprint.indices]
    eaves_level = max(eaves_level, ground.max() + MIN_EAVES_HEIGHT)
    edge_distances = np.minimum(
        outline.length / 2 - abs(footprint.along), outline.width / 2 - abs(footprint.across)
    )
    roof = eaves_level + _sample_roof(rng, outline, footprint, edge_distances)
    is_edge = edge_distances < EDGE_WIDTH
    pulses.add_hits(footprint.indices[is_edge], roof[is_edge], AirborneClass.BUILDING, 0.3)
    # Slanted pulses meet the walls that face the aircraft, one pulse each.
    wall_pulse_count = pulses.density * pulses.obliquity * np.mean(eaves_level - ground) / 2
    strip_width = min(wall_pulse_count / pulses.density, 0.4 + 0.5 / math.sqrt(pulses.density))
    is_wall = (edge_distances < strip_width) & (pulses.y[footprint.indices] > outline.y)
    is_wall &= rng.random(len(roof)) < 0.7
    roof[is_wall] = rng.uniform(ground[is_wall] + 0.3, eaves_level)
    is_solid = is_wall | ~is_edge
    pulses.add_surface(footprint.indices[is_solid], roof[is_solid], AirborneClass.BUILDING)


def _sample_roof(
    rng: np.random.Generator, outline: Rectangle, footprint: Footprint, edge_distances: ndarray
) -> ndarray:
    """Return the roof's height above the eaves, at each pulse of `footprint`."""
    is_hall = outline.width > MAX_HOUSE_WIDTH
    shape = rng.choice(
        ROOF_SHAPES, p=HALL_ROOF_PROBABILITIES if is_hall else HOUSE_ROOF_PROBABILITIES
    )
    pitch = sample_log_uniform(rng, 0.04, 0.35) if is_hall else sample_log_uniform(rng, 0.15, 1.3)
    half_width = outline.width / 2
    across = footprint.across
    match shape:
        case "gable":
            heights = pitch * (half_width - abs(across))
        case "hip":
            heights = pitch * edge_distances
        case "shed":
            heights = min(pitch, 0.3) * (half_width + across)
        case "sawtooth":
            heights = rng.uniform(0.2, 0.5) * (across % rng.uniform(5, 12))
        case "barrel":
            heights = pitch * (half_width - np.square(across) / half_width)
        case _:
            parapet_height = rng.uniform(-0.5, 1.2)
            heights = rng.uniform(0, 0.02) * abs(across)
            heights += max(parapet_height, 0) * (edge_distances < 0.45)
    area = outline.length * outline.width
    for _ in range(min(rng.poisson(area * sample_log_uniform(rng, 0.002, 0.04)), 40)):
        along, across = rng.uniform(-0.45, 0.45, 2) * outline[2:4]
        half_sides = sample_log_uniform(rng, 0.3, 0.3 + half_width / 5) * rng.uniform(1, 2, 2)
        is_covered = abs(footprint.along - along) < half_sides[0]
        is_covered &= abs(footprint.across - across) < half_sides[1]
        if is_covered.any():  # a chimney, a dormer, a tank or a stairwell
            heights[is_covered] = heights[is_covered].max() + sample_log_uniform(rng, 0.2, 2.5)
    return heights


def add_vehicle(pulses: PulseGrid, x: float, y: float, yaw: float) -> None:
    """Add a car, or less often a van or a lorry."""
    rng = pulses.rng
    is_car = rng.random() < 0.9
    size = (4.3, 1.8, 1.5) if is_car else (rng.uniform(5, 12), 2.3, rng.uniform(2.2, 3.6))
    length, width, height = rng.uniform(0.9, 1.1, 3) * size
    footprint = pulses.select_pulses(Rectangle(x, y, length, width, yaw))
    profile = np.interp(footprint.along / length, (-0.5, -0.3, 0.1, 0.25), (0.65, 1, 1, 0.6))
    heights = height * (profile if is_car else 1) * (1 - (1.5 * footprint.across / width) ** 4)
    ground = pulses.ground[footprint.indices]
    pulses.add_surface(footprint.indices, ground + heights, AirborneClass.UNCLASSIFIED)


def add_fence(pulses: PulseGrid, outline: Rectangle) -> None:
    """Add a fence or a free-standing wall."""
    rng = pulses.rng
    indices = pulses.select_pulses(outline).indices
    heights = rng.uniform(0.9, 2.3) * rng.uniform(0.3, 2, len(indices)).clip(max=1)
    pulses.add_hits(indices, pulses.ground[indices] + heights, AirborneClass.UNCLASSIFIED, 0.6)


def add_power_line(pulses: PulseGrid, x: float, y: float, yaw: float) -> None:
    """Add sagging parallel wires across the scene."""
    rng = pulses.rng
    height = sample_log_uniform(rng, 7, 30)
    span = 8 * height
    corridor = Rectangle(x, y, 3 * pulses.side, height / 3, yaw)
    footprint = pulses.select_pulses(corridor)
    wire_spacing = corridor.width / rng.integers(1, 5)
    is_hit = (footprint.across + wire_spacing / 2) % wire_spacing < rng.uniform(0.1, 0.3)
    along = footprint.along[is_hit]
    first, second = (
        pulses.get_ground_height(*corridor.get_position(end, 0)) for end in (-span / 2, span / 2)
    )
    heights = (first + second) / 2 + (second - first) * along / span
    heights += height * (0.8 + 0.8 * np.square((along / span + 0.5) % 1 - 0.5))
    pulses.add_hits(footprint.indices[is_hit], heights, AirborneClass.UNCLASSIFIED, 0.05)
