"""The outputs of `predict` and `embed`: their names, and which are already up to date."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple, cast

from pointprime.data.scan import Scan
from pointprime.datasets.discovery import Data, find_common_directory, find_files, find_list_files
from pointprime.distributed import all_gather_object, barrier
from pointprime.errors import raise_file_errors
from pointprime.file_errors import capture_file_error, map_files
from pointprime.io.formats import get_container_path
from pointprime.io.units import UNITS
from pointprime.pipeline.arguments import check_label_file
from pointprime.pipeline.predictor import Predictor
from pointprime.results import FileResult, OutputResult
from pointprime.sharding import map_files_across_ranks
from pointprime.storage.digests import get_digest
from pointprime.storage.directory import MAX_STEM_BYTES, OutputDirectory
from pointprime.storage.manifest import Entry
from pointprime.training.provenance import list_source_files

log = logging.getLogger(__name__)


class OutputJob(NamedTuple):
    """The work on one file."""

    targets: Sequence[Path]  # relative to the output directory; the first is the main one
    write: Callable[..., dict[str, Any]]  # takes a path per target; returns extra `FileResult` keys


class _PlannedJob(NamedTuple):
    scan: Scan
    job: OutputJob

    @property
    def path(self) -> Path:
        return self.scan.path


class _Publisher:
    """Hashes, syncs and renames one file's outputs while the next file is processed."""

    def __init__(self) -> None:
        self.errors: dict[str, str] = {}  # by the path of the input
        self._executor = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def submit_outputs(self, source: Path, outputs: ExitStack) -> None:
        """Take over the open `outputs` of the input `source`, and close them in the background."""
        self.wait_for_outputs()
        self._pending = self._executor.submit(self._close_outputs, source, outputs.pop_all())

    def _close_outputs(self, source: Path, outputs: ExitStack) -> None:
        if error := capture_file_error(lambda _: outputs.close(), source):
            self.errors[str(source)] = str(error)

    def wait_for_outputs(self) -> None:
        if self._pending:
            self._pending.result()


class OutputWriter:
    """Runs a job on each input file, unless its outputs in `directory` are up to date.

    `options` are all that affects an output, besides the model, the input and its read options.
    """

    def __init__(
        self,
        directory: OutputDirectory,
        predictor: Predictor,
        model_path: Path,
        options: dict[str, Any],
    ) -> None:
        self._directory = directory
        self._predictor = predictor
        self._model_digest = get_digest(model_path)
        self._options = json.loads(json.dumps(options, default=str))
        self._claimed_names: set[str] = set()
        self._publisher = _Publisher()
        directory.protect_inputs([model_path])

    def write_outputs(
        self,
        data: Data,
        make_job: Callable[[Scan, Path], OutputJob],
        joins_files: bool = True,
    ) -> OutputResult:
        """Process every file of `data`. Bad files are raised after the others are written.

        `make_job` gets a file, and its path relative to the directory that holds all of `data`.
        With `joins_files`, each file's margin comes from the adjacent ones.
        """
        paths = find_files(data, "predict", self._predictor.options.label_file)
        # A shell glob over a directory that is also --out includes the earlier outputs.
        paths = [path for path in paths if not self._is_output(path)] or paths
        check_label_file(self._predictor.options.label_file, paths)
        base_directory = find_common_directory(data, paths)
        self._directory.protect_inputs([*map(get_container_path, paths), *find_list_files(data)])

        def plan_job(path: Path) -> _PlannedJob:
            scan = self._predictor.open_scan(path)
            self._directory.protect_inputs(filterfalse(self._is_output, scan.sidecar_paths))
            scan.find_fields(self._predictor.config.inputs.fields, None)
            relative_path = Path(os.path.relpath(path, base_directory))
            return _PlannedJob(scan, self._assign_targets(scan, relative_path, make_job))

        planned_jobs, errors = map_files(plan_job, paths, "Checking files")
        if joins_files:
            self._predictor.join_scans([planned.scan for planned in planned_jobs])
        barrier()  # no rank writes until all have chosen the same names
        try:
            files, job_errors = map_files_across_ranks(self._run_job, planned_jobs, "Writing")
        finally:
            self._publisher.wait_for_outputs()
        for rank_errors in all_gather_object(self._publisher.errors):
            job_errors += rank_errors.values()
            files = [file for file in files if file["path"] not in rank_errors]
        summary = f"The other {len(files):,} files are in {self._directory.path}." if files else ""
        raise_file_errors(errors + job_errors, summary)
        return {"out": str(self._directory.path), "files": files}

    def _is_output(self, path: Path) -> bool:
        """Return whether pointprime wrote `path` into this directory, and it is unchanged."""
        real_path = Path(os.path.realpath(path))
        with suppress(ValueError, OSError):  # it is elsewhere, or cannot be read
            target = real_path.relative_to(self._directory.path.resolve())
            return bool(self._directory.manifest.find_entries(target))
        return False

    def _assign_targets(
        self, scan: Scan, relative_path: Path, make_job: Callable[[Scan, Path], OutputJob]
    ) -> OutputJob:
        """A name that another input has taken, in this call or an earlier one, gets a suffix."""
        job = make_job(scan, relative_path)
        is_claimed = any(str(target).casefold() in self._claimed_names for target in job.targets)
        if is_claimed or any(self._is_from_other_input(target, scan) for target in job.targets):
            suffix = hashlib.sha256(os.fsencode(scan.path.resolve())).hexdigest()[:8]
            stem = os.fsencode(relative_path.stem)[:MAX_STEM_BYTES].decode("utf-8", "ignore")
            job = make_job(scan, relative_path.with_stem(f"{stem}-{suffix}"))
            log.info(f"{scan.path}: another file has its name, so it becomes {job.targets[0]}.")
        self._claimed_names.update(str(target).casefold() for target in job.targets)
        return job

    def _is_from_other_input(self, target: Path, scan: Scan) -> bool:
        """An input is the same if it has the same path, or has been moved with the same content."""
        source = str(scan.path.resolve())
        versions = self._directory.manifest.entries.get(target.as_posix(), [])
        if all(entry.metadata.get("source", source) == source for entry in versions):
            return False
        origins = [entry.metadata for entry in self._directory.manifest.find_entries(target)]
        if not origins or any(origin.get("source") == source for origin in origins):
            return False
        digest = self._directory.get_digest(get_container_path(scan.path))
        return all(origin.get("source_sha256") != digest for origin in origins)

    def _run_job(self, planned: _PlannedJob) -> FileResult:
        scan, job = planned
        for target in job.targets:
            self._directory.check_writable(target)
        # A copy in another format carries the labels of the files beside the cloud.
        sources = list_source_files(scan, Scan.list_label_files)
        digests = [
            self._directory.get_digest(path)
            for path in sources
            if path == sources[0] or not self._is_output(path)
        ]
        signature: dict[str, Any] = {
            "model": self._model_digest,
            "options": self._options,
            "read_options": scan.options.model_dump(mode="json", exclude_none=True),
            "inputs": digests,
        }
        if neighbours := self._predictor.survey.find_neighbours(scan):
            signature["neighbours"] = sorted(
                self._directory.get_digest(neighbour.path) for neighbour in neighbours
            )
        current = [self._find_current_entry(target, scan, signature) for target in job.targets]
        is_skipped = all(current) and not self._directory.overwrite
        if is_skipped and current[0]:
            details = current[0].metadata["details"]
        else:
            origin = {"source": str(scan.path.resolve()), "source_sha256": digests[0]}
            details = self._write_targets(planned, origin | {"signature": signature})
        outputs = [str(self._directory.path / target) for target in job.targets]
        result: FileResult = {
            "path": str(scan.path),
            "output": outputs[0],
            "outputs": outputs,
            "points": scan.file.point_count,
            "skipped": is_skipped,
        }
        return cast(FileResult, {**result, **details})

    def _find_current_entry(
        self, target: Path, scan: Scan, signature: dict[str, Any]
    ) -> Entry | None:
        accepted = (signature, self._make_version_1_signature(scan, signature))
        entries = self._directory.manifest.find_entries(target)
        return next(
            (entry for entry in entries if entry.metadata.get("signature", {}) in accepted), None
        )

    def _make_version_1_signature(self, scan: Scan, signature: dict[str, Any]) -> list[Any] | None:
        """Version 0.1.0 identified an input by size and time. Its one read option was units."""
        if signature["read_options"].keys() - {"units"} or "neighbours" in signature:
            return None
        status = get_container_path(scan.path).stat()
        unit = scan.file.units.horizontal or UNITS[scan.options.units or "m"]
        return [self._model_digest, self._options, [status.st_size, status.st_mtime_ns], unit.name]

    def _write_targets(self, planned: _PlannedJob, metadata: dict[str, Any]) -> dict[str, Any]:
        with ExitStack() as outputs:
            temporary_paths = [
                outputs.enter_context(self._directory.write_file(target, metadata))
                for target in planned.job.targets
            ]
            metadata["details"] = planned.job.write(*temporary_paths)
            self._publisher.submit_outputs(planned.path, outputs)
        return metadata["details"]
