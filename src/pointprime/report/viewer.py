"""A report's 3D view, as Plotly's JSON."""

from base64 import b64encode
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from pointprime.datasets.palette import Palette, assign_colours
from pointprime.io.box_array import Boxes
from pointprime.ops.boxes import compute_footprints
from pointprime.report.charts import Chart, Trace, escape_text
from pointprime.report.preview import Preview

GREY = "#b9c0c9"
RED = "#d62728"
GREEN = "#1a9850"
# One polyline along all twelve edges of a box. Corners 0 to 3 are its bottom, and 4 to 7 its top.
_EDGE_PATH = [0, 1, 2, 3, 0, 4, 5, 1, 5, 6, 2, 6, 7, 3, 7, 4]

Views = dict[str, list[Trace]]  # the traces that each button shows


class Viewer(Chart):
    """A chart that shows one of its `views` at a time. A trace's `meta` names its view."""

    views: list[str]


def make_viewer(preview: Preview, palette: Palette) -> Viewer:
    """Return the views of the annotations of `preview`, and then that of its features."""
    xyz = preview.xyz
    views: Views = {}
    if preview.annotations.labels:
        views |= _make_label_views(xyz, *preview.annotations.labels, palette)
    if preview.annotations.boxes:
        views |= _make_box_views(xyz, *preview.annotations.boxes, palette)
    colours = [f"#{rgb.tobytes().hex()}" for rgb in preview.colours]
    views["Features"] = [_make_point_trace(xyz, "features", colours) | {"showlegend": False}]
    traces = [trace | {"meta": name} for name in views for trace in views[name]]
    return Viewer(data=traces, layout=_make_layout(xyz), views=list(views))


def _make_layout(xyz: ndarray) -> dict[str, Any]:
    """The axes' ranges are fixed, so that the scene does not move between views."""
    extents = np.ptp(xyz, axis=0).clip(min=1e-3)
    margin = 0.05 * extents.max()
    aspect_ratios = 2.2 * (extents + 2 * margin) / extents.max()
    scene = {
        "dragmode": "turntable",
        "aspectratio": dict(zip("xyz", aspect_ratios.tolist())),
        "camera": {"eye": {"x": -1.0, "y": -1.7, "z": 1.7}, "center": {"x": 0, "y": 0, "z": -0.35}},
    }
    for axis, low, extent in zip("xyz", xyz.min(0).tolist(), extents.tolist()):
        axis_range = [float(low - margin), float(low + extent + margin)]
        scene[f"{axis}axis"] = {"visible": False, "range": axis_range}
    return {
        "height": 580,
        "margin": dict.fromkeys("lrtb", 0),
        "scene": scene,
        "uirevision": 1,
        "showlegend": True,
        "legend": {"itemsizing": "constant", "x": 0, "y": 1, "bgcolor": "#fffc"},
    }


def _make_label_views(xyz: ndarray, truth: ndarray, predicted: ndarray, palette: Palette) -> Views:
    """`truth` and `predicted` are (points,) class names. An unlabelled point's is empty."""
    is_labelled = truth != ""
    colours = assign_colours(np.union1d(truth[is_labelled], predicted), palette) | {"": GREY}

    def make_class_traces(names: ndarray) -> list[Trace]:
        return [
            _make_point_trace(xyz[names == name], name or "no label", colours[name])
            for name in np.unique(names)
        ]

    is_error = (truth != predicted) & is_labelled
    return {
        "Prediction": make_class_traces(predicted),
        "Truth": make_class_traces(truth),
        "Errors": [
            _make_point_trace(xyz[~is_error], "correct, or no label", GREY),
            _make_point_trace(xyz[is_error], "misclassified", RED),
        ],
    }


def _make_box_views(xyz: ndarray, truth: Boxes, predicted: Boxes, palette: Palette) -> Views:
    colours = assign_colours(sorted(truth.labels + predicted.labels), palette)
    points = _make_point_trace(xyz, "points", xyz[:, 2].round(2).tolist())
    points["showlegend"] = False
    points["marker"]["colorscale"] = [[0, "#d5dae0"], [1, "#3a4350"]]

    def make_class_traces(boxes: Boxes) -> list[Trace]:
        return [
            _make_box_trace(boxes.values[np.array(boxes.labels) == name], name, colours[name])
            for name in sorted(set(boxes.labels))
        ]

    return {
        "Prediction": [points, *make_class_traces(predicted)],
        "Truth": [points, *make_class_traces(truth)],
        "Both": [
            points,
            _make_box_trace(truth.values, "true", GREEN),
            _make_box_trace(predicted.values, "predicted", RED),
        ],
    }


def _make_trace(xyz: ndarray, name: str) -> Trace:
    trace: Trace = {"type": "scatter3d", "name": escape_text(name), "hoverinfo": "skip"}
    for axis, values in zip("xyz", xyz.T):
        trace[axis] = {"dtype": "f4", "bdata": b64encode(values.astype("<f4").tobytes()).decode()}
    return trace


def _make_point_trace(xyz: ndarray, name: str, colour: str | list[str] | list[float]) -> Trace:
    return _make_trace(xyz, name) | {"mode": "markers", "marker": {"size": 1.6, "color": colour}}


def _make_box_trace(boxes: ndarray, name: str, colour: str) -> Trace:
    corner_xy = np.tile(compute_footprints(torch.from_numpy(boxes)).numpy(), (1, 2, 1))
    corner_z = boxes[:, 2:3] + boxes[:, 5:6] * np.repeat([-0.5, 0.5], 4)
    polylines = np.dstack([corner_xy, corner_z])[:, _EDGE_PATH]
    separators = np.full((len(boxes), 1, 3), np.nan)  # Plotly breaks a line at NaN
    vertices = np.concatenate([polylines, separators], 1).reshape(-1, 3)
    return _make_trace(vertices, name) | {"mode": "lines", "line": {"color": colour, "width": 5}}
