"""Differentiable collectives, with which a loss spans the ranks of a distributed run.

In a single process they reduce to a weighted mean and to the identity.
"""

from typing import Any

import torch
from torch import Tensor

from pointprime.distributed import all_reduce_sum, get_rank, get_world_size


def mean(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return this rank's term of the weighted mean of `values` over all ranks.

    DDP averages the ranks' gradients, so the terms are scaled to average to the global mean. The
    result is zero, and still has a gradient, if no value has any weight.
    """
    weights = torch.ones_like(values) if weights is None else weights
    total_weight = all_reduce_sum(weights.sum()).clamp(min=1e-9)
    return (values * weights).sum() * (get_world_size() / total_weight)


def joined(rows: Tensor) -> tuple[Tensor, slice]:
    """All-gather (count, channels) `rows`, with a gradient. The count may differ between ranks.

    Returns the rows of all ranks, and the slice of them that is this rank's.
    """
    if get_world_size() == 1:
        return rows, slice(0, len(rows))
    counts = all_reduce_sum(torch.eye(get_world_size(), dtype=torch.int64)[get_rank()] * len(rows))
    start = int(counts[: get_rank()].sum())
    stop = start + len(rows)
    padded = torch.nn.functional.pad(rows, (0, 0, start, int(counts.sum()) - stop))
    return _AllReduceSum.apply(padded), slice(start, stop)


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return all_reduce_sum(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_reduce_sum(gradient)
