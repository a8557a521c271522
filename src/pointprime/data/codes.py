"""Limits on class codes, and counting them."""

from collections import Counter
from collections.abc import Container

import numpy as np
from numpy import ndarray

from pointprime.io.pointfile import PointFile

UNLABELLED = -1  # the class index of a point that is left out of the loss
NEGATIVE_UNLABELLED_CODES = (-1, -100)  # the latter is the `ignore_index` of torch
MAX_CODE = 2**53  # the largest integer that float64 holds exactly
MAX_CODE_COUNT = 1000  # a field with more values holds something other than classes


def count_codes(codes: ndarray) -> Counter[int]:
    """Return the number of points with each code. NaN, as from an empty cell, is no code."""
    distinct, counts = np.unique(codes[abs(codes) <= MAX_CODE], return_counts=True)
    return Counter(dict(zip(map(int, distinct), counts.tolist())))


def choose_unlabelled_code(codes: Container[int], setting: int) -> int:
    """Return which of a file's `codes` means no label, given the setting `unlabelled_code`."""
    if setting == 0 and 0 in codes:  # beside a negative marker, 0 is a class
        return next((code for code in NEGATIVE_UNLABELLED_CODES if code in codes), 0)
    return setting


def check_class_codes(file: PointFile, field: str, values: ndarray) -> None:
    """Refuse a floating-point field that holds anything but whole numbers and NaN."""
    invalid = values[(abs(values) > MAX_CODE) | (values > np.floor(values))]
    if len(invalid):
        raise file.make_error(
            f"its field '{field}' has the value {invalid[0]:g}, which is no class code. "
            "Class codes are whole numbers, without fractions; --label-field names another field."
        )
