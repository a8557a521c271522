"""A locked output directory, in which only the files that pointprime wrote are replaced."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from pointprime.distributed import barrier, get_rank, run_on_main_process
from pointprime.errors import PointprimeError
from pointprime.io.atomic import write_atomically
from pointprime.storage.digests import Stamp, compute_digest, get_digest, get_stamp
from pointprime.storage.lock import lock_directory
from pointprime.storage.manifest import Entry, FileStatus, Manifest, OutputKind
from pointprime.storage.recognition import recognise_outputs

log = logging.getLogger(__name__)

MAX_STEM_BYTES = 200  # leaves room for a marker and a suffix in a name of 255 bytes


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return a key that is the same for every name and link of a file, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class OutputDirectory:
    """Writes files of one `kind` under `path`. Targets are paths relative to it.

    - A file that pointprime wrote, and that is unchanged, may be replaced or deleted.
    - One that has been edited since is refused, or with `overwrite` renamed to `NAME.edited.EXT`.
    - Any other file, and any input of the job, is never changed.
    """

    def __init__(self, path: Path, kind: OutputKind, overwrite: bool) -> None:
        self.path = path
        self.overwrite = overwrite
        self.manifest = Manifest(path, get_rank())
        self._kind = kind
        self._input_ids: set[tuple[int, int]] = set()
        self._digests: dict[Stamp, str] = {}  # of the inputs and outputs that this job has hashed
        self._written_stamps: dict[Path, Stamp] = {}

    def protect_inputs(self, paths: Iterable[Path]) -> None:
        """Refuse from now on to replace or delete these files, under any of their names."""
        self._input_ids.update(filter(None, map(_get_file_id, paths)))

    def get_digest(self, path: Path) -> str:
        """Return the digest of any file. The manifest caches it for later jobs."""
        stamp = get_stamp(path)
        is_reliable = stamp.is_reliable
        digest = get_digest(path)
        if is_reliable:
            self._digests[stamp] = digest
        return digest

    def save_digests(self) -> None:
        """Add the digests that this job has computed to the manifest's cache."""
        digests = {stamp: digest for stamp, digest in self._digests.items() if stamp.is_reliable}
        self.manifest.add_digests(digests)

    def get_status(self, target: Path, use_cache: bool = True) -> FileStatus:
        """Return the status of `target`. Without `use_cache`, an earlier job's file is reread."""
        path = self.path / target
        written_stamp = self._written_stamps.get(target)
        if written_stamp and path.is_file() and get_stamp(path) == written_stamp:
            return FileStatus.WRITTEN
        return self.manifest.get_status(target, use_cache)

    def check_writable(self, target: Path, use_cache: bool = True) -> FileStatus:
        """Return the status of `target`, or raise if writing it would lose a user's file."""
        path = self.path / target
        if self._is_input(target):
            raise PointprimeError(
                f"{path}: is an input, which is never overwritten. Choose another --out."
            )
        status = self.get_status(target, use_cache)
        if status is FileStatus.FOREIGN:
            raise PointprimeError(
                f"{path}: exists, and pointprime did not write it, so it is never overwritten. "
                "Move it away, or choose another --out."
            )
        if status is FileStatus.EDITED and not self.overwrite:
            raise PointprimeError(
                f"{path}: has been edited or damaged since pointprime wrote it. Move it away, "
                "choose another --out, or pass --overwrite, which keeps it under another name."
            )
        return status

    @contextmanager
    def write_file(self, target: Path, metadata: dict[str, Any] | None = None) -> Iterator[Path]:
        """Yield a temporary path, which becomes `target` if the block succeeds.

        `metadata` is stored in the manifest entry, as it is at the end of the block.
        """
        with write_atomically(self.path / target, key=str(target)) as temporary_path:
            yield temporary_path
            digest = compute_digest(temporary_path)
            size = temporary_path.stat().st_size
            if self.check_writable(target, use_cache=False) is FileStatus.EDITED:
                self.rename_edited(target)
            # The entry precedes the rename, so that a crash leaves no unrecorded file.
            entry = Entry(target.as_posix(), self._kind, size, digest, metadata=metadata or {})
            self.manifest.add_entries([entry])
        stamp = get_stamp(self.path / target)
        self._digests.pop(self._written_stamps.get(target, stamp), None)
        self._digests[stamp] = digest
        self._written_stamps[target] = stamp

    def has_content(self, target: Path, content: bytes) -> bool:
        """Return whether `target` exists and holds exactly `content`."""
        path = self.path / target
        return (
            path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
        )

    def write_bytes(
        self, target: Path, content: bytes, metadata: dict[str, Any] | None = None
    ) -> None:
        """Write `content` atomically. A file that already holds it is left alone."""
        if not self.has_content(target, content):
            with self.write_file(target, metadata) as temporary_path:
                temporary_path.write_bytes(content)

    def record_content(self, target: Path, content: bytes) -> None:
        """Record `content` as a version of `target`, for a log that is appended to in place."""
        entry = Entry(
            target.as_posix(), self._kind, len(content), hashlib.sha256(content).hexdigest()
        )
        self.manifest.add_entries([entry], sync=False)

    def remove_file(self, target: Path) -> None:
        """Delete `target` if pointprime wrote it, it is unchanged, and it is no input."""
        is_written = self.get_status(target, use_cache=False) is FileStatus.WRITTEN
        if is_written and not self._is_input(target):
            (self.path / target).unlink()

    def rename_edited(self, target: Path) -> None:
        """Free the name `target` if the file there has been edited, and keep that file."""
        if self.get_status(target) is not FileStatus.EDITED or self._is_input(target):
            return
        stem = os.fsencode(target.stem)[:MAX_STEM_BYTES].decode("utf-8", "ignore")
        markers = chain(["edited"], (f"edited-{number}" for number in count(2)))
        candidates = (target.with_name(f"{stem}.{marker}{target.suffix}") for marker in markers)
        backup = next(name for name in candidates if not os.path.lexists(self.path / name))
        self.manifest.add_entries([Entry(backup.as_posix(), self._kind)])
        (self.path / target).rename(self.path / backup)
        log.warning(f"{self.path / target}: has been edited, so it is kept as {backup.name}.")

    def _is_input(self, target: Path) -> bool:
        return _get_file_id(self.path / target) in self._input_ids


@contextmanager
def open_output_directory(
    path: str | os.PathLike[str], kind: OutputKind, overwrite: bool = False
) -> Iterator[OutputDirectory]:
    """Lock the directory `path` for this job. Every rank calls it, and rank 0 holds the lock."""
    path = Path(path)
    with ExitStack() as stack:

        def acquire_directory() -> None:
            stack.enter_context(lock_directory(path))
            manifest = Manifest(path)
            manifest.add_entries(recognise_outputs(manifest))

        run_on_main_process(acquire_directory)
        directory = OutputDirectory(path, kind, overwrite)
        barrier()  # no rank writes until all have loaded the manifest
        try:
            yield directory
        finally:
            if directory.manifest.entries:
                with suppress(OSError):  # the cache is optional, and the disk may be full
                    directory.save_digests()
        barrier()
