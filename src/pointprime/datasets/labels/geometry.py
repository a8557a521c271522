"""The points of one cloud that a point label or a polygon selects."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy
import shapely
from numpy import ndarray

from pointprime.data.cloud import compute_cell_keys
from pointprime.data.scan import Scan, read_valid_chunks
from pointprime.data.statistics import compute_density

# A label snaps within SNAP_SPACINGS times the local point spacing, but within these limits.
SNAP_SPACINGS = 3
MIN_SNAP_DISTANCE = 0.05  # metres
MAX_SNAP_DISTANCE = 3  # metres
EXACT_DISTANCE = 2e-5  # metres: covers float32 in a sensor's frame
NEIGHBOUR_COUNT = 8  # from which the spacing is estimated, and a surface is chosen
SURFACE_CELL_POINTS = 8  # the mean count in a column whose top or bottom is labelled
SURFACE_DEPTHS = {"top": 1.0, "bottom": 0.3}  # metres, unless the columns are narrower


class Snap(NamedTuple):
    """The point that is nearest to a label. Lengths are in metres."""

    point_index: int
    distance: float
    tolerance: float
    is_exact: bool  # whether the label has this point's coordinates, as far as it stores them


class ScanPoints:
    """The valid points of `scan`, which can be read several times."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self._bounds = np.array([[np.inf, np.inf], [-np.inf, -np.inf]])

    def iterate_chunks(self) -> Iterator[tuple[ndarray, ndarray]]:
        """Yield (points,) indices in the file, and (points, 3) coordinates in its units."""
        start = 0
        for chunk, is_valid in read_valid_chunks(self.scan.file, ()):
            if is_valid.any():
                xyz = chunk.xyz[is_valid]
                self._bounds[0] = np.minimum(self._bounds[0], xyz[:, :2].min(0))
                self._bounds[1] = np.maximum(self._bounds[1], xyz[:, :2].max(0))
                yield start + np.flatnonzero(is_valid), xyz
            start += len(is_valid)

    def convert_to_metres(self, xyz: ndarray) -> ndarray:
        """Return a copy of (points, 3) file coordinates, in metres with z up."""
        converted = np.array(xyz, float)
        self.scan.frame.transform_points(converted)
        return converted

    @property
    def has_local_frame(self) -> bool:
        """Whether it has no CRS and lies around its origin. Valid after a complete iteration."""
        low, high = self._bounds
        extent = (high - low).max()
        is_near_origin = (low - extent <= 0).all() and (high + extent >= 0).all()
        return not self.scan.file.units.crs and bool(is_near_origin)


def snap_positions(
    points: ScanPoints, positions: ndarray, roundings: ndarray, surfaces: Sequence[str | None]
) -> list[Snap | None]:
    """Return the nearest point to each of the (labels, 3) `positions`, in the file's units.

    A position whose z is NaN selects the top or bottom point among its horizontal neighbours, as
    `surfaces` says. `roundings` are the largest errors of the positions.
    """
    has_z = ~np.isnan(positions[:, 2])
    positions = np.nan_to_num(positions)
    targets = points.convert_to_metres(positions)
    errors = points.convert_to_metres(positions + roundings) - targets
    is_finite = np.isfinite(targets + errors).all(1)
    snaps: list[Snap | None] = [None] * len(positions)
    for axis_count, is_selected in ((3, has_z), (2, ~has_z)):
        rows = np.flatnonzero(is_selected & is_finite)
        if len(rows):
            neighbours = _find_neighbours(points, targets[rows, :axis_count])
            for row, candidates in zip(rows.tolist(), neighbours):
                error = float(np.linalg.norm(errors[row, :axis_count]))
                surface = None if axis_count == 3 else surfaces[row]
                snaps[row] = _choose_point(candidates, axis_count, error, surface)
    return snaps


def _find_neighbours(points: ScanPoints, targets: ndarray) -> ndarray:
    """Return (labels, neighbours, 5), nearest first: distance, point index, and x, y and z."""
    nearest = np.empty((len(targets), 0, 5))
    for indices, xyz in points.iterate_chunks():
        xyz = points.convert_to_metres(xyz)
        tree = scipy.spatial.KDTree(
            xyz[:, : targets.shape[1]], 64, compact_nodes=False, balanced_tree=False
        )
        distances, rows = tree.query(targets, range(1, min(NEIGHBOUR_COUNT, len(xyz)) + 1))
        rows = rows.clip(max=len(xyz) - 1)  # a distance that overflows has no neighbour
        candidates = np.dstack([distances, indices[rows], xyz[rows]])
        nearest = np.concatenate([nearest, candidates], 1)
        order = nearest[:, :, 0].argsort(1, kind="stable")[:, :NEIGHBOUR_COUNT]
        nearest = np.take_along_axis(nearest, order[:, :, None], 1)
    return nearest


def _choose_point(
    candidates: ndarray, axis_count: int, rounding_error: float, surface: str | None
) -> Snap | None:
    if not len(candidates):
        return None
    distances = candidates[:, 0]
    xyz = candidates[:, 2:]
    gaps = np.linalg.norm(xyz[:, None, :axis_count] - xyz[None, :, :axis_count], axis=2)
    spacing = np.median(gaps.min(1, initial=MAX_SNAP_DISTANCE, where=gaps > 0))
    tolerance = np.clip(SNAP_SPACINGS * spacing, MIN_SNAP_DISTANCE, MAX_SNAP_DISTANCE)
    tolerance += min(rounding_error, MAX_SNAP_DISTANCE)
    exact_distance = min(rounding_error, MIN_SNAP_DISTANCE) + EXACT_DISTANCE
    is_exact = distances[0] <= exact_distance
    choice = 0
    if surface in SURFACE_DEPTHS and distances[0] <= tolerance:
        is_near = distances <= (exact_distance if is_exact else tolerance)
        heights = xyz[is_near, 2] * (1 if surface == "top" else -1)
        choice = int(np.argmax(heights >= heights.max() - SURFACE_DEPTHS[surface]))
    return Snap(int(candidates[choice, 1]), float(distances[0]), float(tolerance), bool(is_exact))


def select_polygon_points(
    points: ScanPoints, polygons: Sequence[shapely.Geometry], surfaces: Sequence[str | None]
) -> list[ndarray]:
    """Return the indices of the points on each polygon's surface. Polygons are in file units."""
    shapely.prepare(polygons)
    parts: list[list[ndarray]] = [[np.empty((0, 4))] for _ in polygons]
    for indices, xyz in points.iterate_chunks():
        order = xyz[:, 0].argsort()
        x = xyz[order, 0]
        y = xyz[order, 1]
        for polygon, polygon_parts in zip(polygons, parts):
            west, south, east, north = polygon.bounds
            start, end = x.searchsorted([west, east])
            rows = start + np.flatnonzero((south < y[start:end]) & (y[start:end] < north))
            rows = order[rows[shapely.contains_xy(polygon, x[rows], y[rows])]]
            if len(rows):
                metres = points.convert_to_metres(xyz[rows])
                polygon_parts.append(np.column_stack([metres, indices[rows]]))
    selections = []
    for polygon_parts, surface in zip(parts, surfaces):
        table = np.concatenate(polygon_parts)
        if len(table) and surface in SURFACE_DEPTHS:
            table = table[_find_surface(table[:, :3], surface)]
        selections.append(table[:, 3].astype(np.int64))
    return selections


def _find_surface(xyz: ndarray, surface: str) -> ndarray:
    """Return a mask of the points near the top, or the bottom, of their vertical column."""
    side = max(np.ptp(xyz[:, :2], axis=0).max(), MIN_SNAP_DISTANCE)
    for _ in range(3):  # the occupied area, and so the density, depends on the cell size
        side = np.sqrt(SURFACE_CELL_POINTS / compute_density(xyz, side / 4))
    _, columns = np.unique(compute_cell_keys(xyz[:, :2], side), return_inverse=True)
    heights = xyz[:, 2] * (1 if surface == "top" else -1)
    extremes = np.full(columns.max() + 1, -np.inf)
    np.maximum.at(extremes, columns, heights)
    return heights >= extremes[columns] - min(side, SURFACE_DEPTHS[surface])
