"""Recognition of coordinates that stand for a missing measurement."""

import numpy as np
from numpy import ndarray

MAX_COORDINATE = 1e12  # beyond this, a value is a marker such as the largest float32
# The last two are the largest int32 and uint32. The tolerance covers their rounding to float32.
SENTINELS = (-9999, -32767, -32768, -99999, -999999, -(2**31), 2**31 - 1, 2**32 - 1)
SENTINEL_TOLERANCE = 1e-9  # relative. Scaled integers, as in LAS, do not decode exactly.
SENTINEL_NEIGHBOURHOOD = 0.01  # relative
MIN_SENTINEL_NEIGHBOURS = 2
MAX_REAL_ORIGIN_POINTS = 2  # one measurement, which may be stored twice
MAX_ORIGIN_SPACINGS = 1.5  # a corner of a regular grid is one spacing from its neighbours


def find_measured(xyz: ndarray) -> ndarray:
    """Return a (points,) mask of the rows of `xyz`, in the file's own units, that are measurements.

    A sentinel value, or a point at exactly (0, 0, 0), is a measurement only if other points lie
    near it, as they do in a cloud that happens to extend there.
    """
    measured = np.ones(len(xyz), bool)
    low = xyz.min(initial=0)
    high = xyz.max(initial=0)
    if not -MAX_COORDINATE < low <= high < MAX_COORDINATE:
        measured = (abs(xyz) < MAX_COORDINATE).all(1)
        low = xyz[measured].min(initial=0)
        high = xyz[measured].max(initial=0)
    sentinels = [value for value in SENTINELS if low - 1 <= value <= high + 1]
    for axis in xyz.T if sentinels else ():
        measured &= ~_find_isolated_sentinels(axis, sentinels)

    at_origin = np.flatnonzero(xyz[:, 0] == 0)
    at_origin = at_origin[~xyz[at_origin].any(1)]
    if len(at_origin):
        measured[at_origin] = False
        if len(at_origin) <= MAX_REAL_ORIGIN_POINTS:
            measured[at_origin] = _is_origin_in_cloud(xyz[measured])
    return measured


def _is_origin_in_cloud(xyz: ndarray) -> bool:
    """Return whether the origin is near `xyz`, relative to their extent or their local spacing."""
    if not len(xyz):
        return True
    distances = abs(xyz).max(1)
    offsets = abs(xyz - xyz[distances.argmin()]).max(1)
    spacing = offsets.min(initial=np.inf, where=offsets > 0)
    return bool(distances.min() < max(np.median(distances) / 10, MAX_ORIGIN_SPACINGS * spacing))


def _find_isolated_sentinels(values: ndarray, sentinels: list[int]) -> ndarray:
    """Return a mask of the `values` that are one of `sentinels`, and far from real values."""
    masks = {value: abs(values - value) <= SENTINEL_TOLERANCE * abs(value) for value in sentinels}
    is_ordinary = ~np.any(list(masks.values()), 0)
    is_isolated = np.zeros(len(values), bool)
    for sentinel, is_marked in masks.items():
        if is_marked.any():
            is_near = abs(values - sentinel) < SENTINEL_NEIGHBOURHOOD * abs(sentinel)
            if np.count_nonzero(is_near & is_ordinary) < MIN_SENTINEL_NEIGHBOURS:
                is_isolated |= is_marked
    return is_isolated
