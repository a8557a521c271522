"""Statistics of a sample of the data, from which default settings are derived."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import Cloud, compute_cell_keys, count_occupied_cells, hash_points
from pointprime.data.radiometry import compute_intensity_statistics, infer_intensity_factor
from pointprime.data.samplers import MAX_WHOLE_CELLS
from pointprime.data.scan import Scan
from pointprime.data.tiling import WINDOW_CELLS
from pointprime.errors import PointprimeError

PATCH_POINTS = 150_000  # the contiguous points of a file on which its statistics are measured
SAMPLE_SIZE = 1000  # points from which a file's centre and extent are estimated
MAX_CACHED_POINTS = 4_000_000  # a larger file is decoded twice, and not held in memory
MIN_POINTS = 500  # with fewer, the point spacing says nothing about the data
RELIEF_VOXELS = 16  # the side of the columns in which relief is measured
WHOLE_WIDTH_FACTOR = 2  # times the width of the training clouds, which excludes their outliers
MAX_SAMPLED_FILES = 8
VOXEL_SIZES = (  # metres
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05),
    *(0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50),
)
MIN_POINTS_PER_VOXEL = 1.5  # with fewer, too many voxels have no neighbour to convolve with


class Patch(NamedTuple):
    """The distinct points around the centre of a file."""

    cloud: Cloud
    distinct_share: float  # of the file's points in that area
    file_width: float  # metres: the longer side of the whole file, without its outliers
    extent: float  # metres: the longest side of `cloud`, without its outliers


def _sample_by_hash(xyz: ndarray) -> ndarray:
    """Return the distinct positions with the lowest hashes, whatever their order or repeats."""
    keys = hash_points(xyz)
    rank = min(len(keys) - 1, 8 * SAMPLE_SIZE)  # enough for each point to be stored eight times
    rows = np.flatnonzero(keys <= np.partition(keys, rank)[rank])
    return xyz[rows[np.unique(keys[rows], return_index=True)[1][:SAMPLE_SIZE]]]


def _select_nearest(clouds: Iterable[Cloud], centre: ndarray) -> tuple[Cloud, float]:
    """Return the `PATCH_POINTS` distinct points nearest to `centre`, and their `distinct_share`."""
    kept = None
    multiplicities = np.empty(0)
    max_squared_distance = np.inf
    for cloud in clouds:
        if max_squared_distance < np.inf:
            cloud = cloud.take(cloud.compute_squared_distances(centre) <= max_squared_distance)
        multiplicities = np.append(multiplicities, np.ones(len(cloud)))
        if kept is not None:
            cloud = Cloud(np.concatenate([kept.rows, cloud.rows]), cloud.has_codes)
        kept = cloud
        keys = hash_points(kept.xyz)
        if (np.diff(np.sort(keys)) == 0).any():
            _, rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
            kept = kept.take(rows)
            multiplicities = np.bincount(inverse, multiplicities)
        if len(kept) > PATCH_POINTS:
            squared_distances = kept.compute_squared_distances(centre)
            max_squared_distance = np.partition(squared_distances, PATCH_POINTS)[PATCH_POINTS]
            is_near = squared_distances <= max_squared_distance
            kept = kept.take(is_near)
            multiplicities = multiplicities[is_near]
    assert kept is not None
    return kept, len(kept) / multiplicities.sum()


def select_patch(cloud: Cloud) -> Cloud:
    """Return the patch that `read_patch` would take from a file of these points."""
    is_whole = len(cloud) <= PATCH_POINTS  # then the centre has no effect
    centre = np.zeros(3) if is_whole else np.median(_sample_by_hash(cloud.xyz), 0)
    return _select_nearest([cloud], centre)[0]


def read_patch(scan: Scan, fields: Sequence[str] = ()) -> Patch | None:
    """Return the patch of a file, in metres, or None if the file has no valid point.

    It depends neither on the order of the points nor on duplicates. A large file is read twice.
    """
    is_small = scan.file.estimated_point_count <= MAX_CACHED_POINTS
    cached = list(scan.read_clouds(fields)) if is_small else []
    samples = [_sample_by_hash(cloud.xyz) for cloud in (cached if is_small else scan.read_clouds())]
    if not samples:
        return None
    sample = _sample_by_hash(np.concatenate(samples)) if len(samples) > 1 else samples[0]
    cloud, distinct_share = _select_nearest(
        cached or scan.read_clouds(fields), np.median(sample, 0)
    )
    file_extents = _compute_extents(sample)
    is_whole = len(cloud) <= PATCH_POINTS
    extents = file_extents if is_whole else _compute_extents(_sample_by_hash(cloud.xyz))
    return Patch(cloud, distinct_share, file_extents[:2].max(), extents.max())


def _compute_extents(xyz: ndarray) -> ndarray:
    """Return the (3,) sides of the box around all but the outermost points."""
    low, high = np.percentile(xyz, [1, 99], axis=0, method="nearest")
    return high - low


def compute_relief(xyz: ndarray, voxel_size: float) -> float:
    """Return the height in metres that a tenth of the vertical columns reach."""
    keys = compute_cell_keys(xyz[:, :2], RELIEF_VOXELS * voxel_size)
    order = keys.argsort()
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys[order[0]] - 1))
    z = xyz[order, 2]
    return float(np.quantile(np.maximum.reduceat(z, starts) - np.minimum.reduceat(z, starts), 0.9))


def compute_density(xyz: ndarray, voxel_size: float) -> float:
    """Return the points per square metre of (points, 3) `xyz`, over the area that it occupies."""
    side = 4 * voxel_size
    return len(xyz) / max(count_occupied_cells(xyz[:, :2], side), 1) / side**2


def _estimate_voxel_size(patch: Patch) -> float:
    xyz = patch.cloud.xyz
    # However dense a room or a site is, below 2 cm the network would see too little of it.
    finest = min(0.02, patch.extent / 100)
    for size in VOXEL_SIZES:
        if size >= finest and len(xyz) >= MIN_POINTS_PER_VOXEL * count_occupied_cells(xyz, size):
            return size
    return VOXEL_SIZES[-1]


@dataclass(frozen=True)
class DataStatistics:
    """Patches of a few files, each of which represents a group of consecutive files."""

    patches: list[Patch]
    scans: list[Scan]  # the file of each patch
    point_counts: list[float]  # the estimated distinct points in each patch's group
    fields: Sequence[str]  # the names of the columns of `Cloud.values`

    @classmethod
    def from_scans(cls, scans: Sequence[Scan], fields: Sequence[str] = ()) -> Self:
        """Read a patch, with `fields`, of the largest file in each of a few groups of `scans`."""
        patches = []
        sampled_scans = []
        point_counts = []
        group_size = math.ceil(len(scans) / MAX_SAMPLED_FILES)
        for group in batched(scans, group_size):
            group_point_count = sum(scan.file.estimated_point_count for scan in group)
            for scan in sorted(group, key=lambda scan: -scan.file.estimated_point_count):
                if patch := read_patch(scan, fields):
                    patches.append(patch)
                    sampled_scans.append(scan)
                    point_counts.append(patch.distinct_share * group_point_count)
                    break
        if not patches:
            raise PointprimeError(
                f"{scans[0].path}: has no valid points, and no other file has any."
            )
        return cls(patches, sampled_scans, point_counts, fields)

    def _compute_weighted_median(self, values: list[float]) -> float:
        """Weight each patch's value by its points, so that very small files have no effect."""
        if len(values) == 1:  # NumPy's weighted quantile is slow, and `inspect` calls it per file
            return float(values[0])
        return float(np.quantile(values, 0.5, weights=self.point_counts, method="inverted_cdf"))

    def estimate_voxel_size(self) -> float:
        """Return the finest usual voxel size, in metres, that has enough points a voxel."""
        return self._compute_weighted_median(list(map(_estimate_voxel_size, self.patches)))

    def compute_typical_density(self, voxel_size: float) -> float:
        """Return the median points per square metre."""
        return self._compute_weighted_median(self.compute_densities(voxel_size))

    def compute_densities(self, voxel_size: float) -> list[float]:
        """Return the points per square metre of each patch."""
        return [compute_density(patch.cloud.xyz, voxel_size) for patch in self.patches]

    def compute_relief(self, voxel_size: float) -> float:
        """Return the largest relief of a patch, in metres."""
        return max(compute_relief(patch.cloud.xyz, voxel_size) for patch in self.patches)

    @property
    def distinct_share(self) -> float:
        """The share of the files' points that are not duplicates."""
        stored_counts = (
            count / patch.distinct_share for count, patch in zip(self.point_counts, self.patches)
        )
        return sum(self.point_counts) / sum(stored_counts)

    def derive_max_whole_cells(self, cell_size: float) -> int:
        """Return the width, in cells, up to which a model of this data takes a cloud whole."""
        widths = [patch.file_width / cell_size for patch in self.patches]
        if self._compute_weighted_median(widths) > MAX_WHOLE_CELLS:
            return WINDOW_CELLS
        return int(np.clip(WHOLE_WIDTH_FACTOR * max(widths), WINDOW_CELLS, MAX_WHOLE_CELLS))

    def count_points_per_voxel(self, voxel_size: float) -> float:
        """Return the mean points per occupied voxel, after `voxel_downsample`."""
        clouds = [patch.cloud.xyz for patch in self.patches]
        point_count = sum(count_occupied_cells(xyz, voxel_size / 2) for xyz in clouds)
        voxel_count = sum(count_occupied_cells(xyz, voxel_size) for xyz in clouds)
        return point_count / voxel_count

    def compute_intensity_statistics(self) -> tuple[float, float]:
        """Return the mean and deviation of intensity, on the scale of the largest group."""
        columns = [patch.cloud.values[:, self.fields.index("intensity")] for patch in self.patches]
        levels = [np.hypot(*compute_intensity_statistics(values)) for values in columns]
        reference = levels[np.argmax(np.multiply(self.point_counts, np.sign(levels)))]
        scaled = [values * (infer_intensity_factor(values, reference) or 1) for values in columns]
        mean, deviation = compute_intensity_statistics(np.concatenate(scaled))
        return mean, deviation or 1
