"""The training set-up of detection."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy import ndarray
from torch import nn

from pointprime.backbones.encoding import Backbone
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.scan import Scan
from pointprime.data.statistics import read_patch
from pointprime.datasets.classes import Classes
from pointprime.datasets.dataset import Scheme
from pointprime.errors import PointprimeError
from pointprime.io.box_array import Boxes
from pointprime.pipeline.defaults import DefaultsPolicy
from pointprime.pipeline.spec import BoxPriors, ModelBase, ModelSpec
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.progress import track_progress
from pointprime.settings import ROOM_RADIUS, Settings
from pointprime.tasks.detection.batches import DetectionBatches, FileBoxes
from pointprime.tasks.detection.birds_eye import draw_birds_eye_view
from pointprime.tasks.detection.targets import (
    count_points_in_boxes,
    has_box_file,
    read_true_boxes,
    select_known_boxes,
)

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

HEADING_BINS = 12
AXIS_ALIGNED_ROTATION = 5  # degrees. Rotated further, an axis-aligned box would grow.
FURNITURE_LENGTH = 1.3  # metres: the size of the objects that VoteNet's radii were chosen for
FURNITURE_RATIOS = (0.35, 1.8)  # objects within these multiples of it keep those radii
MAX_RADIUS_RATIO = 2  # between a pretrained radius that is kept and the one that the boxes need
MAX_CHECKED_FILES = 200  # whose boxes are checked for points before training


def _derive_augmentation(
    is_axis_aligned: bool, config: PreprocessingConfig, scheme: Scheme
) -> dict[str, Any]:
    rotation = AXIS_ALIGNED_ROTATION if is_axis_aligned else scheme.rotation or 180
    return {"rotation": rotation, "flip": scheme.flip}


def prepare_detection(
    request: TrainingRequest, build_network: Callable[[ModelSpec, Backbone], nn.Module]
) -> TrainingSetup:
    """Read the boxes, and return a detector with its batches."""
    classes, boxes = _read_training_boxes(request.scans, request.settings)
    values, class_indices = map(np.concatenate, zip(*boxes))
    if not len(values):
        raise PointprimeError(
            f"{request.scans[0].path}: has no box to learn from, and no other file has any."
        )
    _report_box_coverage(request.scans, boxes, classes, class_indices)
    mean_sizes = [
        _compute_mean_size(values, class_indices == index) for index in range(len(classes.codes))
    ]
    is_axis_aligned = not values[:, 6].any()
    priors = BoxPriors(
        sizes=np.round(mean_sizes, 4).tolist(),
        headings=1 if is_axis_aligned else HEADING_BINS,
        tuned=request.settings.detector == "tuned",
    )

    radius = request.settings.radius or _choose_radius(values[:, 3:6], request.start)
    request = replace(request, settings=request.settings.replace(radius=radius))
    policy = DefaultsPolicy(
        backbone="pointnet2",
        needs_windows=True,
        derive_augmentation=partial(_derive_augmentation, is_axis_aligned),
    )
    derived = request.derive_settings(policy)
    settings = derived.settings
    additions = {"task": settings.task, "classes": classes, "boxes": priors}
    model = request.build_model(derived.spec.model_copy(update=additions), build_network)
    sampler = request.make_sampler(derived)
    batches = DetectionBatches(sampler, boxes, settings.augmentation, is_axis_aligned)
    picture = _draw_labels(request.scans, boxes, classes)
    return TrainingSetup(settings, model, model.network, batches, picture)


def _read_training_boxes(
    scans: Sequence[Scan], settings: Settings
) -> tuple[Classes, list[FileBoxes]]:
    schemes = {None if has_box_file(scan) else scan.file.label_scheme for scan in scans}
    all_classes = Classes.from_codes((), schemes, settings.replace(classes=None))
    tracked = track_progress(scans, "Reading boxes", len(scans))
    labelled_boxes = [read_true_boxes(scan, all_classes.field, all_classes) for scan in tracked]
    labels = {label for boxes in labelled_boxes for label in boxes.labels}
    classes = Classes.from_box_labels(labels, schemes, settings)
    by_file = []
    for boxes in labelled_boxes:
        values, codes = select_known_boxes(boxes, classes)
        by_file.append(FileBoxes(values, np.array(list(map(classes.codes.index, codes)), int)))
    return classes, by_file


def _compute_mean_size(values: ndarray, is_in_class: ndarray) -> ndarray:
    """Return a class's (3,) mean box size. One without boxes gets the mean of all."""
    return values[is_in_class, 3:6].mean(0) if is_in_class.any() else values[:, 3:6].mean(0)


def _draw_labels(scans: Sequence[Scan], boxes: list[FileBoxes], classes: Classes) -> "Image":
    """Draw the file that has the most boxes."""
    scan, (values, class_indices) = max(zip(scans, boxes), key=lambda pair: len(pair[1].values))
    names = [classes.get_name(classes.codes[index]) for index in class_indices]
    patch = read_patch(scan)
    xyz = patch.cloud.xyz if patch else np.empty((0, 3))
    title = f"The labels of {scan.path.name}"
    return draw_birds_eye_view(xyz, Boxes(values, names), title, classes.get_colours())


def _derive_radius(sizes: ndarray) -> float:
    """Return VoteNet's radius for objects the size of furniture, and otherwise scale it."""
    ratio = float(np.median(sizes[:, :2].max(1))) / FURNITURE_LENGTH
    if FURNITURE_RATIOS[0] < ratio < FURNITURE_RATIOS[1]:
        return ROOM_RADIUS
    return float(f"{ROOM_RADIUS * ratio:.1g}")


def _choose_radius(sizes: ndarray, start: ModelBase | None) -> float:
    """A pretrained radius is kept, unless votes within it could not separate these objects."""
    derived = _derive_radius(sizes)
    window = start.spec.preparation.window if start else None
    if not window:
        return derived
    if 1 / MAX_RADIUS_RATIO <= window.radius / derived <= MAX_RADIUS_RATIO:
        return window.radius
    log.warning(
        f"--init has a radius of {window.radius:g} m, and these boxes need {derived:g}, which is "
        f"used. Pretraining with --set radius={derived:g} would suit them better."
    )
    return derived


def _report_box_coverage(
    scans: Sequence[Scan], boxes: list[FileBoxes], classes: Classes, class_indices: ndarray
) -> None:
    """Warn of classes without boxes and of boxes without points. Refuse if no box has a point."""
    log.info(f"{len(class_indices):,} boxes of {len(set(class_indices))} classes.")
    absent_codes = np.delete(classes.codes, class_indices).tolist()
    if absent_codes:
        names = ", ".join(map(classes.get_name, absent_codes))
        log.warning(f"No box is labelled {names}, so the model cannot learn them.")
    checked = list(zip(scans, boxes))[:: 1 + len(scans) // MAX_CHECKED_FILES]
    counts = {scan.path: count_points_in_boxes(scan, values) for scan, (values, _) in checked}
    paths = [path for path, file_counts in counts.items() if not file_counts.all()]
    if not paths:
        return
    all_counts = torch.cat(list(counts.values()))
    others = f" and {len(paths) - 1} more files" if len(paths) > 1 else ""
    message = (
        f"{paths[0]}{others}: {int((all_counts == 0).sum())} of {len(all_counts)} boxes hold no "
        "point. Check that they are in the cloud's coordinates and units."
    )
    if not all_counts.any():
        raise PointprimeError(message)
    log.warning(message)
