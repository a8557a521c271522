"""Motor vehicles. Each function adds one, centred on the builder's origin and facing +x."""

from random import Random

from pointprime.datasets.simulated.solids import BOX, ROUNDED_BOX, Material, ObjectBuilder, Shape

TYRE = Material(dropout=0.15, bumpiness=0.05)
# Ranges of length and height in metres, and of the cabin's rear and front as fractions of length.
CAR_BODY_STYLES = (
    ((3.4, 4.3), (1.4, 1.55), (-0.49, -0.45), (0.24, 0.32)),  # hatchback
    ((4.3, 4.9), (1.36, 1.48), (-0.38, -0.32), (0.2, 0.26)),  # saloon
    ((4.3, 4.9), (1.42, 1.55), (-0.49, -0.46), (0.2, 0.26)),  # estate
    ((4.1, 4.9), (1.6, 1.9), (-0.5, -0.47), (0.22, 0.36)),  # SUV or minivan
)


def _sample_paint(rng: Random) -> Material:
    """Dark paint absorbs many rays."""
    dropout = rng.uniform(0.2, 0.6) if rng.random() < 0.25 else rng.uniform(0, 0.1)
    return Material(dropout=dropout, bumpiness=rng.uniform(0.02, 0.09), penetration=0.008)


def _sample_glass(rng: Random) -> Material:
    return Material(transparency=rng.uniform(0.45, 0.9), dropout=rng.uniform(0.2, 0.7))


def _add_axles(
    builder: ObjectBuilder, positions: tuple[float, ...], width: float, diameter: float
) -> None:
    for x in positions:
        for side in (-1, 1):
            builder.add_wheel(x, side * (width / 2 - 0.13), diameter, 0.24, TYRE)


def add_car(builder: ObjectBuilder, rng: Random) -> None:
    """Add a passenger car, whose seats can be seen through its windows."""
    length, height, rear, front = (rng.uniform(*bounds) for bounds in rng.choice(CAR_BODY_STYLES))
    rear *= length
    front *= length
    width = rng.uniform(1.62, 1.9)
    sill = rng.uniform(0.17, 0.28)
    waist = height * rng.uniform(0.6, 0.68)
    paint = _sample_paint(rng)
    body = Shape(rng.uniform(1.2, 1.32), 0.25, 0.02, 0.04)
    builder.add_upright(body, (0, 0, sill), (length, width, 0.8 * waist - sill), paint)
    shoulder = Shape(1.3, 0.3, rng.uniform(0.05, 0.14), 0.08)
    shoulder_size = 0.94 * length, 0.97 * width, 0.28 * waist
    builder.add_upright(shoulder, (-0.025 * length, 0, 0.74 * waist), shoulder_size, paint)
    _add_axles(builder, (-0.3 * length, 0.31 * length), width, rng.uniform(0.58, 0.72))

    cabin = Shape(1.35, 0.1, rng.uniform(0.3, 0.48), rng.uniform(0.18, 0.28))
    middle = (rear + front) / 2
    cabin_size = front - rear, 0.9 * width, height - waist
    builder.add_upright(cabin, (middle, 0, waist), cabin_size, _sample_glass(rng))
    roof_length = cabin_size[0] * (1 - cabin.taper_x)
    roof_width = cabin_size[1] * (1 - cabin.taper_y)
    roof_size = 1.1 * roof_length, 1.08 * roof_width, 0.12
    builder.add_solid(Shape(1.3, 0.8), (middle, 0, height - 0.04), roof_size, paint)
    for side in (-1, 1):
        for end, diameter in ((-1, rng.uniform(0.1, 0.25)), (-0.1, 0.11), (1, 0.09)):
            bottom = middle + end * 0.47 * cabin_size[0], side * 0.42 * width, waist
            top = middle + end * roof_length / 2, side * 0.47 * roof_width, height - 0.05
            builder.add_rod(bottom, top, diameter, paint)
        mirror = front - 0.45, side * (width / 2 + 0.04), waist + 0.05
        builder.add_solid(ROUNDED_BOX, mirror, (0.12, 0.2, 0.13), paint)
        for x in (front - 1.4, front - 2.2):
            seat_size = 0.2, 0.45, height - waist - 0.15
            builder.add_upright(Shape(1.4, 1, 0, 0.6), (x, side * 0.36, waist), seat_size, TYRE)


def _add_cab(
    builder: ObjectBuilder, rng: Random, front: float, width: float, height: float, bonnet: float
) -> None:
    """Add a driver's cab of length 1.6 m behind a bonnet whose tip is at x = `front`."""
    paint = _sample_paint(rng)
    waist = 0.55 * height
    lower_size = 1.6 + bonnet, width, waist - 0.3
    builder.add_upright(Shape(1.5, 0.7), (front - lower_size[0] / 2, 0, 0.3), lower_size, paint)
    x = front - bonnet - 0.8
    glazing = Shape(1.4, 0.1, 0.1 + 0.4 * bonnet, 0.1)
    builder.add_upright(glazing, (x, 0, waist), (1.6, width, 0.35 * height), _sample_glass(rng))
    builder.add_upright(ROUNDED_BOX, (x - 0.2, 0, 0.85 * height), (1.3, 0.92 * width, 0.3), paint)
    builder.add_upright(BOX, (x - 0.65, 0, waist), (0.3, 0.95 * width, 0.4 * height), paint)
    for side in (-1, 1):
        top = x + 0.7 - 0.4 * bonnet, side * 0.44 * width, 0.9 * height
        builder.add_rod((x + 0.75, side * 0.46 * width, waist), top, 0.11, paint)


def add_van(builder: ObjectBuilder, rng: Random) -> None:
    """Add a panel van or a camper."""
    length = rng.uniform(4.8, 6.3)
    width = rng.uniform(1.85, 2.1)
    height = rng.uniform(1.95, 2.7)
    bonnet = rng.uniform(0.5, 0.9)
    _add_cab(builder, rng, length / 2, width, min(height, 2.2), bonnet)
    cargo_size = length - bonnet - 1.3, width, height - 0.3
    base = (cargo_size[0] - length) / 2, 0, 0.3
    builder.add_upright(Shape(1.6, 0.8, 0.02, 0.1), base, cargo_size, _sample_paint(rng))
    _add_axles(builder, (-0.28 * length, 0.33 * length), width, 0.7)


def add_truck(builder: ObjectBuilder, rng: Random) -> None:
    """Add a box truck or a flatbed truck."""
    length = rng.uniform(5.8, 9.5)
    width = rng.uniform(2.1, 2.5)
    _add_cab(builder, rng, length / 2, width, rng.uniform(2.3, 3.1), rng.uniform(0, 0.5))
    cargo_height = rng.uniform(1.9, 2.7) if rng.random() < 0.7 else rng.uniform(0.4, 1)
    base = -1.05, 0, rng.uniform(0.85, 1.15)
    builder.add_upright(BOX, base, (length - 2.1, width, cargo_height), _sample_paint(rng))
    chassis = Material(bumpiness=0.5, dropout=0.2)
    builder.add_upright(BOX, (0, 0, 0.4), (0.92 * length, 0.8 * width, 0.7), chassis)
    _add_axles(builder, (-0.27 * length, length / 2 - 1.2), width, rng.uniform(0.8, 1.05))


def add_bus(builder: ObjectBuilder, rng: Random) -> None:
    """Add a single-deck bus."""
    length = rng.uniform(8, 12)
    paint = _sample_paint(rng)
    builder.add_upright(Shape(1.4, 0.05), (0, 0, 0.3), (length, 2.5, 1.1), paint)
    builder.add_upright(BOX, (0, 0, 1.4), (length - 0.1, 2.45, 1.1), _sample_glass(rng))
    pillars = paint._replace(opening_period=1.4, opening_fraction=0.85)
    builder.add_upright(BOX, (0, 0, 1.4), (length, 2.5, 1.1), pillars)
    builder.add_upright(Shape(1.5, 0.4), (0, 0, 2.5), (length, 2.5, 0.55), paint)
    _add_axles(builder, (-0.25 * length, 0.3 * length), 2.5, 1)


def add_trailer(builder: ObjectBuilder, rng: Random) -> None:
    """Add a caravan or a small cargo trailer."""
    is_caravan = rng.random() < 0.5
    length = rng.uniform(3.5, 5.2) if is_caravan else rng.uniform(2, 3.2)
    width = rng.uniform(2, 2.3) if is_caravan else rng.uniform(1.3, 1.8)
    height = rng.uniform(1.9, 2.2) if is_caravan else rng.uniform(0.4, 1.5)
    shape = Shape(1.55, 1, 0.08) if is_caravan else BOX
    builder.add_upright(shape, (0, 0, 0.45), (length, width, height), _sample_paint(rng))
    builder.add_rod((length / 2, 0, 0.45), (length / 2 + 1.1, 0, 0.45), 0.14)
    builder.add_rod((length / 2 + 0.8, 0, 0), (length / 2 + 0.8, 0, 0.7), 0.08)
    _add_axles(builder, (0,), width + 0.2, 0.6)
