"""Pedestrians, two-wheelers and their riders, centred on the builder's origin and facing +x."""

from random import Random

from pointprime.datasets.simulated.solids import (
    ELLIPSOID,
    ROUNDED_BOX,
    Material,
    ObjectBuilder,
    Shape,
    Vector,
)

CLOTHING = Material(bumpiness=0.04, penetration=0.008, dropout=0.04)
SPOKES = Material(transparency=0.55)
MACHINERY = Material(bumpiness=0.15, penetration=0.04, dropout=0.15)
TORSO = Shape(radius=1.15, z_weight=0.5)


def _add_upper_body(
    builder: ObjectBuilder, rng: Random, hip: Vector, scale: float, lean: float
) -> Vector:
    """Add a torso, a head and sometimes a backpack, and return the position of the neck."""
    x, _, z = hip
    neck = x + 0.55 * scale * lean, 0, z + 0.58 * scale * (1 - lean * lean / 2)
    centre = (x + neck[0]) / 2, 0, (z + neck[2]) / 2
    size = rng.uniform(0.25, 0.36) * scale, rng.uniform(0.37, 0.48) * scale, 0.72 * scale
    builder.add_solid(TORSO, centre, size, CLOTHING, pitch=lean)
    builder.add_solid(ELLIPSOID, (neck[0] + 0.03, 0, neck[2] + 0.15), (0.22, 0.19, 0.27), CLOTHING)
    if rng.random() < 0.25:
        backpack = centre[0] - 0.2, 0, centre[2] + 0.08
        builder.add_solid(ROUNDED_BOX, backpack, (0.22, 0.32, 0.42), CLOTHING, pitch=lean)
    return neck


def add_pedestrian(builder: ObjectBuilder, rng: Random) -> None:
    """Add a standing or walking adult or child."""
    scale = rng.uniform(0.88, 1.08) if rng.random() < 0.9 else rng.uniform(0.6, 0.85)
    hip_height = 0.9 * scale
    stride = rng.uniform(-0.35, 0.35) * scale
    neck = _add_upper_body(builder, rng, (0, 0, hip_height), scale, rng.uniform(0, 0.15))
    for side in (-1, 1):
        knee = side * stride / 2 + 0.05, side * 0.1, hip_height / 2
        builder.add_rod((0, side * 0.09, hip_height), knee, 0.18 * scale, CLOTHING)
        builder.add_rod(knee, (side * stride, side * 0.11, 0), 0.13 * scale, CLOTHING)
        hand = rng.gauss(-0.6 * side * stride, 0.1), side * 0.28 * scale, 0.85 * scale
        builder.add_rod((neck[0], side * 0.22 * scale, neck[2] - 0.05), hand, 0.1, CLOTHING)
    if rng.random() < 0.2:
        builder.add_solid(ROUNDED_BOX, (0, 0.33, 0.6 * scale), (0.36, 0.16, 0.34), CLOTHING)


def _add_rider(builder: ObjectBuilder, rng: Random, saddle_height: float) -> None:
    neck = _add_upper_body(builder, rng, (-0.22, 0, saddle_height), 1, rng.uniform(0.1, 0.7))
    pedal_offset = rng.uniform(-0.16, 0.16)
    for side in (-1, 1):
        knee = 0.12, side * 0.18, saddle_height - 0.2 + side * pedal_offset
        builder.add_rod((-0.22, side * 0.1, saddle_height), knee, 0.17, CLOTHING)
        builder.add_rod(knee, (-0.05, side * 0.17, 0.28 + side * pedal_offset), 0.12, CLOTHING)
        builder.add_rod((neck[0], side * 0.2, neck[2]), (0.42, side * 0.27, 1.03), 0.1, CLOTHING)


def add_bicycle(builder: ObjectBuilder, rng: Random) -> None:
    """Add a bicycle. Its tubes are thicker than real ones, as a laser beam has a width."""
    tilt = rng.gauss(0, 0.06)
    saddle = -0.24, tilt, rng.uniform(0.85, 1.02)
    stem = 0.38, tilt, rng.uniform(0.95, 1.1)
    crank = -0.08, 0, 0.3
    for x, top in ((-0.54, saddle), (0.54, stem)):
        builder.add_wheel(x, 0, 0.7, 0.06, SPOKES)
        builder.add_rod((x, 0, 0.35), top, 0.06)
    builder.add_rod(crank, saddle, 0.06)
    builder.add_rod(crank, stem, 0.07)
    builder.add_rod((-0.8, tilt, 0.73), (0.38, tilt, 0.8), 0.07)
    builder.add_rod((0.36, tilt - 0.3, stem[2]), (0.4, tilt + 0.3, stem[2]), 0.06)
    builder.add_solid(ELLIPSOID, saddle, (0.3, 0.18, 0.1))
    if rng.random() < 0.35:
        basket = rng.choice((-0.6, 0.6)), tilt, 0.85
        builder.add_solid(ROUNDED_BOX, basket, (0.35, 0.32, 0.25), MACHINERY)


def add_motorcycle(builder: ObjectBuilder, rng: Random) -> None:
    """Add a motorcycle or a scooter."""
    wheelbase = rng.uniform(1.2, 1.55)
    diameter = rng.uniform(0.45, 0.65)
    for end in (-1, 1):
        builder.add_wheel(end * wheelbase / 2, 0, diameter, 0.15, MACHINERY)
    engine_size = 0.8 * wheelbase, rng.uniform(0.35, 0.55), rng.uniform(0.3, 0.65)
    builder.add_upright(ROUNDED_BOX, (0, 0, 0.18), engine_size, MACHINERY)
    builder.add_solid(ROUNDED_BOX, (-0.4, 0, 0.7), (1.05, 0.4, 0.32), MACHINERY)
    fairing_size = 0.45, rng.uniform(0.3, 0.55), rng.uniform(0.5, 0.95)
    builder.add_solid(ELLIPSOID, (0.5, 0, 0.82), fairing_size, MACHINERY, pitch=-0.4)
    builder.add_rod((0.4, -0.36, 1.05), (0.4, 0.36, 1.05), 0.07)
    if rng.random() < 0.35:
        builder.add_solid(ROUNDED_BOX, (-0.85, 0, 1.02), (0.4, 0.45, 0.3))


def add_bicyclist(builder: ObjectBuilder, rng: Random) -> None:
    """Add a bicycle and its rider."""
    add_bicycle(builder, rng)
    _add_rider(builder, rng, rng.uniform(0.92, 1.05))


def add_motorcyclist(builder: ObjectBuilder, rng: Random) -> None:
    """Add a motorcycle and its rider."""
    add_motorcycle(builder, rng)
    _add_rider(builder, rng, rng.uniform(0.8, 0.9))
