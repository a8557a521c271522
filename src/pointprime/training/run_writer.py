"""Write access to a run directory: starting, resuming and overwriting a run."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import tomli_w

from pointprime.data.scan import Scan
from pointprime.distributed import barrier, run_on_main_process
from pointprime.errors import PointprimeError
from pointprime.settings import Settings
from pointprime.storage.digests import get_digest
from pointprime.storage.directory import OutputDirectory, open_output_directory
from pointprime.storage.manifest import FileStatus, OutputKind
from pointprime.training.checkpoint import Checkpointer, check_checkpoint
from pointprime.training.metrics import MetricsLogger
from pointprime.training.provenance import (
    LabelLister,
    Provenance,
    compute_scan_digests,
    list_no_labels,
    list_source_files,
)
from pointprime.training.run_directory import (
    CONFIG_FILE,
    EVENTS_DIRECTORY,
    FILE_LIST,
    LABEL_PICTURE,
    METRICS_FILE,
    MODEL_FILE,
    PROBE_FILE,
    PROVENANCE_FILE,
    REPORT_FILE,
    SCORES_FILE,
    STATE_FILE,
    UNLABELLED_LIST,
    RunDirectory,
    find_changed_setting,
)
from pointprime.training.trainer import Monitor, Trainer

_MODEL = Path(MODEL_FILE)
_RESULT_FILES = (REPORT_FILE, SCORES_FILE, STATE_FILE, LABEL_PICTURE, PROBE_FILE, METRICS_FILE)
_INITIAL_FILES = (FILE_LIST, UNLABELLED_LIST, PROVENANCE_FILE)  # written before the config


class RunWriter:
    """Creating one only checks the directory. No file changes until `begin_run`.

    Every rank makes the same calls, except those documented as for rank 0.
    """

    def __init__(self, directory: OutputDirectory, resume: bool) -> None:
        self.directory = directory
        self.run = RunDirectory(directory.path)
        self._reserved: list[Path] = []
        self._provenance: Provenance | None = None
        self._logger: MetricsLogger | None = None
        self._checkpointer: Checkpointer | None = None
        names = (_MODEL, CONFIG_FILE, *_RESULT_FILES, *_INITIAL_FILES)
        existing = [
            name
            for name in names
            if directory.get_status(name) in (FileStatus.WRITTEN, FileStatus.EDITED)
        ]
        self.is_resumed = resume and CONFIG_FILE in existing
        has_only_initial_files = resume and set(existing) <= set(_INITIAL_FILES)
        if existing and not (self.is_resumed or has_only_initial_files or directory.overwrite):
            remedy = "--resume to continue it or " if CONFIG_FILE in existing else ""
            raise PointprimeError(
                f"{directory.path}: already holds a run ({existing[0]}). Choose another --out, or "
                f"pass {remedy}--overwrite to replace it."
            )
        if self.is_resumed:
            self._check_resumable()
        else:
            self.reserve_file(CONFIG_FILE)
        for name in (_MODEL, STATE_FILE, REPORT_FILE, PROVENANCE_FILE):
            self.reserve_file(name)
        if not (self.is_resumed and METRICS_FILE in existing):
            self.reserve_file(METRICS_FILE)

    def _check_resumable(self) -> None:
        check_checkpoint(self.directory)
        if self.run.has_saved_model() and not self.run.has_file(STATE_FILE):
            raise PointprimeError(
                f"{self.directory.path}: is finished, and has no {STATE_FILE} to resume from. "
                "To train it again, pass --overwrite."
            )

    def reserve_file(self, name: Path) -> None:
        """Declare that the run will write `name`, so that a conflict is refused before training."""
        self.directory.check_writable(name)
        self._reserved.append(name)

    def begin_run(
        self,
        settings: Settings,
        list_labels: LabelLister,
        scans: Sequence[Scan],
        unlabelled: Sequence[Scan],
        source_digest: str | None,
    ) -> None:
        """Record what is about to be trained, or check that it is what was being trained."""
        self._logger = MetricsLogger(self.directory, settings.tensorboard)
        self._provenance = Provenance(
            files=compute_scan_digests(scans, list_labels, self.directory),
            unlabelled=compute_scan_digests(unlabelled, list_no_labels, self.directory),
            settings=settings.model_dump(mode="json", exclude_none=True),
            source_sha256=source_digest,
        )
        if self.is_resumed:
            self._check_same_settings(settings)
            if saved := self.run.read_provenance():
                self._check_same_data(FILE_LIST, scans, saved.files, self._provenance.files)
                digests = self._provenance.unlabelled
                self._check_same_data(UNLABELLED_LIST, unlabelled, saved.unlabelled, digests)
                self._provenance = saved
            else:
                self._check_same_paths(FILE_LIST, scans, list_labels)
                self._check_same_paths(UNLABELLED_LIST, unlabelled, list_no_labels)
        run_id = self._provenance.run_id
        self._checkpointer = Checkpointer(self.directory, run_id, settings.checkpoint_seconds)
        barrier()  # every rank has finished reading the directory
        run_on_main_process(lambda: self._write_initial_files(scans, unlabelled))
        self.directory.save_digests()

    def _check_same_settings(self, settings: Settings) -> None:
        if change := find_changed_setting(
            Settings.from_options(**self.run.read_settings()), settings
        ):
            name, saved_value, value = change
            raise PointprimeError(
                f"{self.directory.path}: was trained with {name} = {saved_value}, "
                f"so cannot resume with {value}."
            )

    def _make_other_files_error(self, list_name: Path) -> PointprimeError:
        detail = f"see {self.directory.path / list_name}"
        if list_name == UNLABELLED_LIST and not self.run.has_file(list_name):
            detail = "it had no --unlabelled"
        return PointprimeError(f"{self.directory.path}: was trained on other files; {detail}.")

    def _check_same_data(
        self, list_name: Path, scans: Sequence[Scan], saved: list[str], digests: list[str]
    ) -> None:
        if len(saved) != len(digests):
            raise self._make_other_files_error(list_name)
        for scan, saved_digest, digest in zip(scans, saved, digests):
            if digest != saved_digest:
                raise PointprimeError(
                    f"{scan.path}: its points or labels differ from those that "
                    f"{self.directory.path} was trained on, so that run cannot resume on other "
                    f"files (see {list_name}). Restore the data, or start again with --overwrite."
                )

    def _check_same_paths(
        self, list_name: Path, scans: Sequence[Scan], list_labels: LabelLister
    ) -> None:
        """A run of version 0.1.0 has no digests, so names and modification times are compared."""
        saved_paths = self.run.read_file_list(list_name)
        paths = [scan.path.absolute() for scan in scans]
        if _strip_common_directory(paths) != _strip_common_directory(saved_paths):
            raise self._make_other_files_error(list_name)
        if paths == saved_paths:  # a copy has new modification times
            sources = [path for scan in scans for path in list_source_files(scan, list_labels)]
            check_not_modified_since(sources, self.directory.path / CONFIG_FILE)

    def _write_initial_files(self, scans: Sequence[Scan], unlabelled: Sequence[Scan]) -> None:
        assert self._provenance
        if self.is_resumed:
            self._write_provenance()
            return
        lists = {
            FILE_LIST: _format_file_list(scans),
            UNLABELLED_LIST: _format_file_list(unlabelled),
        }
        lists = {name: content for name, content in lists.items() if content}
        for name, content in lists.items():
            if not self.directory.has_content(name, content):
                self.directory.check_writable(name)
        for name in self._reserved:
            self.directory.check_writable(name)  # the job's inputs are known by now
        for name in set(self._reserved) - {_MODEL}:
            self.directory.rename_edited(name)
        _remove_results(self.directory)
        if not unlabelled:
            self.directory.remove_file(UNLABELLED_LIST)
        for name, content in lists.items():
            self.directory.write_bytes(name, content)
        self._write_provenance()
        self.directory.write_bytes(CONFIG_FILE, tomli_w.dumps(self._provenance.settings).encode())

    def _write_provenance(self) -> None:
        assert self._provenance
        text = json.dumps(self._provenance.model_dump(), indent=1)
        self.directory.write_bytes(PROVENANCE_FILE, text.encode())

    def train_module(
        self, trainer: Trainer, step_count: int, monitor: Monitor | None = None
    ) -> None:
        """Run `trainer` to its last step, with this run's logs and checkpoints."""
        assert self._checkpointer and self._logger
        with closing(self._logger) as logger:
            trainer.run_training(step_count, logger, self._checkpointer, monitor)

    def save_model(self, content: bytes) -> None:
        """Write the model file, on rank 0. Only now is the model of an overwritten run replaced."""
        assert self._provenance
        self.directory.write_bytes(_MODEL, content)
        self._provenance = self._provenance.model_copy(
            update={"model_sha256": get_digest(self.run.model_path)}
        )
        self._write_provenance()


def _format_file_list(scans: Sequence[Scan]) -> bytes:
    return b"".join(os.fsencode(scan.path.absolute()) + b"\n" for scan in scans)


def _strip_common_directory(paths: list[Path]) -> list[Path]:
    """A cluster may put the data in another directory for each job."""
    common_directory = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return [path.relative_to(common_directory) for path in paths]


def check_not_modified_since(paths: Sequence[Path], reference: Path) -> None:
    """Refuse data that is newer than `reference`, a file of version 0.1.0 that has no digests."""
    reference_time = reference.stat().st_mtime_ns
    for path in paths:
        if path.stat().st_mtime_ns > reference_time:
            raise PointprimeError(
                f"{path}: has been modified since {reference.parent} began, which an older "
                "pointprime wrote without checksums. Start again with --overwrite, or if the "
                f"content is unchanged, confirm that with: touch {reference}"
            )


def _remove_results(directory: OutputDirectory) -> None:
    event_files = (directory.path / EVENTS_DIRECTORY).glob("events.out.tfevents.*")
    for name in [*_RESULT_FILES, *(EVENTS_DIRECTORY / path.name for path in event_files)]:
        directory.remove_file(name)


def discard_run(path: Path, inputs: Sequence[Path]) -> None:
    """Make the run in `path` count as never started, but keep its model until it is retrained.

    Every rank must call it. The files `inputs` are not deleted.
    """
    with open_output_directory(path, OutputKind.RUN) as directory:

        def remove_files() -> None:
            directory.protect_inputs(inputs)
            directory.rename_edited(CONFIG_FILE)
            directory.remove_file(CONFIG_FILE)
            _remove_results(directory)

        run_on_main_process(remove_files)


@contextmanager
def open_run(path: str | os.PathLike[str], resume: bool, overwrite: bool) -> Iterator[RunWriter]:
    """Lock the run directory `path`, and yield its writer."""
    if resume and overwrite:
        raise PointprimeError("Give --resume or --overwrite, not both.")
    with open_output_directory(path, OutputKind.RUN, overwrite) as directory:
        yield RunWriter(directory, resume)
