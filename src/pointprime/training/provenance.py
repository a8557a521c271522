"""What a run was trained on, by content: its data, its settings and its objective's code."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pointprime.data.scan import Scan
from pointprime.errors import raise_file_errors
from pointprime.io.formats import get_container_path
from pointprime.settings import RESULT_NEUTRAL_SETTINGS, StrictModel
from pointprime.sharding import map_files_across_ranks
from pointprime.storage.digests import compute_json_digest
from pointprime.storage.directory import OutputDirectory

# `init` and `labels` are paths, which may change. Their content is compared through its digest.
RESUMABLE_CHANGES = (*RESULT_NEUTRAL_SETTINGS, "init", "labels")

LabelLister = Callable[[Scan], list[Path]]  # the files beside a scan whose labels are used


class Provenance(StrictModel):
    """The content of a run's `provenance.json`."""

    files: list[str]  # the digest of each file in files.txt, with its labels
    unlabelled: list[str]  # the same for unlabelled.txt
    settings: dict[str, Any]  # as in config.toml
    source_sha256: str | None  # of the code of the objective, or of self-training
    model_sha256: str | None = None  # once this run has saved its model

    @property
    def run_id(self) -> str:
        """A digest of everything that determines the run's checkpoints."""
        settings = {
            name: value for name, value in self.settings.items() if name not in RESUMABLE_CHANGES
        }
        return compute_json_digest([self.files, self.unlabelled, settings])


def list_no_labels(scan: Scan) -> list[Path]:
    """The `LabelLister` of data whose labels are not used."""
    return []


def list_source_files(scan: Scan, list_labels: LabelLister) -> list[Path]:
    """Return the file that holds the points of `scan`, and then its label files."""
    return [get_container_path(scan.path), *list_labels(scan)]


def compute_scan_digests(
    scans: Sequence[Scan], list_labels: LabelLister, directory: OutputDirectory
) -> list[str]:
    """Return a digest of each scan's points and labels. Ranks share the reading.

    The files' names do not count, so data may be moved. `directory` caches the digests.
    """
    sources = [list_source_files(scan, list_labels) for scan in scans]
    paths = list(dict.fromkeys(path for scan_paths in sources for path in scan_paths))
    digests, errors = map_files_across_ranks(directory.get_digest, paths, "Hashing files")
    raise_file_errors(errors)
    by_path = dict(zip(paths, digests))
    scan_digests = []
    for scan, scan_paths in zip(scans, sources):
        frame_name = scan.path.relative_to(scan_paths[0]).name  # empty unless in a container
        scan_digests.append(compute_json_digest([frame_name, *map(by_path.get, scan_paths)]))
    return scan_digests
