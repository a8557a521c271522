"""A digest of the code of an objective, by which a comparison finds outdated runs."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pointprime.storage.digests import compute_digest, compute_json_digest

_CONSTANT_TYPES = (bool, int, float, complex, str, bytes, type(None))


def compute_source_digest(module_class: type) -> str:
    """Return a digest of the class's source file, and of the files beside it that it imports.

    A notebook has no file, and a main script also holds the calls that use the class. For a class
    in either, the digest is of its bytecode and of the globals that this uses.
    """
    module = sys.modules.get(module_class.__module__)
    if module and module.__name__ != "__main__" and _get_source_path(module):
        return _compute_module_digest(module)
    return compute_json_digest(_describe_value(module_class, module_class.__module__, set()))


def _get_source_path(module: ModuleType) -> Path | None:
    name = vars(module).get("__file__")
    return Path(name) if name and Path(name).is_file() else None


def _compute_module_digest(root: ModuleType) -> str:
    paths: list[Path] = []
    pending = [root]
    while pending:
        module = pending.pop()
        path = _get_source_path(module)
        if path and path not in paths and (not paths or path.parent == paths[0].parent):
            paths.append(path)
            pending.extend(filter(None, map(inspect.getmodule, vars(module).values())))
    return compute_json_digest(sorted(map(compute_digest, paths)))


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _describe_value(value: Any, module_name: str, visited: set[int]) -> Any:
    """Return JSON that identifies `value` in any process, with the code from `module_name`."""

    def describe_item(item: Any) -> Any:
        return _describe_value(item, module_name, visited)

    if isinstance(value, _CONSTANT_TYPES):
        return repr(value)
    if isinstance(value, tuple | list):
        return list(map(describe_item, value))
    if isinstance(value, set | frozenset):
        return sorted(str(describe_item(item)) for item in value)
    if isinstance(value, dict):
        return list(map(describe_item, value.items()))
    if isinstance(value, staticmethod | classmethod):
        return describe_item(value.__func__)
    if isinstance(value, property):
        return describe_item(value.fget)
    if isinstance(value, ModuleType):
        return value.__name__
    if not isinstance(value, type | FunctionType):
        return type(value).__name__
    if value.__module__ != module_name or id(value) in visited:
        return value.__qualname__
    visited.add(id(value))
    if isinstance(value, type):
        members = {
            name: member
            for name, member in vars(value).items()
            if not name.startswith("__") or name in ("__init__", "__call__")
        }
        return describe_item([value.__bases__, members])
    function = inspect.unwrap(value)
    codes = list(_iterate_code_objects(function.__code__))
    bytecode = [(code.co_code, code.co_names, code.co_consts) for code in codes]
    used_globals = [function.__globals__.get(name) for code in codes for name in code.co_names]
    return describe_item([bytecode, used_globals, function.__defaults__, function.__kwdefaults__])
