"""A comparison as tables and sentences, for the terminal, spreadsheets and pages."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pointprime.comparison.results import (
    ComparisonResult,
    FractionResult,
    Gain,
    ScoredVariant,
    Statistic,
    get_scored_variants,
    has_label_files,
)
from pointprime.comparison.significance import CONFIDENCE_LEVEL
from pointprime.escaping import escape_control_characters
from pointprime.io.boxes import escape_spreadsheet_cell
from pointprime.storage.directory import OutputDirectory
from pointprime.tasks.registry import get_task

RESULTS_JSON = Path("results.json")
RESULTS_MARKDOWN = Path("results.md")
RESULTS_CSV = Path("results.csv")
TABLE_FILES = (RESULTS_JSON, RESULTS_MARKDOWN, RESULTS_CSV)
_CSV_HEADER = ("fraction", "steps", "class", "start", "mean", "deviation", "minutes", "verdict")


def format_caption(result: FractionResult, task: str) -> str:
    """Return the heading of one fraction's table. `task` is the task's name."""
    caption = f"{get_task(task).metric_name} with {100 * result['fraction']:g}% of the "
    if has_label_files(result):
        caption += "labels"
    else:
        caption += f"labelled files, after {result['steps']:,} steps"
    counts = [len(variant["seeds"]) for variant in get_scored_variants(result)]
    if max(counts) == 1:
        return caption
    count_range = max(counts) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
    unit = "replicates" if has_label_files(result) else "seeds"
    return f"{caption}: mean ± deviation of {count_range} {unit}"


def _format_statistic(statistic: Statistic) -> str:
    mean = f"{statistic['mean']:.1f}"
    return mean if statistic["deviation"] is None else f"{mean} ± {statistic['deviation']:.1f}"


def _iterate_rows(variants: list[ScoredVariant]) -> Iterator[tuple[str, Sequence[Statistic]]]:
    """Yield each row's name with each variant's statistic. The mean of all classes is first."""
    yield "All classes", variants
    for statistics in zip(*(variant["classes"] for variant in variants)):
        yield escape_control_characters(" ".join(statistics[0]["name"].split())), statistics


def format_table(result: FractionResult) -> list[list[str]]:
    """Return one fraction's header and rows, with a column for each variant that did not fail."""
    variants = get_scored_variants(result)
    steps_row = ["Steps of fine-tuning", *(f"{item['steps']:,}" for item in variants)]
    return [
        ["Class", *(variant["name"] for variant in variants)],
        *([name, *map(_format_statistic, row)] for name, row in _iterate_rows(variants)),
        *([steps_row] if has_label_files(result) else ()),
        ["Minutes of pretraining", *(f"{item['pretraining_minutes']:.1f}" for item in variants)],
        ["Minutes of fine-tuning", *(f"{item['minutes']:.1f}" for item in variants)],
    ]


def format_verdicts(result: FractionResult) -> Iterator[str]:
    """Yield a sentence on the convergence of scratch, and then each variant's verdicts."""
    scores = [f"{length['mean']:.1f} after {length['steps']:,}" for length in result["ladder"]]
    state = "has stopped improving" if result["settled"] else "may still improve"
    yield f"Scratch {state}: it scores {', '.join(scores)} steps."
    for variant in result["arms"][1:]:
        name = variant["name"]
        if variant["failed"] is True:
            yield f"{name}: {variant['verdict']}."
            continue
        yield f"{name}: {_format_gain(variant)}."
        if gain := variant.get("equal_time"):
            yield f"{name}, against {gain['steps']:,} steps from scratch: {_format_gain(gain)}."


def _format_gain(gain: Gain | ScoredVariant) -> str:
    size = f"{gain['gain']:+.1f}"
    if gain["margin"] is not None:
        size += f" ± {gain['margin']:.1f}, at {CONFIDENCE_LEVEL:.0%} confidence"
    return f"{gain['verdict']} ({size})"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)


def _format_markdown(result: FractionResult, task: str) -> str:
    header, *rows = format_table(result)
    alignments = ["---", *("---:" for _ in header[1:])]
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in (header, alignments, *rows)]
    notes = [f"- {_escape_markdown(verdict)}" for verdict in format_verdicts(result)]
    return "\n".join([f"## {format_caption(result, task)}", "", *lines, "", *notes, ""])


def _iterate_csv_rows(result: FractionResult) -> Iterator[list[object]]:
    variants = get_scored_variants(result)
    for row_index, (class_name, statistics) in enumerate(_iterate_rows(variants)):
        for variant, statistic in zip(variants, statistics):
            deviation = statistic["deviation"]
            yield [
                result["fraction"],
                variant["steps"] if has_label_files(result) else result["steps"],
                escape_spreadsheet_cell(class_name),
                escape_spreadsheet_cell(variant["name"]),
                f"{statistic['mean']:.2f}",
                "" if deviation is None else f"{deviation:.2f}",
                f"{variant['minutes'] + variant['pretraining_minutes']:.2f}",
                variant.get("verdict", "") if row_index == 0 else "",
            ]


def _format_csv(result: ComparisonResult) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(_CSV_HEADER)
    for fraction_result in result["fractions"]:
        writer.writerows(_iterate_csv_rows(fraction_result))
    return stream.getvalue()


def write_tables(directory: OutputDirectory, result: ComparisonResult) -> None:
    """Write a comparison's `result` as JSON, Markdown and CSV."""
    sections = [_format_markdown(item, result["task"]) for item in result["fractions"]]
    directory.write_bytes(RESULTS_JSON, json.dumps(result, indent=1).encode())
    directory.write_bytes(RESULTS_MARKDOWN, "\n".join(sections).encode())
    directory.write_bytes(RESULTS_CSV, _format_csv(result).encode())
