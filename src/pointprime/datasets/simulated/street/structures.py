"""Buildings, fences and walls. Each is centred on the builder's origin, and runs along x."""

import math
from random import Random

from pointprime.datasets.simulated.solids import (
    BOX,
    OPAQUE,
    STOREY_HEIGHT,
    Material,
    ObjectBuilder,
    Shape,
)

FOOTING_DEPTH = 0.6  # metres below the origin, so that a slope leaves no gap


def add_building(
    builder: ObjectBuilder, rng: Random, length: float, depth: float, storey_count: int
) -> None:
    """Add a building with windows, a roof, and projections on its -y facade."""
    height = storey_count * STOREY_HEIGHT + rng.uniform(-0.4, 0.8)
    facade = Material(
        bumpiness=rng.uniform(0, 0.06),
        opening_period=rng.uniform(2, 4.5),
        opening_fraction=rng.uniform(0.2, 0.6) if rng.random() < 0.85 else 0,
        window_depth=rng.uniform(0.1, 0.3),
    )
    basement = STOREY_HEIGHT + rng.uniform(-0.3, 0.5)  # the ray caster gives it no windows
    builder.add_upright(BOX, (0, 0, -basement), (length, depth, height + basement), facade)
    overhang = rng.uniform(0.3, 1.3)
    if rng.random() < 0.75:
        roof = rng.choice((Shape(taper_y=0.98), Shape(taper_x=0.98), Shape(2, 1, 0.6, 0.98)))
        size = length + overhang, depth + overhang, rng.uniform(2, 4.5)
        builder.add_upright(roof, (0, 0, height), size, Material(bumpiness=0.04))
    for _ in range(rng.randint(0, 3)):
        x = rng.uniform(-0.4, 0.4) * length
        kind = rng.choice(("bay", "balcony", "steps", "downpipe", "pilaster"))
        if kind == "bay":
            size = rng.uniform(2, 4), rng.uniform(0.6, 3), rng.uniform(2.4, height + 0.1) + basement
            builder.add_upright(BOX, (x, -depth / 2, -basement), size, facade)
        elif kind == "balcony":
            size = rng.uniform(2, 5), rng.uniform(1.5, 3), rng.uniform(0.15, 1.1)
            builder.add_upright(BOX, (x, -depth / 2, rng.uniform(2, 3)), size)
        elif kind == "steps":
            for step in range(rng.randint(1, 4)):
                builder.add_solid(
                    BOX, (x, -depth / 2, 0), (1.6, 2.2 - 0.55 * step, 0.36 * (step + 1))
                )
        else:
            width = 0.11 if kind == "downpipe" else rng.uniform(0.3, 0.7)
            builder.add_upright(BOX, (x, -depth / 2 - 0.04, -0.3), (width, 0.16, height))


def add_garage(builder: ObjectBuilder, rng: Random, width: float, depth: float) -> None:
    """Add a garage or a shed, with a recessed door on its -y facade."""
    height = rng.uniform(2.2, 3)
    builder.add_upright(BOX, (0, 0.1, -1), (width, depth - 0.2, height + 1))
    builder.add_upright(BOX, (0, 0, height - 0.3), (width + 0.1, depth + rng.uniform(0, 0.8), 0.35))
    for side in (-1, 1):
        builder.add_upright(BOX, (side * (width / 2 - 0.15), 0, -1), (0.3, depth, height + 1))


def add_wall(builder: ObjectBuilder, rng: Random, length: float, height: float) -> None:
    """Add a free-standing wall."""
    size = length, rng.uniform(0.15, 0.35), height + FOOTING_DEPTH
    masonry = Material(bumpiness=rng.uniform(0, 0.05))
    builder.add_upright(BOX, (0, 0, -FOOTING_DEPTH), size, masonry)


def _add_posts(
    builder: ObjectBuilder, length: float, spacing: float, width: float, height: float
) -> None:
    panel_count = math.ceil(length / spacing)
    for index in range(panel_count + 1):
        base = length * (index / panel_count - 0.5), 0, -FOOTING_DEPTH
        builder.add_upright(BOX, base, (width, width, height + FOOTING_DEPTH))


def add_fence(builder: ObjectBuilder, rng: Random, length: float) -> None:
    """Add a picket, mesh, rail or board fence, often on a low wall, or a wall alone."""
    kind = rng.choices(("picket", "mesh", "rail", "board", "wall"), (4, 3, 1, 2, 2))[0]
    height = rng.uniform(0.8, 1.5) if rng.random() < 0.7 else rng.uniform(1.5, 2.2)
    if kind == "wall":
        add_wall(builder, rng, length, height * rng.uniform(0.5, 1))
        return
    bottom = 0.05
    post_width = rng.uniform(0.05, 0.12)
    if rng.random() < 0.5:
        bottom = rng.uniform(0.15, 0.6)
        add_wall(builder, rng, length, bottom)
        post_width = rng.choice((post_width, rng.uniform(0.25, 0.42)))
    _add_posts(builder, length, rng.uniform(1.8, 3), post_width, height + rng.uniform(0, 0.15))
    panel = OPAQUE
    if kind == "picket":
        period = rng.uniform(0.09, 0.2)
        panel = Material(opening_period=period, opening_fraction=rng.uniform(0.2, 0.65))
    elif kind == "mesh":
        panel = Material(transparency=rng.uniform(0.5, 0.92))
    if kind != "rail":
        relief = rng.uniform(0, 0.1)
        panel = panel._replace(bumpiness=relief, penetration=relief / 4)
        builder.add_upright(
            BOX, (0, 0, bottom), (length, 0.03 + 1.5 * relief, height - bottom), panel
        )
    rail_count = rng.randint(2, 4) if kind == "rail" else 2
    rail_size = length, 0.05, rng.uniform(0.03, 0.12)
    for index in range(rail_count):
        z = bottom + (height - bottom) * (0.2 + 0.7 * index / (rail_count - 1))
        builder.add_solid(BOX, (0, 0.03, z), rail_size)


def add_guardrail(builder: ObjectBuilder, rng: Random, length: float) -> None:
    """Add a steel crash barrier."""
    _add_posts(builder, length, rng.uniform(2, 4), 0.1, 0.65)
    builder.add_solid(BOX, (0, -0.1, 0.6), (length, 0.1, 0.32), Material(bumpiness=0.06))
