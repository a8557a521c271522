"""Labels for the points of a file, as arrays and as a labelled copy."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from pointprime.data.batch import Batch
from pointprime.data.scan import Scan
from pointprime.io.field_names import find_field
from pointprime.pipeline.outputs import OutputJob
from pointprime.pipeline.predictor import Predictor
from pointprime.tasks.segmentation.heights import predict_tile

log = logging.getLogger(__name__)

HEIGHT_FIELD = "HeightAboveGround"  # the name that PDAL uses
_CODE_DTYPES = (np.uint8, np.int32, np.uint32, np.int64)


class PointLabels(NamedTuple):
    """The prediction for every point of a file, in the file's order."""

    codes: ndarray  # (points,)
    confidences: ndarray | None  # (points,) float32, if the option `confidence` is set
    heights: ndarray | None  # (points,) float32 in the units of z, if the option `height` is set
    is_skipped: ndarray  # (points,): withheld, noise-class and no-data points


def classify_batch(predictor: Predictor, batch: Batch) -> tuple[ndarray, ndarray]:
    """Return each point's class index, and its probability."""
    probabilities, indices = predict_tile(predictor, batch).probabilities.max(1)
    return indices.cpu().numpy(), probabilities.cpu().numpy()


def _convert_to_narrowest_dtype(codes: list[int]) -> ndarray:
    for dtype in _CODE_DTYPES:
        if np.iinfo(dtype).min <= min(codes) and max(codes) <= np.iinfo(dtype).max:
            return np.array(codes, dtype)
    raise AssertionError("Class codes are limited to 53 bits.")


def label_points(predictor: Predictor, scan: Scan) -> PointLabels:
    """Classify every point of `scan`. Skipped points get the code of no label."""
    classes = predictor.classes
    point_count = scan.file.point_count
    *merged_codes, noise_code = (
        predictor.options.merge.get(code, code) for code in (*classes.codes, classes.low_noise_code)
    )
    output_codes = _convert_to_narrowest_dtype(
        [*merged_codes, noise_code, *predictor.options.keep_classes, classes.unlabelled]
    )
    shares_code = torch.from_numpy(np.equal.outer(merged_codes, merged_codes))
    codes = np.full(point_count, output_codes[-1])
    confidences = np.zeros(point_count, np.float32) if predictor.options.confidence else None
    heights = np.full(point_count, np.nan, np.float32) if predictor.options.height else None
    is_skipped = np.ones(point_count, bool)
    noise_count = 0
    for tile, prediction in predictor.map_tiles(partial(predict_tile, predictor), scan):
        probabilities = prediction.probabilities.cpu()
        indices = probabilities.max(1).indices
        rows = tile.point_indices
        noise_rows = tile.low_noise.point_indices
        codes[rows] = output_codes[indices.numpy()[tile.core]]
        codes[noise_rows] = noise_code
        is_skipped[rows] = False
        is_skipped[noise_rows] = False
        noise_count += len(noise_rows)
        if confidences is not None:
            totals = (probabilities * shares_code[indices]).sum(1).clamp(max=1)
            confidences[rows] = totals.numpy()[tile.core]
        if heights is not None and prediction.heights is not None:
            tile_heights = prediction.heights.cpu().numpy()
            heights[rows] = tile_heights[tile.core] / scan.conventions.vertical.metres
    if noise_count:
        log.info(
            f"{scan.path}: {noise_count:,} isolated points lie below the terrain, and get code "
            f"{noise_code}."
        )
    labels = PointLabels(codes, confidences, heights, is_skipped)
    if predictor.options.keep_classes:
        _restore_kept_codes(labels, predictor, scan)
    return labels


def _find_kept_field(predictor: Predictor, scan: Scan) -> str:
    """Return the field that `keep_classes` refers to. A new label field has no codes to keep."""
    existing = find_field(predictor.label_field, scan.file.fields)
    return existing or scan.find_field(predictor.classes.field, "which --keep-classes reads")


def _restore_kept_codes(labels: PointLabels, predictor: Predictor, scan: Scan) -> None:
    """Give the points that have one of `keep_classes` in `scan` that code, with confidence 1."""
    field = _find_kept_field(predictor, scan)
    start = 0
    for chunk in scan.file.read_chunks([field]):
        rows = np.flatnonzero(np.isin(chunk.fields[field], predictor.options.keep_classes))
        labels.codes[start + rows] = chunk.fields[field][rows]
        if labels.confidences is not None:
            labels.confidences[start + rows] = 1
        start += len(chunk.xyz)


def compute_scan_probabilities(predictor: Predictor, scan: Scan) -> ndarray:
    """Return (points, classes) float32, with NaN for points that the network is not given."""

    def compute_probabilities(batch: Batch) -> ndarray:
        return predict_tile(predictor, batch).probabilities.cpu().numpy()

    shape = (scan.file.point_count, len(predictor.classes.codes))
    probabilities = np.full(shape, np.nan, np.float32)
    for tile, values in predictor.map_tiles(compute_probabilities, scan):
        probabilities[tile.point_indices] = values[tile.core]
    return probabilities


def plan_labelled_copy(predictor: Predictor, scan: Scan, relative_path: Path) -> OutputJob:
    """Choose the copy's path and field names, and return the job that writes it."""
    options = predictor.options
    if options.keep_classes:
        _find_kept_field(predictor, scan)  # a file without it is refused before any work
    codes = [options.merge.get(code, code) for code in predictor.classes.codes]
    field = scan.file.choose_label_field(predictor.label_field, codes)
    names = [field]
    if predictor.options.confidence:
        preferred = "confidence" if field.casefold() != "confidence" else "label_confidence"
        names.append(scan.file.get_unused_field_name(preferred))
        if names[1] != "confidence":
            log.info(f"{scan.path}: the field 'confidence' exists, so '{names[1]}' is written.")
    if predictor.options.height:
        names.append(scan.file.get_unused_field_name(HEIGHT_FIELD))
        if names[-1] != HEIGHT_FIELD:
            log.info(
                f"{scan.path}: the field '{HEIGHT_FIELD}' exists, so '{names[-1]}' is written."
            )
    target = scan.file.get_output_path(relative_path)
    sidecars = scan.file.get_sidecar_paths(target, names)

    def write_files(copy_path: Path, *sidecar_paths: Path) -> dict[str, Any]:
        labels = label_points(predictor, scan)
        columns = {field: labels.codes}
        if labels.confidences is not None:
            columns[names[1]] = labels.confidences
        if labels.heights is not None:
            columns[names[-1]] = labels.heights
        skipped_count = int(np.count_nonzero(labels.is_skipped))
        if skipped_count:
            log.warning(
                f"{scan.path}: {skipped_count:,} points are withheld, noise or no-data. They keep "
                f"their code, or get {predictor.classes.unlabelled} if they have none."
            )
        scan.file.write_copy(copy_path, columns, labels.is_skipped if skipped_count else None)
        for name, path in zip(sidecars, sidecar_paths):
            with path.open("wb") as stream:
                np.save(stream, columns[name])
        return {"valid_points": scan.file.point_count - skipped_count, "field": field}

    return OutputJob([target, *sidecars.values()], write_files)
