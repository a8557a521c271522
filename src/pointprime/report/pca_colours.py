"""Features as colours, by principal component analysis (PCA)."""

import numpy as np
from numpy import ndarray

MAX_FIT_ROWS = 20_000
MIN_FIT_ROWS = 1000  # a fit to fewer rows is replaced on the next call


class PcaColours:
    """Maps the three leading principal components to RGB.

    It is fitted to the first features that it is given, so that all tiles share their colours.
    """

    def __init__(self) -> None:
        self._fitted_row_count = 0

    def _fit_components(self, features: ndarray) -> None:
        sample = features[:: 1 + len(features) // MAX_FIT_ROWS]
        centred = sample - sample.mean(0)
        _, eigenvectors = np.linalg.eigh(centred.T @ centred)  # by ascending eigenvalue
        self._components = eigenvectors[:, :-4:-1]
        low, high = np.percentile(sample @ self._components, [2, 98], axis=0).astype(np.float32)
        self._offset = low
        self._scale = 255 / np.maximum(high - low, 1e-6)
        self._fitted_row_count = len(features)

    def colour_features(self, features: ndarray) -> ndarray:
        """Return (rows, 3) uint8 colours for (rows, width) `features`."""
        if self._fitted_row_count < MIN_FIT_ROWS:
            self._fit_components(features)
        colours = (features @ self._components - self._offset) * self._scale
        return colours.clip(0, 255).astype(np.uint8)
