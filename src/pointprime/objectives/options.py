"""From a run's settings to the constructor arguments of its objective."""

import inspect
import sys
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from pointprime.errors import PointprimeError
from pointprime.settings import Settings

_VALIDATION_CONFIG = ConfigDict(arbitrary_types_allowed=True, extra="forbid")
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def bind_objective_options(objective: type, settings: Settings) -> dict[str, Any]:
    """Return the keyword arguments that follow the backbone, validated against their annotations.

    - The keys of `settings.objective` are keyword arguments.
    - A parameter `settings` gets the table that the class names in `settings_table`. Without one,
      it gets the keys that name no other parameter: as an instance of its annotation, such as a
      dataclass, or else as the attributes of a namespace.
    - A parameter `augmentation` gets the run's `Augmentation`.
    """
    all_parameters = _get_parameters(objective)
    parameters = {item.name: item for item in all_parameters if item.kind not in _VARIADIC_KINDS}
    takes_any_name = any(item.kind is Parameter.VAR_KEYWORD for item in all_parameters)
    table_name = getattr(objective, "settings_table", None)
    provided: dict[str, Any] = {"augmentation": settings.augmentation}
    if table_name:
        provided["settings"] = getattr(settings, table_name)
    # A subclass of a built-in objective may forward these through **kwargs.
    arguments = {
        name: value
        for name, value in provided.items()
        if parameters.pop(name, None) or (table_name and takes_any_name)
    }

    options: dict[str, Any] = dict(settings.objective)
    if group := parameters.pop("settings", None):
        grouped = {name: options.pop(name) for name in list(options) if name not in parameters}
        if grouped or group.default is Parameter.empty:
            annotation = _resolve_annotation(objective, group)
            if annotation is Any:
                arguments["settings"] = SimpleNamespace(**grouped)
            else:
                arguments["settings"] = _validate_value("objective", grouped, annotation)

    for name, value in options.items():
        if name in parameters:
            annotation = _resolve_annotation(objective, parameters[name])
            arguments[name] = _validate_value(f"objective.{name}", value, annotation)
        elif takes_any_name and name not in arguments:
            arguments[name] = value
        else:
            known = ", ".join(f"objective.{known_name}" for known_name in parameters) or "none"
            raise PointprimeError(
                f"Bad setting: {settings.method} has no setting 'objective.{name}'. It has {known}."
            )
    for name, parameter in parameters.items():
        if name not in arguments and parameter.default is Parameter.empty:
            raise PointprimeError(f"{settings.method} needs --set objective.{name}=VALUE.")
    return arguments


def _get_parameters(objective: type) -> list[Parameter]:
    """Return the constructor's parameters after the backbone."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # an annotation may name a type that is not imported
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    parameters = list(inspect.signature(objective, **options).parameters.values())
    if not parameters:
        raise PointprimeError(
            f"The constructor of {objective.__name__} must take the backbone as its first argument."
        )
    return parameters[1:]


def _resolve_annotation(objective: Any, parameter: Parameter) -> Any:
    """Return the parameter's type, or `Any` if it has none that can be evaluated."""
    if parameter.annotation is Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return get_type_hints(
            holder, inspect.unwrap(objective.__init__).__globals__, include_extras=True
        )["value"]
    except NameError:
        return Any


def _validate_value(name: str, value: Any, annotation: Any) -> Any:
    # TypeAdapter refuses a config for a bare dataclass or model, but not for a tuple of one.
    adapter = TypeAdapter(tuple[annotation], config=_VALIDATION_CONFIG)
    try:
        return adapter.validate_python((value,))[0]
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, (name, *detail["loc"][1:])))
        raise PointprimeError(
            f"Bad setting: {location} = {detail['input']!r}: {detail['msg']}"
        ) from None
