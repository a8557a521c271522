"""Ends a job on every rank soon after one rank fails, with that rank's message."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from pointprime.distributed import abort_collectives
from pointprime.errors import PointprimeError

POLL_SECONDS = 0.5
GRACE_SECONDS = 5  # for this rank to fail by itself, as it does if the error is common to all
REPORT_TIMEOUT_SECONDS = 5  # after a connection breaks, for the failed rank's message to arrive


class _RankFailure(KeyboardInterrupt):
    """Raised asynchronously in the job's thread. Like Ctrl-C, it passes every error handler."""


def is_connection_error(error: BaseException) -> bool:
    """Return whether `error` is only the consequence of another rank having ended."""
    is_gloo_error = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return is_gloo_error or isinstance(error, dist.DistError)


class FailureChannel:
    """Carries the first failure's message to the other ranks, under `key` in their `store`."""

    def __init__(self, store: dist.Store, key: str) -> None:
        self._store = store
        self._key = key

    def publish_error(self, error: Exception, rank: int) -> None:
        """Tell the other ranks that `error` has ended the job on `rank`."""
        if isinstance(error, PointprimeError | OSError):
            message = str(error)
        else:
            message = f"The process of device {rank} failed with {type(error).__name__}: {error}"
        with suppress(dist.DistError):  # the store's host has ended too
            self._store.compare_set(self._key, "", message.encode(errors="replace").decode())

    def read_message(self) -> str | None:
        """Return the published message, or None if no rank has failed."""
        try:
            return self._store.get(self._key).decode() if self._store.check([self._key]) else None
        except dist.DistError:
            return "The connection to the job's first node was lost. See that node's log."


def _interrupt_thread(thread_id: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread_id), ctypes.py_object(_RankFailure)
    )


def _wait_for_message(get_message: Callable[[], str | None]) -> str | None:
    deadline = time.monotonic() + REPORT_TIMEOUT_SECONDS
    while not (message := get_message()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 10)
    return message


@contextmanager
def monitor_ranks(
    get_message: Callable[[], str | None], stop_ranks: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """End the block with a `PointprimeError` once `get_message` reports another rank's failure.

    This rank may be busy with its own files, or blocked in NCCL, which does not notice a dead
    peer. So a thread polls, interrupts the block, aborts its collectives and calls `stop_ranks`.
    """
    thread_id = threading.get_ident()
    finished = threading.Event()
    message: str | None = None

    def poll_ranks() -> None:
        nonlocal message
        while not message and not finished.wait(POLL_SECONDS):
            message = get_message()
        while not finished.wait(GRACE_SECONDS):
            _interrupt_thread(thread_id)
            stop_ranks()
            abort_collectives()

    poller = threading.Thread(target=poll_ranks, daemon=True)
    poller.start()
    try:
        try:
            yield
        finally:
            finished.set()
            poller.join()
    except (_RankFailure, RuntimeError) as error:
        if not message and is_connection_error(error):
            message = _wait_for_message(get_message)
        if message:
            raise PointprimeError(*message.splitlines()) from None
        raise
