"""Gather and scatter-sum of rows on the CPU. `pointprime.ops.reference` documents them."""

from numba import prange
from numpy import ndarray
from torch import Tensor, from_numpy

from pointprime.ops.cpu.launch import get_thread_count, jit_kernel, pad_to_lanes, strip_padding
from pointprime.ops.cpu.memory import allocate_array
from pointprime.ops.cpu.simd import LANES, load, splat, store


def gather_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[indices]`, for (rows, channels) `x`."""
    if x.shape[1] % LANES:
        return x.index_select(0, indices)
    y = allocate_array(len(indices), x.shape[1])
    _gather_kernel(y, x.contiguous(), indices.contiguous())
    return from_numpy(y)


@jit_kernel
def _gather_kernel(y: ndarray, x: ndarray, indices: ndarray) -> None:
    for row in prange(len(indices)):
        for column in range(0, x.shape[1], LANES):
            store(y, row, column, load(x, indices[row], column))


def scatter_sum(x: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    """Return the (group_count, channels) sums of the rows of `x`, by (rows,) `group_indices`."""
    padded = pad_to_lanes(x)
    sums = allocate_array(group_count, padded.shape[1])
    _scatter_sum_kernel(sums, padded, group_indices.contiguous(), get_thread_count())
    return strip_padding(sums, x.shape[1])


@jit_kernel
def _scatter_sum_kernel(
    sums: ndarray, x: ndarray, group_indices: ndarray, worker_count: int
) -> None:
    """Each worker sums a range of groups, in row order, so the result is deterministic."""
    for worker in prange(worker_count):
        start = worker * len(sums) // worker_count
        stop = (worker + 1) * len(sums) // worker_count
        for group in range(start, stop):
            for column in range(0, x.shape[1], LANES):
                store(sums, group, column, splat(0))
        for row, group in enumerate(group_indices):
            if start <= group < stop:
                for column in range(0, x.shape[1], LANES):
                    store(sums, group, column, load(sums, group, column) + load(x, row, column))
