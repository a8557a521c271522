"""The points around a suggested point, for the plan and the sections of the labelling page."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import compute_cell_keys
from pointprime.data.grid_index import GridIndex
from pointprime.data.scan import Scan
from pointprime.data.spill import SpillBuffer
from pointprime.data.tiles import MEMORY_BYTES

RADIUS_VOXELS = 30
SECTION_VOXELS = 2  # half the thickness of a section
MAX_READ_POINTS = 200_000
MAX_SECTION_POINTS = 4000  # of both sections
STEPS_PER_RADIUS = 4000  # of the stored offsets, which then reach 8 radii up and down


class Surroundings(NamedTuple):
    """Where a point is, and what is near it."""

    position: ndarray  # (3,) as its file stores it
    # Base64 of (points, 3) little-endian int16 offsets, in steps, from the lowest to the highest:
    plan: str  # the highest point of each column of voxels
    sections: str


def read_positions(scan: Scan, point_indices: ndarray) -> ndarray:
    """Return the stored (points, 3) coordinates at `point_indices`."""
    positions = np.empty((len(point_indices), 3))
    start = 0
    for chunk in scan.file.read_chunks():
        is_in_chunk = (start <= point_indices) & (point_indices < start + len(chunk.xyz))
        positions[is_in_chunk] = chunk.xyz[point_indices[is_in_chunk] - start]
        start += len(chunk.xyz)
    return positions


def read_surroundings(
    scan: Scan, point_indices: Sequence[int], voxel_size: float, spill_directory: Path
) -> list[Surroundings]:
    """Return those of each of the points of `scan` at `point_indices`."""
    radius = RADIUS_VOXELS * voxel_size
    index = GridIndex(scan.read_clouds(), radius / 2, SpillBuffer(spill_directory, MEMORY_BYTES))
    positions = read_positions(scan, np.array(point_indices))
    centres = positions.copy()
    scan.frame.transform_points(centres)
    rng = np.random.default_rng(0)
    surroundings = []
    for position, centre in zip(positions, centres):
        offsets = index.read_nearest(centre, MAX_READ_POINTS, 2 * radius).xyz - centre
        offsets = offsets[(abs(offsets) < [radius, radius, 8 * radius]).all(1)]
        offsets = offsets[offsets[:, 2].argsort()]
        columns = compute_cell_keys(offsets[::-1, :2], voxel_size)
        top_rows = len(offsets) - 1 - np.unique(columns, return_index=True)[1]
        section_rows = np.flatnonzero(abs(offsets[:, :2]).min(1) < SECTION_VOXELS * voxel_size)
        section_rows = rng.permutation(section_rows)[:MAX_SECTION_POINTS]
        steps = np.round(offsets * STEPS_PER_RADIUS / radius).astype("<i2")
        views = (steps[np.sort(rows)].tobytes() for rows in (top_rows, section_rows))
        surroundings.append(Surroundings(position, *(b64encode(view).decode() for view in views)))
    return surroundings
