"""Labelled, upright 3D boxes in memory."""

import unicodedata
from typing import NamedTuple

import numpy as np
from numpy import ndarray


class Boxes(NamedTuple):
    values: ndarray  # (boxes, 7) float64: centre, full size, and yaw in radians about +z
    labels: list[str]  # the class name or class code of each box

    @classmethod
    def from_arrays(cls, values: object, labels: object) -> "Boxes":
        """Build from array-likes. Labels become NFC strings, so equivalent spellings are equal."""
        names = map(str, np.asarray(labels, object).reshape(-1))
        normalised_names = [unicodedata.normalize("NFC", name) for name in names]
        return cls(np.array(values, float).reshape(-1, 7), normalised_names)
