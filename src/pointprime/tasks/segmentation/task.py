"""Segmentation's implementation of `Task`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from numpy import ndarray

from pointprime.backbones.encoding import Backbone
from pointprime.data.batch import Batch
from pointprime.data.cloud import Cloud
from pointprime.data.crops import CropSampler
from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.errors import raise_file_errors
from pointprime.pipeline.outputs import OutputJob
from pointprime.pipeline.predictor import Predictor
from pointprime.pipeline.spec import ModelSpec
from pointprime.pipeline.task import (
    Annotations,
    Assessment,
    ClassScore,
    ConfusionPlot,
    DemoData,
    ScoreTable,
    Task,
)
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.results import Scores
from pointprime.sharding import map_files_across_ranks
from pointprime.tasks.segmentation import prediction
from pointprime.tasks.segmentation.batches import ClassSampler
from pointprime.tasks.segmentation.error_map import get_sample_size, make_error_maps
from pointprime.tasks.segmentation.file_scores import (
    FileComparison,
    compare_codes,
    make_no_labels_error,
    summarise_comparisons,
)
from pointprime.tasks.segmentation.imitation import keep_segmenter_head
from pointprime.tasks.segmentation.metrics import SegmentationScores, make_confusion_plot
from pointprime.tasks.segmentation.network import GroundSegmenter, Segmenter
from pointprime.tasks.segmentation.self_training import SelfTraining
from pointprime.tasks.segmentation.training import prepare_segmentation
from pointprime.training.source_digest import compute_source_digest

PREVIEW_CANDIDATES = 50  # labelled points, of which a report shows the most central
_SCORE_COLUMNS = {"precision": ">Precision", "recall": ">Recall", "f1": ">F1", "iou": ">IoU"}


class SegmentationTask(Task):
    """Semantic segmentation: a class for every point."""

    name = "segment"
    metric_name = "mIoU"
    supports_self_training = True
    supports_votes = True
    labels_points = True

    def build_network(self, spec: ModelSpec, backbone: Backbone) -> Segmenter:
        assert spec.classes
        config = spec.preparation
        class_count = len(spec.classes.codes)
        ground_index = spec.classes.ground_index
        if "ground" in config.inputs.names and ground_index is not None:
            network: Segmenter = GroundSegmenter(
                backbone, class_count, config.inputs.width, ground_index, config.scale
            )
        else:
            network = Segmenter(backbone, class_count)
        network.vote_augmentation = spec.preparation.vote_augmentation
        return network

    def prepare_training(self, request: TrainingRequest) -> TrainingSetup:
        return prepare_segmentation(request, self.build_network)

    def keep_head(self, request: TrainingRequest, setup: TrainingSetup) -> TrainingSetup:
        return keep_segmenter_head(request, setup)

    def get_source_digest(self, self_trains: bool) -> str | None:
        return compute_source_digest(SelfTraining) if self_trains else None

    def check_scorable(self, scans: Sequence[Scan], classes: Classes | None) -> None:
        assert classes
        for scan in scans:
            for cloud in scan.read_clouds((), classes.field):
                codes = map(classes.get_point_class, np.unique(cloud.codes).tolist())
                if any(code is not None for code in codes):
                    return
        raise make_no_labels_error(scans[0].path)

    def evaluate_scans(self, predictor: Predictor, scans: Sequence[Scan]) -> Scores:
        return self._compare_scans(predictor, scans, sample_size=0).scores

    def assess_scans(self, predictor: Predictor, scans: Sequence[Scan]) -> Assessment:
        return self._compare_scans(predictor, scans, get_sample_size(len(scans)))

    def _compare_scans(
        self, predictor: Predictor, scans: Sequence[Scan], sample_size: int
    ) -> Assessment:
        """Score the codes that `predict` would write."""

        def iterate_chunks(scan: Scan) -> Iterator[tuple[ndarray, ndarray, ndarray]]:
            remaining_codes = prediction.label_points(predictor, scan).codes
            for xyz, true_codes in scan.read_labels(predictor.label_field):
                predicted_codes, remaining_codes = np.split(remaining_codes, [len(xyz)])
                yield xyz, true_codes, predicted_codes

        predictor.join_scans(scans)
        comparisons, errors = map_files_across_ranks(
            lambda scan: compare_codes(scan, iterate_chunks(scan), sample_size), scans, "Scoring"
        )
        raise_file_errors(errors)
        classes = predictor.classes.with_merged_codes(predictor.options.merge)
        return self.assess_comparisons(comparisons, classes, predictor.options.min_points)

    def assess_comparisons(
        self, comparisons: Sequence[FileComparison], classes: Classes, min_points: int
    ) -> Assessment:
        """Return the scores of `comparisons`, and maps of any points that they have sampled."""
        scores = summarise_comparisons(comparisons, classes, min_points)
        maps = make_error_maps(comparisons, classes)
        return Assessment({**scores, "task": self.name}, classes, maps)

    def get_class_scores(self, scores: Scores) -> list[ClassScore]:
        return [
            ClassScore((entry["code"], entry["name"]), entry["iou"], entry["points"])
            for entry in cast(SegmentationScores, scores)["classes"]
            if entry["iou"] is not None
        ]

    def tabulate_scores(self, scores: Scores) -> ScoreTable:
        present = [entry for entry in scores["classes"] if entry["iou"] is not None]
        rows = [
            (
                entry["name"],
                str(entry["code"]),
                f"{entry['points']:,}",
                *("" if entry.get(key) is None else f"{entry[key]:.1f}" for key in _SCORE_COLUMNS),
            )
            for entry in present
        ]
        min_points = scores.get("min_points", 0)
        class_count = sum(entry["points"] >= min_points for entry in present)
        condition = f"with {min_points:,} points or more" if min_points else "present"
        summary = [f"mIoU {scores['miou']:.1f} over the {class_count} classes {condition}."]
        official = scores.get("official")
        if official is not None:
            summary.append(f"By the dataset's official rule for absent classes: {official:.1f}.")
        return ScoreTable(("Class", ">Code", ">Points", *_SCORE_COLUMNS.values()), rows, summary)

    def get_score_plot(self, scores: Scores) -> ConfusionPlot:
        return make_confusion_plot(cast(SegmentationScores, scores))

    def plan_output(self, predictor: Predictor, scan: Scan, relative_path: Path) -> OutputJob:
        return prediction.plan_labelled_copy(predictor, scan, relative_path)

    def predict_codes(self, predictor: Predictor, scan: Scan) -> ndarray:
        return prediction.label_points(predictor, scan).codes

    def predict_probabilities(self, predictor: Predictor, scan: Scan) -> ndarray:
        return prediction.compute_scan_probabilities(predictor, scan)

    def get_preview_field(self, predictor: Predictor) -> str:
        return predictor.label_field

    def find_preview_centres(
        self, predictor: Predictor, sampler: CropSampler, rng: np.random.Generator
    ) -> ndarray | None:
        codes = ClassSampler(sampler.cache.count_codes(), predictor.classes).labelled_codes
        if not codes:
            return None
        return np.array([sampler.sample_centre(rng, codes)[1] for _ in range(PREVIEW_CANDIDATES)])

    def annotate_preview(
        self, predictor: Predictor, scan: Scan, crop: Cloud, batch: Batch, centre: ndarray
    ) -> Annotations:
        classes = predictor.classes
        distinct_codes, inverse = np.unique(crop.codes, return_inverse=True)
        true_classes = map(classes.get_point_class, distinct_codes.tolist())
        true_names = ["" if code is None else classes.get_name(code) for code in true_classes]
        output_names = np.array(list(map(classes.get_name, classes.codes)))
        indices, _ = prediction.classify_batch(predictor, batch)
        return Annotations(labels=(np.array(true_names)[inverse], output_names[indices]))

    def simulate_demo(self, root: Path) -> DemoData:
        from pointprime.tasks.segmentation.demo import simulate_streets  # imports Matplotlib

        return simulate_streets(root)
