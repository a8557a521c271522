"""Recognition by content of the runs and comparisons that have no manifest.

Version 0.1.0 wrote none, and a copy of a run may have left out the hidden files.
"""

import csv
import json
import tomllib
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w
from PIL import Image
from safetensors import SafetensorError, safe_open

from pointprime.storage.digests import compute_digest
from pointprime.storage.manifest import Entry, Manifest, OutputKind

_RUN_FILES = ("config.toml", "files.txt", "metrics.jsonl", "state.pt", "model.safetensors")
_OPTIONAL_RUN_FILES = (
    "provenance.json",
    "unlabelled.txt",
    "scores.json",
    "labels.png",
    "probe.npz",
)
_COMPARISON_FILES = ("plan.json", "results.json", "results.csv", "results.md")
_EVENT_FILES = "tensorboard/events.out.tfevents.*"
_MAX_CONFIG_BYTES = 1 << 20
_MAX_WRITE_SECONDS = 60  # between files that are written together
_LABEL_PICTURE_SIZE = (800, 800)


def is_complete_config(values: dict[str, Any]) -> bool:
    """Return whether these are a run's saved settings, up to the last key that is always saved."""
    return "steps" in values and "temperature" in values.get("scenes", ())


def _load_config(directory: Path) -> dict[str, Any]:
    with (directory / "config.toml").open("rb") as stream:
        return tomllib.loads(stream.read(_MAX_CONFIG_BYTES).decode("utf-8-sig"))


def _is_config(path: Path) -> bool:
    values = _load_config(path.parent)
    return is_complete_config(values) and tomli_w.dumps(values) == path.read_text("utf-8")


def _is_file_list(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="surrogateescape") as stream:
        return bool(path.stat().st_size) and all(Path(line).is_absolute() for line in stream)


def _is_modified_after(path: Path, reference_name: str) -> bool:
    reference_time = path.with_name(reference_name).stat().st_mtime
    return path.stat().st_mtime > reference_time + _MAX_WRITE_SECONDS


def _is_unlabelled_list(path: Path) -> bool:
    """It was written before the config. A copy may lose that order, but its metrics tell too."""
    precedes_config = path.stat().st_mtime <= path.with_name("config.toml").stat().st_mtime
    return _is_file_list(path) and (
        precedes_config or '"teacher"' in path.with_name("metrics.jsonl").read_text("utf-8")
    )


def _is_metrics_log(path: Path) -> bool:
    return all(line.startswith('{"step": ') for line in path.read_text("utf-8").splitlines())


def _is_checkpoint(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read("archive/data.pkl")
        has_keys = all(key in pickled for key in (b"optimiser", b"recent", b"metrics"))
        return has_keys and archive.testzip() is None


def _is_model(path: Path) -> bool:
    with safe_open(path, "numpy") as file:
        return "pointprime" in file.metadata()


def _is_report(path: Path) -> bool:
    page = path.read_bytes()
    return page.startswith(b"<!doctype html>") and b": pointprime</title>" in page[:4096]


def _is_label_picture(path: Path) -> bool:
    with Image.open(path) as image:
        return image.size == _LABEL_PICTURE_SIZE and _load_config(path.parent)["task"] == "detect"


def _is_probe_archive(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return {"names.npy", "0.npy"} <= set(archive.namelist())


def _is_submission(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    return names[0] == "sequences/" and all(name.endswith(("/", ".label")) for name in names)


def _is_json_with(path: Path, *keys: str) -> bool:
    text = path.read_text("utf-8")
    document = json.loads(text)
    return document.keys() >= set(keys) and json.dumps(document, indent=1) == text


def _is_results_csv(path: Path) -> bool:
    with path.open(encoding="utf-8", newline="") as stream:
        rows = csv.reader(stream)
        has_header = next(rows, [])[:4] == ["fraction", "steps", "class", "start"]
        is_table = has_header and all(len(row) == 8 for row in rows)
    return is_table and not _is_modified_after(path, "results.json")


def _is_results_markdown(path: Path) -> bool:
    lines = path.read_text("utf-8").splitlines()
    is_table = all(line.startswith(("## m", "| ", "- ")) for line in lines if line)
    return is_table and lines[0].startswith("## m") and not _is_modified_after(path, "results.json")


_RECOGNISERS: dict[str, Callable[[Path], bool]] = {
    "config.toml": _is_config,
    "files.txt": _is_file_list,
    "unlabelled.txt": _is_unlabelled_list,
    "metrics.jsonl": _is_metrics_log,
    "state.pt": _is_checkpoint,
    "model.safetensors": _is_model,
    "report.html": _is_report,
    "labels.png": _is_label_picture,
    "probe.npz": _is_probe_archive,
    "submission.zip": _is_submission,
    "scores.json": lambda path: (
        _is_json_with(path, "classes", "confusion") or _is_json_with(path, "classes", "map25")
    ),
    "provenance.json": lambda path: _is_json_with(path, "files", "settings", "model_sha256"),
    "plan.json": lambda path: _is_json_with(path, "labelled files", "val files"),
    "results.json": lambda path: _is_json_with(path, "task", "fractions"),
    "results.csv": _is_results_csv,
    "results.md": _is_results_markdown,
}


def _has_expected_content(path: Path) -> bool:
    try:
        return path.name in _RECOGNISERS and path.is_file() and _RECOGNISERS[path.name](path)
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        csv.Error,
        zipfile.BadZipFile,
        SafetensorError,
    ):
        return False


def _is_run(directory: Path) -> bool:
    """A config or a model alone may be a user's copy, so a run also needs its list of files."""
    evidence = (directory / name for name in ("config.toml", "model.safetensors", "state.pt"))
    return _has_expected_content(directory / "files.txt") and any(
        map(_has_expected_content, evidence)
    )


def _is_comparison(directory: Path) -> bool:
    return _has_expected_content(directory / "plan.json")


def is_run_file(path: Path) -> bool:
    """Return whether the name and content of `path` show it to belong to a run or comparison."""
    return _has_expected_content(path) and (_is_run(path.parent) or _is_comparison(path.parent))


def recognise_outputs(manifest: Manifest) -> list[Entry]:
    """Return the entries that `manifest` lacks for the outputs in its directory.

    A file that every run writes, but whose content is not as expected, counts as edited.
    """
    directory = manifest.directory
    required: list[str] = []
    optional: list[str] = []
    if manifest.entries.keys().isdisjoint(_RUN_FILES) and _is_run(directory):
        required += [*_RUN_FILES, "report.html"]
        optional += _OPTIONAL_RUN_FILES
    if "plan.json" not in manifest.entries and _is_comparison(directory):
        required += [*_COMPARISON_FILES, "report.html"]
    if "submission.zip" not in manifest.entries and any(map(_is_label_file, manifest.entries)):
        optional.append("submission.zip")

    intact = [name for name in required + optional if _has_expected_content(directory / name)]
    edited = [name for name in required if name not in intact and (directory / name).exists()]
    if "config.toml" in intact and _load_config(directory).get("tensorboard"):
        intact += [path.relative_to(directory).as_posix() for path in directory.glob(_EVENT_FILES)]
    entries = [Entry(name, OutputKind.RUN) for name in edited]
    for name in intact:
        path = directory / name
        entries.append(Entry(name, OutputKind.RUN, path.stat().st_size, compute_digest(path)))
    return entries


def _is_label_file(target: str) -> bool:
    return target.endswith(".label")
