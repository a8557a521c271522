"""Trees, shrubs and hedges. The builder's class must be vegetation."""

import math
from dataclasses import replace
from random import Random

from pointprime.datasets.simulated.solids import ELLIPSOID, Material, ObjectBuilder, Shape
from pointprime.datasets.simulated.street.classes import StreetClass

BARK = Material(bumpiness=0.04, penetration=0.005)
CONIFER = Shape(radius=1.15, z_weight=0.3, taper_x=0.85, taper_y=0.85)


def sample_log_uniform(rng: Random, low: float, high: float) -> float:
    """Return a value whose logarithm is uniform between those of `low` and `high`."""
    return low * (high / low) ** rng.random()


def add_tree(builder: ObjectBuilder, rng: Random) -> None:
    """Add a conifer or a broadleaf tree, whose trunk may lean or fork."""
    diameter = sample_log_uniform(rng, 0.12, 0.75)
    radius = rng.uniform(0.8, 1.6) + diameter * rng.uniform(2, 5)
    foliage = Material(sample_log_uniform(rng, 0.15, 1.2), rng.uniform(0.4, 1.2), dropout=0.05)
    trunk = replace(builder, class_code=StreetClass.TRUNK)
    if rng.random() < 0.15:
        crown_base = rng.uniform(0.2, 2)
        trunk.add_rod((0, 0, -0.3), (0, 0, crown_base + 0.5), diameter, BARK)
        size = 1.6 * radius, 1.6 * radius, rng.uniform(2.5, 4) * radius
        builder.add_upright(CONIFER, (0, 0, crown_base), size, foliage._replace(penetration=0.2))
        return
    crown_base = rng.uniform(1.3, 3.6)
    fork = rng.gauss(0, 0.1), rng.gauss(0, 0.1), crown_base * rng.uniform(0.6, 1.2)
    trunk.add_rod((0, 0, -0.3), fork, diameter, BARK)
    trunk.add_rod((0, 0, -0.3), (0, 0, 0.25), 1.2 * diameter, BARK)
    for _ in range(rng.randint(1, 3)):
        tip = rng.gauss(fork[0], 0.35), rng.gauss(fork[1], 0.35), crown_base + 1.2
        trunk.add_rod(fork, tip, diameter * rng.uniform(0.5, 0.85), BARK)
    size = 1.7 * radius, 1.7 * radius, rng.uniform(1.6, 2.6) * radius
    builder.add_upright(ELLIPSOID, (0, 0, crown_base), size, foliage)
    for _ in range(rng.randint(3, 6)):
        angle = rng.uniform(0, math.tau)
        distance = radius * rng.uniform(0.4, 0.9)
        height = crown_base + rng.uniform(-0.5, 1.2)
        base = distance * math.cos(angle), distance * math.sin(angle), height
        width = radius * rng.uniform(0.6, 1.2)
        builder.add_upright(ELLIPSOID, base, (width, width, 0.8 * width), foliage)


def add_shrub(builder: ObjectBuilder, rng: Random, max_height: float = 3.5) -> None:
    """Add a shrub of one to four overlapping lobes."""
    height = sample_log_uniform(rng, 0.2 * max_height, max_height)
    width = height * rng.uniform(0.6, 1.3) + 0.4
    penetration = sample_log_uniform(rng, 0.03, 0.3)
    foliage = Material(penetration, rng.uniform(0.05, 0.3) * width, dropout=0.02)
    for _ in range(rng.randint(1, 4)):
        scale = rng.uniform(0.65, 1.1)
        base = rng.gauss(0, width / 4), rng.gauss(0, width / 4), -0.2 * height
        size = scale * width, width * rng.uniform(0.65, 1.1), 1.25 * scale * height
        builder.add_upright(Shape(rng.uniform(1, 1.15)), base, size, foliage)


def add_hedge(builder: ObjectBuilder, rng: Random, length: float) -> None:
    """Add a clipped or an overgrown hedge along x, on the +y side of the origin."""
    height = rng.uniform(0.7, 2.6)
    depth = rng.uniform(0.6, 1.5)
    if rng.random() < 0.55:
        foliage = Material(sample_log_uniform(rng, 0.02, 0.1), rng.uniform(0.04, 0.25))
        shape = Shape(rng.uniform(1.45, 1.7), 1, 0, rng.uniform(0, 0.25))
        builder.add_upright(shape, (0, 0.3 * depth, -0.3), (length, depth, height + 0.3), foliage)
        return
    foliage = Material(sample_log_uniform(rng, 0.04, 0.25), rng.uniform(0.2, 0.6))
    lobe_count = math.ceil(length / rng.uniform(0.7, 1.4))
    for index in range(lobe_count):
        base = length * ((index + 0.5) / lobe_count - 0.5), rng.gauss(0.3 * depth, 0.15), -0.4
        size = (
            rng.uniform(1.5, 2.6),
            depth * rng.uniform(1, 1.6),
            height * rng.uniform(0.9, 1.4) + 0.4,
        )
        builder.add_upright(Shape(1.15), base, size, foliage)


def add_ground_cover(builder: ObjectBuilder, rng: Random, length: float, width: float) -> None:
    """Add a bed of low plants or tall weeds."""
    foliage = Material(rng.uniform(0.1, 0.5), rng.uniform(0.2, 0.7))
    size = length, width, rng.uniform(0.45, 0.95)
    builder.add_upright(Shape(1.35), (0, 0, -0.2), size, foliage)
