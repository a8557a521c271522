"""The search for each label's points among many clouds."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyproj
import shapely
from numpy import ndarray

from pointprime.data.scan import Scan
from pointprime.datasets.labels.geometry import (
    MAX_SNAP_DISTANCE,
    ScanPoints,
    Snap,
    select_polygon_points,
    snap_positions,
)
from pointprime.errors import raise_file_errors
from pointprime.io.labels import Label
from pointprime.sharding import map_files_across_ranks

# Headers can have stale bounds. Up to this many points are searched in spite of them, for labels
# that are found nowhere else.
MAX_UNBOUNDED_POINTS = 20_000_000
DUPLICATE_DISTANCE = 0.01  # metres: a point that overlapping tiles share
METRES_PER_DEGREE = 20_000  # of longitude, at a latitude of 80 degrees


class Match(NamedTuple):
    """The points of one cloud that one label selects."""

    label_index: int
    scan_index: int
    point_indices: ndarray  # empty if `snap` is beyond its tolerance
    snap: Snap | None  # of a point label
    has_local_frame: bool


@lru_cache(64)
def _get_transformer(
    source: pyproj.CRS | None, target: pyproj.CRS | None
) -> pyproj.Transformer | None:
    """Return None if coordinates are to be used as they are."""
    if not (source and target and source.geodetic_crs and target.geodetic_crs):
        return None
    if source.to_2d().equals(target.to_2d(), ignore_axis_order=True):
        return None
    return pyproj.Transformer.from_crs(source.to_2d(), target.to_2d(), always_xy=True)


class _ProjectedLabels:
    """The geometry of `labels`, with x and y in `crs`."""

    def __init__(self, labels: Sequence[Label], crs: pyproj.CRS | None) -> None:
        self.positions = np.array([label.position or (np.nan,) * 3 for label in labels])
        self.polygons = np.array([label.polygon for label in labels], object)
        rows_by_crs = defaultdict(list)
        for row, label in enumerate(labels):
            rows_by_crs[id(label.crs)].append(row)  # hashing a CRS is slow
        for rows in rows_by_crs.values():
            if transformer := _get_transformer(labels[rows[0]].crs, crs):
                x, y = transformer.transform(*self.positions[rows, :2].T)
                self.positions[rows, :2] = np.column_stack([x, y])
                self.polygons[rows] = shapely.transform(
                    self.polygons[rows], transformer.transform, interleaved=False
                )
        self.is_polygon = shapely.is_geometry(self.polygons)
        point_boxes = np.tile(self.positions[:, :2], 2)
        self.boxes = np.where(self.is_polygon[:, None], shapely.bounds(self.polygons), point_boxes)

    def find_within_bounds(self, scan: Scan) -> ndarray:
        """Return a mask of the labels that the header of `scan` does not rule out."""
        if scan.file.bounds is None:
            return np.ones(len(self.boxes), bool)
        margin = 2 * MAX_SNAP_DISTANCE / (scan.conventions.horizontal.metres or METRES_PER_DEGREE)
        low, high = scan.file.bounds[:, :2]
        return ((self.boxes[:, 2:] >= low - margin) & (self.boxes[:, :2] <= high + margin)).all(1)


class LabelMatcher:
    """Finds the points of `labels` in `scans`. Files that cannot hold a label are not read."""

    def __init__(self, labels: Sequence[Label], scans: Sequence[Scan]) -> None:
        self._labels = labels
        self._scans = scans
        self._projections: dict[pyproj.CRS | None, _ProjectedLabels] = {}
        self.errors: list[str] = []  # each starts with a label's row
        scan_indices = {os.path.realpath(scan.path): index for index, scan in enumerate(scans)}
        self._named_scans = np.full(len(labels), -1)
        for row, label in enumerate(labels):
            if label.file is None:
                continue
            self._named_scans[row] = scan_indices.get(os.path.realpath(label.file), -1)
            if self._named_scans[row] < 0:
                self.errors.append(
                    f"{label.row}: its file {label.file} is not in DATA. Add that file to DATA, or "
                    "correct the path, which is relative to the label file."
                )

    def _project_labels(self, scan: Scan) -> _ProjectedLabels:
        crs = scan.file.units.crs
        if crs not in self._projections:
            self._projections[crs] = _ProjectedLabels(self._labels, crs)
        return self._projections[crs]

    def find_matches(self) -> list[Match]:
        """Return all matches. A label with none, or with ambiguous ones, is added to `errors`."""
        is_pending = np.ones(len(self._labels), bool)
        matches = self._search_scans(is_pending, uses_bounds=True)
        is_pending[[match.label_index for match in matches if len(match.point_indices)]] = False
        bounded_scans = [scan for scan in self._scans if scan.file.bounds is not None]
        point_count = sum(scan.file.estimated_point_count for scan in bounded_scans)
        if is_pending.any() and 0 < point_count <= MAX_UNBOUNDED_POINTS:
            matches = [match for match in matches if not is_pending[match.label_index]]
            matches += self._search_scans(is_pending, uses_bounds=False)
        by_label: list[list[Match]] = [[] for _ in self._labels]
        for match in matches:
            by_label[match.label_index].append(match)
        return [
            match for pair in zip(self._labels, by_label) for match in self._select_matches(*pair)
        ]

    def _search_scans(self, is_pending: ndarray, uses_bounds: bool) -> list[Match]:
        search_scan = partial(self._search_scan, is_pending=is_pending, uses_bounds=uses_bounds)
        indices = range(len(self._scans))
        by_scan, errors = map_files_across_ranks(search_scan, indices, "Locating labels")
        raise_file_errors(errors)
        return [match for matches in by_scan for match in matches]

    def _search_scan(self, scan_index: int, is_pending: ndarray, uses_bounds: bool) -> list[Match]:
        scan = self._scans[scan_index]
        projected = self._project_labels(scan)
        is_candidate = self._named_scans < 0
        if uses_bounds:
            is_candidate &= projected.find_within_bounds(scan)
        is_candidate |= self._named_scans == scan_index
        is_candidate &= is_pending & np.isfinite(projected.boxes).all(1)
        is_on_map = np.isnan(projected.positions[is_candidate, 2]).any()
        if is_on_map and scan.conventions.up_axis != "z":
            raise scan.file.make_error(
                f"its vertical axis is {scan.conventions.up_axis}, and polygons and points without "
                "z need z to be up. Use point labels with x, y and z."
            )
        points = ScanPoints(scan)
        found: list[tuple[int, ndarray, Snap | None]] = []
        if rows := np.flatnonzero(is_candidate & ~projected.is_polygon).tolist():
            roundings = np.array([self._labels[row].rounding for row in rows])
            surfaces = [self._labels[row].surface for row in rows]
            snaps = snap_positions(points, projected.positions[rows], roundings, surfaces)
            for row, snap in zip(rows, snaps):
                if snap:
                    indices = [snap.point_index] if snap.distance <= snap.tolerance else []
                    found.append((row, np.array(indices, np.int64), snap))
        if rows := np.flatnonzero(is_candidate & projected.is_polygon).tolist():
            surfaces = [self._labels[row].surface for row in rows]
            selections = select_polygon_points(points, list(projected.polygons[rows]), surfaces)
            found += [(row, indices, None) for row, indices in zip(rows, selections)]
        has_local_frame = bool(found) and points.has_local_frame
        return [
            Match(row, scan_index, indices, snap, has_local_frame) for row, indices, snap in found
        ]

    def _select_matches(self, label: Label, candidates: list[Match]) -> list[Match]:
        """Return those of a label's `candidates`, one for each searched cloud, that it means."""
        matches = [match for match in candidates if len(match.point_indices)]
        if not matches:
            self.errors.append(f"{label.row}: {self._explain_miss(label, candidates)}")
            return []
        matches = [match for match in matches if match.snap and match.snap.is_exact] or matches
        local_paths = [
            self._scans[item.scan_index].path for item in matches if item.has_local_frame
        ]
        if len(local_paths) > 1:
            self.errors.append(
                f"{label.row}: fits both {local_paths[0]} and {local_paths[1]}, which have no "
                "common coordinate system. Name its cloud in a column 'file'."
            )
            return []
        distances = np.array([match.snap.distance if match.snap else 0 for match in matches])
        is_nearest = distances <= distances.min() + DUPLICATE_DISTANCE
        return [match for match, is_kept in zip(matches, is_nearest) if is_kept]

    def _explain_miss(self, label: Label, candidates: list[Match]) -> str:
        remedy = "Correct or delete it. Coordinates must be the cloud's, without a global shift."
        if label.crs and not all(scan.file.units.crs for scan in self._scans):
            remedy = (
                f"It is in {label.crs.name}, and DATA states no CRS. Export it in that of DATA."
            )
        snaps = [(match.snap, match.scan_index) for match in candidates if match.snap]
        if not snaps:
            return f"covers no valid point of DATA. {remedy}"
        snap, scan_index = min(snaps, key=lambda pair: pair[0].distance)
        return (
            f"has no point near it. The nearest valid one, in {self._scans[scan_index].path}, is "
            f"{snap.distance:.3g} m away, and the tolerance is {snap.tolerance:.2g} m. {remedy}"
        )
