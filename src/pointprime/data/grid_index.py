"""A spatial index: a file's points, decoded once and sorted into square cells."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import FIXED_COLUMN_COUNT, Cloud
from pointprime.data.spill import Handle, SpillBuffer

# Stored coordinates are whole centimetres or millimetres. Grid lines are offset from them by this
# many metres, so that rounding never decides which side of a line a point is on.
GRID_OFFSET = 0.00545
RING_STEPS = 4  # per cell, in the search for a radius that holds enough points


class GridIndex:
    """Each chunk of a file is sorted separately, so a cell has one run of rows for each chunk.

    Cells have a side of `cell_size` metres, on a grid anchored to the coordinate system. With
    `index_codes`, runs can also be looked up by class code.
    """

    cells: ndarray  # (2, runs): the cell of each run
    counts: ndarray  # (runs,): the points in each run
    is_margin: ndarray  # (runs,): whether its chunk is from an adjacent file

    def __init__(
        self,
        chunks: Iterable[Cloud],
        cell_size: float,
        buffer: SpillBuffer,
        index_codes: bool = False,
    ) -> None:
        self.cell_size = cell_size
        self._buffer = buffer
        self._handles: list[Handle] = []
        self._column_count = FIXED_COLUMN_COUNT
        self._has_codes = False
        self._runs_by_code: dict[float, list[ndarray]] = defaultdict(list)
        tables = [np.empty((6, 0), np.int64)]
        for chunk in chunks:
            first_run = sum(table.shape[1] for table in tables)
            tables.append(self._add_chunk(chunk, first_run, index_codes))
        table = np.concatenate(tables, 1)
        self.cells = table[:2]
        self._locations = table[2:5]  # each run's chunk, first row and row count
        self.counts = table[4]
        self.is_margin = table[5].astype(bool)

    def _add_chunk(self, chunk: Cloud, first_run: int, index_codes: bool) -> ndarray:
        """Store a chunk sorted by cell, and return its (6, runs) part of the run table."""
        x, y = (
            np.floor((axis + GRID_OFFSET) / self.cell_size).astype(np.int64)
            for axis in chunk.xyz.T[:2]
        )
        keys = (x - x.min()) * (np.ptp(y) + 1) + (y - y.min())
        if 0 <= keys.min() <= keys.max() < 1 << 16:
            keys = keys.astype(np.uint16)  # NumPy sorts these by radix, several times faster
        order = keys.argsort(kind="stable")
        keys = keys[order]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        chunk = chunk.take(order)
        for code in np.unique(chunk.codes) if index_codes else ():
            code_counts = np.add.reduceat(chunk.codes == code, starts)
            runs = first_run + np.arange(len(starts))
            self._runs_by_code[code].append(np.stack([runs, code_counts])[:, code_counts > 0])
        chunk_indices = np.full(len(starts), len(self._handles))
        self._handles.append(self._buffer.store_rows(chunk.rows))
        self._column_count = chunk.rows.shape[1]
        self._has_codes |= chunk.has_codes
        counts = np.diff(starts, append=len(keys))
        is_margin = np.full(len(starts), chunk.is_margin)
        first_rows = order[starts]
        return np.stack([x[first_rows], y[first_rows], chunk_indices, starts, counts, is_margin])

    def __len__(self) -> int:
        return int(self.counts.sum())

    @property
    def width_cells(self) -> int:
        """The longer side of the bounding box, in cells."""
        return int(np.ptp(self.cells, axis=1).max()) + 1

    def get_runs_with_code(self, code: float) -> ndarray:
        """Return (2, runs): the runs that have points of `code`, and how many each has."""
        return np.concatenate(self._runs_by_code[code], 1)

    def read_runs(self, runs: ndarray) -> Cloud:
        """Return the points of `runs`, which are in ascending order."""
        chunks, starts, counts = self._locations[:, runs]
        rows = np.empty((counts.sum(), self._column_count))
        begins_block = (np.diff(runs, prepend=-2) != 1) | (np.diff(chunks, prepend=-1) != 0)
        blocks = np.flatnonzero(begins_block)  # of runs that are adjacent in storage
        bounds = [*(counts.cumsum() - counts)[blocks].tolist(), len(rows)]
        for chunk, start, low, high in zip(
            chunks[blocks].tolist(), starts[blocks].tolist(), bounds, bounds[1:]
        ):
            self._buffer.read_rows(self._handles[chunk], start, rows[low:high])
        return Cloud(rows, self._has_codes)

    def compute_cell_offsets(self, centre: ndarray) -> ndarray:
        """Return (2, runs) vectors from `centre` to the middle of each run's cell, in cells."""
        return self.cells + (0.5 - (centre[:2] + GRID_OFFSET)[:, None] / self.cell_size)

    def read_nearest(self, centre: ndarray, count: int, max_distance: float) -> Cloud:
        """Return the `count` nearest points to `centre` in x and y, within `max_distance` m."""
        max_radius = max_distance / self.cell_size
        radii = np.hypot(*self.compute_cell_offsets(centre)).clip(max=max_radius)
        totals = np.bincount((RING_STEPS * radii).astype(np.int64), self.counts).cumsum()
        half_diagonal = 0.75
        radius = min((totals.searchsorted(count) + 1) / RING_STEPS + half_diagonal, max_radius)
        cloud = self.read_runs(np.flatnonzero(radii < radius))
        if len(cloud) <= count:
            return cloud
        distances = cloud.compute_squared_distances(centre)
        nearest = np.flatnonzero(distances <= np.partition(distances, count - 1)[count - 1])
        return cloud.take(nearest[:count])
