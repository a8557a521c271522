"""Checks of the verbs' arguments. This module does not import torch, which `inspect` avoids."""

import inspect
import os
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

from pointprime.datasets.discovery import Data, convert_to_path_text, list_data_items
from pointprime.errors import PointprimeError
from pointprime.io.label_file import is_label_suffix

PathLike = str | os.PathLike[str]

_DATA_PARAMETERS = ("data", "labelled", "unlabelled", "val", "probe", "predicted", "reference")
_PATH_PARAMETERS = ("run", "out", "init", "config", "labels")
_NAME_PARAMETERS = ("device", "recipe", "pretrain_recipe", "to")
_BOOLEANS = {"True": True, "1": True, "False": False, "0": False, "None": False}  # by str(value)


def _convert_argument(parameter: inspect.Parameter, value: Any) -> Any:
    """Check the type of one argument. DATA becomes a list, as an iterator can be read only once."""
    name = parameter.name
    if value is None and parameter.default is None:
        return None
    if name in _DATA_PARAMETERS:
        return list_data_items(value, name)
    if name == "labels" and parameter.annotation == Data | None:  # `compare` takes several
        return list_data_items(value, name)
    if name in _PATH_PARAMETERS:
        return convert_to_path_text(value, name)
    if name in _NAME_PARAMETERS:
        is_torch_device = (type(value).__module__, type(value).__name__) == ("torch", "device")
        if not isinstance(value, str) and not is_torch_device:
            raise PointprimeError(f"{name} must be a name, not {type(value).__name__}.")
        return str(value)
    if isinstance(parameter.default, bool):
        if str(value) not in _BOOLEANS:
            raise PointprimeError(f"{name} must be True or False, not {value!r}.")
        return _BOOLEANS[str(value)]
    return value


def check_arguments[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a verb, so that its paths, names and flags are checked and converted first."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_with_checks(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            bound.arguments[name] = _convert_argument(signature.parameters[name], value)
        return function(*bound.args, **bound.kwargs)

    return call_with_checks


def is_label_path(label_file: str | None) -> bool:
    """Return whether the option `label_file` names one file, as opposed to a suffix or nothing."""
    return bool(label_file and not is_label_suffix(label_file))


def check_label_file(label_file: str | None, paths: Sequence[Path]) -> None:
    """Refuse to give the labels of one file to several clouds, which may have as many points."""
    if is_label_path(label_file) and len(set(paths)) > 1:
        raise PointprimeError(
            f"--label-file {label_file} has the labels of one cloud, but there are "
            f"{len(set(paths)):,} clouds. Name one cloud, or put each cloud's labels beside it and "
            "give their suffix, as in --label-file .labels."
        )
