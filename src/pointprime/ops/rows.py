"""Differentiable gather and scatter over the rows of a matrix. Indices are not bounds-checked."""

from typing import Any

import torch
from torch import Tensor

from pointprime.ops.backend import get_primitives


def gather_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[indices]` for (rows, channels) `x`. On the CPU, its gradient is deterministic."""
    return _Gather.apply(x, indices)


def scatter_mean(x: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    """Return the (group_count, channels) mean of each group's rows, or zero for an empty group.

    Args:
        x: (rows, channels).
        group_indices: (rows,) the group of each row.
        group_count: The number of groups.
    """
    group_sizes = torch.bincount(group_indices, minlength=group_count).clamp_(min=1)
    return _ScatterSum.apply(x, group_indices, group_count) / group_sizes[:, None]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor) -> Tensor:
        ctx.indices = indices
        ctx.row_count = len(x)
        return get_primitives(x).gather_rows(x, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _ScatterSum.apply(gradient, ctx.indices, ctx.row_count), None


class _ScatterSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
        ctx.group_indices = group_indices
        return get_primitives(x).scatter_sum(x, group_indices, group_count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gather_rows(gradient, ctx.group_indices), None, None
