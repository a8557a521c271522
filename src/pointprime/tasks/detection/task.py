"""Detection's implementation of `Task`."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy import ndarray

from pointprime.backbones.encoding import Backbone
from pointprime.data.batch import Batch
from pointprime.data.cloud import Cloud
from pointprime.data.crops import CropSampler
from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.errors import PointprimeError
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import get_box_path
from pointprime.ops.boxes import count_points_inside
from pointprime.pipeline.outputs import OutputJob
from pointprime.pipeline.predictor import Predictor, aggregate_metrics
from pointprime.pipeline.spec import ModelSpec
from pointprime.pipeline.task import Annotations, ClassScore, CurvePlot, DemoData, ScoreTable, Task
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.results import Scores
from pointprime.settings import Settings
from pointprime.tasks.detection import prediction
from pointprime.tasks.detection.metrics import RECALLS, DetectionMetrics, DetectionScores
from pointprime.tasks.detection.network import Detector
from pointprime.tasks.detection.targets import (
    count_points_in_boxes,
    has_box_file,
    read_true_boxes,
    select_known_boxes,
)
from pointprime.tasks.detection.training import prepare_detection


def _read_truth(predictor: Predictor, scan: Scan) -> tuple[ndarray, list[int | str]]:
    boxes = read_true_boxes(scan, predictor.label_field, predictor.classes)
    return select_known_boxes(boxes, predictor.classes)


def _make_no_boxes_error(scans: Sequence[Scan]) -> PointprimeError:
    return PointprimeError(
        f"{scans[0].path}: has no box to score, and no other file has any. "
        "Give labelled files to score on."
    )


class DetectionTask(Task):
    """3D object detection: a box for every object."""

    name = "detect"
    metric_name = "mAP@0.25"

    def build_network(self, spec: ModelSpec, backbone: Backbone) -> Detector:
        assert spec.boxes and spec.preparation.window
        return Detector(backbone, radius=spec.preparation.window.radius, **spec.boxes.model_dump())

    def prepare_training(self, request: TrainingRequest) -> TrainingSetup:
        return prepare_detection(request, self.build_network)

    def list_label_files(self, scan: Scan) -> list[Path]:
        box_paths = [get_box_path(scan.path)] if has_box_file(scan) else []
        return [*scan.list_label_files(), *box_paths]

    def check_label_source(self, scan: Scan, field: str, classes: Classes | None = None) -> None:
        if has_box_file(scan) or not scan.has_instances:
            read_true_boxes(scan, field, classes or Classes.from_codes((), set(), Settings()))

    def check_scorable(self, scans: Sequence[Scan], classes: Classes | None) -> None:
        assert classes
        boxes = (read_true_boxes(scan, classes.field, classes) for scan in scans)
        if not any(select_known_boxes(file_boxes, classes)[1] for file_boxes in boxes):
            raise _make_no_boxes_error(scans)

    def evaluate_scans(self, predictor: Predictor, scans: Sequence[Scan]) -> Scores:
        def match_detections(scan: Scan) -> DetectionMetrics:
            values, codes = _read_truth(predictor, scan)
            detections, _ = prediction.detect_objects(predictor, scan)
            metrics = DetectionMetrics(predictor.classes)
            point_counts = count_points_in_boxes(scan, values)
            metrics.add_scene(detections, torch.from_numpy(values), codes, point_counts)
            return metrics

        total = aggregate_metrics(DetectionMetrics(predictor.classes), match_detections, scans)
        if not total.box_counts:
            raise _make_no_boxes_error(scans)
        return {**total.compute_scores(), "task": self.name}

    def get_class_scores(self, scores: Scores) -> list[ClassScore]:
        # A detector numbers the classes of its training boxes, so codes differ between runs.
        return [
            ClassScore((None, entry["name"]), entry["ap25"], entry["points"])
            for entry in cast(DetectionScores, scores)["classes"]
            if entry["ap25"] is not None
        ]

    def tabulate_scores(self, scores: Scores) -> ScoreTable:
        result = cast(DetectionScores, scores)
        rows = [
            (entry["name"], f"{entry['boxes']:,}", f"{entry['ap25']:.1f}", f"{entry['ap50']:.1f}")
            for entry in result["classes"]
            if entry["boxes"]
        ]
        summary = f"mAP {result['map25']:.1f} at IoU 0.25 and {result['map50']:.1f} at 0.5."
        return ScoreTable(("Class", ">Boxes", ">AP@0.25", ">AP@0.5"), rows, [summary])

    def get_score_plot(self, scores: Scores) -> CurvePlot:
        classes = cast(DetectionScores, scores)["classes"]
        return CurvePlot(
            "A detection is a true positive if its IoU with a true box is above 0.25.",
            (100 * RECALLS).round().tolist(),
            {entry["name"]: entry["precision25"] for entry in classes if entry["boxes"]},
        )

    def plan_output(self, predictor: Predictor, scan: Scan, relative_path: Path) -> OutputJob:
        return prediction.plan_box_files(predictor, scan, relative_path)

    def detect_boxes(self, predictor: Predictor, scan: Scan) -> ndarray:
        return prediction.make_box_records(predictor, scan)

    def find_preview_centres(
        self, predictor: Predictor, sampler: CropSampler, rng: np.random.Generator
    ) -> ndarray | None:
        values, _ = _read_truth(predictor, sampler.cache.scans[0])
        return values[:, :3] if len(values) else None

    def annotate_preview(
        self, predictor: Predictor, scan: Scan, crop: Cloud, batch: Batch, centre: ndarray
    ) -> Annotations:
        values, codes = _read_truth(predictor, scan)
        values = values - np.append(centre, np.zeros(4))
        labels = np.array(prediction.format_box_labels(predictor.classes, codes))
        is_visible = (
            count_points_inside(torch.from_numpy(crop.xyz), torch.from_numpy(values)).numpy() > 0
        )
        truth = Boxes.from_arrays(values[is_visible], labels[is_visible])
        (detections,) = predictor.network.detect(batch)
        predicted, _ = prediction.select_confident_boxes(predictor, detections)
        return Annotations(boxes=(truth, predicted))

    def simulate_demo(self, root: Path) -> DemoData:
        from pointprime.tasks.detection.demo import simulate_rooms  # imports Matplotlib

        return simulate_rooms(root)
