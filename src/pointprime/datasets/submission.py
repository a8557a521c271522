"""The zip archive of predictions for a dataset's test server."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from pointprime.datasets.classes import Classes
from pointprime.datasets.registry import DATASETS
from pointprime.errors import PointprimeError
from pointprime.storage.directory import OutputDirectory

SUBMISSION_FILE = Path("submission.zip")


def check_submission(classes: Classes | None, scans: Sequence[Path]) -> None:
    """Raise unless a model with `classes` can make a submission from `scans`.

    `classes` is None for a model that does not label points.
    """
    dataset = DATASETS.get(classes.scheme or "") if classes else None
    if not (dataset and dataset.submission):
        titles = " or ".join(f"{item.title}'s" for item in DATASETS.values() if item.submission)
        raise PointprimeError(f"--submission needs a model that segments {titles} classes.")
    dataset.submission.check_scans(scans)


def write_submission(directory: OutputDirectory, files: Sequence[Mapping[str, Any]]) -> None:
    """Write `SUBMISSION_FILE` in `directory`, for the dataset whose test scans are in `files`.

    Each of `files` has the `path` of a scan, and the `output` that was predicted for it.
    """
    outputs = {Path(file["path"]): Path(file["output"]) for file in files}
    for submission in filter(None, (dataset.submission for dataset in DATASETS.values())):
        predictions = {scan: outputs[scan] for scan in filter(submission.includes_scan, outputs)}
        if predictions:
            with (
                directory.write_file(SUBMISSION_FILE) as path,
                ZipFile(path, "w", ZIP_DEFLATED) as archive,
            ):
                submission.write_entries(archive, predictions)
            return
    raise PointprimeError("--submission: none of the predicted files is a test scan.")
