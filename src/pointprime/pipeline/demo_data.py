"""The directory of `demo`, and its simulated files."""

import io
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from pointprime.errors import PointprimeError
from pointprime.pipeline.task import DemoData, Task
from pointprime.storage.directory import OutputDirectory
from pointprime.storage.manifest import FileStatus

log = logging.getLogger(__name__)

# An earlier demo is recognised by this exact text, so it must not change.
NOTICE = (
    "This folder is pointprime's demo, and another demo will replace it.\n"
    "Its scans are simulated, so its scores say nothing about real data.\n"
)
NOTICE_FILE = Path("README.txt")
PICTURE_FILE = Path("truth-and-prediction.png")
PICTURE_TITLE = "A simulated scan that was not trained on"
_SAMPLE_PATTERNS = (
    "streets/sequences/0[018]/velodyne/0000[0-9][0-9].bin",
    "streets/sequences/0[08]/labels/0000[0-9][0-9].label",
    "rooms/*/room00[0-9][0-9].npz",
    "rooms/*/room00[0-9][0-9].boxes.csv",
)


def _claim_directory(directory: OutputDirectory) -> None:
    """Refuse a directory that is neither empty nor an earlier demo."""
    if not directory.has_content(NOTICE_FILE, NOTICE.encode()):
        if any(directory.path.glob("[!.]*")):
            raise PointprimeError(
                f"{directory.path}: is not empty, and is no demo. Choose another --out."
            )
        directory.write_bytes(NOTICE_FILE, NOTICE.encode())
    elif directory.get_status(NOTICE_FILE) is FileStatus.FOREIGN:  # version 0.1.0 kept no manifest
        for pattern in (*_SAMPLE_PATTERNS, PICTURE_FILE.name, NOTICE_FILE.name):
            for path in directory.path.glob(pattern):
                directory.record_content(path.relative_to(directory.path), path.read_bytes())


def write_demo_data(directory: OutputDirectory, task: Task) -> DemoData:
    """Claim `directory` for the demo, and write the simulated files of `task` into it."""
    _claim_directory(directory)
    log.info("Simulating scans. None of this data is real.")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        data = task.simulate_demo(root)
        for path in filter(Path.is_file, sorted(root.rglob("*"))):
            directory.write_bytes(path.relative_to(root), path.read_bytes())

    def relocate_paths(paths: list[Path]) -> list[Path]:
        return [directory.path / path.relative_to(root) for path in paths]

    return replace(
        data,
        labelled=relocate_paths(data.labelled),
        unlabelled=relocate_paths(data.unlabelled),
        unseen=relocate_paths(data.unseen),
        labels=data.labels and directory.path / data.labels.relative_to(root),
    )


def write_demo_picture(
    directory: OutputDirectory, data: DemoData, prediction_paths: list[Path]
) -> None:
    """Draw the truth of the first unseen scan beside its predictions, into `PICTURE_FILE`."""
    figure = data.draw_prediction(data.unseen[0], *prediction_paths)
    figure.suptitle("\n".join(filter(None, [PICTURE_TITLE, figure.get_suptitle()])))
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    directory.write_bytes(PICTURE_FILE, picture.getvalue())
