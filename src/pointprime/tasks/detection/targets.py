"""Ground-truth boxes: read from a file or fitted to instances, and converted to metres."""

from collections import defaultdict

import numpy as np
import scipy
import torch
from numpy import ndarray

from pointprime.data.frames import Frame
from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.datasets.registry import SCHEMES
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import get_box_path, read_boxes
from pointprime.io.field_names import find_field
from pointprime.ops.boxes import count_points_inside, transform_boxes

MIN_BOX_POINTS = 5  # of an instance that gets a box, and of a detection that is kept
CANDIDATE_YAWS = np.radians(np.arange(0, 90, 1.0))
YAW_SAMPLE_SIZE = 2000  # points of an instance, from which its yaw is estimated
MIN_SIDE_RATIO = 0.01  # of a box's shortest side to its longest, for a flat instance
CELLS_PER_GAP = 8  # the resolution at which an instance is split into components


def has_box_file(scan: Scan) -> bool:
    """Return whether a box file lies beside `scan`."""
    return get_box_path(scan.path).exists()


def read_true_boxes(scan: Scan, field: str, classes: Classes) -> Boxes:
    """Return the boxes of `scan` in metres: from its box file, its dataset, or its instances.

    An instance's class is its code in `field`, as `classes` merges or ignores it.
    """
    check_box_units(scan)
    boxes = _read_box_file(scan) if has_box_file(scan) else scan.file.read_dataset_boxes()
    if boxes is not None:
        return boxes._replace(values=_convert_to_metres(boxes.values, scan.frame))
    if instance_field := find_field("instance", scan.file.fields):
        return _fit_instance_boxes(scan, instance_field, field, classes)
    raise scan.file.make_error(
        f"has no boxes. Put {get_box_path(scan.path).name} beside it, with only a header if it "
        "holds no object, or give its points a field named instance."
    )


def select_known_boxes(boxes: Boxes, classes: Classes) -> tuple[ndarray, list[int | str]]:
    """Return the (boxes, 7) values and the classes of the boxes that are not ignored."""
    codes = list(map(classes.get_box_class, boxes.labels))
    is_kept = np.array([code is not None for code in codes], bool)
    return boxes.values[is_kept], [code for code in codes if code is not None]


def count_points_in_boxes(scan: Scan, values: ndarray) -> torch.Tensor:
    """Return how many points of `scan` lie in each of the (boxes, 7) `values`, in metres."""
    counts = torch.zeros(len(values), dtype=torch.int64)
    for cloud in scan.read_clouds() if len(values) else ():
        counts += count_points_inside(torch.from_numpy(cloud.xyz), torch.from_numpy(values))
    return counts


def check_box_units(scan: Scan) -> None:
    """Refuse a file in degrees."""
    if not scan.conventions.horizontal.metres:
        raise scan.file.make_error(
            "is in degrees, in which a box has no size. "
            "Reproject it to a map projection such as UTM."
        )


def _read_box_file(scan: Scan) -> Boxes:
    lengths = np.linalg.norm(scan.frame.matrix, axis=1)  # true metres per unit
    return read_boxes(
        get_box_path(scan.path), horizontal_metres=lengths[0], vertical_metres=lengths[2]
    )


def _convert_to_metres(values: ndarray, frame: Frame) -> ndarray:
    """In a file, a box's centre is in the file's axes, and its height and yaw use the up axis."""
    upright = np.c_[values[:, :3] @ frame.up_rotation, values[:, 3:]]
    transformed = transform_boxes(torch.from_numpy(upright), torch.from_numpy(frame.matrix)).numpy()
    transformed[:, :3] += frame.shift
    return transformed


def convert_to_file_coordinates(scan: Scan, values: ndarray) -> ndarray:
    """Return (boxes, 7) values in metres as they are written beside the file."""
    frame = scan.frame
    shifted = torch.from_numpy(values - np.append(frame.shift, np.zeros(4)))
    transformed = transform_boxes(shifted, torch.from_numpy(np.linalg.inv(frame.matrix))).numpy()
    transformed[:, :3] = transformed[:, :3] @ frame.up_rotation.T
    return transformed


def _fit_instance_boxes(scan: Scan, instance_field: str, field: str, classes: Classes) -> Boxes:
    """Fit a box to each instance id above zero. Two classes may use the same id."""
    chunks_by_instance = defaultdict(list)
    for cloud in scan.read_clouds([instance_field], field):
        cloud = cloud.take((cloud.values[:, 0] > 0) & np.isfinite(cloud.codes))
        if not len(cloud):
            continue
        cloud = cloud.take(np.lexsort((cloud.codes, cloud.values[:, 0])))
        starts = np.flatnonzero(np.diff(cloud.rows[:, 3:], axis=0).any(1)) + 1
        for rows in np.split(cloud.rows, starts):
            file_code, instance_id = rows[0, 3:]
            code = classes.get_point_class(file_code)
            if code is not None:
                chunks_by_instance[code, instance_id].append(rows[:, :3])
    gap = SCHEMES[scan.file.label_scheme or "asprs"].instance_gap
    values = []
    codes = []
    for (code, _), chunks in chunks_by_instance.items():
        for xyz in _split_components(np.concatenate(chunks), gap):
            if len(xyz) >= MIN_BOX_POINTS:
                values.append(fit_box(xyz, scan.file.has_axis_aligned_boxes))
                codes.append(code)
    return Boxes.from_arrays(values, codes)


def _split_components(xyz: ndarray, gap: float | None) -> list[ndarray]:
    """Split points into connected components that are over `gap` metres apart in x and y."""
    if not gap:
        return [xyz]
    point_cells = np.floor(CELLS_PER_GAP * xyz[:, :2] / gap)
    cells, cell_indices = np.unique(point_cells, return_inverse=True, axis=0)
    tree = scipy.spatial.KDTree(cells)
    adjacency = tree.sparse_distance_matrix(tree, CELLS_PER_GAP)
    count, components = scipy.sparse.csgraph.connected_components(adjacency, directed=False)
    return [xyz[components[cell_indices.ravel()] == index] for index in range(count)]


def _estimate_yaw(xy: ndarray) -> float:
    """Return the direction of the longer side of the rectangle whose edges fit `xy` best.

    A scanner sees two sides of a car, and the rectangle of least area would follow their diagonal.
    """
    axis_angles = (CANDIDATE_YAWS, CANDIDATE_YAWS + np.pi / 2)
    # (2 axes, points, yaws)
    projections = np.stack([xy @ [np.cos(angles), np.sin(angles)] for angles in axis_angles])
    edge_distances = np.minimum(
        projections - projections.min(1, keepdims=True),
        projections.max(1, keepdims=True) - projections,
    )
    best_index = edge_distances.min(0).mean(0).argmin()
    longer_axis = np.ptp(projections[:, :, best_index], axis=1).argmax()
    return CANDIDATE_YAWS[best_index] - np.pi / 2 * longer_axis


def fit_box(xyz: ndarray, is_axis_aligned: bool = False) -> list[float]:
    """Return the centre, size and yaw in radians of a box around the (points, 3) `xyz`."""
    origin = xyz[0]
    xyz = xyz - origin
    yaw = 0.0 if is_axis_aligned else _estimate_yaw(xyz[:: 1 + len(xyz) // YAW_SAMPLE_SIZE, :2])
    axes = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    local_xyz = xyz @ axes
    low = local_xyz.min(0)
    high = local_xyz.max(0)
    size = np.maximum(high - low, max(MIN_SIDE_RATIO * (high - low).max(), 1e-3))
    return [*(origin + axes @ (low + high) / 2), *size, yaw]
