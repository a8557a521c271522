"""Per-point features, as an array or as the files of `embed`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from pointprime.data.scan import Scan
from pointprime.io.field_names import find_field
from pointprime.io.laz_copy import write_laz_copy
from pointprime.io.pointfile import COLOURS
from pointprime.io.scattered import RandomAccessNpyWriter
from pointprime.pipeline.outputs import OutputJob
from pointprime.pipeline.predictor import Predictor

FeatureColouring = Callable[[ndarray], ndarray]  # (points, width) features to (points, 3) bytes


def compute_scan_features(predictor: Predictor, scan: Scan) -> ndarray:
    """Return (points, width) float32 features, with NaN for points that the network skips."""
    features = np.full((scan.file.point_count, predictor.model.backbone.width), np.nan, np.float32)
    for tile, values in predictor.map_tiles(predictor.compute_features, scan):
        features[tile.point_indices] = values[tile.core]
    return features


def plan_embedding(
    predictor: Predictor, colour_features: FeatureColouring, scan: Scan, relative_path: Path
) -> OutputJob:
    """Name the feature matrix and the coloured copy of `scan`, and return their job."""
    copy_path = relative_path.with_suffix(".laz")
    if scan.file.colour_dtype:
        copy_path = scan.file.get_output_path(relative_path)
    suffixes = (".features.npy", f".features{copy_path.suffix}")
    targets = [copy_path.with_suffix(suffix) for suffix in suffixes]
    return OutputJob(targets, partial(_write_embedding, predictor, colour_features, scan))


def _write_embedding(
    predictor: Predictor,
    colour_features: FeatureColouring,
    scan: Scan,
    features_path: Path,
    copy_path: Path,
) -> dict[str, Any]:
    file = scan.file
    writer = RandomAccessNpyWriter(features_path, file.point_count, predictor.model.backbone.width)
    colours = np.zeros((file.point_count, 3), np.uint8)
    for tile, values in predictor.map_tiles(predictor.compute_features, scan):
        if len(tile.core):
            writer.write_rows(tile.point_indices, values, tile.core)
            colours[tile.point_indices] = colour_features(values)[tile.core]
    valid_count = writer.fill_missing_rows()
    if file.colour_dtype:
        gain = file.colour_dtype(np.iinfo(file.colour_dtype).max // 255)
        # Formats with 16-bit colour have fixed names for it. Others may use any synonym.
        synonyms = () if file.colour_dtype is np.uint16 else file.fields
        names = [find_field(name, synonyms) or name for name in COLOURS]
        file.write_copy(copy_path, dict(zip(names, colours.T * gain)))
    else:
        write_laz_copy(file, copy_path, dict(zip(COLOURS, colours.T)))
    return {"valid_points": valid_count}
