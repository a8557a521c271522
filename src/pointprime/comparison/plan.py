"""`plan.json`: the data and settings that all runs of a comparison share."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pointprime.comparison.draws import Draw, locate_draw
from pointprime.comparison.forest_cache import FOREST_FILE
from pointprime.comparison.run_cache import RunSettings, list_runs
from pointprime.comparison.tables import TABLE_FILES
from pointprime.data.scan import Scan
from pointprime.datasets.discovery import Data, find_files
from pointprime.datasets.labels.source import LabelSource
from pointprime.distributed import broadcast_object, run_on_main_process
from pointprime.errors import PointprimeError
from pointprime.io.formats import get_container_path
from pointprime.pipeline.finetuning import open_labelled_scans
from pointprime.pipeline.inputs import list_input_files, make_scan_opener, open_scans
from pointprime.pipeline.validation import ValidationGuard
from pointprime.settings import RESULT_NEUTRAL_SETTINGS, Settings
from pointprime.storage.digests import compute_json_digest
from pointprime.storage.directory import OutputDirectory, open_output_directory
from pointprime.storage.manifest import FileStatus, OutputKind
from pointprime.tasks.registry import get_task
from pointprime.training.provenance import (
    LabelLister,
    compute_scan_digests,
    list_no_labels,
    list_source_files,
)
from pointprime.training.run_directory import FILE_LIST, REPORT_FILE
from pointprime.training.run_writer import check_not_modified_since, discard_run

PLAN_FILE = Path("plan.json")
RESULT_FILES = (*TABLE_FILES, REPORT_FILE)
_VARIED_SETTINGS = ("seed", "fraction", "method", "objective")  # these may differ between calls


class ComparisonData(NamedTuple):
    """The checked inputs of a comparison."""

    scans: dict[str, list[Scan]]  # by role: labelled, unlabelled and val
    draws: list[Draw]
    inputs: list[Path]  # every file that is read


def open_comparison_data(
    data: dict[str, Data], sources: Sequence[LabelSource], settings: Settings
) -> ComparisonData:
    """Open and check `data`, which is by role, and match the label files `sources` to it."""
    source_paths = [path for source in sources for path in source.paths]
    find_clouds = partial(find_files, label_file=settings.label_file, label_sources=source_paths)
    open_labelled = partial(open_labelled_scans, get_task(settings.task), settings)
    opener = make_scan_opener(settings.replace(label_file=None) if sources else settings)
    if sources:
        labelled = open_scans(find_clouds(data["labelled"], "pretrain"), opener)
    else:
        labelled = open_labelled(find_clouds(data["labelled"], "train"))
    scans = {
        "labelled": labelled,
        "unlabelled": open_scans(find_clouds(data["unlabelled"], "pretrain"), opener),
        "val": open_labelled(find_clouds(data["val"], "val")),
    }
    draws = [locate_draw(source, labelled, settings) for source in sources]
    inputs = list_input_files(data.values(), chain.from_iterable(scans.values()))
    return ComparisonData(scans, draws, [*inputs, *source_paths])


def prepare_comparison(
    directory: OutputDirectory, data: ComparisonData, settings: RunSettings
) -> str:
    """Check that `data` suits `directory`, save the plan, and return the plan's digest.

    Runs that are to be overwritten are discarded only after every check has passed.
    """
    finetuning = Settings.from_options(**settings.finetuning)
    pretraining = Settings.from_options(**settings.pretraining)
    scans, _, inputs = data
    directory.protect_inputs(inputs)
    plan = ComparisonPlan(directory, data, finetuning, pretraining)
    is_same_data = run_on_main_process(plan.check_directory)
    if not is_same_data:
        training = {scan.path: scan for scan in [*scans["labelled"], *scans["unlabelled"]]}
        ValidationGuard(scans["val"]).check_files(list(training.values()))
    if directory.overwrite:
        for run in broadcast_object(list_runs(directory.path)):
            discard_run(run.path, inputs)
        for path in broadcast_object(sorted(directory.path.glob(f"runs/*/{FOREST_FILE}"))):
            with open_output_directory(path.parent, OutputKind.RUN) as run_directory:
                run_on_main_process(partial(run_directory.remove_file, FOREST_FILE))
    run_on_main_process(plan.write_plan)
    return plan.digest


def _describe_settings(finetuning: Settings, pretraining: Settings) -> dict[str, Any]:
    values = {
        prefix + name: value
        for prefix, settings in (("", finetuning), ("pretraining ", pretraining))
        for name, value in settings.to_flat_dict().items()
        if name not in (*_VARIED_SETTINGS, *RESULT_NEUTRAL_SETTINGS)
    }
    return json.loads(json.dumps(values))


class ComparisonPlan:
    """The digests of `data`, and both stages' settings. Every rank must create the plan."""

    def __init__(
        self,
        directory: OutputDirectory,
        data: ComparisonData,
        finetuning: Settings,
        pretraining: Settings,
    ) -> None:
        self._directory = directory
        self._scans = data.scans
        self._has_draws = bool(data.draws)
        self._task = get_task(finetuning.task)
        self._values: dict[str, Any] = {}
        for role, role_scans in data.scans.items():
            digests = compute_scan_digests(role_scans, self._get_label_lister(role), directory)
            self._values[f"{role} data"] = compute_json_digest(digests)
            self._values[f"{role} files"] = [
                [scan.path.name, get_container_path(scan.path).stat().st_size]
                for scan in role_scans
            ]
        self._values |= _describe_settings(finetuning, pretraining)
        if data.draws:  # which files they are may differ between calls, as seeds may
            self._values["labels"] = "from label files"
        self.digest = compute_json_digest(self._values)

    def _get_label_lister(self, role: str) -> LabelLister:
        is_unlabelled = role == "unlabelled" or (role == "labelled" and self._has_draws)
        return list_no_labels if is_unlabelled else self._task.list_label_files

    def check_directory(self) -> bool:
        """Refuse a directory with results of another plan, unless it is to be overwritten.

        Returns whether it already holds this plan, with the digests of the same data.
        """
        directory = self._directory
        statuses = {name: directory.check_writable(name) for name in (PLAN_FILE, *RESULT_FILES)}
        if directory.overwrite:
            return False
        existing = [run.path for run in list_runs(directory.path)]
        existing += [name for name in RESULT_FILES if statuses[name] is not FileStatus.ABSENT]
        if not existing:
            return False
        if statuses[PLAN_FILE] is FileStatus.ABSENT:
            raise self._make_conflict_error(f"{existing[0]}, but no {PLAN_FILE}")
        saved = json.loads((directory.path / PLAN_FILE).read_bytes())
        has_digests = "labelled data" in saved
        # A setting that was added after the plan was saved had its default value.
        saved = _describe_settings(Settings(), Settings()) | saved
        for name, value in self._values.items():
            is_compared = not name.endswith(" files" if has_digests else " data")
            if is_compared and saved.get(name) != value:
                raise self._make_conflict_error(f"a comparison with other {name}")
        if not has_digests:
            self._check_modification_times()
        return has_digests

    def _make_conflict_error(self, content: str) -> PointprimeError:
        return PointprimeError(
            f"{self._directory.path}: holds {content}. Choose another --out, or pass --overwrite."
        )

    def _check_modification_times(self) -> None:
        """Version 0.1.0 saved names and sizes only. Times count unless the data has been moved."""
        runs = list_runs(self._directory.path)
        trained_paths = {path for run in runs for path in run.read_file_list(FILE_LIST)}
        if trained_paths.isdisjoint(scan.path.absolute() for scan in self._scans["labelled"]):
            return
        for role, scans in self._scans.items():
            list_labels = self._get_label_lister(role)
            paths = [path for scan in scans for path in list_source_files(scan, list_labels)]
            check_not_modified_since(paths, self._directory.path / PLAN_FILE)

    def write_plan(self) -> None:
        """Save the plan, on rank 0. With `overwrite`, the old plan's tables are deleted first."""
        if self._directory.overwrite:
            for name in RESULT_FILES:
                self._directory.rename_edited(name)
                self._directory.remove_file(name)
        self._directory.write_bytes(PLAN_FILE, json.dumps(self._values, indent=1).encode())
        self._directory.save_digests()
