"""The metric of detection: average precision (AP)."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NotRequired, TypedDict

import numpy as np
from numpy import ndarray
from torch import Tensor

from pointprime.datasets.classes import Classes
from pointprime.ops.boxes import find_overlaps
from pointprime.tasks.detection.network import Detections

IOU_THRESHOLDS = (0.25, 0.5)
RECALLS = np.linspace(0, 1, 51)  # at which the precision-recall curve is reported

ClassKey = int | str  # a class's code, or its name if the model lacks it


class ClassPrecision(TypedDict):
    """One class's scores, in percent. A class without a true box has no AP and no curve."""

    name: str
    code: int | None
    points: int  # inside its true boxes
    boxes: int
    ap25: float | None
    ap50: float | None
    precision25: NotRequired[list[float]]  # at each of RECALLS


class DetectionScores(TypedDict):
    """The result of `evaluate`. Means are in percent, over the classes that have a true box."""

    task: str
    map25: float
    map50: float
    boxes: int
    classes: list[ClassPrecision]


def compute_precision_envelope(scores: ndarray, is_true_positive: ndarray) -> ndarray:
    """Return the interpolated precision at each true positive, by descending score.

    Both arguments have the shape (detections,).
    """
    is_true_positive = is_true_positive[np.argsort(-scores, kind="stable")]
    precision = is_true_positive.cumsum() / np.arange(1, len(scores) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1][is_true_positive]


def _find_true_positives(
    scores: ndarray, best_matches: dict[int, tuple[int, float]], threshold: float
) -> ndarray:
    """Match greedily by score. `best_matches` has each detection's true box of highest IoU."""
    is_true_positive = np.zeros(len(scores))
    matched_boxes = set()
    for index in sorted(best_matches, key=lambda index: (-scores[index], index)):
        box_index, iou = best_matches[index]
        if iou > threshold and box_index not in matched_boxes:
            is_true_positive[index] = 1
            matched_boxes.add(box_index)
    return is_true_positive


class DetectionMetrics:
    """Accumulates matches. Every detection counts for every class, with its score for the class."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        self.box_counts = Counter[ClassKey]()
        self.point_counts = Counter[ClassKey]()
        # One array per scene, (detections, 3): the score, then a true-positive flag per threshold.
        self.matches: dict[ClassKey, list[ndarray]] = defaultdict(list)

    def add_scene(
        self,
        detections: Detections,
        true_boxes: Tensor,
        codes: Sequence[ClassKey],
        point_counts: Tensor,
    ) -> None:
        """Match one scene's detections with its (boxes, 7) `true_boxes`.

        `codes` and `point_counts` have each true box's class and the number of points inside it.
        """
        self.box_counts.update(codes)
        for code, count in zip(codes, point_counts.tolist()):
            self.point_counts[code] += count
        columns = [column.tolist() for column in find_overlaps(detections.boxes, true_boxes)]
        overlaps = sorted(zip(*columns), key=lambda overlap: overlap[2])  # the highest IoU last
        for code, scores in zip(self.classes.codes, detections.scores.T.numpy()):
            best_matches = {
                index: (box_index, iou)
                for index, box_index, iou in overlaps
                if codes[box_index] == code
            }
            flags = [_find_true_positives(scores, best_matches, iou) for iou in IOU_THRESHOLDS]
            self.matches[code].append(np.column_stack([scores, *flags]))

    def add_counts(self, other: "DetectionMetrics") -> None:
        """Add the scenes of `other` to these."""
        self.box_counts.update(other.box_counts)
        self.point_counts.update(other.point_counts)
        for code, matches in other.matches.items():
            self.matches[code] += matches

    def compute_scores(self) -> DetectionScores:
        """Return the scores of all scenes so far, of which one must have had a true box."""
        codes = dict.fromkeys([*self.classes.codes, *self.box_counts])
        classes = list(map(self._score_class, codes))
        return DetectionScores(
            task="detect",
            map25=fmean(entry["ap25"] for entry in classes if entry["ap25"] is not None),
            map50=fmean(entry["ap50"] for entry in classes if entry["ap50"] is not None),
            boxes=self.box_counts.total(),
            classes=classes,
        )

    def _score_class(self, code: ClassKey) -> ClassPrecision:
        box_count = self.box_counts[code]
        result = ClassPrecision(
            name=code if isinstance(code, str) else self.classes.get_name(code),
            code=None if isinstance(code, str) else code,
            points=self.point_counts[code],
            boxes=box_count,
            ap25=None,
            ap50=None,
        )
        if not box_count:
            return result
        scores, flags25, flags50 = np.concatenate([np.empty((0, 3)), *self.matches[code]]).T
        envelope25 = compute_precision_envelope(scores, flags25 > 0)
        envelope50 = compute_precision_envelope(scores, flags50 > 0)
        result["ap25"] = 100 * float(envelope25.sum()) / box_count
        result["ap50"] = 100 * float(envelope50.sum()) / box_count
        # The precision is zero at recalls that are never reached.
        indices = (np.ceil(RECALLS * box_count).astype(int) - 1).clip(0, len(envelope25))
        result["precision25"] = (100 * np.append(envelope25, 0)[indices]).round(1).tolist()
        return result
