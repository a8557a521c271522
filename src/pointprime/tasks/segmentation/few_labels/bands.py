"""The heights at which a user's labels divide low, medium and high vegetation."""

import numpy as np
from numpy import ndarray

CANDIDATES = np.geomspace(0.1, 20, 240)  # metres
ERROR_RATE = 0.03  # the assumed share of labels whose height is outside their band
PRIOR_DEVIATION = 0.7  # of the logarithm of a bound, from the initial model's
MIN_BAND_SHARE = 1e-3
MIN_AGREEMENT = 0.8  # of the labels. With less, the classes are no bands of height.


def fit_vegetation_heights(
    heights: ndarray, bands: ndarray, background: ndarray, initial: tuple[float, float]
) -> tuple[float, float] | None:
    """Return the two most probable bounds, or None if heights do not explain the labels.

    Each label is taken as a random point of its band. A band with few points is therefore no wider
    than its labels need, however far away those of the next band are.

    Args:
        heights: (labels,) metres above the ground.
        bands: (labels,) 0, 1 or 2, for low, medium and high.
        background: (points,) heights of random points of vegetation and ground.
        initial: The bounds to prefer where the labels leave a choice.
    """

    def count_below(values: ndarray) -> ndarray:
        return np.sort(values).searchsorted(CANDIDATES)

    def count_within(values: ndarray) -> list[ndarray]:
        """Return each band's count, for each pair of a lower and an upper bound."""
        below = count_below(values)
        return [below[:, None], below[None] - below[:, None], len(values) - below[None]]

    log_ratios = np.log(CANDIDATES[:, None] / np.maximum(initial, CANDIDATES[0])) / PRIOR_DEVIATION
    log_posterior = -(np.square(log_ratios[:, :1]) + np.square(log_ratios[:, 1])) / 2
    agreement = np.zeros_like(log_posterior)
    for band, background_counts in enumerate(count_within(background)):
        shares = (background_counts / max(len(background), 1)).clip(MIN_BAND_SHARE)
        counts = count_within(heights[bands == band])[band]
        log_posterior += counts * np.log1p((1 - ERROR_RATE) / ERROR_RATE / shares)
        agreement += counts
    log_posterior[np.tril_indices(len(CANDIDATES))] = -np.inf
    best = np.unravel_index(log_posterior.argmax(), log_posterior.shape)
    if agreement[best] < MIN_AGREEMENT * len(heights):
        return None
    lower, upper = (round(float(CANDIDATES[index]), 2) for index in best)
    return lower, upper
