"""Geometry of upright 3D boxes.

A box is seven numbers: its centre (x, y, z), its full size (length, width, height), and its yaw in
radians, anticlockwise about +z.
"""

import numpy as np
import scipy
import torch
from torch import Tensor

_UNIT_SQUARE = torch.tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]]) / 2
# A fraction of a box's size, so that a tight box contains its outermost points despite rounding.
CONTAINMENT_TOLERANCE = 1e-4
_IOU_CHUNK_SIZE = 1 << 16  # box pairs whose IoU is computed at once, which bounds memory


def rotate_xy(xy: Tensor, yaw: Tensor) -> Tensor:
    """Rotate (..., 2) points anticlockwise about the origin by (...) `yaw`, in radians."""
    x, y = xy.unbind(-1)
    cos = yaw.cos()
    sin = yaw.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def compute_footprints(boxes: Tensor) -> Tensor:
    """Return the (..., 4, 2) bird's-eye-view corners of (..., 7) `boxes`, anticlockwise."""
    boxes = boxes[..., None, :]
    return boxes[..., :2] + rotate_xy(_UNIT_SQUARE.to(boxes) * boxes[..., 3:5], boxes[..., 6])


def is_inside_box(xyz: Tensor, boxes: Tensor) -> Tensor:
    """Return whether (..., 3) points lie in (..., 7) `boxes`. Leading axes broadcast."""
    offsets = xyz - boxes[..., :3]
    half_sizes = boxes[..., 3:6] * (0.5 + CONTAINMENT_TOLERANCE)
    local_xy = rotate_xy(offsets[..., :2], -boxes[..., 6])
    within_length, within_width = (local_xy.abs() <= half_sizes[..., :2]).unbind(-1)
    return within_length & within_width & (offsets[..., 2].abs() <= half_sizes[..., 2])


def count_points_inside(xyz: Tensor, boxes: Tensor) -> Tensor:
    """Count the (points, 3) `xyz` in each of (boxes, 7) `boxes`, and return (boxes,) counts."""
    sorted_x, order = xyz[:, 0].sort()
    xyz = xyz[order]
    radii = boxes[:, 3:5].norm(dim=1) * (0.5 + CONTAINMENT_TOLERANCE)
    x_bounds = boxes[:, :1] + radii[:, None] * boxes.new_tensor([-1, 1])
    index_ranges = torch.searchsorted(sorted_x, x_bounds).tolist()
    counts = [
        int(is_inside_box(xyz[start:stop], box).sum())
        for box, (start, stop) in zip(boxes, index_ranges)
    ]
    return order.new_tensor(counts)


def compute_box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the exact float64 3D intersection over union of (..., 7) boxes, which broadcast."""
    a, b = torch.broadcast_tensors(a.double(), b.double())
    z_overlap = (a[..., 5] + b[..., 5]) / 2 - (a[..., 2] - b[..., 2]).abs()
    z_overlap = z_overlap.clamp(min=0).minimum(a[..., 5].minimum(b[..., 5]))
    intersection = _compute_intersection_area(a, b) * z_overlap
    union = a[..., 3:6].prod(-1) + b[..., 3:6].prod(-1) - intersection
    return intersection / union.clamp(min=1e-30)


def _compute_intersection_area(a: Tensor, b: Tensor) -> Tensor:
    """Return the area of the intersection of the footprints of (..., 7) boxes.

    In the frame of `a`, the outline of `b` is clamped to the rectangle of `a`, and the shoelace
    formula gives the area that it encloses. Coincident edges are therefore no special case.
    """
    centre = rotate_xy(b[..., :2] - a[..., :2], -a[..., 6])
    corners = compute_footprints(torch.cat([centre, b[..., 2:6], b[..., 6:] - a[..., 6:]], -1))
    edges = corners.roll(-1, -2) - corners
    half_size = a[..., None, 3:5] / 2
    # A clamped edge is piecewise linear. Its vertices are its start, and the fractions of its
    # length at which it crosses the four lines that bound the rectangle.
    fractions = torch.cat(
        [(half_size - corners) / edges, (-half_size - corners) / edges, 0 * corners[..., :1]], -1
    )
    fractions = fractions.nan_to_num().clamp(0, 1).sort(-1).values[..., None]
    vertices = (corners[..., None, :] + fractions * edges[..., None, :]).flatten(-3, -2)
    x, y = vertices.clamp(-half_size, half_size).unbind(-1)
    return (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1).clamp(min=0) / 2


def find_overlaps(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find the pairs of boxes that may overlap, with a KD-tree.

    Args:
        a: (boxes, 7), on the CPU.
        b: (other boxes, 7), on the CPU.

    Returns:
        Each pair's index in `a`, its index in `b` and its IoU, all (pairs,). Every other pair has
        an IoU of zero.
    """
    max_distance = _compute_max_radius(a) + _compute_max_radius(b)
    tree_a = scipy.spatial.KDTree(a[:, :2])
    tree_b = scipy.spatial.KDTree(b[:, :2])
    candidates = tree_a.sparse_distance_matrix(tree_b, max_distance, output_type="ndarray")
    i, j, distances = (torch.from_numpy(candidates[field].copy()) for field in ("i", "j", "v"))
    circles_intersect = 2 * distances < a[i, 3:5].norm(dim=1) + b[j, 3:5].norm(dim=1)
    i = i[circles_intersect]
    j = j[circles_intersect]
    chunks = zip(i.split(_IOU_CHUNK_SIZE), j.split(_IOU_CHUNK_SIZE))
    return i, j, torch.cat([compute_box_iou(a[chunk_i], b[chunk_j]) for chunk_i, chunk_j in chunks])


def _compute_max_radius(boxes: Tensor) -> float:
    """Return the largest radius of a footprint's circumscribed circle, or 0 for no boxes."""
    return float(np.hypot(*boxes[:, 3:5].numpy().T).max(initial=0)) / 2


def apply_nms(boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    """Apply greedy non-maximum suppression within each class.

    Args:
        boxes: (boxes, 7), on the CPU.
        scores: (boxes,) confidence.
        classes: (boxes,) class indices.
        iou_threshold: A box is dropped if its IoU with a better box that is kept exceeds this.

    Returns:
        The indices of the boxes that are kept, by descending score.
    """
    order = scores.argsort(descending=True, stable=True)
    i, j, ious = find_overlaps(boxes[order], boxes[order])
    conflicts = (i < j) & (ious > iou_threshold) & (classes[order[i]] == classes[order[j]])
    keep = [True] * len(order)
    for better, worse in sorted(zip(i[conflicts].tolist(), j[conflicts].tolist())):
        if keep[better]:
            keep[worse] = False
    return order[torch.tensor(keep, dtype=torch.bool)]


def transform_boxes(boxes: Tensor, matrix: Tensor, aligned: bool = False) -> Tensor:
    """Return (boxes, 7) `boxes` after the transform `xyz @ matrix` of their points.

    Args:
        boxes: (boxes, 7).
        matrix: (3, 3) rotation about z, flips and scaling, for row vectors.
        aligned: Return the axis-aligned bounding box of each transformed box.
    """
    heading = torch.stack([boxes[:, 6].cos(), boxes[:, 6].sin()], 1) @ matrix[:2, :2]
    yaw = heading[:, 1:].atan2(heading[:, :1])
    result = torch.cat([boxes[:, :3] @ matrix, boxes[:, 3:6] * matrix.norm(dim=1), yaw], 1)
    if aligned:
        corners = compute_footprints(result)
        result[:, 3:5] = corners.amax(1) - corners.amin(1)
        result[:, 6] = 0
    return result
