"""Simulated furnished rooms, each scanned from several positions. Lengths are in metres."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from pointprime.datasets.simulated.rays import (
    LidarReturns,
    Scene,
    compute_directions,
    rotate_about_z,
)
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import get_box_path, write_boxes
from pointprime.ops.boxes import compute_box_iou

WALL = 1  # class codes; those of the furniture follow, in the order of `FURNITURE`
FLOOR = 2
WALL_HEIGHT = 2.5
FURNITURE_CLEARANCE = 0.15
POSITION_ATTEMPTS = 20
SCAN_COUNT = 3
SENSOR_HEIGHT = 2.1
MAX_RANGE = 12
RANGE_NOISE = 0.005

# A cuboid's (x min, x max, y min, y max, z min, z max), as fractions of its object's size.
Part = tuple[float, float, float, float, float, float]


class FurnitureModel(NamedTuple):
    """One class of furniture, made of cuboids. It faces +x."""

    mean_size: tuple[float, float, float]
    max_count: int  # in one room
    parts: list[Part]


def _make_legs(thickness: float, height: float) -> list[Part]:
    corners = 0, 1 - thickness
    return [(x, x + thickness, y, y + thickness, 0, height) for x in corners for y in corners]


def _make_bookshelf_parts() -> list[Part]:
    boards: list[Part] = [(0, 1, 0, 1, z, z + 0.02) for z in (0, 0.245, 0.49, 0.735, 0.98)]
    return [*boards, (0, 0.1, 0, 1, 0, 1), (0, 1, 0, 0.03, 0, 1), (0, 1, 0.97, 1, 0, 1)]


FURNITURE = {
    "bed": FurnitureModel((2.1, 1.5, 1.0), 1, [(0, 1, 0, 1, 0.1, 0.5), (0, 0.05, 0, 1, 0, 1)]),
    "sofa": FurnitureModel(
        (0.9, 1.9, 0.85),
        2,
        [
            (0, 1, 0, 1, 0, 0.5),
            (0, 0.25, 0, 1, 0, 1),
            (0, 1, 0, 0.1, 0, 0.7),
            (0, 1, 0.9, 1, 0, 0.7),
        ],
    ),
    "table": FurnitureModel((0.85, 1.4, 0.75), 2, [(0, 1, 0, 1, 0.93, 1), *_make_legs(0.06, 1)]),
    "bookshelf": FurnitureModel((0.4, 1.1, 1.8), 2, _make_bookshelf_parts()),
    "cabinet": FurnitureModel((0.55, 0.9, 1.0), 2, [(0, 1, 0, 1, 0, 1)]),
    "chair": FurnitureModel(
        (0.5, 0.5, 0.9),
        4,
        [(0, 1, 0, 1, 0.45, 0.52), (0, 0.1, 0, 1, 0.5, 1), *_make_legs(0.1, 0.5)],
    ),
}


def simulate_room(seed: int, rays: int = 12_000) -> tuple[LidarReturns, Boxes]:
    """Simulate the room of `seed`, and return its points and the boxes of its furniture.

    `rays` is the number of rays from each of the `SCAN_COUNT` sensor positions.
    """
    rng = np.random.default_rng(seed)
    scene = Scene(rng)
    room_size = rng.uniform(4.5, 7, 2)
    _add_floor_and_walls(scene, room_size)
    boxes, labels = _add_furniture(scene, room_size)
    scans = []
    for _ in range(SCAN_COUNT):
        azimuths = rng.uniform(0, 2 * np.pi, rays)
        elevations = rng.uniform(-1.1, 0.1, rays)
        directions = compute_directions(azimuths, elevations)
        x, y = rng.uniform(-0.35, 0.35, 2) * room_size
        scans.append(scene.cast_rays((x, y, SENSOR_HEIGHT), directions, MAX_RANGE, RANGE_NOISE))
    returns = LidarReturns(*map(np.concatenate, zip(*scans)))
    noise_margin = np.array([0, 0, 0, 1, 1, 1, 0]) * 4 * RANGE_NOISE  # so boxes hold their points
    return returns, Boxes.from_arrays(np.reshape(boxes, (-1, 7)) + noise_margin, labels)


def _add_floor_and_walls(scene: Scene, room_size: ndarray) -> None:
    scene.add_solid("box", FLOOR, (0, 0, -0.1), (*room_size, 0.1))
    for axis, side in np.ndindex(2, 2):
        is_normal_axis = np.arange(2) == axis
        position = is_normal_axis * room_size * (side - 0.5)
        size = np.where(is_normal_axis, 0.05, room_size)
        scene.add_solid("box", WALL, (*position, 0), (*size, WALL_HEIGHT))


def _add_furniture(scene: Scene, room_size: ndarray) -> tuple[list[ndarray], list[str]]:
    """Add random furniture, and return each object's (7,) box and class name."""
    rng = scene.rng
    boxes: list[ndarray] = []
    labels = []
    for class_code, (name, model) in enumerate(FURNITURE.items(), FLOOR + 1):
        for _ in range(rng.integers(model.max_count + 1)):
            size = np.array(model.mean_size) * rng.uniform(0.85, 1.15, 3)
            box = _sample_free_box(rng, room_size, size, boxes)
            if box is None:
                continue
            boxes.append(box)
            labels.append(name)
            yaw = box[6]
            for part in model.parts:
                low, high = np.reshape(part, (3, 2)).T
                relative_base = np.array([*(low + high)[:2] / 2, low[2]]) - 0.5
                base = box[:3] + rotate_about_z(relative_base * size, yaw)
                scene.add_solid("box", class_code, base, (high - low) * size, yaw, len(boxes))
    return boxes, labels


def _sample_free_box(
    rng: np.random.Generator, room_size: ndarray, size: ndarray, existing_boxes: list[ndarray]
) -> ndarray | None:
    """Return a (7,) box of `size` on the floor, clear of the others, or None if none is found."""
    clearance = np.array([0, 0, 0, 2, 2, 0, 0]) * FURNITURE_CLEARANCE
    obstacles = torch.from_numpy(np.reshape(existing_boxes, (-1, 7)) + clearance)
    for _ in range(POSITION_ATTEMPTS):
        centre = rng.uniform(-0.5, 0.5, 2) * (room_size - np.hypot(*size[:2]))
        yaw = rng.uniform(-np.pi, np.pi)
        box = np.array([*centre, size[2] / 2, *size, yaw])
        if not (compute_box_iou(torch.from_numpy(box), obstacles) > 1e-9).any():
            return box
    return None


def write_rooms(directory: Path, seeds: range, rays: int = 12_000) -> list[Path]:
    """Write the room of each seed to `directory`, and return the paths of the point files.

    Each is an NPZ file of `xyz` and `label`, with its box file next to it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"room{seed:04}.npz" for seed in seeds]
    for seed, path in zip(seeds, paths):
        returns, boxes = simulate_room(seed, rays)
        np.savez(path, xyz=returns.xyz.astype(np.float32), label=returns.codes.astype(np.uint8))
        write_boxes(get_box_path(path), boxes)
    return paths
