"""`score`: compare labelled files with reference files, without a model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pointprime.datasets.discovery import Data, find_files
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.inputs import list_input_files, make_scan_opener, open_scans
from pointprime.pipeline.verb import define_verb
from pointprime.results import Scores
from pointprime.settings import InferenceOptions, Settings
from pointprime.tasks.segmentation.delivery import compare_delivery, open_predictions
from pointprime.tasks.segmentation.error_map import get_sample_size
from pointprime.tasks.segmentation.task import SegmentationTask


@define_verb
def score(
    predicted: Data,
    reference: Data,
    *,
    out: PathLike | None = None,
    merge: Mapping[int, int] | None = None,
    ignore: Sequence[int] | None = None,
    names: Mapping[int, str] | None = None,
    min_points: int | None = None,
    label_field: str | None = None,
    predicted_field: str | None = None,
    unlabelled_code: int | None = None,
    overwrite: bool = False,
    **read_options: Any,
) -> Scores:
    """Score the labels in `predicted` against those of the files of the same names in `reference`.

    Each pair must have the same points in the same order. The result and the other options are
    those of `evaluate`. `predicted_field` names the field of `predicted`, if it is not
    `label_field`, and the true codes `ignore` are not scored.
    """
    options = InferenceOptions.from_arguments(read_options, min_points=min_points)
    settings = Settings.from_options(
        **dict(options.read_options),
        merge=merge,
        ignore=ignore,
        names=names,
        label_field=label_field,
        unlabelled_code=unlabelled_code,
    )
    task = SegmentationTask()
    check_scan = partial(task.check_label_source, field=label_field or "classification")
    paths = find_files(reference, "val", options.label_file)
    references = open_scans(paths, make_scan_opener(settings), (), check_scan)
    pairs = open_predictions(predicted, references, settings)
    compare_pairs = partial(compare_delivery, pairs, settings, predicted_field)
    if out is None:
        return task.assess_comparisons(*compare_pairs(0), options.min_points).scores
    from pointprime.report import errors  # imports Plotly

    inputs = list_input_files([predicted, reference], [scan for pair in pairs for scan in pair])
    with errors.open_report_directory(out, overwrite, inputs) as directory:
        comparisons, classes = compare_pairs(get_sample_size(len(pairs)))
        assessment = task.assess_comparisons(comparisons, classes, options.min_points)
        sides = (errors.describe_files([scan.path for scan in side]) for side in zip(*pairs))
        description = "The labels of {}, against those of {}.".format(*sides)
        return errors.write_error_report(directory, task, assessment, description)
