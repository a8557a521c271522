"""The two ways of selecting a network's points, each the same in training and in prediction."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import Cloud, hash_points, voxel_downsample
from pointprime.data.grid_index import GridIndex
from pointprime.data.low_noise import find_low_noise
from pointprime.data.tiling import WINDOW_CELLS, TileRuns, plan_tiles, plan_windows
from pointprime.settings import ROOM_RADIUS

CELL_VOXELS = 32  # the side of a cell, which is the unit of crops and tiles
CELL_RADII = 5  # the same for windows
RADIUS_VOXELS = 6  # the default radius of a window, for voxels larger than a room's
WINDOW_POINTS = 20_000  # the default sample
SAMPLE_POINTS_PER_LABEL = 50  # limits the labelled points that are added to a window's sample
MAX_WHOLE_CELLS = 20  # training sees clouds up to this wide, such as rooms, whole
MAX_CROP_RADIUS_VOXELS = 1024


@dataclass(frozen=True)
class Sampler(ABC):
    """Selects the points of crops and tiles from a `GridIndex` with cells of `cell_size`."""

    voxel_size: tuple[float, float, float]  # metres
    removes_low_noise: bool

    # Whether the network gets all the points of an area. Their density then matters to it, and a
    # tile can be cut further without changing the result.
    keeps_density: ClassVar[bool]

    @property
    def scale(self) -> float:
        """The horizontal voxel size, in metres."""
        return max(self.voxel_size[:2])

    @property
    @abstractmethod
    def cell_size(self) -> float:
        """The side of a cell, in metres."""

    @property
    def room_scale(self) -> float:
        """The size of the model's scenes, relative to a room."""
        return 1

    def reduce_chunk(self, cloud: Cloud) -> Cloud:
        """Return the points of a chunk that training needs to cache."""
        return cloud

    def find_low_noise(self, cloud: Cloud) -> ndarray:
        """Return a mask of the points that are kept from the network as low noise."""
        if self.removes_low_noise and len(cloud):
            return find_low_noise(cloud.xyz, self.scale)
        return np.zeros(len(cloud), bool)

    def _remove_low_noise(self, cloud: Cloud) -> Cloud:
        is_noise = self.find_low_noise(cloud)
        return cloud.take(~is_noise) if is_noise.any() else cloud

    @abstractmethod
    def read_crop(
        self, index: GridIndex, centre: ndarray, max_points: int, rng: np.random.Generator
    ) -> Cloud:
        """Return a training crop of at most `max_points` points around `centre`."""

    @abstractmethod
    def plan_tiles(self, index: GridIndex, max_points: int) -> Iterator[TileRuns]:
        """Partition `index` for prediction."""

    @abstractmethod
    def split_into_passes(
        self, cloud: Cloud, is_core: ndarray, max_points: int, covers_all_points: bool
    ) -> Iterator[tuple[Cloud, ndarray]]:
        """Yield the network's inputs for one tile, each with a mask of the points it predicts.

        With `covers_all_points`, each point of the mask `is_core` is predicted exactly once.
        """


@dataclass(frozen=True)
class NearestPointSampler(Sampler):
    """For a convolutional network, which takes any number of points over any area."""

    keeps_density = True

    @property
    def cell_size(self) -> float:
        return CELL_VOXELS * self.scale

    def reduce_chunk(self, cloud: Cloud) -> Cloud:
        return voxel_downsample(cloud, min(self.voxel_size))

    def read_crop(
        self, index: GridIndex, centre: ndarray, max_points: int, rng: np.random.Generator
    ) -> Cloud:
        max_distance = MAX_CROP_RADIUS_VOXELS * self.scale
        return self._remove_low_noise(index.read_nearest(centre, max_points, max_distance))

    def plan_tiles(self, index: GridIndex, max_points: int) -> Iterator[TileRuns]:
        return plan_tiles(index, max_points)

    def split_into_passes(
        self, cloud: Cloud, is_core: ndarray, max_points: int, covers_all_points: bool
    ) -> Iterator[tuple[Cloud, ndarray]]:
        yield cloud, is_core


@dataclass(frozen=True)
class WindowSampler(Sampler):
    """For a network with a fixed number of sites, which needs a similar area in every cloud."""

    radius: float  # metres
    points: int  # that are sampled from a window
    max_whole_cells: int

    keeps_density = False

    @property
    def cell_size(self) -> float:
        return CELL_RADII * self.radius

    @property
    def room_scale(self) -> float:
        return self.radius / ROOM_RADIUS

    def find_window_runs(self, index: GridIndex, centre: ndarray) -> ndarray:
        """Return the runs of the window around `centre`, which is all of them in a small cloud."""
        half_side = np.inf if index.width_cells <= self.max_whole_cells else WINDOW_CELLS / 2
        return np.flatnonzero((abs(index.compute_cell_offsets(centre)) <= half_side).all(0))

    def read_crop(
        self, index: GridIndex, centre: ndarray, max_points: int, rng: np.random.Generator
    ) -> Cloud:
        cloud = self._remove_low_noise(index.read_runs(self.find_window_runs(index, centre)))
        rows = rng.choice(len(cloud), min(max_points, len(cloud)), replace=False)
        labelled = cloud.find_sparse_labels()
        if len(labelled):  # a sample would lose most of them
            missing = rng.permutation(np.setdiff1d(labelled, rows))
            slots = np.flatnonzero(np.isnan(cloud.codes[rows]))
            count = min(len(missing), len(slots), max_points // SAMPLE_POINTS_PER_LABEL)
            rows[rng.choice(slots, count, replace=False)] = missing[:count]
        return cloud.take(rows)

    def plan_tiles(self, index: GridIndex, max_points: int) -> Iterator[TileRuns]:
        return plan_windows(index, self.max_whole_cells)

    def split_into_passes(
        self, cloud: Cloud, is_core: ndarray, max_points: int, covers_all_points: bool
    ) -> Iterator[tuple[Cloud, ndarray]]:
        """Each pass has the same sample first, and then further core points to interpolate to.

        The sample is the points with the lowest hashes, so it depends neither on the order of the
        file nor on duplicates.
        """
        sample = np.unique(hash_points(cloud.xyz), return_index=True)[1][: self.points]
        is_remaining = is_core & covers_all_points
        is_remaining[sample] = False
        remaining = np.flatnonzero(is_remaining)
        extra_count = max(max_points // 4, 1)
        for start in range(0, max(len(remaining), 1), extra_count):
            extra = remaining[start : start + extra_count]
            is_predicted = np.append(is_core[sample] & (start == 0), is_core[extra])
            yield cloud.take(np.append(sample, extra)), is_predicted
