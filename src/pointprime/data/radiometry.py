"""One scale for colour and for intensity, whether a file stores 0 to 1, 8 bits or 16 bits."""

import numpy as np
from numpy import ndarray

FULL_SCALES = np.array([1, 255, 65535])
SAMPLE_SIZE = 20_000
OUTLIER_PERCENT = 1  # of the values, at either end, do not affect the scale
COLOUR_OVERSHOOT = 1.1  # saturated colour may exceed white, as 65,535 / 256 does when rounded


def _clip_outliers(values: ndarray) -> ndarray:
    """Return a sample of `values`, clipped to its percentiles."""
    sample = values[:: 1 + len(values) // SAMPLE_SIZE]
    percents = [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT]
    return sample.clip(*np.percentile(sample, percents, method="nearest"))


def _get_full_scale(value: float) -> int:
    return int(FULL_SCALES[FULL_SCALES[:-1].searchsorted(value)])


def infer_colour_range(rgb: ndarray) -> int | None:
    """Return the value of white in (points, 3) colours, or None if every point is black."""
    brightness = rgb.max(1)
    brightness = brightness[brightness > 0]
    if not len(brightness):
        return None
    return _get_full_scale(_clip_outliers(brightness).max() / COLOUR_OVERSHOOT)


def compute_intensity_statistics(values: ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation of `values`, with outliers clipped."""
    sample = _clip_outliers(values)
    return float(sample.mean()), float(sample.std())


def infer_intensity_factor(values: ndarray, reference_level: float) -> float | None:
    """Return the factor that puts `values` on the scale of a reference, or None if all are zero.

    `reference_level` is the root mean square of the reference's intensities. The full scales are
    255 times apart, so a dark or a bright file is not mistaken for one of another scale.
    """
    level = np.hypot(*compute_intensity_statistics(values))
    if not level or not reference_level:
        return None
    factors = _get_full_scale(reference_level) / FULL_SCALES
    return float(factors[abs(np.log(factors * level / reference_level)).argmin()])
