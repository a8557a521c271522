"""An NPY matrix that is too large for memory, and whose rows are written in any order."""

from pathlib import Path

import numpy as np
from numpy import ndarray

_WINDOW_ROWS = 8192  # rows per write, few enough to stay in the CPU cache
_MAX_GAP = 64  # rows; across a wider gap, a second write is faster than reading the rows between


class RandomAccessNpyWriter:
    """A float32 matrix of shape (rows, width) at `path`. Rows that are never written are NaN."""

    def __init__(self, path: Path, rows: int, width: int) -> None:
        self._path = path
        self._width = width
        self._is_written = np.zeros(rows, bool)
        with path.open("wb") as stream:
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(stream, header)
            self._data_offset = stream.tell()
            stream.truncate(self._data_offset + 4 * rows * width)

    def write_rows(self, rows: ndarray, values: ndarray, sources: ndarray) -> None:
        """Assign `matrix[rows] = values[sources]`."""
        order = rows.argsort()
        rows = rows[order]
        sources = sources[order]
        splits = (
            np.flatnonzero((np.diff(rows // _WINDOW_ROWS) > 0) | (np.diff(rows) > _MAX_GAP)) + 1
        )
        # The file is not memory-mapped: on a full disk, writing a mapped page raises SIGBUS.
        with self._path.open("rb+") as stream:
            for row_indices, source_indices in zip(
                np.split(rows, splits), np.split(sources, splits)
            ):
                new_rows = values.take(source_indices, 0).astype("<f4", copy=False)
                span = np.ptp(row_indices) + 1
                position = stream.seek(self._data_offset + int(row_indices[0]) * new_rows[0].nbytes)
                window = new_rows
                if len(row_indices) < span:
                    window = np.empty((span, self._width), "<f4")
                    stream.readinto(window.data)
                    stream.seek(position)
                    window[row_indices - row_indices[0]] = new_rows
                stream.write(window.data)
        self._is_written[rows] = True

    def fill_missing_rows(self) -> int:
        """Fill the unwritten rows with NaN, and return the number of the other rows."""
        missing_rows = np.flatnonzero(~self._is_written)
        if len(missing_rows):
            self.write_rows(
                missing_rows, np.full((1, self._width), np.nan), np.zeros_like(missing_rows)
            )
        return len(self._is_written) - len(missing_rows)
