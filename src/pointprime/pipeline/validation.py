"""Checks of the validation data, which are made before any training."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

from pointprime.data.fingerprints import (
    Fingerprint,
    FingerprintIndex,
    compute_scan_fingerprints,
    encode_fingerprints,
)
from pointprime.data.scan import Scan
from pointprime.datasets.registry import find_split_files
from pointprime.errors import PointprimeError, raise_file_errors
from pointprime.io.formats import get_container_path
from pointprime.pipeline.inputs import make_scan_opener
from pointprime.pipeline.spec import ModelSpec
from pointprime.settings import Settings
from pointprime.sharding import map_files_across_ranks
from pointprime.storage.digests import get_digest
from pointprime.training.run_directory import FILE_LIST, RunDirectory

_MAX_DATASET_DEPTH = 8  # directories from a known dataset's root down to its files


def _find_official_training_files(validation: set[Path]) -> set[Path]:
    """Return the training split of the known dataset whose validation split has these files."""
    for root in min(validation).parents[:_MAX_DATASET_DEPTH] if validation else ():
        with suppress(PointprimeError, OSError):  # it may hold an unrelated, broken dataset
            if validation <= set(find_split_files(root, "val")[1]):
                training = set(find_split_files(root, "pretrain")[1])
                if training and training.isdisjoint(validation):
                    return training
    return set()


def _get_size_key(path: Path) -> tuple[int, str]:
    """Return the size of the file that holds a cloud, and the cloud's name within a container."""
    return get_container_path(path).stat().st_size, path.relative_to(get_container_path(path)).name


class ValidationGuard:
    """Refuses training data that has the points of one of the `validation` files.

    A known dataset's official splits are its publisher's decision, and a benchmark needs them as
    they are. Between those, only a file with the same bytes is refused.
    """

    def __init__(self, validation: Sequence[Scan]) -> None:
        absolute_paths = {scan.path.absolute() for scan in validation}
        self._official_training_files = _find_official_training_files(absolute_paths)
        self._paths_by_size: dict[tuple[int, str], list[Path]] = defaultdict(list)
        for scan in validation:
            self._paths_by_size[_get_size_key(scan.path)].append(scan.path)
        by_scan, errors = map_files_across_ranks(
            compute_scan_fingerprints, validation, "Fingerprinting files"
        )
        raise_file_errors(errors)
        self._paths = [scan.path for scan, items in zip(validation, by_scan) for _ in items]
        self._index = FingerprintIndex(list(chain.from_iterable(by_scan))) if validation else None

    def _find_validation_file(self, fingerprints: Sequence[Fingerprint]) -> Path | None:
        for fingerprint in fingerprints:
            if self._index and (index := self._index.find_match(fingerprint)) is not None:
                return self._paths[index]
        return None

    def _find_identical_file(self, scan: Scan) -> Path | None:
        for path in self._paths_by_size.get(_get_size_key(scan.path), ()):
            if get_digest(get_container_path(path)) == get_digest(get_container_path(scan.path)):
                return path
        return None

    def _check_scan(self, scan: Scan, needs_fingerprints: bool) -> list[Fingerprint]:
        is_official = scan.path.absolute() in self._official_training_files
        fingerprints = []
        if needs_fingerprints or not is_official:
            fingerprints = compute_scan_fingerprints(scan)
        if is_official:
            path = self._find_identical_file(scan)
        else:
            path = self._find_validation_file(fingerprints)
        if path:
            copy = "" if path == scan.path else f", as {scan.path} has the same points"
            raise PointprimeError(
                f"{path}: is both training and validation data{copy}. Take it out of one of them."
            )
        return fingerprints if needs_fingerprints else []

    def _check_scans(self, scans: Sequence[Scan], needs_fingerprints: bool) -> list[Fingerprint]:
        check_scan = partial(self._check_scan, needs_fingerprints=needs_fingerprints)
        fingerprints, errors = map_files_across_ranks(check_scan, scans, "Fingerprinting files")
        raise_file_errors(errors)
        return list(chain.from_iterable(fingerprints))

    def check_labelled(self, scans: Sequence[Scan]) -> list[Fingerprint]:
        """Check files whose labels are trained on, and return their fingerprints."""
        return self._check_scans(scans, needs_fingerprints=True)

    def check_files(self, scans: Sequence[Scan]) -> None:
        """Check any files that are trained on. Without validation data, none is read."""
        if self._index:
            self._check_scans(scans, needs_fingerprints=False)

    def check_start(self, start: ModelSpec, settings: Settings) -> list[Fingerprint]:
        """Check the files whose labels the `--init` model learned. Returns their fingerprints."""
        fingerprints = list(map(Fingerprint.from_text, start.training_fingerprints))
        if start.task and not fingerprints:
            # A model of format version 1 has none, but its run may still list its files.
            init = Path(settings.init or "")
            paths = RunDirectory(init if init.is_dir() else init.parent).read_file_list(FILE_LIST)
            open_scan = make_scan_opener(settings)
            by_path, _ = map_files_across_ranks(
                lambda path: compute_scan_fingerprints(open_scan(path)),
                paths,
                "Fingerprinting files",
            )
            fingerprints = list(chain.from_iterable(by_path))
        if path := self._find_validation_file(fingerprints):
            raise PointprimeError(
                f"{path}: is both training and validation data, as the --init model "
                f"{settings.init} was trained on its labels. Validate on other files, or start "
                "from another model."
            )
        return fingerprints


def record_fingerprints(spec: ModelSpec, fingerprints: Sequence[Fingerprint]) -> ModelSpec:
    """Return `spec` with the fingerprints of the files whose labels were trained on."""
    return spec.model_copy(update={"training_fingerprints": encode_fingerprints(fingerprints)})
