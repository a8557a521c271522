"""Atomic replacement of files."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(target: Path, key: str) -> Iterator[Path]:
    """Yield a temporary path beside `target`, and rename it to `target` if the block succeeds.

    The temporary name is a short hash of `key`, so it fits beside a target with the longest name.
    Concurrent writers need different keys. Reusing a key replaces what a killed process left.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(
        f".{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}.partial"
    )
    try:
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
