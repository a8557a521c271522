"""A report's charts, as Plotly's JSON."""

from collections.abc import Sequence
from html import escape
from typing import Any, TypedDict

from pointprime.datasets.palette import Palette, assign_colours
from pointprime.pipeline.task import ConfusionPlot, CurvePlot
from pointprime.tasks.segmentation.probe import FeatureMap

Trace = dict[str, Any]
Records = Sequence[dict[str, Any]]  # the lines of a run's metrics.jsonl

_HIDDEN_METRICS = ("step", "data_seconds")
_METRICS_HIDDEN_IF_ZERO = ("empty_steps", "skipped_steps")


class Chart(TypedDict):
    """The arguments of `Plotly.newPlot`."""

    data: list[Trace]
    layout: dict[str, Any]


def escape_text(text: str) -> str:
    """Escape a user's name for a chart, as Plotly interprets HTML tags in any text."""
    return escape(text, quote=False)


def make_chart(
    traces: list[Trace],
    x_title: str = "",
    y_title: str = "",
    height: int = 380,
    title: str = "",
    **layout: Any,
) -> Chart:
    """Return a chart that is `height` pixels high. `layout` has further keys of Plotly's layout."""
    for axis_name, axis_title in (("xaxis", x_title), ("yaxis", y_title)):
        defaults = {"title": {"text": axis_title}, "automargin": True, "zeroline": False}
        layout[axis_name] = defaults | layout.get(axis_name, {})
    if title:
        layout["title"] = {"text": escape_text(title), "font": {"size": 14}}
    margin = {"l": 40, "r": 10, "t": 40 if title else 15, "b": 40}
    return Chart(data=traces, layout={"height": height, "margin": margin, **layout})


def _get_column(records: Records, name: str) -> list[float | None]:
    return [record.get(name) for record in records]


def make_metric_charts(records: Records) -> list[Chart]:
    """Return a chart of each logged metric against the step."""
    steps = _get_column(records, "step")
    losses = _get_column(records, "loss")
    charts = []
    for name in dict.fromkeys(name for record in reversed(records) for name in record):
        values = _get_column(records, name)
        is_only_loss_term = name != "loss" and values == losses
        is_unused_counter = name in _METRICS_HIDDEN_IF_ZERO and not any(values)
        if is_only_loss_term or is_unused_counter or name in _HIDDEN_METRICS:
            continue
        trace = {"x": steps, "y": values, "mode": "lines" if len(records) > 1 else "markers"}
        title = name.replace("_", " ").capitalize()
        y_axis = {"exponentformat": "e"}
        charts.append(make_chart([trace], "step", height=220, title=title, yaxis=y_axis))
    return charts


def make_loss_chart(records_by_name: dict[str, Records]) -> Chart:
    """Return one chart with the training loss of each named run."""
    traces = [
        {
            "x": _get_column(records_by_name[name], "step"),
            "y": _get_column(records_by_name[name], "loss"),
            "name": escape_text(name),
            "line": {"color": colour},
        }
        for name, colour in assign_colours(records_by_name).items()
    ]
    return make_chart(traces, "step", "loss", showlegend=True)


def describe_score_plot(
    plot: ConfusionPlot | CurvePlot, palette: Palette
) -> tuple[str, str, Chart]:
    """Return the heading, the note and the chart of a task's plot."""
    if isinstance(plot, CurvePlot):
        return "Precision and recall", plot.note, _make_precision_recall_chart(plot, palette)
    note = "Each row shows how the points of one true class were classified, in percent."
    return "Confusion matrix", note, _make_confusion_chart(plot)


def _make_confusion_chart(plot: ConfusionPlot) -> Chart:
    """Rows are normalised. That of a class that is only predicted stays empty."""
    percentages = 100 * plot.counts / plot.counts.sum(1, keepdims=True).clip(1)
    heatmap = {
        "type": "heatmap",
        "z": percentages.round(1).tolist(),
        "zmin": 0,
        "zmax": 100,
        "text": [[f"{value:.0f}" if value >= 0.5 else "" for value in row] for row in percentages],
        "texttemplate": "%{text}",
        "colorscale": [[0, "#f7fafd"], [1, "#134f8a"]],
        "showscale": False,
        "customdata": plot.counts.tolist(),
        "hovertemplate": "%{z}%: %{customdata:,} points<extra></extra>",
    }
    axis = {
        "tickmode": "array",
        "tickvals": list(range(len(plot.names))),
        "ticktext": list(map(escape_text, plot.names)),
        "showgrid": False,
        "constrain": "domain",
    }
    label_pixels = 7 * min(max(map(len, plot.names)), 40)
    return make_chart(
        [heatmap],
        "predicted class",
        height=90 + label_pixels + (48 if len(plot.names) <= 10 else 28) * len(plot.names),
        xaxis=axis
        | {"constraintoward": "left", "tickangle": -45 if len(plot.names) <= 10 else -90},
        yaxis=axis | {"autorange": "reversed", "scaleanchor": "x"},
    )


def _make_precision_recall_chart(plot: CurvePlot, palette: Palette) -> Chart:
    traces = [
        {
            "x": plot.recalls,
            "y": plot.precisions[name],
            "name": escape_text(name),
            "mode": "lines",
            "line": {"color": colour},
        }
        for name, colour in assign_colours(plot.precisions, palette).items()
    ]
    y_axis = {"range": [-2, 102]}
    return make_chart(traces, "recall (%)", "precision (%)", showlegend=True, yaxis=y_axis)


def make_feature_chart(feature_map: FeatureMap) -> Chart:
    """Return a scatter plot of a probe's t-SNE, coloured by class."""
    traces = []
    for name, colour in feature_map.colours.items():
        x, y = feature_map.xy[feature_map.names == name].T.astype(float).round(2).tolist()
        trace = {
            "x": x,
            "y": y,
            "name": escape_text(name),
            "mode": "markers",
            "marker": {"size": 4, "color": colour},
            "hoverinfo": "name",
            "hoverlabel": {"namelength": -1},
        }
        traces.append(trace)
    stage = f"Step {feature_map.step:,}" if feature_map.step else "Random weights"
    title = f"{stage}: accuracy {feature_map.accuracy:.0f}%"
    hidden_axis = {"visible": False}
    return make_chart(traces, title=title, xaxis=hidden_axis, yaxis=hidden_axis, showlegend=False)
