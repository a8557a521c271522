"""From a model, clouds and the labels so far to the points to label next."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointprime.data.batch import Batch
from pointprime.data.cache import CloudCache
from pointprime.data.crops import CropSampler
from pointprime.data.scan import Scan
from pointprime.data.stripe_mix import StripeMix
from pointprime.datasets.classes import Classes
from pointprime.datasets.labels.assignment import assign_labels, hide_stored_labels
from pointprime.datasets.labels.source import LabelSource
from pointprime.io.sparse_labels import SparselyLabelledFile
from pointprime.pipeline.predictor import Predictor
from pointprime.settings import Settings
from pointprime.tasks.segmentation.batches import ClassSampler, SegmentationBatches
from pointprime.tasks.segmentation.few_labels.corrected_head import CorrectedHead
from pointprime.tasks.segmentation.few_labels.descriptors import PointDescriber
from pointprime.tasks.segmentation.few_labels.features import (
    FeatureFunction,
    FeatureSample,
    sample_features,
)
from pointprime.tasks.segmentation.few_labels.selection import sample_pool, select_points


class ChosenPoint(NamedTuple):
    """One point of a file."""

    scan: Scan
    point_index: int
    height: float | None  # metres above the ground that the model predicts


class Suggestions(NamedTuple):
    """The result of `suggest_points`."""

    points: list[ChosenPoint]
    classes: Classes  # whose `codes` are those of the labels so far, and of the model
    labelled: dict[Path, tuple[ndarray, ndarray]]  # by file: the point indices and their raw codes


def suggest_points(
    predictor: Predictor,
    scans: list[Scan],
    source: LabelSource | None,
    count: int,
    settings: Settings,
    spill_directory: Path,
) -> Suggestions:
    """Choose `count` points of `scans`, given the labels of `source`. No stored label is read."""
    rng = np.random.default_rng(settings.seed)
    describer = PointDescriber(predictor.model)
    model_classes = describer.classes

    def describe_points(batch: Batch) -> Tensor:
        return describer(batch.to(predictor.device)).cpu()

    named_codes = list(settings.names)
    if model_classes:
        known_names = {code: model_classes.get_name(code) for code in model_classes.chosen_codes}
        settings = settings.replace(names=known_names | settings.names)
    labelled_scans: list[Scan] = []
    if source:
        settings, labelled_scans, _ = assign_labels(source, scans, settings, min_class_count=1)
    labelled = {
        scan.path: scan.file.get_labels()
        for scan in labelled_scans
        if isinstance(scan.file, SparselyLabelledFile)
    }
    codes = {int(code) for _, file_codes in labelled.values() for code in np.unique(file_codes)}
    codes.update(named_codes, model_classes.chosen_codes if model_classes else ())
    schemes = {scan.file.label_scheme for scan in scans}
    classes = Classes.from_codes(codes, schemes, settings)

    visible_scans = [hide_stored_labels(scan, settings) for scan in scans]
    pool = sample_pool(predictor, describe_points, visible_scans, spill_directory, rng)
    is_new = np.ones(len(pool.rows), bool)
    for file_index, scan in enumerate(scans):
        if scan.path in labelled:
            is_in_file = pool.file_indices == file_index
            is_new &= ~(is_in_file & np.isin(pool.point_indices, labelled[scan.path][0]))
    rows = np.flatnonzero(is_new)
    if not len(rows):
        return Suggestions([], classes, labelled)
    descriptors = describer.split_rows(pool.rows[rows])
    labelled_rows = pool.rows[:0]
    if labelled_scans:
        cache = CloudCache(labelled_scans, predictor.config, classes.field, spill_directory)
        sample = _sample_labelled(describe_points, cache, classes, settings)
        labelled_rows = sample.features
        if len(sample.labels):
            head = CorrectedHead(describer, classes, sample._replace(background=pool.rows))
            with torch.no_grad():
                descriptors = descriptors._replace(probabilities=head(pool.rows[rows]).softmax(1))
    chosen = select_points(descriptors, describer.split_rows(labelled_rows), count, rng)
    points = [
        ChosenPoint(
            scans[pool.file_indices[rows[row]]],
            int(pool.point_indices[rows[row]]),
            next(iter(descriptors.heights[row].tolist()), None),
        )
        for row in chosen
    ]
    return Suggestions(points, classes, labelled)


def _sample_labelled(
    describe_points: FeatureFunction, cache: CloudCache, classes: Classes, settings: Settings
) -> FeatureSample:
    class_sampler = ClassSampler(cache.count_codes(), classes)
    stripe_mix = StripeMix(settings.augmentation, cache.config.scale)
    batches = SegmentationBatches(CropSampler(cache, 0), class_sampler, classes, stripe_mix, 1)
    return sample_features(describe_points, batches, settings.seed, view_count=1)
