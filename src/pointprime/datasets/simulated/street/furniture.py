"""Street furniture, standing on the builder's origin."""

import math
from dataclasses import replace
from random import Random

from pointprime.datasets.simulated.solids import BOX, CYLINDER, ROUNDED_BOX, ObjectBuilder, Shape
from pointprime.datasets.simulated.street.classes import StreetClass


def _add_post(builder: ObjectBuilder, diameter: float, height: float, y: float = 0) -> None:
    builder.add_upright(CYLINDER, (0, y, -0.3), (diameter, diameter, height + 0.3))


def _add_sign_plate(builder: ObjectBuilder, rng: Random, top: float) -> float:
    """Add a round, triangular or rectangular plate that faces x, and return its height."""
    plate = replace(builder, class_code=StreetClass.TRAFFIC_SIGN)
    width = rng.uniform(0.45, 0.9)
    kind = rng.choice(("round", "triangular", "rectangular"))
    height = rng.uniform(0.2, 0.9) if kind == "rectangular" else width
    z = top - height / 2
    if kind == "round":
        plate.add_rod((0.04, 0, z), (0.08, 0, z), width)
    else:
        shape = Shape(taper_y=0.95) if kind == "triangular" else BOX
        plate.add_solid(shape, (0.06, 0, z), (0.04, width, height))
    return height


def add_street_lamp(builder: ObjectBuilder, rng: Random) -> None:
    """Add a lamp post or a utility pole, which sometimes carries a sign."""
    height = rng.uniform(3.5, 9)
    diameter = rng.uniform(0.09, 0.24)
    _add_post(builder, diameter, height)
    _add_post(builder, diameter * rng.uniform(1, 1.4), rng.uniform(0.6, 1.4))
    tip = 0, -rng.uniform(0.1, 1.8), height + 0.2
    builder.add_rod((0, 0, height), tip, 0.08)
    builder.add_solid(ROUNDED_BOX, tip, (0.3, 0.6, 0.2))
    if rng.random() < 0.2:
        _add_sign_plate(builder, rng, rng.uniform(2.4, 3.2))


def add_sign_post(builder: ObjectBuilder, rng: Random) -> None:
    """Add a post with up to three plates, or a large board on two posts."""
    top = rng.uniform(2.2, 3.3) if rng.random() < 0.8 else rng.uniform(1.2, 2)
    if rng.random() < 0.12:
        width = rng.uniform(1, 2.5)
        for side in (-1, 1):
            _add_post(builder, 0.09, top, side * 0.35 * width)
        board = replace(builder, class_code=StreetClass.TRAFFIC_SIGN)
        board.add_solid(BOX, (0.07, 0, top), (0.04, width, rng.uniform(0.6, 1.6)))
        return
    _add_post(builder, rng.uniform(0.07, 0.11), top)
    for _ in range(rng.choice((1, 1, 2, 3))):
        if top > 1.1:
            top -= _add_sign_plate(builder, rng, top) + 0.03
        builder = replace(builder, yaw=builder.yaw + rng.choice((0, 0, math.pi / 2)))


def add_bollard(builder: ObjectBuilder, rng: Random) -> None:
    """Add a bollard or a delineator post."""
    _add_post(builder, rng.uniform(0.08, 0.16), rng.uniform(0.7, 1.2))


def add_clutter(builder: ObjectBuilder, rng: Random) -> None:
    """Add a wheelie bin, a cabinet, a bench or an advertising column."""
    kind = rng.choices(("bin", "cabinet", "bench", "column"), (5, 4, 1, 0.5))[0]
    if kind == "bin":
        for index in range(rng.randint(1, 3)):
            builder.add_upright(Shape(1.65), (0.68 * index, 0, 0.03), (0.58, 0.7, 1.05))
    elif kind == "cabinet":
        size = rng.uniform(0.5, 1.6), rng.uniform(0.3, 0.6), rng.uniform(0.8, 1.6)
        builder.add_upright(BOX, (0, 0, -0.1), size)
    elif kind == "bench":
        builder.add_upright(BOX, (0, 0, 0.4), (1.7, 0.45, 0.06))
        builder.add_upright(BOX, (0, 0.25, 0.55), (1.7, 0.05, 0.3))
        for x in (-0.7, 0.7):
            builder.add_upright(BOX, (x, 0, 0), (0.08, 0.45, 0.4))
    else:
        _add_post(builder, rng.uniform(1, 1.4), rng.uniform(2.6, 3.5))
