"""Conversion of a command's parameters to the keyword arguments of its verb."""

import sys
import tomllib
from pathlib import Path
from typing import Any

from pointprime.cli.options import DATA_OPTIONS, VALUE_SEPARATOR
from pointprime.errors import PointprimeError
from pointprime.recipes import read_config
from pointprime.settings import Settings

_LIST_OPTIONS = {
    "inputs",
    "ignore",
    "keep_classes",
    "classes",
    "methods",
    "fractions",
    "columns",
    "noise_codes",
    "vegetation_heights",
}


def convert_to_arguments(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the verb's keyword arguments. Options that were not given are left out."""
    values = {
        name: value
        for name, value in parameters.items()
        if value is not None and value is not False
    }
    values |= _resolve_data_options(parameters)
    if isinstance(values.get("labels"), list | tuple):
        values["labels"] = VALUE_SEPARATOR.join(values["labels"]).split(VALUE_SEPARATOR)
    if "seeds" in values:
        seeds = values["seeds"]
        values["seeds"] = int(seeds) if seeds.isdecimal() else seeds.strip(",").split(",")
    for name in _LIST_OPTIONS & values.keys():
        items = ",".join(values[name]).split(",")
        values[name] = [item.strip() for item in items if item.strip() not in ("", "none")]
    if "merge" in values:
        pairs = _split_pairs("--merge", values["merge"], "3,4=5")
        values["merge"] = {code.strip(): new for codes, new in pairs for code in codes.split(",")}
    if "names" in values:
        values["names"] = dict(_split_pairs("--name", values["names"], "64=crane"))
    for name, text in _split_pairs("--set", values.pop("settings", []), "learning_rate=0.002"):
        _apply_setting(values, name, text)
    return values


def add_objective_search_path(arguments: dict[str, Any]) -> None:
    """Make the current directory importable, if a verb's `arguments` name a `module:Class`.

    It goes last, so that a file there cannot shadow a library. The workers of `--devices` inherit
    `sys.path`.
    """
    method = arguments.get("method")
    if not method and arguments.get("config"):
        method = read_config(Path(arguments["config"])).get("method")
    names = [method, *arguments.get("methods", ())]
    if any(":" in str(name) for name in names) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _resolve_data_options(parameters: dict[str, Any]) -> dict[str, list[str]]:
    """Return the paths of each DATA option, and of DATA itself if an option has consumed it."""
    groups = [
        (option, value.split(VALUE_SEPARATOR))
        for option in DATA_OPTIONS
        for value in parameters.get(option.removeprefix("--")) or ()
    ]
    resolved: dict[str, list[str]] = {}
    if "data" in parameters and not parameters["data"]:
        candidates = [(option, paths) for option, paths in groups if len(paths) > 1]
        # Only `--val A B` has a single reading. With more paths, DATA could start at any of them.
        if sum(len(paths) - 1 for _, paths in candidates) > 1:
            option, paths = max(candidates, key=lambda candidate: len(candidate[1]))
            raise PointprimeError(
                f"{option} is followed by {len(paths):,} paths, and it is unclear which files are "
                f"DATA to train on. Put DATA before the options, as in: DATA... {option} PATH..."
            )
        resolved["data"] = [paths.pop() for _, paths in candidates]
    for option, paths in groups:
        resolved.setdefault(option.removeprefix("--"), []).extend(paths)
    return resolved


def _apply_setting(values: dict[str, Any], name: str, text: str) -> None:
    """Add `--set name=text` to `values`. It cannot name another argument of the verb."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # a string needs no quotes
    table, _, key = name.partition(".")
    if key:
        value = {key: value}
    Settings.from_options(**{table: value})
    values[table] = (values.get(table, {}) | value) if key else value


def _split_pairs(option: str, texts: list[str], example: str) -> list[tuple[str, str]]:
    parts = [text.partition("=") for text in texts]
    for left, sign, _ in parts:
        if not sign:
            raise PointprimeError(f"{option} {left}: needs an '=', as in {option} {example}.")
    return [(left.strip(), right.strip()) for left, _, right in parts]
