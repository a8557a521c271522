"""Label propagation: from labelled points to the nearby points of the same surface."""

import numpy as np
import scipy
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import normalize

from pointprime.data.cloud import compute_cell_keys
from pointprime.data.codes import UNLABELLED
from pointprime.data.inputs import compute_heights_above_minimum
from pointprime.datasets.voxel_defaults import is_airborne

# Distances are in voxels.
OBJECT_DISTANCE = 15
GROUND_DISTANCE = 9
MAX_EDGE_LENGTH = 3
NEIGHBOUR_COUNT = 10
GROUND_RADIUS_COLUMNS = 4
GROUND_HEIGHT = 2
MAX_GROUND_METRES = 0.25
# Airborne classes are partly bands of height, so there a label keeps to its height above ground.
RELATIVE_HEIGHT_TOLERANCE = 0.25
HEIGHT_TOLERANCE_METRES = 0.1
LOW_HEIGHT_METRES = 0.6  # below this, the height within a point's column must agree too
COLUMN_TOLERANCE_METRES = 0.03

FEATURE_DISTANCE = 10
MIN_SIMILARITY = 0.8  # the cosine between centred features
MAX_FEATURE_SOURCES = 256  # in one crop


def find_label_sources(xyz: ndarray, is_labelled: ndarray, voxel_size: float) -> ndarray:
    """Return the row from which each point takes its label, or -1, by geometry alone.

    On the ground that is the nearest labelled ground point. Elsewhere it is the nearest along a
    path that does not touch the ground, so that a label stays on its object.

    Args:
        xyz: (points, 3), in metres.
        is_labelled: A (points,) mask. These points are their own sources.
        voxel_size: The unit of the distances, in metres.
    """
    sources = np.full(len(xyz), -1)
    if not is_labelled.any():
        return sources
    (heights,) = compute_heights_above_minimum(xyz, voxel_size, [GROUND_RADIUS_COLUMNS])
    is_ground = heights < min(GROUND_HEIGHT, MAX_GROUND_METRES / voxel_size)
    grid_xyz = xyz / voxel_size
    for is_member, find_sources in (
        (is_ground, _find_nearest_sources),
        (~is_ground, _find_connected_sources),
    ):
        rows = np.flatnonzero(is_member)
        if is_labelled[rows].any():
            local_sources = find_sources(grid_xyz[rows], np.flatnonzero(is_labelled[rows]))
            sources[rows] = np.where(local_sources >= 0, rows[local_sources], -1)
    if is_airborne(voxel_size):
        sources[_find_height_mismatches(xyz, heights * voxel_size, sources, voxel_size)] = -1
    sources[is_labelled] = np.flatnonzero(is_labelled)
    return sources


def _find_height_mismatches(
    xyz: ndarray, heights: ndarray, sources: ndarray, voxel_size: float
) -> ndarray:
    """Return a mask of the points whose `heights`, in metres, differ from their sources'."""

    def find_differences(values: ndarray, tolerance: float) -> ndarray:
        source_values = values[sources]
        return abs(values - source_values) > tolerance + RELATIVE_HEIGHT_TOLERANCE * source_values

    # Low vegetation is lower than the relief of the ground, but it lies above other points.
    column_heights = voxel_size * compute_heights_above_minimum(xyz, voxel_size, [0])[0]
    is_low = heights[sources] < LOW_HEIGHT_METRES
    differs_in_column = is_low & find_differences(column_heights, COLUMN_TOLERANCE_METRES)
    return differs_in_column | find_differences(heights, HEIGHT_TOLERANCE_METRES)


def _find_nearest_sources(
    xyz: ndarray, labelled_rows: ndarray, max_distance: float = GROUND_DISTANCE
) -> ndarray:
    indices = scipy.spatial.KDTree(xyz[labelled_rows]).query(
        xyz, distance_upper_bound=max_distance
    )[1]
    return np.append(labelled_rows, -1)[indices]


def _find_connected_sources(xyz: ndarray, labelled_rows: ndarray) -> ndarray:
    """Search a k-nearest-neighbour graph of the voxels that are within reach of a label."""
    rows = np.flatnonzero(_find_nearest_sources(xyz, labelled_rows, OBJECT_DISTANCE) >= 0)
    _, first_indices, point_to_node = np.unique(
        compute_cell_keys(xyz[rows], 1), return_index=True, return_inverse=True
    )
    nodes = xyz[rows[first_indices]]
    lengths, neighbours = scipy.spatial.KDTree(nodes, balanced_tree=False).query(
        nodes, range(2, NEIGHBOUR_COUNT + 2), distance_upper_bound=MAX_EDGE_LENGTH
    )
    is_edge = np.isfinite(lengths)
    edge_offsets = np.append(0, is_edge.sum(1).cumsum())
    graph = scipy.sparse.csr_array(
        (lengths[is_edge], neighbours[is_edge], edge_offsets), (len(nodes),) * 2
    )
    labelled_nodes = point_to_node[rows.searchsorted(labelled_rows)]
    *_, source_nodes = scipy.sparse.csgraph.dijkstra(
        graph,
        directed=False,
        indices=np.unique(labelled_nodes),
        return_predecessors=True,
        limit=OBJECT_DISTANCE,
        min_only=True,
    )
    row_by_node = np.full(len(nodes) + 1, -1)  # the last entry is for unreached nodes
    row_by_node[labelled_nodes] = labelled_rows
    sources = np.full(len(xyz), -1)
    sources[rows] = row_by_node[source_nodes.clip(min=-1)][point_to_node]
    return sources


def propagate_by_features(
    xyz: Tensor, features: Tensor, labels: Tensor, voxel_size: float
) -> Tensor:
    """Give each unlabelled point the label of the most similar labelled point nearby, if any.

    Args:
        xyz: The (points, 3) coordinates of one cloud, in metres.
        features: (points, width), centred on the data's mean.
        labels: (points,) class indices, or UNLABELLED.
        voxel_size: The unit of `FEATURE_DISTANCE`, in metres.
    """
    is_labelled = labels != UNLABELLED
    rows = is_labelled.nonzero()[:, 0]
    if not len(rows):
        return labels
    rows = rows[torch.randperm(len(rows))[:MAX_FEATURE_SOURCES].to(rows.device)]
    features = normalize(features)
    is_near = torch.cdist(xyz, xyz[rows]) < FEATURE_DISTANCE * voxel_size
    similarities, indices = (features @ features[rows].T * is_near).max(1)
    return torch.where(is_labelled | (similarities < MIN_SIMILARITY), labels, labels[rows[indices]])
