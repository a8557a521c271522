"""A file of any size as tiles with margins, on a voxel grid anchored to its coordinate system."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.data.batch import Batch
from pointprime.data.cloud import Cloud
from pointprime.data.grid_index import GRID_OFFSET, GridIndex
from pointprime.data.platform import check_airborne
from pointprime.data.plausibility import check_first_chunk, warn_of_differences
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.samplers import Sampler
from pointprime.data.scan import Scan
from pointprime.data.spill import SpillBuffer
from pointprime.data.survey import Survey
from pointprime.data.tiling import MARGIN_CELLS
from pointprime.progress import track_progress

DEFAULT_TILE_POINTS = 2_000_000  # with the margin
MEMORY_BYTES = 256 << 20  # of decoded points, beyond which they spill to disk
COARSEST_STRIDE_VOXELS = 64  # of the U-Net. A tile's origin is a multiple of it.
SEAM_OVERLAP_CELLS = 0.75  # a box centred on a seam is found from both sides, and then suppressed


@dataclass(frozen=True)
class Tile:
    """One pass of a network over part of a file."""

    cloud: Cloud  # with its margin, relative to `origin`
    batch: Batch  # the same points, with the model's inputs
    core: ndarray  # the rows of `cloud` for which this tile's prediction counts
    low_noise: Cloud  # the points within `bounds` that are kept from the network
    origin: ndarray  # (3,) metres
    bounds: ndarray  # (2, 2): the lowest and highest x and y of the core, relative to `origin`

    @property
    def codes(self) -> ndarray:
        """The file's class codes for the core."""
        return self.cloud.codes[self.core]

    @property
    def point_indices(self) -> ndarray:
        """The indices of the core's points in the file."""
        return self.cloud.point_indices[self.core]

    def contains_positions(self, xy: ndarray) -> ndarray:
        """Return whether each of the (count, 2) positions `xy` is within `bounds`."""
        return np.all((self.bounds[0] <= xy) & (xy <= self.bounds[1]), 1)


def iterate_tiles(
    scan: Scan,
    config: PreprocessingConfig,
    label_field: str | None = None,
    spill_directory: Path | None = None,
    max_points: int | None = None,
    covers_all_points: bool = True,
    survey: Survey | None = None,
) -> Iterator[Tile]:
    """Yield the tiles of `scan`, each with at most about `max_points` points.

    Every valid point is in the core, or the low noise, of exactly one tile. Without
    `covers_all_points`, a model that samples its windows gets the samples alone. Margins extend
    into the adjacent files of `survey`.
    """
    max_points = max_points or DEFAULT_TILE_POINTS
    sampler = config.sampler
    chunks = check_first_chunk(scan, config.read_clouds(scan, label_field), config.scale)
    if survey:
        chunks = survey.append_margin(scan, chunks)
    index = GridIndex(chunks, sampler.cell_size, SpillBuffer(spill_directory, MEMORY_BYTES))
    if index.is_margin.all():
        return
    plan = list(sampler.plan_tiles(index, max_points))
    largest = max(plan, key=lambda runs: index.counts[runs.with_margin].sum())
    if config.is_airborne_only:
        check_airborne(scan, index.read_runs(largest.with_margin).xyz)
    for runs in track_progress(plan, scan.path.name, len(plan)) if len(plan) > 1 else plan:
        cloud = index.read_runs(runs.with_margin)
        if runs is largest:
            warn_of_differences(scan, cloud, config)
        cells = index.cells[:, runs.core]
        corners = [cells.min(1) - SEAM_OVERLAP_CELLS, cells.max(1) + 1 + SEAM_OVERLAP_CELLS]
        bounds = np.array(corners) * index.cell_size
        origin = _choose_origin(cloud, bounds, config.voxel_size)
        cloud.subtract_origin(origin)

        is_core = np.isin(runs.with_margin, runs.core).repeat(index.counts[runs.with_margin])
        is_noise = sampler.find_low_noise(cloud)
        low_noise = cloud.take(is_noise & is_core)
        if is_noise.any():
            cloud = cloud.take(~is_noise)
            is_core = is_core[~is_noise]
        passes = sampler.split_into_passes(cloud, is_core, max_points, covers_all_points)
        for part, is_predicted in passes:
            core = np.flatnonzero(is_predicted)
            yield Tile(
                part, config.make_batch([part]), core, low_noise, origin, bounds - origin[:2]
            )
            low_noise = _make_empty(low_noise)


def _choose_origin(cloud: Cloud, bounds: ndarray, voxel_size: tuple[float, ...]) -> ndarray:
    """Return a node of the coarsest grid near the middle of the tile, where float32 is precise."""
    stride = COARSEST_STRIDE_VOXELS * np.array(voxel_size)
    median_height = np.median(cloud.xyz[:: 1 + len(cloud) // 1000, 2])
    return np.round(np.append(bounds.mean(0), median_height) / stride) * stride - GRID_OFFSET


def _make_empty(cloud: Cloud) -> Cloud:
    return replace(cloud, rows=cloud.rows[:0])


def split_tile(tile: Tile, sampler: Sampler) -> list[Tile]:
    """Cut a tile's core in two, each with a margin. Return no tiles if that is not possible."""
    if not (sampler.keeps_density and len(tile.core)):
        return []
    xy = tile.batch.xyz[:, :2].numpy()
    sides = np.ptp(xy[tile.core], axis=0)
    if sides.max() < sampler.cell_size:
        return []
    axis = sides.argmax()
    positions = xy[tile.core, axis]
    cut = positions.min() + sides.max() / 2
    margin = MARGIN_CELLS * sampler.cell_size
    halves = []
    for side, is_in_half in enumerate((positions >= cut, positions < cut)):
        core = tile.core[is_in_half]
        is_near = (xy[core].min(0) - margin <= xy) & (xy <= xy[core].max(0) + margin)
        rows = np.flatnonzero(is_near.all(1))
        bounds = tile.bounds.copy()
        bounds[side, axis] = cut
        batch = Batch(tile.batch.xyz[rows], (len(rows),), tile.batch.inputs[rows])
        low_noise = _make_empty(tile.low_noise) if side else tile.low_noise
        halves.append(
            Tile(
                tile.cloud.take(rows),
                batch,
                rows.searchsorted(core),
                low_noise,
                tile.origin,
                bounds,
            )
        )
    return halves
