"""`evaluate`: score a model on labelled files."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pointprime.datasets.discovery import Data, find_files
from pointprime.models.loading import load_model
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.inputs import list_input_files, open_scans
from pointprime.pipeline.verb import define_verb
from pointprime.results import Scores
from pointprime.settings import InferenceOptions


@define_verb
def evaluate(
    run: PathLike,
    data: Data,
    *,
    out: PathLike | None = None,
    merge: Mapping[int, int] | None = None,
    min_points: int | None = None,
    votes: int | None = None,
    label_field: str | None = None,
    device: str = "auto",
    devices: int = 1,
    tile_points: int | None = None,
    overwrite: bool = False,
    **read_options: Any,
) -> Scores:
    """Score the model `run` on every labelled point or box of `data`, per class and in percent.

    `merge` maps true and predicted codes to others, and the mean leaves out classes with under
    `min_points` points. An error report is written into the directory `out`.
    """
    options = InferenceOptions.from_arguments(
        read_options,
        merge=merge,
        min_points=min_points,
        label_field=label_field,
        votes=votes,
        tile_points=tile_points,
    )
    model = load_model(run)
    task = model.task
    predictor = model.make_predictor(device, options)
    check_scan = partial(
        task.check_label_source, field=predictor.label_field, classes=model.spec.classes
    )
    paths = find_files(data, "val", options.label_file)
    fields = predictor.config.inputs.fields
    scans = open_scans(paths, predictor.open_scan, fields, check_scan, task.list_label_files)
    if out is None:
        return task.evaluate_scans(predictor, scans)
    from pointprime.report import errors  # imports Plotly

    with errors.open_report_directory(out, overwrite, list_input_files([data], scans)) as directory:
        assessment = task.assess_scans(predictor, scans)
        description = f"The model {run}, against the labels of {errors.describe_files(paths)}."
        return errors.write_error_report(directory, task, assessment, description)
