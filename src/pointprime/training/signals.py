"""Deferral of SIGINT and SIGTERM, so that a run can finish its step and save a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One request may arrive twice: a terminal signals every process, and a launcher forwards it too.
MAX_DEFERRED_SIGNALS = 2


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield the list of the signals received so far. A third raises `KeyboardInterrupt` at once."""
    received: list[int] = []

    def record_signal(number: int, _: object) -> None:
        received.append(number)
        if len(received) > MAX_DEFERRED_SIGNALS:
            raise KeyboardInterrupt

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
        previous_handlers = {
            number: signal.signal(number, record_signal) for number in STOP_SIGNALS
        }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
