"""The process group of a job with several ranks, and its collectives.

In a single process, every collective returns at once.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pointprime.errors import PointprimeError

# A rank may finish its files long before another. Training steps keep torch's short timeout.
BARRIER_TIMEOUT = timedelta(days=7)
_long_timeout_groups: list[Any] = []


def get_world_size() -> int:
    """Return the number of ranks in this job."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's index among all ranks."""
    return dist.get_rank() if dist.is_initialized() else 0


def all_reduce_sum(values: torch.Tensor) -> torch.Tensor:
    """Return the sum of `values` over all ranks, without a gradient."""
    values = values.detach().clone(memory_format=torch.contiguous_format)
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values


@contextmanager
def join_process_group(
    store: dist.Store, rank: int, world_size: int, device_type: str
) -> Iterator[None]:
    """Join the ranks that share `store`. NCCL is started only if `device_type` is cuda."""
    use_nccl = device_type == "cuda" and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if use_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    try:
        _long_timeout_groups.append(dist.new_group(backend="gloo", timeout=BARRIER_TIMEOUT))
        yield
    except BaseException:
        abort_collectives()
        raise
    finally:
        _long_timeout_groups.clear()
        dist.destroy_process_group()


def abort_collectives() -> None:
    """Cancel pending NCCL operations, which would wait for a dead rank until their timeout.

    It may be called from any thread. Gloo needs no such call, as it notices a closed connection.
    """
    if dist.group.WORLD is not None and "nccl" in dist.get_backend():
        dist.group.WORLD.abort()


def get_local_rank() -> int:
    """Return this process's index among the ranks on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if get_world_size() > 1 else 0


def is_main_process() -> bool:
    """Return True on rank 0, which writes the files that are common to all ranks."""
    return get_rank() == 0


def all_gather_object[Item](value: Item, short_timeout: bool = False) -> list[Item]:
    """Return every rank's `value`, in rank order. `short_timeout` is for ranks in lockstep."""
    values = [value] * get_world_size()
    if len(values) > 1:
        group = None if short_timeout else next(iter(_long_timeout_groups), None)
        dist.all_gather_object(values, value, group)
    return values


def broadcast_object[Item](value: Item) -> Item:
    """Return rank 0's `value` on every rank."""
    return all_gather_object(value)[0]


def barrier() -> None:
    """Wait until every rank has made this call."""
    all_gather_object(None)


def run_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 alone. Every rank returns its result, or raises its error."""
    outcome: Any = None
    if is_main_process():
        try:
            outcome = function()
        except (PointprimeError, OSError) as error:
            broadcast_object(error)
            raise
    outcome = broadcast_object(outcome)
    if isinstance(outcome, PointprimeError | OSError):
        raise outcome
    return outcome
