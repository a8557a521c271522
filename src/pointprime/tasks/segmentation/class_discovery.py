"""The classes that a segmenter learns, from the codes in its training files and the settings."""

import logging
from collections import Counter
from collections.abc import Sequence

from pointprime.data.scan import ASPRS_NOISE_CODES, Scan
from pointprime.data.sources import list_class_sets
from pointprime.datasets.classes import Classes
from pointprime.datasets.registry import SCHEMES
from pointprime.errors import PointprimeError
from pointprime.settings import Settings

log = logging.getLogger(__name__)


def find_classes(code_counts: Counter[int], scans: Sequence[Scan], settings: Settings) -> Classes:
    """Return the classes to learn from `scans`, which have `code_counts` valid points by code."""
    code_counts = divide_set_counts(code_counts, settings)
    classes = Classes.from_codes(code_counts, {scan.file.label_scheme for scan in scans}, settings)
    classes = classes.with_background(code_counts)
    totals = classes.count_class_points(code_counts)
    if len(totals) < 2:
        others = " and the other files" if len(scans) > 1 else ""
        raise PointprimeError(
            f"{scans[0].path}{others}: training needs labels of two classes or more, and "
            f"'{classes.field}' has only the codes {sorted(code_counts)}. Code "
            f"{classes.unlabelled} counts as unlabelled, unless --unlabelled-code names another."
        )
    log.info(f"{len(totals)} classes, with {totals.total():,} labelled points.")
    report_unlabelled_points(code_counts[classes.unlabelled], code_counts.total(), classes)
    has_other_codes = settings.labels or settings.sources
    excluded_count = sum(scan.file.estimated_point_count for scan in scans) - code_counts.total()
    if excluded_count > 0 and classes.scheme == "asprs" and not has_other_codes:
        log.info(
            f"{excluded_count:,} points are withheld, no-data or of a noise code, and left out. "
            "If codes 7 and 18 are classes of yours, pass --noise-codes none."
        )
    if absent := [classes.get_name(code) for code in classes.codes if not totals[code]]:
        log.warning(f"No point is labelled {', '.join(absent)}, so the model cannot learn them.")
    return _apply_airborne_settings(classes, settings)


def divide_set_counts(code_counts: Counter[int], settings: Settings) -> Counter[int]:
    """Return `code_counts` with the points of each set code divided among the set's classes."""
    divided = code_counts.copy()
    for set_code, codes in list_class_sets(settings.sources).items():
        if count := divided.pop(set_code, 0):
            divided.update(dict.fromkeys(codes, max(count // len(codes), 1)))
    return divided


def _apply_airborne_settings(classes: Classes, settings: Settings) -> Classes:
    """Add the outputs for simulated noise, and record the heights of the vegetation's bands."""
    if settings.ground_tolerance and classes.ground_index is None:
        raise PointprimeError(
            "Bad setting: ground_tolerance needs a class named ground, as in --name 2=ground."
        )
    if settings.vegetation_heights:
        classes.check_vegetation_bands()
    changes: dict[str, object] = {
        "vegetation_heights": settings.vegetation_heights,
        "ground_tolerance": settings.ground_tolerance,
    }
    if settings.augmentation.noise:
        is_taken = classes.closed or not set(ASPRS_NOISE_CODES).isdisjoint(classes.codes)
        if classes.scheme != "asprs" or is_taken:
            raise PointprimeError(
                "Bad setting: augmentation.noise adds the codes 7 and 18, so it needs LAS files "
                "in which those are no classes, and cannot be used with --classes."
            )
        changes |= {"codes": (*classes.codes, *ASPRS_NOISE_CODES), "has_noise_outputs": True}
    return classes.model_copy(update=changes)


def report_unlabelled_points(count: int, total: int, classes: Classes) -> None:
    """Log how many of `total` points have the code of no label, which may be a class by mistake."""
    is_dataset_marker = classes.scheme and SCHEMES[classes.scheme].is_fixed
    if count and not is_dataset_marker:
        log.warning(
            f"Code {classes.unlabelled} counts as unlabelled, which leaves out {count:,} of "
            f"{total:,} points. If it is a class, train with --unlabelled-code set to another code."
        )
