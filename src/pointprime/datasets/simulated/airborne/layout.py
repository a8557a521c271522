"""Random landscapes, from wilderness to dense towns. Lengths are in metres."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.datasets.simulated.airborne import structures, vegetation
from pointprime.datasets.simulated.airborne.pulses import (
    AirborneClass,
    AirborneScan,
    PulseGrid,
    Rectangle,
)
from pointprime.datasets.simulated.airborne.terrain import (
    interpolate_raster,
    sample_log_uniform,
    sample_noise,
    sample_terrain,
)

PULSE_COUNT = 40_000  # of one scene
DENSITY_RANGE = (1, 25)  # pulses per square metre


class LandUse(NamedTuple):
    """A kind of scene. Each pair is a range from which a scene or a building draws."""

    probability: float
    slope: tuple[float, float]
    plot_size: tuple[float, float]
    built_share: tuple[float, float]  # of the plots
    building_share: tuple[float, float]  # of each side of a plot
    building_height: tuple[float, float]
    tree_cover: tuple[float, float]  # the mean number of crowns over a position


LAND_USES = {
    "forest": LandUse(0.24, (0.05, 1.1), (20, 40), (0, 0.01), (0.3, 0.5), (2.5, 5), (0.5, 3.5)),
    "open": LandUse(0.08, (0.05, 1.2), (20, 40), (0, 0.03), (0.2, 0.5), (2.2, 5), (0.01, 0.3)),
    "village": LandUse(0.2, (0.05, 0.6), (15, 35), (0.2, 0.7), (0.25, 0.7), (2.2, 7), (0.1, 1.3)),
    "suburb": LandUse(0.12, (0.01, 0.3), (14, 26), (0.7, 1), (0.45, 0.85), (2.5, 7), (0.05, 0.8)),
    "dense": LandUse(0.14, (0.02, 0.5), (5, 11), (0.8, 1), (0.85, 1.15), (2.4, 9), (0.02, 0.3)),
    "city": LandUse(0.08, (0.01, 0.15), (16, 45), (0.7, 1), (0.6, 1.05), (6, 50), (0.02, 0.4)),
    "industry": LandUse(
        0.14, (0.01, 0.1), (35, 140), (0.6, 1), (0.5, 0.95), (3.5, 14), (0.01, 0.2)
    ),
}


def simulate_airborne(rng: np.random.Generator) -> AirborneScan:
    """Return a scan of a new square scene, of a random kind and density."""
    land_uses = list(LAND_USES.values())
    use = land_uses[rng.choice(len(land_uses), p=[item.probability for item in land_uses])]
    plot_size = sample_log_uniform(rng, *use.plot_size)
    max_density = min(DENSITY_RANGE[1], PULSE_COUNT / (1.2 * plot_size) ** 2)
    density = sample_log_uniform(rng, DENSITY_RANGE[0], max_density)
    side = math.ceil(math.sqrt(PULSE_COUNT / density))
    terrain = sample_terrain(rng, side, sample_log_uniform(rng, *use.slope))
    pulses = PulseGrid(rng, terrain, side, density)
    _add_settlement(pulses, use, plot_size)
    if rng.random() < 0.2:
        structures.add_power_line(
            pulses, rng.uniform(0, side), rng.uniform(0, side), rng.uniform(0, math.pi)
        )
    is_open = pulses.surface_codes == AirborneClass.GROUND
    _add_trees(pulses, sample_log_uniform(rng, *use.tree_cover), is_open)
    is_wild = use.built_share[1] < 0.1
    for _ in range(rng.integers(3) + is_wild):
        _add_scrub(pulses, is_open, is_widespread=is_wild)
    return pulses.collect_returns()


def _iterate_plots(rng: np.random.Generator, side: float, size: float) -> Iterator[Rectangle]:
    """Yield the plots of a rotated grid, with streets between its blocks, that cover the scene."""
    grid = Rectangle(side / 2, side / 2, 0, 0, rng.uniform(0, math.pi))
    plot_count = math.ceil(1.5 * side / size) + 2
    axes = []
    for block_plots in (max(2, round(70 / size)), max(2, round(25 / size))):
        widths = size * rng.uniform(0.7, 1.4, plot_count)
        streets = rng.uniform(4, 14, plot_count) * (np.arange(plot_count) % block_plots == 0)
        centres = (widths + streets).cumsum() - widths / 2
        axes.append(zip(centres - centres.mean() + rng.uniform(0, size), widths))
    columns = list(axes[1])
    for along, length in axes[0]:
        for across, width in columns:
            x, y = grid.get_position(along, across)
            if max(abs(x - grid.x), abs(y - grid.y)) < (side + size) / 2:
                yield Rectangle(x, y, length, width, grid.yaw)


def _add_settlement(pulses: PulseGrid, use: LandUse, plot_size: float) -> None:
    rng = pulses.rng
    built_share = rng.uniform(*use.built_share)
    yaw_deviation = rng.choice([0, 0.05, 0.4])
    for plot in _iterate_plots(rng, pulses.side, plot_size):
        if rng.random() > built_share:
            continue
        width, length = np.sort(rng.uniform(*use.building_share, 2) * plot[2:4])
        position = plot.get_position(*rng.uniform(-0.08, 0.08, 2) * plot_size)
        yaw = plot.yaw + rng.integers(2) * math.pi / 2 + rng.normal(0, yaw_deviation)
        height = sample_log_uniform(rng, *use.building_height)
        structures.add_building(pulses, Rectangle(*position, length, width, yaw), height)
        if plot_size > 12:
            _add_yard(pulses, plot)


def _add_yard(pulses: PulseGrid, plot: Rectangle) -> None:
    """Add hedges, fences, a shed and parked vehicles along the edges of `plot`."""
    rng = pulses.rng
    boundaries = (
        Rectangle(*plot.get_position(0, plot.width / 2), plot.length, 0, plot.yaw),
        Rectangle(*plot.get_position(plot.length / 2, 0), plot.width, 0, plot.yaw + math.pi / 2),
    )
    for boundary in boundaries:
        draw = rng.random()
        if draw < 0.35:
            vegetation.add_hedge(pulses, boundary._replace(width=sample_log_uniform(rng, 0.7, 3.5)))
        elif draw < 0.5:
            structures.add_fence(pulses, boundary._replace(width=rng.uniform(0.15, 0.4)))
        for _ in range(rng.poisson(boundary.length / 25)):
            position = boundary.get_position(rng.uniform(-0.5, 0.5) * boundary.length, 1.8)
            structures.add_vehicle(pulses, *position, plot.yaw + rng.integers(2) * math.pi / 2)
    if rng.random() < 0.3:
        position = plot.get_position(*rng.choice([-0.38, 0.38], 2) * plot[2:4])
        shed = Rectangle(*position, rng.uniform(3, 7), rng.uniform(2.2, 4), plot.yaw)
        structures.add_building(pulses, shed, rng.uniform(2, 2.8))


def _add_trees(pulses: PulseGrid, cover: float, is_open: ndarray) -> None:
    """Plant trees in patches, on the pulses that the mask `is_open` selects."""
    rng = pulses.rng
    foliage = vegetation.sample_foliage(rng)
    canopy_height = sample_log_uniform(rng, 5, 35 if cover > 0.5 else 20)
    patches = sample_noise(rng, pulses.side, rng.uniform(20, 80))
    weights = is_open * np.exp(
        rng.uniform(0, 1.5) * interpolate_raster(patches, pulses.x, pulses.y)
    )
    if not weights.any():
        return
    crown_area = math.pi * (0.6 + (0.25 - 0.12 * foliage.conifer_share) * canopy_height) ** 2
    tree_count = min(rng.poisson(cover * pulses.side**2 / crown_area), 2000)
    for index in rng.choice(len(weights), tree_count, p=weights / weights.sum()):
        is_understorey = rng.random() < 0.3
        share = rng.uniform(0.1, 0.6) if is_understorey else rng.uniform(0.7, 1.25)
        height = max(1, share * canopy_height)
        vegetation.add_tree(pulses, pulses.x[index], pulses.y[index], height, foliage)


def _add_scrub(pulses: PulseGrid, is_open: ndarray, is_widespread: bool) -> None:
    """Add one layer of undergrowth, in patches."""
    rng = pulses.rng
    patches, clumps = (
        interpolate_raster(sample_noise(rng, pulses.side, wavelength), pulses.x, pulses.y)
        for wavelength in (rng.uniform(8, 60), rng.uniform(2, 6))
    )
    threshold = rng.uniform(-1.5, 1) if is_widespread else rng.uniform(0.3, 2)
    shares = (2 * (patches - threshold)).clip(0, 1) * (1 + rng.uniform(0.1, 0.7) * clumps)
    indices = np.flatnonzero(is_open & (shares > 0))
    vegetation.add_undergrowth(pulses, indices, sample_log_uniform(rng, 0.5, 3) * shares[indices])
