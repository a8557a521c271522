"""Numba compilation with a cache on disk."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Return `numba.njit(**options)(function)`, cached on disk where that is writable."""
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
        compiled.enable_caching()
    return compiled
