"""Sparse convolution on the CPU. `pointprime.ops.reference` documents the primitives.

Only one task writes each output row, so there are no atomic additions and results are
deterministic.
"""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy import ndarray
from torch import Tensor

from pointprime.ops.cpu.arithmetic import ceil_divide
from pointprime.ops.cpu.bfloat import interleave_rows, pack_weight, to_bfloat16_bits
from pointprime.ops.cpu.launch import get_thread_count, jit_kernel, pad_to_lanes, strip_padding
from pointprime.ops.cpu.memory import allocate_array
from pointprime.ops.cpu.pairs import BlockedPairs
from pointprime.ops.cpu.scheduling import claim_tasks, create_task_counters
from pointprime.ops.cpu.simd import LANES, load, prefetch, splat, store
from pointprime.ops.cpu.tiles import add_outer_products, add_products

CHUNK_PAIRS = 96  # every tile of a weight gradient reads these pairs, so they must fit in the cache
CACHE_LINE_WORDS = 16
_PACKED_ROWS = np.arange(CHUNK_PAIRS // 2)


def conv_forward(x: Tensor, weight: Tensor, pairs: BlockedPairs) -> Tensor:
    """Convolve (input rows, in) `x`, in float32 or bfloat16, with (offsets, in, out) `weight`."""
    padded_weight = pad_to_lanes(weight)
    y = allocate_array(pairs.rows, padded_weight.shape[2])
    operands: tuple[Any, Any]
    if x.dtype == torch.bfloat16:
        operands = to_bfloat16_bits(x), pack_weight(padded_weight)
    else:
        operands = x.contiguous(), padded_weight
    _convolve_kernel(y, *operands, *pairs.arrays, create_task_counters())
    return strip_padding(y, weight.shape[2])


@jit_kernel
def _convolve_kernel(
    y: ndarray,
    x: ndarray,
    weight: ndarray,
    sources: ndarray,
    targets: ndarray,
    counts: ndarray,
    task_counters: ndarray,
) -> None:
    block_count, offset_count, block_size = sources.shape
    for worker in prange(len(task_counters)):
        for block in claim_tasks(task_counters, worker, block_count):
            y_block = y[block * block_size : (block + 1) * block_size]
            fill_zeros(y_block)
            for k in range(offset_count):
                used = slice(0, counts[block, k])
                add_products(
                    y_block, x, weight[k], sources[block, k, used], targets[block, k, used]
                )


def conv_backward(
    y_gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    reverse: BlockedPairs,
    mirror: bool,
    needs_x_gradient: bool,
) -> tuple[Tensor | None, Tensor]:
    """Return the gradient of `x`, or None unless `needs_x_gradient`, and that of `weight`."""
    offset_count, in_channels, out_channels = weight.shape
    y_gradient = pad_to_lanes(y_gradient)
    weight_gradient = allocate_array(offset_count, in_channels, y_gradient.shape[1])
    shard_count = _choose_shard_count(reverse.rows, offset_count, weight_gradient.size)
    if shard_count > 1:
        partial_sums = allocate_array(shard_count, *weight_gradient.shape)
    else:
        partial_sums = weight_gradient[None]
    # With too few shards to occupy the threads, the offsets are split into groups too. Groups
    # would write the same rows of x's gradient, which then needs a separate pass.
    group_count = min(offset_count, ceil_divide(2 * get_thread_count(), shard_count))
    fuse_x_gradient = needs_x_gradient and group_count == 1

    if in_channels % LANES:  # the rows of x's gradient are padded too
        weight = pad_to_lanes(weight.mT).mT
    weight = pad_to_lanes(weight)
    x_gradient = allocate_array(reverse.rows if needs_x_gradient else 0, weight.shape[1])
    prepare_operands = _prepare_bfloat16 if x.dtype == torch.bfloat16 else _prepare_float32
    x_operand, y_operand, transposed_weight, x_scratch, y_scratch = prepare_operands(
        x, y_gradient, weight if needs_x_gradient else weight[:0], mirror
    )
    _backward_kernel(
        weight_gradient,
        partial_sums,
        x_gradient if fuse_x_gradient else x_gradient[:0],
        x_operand,
        y_operand,
        transposed_weight,
        x_scratch,
        y_scratch,
        *reverse.arrays,
        mirror,
        group_count,
        create_task_counters(),
    )
    if not needs_x_gradient:
        return None, strip_padding(weight_gradient, out_channels)
    if not fuse_x_gradient:
        task_counters = create_task_counters()
        _convolve_kernel(x_gradient, y_operand, transposed_weight, *reverse.arrays, task_counters)
    return strip_padding(x_gradient, in_channels), strip_padding(weight_gradient, out_channels)


def _choose_shard_count(row_count: int, offset_count: int, weight_size: int) -> int:
    """Return 1 or an even number of row ranges, each with its partial sum of the weight gradient.

    The count fixes the order of summation, so it must not depend on the thread count.
    """
    useful_count = max(row_count // 1024, 4 // offset_count)
    affordable_count = (1 << 20) // weight_size  # the partial sums take at most 4 MiB
    count = min(useful_count, affordable_count, 32)
    return max(1, count - count % 2)


def _prepare_float32(
    x: Tensor, y_gradient: Tensor, weight: Tensor, mirror: bool
) -> tuple[Any, ...]:
    """Return the operands of `_backward_kernel`, from `x` to `y_scratch`."""
    return x.contiguous(), y_gradient, _transpose_weight(weight.numpy(), mirror), None, None


def _prepare_bfloat16(
    x: Tensor, y_gradient: Tensor, weight: Tensor, mirror: bool
) -> tuple[Any, ...]:
    """Return the operands of `_backward_kernel` in bfloat16, from `x` to `y_scratch`."""
    # Transposing 32-bit words leaves two output channels in each, as the dot product needs.
    words = to_bfloat16_bits(weight).view(np.float32)
    transposed_weight = _transpose_weight(words, mirror).view(np.uint16)
    x_scratch, y_scratch = (
        allocate_array(get_thread_count(), CHUNK_PAIRS // 2, 2 * matrix.shape[1], dtype=np.uint16)
        for matrix in (x, y_gradient)
    )
    return (
        to_bfloat16_bits(x),
        to_bfloat16_bits(y_gradient),
        transposed_weight,
        x_scratch,
        y_scratch,
    )


def _transpose_weight(weight: ndarray, mirror: bool) -> ndarray:
    """Return (offsets, out, in) weights, with the offsets reversed if `mirror`."""
    transposed = allocate_array(*weight.mT.shape)
    _transpose_kernel(transposed, weight, mirror)
    return transposed


@jit_kernel
def _transpose_kernel(transposed: ndarray, weight: ndarray, mirror: bool) -> None:
    for k in prange(len(transposed)):
        source = weight[len(weight) - 1 - np.int64(k) if mirror else np.int64(k)]
        target = transposed[k]
        for start in range(0, len(source), CACHE_LINE_WORDS):
            for row in range(len(target)):
                for column in range(start, min(start + CACHE_LINE_WORDS, len(source))):
                    value = source[np.uint64(column), np.uint64(row)]
                    target[np.uint64(row), np.uint64(column)] = value


@jit_kernel
def _backward_kernel(
    weight_gradient: ndarray,
    partial_sums: ndarray,
    x_gradient: ndarray,
    x: ndarray,
    y_gradient: ndarray,
    transposed_weight: ndarray,
    x_scratch: ndarray | None,
    y_scratch: ndarray | None,
    sources: ndarray,
    targets: ndarray,
    counts: ndarray,
    mirror: bool,
    group_count: int,
    task_counters: ndarray,
) -> None:
    """Compute both gradients in one pass, as they read the same rows of `y_gradient`.

    An empty `x_gradient` is skipped. The scratch arrays, in which each worker interleaves a chunk's
    rows, are given only for bfloat16.
    """
    shard_count = len(partial_sums)
    block_count, offset_count, block_size = sources.shape
    for worker in prange(len(task_counters)):
        for task in claim_tasks(task_counters, worker, shard_count * group_count):
            shard = task // group_count
            group = task % group_count
            shard_sums = partial_sums[shard]
            for k in range(group, offset_count, group_count):
                fill_zeros(shard_sums[offset_count - 1 - k if mirror else k])
            first_block = shard * block_count // shard_count
            stop_block = (shard + 1) * block_count // shard_count
            for block in range(first_block, stop_block):
                x_block = x[block * block_size :]
                x_gradient_block = x_gradient[block * block_size : (block + 1) * block_size]
                fill_zeros(x_gradient_block)
                next_start, next_count = _estimate_source_range(block + 1, sources, counts, mirror)
                for k in range(group, offset_count, group_count):
                    step = k // group_count
                    step_count = ceil_divide(offset_count, group_count)
                    _prefetch_rows(x, (block + 1) * block_size, block_size, step, step_count)
                    _prefetch_rows(y_gradient, next_start, next_count, step, step_count)
                    sums = shard_sums[offset_count - 1 - k if mirror else k]
                    for start in range(0, counts[block, k], CHUNK_PAIRS):
                        chunk = slice(start, min(start + CHUNK_PAIRS, counts[block, k]))
                        y_rows = sources[block, k, chunk]
                        x_rows = targets[block, k, chunk]
                        if len(x_gradient_block):
                            matrix = transposed_weight[k]
                            add_products(x_gradient_block, y_gradient, matrix, y_rows, x_rows)
                        if x_scratch is None or y_scratch is None:
                            add_outer_products(sums, x_block, y_gradient, x_rows, y_rows)
                        else:
                            interleave_rows(x_scratch[worker], x_block, x_rows)
                            interleave_rows(y_scratch[worker], y_gradient, y_rows)
                            rows = _PACKED_ROWS[: ceil_divide(len(x_rows), 2)]
                            add_outer_products(
                                sums, x_scratch[worker], y_scratch[worker], rows, rows
                            )
    if shard_count > 1:
        for offset in prange(offset_count):
            for row in range(weight_gradient.shape[1]):
                for column in range(0, weight_gradient.shape[2], LANES):
                    total = splat(0)
                    for index in range(shard_count):
                        total = total + load(partial_sums[index, offset], row, column)
                    store(weight_gradient[offset], row, column, total)


@njit
def _estimate_source_range(
    block: int, sources: ndarray, counts: ndarray, submanifold: bool
) -> tuple[int, int]:
    """Return the first row and the row count of the range that holds most of a block's sources."""
    block_size = sources.shape[2]
    if submanifold:
        return block * block_size, block_size
    if block == len(counts):
        return block * block_size, 0
    first = 1 << 31
    last = -1
    for k, count in enumerate(counts[block]):
        if count:
            first = min(first, sources[block, k, 0])
            last = max(last, sources[block, k, count - 1])
    return first, last + 1 - first


@njit
def _prefetch_rows(matrix: ndarray, start: int, row_count: int, step: int, step_count: int) -> None:
    """Prefetch part `step` of `step_count` of a range of rows, so that loads overlap arithmetic."""
    stop = min(start + (step + 1) * row_count // step_count, len(matrix))
    for row in range(start + step * row_count // step_count, stop):
        for word in range(0, matrix.shape[1] * matrix.itemsize // 4, CACHE_LINE_WORDS):
            prefetch(matrix, row, word)


@njit
def fill_zeros(matrix: ndarray) -> None:
    """Zero a float32 `matrix` whose width is a multiple of `LANES`."""
    for row in range(len(matrix)):
        for column in range(0, matrix.shape[1], LANES):
            store(matrix, row, column, splat(0))
