"""Partitions of a grid index into tiles, each with a margin."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.data.grid_index import GridIndex

MARGIN_CELLS = 2
CORE_CELLS = 6  # the side of a window, without its margins
WINDOW_CELLS = CORE_CELLS + 2 * MARGIN_CELLS
MAX_SIDE_CELLS = 128
RECEPTIVE_CELLS = 8  # no feature of the U-Net depends on a point across a wider gap
TYPICAL_FILL = 0.7  # the share of its point limit that a tile is planned to have


class TileRuns(NamedTuple):
    """Indices of the index's runs, in rising order."""

    core: ndarray
    with_margin: ndarray


def plan_tiles(index: GridIndex, max_points: int) -> Iterator[TileRuns]:
    """Yield tiles of at most about `max_points` points, margins included."""
    for core, cluster in _find_clusters(index, RECEPTIVE_CELLS):
        yield from _split_by_points(index, core, cluster, max_points)


def plan_windows(index: GridIndex, max_whole_cells: int) -> Iterator[TileRuns]:
    """Yield clusters up to `max_whole_cells` wide whole, and others as windows on a fixed grid."""
    for core, cluster in _find_clusters(index, MARGIN_CELLS):
        if np.ptp(index.cells[:, cluster], axis=1).max() < max_whole_cells:
            yield TileRuns(core, cluster)
        else:
            yield from _split_into_windows(index, core, cluster)


def _find_clusters(index: GridIndex, gap_cells: int) -> Iterator[TileRuns]:
    """Yield each cluster that has points of the file itself, with those as its core."""
    for cluster in _split_at_gaps(index, np.arange(len(index.counts)), gap_cells):
        if not index.is_margin[cluster].all():
            yield TileRuns(cluster[~index.is_margin[cluster]], cluster)


def _split_at_gaps(index: GridIndex, runs: ndarray, gap_cells: int) -> Iterator[ndarray]:
    """Yield the clusters that empty strips separate, so that none affects another's tiles."""
    pending = [runs]
    while pending:
        runs = pending.pop()
        for cells in index.cells[:, runs]:
            order = cells.argsort(kind="stable")
            cuts = np.flatnonzero(np.diff(cells[order]) > gap_cells) + 1
            if len(cuts):
                pending += map(np.sort, np.split(runs[order], cuts)[::-1])
                break
        else:
            yield runs


def _add_margin(index: GridIndex, core: ndarray, candidates: ndarray) -> ndarray:
    cells = index.cells[:, core]
    low = cells.min(1, keepdims=True) - MARGIN_CELLS
    high = cells.max(1, keepdims=True) + MARGIN_CELLS
    candidate_cells = index.cells[:, candidates]
    return candidates[((low <= candidate_cells) & (candidate_cells <= high)).all(0)]


def _split_into_windows(index: GridIndex, core: ndarray, candidates: ndarray) -> Iterator[TileRuns]:
    with_margin = _add_margin(index, core, candidates)
    windows = index.cells[:, core] // CORE_CELLS
    along = windows[np.ptp(windows, axis=1).argmax()]
    is_first = along <= (along.min() + along.max()) // 2
    if is_first.all():
        yield TileRuns(core, with_margin)
        return
    yield from _split_into_windows(index, core[is_first], with_margin)
    yield from _split_into_windows(index, core[~is_first], with_margin)


def _split_by_points(
    index: GridIndex, core: ndarray, candidates: ndarray, max_points: int
) -> Iterator[TileRuns]:
    """Cut the longer side until each tile is within `max_points` and `MAX_SIDE_CELLS`."""
    with_margin = _add_margin(index, core, candidates)
    cells = index.cells[:, core]
    sides = np.ptp(cells, axis=1) + 1
    longer = sides.max()
    point_count = index.counts[with_margin].sum()
    # Cutting a tile that is mostly margin multiplies the work and saves little.
    is_worth_cutting = longer > 2 * MARGIN_CELLS or (longer > 1 and point_count > 4 * max_points)
    if longer <= MAX_SIDE_CELLS and not (point_count > max_points and is_worth_cutting):
        yield TileRuns(core, with_margin)
        return
    # The two parts make whole numbers of full tiles, for the least margin.
    tile_count = math.ceil(point_count / max_points / TYPICAL_FILL)
    strip_count = max(2, round(math.sqrt(tile_count * longer / sides.min())))
    along = cells[sides.argmax()]
    order = along.argsort()
    totals = index.counts[core[order]].cumsum()
    cut = along[order[totals.searchsorted(totals[-1] * (strip_count // 2) / strip_count)]]
    is_first = along < max(cut, along.min() + 1)
    yield from _split_by_points(index, core[is_first], with_margin, max_points)
    yield from _split_by_points(index, core[~is_first], with_margin, max_points)
