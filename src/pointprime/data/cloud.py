"""Points in metres, between a file and a batch."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy import ndarray

DUPLICATE_DISTANCE = 1e-4  # metres
MAX_SPARSE_SHARE = 0.5  # of labelled points, below which sampling prefers them
FIXED_COLUMN_COUNT = 4  # x, y, z, and the class code or the point index


@dataclass(frozen=True)
class Cloud:
    """One float64 row for each point, so that a cloud is sorted, cut and stored as one array.

    The fourth column holds class codes if `has_codes` is set, and otherwise each point's index in
    its file. Training and scoring need only the former, and prediction only the latter.
    """

    rows: ndarray  # (points, 4 + fields)
    has_codes: bool = False
    source: str = ""  # the path of a crop's file, for error messages
    is_margin: bool = False  # whether it is from an adjacent file, and so is only context

    @property
    def xyz(self) -> ndarray:
        """A (points, 3) view of the coordinates, in metres with z up."""
        return self.rows[:, :3]

    @property
    def codes(self) -> ndarray:
        """A (points,) view of the file's class codes, with NaN where there is none."""
        assert self.has_codes, "This cloud was read without a label field."
        return self.rows[:, 3]

    @property
    def point_indices(self) -> ndarray:
        """The (points,) index of each point in its file."""
        assert not self.has_codes, "This cloud holds class codes instead of point indices."
        return self.rows[:, 3].astype(np.int64)

    @property
    def values(self) -> ndarray:
        """A (points, fields) view of the fields from which a model's inputs are computed."""
        return self.rows[:, FIXED_COLUMN_COUNT:]

    def find_sparse_labels(self) -> ndarray:
        """Return the rows that have a code, if most rows have none. Otherwise return no rows."""
        rows = np.flatnonzero(~np.isnan(self.codes)) if self.has_codes else np.empty(0, np.int64)
        return rows if len(rows) < MAX_SPARSE_SHARE * len(self) else rows[:0]

    def __len__(self) -> int:
        return len(self.rows)

    def compute_squared_distances(self, centre: ndarray) -> ndarray:
        """Return each point's squared horizontal distance from `centre`."""
        return np.square(self.xyz[:, 0] - centre[0]) + np.square(self.xyz[:, 1] - centre[1])

    def take(self, selection: ndarray) -> Self:
        """Return a copy with the points that `selection` picks, as indices or as a boolean mask."""
        indices = np.flatnonzero(selection) if selection.dtype == bool else selection
        return replace(self, rows=self.rows.take(indices, 0))

    def subtract_origin(self, origin: ndarray) -> None:
        """Subtract the (3,) position `origin` from the coordinates, in place."""
        for axis, shift in zip(self.xyz.T, origin):  # quicker than broadcasting over short rows
            axis -= shift


def compute_cell_keys(points: ndarray, cell_size: float) -> ndarray:
    """Return an int64 hash of each point's grid cell, for (points, 2 or 3) coordinates."""
    keys = np.zeros(len(points), np.int64)
    for axis in points.T:
        keys *= 0x2545F4914F6CDD1D  # overflow is intended
        keys += np.floor(axis / cell_size).astype(np.int64)
    return keys


def hash_points(xyz: ndarray) -> ndarray:
    """Return a uniformly distributed uint64 for each position, equal for duplicate points."""
    keys = compute_cell_keys(xyz + DUPLICATE_DISTANCE / 3, DUPLICATE_DISTANCE).view(np.uint64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # those of SplitMix64
        keys ^= keys >> np.uint64(29)
        keys *= np.uint64(multiplier)
    return keys


def count_occupied_cells(points: ndarray, cell_size: float) -> int:
    """Return how many grid cells of side `cell_size` hold at least one of `points`."""
    if not len(points):
        return 0
    return 1 + int(np.count_nonzero(np.diff(np.sort(compute_cell_keys(points, cell_size)))))


def voxel_downsample(cloud: Cloud, voxel_size: float) -> Cloud:
    """Keep the first point in each grid cell of side `voxel_size / 2` metres.

    Voxel occupancy is nearly unchanged, under any rotation. With sparse labels, a cell that has
    any keeps the first point of each of its codes instead.
    """
    keys = compute_cell_keys(cloud.xyz, voxel_size / 2)
    order = keys.argsort()
    starts = np.flatnonzero(np.append(True, np.diff(keys[order]) != 0))
    rows = np.minimum.reduceat(order, starts)
    labelled = cloud.find_sparse_labels()
    if len(labelled):
        pairs = np.column_stack([keys[labelled], cloud.codes[labelled].astype(np.int64)])
        labelled = labelled[np.unique(pairs, axis=0, return_index=True)[1]]
        rows = np.append(rows[~np.isin(keys[rows], keys[labelled])], labelled)
    return cloud.take(np.sort(rows))
