"""From the DATA arguments of fine-tuning to its checked files and its training set-up."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pointprime.data.scan import Scan
from pointprime.data.sources import remove_set_codes
from pointprime.datasets.discovery import Data, find_files, find_official_validation
from pointprime.datasets.labels.assignment import assign_labels, hide_stored_labels
from pointprime.datasets.labels.source import LabelSource
from pointprime.datasets.subsets import select_fraction
from pointprime.errors import PointprimeError
from pointprime.pipeline.arguments import PathLike, is_label_path
from pointprime.pipeline.defaults import get_requested_inputs
from pointprime.pipeline.inputs import list_input_files, make_scan_opener, open_scans
from pointprime.pipeline.spec import ModelBase
from pointprime.pipeline.task import Task
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.pipeline.validation import ValidationGuard, record_fingerprints
from pointprime.settings import Settings
from pointprime.training.run_directory import SCORES_FILE
from pointprime.training.run_writer import RunWriter


class FinetuningData(NamedTuple):
    """The DATA arguments of `finetune`. Those that are not given are empty."""

    labelled: Data
    unlabelled: Data
    validation: Data


def open_finetuning_files(
    task: Task, settings: Settings, data: FinetuningData, start: ModelBase | None, writer: RunWriter
) -> tuple[TrainingRequest, list[Scan]]:
    """Find and check the files. Return the request for training, and the validation scans."""
    if data.unlabelled and not task.supports_self_training:
        raise PointprimeError(
            f"--unlabelled is for segmentation. To {task.name}, pretrain on those files and pass "
            "--init."
        )
    if settings.labels and any(item.codes for item in settings.sources):
        raise PointprimeError("--labels replaces the files' codes, so sources cannot map them.")
    source = read_label_source(task, settings.labels) if settings.labels else None
    find_clouds = partial(
        find_files, label_file=settings.label_file, label_sources=source.paths if source else ()
    )
    fields = get_requested_inputs(settings, start.spec if start else None).fields
    if source:
        paths = find_clouds(data.labelled, "pretrain")
    else:
        paths = select_fraction(find_clouds(data.labelled, "train"), settings)
    if data.validation:
        validation_paths = find_clouds(data.validation, "val")
    else:
        validation_paths = find_official_validation(data.labelled)
    unlabelled_paths = find_clouds(data.unlabelled, "pretrain") if data.unlabelled else []

    if source:
        opener = make_scan_opener(settings.replace(label_file=None))
        settings, scans, others = assign_labels(source, open_scans(paths, opener, fields), settings)
        validation = open_labelled_scans(task, settings, validation_paths, fields)
        other_paths = {scan.path.resolve() for scan in others}
        remaining = [path for path in unlabelled_paths if path.resolve() not in other_paths]
        unlabelled = [
            hide_stored_labels(scan, settings) for scan in open_scans(remaining, opener, fields)
        ]
        unlabelled += others if task.supports_self_training else []
    else:
        settings = settings.replace(labels_sha256=None)
        labelled = open_labelled_scans(task, settings, [*paths, *validation_paths], fields)
        scans = labelled[: len(paths)]
        validation = labelled[len(paths) :]
        # The path of a label file belongs to the labelled cloud.
        label_file = None if is_label_path(settings.label_file) else settings.label_file
        opener = make_scan_opener(settings.replace(label_file=label_file))
        unlabelled = open_scans(unlabelled_paths, opener, fields)
    for scan in validation:
        scan.code_map = scan.code_map and remove_set_codes(scan.code_map)
    inputs = list_input_files(data, [*scans, *validation, *unlabelled])
    writer.directory.protect_inputs([*inputs, *(source.paths if source else ())])
    if validation:
        writer.reserve_file(SCORES_FILE)
    return TrainingRequest(settings, scans, unlabelled, start, writer.directory.path), validation


def read_label_source(task: Task, path: PathLike) -> LabelSource:
    """Read the file that `--labels` names, if `task` can learn from it."""
    if not task.labels_points:
        raise PointprimeError(
            f"--labels gives classes to points, so the task '{task.name}' cannot use it."
        )
    return LabelSource.from_path(Path(path))


def open_labelled_scans(
    task: Task, settings: Settings, paths: Sequence[Path], fields: Sequence[str] = ()
) -> list[Scan]:
    """Open files that must have the input `fields`, and stored labels for `task`."""
    check_scan = partial(task.check_label_source, field=settings.label_field or "classification")
    return open_scans(paths, make_scan_opener(settings), fields, check_scan, task.list_label_files)


def prepare_finetuning(
    task: Task, request: TrainingRequest, validation: list[Scan]
) -> TrainingSetup:
    """Return the task's set-up, after checking that `validation` is held out and has labels."""
    guard = ValidationGuard(validation)
    fingerprints = []
    if request.start:
        fingerprints += guard.check_start(request.start.spec, request.settings)
    fingerprints += guard.check_labelled(request.scans)
    guard.check_files(request.unlabelled)

    setup = task.prepare_training(request)
    if validation:
        task.check_scorable(validation, setup.model.spec.classes)
    spec = record_fingerprints(setup.model.spec, fingerprints)
    return replace(setup, model=replace(setup.model, spec=spec))
