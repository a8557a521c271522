"""The report of a comparison, and the charts that only it has."""

from collections import defaultdict
from collections.abc import Sequence

from pointprime.comparison import tables
from pointprime.comparison.results import (
    ComparisonResult,
    ScoredVariant,
    Statistic,
    get_scored_variants,
    has_label_files,
)
from pointprime.comparison.variants import FOREST
from pointprime.data.scan import Scan
from pointprime.datasets.palette import assign_colours
from pointprime.models.loading import load_model
from pointprime.report.charts import Chart, Trace, escape_text, make_chart
from pointprime.report.page import make_view_context, write_page
from pointprime.storage.directory import OutputDirectory
from pointprime.tasks.registry import get_task
from pointprime.training.run_directory import RunDirectory


def write_comparison_report(
    directory: OutputDirectory, result: ComparisonResult, scan: Scan, device: str
) -> None:
    """Write the report. Its 3D view shows the best variant of the largest fraction on `scan`."""
    task = get_task(result["task"])
    variants = get_scored_variants(result["fractions"][-1])
    variants = [variant for variant in variants if variant["name"] != FOREST.name]  # no network
    first_runs = {variant["name"]: RunDirectory(variant["runs"][0]) for variant in variants}
    best_name = max(variants, key=lambda variant: variant["mean"])["name"]
    best_run = first_runs[best_name]
    write_page(
        "comparison",
        directory,
        tables=tables,
        get_scored_variants=get_scored_variants,
        result=result,
        fraction_chart=_make_fraction_chart(result, task.metric_name),
        length_chart=_make_length_chart(result, task.metric_name),
        best_name=best_name,
        score_plot=task.get_score_plot(best_run.read_scores()),
        records_by_variant={name: run.read_metrics() for name, run in first_runs.items()},
        **make_view_context(load_model(best_run.model_path), scan, device, directory.path),
    )


def _make_error_bar_trace(
    name: str, x: Sequence[str | int], statistics: Sequence[Statistic], colour: str
) -> Trace:
    return {
        "name": escape_text(name),
        "x": x,
        "y": [round(statistic["mean"], 2) for statistic in statistics],
        "error_y": {"array": [round(statistic["deviation"] or 0, 2) for statistic in statistics]},
        "mode": "lines+markers",
        "marker": {"size": 9, "color": colour},
        "offsetgroup": name,
    }


def _make_fraction_chart(result: ComparisonResult, metric_name: str) -> Chart:
    """Plot each variant's score against the fraction of the labelled files."""
    series: dict[str, dict[str, ScoredVariant]] = defaultdict(dict)
    for fraction_result in result["fractions"]:
        for variant in get_scored_variants(fraction_result):
            series[variant["name"]][f"{100 * fraction_result['fraction']:g}%"] = variant
    traces = [
        _make_error_bar_trace(name, list(series[name]), list(series[name].values()), colour)
        for name, colour in assign_colours(series).items()
    ]
    return make_chart(
        traces,
        "labels used" if has_label_files(result["fractions"][0]) else "labelled files used",
        metric_name,
        showlegend=True,
        xaxis={"type": "category"},
        scattermode="group",
        scattergap=0.4,
    )


def _make_length_chart(result: ComparisonResult, metric_name: str) -> Chart:
    """Plot the score from scratch against the step count, for each fraction."""
    series = {
        f"{100 * fraction_result['fraction']:g}% of the labels": fraction_result["ladder"]
        for fraction_result in result["fractions"]
    }
    traces = []
    for name, colour in assign_colours(series).items():
        step_counts = [length["steps"] for length in series[name]]
        traces.append(_make_error_bar_trace(name, step_counts, series[name], colour))
    x_axis = {"rangemode": "tozero"}
    return make_chart(traces, "steps from scratch", metric_name, showlegend=True, xaxis=x_axis)
