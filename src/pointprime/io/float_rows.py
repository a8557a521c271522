"""Plausibility checks for a file of float32 rows, which has no header to state its row width."""

from math import lcm
from pathlib import Path

import numpy as np
from numpy import ndarray

WIDTHS = range(3, 17)  # the candidate numbers of values per point

_BLOCK_COUNT = 8
_BLOCK_LENGTH = 1024  # values
_QUANTILE_COUNT = 15
_MIN_KS_DISTANCE = 0.3
_MAX_EXTREME_SHARE = 0.05


class FloatSample:
    """Evenly spaced blocks of the file's values, with their indices in the file."""

    def __init__(self, path: Path) -> None:
        self._value_count = path.stat().st_size // 4
        is_small = self._value_count <= _BLOCK_COUNT * _BLOCK_LENGTH
        block_length = self._value_count if is_small else _BLOCK_LENGTH
        starts = np.linspace(0, self._value_count - block_length, 1 if is_small else _BLOCK_COUNT)
        self._blocks: dict[int, ndarray] = {}
        with path.open("rb") as stream:
            for start in map(int, starts):
                stream.seek(4 * start)
                self._blocks[start] = np.frombuffer(stream.read(4 * block_length), "<f4")

    def get_rows(self, width: int) -> tuple[ndarray, ndarray]:
        """Return the complete rows of `width` values in the sample, and their row indices."""
        rows = []
        row_indices = []
        for start, values in self._blocks.items():
            skipped = -start % width
            row_count = (len(values) - skipped) // width
            rows.append(values[skipped : skipped + row_count * width].reshape(-1, width))
            row_indices.append((start + skipped) // width + np.arange(row_count))
        return np.concatenate(rows), np.concatenate(row_indices)

    def has_mixed_columns(self, width: int, test_multiples: bool = True) -> bool:
        """Return True if the file's true row width seems not to be `width`.

        With a wrong width, each column cycles through the true columns, so its distribution
        depends on the row index modulo a period. Every column must show this, as the firing order
        of a scanner's beams can make one or two columns periodic too. `test_multiples` False does
        not consider true widths that are multiples of `width`.
        """
        periods = {
            lcm(width, candidate) // width
            for candidate in WIDTHS
            if self._value_count % candidate == 0 and (test_multiples or candidate % width)
        } - {1}
        rows, row_indices = self.get_rows(width)
        # Beams without a return recur with the scanner's period, and affect every column.
        has_return = (abs(rows[:, :3]) > 0).any(1)
        rows = rows[has_return]
        row_indices = row_indices[has_return]
        if not periods or not len(rows):
            return False
        ranks = np.linspace(0, len(rows) - 1, _QUANTILE_COUNT + 2)[1:-1].astype(int)
        quantiles = np.sort(rows, 0)[ranks]
        is_below = (rows[:, None] <= quantiles).reshape(len(rows), -1).astype(np.float32)
        for period in periods:
            phases = (row_indices % period == np.arange(period)[:, None]).astype(np.float32)
            row_counts = phases.sum(1, keepdims=True).clip(min=1)
            distributions = (phases @ is_below / row_counts).reshape(period, -1, width)
            ks_distances = np.ptp(distributions, axis=0).max(0)  # Kolmogorov-Smirnov, by column
            sampling_noise = 1.6 * np.sqrt(2 / row_counts.min())
            if ks_distances.min() > max(_MIN_KS_DISTANCE, sampling_noise):
                return True
        return False

    def estimate_width(self) -> int | None:
        """Return the smallest row width that fits the file's size and content, or None."""
        widths = (width for width in WIDTHS if self._value_count % width == 0)
        return next((width for width in widths if not self.has_mixed_columns(width)), None)


def has_extreme_values(values: ndarray) -> bool:
    """Return True if `values` seem to be other data, such as float64, read as float32.

    Zero, NaN, infinity and the largest float32 are usual no-data marks, so they do not count.
    """
    magnitudes = abs(values)
    is_tiny = (magnitudes > 0) & (magnitudes < 1e-20)
    is_huge = (magnitudes > 1e12) & (magnitudes < 3e38)
    return bool((is_tiny | is_huge).sum() > _MAX_EXTREME_SHARE * values.size)
