"""The results of the forest baseline, which are saved beside the runs of a comparison."""

import json
import logging
from pathlib import Path

from pointprime.comparison.draws import Replicate
from pointprime.comparison.forest import ForestBaseline
from pointprime.comparison.significance import Trial
from pointprime.datasets.labels.assignment import assign_labels
from pointprime.datasets.subsets import select_fraction
from pointprime.distributed import run_on_main_process
from pointprime.pipeline.inputs import make_scan_opener, open_scans
from pointprime.settings import Settings
from pointprime.storage.digests import compute_json_digest
from pointprime.storage.directory import open_output_directory
from pointprime.storage.manifest import FileStatus, Manifest, OutputKind
from pointprime.training.source_digest import compute_source_digest

log = logging.getLogger(__name__)

FOREST_FILE = Path("forest.json")


class ForestCache:
    """A result is current if it has this code and `plan_digest`, which covers data and settings.

    `files` are by role, as in `RunCache`.
    """

    def __init__(self, files: dict[str, list[Path]], plan_digest: str) -> None:
        self._files = files
        self._key = compute_json_digest([plan_digest, compute_source_digest(ForestBaseline)])

    def load_trial(self, path: Path) -> Trial | None:
        """Return the result in the directory `path`, or None if it has no current one."""
        if Manifest(path).get_status(FOREST_FILE) is not FileStatus.WRITTEN:
            return None
        saved = json.loads((path / FOREST_FILE).read_bytes())
        if saved["key"] != self._key:
            return None
        return Trial(path, saved["settings"], saved["scores"], saved["seconds"], 0)

    def get_trial(self, path: Path, settings: Settings, replicate: Replicate) -> Trial:
        """Return the result in the directory `path`, and compute it first if there is none."""
        if trial := run_on_main_process(lambda: self.load_trial(path)):
            return trial
        log.info(f"Fitting {path.name}.")
        if replicate.draw:
            opener = make_scan_opener(settings.replace(label_file=None))
            scans = open_scans(replicate.draw.files, opener)
            settings, scans, _ = assign_labels(replicate.draw.source, scans, settings)
        else:
            paths = select_fraction(self._files["labelled"], settings)
            scans = open_scans(paths, make_scan_opener(settings))
        validation = open_scans(self._files["val"], make_scan_opener(settings))
        with open_output_directory(path, OutputKind.RUN, overwrite=True) as directory:
            directory.check_writable(FOREST_FILE)
            result = ForestBaseline(scans, settings, path).train_and_score(validation)
            values = settings.model_dump(mode="json", exclude_none=True) | {"steps": 0}
            text = json.dumps({"key": self._key, "settings": values, **result._asdict()}, indent=1)
            run_on_main_process(lambda: directory.write_bytes(FOREST_FILE, text.encode()))
        return Trial(path, values, dict(result.scores), result.seconds, 0)
