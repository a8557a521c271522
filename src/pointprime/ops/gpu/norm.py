"""Concatenation, batch norm and ReLU, in two launches per part and direction.

The first launch stores the column sums of each chunk of rows. Every program of the second adds
those up itself, which saves a third launch and needs no atomics.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pointprime.ops.gpu.launch import count_blocks, define_kernel
from pointprime.ops.reference import NormArguments

TILE_ELEMENTS = 4096
NUM_WARPS = 8
MAX_CHUNKS = 256
MAX_PROGRAMS = 512  # for each block of columns, in the second launch
_VALUES = ["row_count", "chunk_count", "population"]


class _Layout(NamedTuple):
    """A part's columns in the concatenated tensor, and its tiles: the kernels' first constants."""

    first_channel: int
    width: int
    channels: int
    tile_rows: int
    tile_columns: int
    max_chunks: int


@cache
def _get_layout(first_channel: int, width: int, channels: int) -> _Layout:
    columns = 16 if width % 32 else 32
    return _Layout(first_channel, width, channels, TILE_ELEMENTS // columns, columns, MAX_CHUNKS)


def _compute_grid(layout: _Layout, row_count: int, limit: int) -> tuple[int, int, int]:
    """Even with no rows, one program runs to store the values that belong to each column."""
    row_blocks = min(max(count_blocks(row_count, layout.tile_rows), 1), limit)
    return count_blocks(layout.width, layout.tile_columns), row_blocks, 1


def norm_relu_forward(
    parts: tuple[Tensor, ...], norm: NormArguments, reuse: bool
) -> tuple[Tensor, Tensor]:
    """Return the output, in `norm.dtype`, and the (4, channels) affine terms of the reference."""
    weight = norm.weight
    row_count = parts[0].shape[0]
    channels = weight.shape[0]
    training = bool(norm.population)
    y = weight.new_empty(row_count, channels, dtype=norm.dtype)
    affine = weight.new_empty(4, channels)
    sums = weight.new_empty(2, MAX_CHUNKS, channels) if training else affine
    first_channel = 0
    for x in parts:
        layout = _get_layout(first_channel, x.shape[1], channels)
        chunk_grid = _compute_grid(layout, row_count, MAX_CHUNKS)
        if training:
            inputs = x, (x if norm.copies is None else norm.copies)
            constants = *layout, norm.copies is not None
            _sum_moments.launch(chunk_grid, (sums,), inputs, (row_count,), constants, NUM_WARPS)
        _normalise.launch(
            _compute_grid(layout, row_count, MAX_PROGRAMS),
            (y, affine, norm.running_mean, norm.running_var),
            (x, sums, weight, norm.bias),
            (
                row_count,
                chunk_grid[1],
                float(norm.population),
                float(norm.momentum),
                float(norm.eps),
            ),
            (*layout, training),
            NUM_WARPS,
        )
        first_channel += layout.width
    return y, affine


def norm_relu_backward(
    y_gradient: Tensor, parts: tuple[Tensor, ...], affine: Tensor, norm: NormArguments, reuse: bool
) -> tuple[Tensor, ...]:
    """Return the gradients of the weight, the bias and each (rows, width) part."""
    row_count, channels = y_gradient.shape
    weight_gradient = affine.new_empty(channels)
    bias_gradient = affine.new_empty(channels)
    sums = affine.new_empty(2, MAX_CHUNKS, channels)
    part_gradients = []
    first_channel = 0
    for x in parts:
        layout = _get_layout(first_channel, x.shape[1], channels)
        chunk_grid = _compute_grid(layout, row_count, MAX_CHUNKS)
        inputs = y_gradient, x, affine
        _sum_gradients.launch(chunk_grid, (sums,), inputs, (row_count,), layout, NUM_WARPS)
        x_gradient = x.new_empty(row_count, layout.width)
        _backpropagate.launch(
            _compute_grid(layout, row_count, MAX_PROGRAMS),
            (x_gradient, weight_gradient, bias_gradient),
            (*inputs, sums, x if norm.copies is None else norm.copies),
            (row_count, chunk_grid[1], float(norm.population)),
            (*layout, bool(norm.population), norm.copies is not None),
            NUM_WARPS,
        )
        part_gradients.append(x_gradient)
        first_channel += layout.width
    return weight_gradient, bias_gradient, *part_gradients


@triton.jit
def _get_columns(
    first_channel: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's (1, COLUMNS) columns of the part, their channels, and which exist."""
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return column, first_channel + column, column < width


@triton.jit
def _get_rows(start: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]


@triton.jit
def _load_copies(
    copies: tl.tensor, row: tl.tensor, row_count: tl.tensor, HAS_COPIES: tl.constexpr
) -> tl.tensor:
    """Return each row's weight in the batch statistics, which is zero past the last row."""
    in_range = row < row_count
    return tl.load(copies + row, in_range, 0.0) if HAS_COPIES else in_range.to(tl.float32)


@triton.jit
def _store_chunk_sums(
    sums: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    is_column: tl.tensor,
    channels: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    """Store the column sums of two tiles. `sums` points to the columns in the first chunk."""
    pointers = sums + tl.program_id(1) * channels
    tl.store(pointers, tl.sum(first, 0, keep_dims=True), is_column)
    tl.store(pointers + CHUNKS * channels, tl.sum(second, 0, keep_dims=True), is_column)


@triton.jit
def _add_chunk_sums(
    sums: tl.tensor,
    chunk_count: tl.tensor,
    is_column: tl.tensor,
    channels: tl.tensor,
    CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the two totals of what `_store_chunk_sums` stored."""
    chunk = tl.arange(0, CHUNKS)[:, None]
    is_stored = (chunk < chunk_count) & is_column
    first = tl.load(sums + chunk * channels, is_stored, 0.0)
    second = tl.load(sums + (CHUNKS + chunk) * channels, is_stored, 0.0)
    return tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)


@define_kernel(values=["row_count"])
def _sum_moments(
    sums: tl.tensor,
    x: tl.tensor,
    copies: tl.tensor,
    row_count: tl.tensor,
    first_channel: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    HAS_COPIES: tl.constexpr,
) -> None:
    """Sum differences from the first row, so that a large mean does not cancel the variance."""
    column, channel, is_column = _get_columns(first_channel, width, COLUMNS)
    pivot = tl.load(x + column, is_column, 0.0)
    differences = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        row = _get_rows(start, ROWS)
        difference = tl.load(x + row * width + column, (row < row_count) & is_column, 0.0) - pivot
        weighted = _load_copies(copies, row, row_count, HAS_COPIES) * difference
        differences += weighted
        squares += weighted * difference
    _store_chunk_sums(sums + channel, differences, squares, is_column, channels, CHUNKS)


@define_kernel(values=_VALUES, unaligned=["running_mean", "running_var"])
def _normalise(
    y: tl.tensor,
    affine: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row_count: tl.tensor,
    chunk_count: tl.tensor,
    population: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    first_channel: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    TRAINING: tl.constexpr,
) -> None:
    column, channel, is_column = _get_columns(first_channel, width, COLUMNS)
    # Every program computes the values of its columns, and the first one stores them.
    is_writer = column < tl.where(tl.program_id(1) == 0, width, 0)
    mean = tl.load(running_mean + channel, is_column, 0.0)
    variance = tl.load(running_var + channel, is_column, 1.0)
    if TRAINING:
        old_mean = mean
        old_variance = variance
        total, squares = _add_chunk_sums(sums + channel, chunk_count, is_column, channels, CHUNKS)
        difference = total / population
        mean = tl.load(x + column, is_column, 0.0) + difference
        variance = squares / population - difference * difference
        variance = tl.maximum(variance, 0.0, tl.PropagateNan.ALL)
        unbiased = variance * (population / (population - 1))
        tl.debug_barrier()  # all threads must read the running statistics before one stores them
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), is_writer)
        new_variance = old_variance + momentum * (unbiased - old_variance)
        tl.store(running_var + channel, new_variance, is_writer)
    inverse_std = 1 / tl.sqrt(variance + eps)
    scale = tl.load(weight + channel, is_column, 0.0) * inverse_std
    shift = tl.load(bias + channel, is_column, 0.0)
    tl.store(affine + channel, mean, is_writer)
    tl.store(affine + channels + channel, scale, is_writer)
    tl.store(affine + 2 * channels + channel, shift, is_writer)
    tl.store(affine + 3 * channels + channel, inverse_std, is_writer)
    for start in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        row = _get_rows(start, ROWS)
        in_range = (row < row_count) & is_column
        centred = tl.load(x + row * width + column, in_range, 0.0) - mean
        activation = tl.maximum(centred * scale + shift, 0.0, tl.PropagateNan.ALL)
        tl.store(y + row * channels + channel, activation, in_range)


@triton.jit
def _load_affine(
    affine: tl.tensor, is_column: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the mean, scale and shift. `affine` points to the columns in its first row."""
    mean = tl.load(affine, is_column, 0.0)
    scale = tl.load(affine + channels, is_column, 0.0)
    shift = tl.load(affine + 2 * channels, is_column, 0.0)
    return mean, scale, shift


@triton.jit
def _load_relu_gradient(
    y_gradient: tl.tensor, in_range: tl.tensor, preactivation: tl.tensor
) -> tl.tensor:
    return tl.where(preactivation > 0, tl.load(y_gradient, in_range, 0.0), 0.0)


@define_kernel(values=["row_count"])
def _sum_gradients(
    sums: tl.tensor,
    y_gradient: tl.tensor,
    x: tl.tensor,
    affine: tl.tensor,
    row_count: tl.tensor,
    first_channel: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    column, channel, is_column = _get_columns(first_channel, width, COLUMNS)
    mean, scale, shift = _load_affine(affine + channel, is_column, channels)
    gradients = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        row = _get_rows(start, ROWS)
        in_range = (row < row_count) & is_column
        centred = tl.load(x + row * width + column, in_range, 0.0) - mean
        pointers = y_gradient + row * channels + channel
        gradient = _load_relu_gradient(pointers, in_range, centred * scale + shift)
        gradients += gradient
        products += gradient * centred
    _store_chunk_sums(sums + channel, gradients, products, is_column, channels, CHUNKS)


@define_kernel(values=_VALUES)
def _backpropagate(
    x_gradient: tl.tensor,
    weight_gradient: tl.tensor,
    bias_gradient: tl.tensor,
    y_gradient: tl.tensor,
    x: tl.tensor,
    affine: tl.tensor,
    sums: tl.tensor,
    copies: tl.tensor,
    row_count: tl.tensor,
    chunk_count: tl.tensor,
    population: tl.tensor,
    first_channel: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    TRAINING: tl.constexpr,
    HAS_COPIES: tl.constexpr,
) -> None:
    column, channel, is_column = _get_columns(first_channel, width, COLUMNS)
    is_writer = column < tl.where(tl.program_id(1) == 0, width, 0)
    mean, scale, shift = _load_affine(affine + channel, is_column, channels)
    inverse_std = tl.load(affine + 3 * channels + channel, is_column, 0.0)
    total, products = _add_chunk_sums(sums + channel, chunk_count, is_column, channels, CHUNKS)
    tl.store(bias_gradient + channel, total, is_writer)
    tl.store(weight_gradient + channel, products * inverse_std, is_writer)
    slope = products * inverse_std * inverse_std
    for start in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        row = _get_rows(start, ROWS)
        in_range = (row < row_count) & is_column
        centred = tl.load(x + row * width + column, in_range, 0.0) - mean
        pointers = y_gradient + row * channels + channel
        gradient = _load_relu_gradient(pointers, in_range, centred * scale + shift)
        if TRAINING:
            fraction = _load_copies(copies, row, row_count, HAS_COPIES) / population
            gradient -= fraction * (total + centred * slope)
        tl.store(x_gradient + row * width + column, gradient * scale, in_range)
