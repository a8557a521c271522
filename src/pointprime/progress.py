"""Progress reporting. The command line installs a tracker, and the library prints nothing."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

Tracker = Callable[[Iterable[Any], str, int], Iterable[Any]]

tracker: ContextVar[Tracker | None] = ContextVar("tracker", default=None)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    """Return `items`, of which there are `total`, wrapped by the current tracker if any."""
    current_tracker = tracker.get()
    return current_tracker(items, description, total) if current_tracker else items
