"""The layout of a run directory, and read access to it."""

import json
import os
from itertools import pairwise
from pathlib import Path
from typing import Any

from pointprime.errors import PointprimeError
from pointprime.recipes import add_legacy_defaults, read_config
from pointprime.settings import Settings
from pointprime.storage.recognition import is_complete_config
from pointprime.training.provenance import RESUMABLE_CHANGES, Provenance

MODEL_FILE = "model.safetensors"
CONFIG_FILE = Path("config.toml")
PROVENANCE_FILE = Path("provenance.json")
FILE_LIST = Path("files.txt")
UNLABELLED_LIST = Path("unlabelled.txt")
METRICS_FILE = Path("metrics.jsonl")
STATE_FILE = Path("state.pt")
SCORES_FILE = Path("scores.json")
REPORT_FILE = Path("report.html")
LABEL_PICTURE = Path("labels.png")
PROBE_FILE = Path("probe.npz")
EVENTS_DIRECTORY = Path("tensorboard")


def find_changed_setting(saved: Settings, requested: Settings) -> tuple[str, Any, Any] | None:
    """Return the name and both values of the first difference that a resumed run may not have."""
    saved_values = saved.to_flat_dict()
    for name, value in requested.to_flat_dict().items():
        if value != saved_values[name] and name not in RESUMABLE_CHANGES:
            return name, saved_values[name], value
    return None


class RunDirectory:
    """A run directory, which need not exist yet. `RunWriter` writes to it."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.path = Path(directory)
        self.model_path = self.path / MODEL_FILE

    def has_file(self, name: Path) -> bool:
        """Return whether the run has the file `name`, such as `STATE_FILE`."""
        return (self.path / name).exists()

    def has_saved_model(self) -> bool:
        """Return whether the model file is this run's, and not that of a run that it overwrites."""
        provenance = self.read_provenance()
        return self.model_path.exists() and (
            provenance is None or provenance.model_sha256 is not None
        )

    def read_settings(self) -> dict[str, Any]:
        """Return the content of `config.toml`, or raise if it is not what the run began with."""
        path = self.path / CONFIG_FILE
        remedy = "Restore the file, or start again with --overwrite."
        try:
            values = read_config(path)
        except PointprimeError as error:
            raise PointprimeError(f"{error} {remedy}") from None
        if not is_complete_config(values):
            raise PointprimeError(f"{path}: is truncated, or is not a run's config. {remedy}")
        provenance = self.read_provenance()
        values = add_legacy_defaults(values)
        recorded_values = add_legacy_defaults(provenance.settings) if provenance else values
        recorded = Settings.from_options(**recorded_values)
        if change := find_changed_setting(recorded, Settings.from_options(**values)):
            name, recorded_value, value = change
            raise PointprimeError(
                f"{path}: has {name} = {value}, but the run began with {recorded_value}. {remedy}"
            )
        return values

    def read_provenance(self) -> Provenance | None:
        """Return the content of `provenance.json`. Version 0.1.0 wrote none."""
        path = self.path / PROVENANCE_FILE
        try:
            return Provenance.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValueError:
            raise PointprimeError(
                f"{path}: is damaged. Restore the file, or start again with --overwrite."
            ) from None

    def read_file_list(self, name: Path) -> list[Path]:
        """Return the paths in `FILE_LIST` or `UNLABELLED_LIST`, or none if it is missing."""
        content = (self.path / name).read_bytes() if self.has_file(name) else b""
        return [Path(os.fsdecode(line)) for line in content.splitlines()]

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the records of `metrics.jsonl`."""
        return list(map(json.loads, (self.path / METRICS_FILE).read_bytes().splitlines()))

    def read_scores(self) -> dict[str, Any]:
        """Return the scores on the validation data."""
        return json.loads((self.path / SCORES_FILE).read_bytes())

    def compute_training_seconds(self) -> float:
        """Return the time spent on steps so far."""
        records = [{"step": 0}, *self.read_metrics()]
        return sum(
            (record["step"] - previous["step"]) * record["step_seconds"]
            for previous, record in pairwise(records)
        )
