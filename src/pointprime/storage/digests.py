"""SHA-256 digests of files, cached by file status."""

import hashlib
import json
import time
from pathlib import Path
from typing import NamedTuple

# File systems round timestamps, by up to 2 seconds on FAT. A file that has changed more recently
# could change again and keep its stamp, so its digest is not cached.
MIN_AGE_SECONDS = 2


class Stamp(NamedTuple):
    """A file's path and status. After an edit, `mtime_ns` can be restored, but not `ctime_ns`."""

    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @property
    def is_reliable(self) -> bool:
        """Whether any later change to the file would give it another stamp."""
        return time.time_ns() - self.ctime_ns > MIN_AGE_SECONDS * 1e9


_cached_digests: dict[Stamp, str] = {}


def get_stamp(path: Path) -> Stamp:
    """Return the stamp of the file that `path` names or links to."""
    status = path.stat()
    return Stamp(
        str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def compute_digest(path: Path) -> str:
    """Read the whole file, and return its digest in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def get_digest(path: Path) -> str:
    """Return the file's digest, without reading it if its stamp is in the cache."""
    stamp = get_stamp(path)
    if stamp in _cached_digests:
        return _cached_digests[stamp]
    is_reliable = stamp.is_reliable
    digest = compute_digest(path)
    if is_reliable:
        cache_digest(stamp, digest)
    return digest


def cache_digest(stamp: Stamp, digest: str) -> None:
    """Make `get_digest` return `digest` for as long as the file has `stamp`."""
    _cached_digests[stamp] = digest


def compute_json_digest(value: object) -> str:
    """Return the digest of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
