"""Settings from recipes and files, and their precedence."""

import os
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from pointprime.errors import PointprimeError
from pointprime.settings import DURATION_SETTINGS, Settings

_RECIPES = tomllib.loads((files("pointprime") / "recipes.toml").read_text("utf-8"))
RECIPE_NAMES = [name for name in _RECIPES if not name.startswith("_")]


def add_legacy_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Complete a run's saved `values`: features that were added since it began stay off."""
    return overlay_settings({"simulation": {"share": 0}, "few_labels": {"enabled": False}}, values)


def merge_settings(
    recipe: str | None, config: str | os.PathLike[str] | None, options: dict[str, Any]
) -> dict[str, Any]:
    """Return the validated values. `options` override the file `config`, and both the `recipe`."""
    if recipe and recipe not in RECIPE_NAMES:
        raise PointprimeError(
            f"There is no recipe '{recipe}'. Use one of {', '.join(RECIPE_NAMES)}."
        )
    config_values = read_config(Path(config)) if config else {}
    values = overlay_settings(overlay_settings(_load_recipe(recipe), config_values), options)
    Settings.from_options(**values)
    return values


def _load_recipe(name: str | None) -> dict[str, Any]:
    if not name:
        return {}
    values = dict(_RECIPES[name])
    return overlay_settings(_load_recipe(values.pop("like", None)), values)


def read_config(path: Path) -> dict[str, Any]:
    """Read and validate a TOML file of settings."""
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
        Settings.from_options(**values)
    except (OSError, ValueError) as error:
        raise PointprimeError(
            f"Cannot use the settings in {path}. {str(error).rstrip('.')}."
        ) from None
    return values


def overlay_settings(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `changes`, with nested tables merged.

    Any of steps, epochs and minutes in `changes` replaces all three in `base`.
    """
    changes = {name: value for name, value in changes.items() if value is not None}
    if changes.keys() & set(DURATION_SETTINGS):
        base = {name: value for name, value in base.items() if name not in DURATION_SETTINGS}
    tables = {
        name: base[name] | value
        for name, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(name), dict)
    }
    return base | changes | tables
