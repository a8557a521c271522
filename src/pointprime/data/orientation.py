"""The vertical axis of a cloud."""

import numpy as np
import scipy
from numpy import ndarray

from pointprime.data.cloud import count_occupied_cells

# Right-handed rotations, for row vectors, that turn each axis into +z.
UP_ROTATIONS = {
    "z": np.eye(3),
    "-z": np.diag([1.0, -1, -1]),
    "y": np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]),
    "-y": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "x": np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]]),
    "-x": np.array([[0.0, 0, -1], [1, 0, 0], [0, -1, 0]]),
}
MIN_POINTS = 500
MIN_HEIGHT = 8  # metres. The walls of a room can outweigh its floor, so a room is never judged.
GRID_CELLS = 32  # across the cloud, for measuring its area
MIN_AREA_RATIO = 1.5
MIN_NORMAL_RATIO = 3
NEIGHBOUR_COUNT = 10


def find_other_up_axis(sample: ndarray) -> str | None:
    """Return "x" or "y" if (points, 3) coordinates in metres are clearly terrain with that axis up.

    Terrain covers its largest area when seen from above, and most of its surfaces face up. Both
    must hold: a narrow strip of forest has the first property along a horizontal axis.
    """
    if len(sample) < MIN_POINTS or np.ptp(sample[:, 2]) < MIN_HEIGHT:
        return None
    extents = np.diff(np.percentile(sample, [1, 99], axis=0), axis=0)[0]
    if extents[2] < MIN_HEIGHT:
        return None
    cell_size = extents.max() / GRID_CELLS
    areas = [count_occupied_cells(np.delete(sample, axis, 1), cell_size) for axis in range(3)]
    axis = int(np.argmax(areas))
    if areas[axis] < MIN_AREA_RATIO * areas[2]:
        return None
    facing_shares = (abs(_estimate_normals(sample)) > 0.9).mean(0)
    return "xy"[axis] if facing_shares[axis] > MIN_NORMAL_RATIO * facing_shares[2] else None


def _estimate_normals(xyz: ndarray) -> ndarray:
    neighbours = xyz[scipy.spatial.KDTree(xyz).query(xyz, NEIGHBOUR_COUNT)[1]]
    neighbours -= neighbours.mean(1, keepdims=True)
    return np.linalg.eigh(neighbours.mT @ neighbours).eigenvectors[:, :, 0]
