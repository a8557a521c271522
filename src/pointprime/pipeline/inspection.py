"""The summaries of `inspect`. This module does not import torch."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pointprime.data.codes import MAX_CODE_COUNT, count_codes
from pointprime.data.scan import Scan, read_valid_chunks
from pointprime.data.statistics import DataStatistics, read_patch
from pointprime.datasets.classes import Classes
from pointprime.datasets.opening import open_points
from pointprime.datasets.voxel_defaults import (
    VOLUME_VOXELS,
    derive_crop_points,
    derive_voxel_size,
    get_common_scheme,
    get_default_inputs,
    uses_wide_crops,
)
from pointprime.errors import PointprimeError, raise_file_errors
from pointprime.file_errors import map_files
from pointprime.io.field_names import find_field
from pointprime.io.pointfile import PointFile
from pointprime.pipeline.arguments import check_label_file
from pointprime.results import DerivedSettings, FileSummary, InspectResult
from pointprime.settings import ReadOptions, Settings


def inspect_files(paths: Sequence[Path], options: ReadOptions, settings: Settings) -> InspectResult:
    """Summarise each file, and derive settings from those that a network could use."""
    check_label_file(options.label_file, paths)
    usable_scans: list[Scan] = []
    statistics = None  # of the last usable file

    def summarise_file(path: Path) -> FileSummary:
        nonlocal statistics
        file = open_points(path, options.columns, options.label_file)
        summary = _summarise_points(file, settings)
        try:  # a file that training would refuse is still described
            scan = Scan(file, options)
            if summary["valid_points"] and (patch := read_patch(scan)):
                statistics = DataStatistics([patch], [scan], [1], ())
                _add_units_and_density(summary, scan, statistics)
                usable_scans.append(scan)
        except PointprimeError as error:
            summary["problem"] = str(error)
        return summary

    summaries, errors = map_files(summarise_file, paths, "Reading")
    raise_file_errors(errors)
    if len(usable_scans) > 1:
        statistics = DataStatistics.from_scans(usable_scans)
    derived = _derive_settings(statistics, usable_scans) if statistics and usable_scans else None
    return {"files": summaries, "settings": derived}


def _summarise_points(file: PointFile, settings: Settings) -> FileSummary:
    field = find_field(settings.label_field or "classification", file.fields)
    if settings.label_field and not field:
        raise file.make_missing_field_error(settings.label_field, "which --label-field names")
    code_counts = Counter[int]()
    valid_count = 0
    minimum = np.full(3, np.inf)
    maximum = np.full(3, -np.inf)
    for chunk, is_valid in read_valid_chunks(file, [field] if field else []):
        if is_valid.any():
            axes = np.ascontiguousarray((chunk.xyz if is_valid.all() else chunk.xyz[is_valid]).T)
            minimum = np.minimum(minimum, axes.min(1))
            maximum = np.maximum(maximum, axes.max(1))
            valid_count += axes.shape[1]
        if field and len(code_counts) <= MAX_CODE_COUNT:
            code_counts += count_codes(chunk.fields[field][is_valid])
    classes = Classes.from_codes(code_counts, {file.label_scheme}, settings)
    listed_counts = sorted(code_counts.items()) if len(code_counts) <= MAX_CODE_COUNT else []
    return {
        "path": str(file.path),
        "format": file.format,
        "points": file.point_count,
        "valid_points": valid_count,
        "min": minimum.tolist() if valid_count else None,
        "max": maximum.tolist() if valid_count else None,
        "crs": file.units.crs.name if file.units.crs else None,
        "units": None,
        "vertical_units": None,
        "density": None,
        "fields": list(file.fields),
        "label_field": field,
        "classes": [
            {"code": code, "name": classes.describe_code(code), "points": point_count}
            for code, point_count in listed_counts
        ],
    }


def _add_units_and_density(summary: FileSummary, scan: Scan, statistics: DataStatistics) -> None:
    voxel_size = derive_voxel_size(statistics, get_common_scheme([scan]))
    summary["density"] = statistics.compute_typical_density(voxel_size)
    summary["units"] = scan.conventions.horizontal.name
    summary["vertical_units"] = scan.conventions.vertical.name
    summary["units_assumed"] = scan.conventions.units_assumed


def _derive_settings(statistics: DataStatistics, scans: list[Scan]) -> DerivedSettings:
    scheme = get_common_scheme(scans)
    voxel_size = derive_voxel_size(statistics, scheme)
    return {
        "voxel_size": voxel_size,
        "voxel_height": scheme.voxel_size[2] if scheme.voxel_size else voxel_size,
        "inputs": list(get_default_inputs(voxel_size)),
        "crop_points": derive_crop_points(statistics, voxel_size, uses_wide_crops(voxel_size)),
        "volumes": {"size": round(VOLUME_VOXELS * voxel_size, 6)},
    }
