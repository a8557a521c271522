"""Where the errors are: rasters of the true and predicted classes, and of the error rate."""

from collections.abc import Sequence

import numpy as np
import scipy
from numpy import ndarray

from pointprime.datasets.classes import Classes
from pointprime.pipeline.task import ErrorMap
from pointprime.tasks.segmentation.file_scores import FileComparison

SAMPLE_POINTS = 1_000_000  # of all files together
MIN_FILE_SAMPLE_POINTS = 200
MAX_SIDE_CELLS = 240
POINTS_PER_CELL = 8
MAX_MAP_COUNT = 4
MAX_GAP = 0.5  # between the files of one map, relative to the longer side of either
OUTLIER_PERCENTILE = 0.2


def get_sample_size(file_count: int) -> int:
    """Return the number of points to keep of each file."""
    return max(SAMPLE_POINTS // file_count, MIN_FILE_SAMPLE_POINTS)


def make_error_maps(comparisons: Sequence[FileComparison], classes: Classes) -> list[ErrorMap]:
    """Return a map of each of the few groups of nearby files that have the most errors."""
    samples = {item.path: _map_to_classes(item.sample, classes) for item in comparisons}
    paths = np.array([path for path, sample in samples.items() if len(sample)])
    if not len(paths):
        return []
    group_indices = _group_files([samples[path] for path in paths])
    groups = [paths[group_indices == index].tolist() for index in np.unique(group_indices)]
    error_counts = {
        item.path: sum(
            count
            for (code, predicted), count in item.pairs.items()
            if classes.get_point_class(code) not in (None, predicted)
        )
        for item in comparisons
    }
    groups.sort(key=lambda group: -sum(map(error_counts.__getitem__, group)))
    return [
        _rasterise_sample(group, np.concatenate([samples[path] for path in group]))
        for group in groups[:MAX_MAP_COUNT]
    ]


def _map_to_classes(sample: ndarray, classes: Classes) -> ndarray:
    """Return the labelled rows of `sample`, with class codes in place of the true raw codes."""
    codes, inverse = np.unique(sample[:, 2], return_inverse=True)
    class_codes = np.array(list(map(classes.get_point_class, codes.tolist())), float)[inverse]
    return np.column_stack([sample[:, :2], class_codes, sample[:, 3]])[~np.isnan(class_codes)]


def _compute_bounds(sample: ndarray) -> ndarray:
    """Return the (2, 2) bounds of a sample, without any points that lie far outside the rest."""
    xy = sample[:, :2]
    low, high = np.percentile(xy, [OUTLIER_PERCENTILE, 100 - OUTLIER_PERCENTILE], axis=0)
    slack = (high - low).max() / 20
    return np.array([np.maximum(xy.min(0), low - slack), np.minimum(xy.max(0), high + slack)])


def _group_files(samples: Sequence[ndarray]) -> ndarray:
    """Return each file's index of a connected group."""
    boxes = np.array(list(map(_compute_bounds, samples)))
    radii = (0.5 + MAX_GAP / 2) * np.ptp(boxes, axis=1).max(1)
    centres = boxes.mean(1)
    neighbour_count = min(len(boxes), 16)
    distances, neighbours = scipy.spatial.KDTree(centres).query(
        centres, range(1, neighbour_count + 1), p=np.inf
    )
    rows, ranks = np.nonzero(distances <= radii[:, None] + radii[neighbours])
    edges = np.ones(len(rows)), (rows, neighbours[rows, ranks])
    graph = scipy.sparse.coo_array(edges, shape=(len(boxes),) * 2)
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _rasterise_sample(paths: list[str], sample: ndarray) -> ErrorMap:
    low, high = _compute_bounds(sample)
    sample = sample[((low <= sample[:, :2]) & (sample[:, :2] <= high)).all(1)]
    sides = high - low
    cell_size = max(
        np.sqrt(POINTS_PER_CELL * sides.prod() / max(len(sample), 1)), sides.max() / MAX_SIDE_CELLS
    )
    cell_size = float(cell_size or 1)
    column_count, row_count = (sides // cell_size).astype(int) + 1
    columns, rows = ((sample[:, :2] - low) // cell_size).astype(int).T
    cells = rows * column_count + columns

    def count_points(is_counted: ndarray) -> ndarray:
        counts = np.bincount(cells[is_counted], minlength=row_count * column_count)
        return counts.reshape(row_count, column_count)

    totals = count_points(np.ones(len(cells), bool))

    def find_commonest(codes: ndarray) -> ndarray:
        distinct_codes = np.unique(np.append(codes, 0))
        counts = np.array([count_points(codes == code) for code in distinct_codes])
        return np.where(totals, distinct_codes[counts.argmax(0)], np.nan)

    error_rates = (
        100 * count_points(sample[:, 2] != sample[:, 3]) / np.where(totals, totals, np.nan)
    )
    classes = map(find_commonest, sample.T[2:])
    return ErrorMap(paths, low + cell_size / 2, cell_size, error_rates, *classes)
