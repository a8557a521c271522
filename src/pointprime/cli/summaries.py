"""Each verb's result, formatted for the terminal."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table

from pointprime.comparison.results import ComparisonResult
from pointprime.results import (
    DemoResult,
    ExportResult,
    FileSummary,
    InspectResult,
    OutputResult,
    Scores,
    SuggestionResult,
    TrainingResult,
)

Summary = Iterator[str | Table]


def _make_column(heading: str) -> Column:
    if heading.startswith(">"):
        return Column(heading.lstrip(">"), justify="right", no_wrap=True)
    return Column(heading, overflow="fold")


def _make_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A heading that starts with '>' marks a numeric column."""
    table = Table(*map(_make_column, headings), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table


def _summarise_inspection(result: InspectResult) -> Summary:
    files = result["files"]
    headings = ("File", "Format", ">Points", ">Per m²", "Units", "Bounds")
    yield _make_table(headings, map(_format_file_row, files))
    fields = dict.fromkeys(name for file in files for name in file["fields"])
    yield "Fields: " + ", ".join(["x, y, z", *fields])
    crs_names = dict.fromkeys(file["crs"] for file in files if file["crs"])
    if crs_names:
        yield "CRS: " + "; ".join(crs_names)
    totals = Counter[tuple[int, str]]()
    for file in files:
        for entry in file["classes"]:
            totals[entry["code"], entry["name"]] += entry["points"]
    if totals:
        rows = [
            (str(code), name, f"{point_count:,}", f"{point_count / totals.total():.1%}")
            for (code, name), point_count in sorted(totals.items())
        ]
        yield _make_table((">Code", "Class", ">Points", ">Share"), rows)
    for file in files:
        if problem := file.get("problem"):
            yield f"Not usable as it is: {problem}"
    if settings := result["settings"]:
        yield (
            f"Training would use voxels of {settings['voxel_size']:g} m, volumes of "
            f"{settings['volumes']['size']:g} m, crops of {settings['crop_points']:,} points, and "
            f"as inputs {', '.join(['xyz', *settings['inputs']])}."
        )


def _format_file_row(file: FileSummary) -> list[str]:
    points = f"{file['points']:,}"
    invalid_count = file["points"] - file["valid_points"]
    if invalid_count:
        points += f"\n{invalid_count:,} invalid"
    density = f"{file['density']:,.1f}" if file["density"] else ""
    units = " / ".join(dict.fromkeys(filter(None, (file["units"], file["vertical_units"]))))
    if file.get("units_assumed"):
        units += " (assumed)"
    bounds = "\n".join(map(_format_range, "xyz", file["min"] or (), file["max"] or ()))
    return [file["path"], file["format"], points, density, units, bounds]


def _format_range(axis: str, low: float, high: float) -> str:
    digits = 2 if high - low > 1 else 6
    return f"{axis} {round(low, digits):.10g} to {round(high, digits):.10g}"


def _summarise_scores(scores: Scores) -> Summary:
    from pointprime.tasks.registry import get_task  # imports torch, which `inspect` does not need

    table = get_task(scores["task"]).tabulate_scores(dict(scores))
    yield _make_table(table.headings, table.rows)
    yield from table.summary
    if report := scores.get("report"):
        yield f"Report: {report}"


def _summarise_suggestions(result: SuggestionResult) -> Summary:
    yield f"Wrote {len(result['points']):,} points to label to {result['out']}."
    yield f"Fill in its class column, or label them in a browser: {result['page']}"


def _summarise_training(result: TrainingResult) -> Summary:
    if scores := result.get("val"):
        yield from _summarise_scores(scores)
    record = result["last"]
    loss = record.get("loss", float("nan"))  # skipped steps have none
    yield f"Trained for {record['step']:,} steps, to a loss of {loss:.3g}."
    yield f"Report: {Path(result['run'], 'report.html')}"


def _summarise_outputs(result: OutputResult) -> Summary:
    written = [file for file in result["files"] if not file["skipped"]]
    point_count = sum(file["points"] for file in written)
    if len(written) == 1:
        yield f"Wrote {', '.join(written[0]['outputs'])} ({point_count:,} points)."
    elif written:
        yield f"Wrote {len(written):,} files in {result['out']} ({point_count:,} points)."
    skipped_count = len(result["files"]) - len(written)
    if skipped_count:
        yield f"Skipped {skipped_count:,} that this model had finished. --overwrite redoes them."
    if submission := result.get("submission"):
        yield f"Submission: {submission}"


def _summarise_comparison(result: ComparisonResult) -> Summary:
    from pointprime.comparison import tables  # imports torch

    if not result["fractions"]:
        yield f"Runs: {Path(result['out'], 'runs')}. Without --runs-only, compare tabulates them."
        return
    for fraction_result in result["fractions"]:
        (class_heading, *variant_names), *rows = tables.format_table(fraction_result)
        yield tables.format_caption(fraction_result, result["task"])
        yield _make_table([class_heading, *(f">{name}" for name in variant_names)], rows)
        yield from tables.format_verdicts(fraction_result)
        yield ""
    yield f"Report: {Path(result['out'], 'report.html')}, with results.csv and results.md beside it"


def _summarise_export(result: ExportResult) -> Summary:
    yield "Wrote {out}: {tensors} tensors for {format}. They need {needs}.".format(**result)


def _summarise_demo(result: DemoResult) -> Summary:
    yield from _summarise_scores(result["val"])
    if scratch := result.get("scratch"):
        yield f"From scratch, with the same labels and total steps: mIoU {scratch['miou']:.1f}."
        yield "Pretraining learned from the simulator that made these scans, which favours it."
    yield "The scans are simulated, so this score says nothing about real data."
    yield f"Report:  {result['report']}"
    yield f"Picture: {result['picture']}"


SUMMARIES: dict[str, Callable[[Any], Summary]] = {
    "demo": _summarise_demo,
    "inspect": _summarise_inspection,
    "pretrain": _summarise_training,
    "finetune": _summarise_training,
    "evaluate": _summarise_scores,
    "score": _summarise_scores,
    "suggest": _summarise_suggestions,
    "predict": _summarise_outputs,
    "embed": _summarise_outputs,
    "compare": _summarise_comparison,
    "export": _summarise_export,
}
