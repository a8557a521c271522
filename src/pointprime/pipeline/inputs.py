"""Opening and checking a job's input files, before any work starts."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pointprime.data.scan import ASPRS_NOISE_CODES, Scan
from pointprime.data.sources import make_code_map
from pointprime.datasets.discovery import Data, find_list_files
from pointprime.datasets.opening import open_scan
from pointprime.errors import PointprimeError, raise_file_errors
from pointprime.file_errors import map_files
from pointprime.io.formats import get_container_path
from pointprime.pipeline.arguments import check_label_file
from pointprime.settings import Settings
from pointprime.storage.lookup import OutputLookup
from pointprime.storage.manifest import OutputKind
from pointprime.training.provenance import LabelLister, list_no_labels

ScanOpener = Callable[[Path], Scan]


def make_scan_opener(settings: Settings) -> ScanOpener:
    """Return the function that opens a file as training with `settings` reads it.

    An ASPRS noise code that the user names, merges or chooses is a class rather than noise.
    """
    options = settings.read_options
    if options.noise_codes is None:
        mentioned = {*map(str, (*settings.names, *settings.merge)), *(settings.classes or ())}
        noise_codes = tuple(code for code in ASPRS_NOISE_CODES if str(code) not in mentioned)
        options = options.model_copy(update={"noise_codes": noise_codes})

    def open_training_scan(path: Path) -> Scan:
        scan = open_scan(path, options, unlabelled_code=settings.unlabelled_code)
        scan.code_map = make_code_map(settings.sources, path)
        return scan

    return open_training_scan


def open_scans(
    paths: Sequence[Path],
    opener: ScanOpener,
    fields: Sequence[str] = (),
    check_scan: Callable[[Scan], None] | None = None,
    list_labels: LabelLister = list_no_labels,
) -> list[Scan]:
    """Open every file, and raise one error that names all the bad ones.

    Each file must have `fields`, and pass `check_scan`. The label files that `list_labels` gives
    for it must not be predictions that pointprime wrote.
    """
    outputs = OutputLookup()

    def open_checked_scan(path: Path) -> Scan:
        scan = opener(path)
        scan.find_fields(fields, None)
        for label_path in list_labels(scan):
            output = outputs.find_output(label_path)
            if output and output.kind is OutputKind.PREDICTION and not output.is_edited:
                raise PointprimeError(
                    f"{path}: its labels, {label_path}, are a prediction that pointprime wrote. "
                    "Correct them, or copy both files elsewhere to use them as they are."
                )
        if check_scan:
            check_scan(scan)
        return scan

    scans, errors = map_files(open_checked_scan, paths, "Checking files")
    if scans:
        check_label_file(scans[0].options.label_file, paths)
    raise_file_errors(errors)
    return scans


def list_input_files(data: Iterable[Data], scans: Iterable[Scan]) -> list[Path]:
    """Return the files that a job reads: the @lists in `data`, and the clouds with their labels."""
    paths = [path for items in data for path in find_list_files(items)]
    for scan in scans:
        paths += [get_container_path(scan.path), *scan.sidecar_paths]
    return paths
