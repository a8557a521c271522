"""From a label file and clouds to scans whose only labels are those of that file."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.datasets.labels.matching import LabelMatcher, Match
from pointprime.datasets.labels.source import LabelSource, assign_codes, choose_surfaces
from pointprime.errors import PointprimeError
from pointprime.io.labels import raise_label_errors
from pointprime.io.sparse_labels import SparselyLabelledFile
from pointprime.settings import Settings

log = logging.getLogger(__name__)

# Two polygons of different classes may share this much of the smaller one's points, as neighbours
# that are drawn by hand do. The shared points get no label.
MAX_OVERLAP_SHARE = 0.1


class AssignedLabels(NamedTuple):
    """The result of `assign_labels`."""

    settings: Settings  # with the file's digest, and the names of its classes
    labelled: list[Scan]
    unlabelled: list[Scan]  # the clouds on which the file has no label


def hide_stored_labels(scan: Scan, settings: Settings) -> Scan:
    """Return `scan` with no labels. Stored noise codes count only if `settings` lists them."""
    label_field = settings.label_field or "classification"
    file = SparselyLabelledFile(scan.file, label_field, settings.noise_codes or ())
    return Scan(file, scan.options.model_copy(update={"noise_codes": ()}))


def assign_labels(
    source: LabelSource, scans: Sequence[Scan], settings: Settings, min_class_count: int = 2
) -> AssignedLabels:
    """Match the labels of `source` to the points of `scans`, and report bad labels by their rows.

    `settings.fraction` of each class's labels are used, but all are checked.
    """
    scans = [hide_stored_labels(scan, settings) for scan in scans]
    schemes = {scan.file.label_scheme for scan in scans}
    settings = settings.replace(labels=str(source.path.absolute()), labels_sha256=source.sha256)
    raw_codes, settings = assign_codes(source, schemes, settings)
    classes = Classes.from_codes(set(raw_codes), schemes, settings.replace(classes=None))
    matcher = LabelMatcher(choose_surfaces(source.labels, raw_codes, classes), scans)
    raise_label_errors(source.path, matcher.errors)
    matches_by_scan = defaultdict(list)
    for match in matcher.find_matches():
        matches_by_scan[match.scan_index].append(match)

    codes = np.array(raw_codes)
    class_indices = classes.get_class_indices(codes)
    is_selected = select_labels(class_indices, settings)
    conflicts = Counter[tuple[int, int]]()
    point_counts = Counter[int]()
    for scan_index, matches in matches_by_scan.items():
        point_counts.update({match.label_index: len(match.point_indices) for match in matches})
        points, labels = _remove_conflicts(matches, class_indices, conflicts)
        points, rows = np.unique(points[is_selected[labels]], return_index=True)
        file = scans[scan_index].file
        assert isinstance(file, SparselyLabelledFile)
        file.set_labels(points, codes[labels[is_selected[labels]][rows]], source.paths)
        scans[scan_index].unlabelled_code = settings.unlabelled_code
    raise_label_errors(
        source.path, [*matcher.errors, *_describe_conflicts(source, conflicts, point_counts)]
    )
    if conflicts:
        log.info(f"{conflicts.total():,} points in polygons of two classes are left unlabelled.")
    if len(set(class_indices.tolist()) - {-1}) < min_class_count:
        raise PointprimeError(
            f"{source.path}: training needs labels of two classes or more. Label points of "
            "everything else too, as a class such as 'other'."
        )
    log.info(
        f"{source.path}: {is_selected.sum():,} labels on {len(matches_by_scan):,} of "
        f"{len(scans):,} files."
    )
    labelled = [scan for index, scan in enumerate(scans) if index in matches_by_scan]
    unlabelled = [scan for index, scan in enumerate(scans) if index not in matches_by_scan]
    return AssignedLabels(settings, labelled, unlabelled)


def select_labels(class_indices: ndarray, settings: Settings) -> ndarray:
    """Return a mask of `settings.fraction` of each class's labels, and at least one.

    With one `settings.seed`, a larger fraction contains every smaller one.
    """
    if settings.subset != "seeded":
        raise PointprimeError("--subset chooses files, so it cannot be used with --labels.")
    order = np.random.default_rng(settings.seed).permutation(len(class_indices))
    is_selected = np.zeros(len(order), bool)
    for class_index in np.unique(class_indices):
        rows = order[class_indices[order] == class_index]
        is_selected[rows[: max(1, math.floor(settings.fraction * len(rows) + 0.5))]] = True
    return is_selected


def _remove_conflicts(
    matches: list[Match], class_indices: ndarray, conflicts: Counter[tuple[int, int]]
) -> tuple[ndarray, ndarray]:
    """Return the point and label indices of one cloud, without points that have two classes.

    Those are counted in `conflicts`, by their pair of labels.
    """
    points = np.concatenate([match.point_indices for match in matches])
    counts = [len(match.point_indices) for match in matches]
    labels = np.repeat([match.label_index for match in matches], counts)
    order = np.lexsort([labels, points])
    points = points[order]
    labels = labels[order]
    rows = np.flatnonzero((np.diff(points) == 0) & (np.diff(class_indices[labels]) != 0))
    conflicts.update(zip(labels[rows].tolist(), labels[rows + 1].tolist()))
    is_kept = ~np.isin(points, points[rows])
    return points[is_kept], labels[is_kept]


def _describe_conflicts(
    source: LabelSource, conflicts: Counter[tuple[int, int]], point_counts: Counter[int]
) -> list[str]:
    messages = []
    for pair, shared_count in sorted(conflicts.items()):
        first, second = (source.labels[index] for index in pair)
        are_polygons = first.polygon is not None and second.polygon is not None
        if are_polygons and shared_count <= MAX_OVERLAP_SHARE * min(point_counts[i] for i in pair):
            continue
        points = "point" if shared_count == 1 else f"{shared_count:,} points"
        remedy = "Cut one polygon out of the other." if are_polygons else "Correct or delete one."
        messages.append(
            f"{first.row} and {second.row}: give the same {points} both the class "
            f"{first.class_text!r} and {second.class_text!r}. {remedy}"
        )
    return messages
