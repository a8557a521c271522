"""A work-stealing scheduler for tasks of uneven cost.

Each worker starts on a fixed range of tasks, whose rows its cache holds from the previous kernel,
and then steals from the other ranges. No result depends on which worker runs a task.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import njit
from numba.core import types
from numba.extending import intrinsic
from numpy import ndarray

from pointprime.ops.cpu.launch import get_thread_count
from pointprime.ops.cpu.simd import INDEX


def create_task_counters() -> ndarray:
    """Return (workers, 16) zeros. Column 0 counts claimed tasks; the rest avoid false sharing."""
    return np.zeros((get_thread_count(), 16), np.int64)


@intrinsic
def _fetch_and_increment(typing_context: Any, counter: Any) -> Any:
    """Atomically add one to `counter[0]`, and return its previous value."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, INDEX(1), "monotonic")

    return types.int64(counter), emit_code


@njit
def claim_tasks(task_counters: ndarray, worker: int, task_count: int) -> Iterator[int]:
    """Yield the tasks that `worker` must run. Each index below `task_count` goes to one worker."""
    worker_count = len(task_counters)
    for step in range(worker_count):
        queue = (np.int64(worker) + step) % worker_count
        start = queue * task_count // worker_count
        stop = (queue + 1) * task_count // worker_count
        for _ in range(start, stop):
            task = start + _fetch_and_increment(task_counters[queue])
            if task >= stop:
                break
            yield task
