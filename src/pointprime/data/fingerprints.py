"""Fingerprints that recognise a cloud's points in another format, order or precision.

A fingerprint has two parts:

- A bottom-k sketch (Broder 1997) of the occupied 1 cm cells, which estimates the share of one
  cloud that another contains. Each cell has a 32-bit hash. One square kilometre, 100 m high, has
  over 20,000 cells for each value, so no position can be recovered from it.
- The number of points, their standard deviations and their centroid modulo about 31 m. These
  recognise a whole copy whose coordinates are rounded too coarsely for the cells to match.
"""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy import ndarray

from pointprime.data.scan import Scan

CELL_SIZE = 0.01  # in the coordinates' units, which are usually metres
# Cells are centred on whole centimetres, so rounding to centimetres keeps a point in its cell.
# The small excess keeps their borders off the millimetres, where float32 would decide the side.
CELL_OFFSET = 0.5372
SKETCH_SIZE = 1024
MIN_SKETCH_SIZE = 16
MAX_STORED_HASHES = 1 << 16  # in one model, unless its files need more at MIN_SKETCH_SIZE each
MIN_SHARED_FRACTION = 0.35  # of the smaller cloud; overlapping borders and rescans share less
MIN_SKETCHED_DEVIATION = 10 * CELL_SIZE  # smaller objects would fill the same cells
CENTROID_PERIOD = 10 * np.pi  # irrational, so that no regular tiling repeats with it
MIN_SUMMARY_POINTS = 100
MAX_RESOLUTION = 1
_FINE_RESOLUTION = CELL_SIZE / 5
_RESOLUTION_SAMPLE_SIZE = 4096
_MAX_COORDINATE = 1e12
_MAX_HASH = 2**32 - 1
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
_SUMMARY = np.dtype(
    [
        ("point_count", "<u8"),
        ("centroid", "<f4", 3),  # modulo CENTROID_PERIOD
        ("deviation", "<f4", 3),
        ("resolution", "<f4", 3),  # the step in which coordinates are stored
        ("hash_limit", "<u4"),  # the sketch holds every hash up to this one
    ]
)


@dataclass(frozen=True)
class Fingerprint:
    summary: ndarray  # (1,) of _SUMMARY
    hashes: ndarray  # (at most SKETCH_SIZE,) uint32, sorted

    def truncate_sketch(self, size: int) -> Self:
        """Return a copy with at most `size` hashes."""
        if len(self.hashes) <= size:
            return self
        summary = self.summary.copy()
        summary["hash_limit"] = self.hashes[size - 1]
        return replace(self, summary=summary, hashes=self.hashes[:size])

    def to_text(self) -> str:
        """Return the Base64 form that a model stores."""
        return base64.b64encode(
            self.summary.tobytes() + self.hashes.astype("<u4").tobytes()
        ).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the result of `to_text`."""
        data = base64.b64decode(text)
        return cls(
            np.frombuffer(data, _SUMMARY, 1), np.frombuffer(data[_SUMMARY.itemsize :], "<u4")
        )


def _hash_cells(axes: ndarray) -> ndarray:
    """Return the (points,) uint32 hash of each point's cell, from (3, points) coordinates."""
    keys = np.zeros(axes.shape[1], np.uint64)
    for axis, multiplier in zip(axes, _MULTIPLIERS):
        keys += np.floor(axis / CELL_SIZE + CELL_OFFSET).astype(np.int64).view(np.uint64)
        keys *= multiplier
        keys ^= keys >> np.uint64(31)
    keys *= _MULTIPLIERS[0]
    return (keys >> np.uint64(32)).astype(np.uint32)


def _estimate_resolution(axes: ndarray) -> ndarray:
    """Return the smallest step between the values on each axis, or 0 where they are all equal."""
    steps = np.diff(np.sort(axes[:, :_RESOLUTION_SAMPLE_SIZE]))
    resolution = steps.min(1, initial=MAX_RESOLUTION, where=steps > 0)
    return resolution * steps.any(1)


def compute_fingerprint(chunks: Iterable[ndarray]) -> Fingerprint:
    """Return the fingerprint of a cloud, given as (points, 3) float64 chunks in any order."""
    summary = np.zeros(1, _SUMMARY)
    hashes = np.empty(0, np.uint32)
    origin, sums, square_sums = np.zeros((3, 3))
    point_count = 0
    for xyz in chunks:
        axes = np.array(xyz.T, order="C")
        if not abs(axes).max(initial=0) < _MAX_COORDINATE:
            axes = axes[:, (abs(axes) < _MAX_COORDINATE).all(0)]
        if not axes.size:
            continue
        if not point_count:
            origin = axes[:, 0].copy()
            summary["resolution"] = _estimate_resolution(axes)
        candidates = np.sort(np.concatenate([hashes, _hash_cells(axes)]))
        # One more than the sketch keeps, so that truncation shows that there were more.
        hashes = candidates[np.append(True, candidates[1:] != candidates[:-1])][: SKETCH_SIZE + 1]
        axes -= origin[:, None]
        sums += axes.sum(1)
        square_sums += np.einsum("ij,ij->i", axes, axes)
        point_count += axes.shape[1]
    mean = sums / max(point_count, 1)
    deviation = np.sqrt(np.maximum(square_sums / max(point_count, 1) - mean**2, 0))
    summary["point_count"] = point_count
    summary["centroid"] = ((origin + mean) % CENTROID_PERIOD).round(5)
    summary["deviation"] = deviation.round(5)
    summary["hash_limit"] = _MAX_HASH
    if np.median(deviation) < MIN_SKETCHED_DEVIATION and point_count >= MIN_SUMMARY_POINTS:
        hashes = hashes[:0]
    return Fingerprint(summary, hashes.copy()).truncate_sketch(SKETCH_SIZE)


def compute_scan_fingerprints(scan: Scan) -> list[Fingerprint]:
    """Return the fingerprint of the file's own coordinates, and another in metres if they differ.

    An export keeps the numbers and may lose the units. A conversion keeps only the lengths.
    """
    fingerprints = [compute_fingerprint(chunk.xyz for chunk in scan.file.read_chunks())]
    stated_units = filter(None, (scan.file.units.horizontal, scan.file.units.vertical))
    given_units = {scan.options.units, scan.options.vertical_units} - {None, "m"}
    if given_units or any(unit.metres != 1 for unit in stated_units):
        fingerprints.append(compute_fingerprint(cloud.xyz for cloud in scan.read_clouds()))
    return fingerprints


def encode_fingerprints(fingerprints: Sequence[Fingerprint]) -> tuple[str, ...]:
    """Return the distinct fingerprints as text, with sketches short enough to store in a model."""
    size = max(MAX_STORED_HASHES // max(len(fingerprints), 1), MIN_SKETCH_SIZE)
    texts = (fingerprint.truncate_sketch(size).to_text() for fingerprint in fingerprints)
    return tuple(dict.fromkeys(texts))


class FingerprintIndex:
    """Finds which of one or more `fingerprints` has the same points as another."""

    def __init__(self, fingerprints: Sequence[Fingerprint]) -> None:
        self._summaries = np.concatenate([item.summary for item in fingerprints])
        self._sizes = np.array([len(item.hashes) for item in fingerprints])
        hashes = np.concatenate([item.hashes for item in fingerprints])
        owners = np.repeat(np.arange(len(fingerprints)), self._sizes)
        self._owner_keys = owners << 32 | hashes  # sorted by fingerprint, then by hash
        self._starts = self._sizes.cumsum() - self._sizes
        order = hashes.argsort()
        self._sorted_hashes = hashes[order]
        self._sorted_owners = owners[order]

    def find_match(self, query: Fingerprint) -> int | None:
        """Return the index of a cloud that is a copy of `query`, a part of it, or contains it."""
        matches = [*self._match_sketches(query), *self._match_summaries(query)]
        return int(min(matches)) if matches else None

    def _match_sketches(self, query: Fingerprint) -> ndarray:
        starts = self._sorted_hashes.searchsorted(query.hashes)
        counts = self._sorted_hashes.searchsorted(query.hashes, "right") - starts
        positions = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        indices, shared_counts = np.unique(self._sorted_owners[positions], return_counts=True)

        # Below the lower of two limits, both sketches are samples of their clouds at one rate.
        limits = np.minimum(self._summaries["hash_limit"][indices], query.summary["hash_limit"])
        ends = self._owner_keys.searchsorted(indices << 32 | limits, "right")
        sample_sizes = np.minimum(
            ends - self._starts[indices], query.hashes.searchsorted(limits, "right")
        )
        margins = 1.5 * np.sqrt(sample_sizes)  # three standard deviations of a binomial count
        is_contained = shared_counts >= MIN_SHARED_FRACTION * sample_sizes + margins
        is_identical = (shared_counts == self._sizes[indices]) & (
            shared_counts == len(query.hashes)
        )
        return indices[is_contained | is_identical]

    def _match_summaries(self, query: Fingerprint) -> ndarray:
        point_count = query.summary["point_count"]
        indices = np.flatnonzero(self._summaries["point_count"] == point_count)
        if point_count[0] < MIN_SUMMARY_POINTS:
            return indices[:0]
        summaries = self._summaries[indices]
        # Rounding moves each point, and so the centroid and the deviations, by under one step.
        resolutions = np.maximum(summaries["resolution"], query.summary["resolution"])
        tolerances = resolutions + 2e-5 + 1e-6 * summaries["deviation"]
        shifts = abs(summaries["centroid"] - query.summary["centroid"])
        is_close = np.minimum(shifts, CENTROID_PERIOD - shifts) <= tolerances
        is_close &= abs(summaries["deviation"] - query.summary["deviation"]) <= tolerances
        # Where both are stored finely, the sketches decide, as they can tell a rescan from a copy.
        has_sketches = (self._sizes[indices] > 0) & (len(query.hashes) > 0)
        is_undecided = ~has_sketches | (resolutions.max(1) > _FINE_RESOLUTION)
        return indices[is_close.all(1) & is_undecided]
