"""Scans of streets so simple that a test can learn them in a few steps. Lengths are in metres."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pointprime.datasets.simulated.rays import (
    LidarReturns,
    Scene,
    compute_directions,
    rotate_about_z,
)

# SemanticKITTI's class codes.
CAR = 10
PERSON = 30
ROAD = 40
SIDEWALK = 48
BUILDING = 50
FENCE = 51
VEGETATION = 70
TRUNK = 71
TERRAIN = 72
POLE = 80
CLASS_CODES = {CAR, PERSON, ROAD, SIDEWALK, BUILDING, FENCE, VEGETATION, TRUNK, TERRAIN, POLE}

SENSOR_HEIGHT = 1.73
KERB_HEIGHT = 0.15
MAX_RANGE = 40
RANGE_NOISE = 0.015
GRASS_ROUGHNESS = 0.04


def simulate_street(seed: int, beams: int = 48, columns: int = 900) -> LidarReturns:
    """Simulate one scan of the street of `seed`, in the sensor's frame. The street runs along x.

    `beams` is the number of elevations, and `columns` the number of azimuths.
    """
    rng = np.random.default_rng(seed)
    scene = Scene(rng)
    scene.add_solid("box", ROAD, (0, 0, -1), (4 * MAX_RANGE, 4 * MAX_RANGE, 1))
    for side in (-1, 1):
        # Distances from the centre line: to the kerb, the sidewalk's outer edge and the facades.
        kerb = rng.uniform(4, 6.5)
        verge = kerb + rng.uniform(1.8, 3)
        facade = verge + rng.uniform(3, 7)
        sidewalk_y = side * (kerb + verge) / 2
        scene.add_solid("box", SIDEWALK, (0, sidewalk_y, 0), (99, verge - kerb, KERB_HEIGHT))
        scene.add_solid("box", TERRAIN, (0, side * (verge + 25), 0), (99, 50, 2 * KERB_HEIGHT))
        _add_cars(scene, side * kerb)
        _add_poles(scene, side * kerb)
        _add_pedestrians(scene, side * kerb, side * verge)
        _add_buildings(scene, side * verge, side * facade)
        _add_vegetation(scene, side * verge, side * facade)
    azimuths = np.linspace(0, 2 * np.pi, columns, endpoint=False)
    elevations = np.radians(np.linspace(-24, 8, beams))
    directions = compute_directions(azimuths, elevations[:, None])
    returns = scene.cast_rays((0, 0, SENSOR_HEIGHT), directions, MAX_RANGE, RANGE_NOISE)
    grass_heights = (returns.codes == TERRAIN) * rng.normal(0, GRASS_ROUGHNESS, len(returns.xyz))
    returns.xyz[:, 2] += grass_heights - SENSOR_HEIGHT
    return returns


def _sample_positions(rng: np.random.Generator, min_gap: float, max_gap: float) -> Iterator[float]:
    """Yield x coordinates along the whole street, separated by random gaps."""
    x = rng.uniform(0, max_gap) - MAX_RANGE
    while x < MAX_RANGE:
        yield x
        x += rng.uniform(min_gap, max_gap)


def _add_cars(scene: Scene, kerb_y: float) -> None:
    rng = scene.rng
    for x in _sample_positions(rng, 6, 16):
        length, width, height = rng.uniform((3.8, 1.6, 1.35), (4.8, 1.9, 1.7))
        yaw = rng.normal(0, 0.1)
        instance_id = len(scene.solids)
        position = np.array([x, kerb_y - 1.2 * np.sign(kerb_y), 0])
        body_base = np.add(position, (0, 0, 0.2))
        scene.add_solid("box", CAR, body_base, (length, width, 0.7), yaw, instance_id)
        cabin_base = position + rotate_about_z((-0.06 * length, 0, 0.9), yaw)
        cabin_size = 0.55 * length, 0.9 * width, height - 0.9
        scene.add_solid("box", CAR, cabin_base, cabin_size, yaw, instance_id)


def _add_poles(scene: Scene, kerb_y: float) -> None:
    y = kerb_y + 0.4 * np.sign(kerb_y)
    for x in _sample_positions(scene.rng, 8, 18):
        height = scene.rng.uniform(3, 7)
        scene.add_solid("cylinder", POLE, (x, y, 0), (0.16, 0.16, height))


def _add_pedestrians(scene: Scene, kerb_y: float, verge_y: float) -> None:
    rng = scene.rng
    for x in _sample_positions(rng, 5, 20):
        y = kerb_y + (verge_y - kerb_y) * rng.uniform(0.4, 0.8)
        body_height = rng.uniform(1.25, 1.6)
        yaw = rng.uniform(0, np.pi)
        instance_id = len(scene.solids)
        body_base = x, y, KERB_HEIGHT
        scene.add_solid("cylinder", PERSON, body_base, (0.3, 0.5, body_height), yaw, instance_id)
        head_base = x, y, KERB_HEIGHT + body_height
        scene.add_solid("cylinder", PERSON, head_base, (0.2, 0.2, 0.25), yaw, instance_id)


def _add_buildings(scene: Scene, verge_y: float, facade_y: float) -> None:
    """Add buildings, half of them with a fence along the sidewalk."""
    rng = scene.rng
    for x in _sample_positions(rng, 14, 22):
        length, depth, height = rng.uniform((8, 7, 4), (14, 12, 12))
        y = facade_y + np.sign(verge_y) * (depth / 2 + rng.uniform(0, 2))
        yaw = rng.normal(0, 0.05)
        scene.add_solid("box", BUILDING, (x, y, 0), (length, depth, height), yaw)
        if rng.random() < 0.5:
            fence_height = rng.uniform(0.9, 1.5)
            scene.add_solid("box", FENCE, (x, verge_y, 0), (0.7 * length, 0.08, fence_height))


def _add_vegetation(scene: Scene, verge_y: float, facade_y: float) -> None:
    """Add trees and bushes between the sidewalk and the buildings."""
    rng = scene.rng
    for x in _sample_positions(rng, 4, 10):
        y = verge_y + (facade_y - verge_y) * rng.uniform(0.3, 0.7)
        if rng.random() < 0.6:
            diameter = rng.uniform(0.3, 0.6)
            crown_base = rng.uniform(1.8, 2.8)
            scene.add_solid("cylinder", TRUNK, (x, y, 0), (diameter, diameter, crown_base + 0.5))
            scene.add_solid("foliage", VEGETATION, (x, y, crown_base), rng.uniform(3, 5, 3))
        else:
            bush_size = rng.uniform((1.5, 1.5, 1.2), (4, 2.5, 2.2))
            scene.add_solid("foliage", VEGETATION, (x, y, 0), bush_size)


def write_streets(
    directory: Path, seeds: range, labelled: bool = True, **sensor_options: int
) -> list[Path]:
    """Write a scan for each seed as a SemanticKITTI sequence, and return the scans' paths.

    Args:
        directory: The sequence's directory, which gets `velodyne/*.bin`.
        seeds: One for each scan, and also its file name.
        labelled: Also write `labels/*.label`.
        sensor_options: `beams` and `columns`.
    """
    scan_directory = directory / "velodyne"
    label_directory = directory / "labels"
    scan_directory.mkdir(parents=True, exist_ok=True)
    if labelled:
        label_directory.mkdir(exist_ok=True)
    paths = [scan_directory / f"{seed:06}.bin" for seed in seeds]
    for seed, path in zip(seeds, paths):
        xyz, codes, instances = simulate_street(seed, **sensor_options)
        np.pad(xyz, ((0, 0), (0, 1))).astype("<f4").tofile(path)  # the fourth column is intensity
        if labelled:
            labels = (instances << 16) | codes
            labels.astype("<u4").tofile(label_directory / f"{path.stem}.label")
    return paths
