"""Adjacent files in one coordinate system, each of which takes its margin from the others."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import Cloud, compute_cell_keys
from pointprime.data.frames import build_frame
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.scan import Scan
from pointprime.data.tiling import MARGIN_CELLS
from pointprime.errors import PointprimeError

CACHE_BYTES = 512 << 20  # of decoded borders
MAX_OVERLAP_SHARE = 0.5  # of the smaller file's bounds. With more, both are scans of one site.
MIN_ORIGIN_DISTANCE = 1000  # in file units, for a file without a CRS to be in map coordinates
OVERLAP_CELL_VOXELS = 4  # the side of the cells in which a file's own points exclude all others


def _is_in_map_coordinates(scan: Scan) -> bool:
    """A scan in its sensor's frame surrounds the origin, or is near it."""
    bounds = scan.file.bounds
    if bounds is None or not np.isfinite(bounds).all() or scan.conventions.up_axis != "z":
        return False
    crs = scan.file.units.crs
    origin_distance = np.maximum(bounds[0, :2], -bounds[1, :2]).max()
    is_georeferenced = crs is not None and (crs.is_projected or crs.is_geographic)
    return bool(origin_distance > (0 if is_georeferenced else MIN_ORIGIN_DISTANCE))


def _share_coordinate_system(first: Scan, second: Scan) -> bool:
    first_crs, second_crs = first.file.units.crs, second.file.units.crs
    return (
        first.conventions.horizontal == second.conventions.horizontal
        and first.conventions.vertical == second.conventions.vertical
        and (first_crs is None) == (second_crs is None)
        and first_crs == second_crs
    )


def _is_within(xyz: ndarray, box: ndarray) -> ndarray:
    """Return which of the (points, 2 or 3) `xyz` are strictly inside the (2, 2) `box`."""
    x, y = xyz.T[:2]
    return (box[0, 0] < x) & (x < box[1, 0]) & (box[0, 1] < y) & (y < box[1, 1])


class Survey:
    """The adjacency of `scans` by the bounds in their headers, for a model with `config`.

    A file's border is decoded when a neighbour first needs it, and the latest ones are cached.
    """

    def __init__(self, scans: Iterable[Scan], config: PreprocessingConfig) -> None:
        self._config = config
        self._scans: list[Scan] = []
        boxes = []
        margin_boxes = []
        for scan in filter(_is_in_map_coordinates, scans):
            with suppress(PointprimeError):  # the file's own job reports it
                margin_boxes.append(self._compute_margin_box(scan))
                assert scan.file.bounds is not None
                boxes.append(scan.file.bounds[:, :2])
                self._scans.append(scan)
        self._boxes = np.reshape(boxes, (-1, 2, 2))  # in the files' units
        self._margin_boxes = np.reshape(margin_boxes, (-1, 2, 2))
        self._indices: dict[Path, int] = {scan.path: i for i, scan in enumerate(self._scans)}
        self._borders = OrderedDict[int, list[Cloud]]()
        self._cached_bytes = 0

    def _compute_margin_box(self, scan: Scan) -> ndarray:
        bounds = scan.file.bounds
        assert bounds is not None
        corners = bounds.astype(np.float64)
        build_frame(scan.file, scan.conventions, bounds).transform_points(corners)
        units_per_metre = np.ptp(bounds[:, :2], axis=0) / np.ptp(corners[:, :2], axis=0)
        margin = (MARGIN_CELLS + 1) * self._config.sampler.cell_size * units_per_metre
        return bounds[:, :2] + [-margin, margin]

    def _compute_overlaps(self, box: ndarray) -> ndarray:
        """Return the (files,) area that each file's bounds share with `box`."""
        sides = np.minimum(self._boxes[:, 1], box[1]) - np.maximum(self._boxes[:, 0], box[0])
        return sides.clip(0).prod(1)

    def _find_neighbour_indices(self, index: int) -> list[int]:
        areas = np.ptp(self._boxes, axis=1).prod(1)
        overlap_shares = self._compute_overlaps(self._boxes[index]) / areas.clip(max=areas[index])
        is_near = self._compute_overlaps(self._margin_boxes[index]) > 0
        candidates = np.flatnonzero(is_near & (overlap_shares <= MAX_OVERLAP_SHARE)).tolist()
        scan = self._scans[index]
        return [other for other in candidates if _share_coordinate_system(scan, self._scans[other])]

    def find_neighbours(self, scan: Scan) -> list[Scan]:
        """Return the files from which `scan` takes its margin."""
        if scan.path not in self._indices:
            return []
        indices = self._find_neighbour_indices(self._indices[scan.path])
        return [self._scans[index] for index in indices]

    def append_margin(self, scan: Scan, clouds: Iterable[Cloud]) -> Iterator[Cloud]:
        """Yield `clouds`, which are the chunks of `scan`, and then its neighbours' nearby points.

        Where files overlap, as buffered tiles do, only the points of `scan` are used.
        """
        index = self._indices.get(scan.path)
        neighbours = [] if index is None else self._find_neighbour_indices(index)
        if index is None or not neighbours:
            yield from clouds
            return
        has_overlap = self._compute_overlaps(self._boxes[index])[neighbours].any()
        cell_size = OVERLAP_CELL_VOXELS * self._config.scale
        occupied_cells = [np.empty(0, np.int64)]
        for cloud in clouds:
            if has_overlap:
                occupied_cells.append(np.unique(compute_cell_keys(cloud.xyz[:, :2], cell_size)))
            yield cloud
        for border in self._iterate_borders(neighbours):
            margin = border.take(_is_within(border.xyz, self._margin_boxes[index]))
            is_overlap = _is_within(margin.xyz, self._boxes[index])
            scan.frame.transform_points(margin.xyz)
            if is_overlap.any():
                cells = compute_cell_keys(margin.xyz[:, :2], cell_size)
                margin = margin.take(~(is_overlap & np.isin(cells, np.concatenate(occupied_cells))))
            if len(margin):
                yield replace(margin, is_margin=True)

    def _iterate_borders(self, indices: Sequence[int]) -> Iterator[Cloud]:
        for index in indices:
            if index not in self._borders:
                self._borders[index] = self._read_border(index)
                self._cached_bytes += sum(cloud.rows.nbytes for cloud in self._borders[index])
            self._borders.move_to_end(index)
            yield from self._borders[index]
            while self._cached_bytes > CACHE_BYTES:
                _, evicted = self._borders.popitem(last=False)
                self._cached_bytes -= sum(cloud.rows.nbytes for cloud in evicted)

    def _read_border(self, index: int) -> list[Cloud]:
        """Return the points that are in any neighbour's margin, in the file's own coordinates."""
        boxes = self._margin_boxes[self._find_neighbour_indices(index)]
        inputs = self._config.inputs
        chunks = self._scans[index].read_raw_clouds(inputs.fields, None, inputs.intensity_level)
        try:
            return [
                chunk.take(np.any([_is_within(chunk.xyz, box) for box in boxes], 0))
                for chunk in chunks
                if len(boxes)
            ]
        except PointprimeError:  # a damaged file fails its own job, and no other
            return []
