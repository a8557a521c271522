"""Trees, shrubs and undergrowth. Lengths are in metres."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.datasets.simulated.airborne.pulses import AirborneClass, PulseGrid, Rectangle
from pointprime.datasets.simulated.airborne.terrain import sample_log_uniform

MAX_CROWN_HITS = 3  # of one pulse


class Foliage(NamedTuple):
    """How the plants of one scene intercept pulses."""

    penetration: float  # the mean depth of a hit below the crown's envelope
    stop_probability: float  # that a hit ends its pulse
    conifer_share: float


def sample_foliage(rng: np.random.Generator) -> Foliage:
    """Return anything from bare branches to a dense evergreen canopy."""
    conifer_share = float(rng.choice([0, rng.random(), 1], p=(0.5, 0.3, 0.2)))
    return Foliage(sample_log_uniform(rng, 0.15, 2.5), rng.uniform(0.25, 0.9), conifer_share)


def add_tree(pulses: PulseGrid, x: float, y: float, height: float, foliage: Foliage) -> None:
    """Add a conical or a lobed crown, whose top is about `height` above the terrain."""
    rng = pulses.rng
    is_conifer = rng.random() < foliage.conifer_share
    radius = 0.6 + height * (rng.uniform(0.08, 0.2) if is_conifer else rng.uniform(0.17, 0.42))
    footprint = pulses.select_pulses(Rectangle(x, y, 2.6 * radius, 2.6 * radius, 0))
    u = footprint.along / radius
    v = footprint.across / radius
    phases = rng.uniform(0, 2 * np.pi, 4)
    lobes = np.sin(4 * u + phases[0] + np.sin(3 * v + phases[1]))
    lobes *= np.sin(4.5 * v + phases[2] + np.sin(2 * u + phases[3]))
    distances = np.hypot(u, v) + 0.2 * lobes
    is_inside = distances < 1
    distances = distances[is_inside].clip(0)
    depth = height * (rng.uniform(0.5, 0.95) if is_conifer else rng.uniform(0.4, 0.85))
    drop = distances if is_conifer else 0.6 * (1 - np.sqrt(1 - np.square(distances)))
    summit = pulses.get_ground_height(x, y) + height
    envelope = summit - depth * (drop + 0.06 * lobes[is_inside])
    # A few hits are on the trunk and on low branches.
    bottoms = summit - np.where(rng.random(len(envelope)) < 0.06, height, depth)
    penetration = foliage.penetration * min(1, 0.2 + height / 10)
    _add_foliage(pulses, footprint.indices[is_inside], envelope, bottoms, penetration, foliage)


def _add_foliage(
    pulses: PulseGrid,
    indices: ndarray,
    envelope: ndarray,
    bottoms: ndarray,
    penetration: float,
    foliage: Foliage,
) -> None:
    heights = envelope
    for hit_index in range(MAX_CROWN_HITS):
        heights = heights - pulses.rng.exponential(penetration * (1 + 2 * hit_index), len(indices))
        is_hit = heights > bottoms
        pulses.add_hits(
            indices[is_hit], heights[is_hit], AirborneClass.VEGETATION, foliage.stop_probability
        )


def add_undergrowth(pulses: PulseGrid, indices: ndarray, heights: ndarray) -> None:
    """Add scrub or a crop, whose envelope is `heights` above the pulses' ground."""
    rng = pulses.rng
    ground = pulses.ground[indices]
    foliage = Foliage(sample_log_uniform(rng, 0.1, 0.6), rng.uniform(0.4, 0.9), 0)
    _add_foliage(pulses, indices, ground + heights, ground, foliage.penetration, foliage)


def add_hedge(pulses: PulseGrid, outline: Rectangle) -> None:
    """Add a hedge with rounded shoulders, from clipped and opaque to wild."""
    rng = pulses.rng
    footprint = pulses.select_pulses(outline)
    wildness = sample_log_uniform(rng, 0.03, 0.5)
    phases = footprint.along * rng.uniform(0.8, 3) + rng.uniform(0, 2 * np.pi)
    profile = 1 - rng.uniform(0.1, 0.5) * (2 * footprint.across / outline.width) ** 4
    heights = sample_log_uniform(rng, 0.9, 5) * profile
    heights += wildness * np.sin(phases + 2 * np.sin(0.37 * phases))
    ground = pulses.ground[footprint.indices]
    foliage = Foliage(wildness + 0.03, rng.uniform(0.6, 0.98), 0)
    _add_foliage(pulses, footprint.indices, ground + heights, ground, foliage.penetration, foliage)
