"""The manifest of a directory: which of its files pointprime wrote, by content.

It is a set of append-only JSON Lines files, one for each rank, as appending to a shared file is
unsafe on a network drive. A line is an `Entry`, or a cached digest of an input or output.
"""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Any

from pointprime.storage.digests import Stamp, cache_digest, compute_digest, get_digest


class OutputKind(StrEnum):
    """What a file was written for."""

    PREDICTION = auto()  # written by predict or embed
    RUN = auto()  # a file of a run or a comparison, which is never a cloud
    SAMPLE = auto()  # simulated data and its true labels


class FileStatus(Enum):
    """How a file on disk relates to the manifest."""

    ABSENT = auto()
    WRITTEN = auto()  # by pointprime, and unchanged since
    EDITED = auto()  # pointprime wrote a file of this name, with other content
    FOREIGN = auto()  # pointprime never wrote a file of this name


@dataclass(frozen=True)
class Entry:
    """One version of a file. An entry without a size records the name alone."""

    target: str  # relative to the directory, with forward slashes
    kind: OutputKind
    size: int | None = None
    sha256: str | None = None
    mtime_ns: int | None = None  # identifies the file in version 0.1.0, which stored no digest
    metadata: dict[str, Any] = field(default_factory=dict)


def _parse_entry(record: dict[str, Any]) -> Entry:
    if "stamp" not in record:
        record["kind"] = OutputKind(record["kind"])
        return Entry(**record)
    size, mtime_ns = record["stamp"]
    metadata = {key: record[key] for key in ("source", "signature", "details")}
    return Entry(record["target"], OutputKind.PREDICTION, size, None, mtime_ns, metadata)


class Manifest:
    """The manifest of `directory` as it was when loaded, and what `rank` has added since."""

    def __init__(self, directory: Path, rank: int = 0) -> None:
        self.directory = directory
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        self._path = directory / f".pointprime-{rank}.jsonl"
        self._stamps: set[Stamp] = set()
        self._append_lock = threading.Lock()
        for path in sorted(directory.glob(".pointprime-*.jsonl")):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError, KeyError):  # a crash may truncate a line
                    self._load_record(json.loads(line))

    def _load_record(self, record: dict[str, Any]) -> None:
        if "target" in record:
            entry = _parse_entry(record)
            self.entries[entry.target].append(entry)
        else:
            stamp = Stamp(*record["file"])
            cache_digest(stamp, record["sha256"])
            self._stamps.add(stamp)

    def find_entries(self, target: Path, use_cache: bool = True) -> list[Entry]:
        """Return the entries that match the present content of `target`, a relative path."""
        path = self.directory / target
        entries = self.entries.get(target.as_posix())
        if not entries or not path.is_file():
            return []
        status = path.stat()
        entries = [entry for entry in entries if entry.size == status.st_size]
        matches = [entry for entry in entries if entry.mtime_ns == status.st_mtime_ns]
        if any(entry.sha256 for entry in entries):
            digest = get_digest(path) if use_cache else compute_digest(path)
            matches += [entry for entry in entries if entry.sha256 == digest]
        return matches

    def get_status(self, target: Path, use_cache: bool = True) -> FileStatus:
        """Return the status of `target`. Raises OSError if no file can have that name."""
        try:
            (self.directory / target).lstat()
        except FileNotFoundError:
            return FileStatus.ABSENT
        if self.find_entries(target, use_cache):
            return FileStatus.WRITTEN
        return FileStatus.EDITED if target.as_posix() in self.entries else FileStatus.FOREIGN

    def add_entries(self, entries: list[Entry], sync: bool = True) -> None:
        """Record files. With `sync`, the record is on the disk when this returns."""
        self._append_records(map(asdict, entries), sync)
        for entry in entries:
            self.entries[entry.target].append(entry)

    def add_digests(self, digests: dict[Stamp, str]) -> None:
        """Record the digests of reliable stamps, so that later jobs need not read those files."""
        stamps = [stamp for stamp in digests if stamp not in self._stamps]
        self._append_records(({"file": stamp, "sha256": digests[stamp]} for stamp in stamps), False)
        self._stamps.update(stamps)

    def _append_records(self, records: Iterable[dict[str, Any]], sync: bool) -> None:
        # The newline comes first, to end a line that a crash has truncated.
        text = "".join(f"\n{json.dumps(record)}" for record in records)
        if not text:
            return
        with self._append_lock, self._path.open("a", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            if sync:
                os.fsync(stream.fileno())
