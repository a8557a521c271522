"""Scores of predicted codes against the labels in files, in total and by file and position."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.errors import PointprimeError
from pointprime.tasks.segmentation.class_discovery import report_unlabelled_points
from pointprime.tasks.segmentation.metrics import ConfusionMatrix, FileScores, SegmentationScores

CodePairs = Counter[tuple[int, int]]  # points, by their true raw code and their predicted code


class FileComparison(NamedTuple):
    """How the predicted codes of one file relate to its labels."""

    path: str
    pairs: CodePairs
    sample: ndarray  # (points, 4): x and y in the file's units, the true and the predicted code


def compare_codes(
    scan: Scan, chunks: Iterable[tuple[ndarray, ndarray, ndarray]], sample_size: int = 0
) -> FileComparison:
    """Count the pairs of codes of `scan`, and keep about `sample_size` random points for a map.

    Each of `chunks` has (points, 3) coordinates, true codes with NaN for a point that is not
    scored, and predicted codes.
    """
    pairs = CodePairs()
    rng = np.random.default_rng(0)
    share = sample_size / max(scan.file.point_count, 1)
    samples = [np.empty((0, 4))]
    for xyz, true_codes, predicted_codes in chunks:
        pairs += count_code_pairs(true_codes, predicted_codes)
        rows = np.flatnonzero(rng.random(len(xyz) if share else 0) < share)
        samples.append(np.column_stack([xyz[rows, :2], true_codes[rows], predicted_codes[rows]]))
    return FileComparison(str(scan.path), pairs, np.concatenate(samples))


def count_code_pairs(true_codes: ndarray, predicted_codes: ndarray) -> CodePairs:
    """Count the points of two (points,) arrays of codes, except those whose true code is NaN."""
    is_labelled = ~np.isnan(true_codes)
    true_codes, predicted_codes = true_codes[is_labelled], predicted_codes[is_labelled]
    rows, columns = np.unique(true_codes), np.unique(predicted_codes)
    cells = rows.searchsorted(true_codes) * len(columns) + columns.searchsorted(predicted_codes)
    counts = np.bincount(cells)
    return Counter(
        {
            (int(rows[cell // len(columns)]), int(columns[cell % len(columns)])): int(counts[cell])
            for cell in np.flatnonzero(counts)
        }
    )


def summarise_comparisons(
    comparisons: Sequence[FileComparison], classes: Classes, min_points: int
) -> SegmentationScores:
    """Return the scores of all points, with those of each file that has labels as `files`."""
    total = ConfusionMatrix(classes)
    files = []
    for comparison in comparisons:
        matrix = ConfusionMatrix(classes)
        matrix.add_pairs(comparison.pairs)
        total.add_counts(matrix)
        if matrix.rows:
            scores = matrix.compute_scores(min_points)
            files.append(
                FileScores(
                    path=comparison.path,
                    points=scores["points"],
                    errors=round(scores["points"] * (1 - scores["accuracy"] / 100)),
                    accuracy=scores["accuracy"],
                    miou=scores["miou"],
                )
            )
    if not total.rows:
        raise make_no_labels_error(comparisons[0].path)
    scores = total.compute_scores(min_points)
    largest_count = max(entry["points"] for entry in scores["classes"])
    if largest_count < min_points:
        raise PointprimeError(
            f"--min-points is {min_points:,}, but the largest class has {largest_count:,} points."
        )
    unlabelled_count = scores["unlabelled_points"]
    report_unlabelled_points(unlabelled_count, scores["points"] + unlabelled_count, classes)
    scores["files"] = files
    return scores


def make_no_labels_error(path: object) -> PointprimeError:
    """Return the error for files of which none has a label. `path` is that of the first."""
    return PointprimeError(
        f"{path}: has no labelled point to score, and no other file has any. "
        "Give labelled files to score on."
    )
