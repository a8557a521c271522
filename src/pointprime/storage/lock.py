"""The lock that gives a directory one writer at a time, across threads and processes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from pointprime.errors import PointprimeError

LOCK_FILE = ".pointprime.lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, or raise at once if another job holds it.

    The operating system releases the lock of a killed process. A job that wrote nothing leaves
    neither the lock file nor the directories that were created for it.
    """
    if directory.exists() and not directory.is_dir():
        raise PointprimeError(f"{directory}: is a file. Name a directory as --out.")
    created = list(takewhile(lambda path: not path.exists(), (directory, *directory.parents)))
    lock = FileLock(directory / LOCK_FILE, blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise PointprimeError(
            f"{directory}: is locked by another pointprime job, which is writing to it. "
            "Wait for that job to end, or choose another --out."
        ) from None
    except OSError as error:
        raise PointprimeError(
            f"{directory}: cannot be written to: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield
    finally:
        # It is unlinked while held, as filelock rejects an inode that is no longer linked.
        with suppress(OSError):
            (directory / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()
