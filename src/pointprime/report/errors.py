"""The error report of `evaluate --out` and `score`."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from pointprime.datasets.classes import Classes
from pointprime.distributed import is_main_process
from pointprime.errors import PointprimeError
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.task import Assessment, ErrorMap, Task
from pointprime.report.charts import Chart, make_chart
from pointprime.report.page import write_page
from pointprime.results import Scores
from pointprime.storage.directory import OutputDirectory, open_output_directory
from pointprime.storage.manifest import OutputKind
from pointprime.training.run_directory import REPORT_FILE, SCORES_FILE

MAX_LISTED_FILES = 25
ERROR_MAP_HEIGHT = 620  # pixels
CLASS_MAP_HEIGHT = 440
_MARKER = {"report": "errors"}  # in the manifest, to tell these files from those of a run
_ERROR_COLOURS = [[0, "#e9edf2"], [0.15, "#fdc38d"], [0.5, "#e34a33"], [1, "#7f0000"]]


@contextmanager
def open_report_directory(
    path: PathLike, overwrite: bool, inputs: Iterable[Path]
) -> Iterator[OutputDirectory]:
    """Lock `path`, and refuse before any work to replace anything but an earlier error report."""
    with open_output_directory(path, OutputKind.RUN, overwrite) as directory:
        directory.protect_inputs(inputs)
        for target in (REPORT_FILE, SCORES_FILE):
            directory.check_writable(target)
            if any(entry.metadata != _MARKER for entry in directory.manifest.find_entries(target)):
                raise PointprimeError(
                    f"{directory.path / target}: belongs to a run or a comparison, so it is never "
                    "overwritten. Choose another --out."
                )
        yield directory


def describe_files(paths: Sequence[Path]) -> str:
    """Return the only path, or the count and the common directory of several."""
    if len(paths) == 1:
        return str(paths[0])
    return f"{len(paths):,} files in {os.path.commonpath([path.absolute() for path in paths])}"


def write_error_report(
    directory: OutputDirectory, task: Task, assessment: Assessment, description: str
) -> Scores:
    """Write the page and scores.json. Return the scores, with the page's path as `report`."""
    scores, classes, maps = assessment
    if is_main_process():
        with directory.write_file(SCORES_FILE, _MARKER) as path:
            path.write_text(json.dumps(scores, indent=1))
        files = sorted(scores.get("files", ()), key=lambda file: file["accuracy"])
        codes = _list_map_codes(maps)
        write_page(
            "errors",
            directory,
            _MARKER,
            description=description,
            task=task,
            scores=scores,
            palette=classes.get_colours() if classes else {},
            worst_files=files[:MAX_LISTED_FILES],
            maps=[(item, _make_map_charts(item, classes, codes)) for item in maps if classes],
            map_colours=classes.get_colours(codes) if classes else {},
        )
    return {**scores, "report": str(directory.path / REPORT_FILE)}


def _list_map_codes(maps: Sequence[ErrorMap]) -> list[int]:
    rasters = [raster for item in maps for raster in (item.true_codes, item.predicted_codes)]
    return sorted(
        {int(code) for raster in rasters for code in np.unique(raster[~np.isnan(raster)])}
    )


def _make_map_charts(error_map: ErrorMap, classes: Classes, codes: list[int]) -> list[Chart]:
    """Return the charts of the error rate, the true classes and the predicted ones."""
    colours = classes.get_colours(codes)
    class_style = {
        "colorscale": [
            [(index + end) / len(codes), colours[classes.get_name(code)]]
            for index, code in enumerate(codes)
            for end in (0, 1)
        ],
        "zmin": -0.5,
        "zmax": len(codes) - 0.5,
        "showscale": False,
        "hovertemplate": "%{x:.10~g}, %{y:.10~g}<extra></extra>",
    }
    error_style = {
        "colorscale": _ERROR_COLOURS,
        "zmin": 0,
        "zmax": 100,
        "colorbar": {"thickness": 8, "ticksuffix": "%"},
        "hovertemplate": "%{x:.10~g}, %{y:.10~g}: %{z}% errors<extra></extra>",
    }

    def make_class_chart(title: str, raster: ndarray) -> Chart:
        indices = np.where(np.isnan(raster), np.nan, np.searchsorted(codes, raster))
        return _make_raster_chart(error_map, title, indices, class_style, CLASS_MAP_HEIGHT)

    return [
        _make_raster_chart(
            error_map, "Misclassified points", error_map.error_rates, error_style, ERROR_MAP_HEIGHT
        ),
        make_class_chart("Reference", error_map.true_codes),
        make_class_chart("Prediction", error_map.predicted_codes),
    ]


def _make_raster_chart(
    error_map: ErrorMap, title: str, raster: ndarray, style: dict[str, Any], height: int
) -> Chart:
    x, y = error_map.origin.tolist()
    trace = {
        "type": "heatmap",
        "z": [
            [None if math.isnan(value) else round(value) for value in row]
            for row in raster.tolist()
        ],
        "x0": x,
        "y0": y,
        "dx": error_map.cell_size,
        "dy": error_map.cell_size,
        "hoverongaps": False,
    }
    axis = {"tickformat": ".10~g", "nticks": 4, "showgrid": False, "constrain": "domain"}
    y_axis = axis | {"scaleanchor": "x"}
    return make_chart([trace | style], height=height, title=title, xaxis=axis, yaxis=y_axis)
