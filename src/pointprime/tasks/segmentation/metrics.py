"""The metrics of segmentation: intersection over union (IoU) and accuracy."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import NotRequired, TypedDict

import numpy as np
from numpy import ndarray

from pointprime.datasets.classes import Classes
from pointprime.datasets.registry import SCHEMES
from pointprime.pipeline.task import ConfusionPlot


class ClassIou(TypedDict):
    """One class's score, in percent. It is None for a class that is absent from the truth."""

    name: str
    code: int
    points: int
    iou: float | None
    precision: float | None  # None if the class is never predicted
    recall: float | None
    f1: float | None


class FileScores(TypedDict):
    """The scores of one file, in percent."""

    path: str  # of the file that has the true labels
    points: int
    errors: int
    accuracy: float
    miou: float


class SegmentationScores(TypedDict):
    """The result of `evaluate`, in percent.

    Points of classes that the setting `classes` leaves out are false positives of the class that
    they are given. They are the last row of `confusion`, and the background output its last column.
    """

    task: str
    miou: float  # over the classes that are present in the truth, with `min_points` or more
    min_points: NotRequired[int]
    accuracy: float
    points: int
    official: NotRequired[float]  # the mIoU by a known dataset's rule for absent classes
    unlabelled_points: int
    classes: list[ClassIou]
    confusion: list[list[int]]  # a row for each of `classes`, and a column for each output
    files: NotRequired[list[FileScores]]
    report: NotRequired[str]  # the path of the error report


def make_confusion_plot(scores: SegmentationScores) -> ConfusionPlot:
    """Return a square matrix of the classes that are present or predicted, in one order."""
    names = [entry["name"] for entry in scores["classes"]]
    counts = np.array(scores["confusion"])
    square = np.zeros((len(names) + 2,) * 2, np.int64)
    output_count = min(counts.shape[1], len(names))  # any further column is the background's
    square[: len(counts), :output_count] = counts[:, :output_count]
    square[: len(counts), -2] = counts[:, output_count:].sum(1)
    square[: len(names), -1] = [entry["points"] for entry in scores["classes"]]
    square[: len(names), -1] -= counts[: len(names)].sum(1)
    shown = np.flatnonzero(square.any(0) | square.any(1))
    names += ["other", "no class"]
    return ConfusionPlot([names[index] for index in shown], square[shown][:, shown])


class ConfusionMatrix:
    """Point counts by true and predicted class. The truth may have classes that the model lacks."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        make_row = partial(np.zeros, len(classes.codes), np.int64)
        self.rows: dict[int, ndarray] = defaultdict(make_row)  # by true class code
        self.other_row = make_row()  # of the classes that the setting `classes` leaves out
        self.unassigned_counts = Counter[int | None]()  # by true class: points that got no class
        self.unlabelled_count = 0

    def add_pairs(self, counts: Mapping[tuple[int, int], int]) -> None:
        """Add the `counts` of points by their raw code in the file and their predicted code."""
        columns = {code: index for index, code in enumerate(self.classes.codes)}
        for (code, predicted_code), count in counts.items():
            class_code = self.classes.get_point_class(code)
            if class_code is None and not self.classes.is_other(code):
                self.unlabelled_count += count * (code == self.classes.unlabelled)
                continue
            row = self.other_row if self.classes.is_other(code) else self.rows[class_code or 0]
            if predicted_code in columns:
                row[columns[predicted_code]] += count
            else:
                self.unassigned_counts[class_code] += count

    def add_counts(self, other: "ConfusionMatrix") -> None:
        """Add the counts of `other` to these."""
        for code, row in other.rows.items():
            self.rows[code] += row
        self.other_row += other.other_row
        self.unassigned_counts += other.unassigned_counts
        self.unlabelled_count += other.unlabelled_count

    def compute_scores(self, min_points: int = 0) -> SegmentationScores:
        """Return the scores of all points so far, of which one must have been labelled.

        The mean leaves out classes with under `min_points` points, unless all have so few.
        """
        model_codes = self.classes.chosen_codes
        column_totals = sum(self.rows.values(), self.other_row)
        predicted_counts = dict(zip(model_codes, map(int, column_totals)))
        codes = [*model_codes, *sorted(self.rows.keys() - set(model_codes))]
        classes = [self._score_class(code, predicted_counts.get(code, 0)) for code in codes]
        ious = {entry["code"]: entry["iou"] for entry in classes if entry["iou"] is not None}

        counted = [
            ious[entry["code"]] for entry in classes if entry["points"] >= max(min_points, 1)
        ]
        point_count = sum(entry["points"] for entry in classes) + int(self.other_row.sum())
        correct_count = sum(map(self._count_true_positives, codes))
        if self.classes.background is not None:
            correct_count += int(self.other_row[-1])
        confusion = [self.rows.get(code, np.zeros_like(self.other_row)).tolist() for code in codes]
        if self.other_row.any():
            confusion.append(self.other_row.tolist())
        scores = SegmentationScores(
            task="segment",
            miou=fmean(counted or ious.values()),
            accuracy=100 * correct_count / point_count,
            points=point_count,
            unlabelled_points=self.unlabelled_count,
            classes=classes,
            confusion=confusion,
        )
        if min_points:
            scores["min_points"] = min_points

        scheme = SCHEMES.get(self.classes.scheme or "")
        if scheme and scheme.has_official_metric and set(model_codes) == set(scheme.names):
            official_ious = [
                ious.get(code, 0 if predicted_counts[code] else scheme.absent_iou)
                for code in model_codes
            ]
            scores["official"] = fmean(iou for iou in official_ious if iou is not None)
        return scores

    def _count_true_positives(self, code: int) -> int:
        model_codes = self.classes.chosen_codes
        if code not in self.rows or code not in model_codes:
            return 0
        return int(self.rows[code][model_codes.index(code)])

    def _score_class(self, code: int, predicted_count: int) -> ClassIou:
        true_count = 0
        if code in self.rows:
            true_count = int(self.rows[code].sum()) + self.unassigned_counts[code]
        intersection = self._count_true_positives(code)
        union = true_count + predicted_count - intersection
        return ClassIou(
            name=self.classes.get_name(code),
            code=code,
            points=true_count,
            iou=100 * intersection / union if true_count else None,
            precision=100 * intersection / predicted_count if predicted_count else None,
            recall=100 * intersection / true_count if true_count else None,
            f1=200 * intersection / (union + intersection) if true_count else None,
        )
