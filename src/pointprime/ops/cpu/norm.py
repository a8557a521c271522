"""Fused concatenation, batch norm and ReLU on the CPU, in two passes over memory each way.

`pointprime.ops.reference` documents the primitives. The kernels take a left and a right part, and
the right may have no columns. `first_channel` is the index of a part's first output channel.
"""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy import ndarray
from torch import Tensor, from_numpy

from pointprime.ops import reference
from pointprime.ops.cpu.arithmetic import ceil_divide
from pointprime.ops.cpu.bfloat import MIN_BFLOAT16_ROWS, from_bfloat16_bits
from pointprime.ops.cpu.launch import jit_kernel
from pointprime.ops.cpu.memory import allocate_array
from pointprime.ops.cpu.simd import HAS_FAST_BFLOAT16, LANES, load, select_greater, splat, store
from pointprime.ops.reference import NormArguments

BLOCK_ROWS = 64  # rows that are summed in float32; the blocks' sums are added in float64
MEAN, SCALE, BIAS, INVERSE_STD = range(4)  # the rows of `affine`
_EMPTY_PART = np.empty((0, 0), np.float32)
_NO_MULTIPLICITIES = np.empty(0, np.float32)


def _get_kernel_parts(parts: tuple[Tensor, ...]) -> tuple[ndarray, ndarray] | None:
    """Return the left and right parts as arrays, or None if the kernels do not support `parts`."""
    if len(parts) > 2:
        return None
    left = parts[0].numpy()
    right = parts[1].numpy() if len(parts) == 2 else _EMPTY_PART
    if left.shape[1] % LANES or right.shape[1] % LANES:
        return None
    return left, right


def norm_relu_forward(
    parts: tuple[Tensor, ...], norm: NormArguments, inplace: bool
) -> tuple[Tensor, Any]:
    """Return `relu(batch_norm(cat(parts, 1)))`, and the (4, channels) `affine` that it applied."""
    kernel_parts = _get_kernel_parts(parts)
    if kernel_parts is None:
        return reference.norm_relu_forward(parts, norm, inplace)
    left, right = kernel_parts
    channels = left.shape[1] + right.shape[1]
    use_bfloat16 = (
        HAS_FAST_BFLOAT16 and norm.dtype == torch.bfloat16 and len(left) >= MIN_BFLOAT16_ROWS
    )
    if use_bfloat16:
        y = allocate_array(len(left), channels, dtype=np.uint16)
    elif inplace and right is _EMPTY_PART:
        y = left
    else:
        y = allocate_array(len(left), channels)
    affine = allocate_array(4, channels)
    _forward_kernel(
        y,
        affine,
        left,
        right,
        norm.weight,
        norm.bias,
        norm.running_mean,
        norm.running_var,
        norm.momentum,
        norm.eps,
        norm.population,
        _NO_MULTIPLICITIES if norm.copies is None else norm.copies,
    )
    output = from_bfloat16_bits(y) if use_bfloat16 else from_numpy(y)
    return output, affine


@jit_kernel
def _forward_kernel(
    y: ndarray,
    affine: ndarray,
    left: ndarray,
    right: ndarray,
    weight: ndarray,
    bias: ndarray,
    running_mean: ndarray,
    running_var: ndarray,
    momentum: float,
    eps: float,
    sample_count: float,
    multiplicities: ndarray,
) -> None:
    block_count = ceil_divide(len(y), BLOCK_ROWS)
    left_width = left.shape[1]
    sums = np.empty((block_count if sample_count else 0, 2, y.shape[1]), np.float32)
    for block in prange(len(sums)):
        _sum_moments(sums[block], 0, left, block * BLOCK_ROWS, multiplicities)
        _sum_moments(sums[block], left_width, right, block * BLOCK_ROWS, multiplicities)
    totals = _reduce_blocks(sums)
    for channel in range(y.shape[1]):
        mean = running_mean[channel]
        variance = running_var[channel]
        if sample_count:
            pivot = left[0, channel] if channel < left_width else right[0, channel - left_width]
            shifted_mean = totals[0, channel] / sample_count
            mean = shifted_mean + pivot
            variance = max(totals[1, channel] / sample_count - shifted_mean * shifted_mean, 0)
            unbiased_variance = variance * sample_count / (sample_count - 1)
            running_mean[channel] += momentum * (mean - running_mean[channel])
            running_var[channel] += momentum * (unbiased_variance - running_var[channel])
        inverse_std = 1 / np.sqrt(variance + eps)
        affine[MEAN, channel] = mean
        affine[SCALE, channel] = weight[channel] * inverse_std
        affine[BIAS, channel] = bias[channel]
        affine[INVERSE_STD, channel] = inverse_std
    for block in prange(block_count):
        _apply_affine_relu(y, 0, left, block * BLOCK_ROWS, affine)
        _apply_affine_relu(y, left_width, right, block * BLOCK_ROWS, affine)


@njit
def _sum_moments(
    sums: ndarray, first_channel: int, x: ndarray, start: int, multiplicities: ndarray
) -> None:
    """Sum `x - x[0]` and its square over one block. The pivot avoids catastrophic cancellation."""
    for column in range(0, x.shape[1], LANES):
        pivot = load(x, 0, column)
        total = splat(0)
        square_total = splat(0)
        for row in range(start, min(start + BLOCK_ROWS, len(x))):
            value = load(x, row, column) - pivot
            weighted = value * splat(multiplicities[row]) if len(multiplicities) else value
            total = total + weighted
            square_total = square_total + weighted * value
        store(sums, 0, first_channel + column, total)
        store(sums, 1, first_channel + column, square_total)


@njit
def _reduce_blocks(sums: ndarray) -> ndarray:
    """Sum (blocks, 2, channels) over the blocks, in float64."""
    totals = np.zeros(sums.shape[1:])
    for block in range(len(sums)):
        for channel in range(sums.shape[2]):
            totals[0, channel] += sums[block, 0, channel]
            totals[1, channel] += sums[block, 1, channel]
    return totals


@njit
def _apply_affine_relu(
    y: ndarray, first_channel: int, x: ndarray, start: int, affine: ndarray
) -> None:
    for row in range(start, min(start + BLOCK_ROWS, len(x))):
        for column in range(0, x.shape[1], LANES):
            channel = first_channel + column
            centred = load(x, row, column) - load(affine, MEAN, channel)
            value = centred * load(affine, SCALE, channel) + load(affine, BIAS, channel)
            store(y, row, channel, select_greater(value, splat(0), value, splat(0)))


def norm_relu_backward(
    y_gradient: Tensor, parts: tuple[Tensor, ...], affine: Any, norm: NormArguments, inplace: bool
) -> tuple[Tensor, ...]:
    """Return the gradients of the weight, the bias and each of `parts`."""
    kernel_parts = _get_kernel_parts(parts)
    if kernel_parts is None:
        return reference.norm_relu_backward(y_gradient, parts, affine, norm, inplace)
    left, right = kernel_parts
    upstream = y_gradient.numpy()
    weight_gradient = np.empty(affine.shape[1], np.float32)
    bias_gradient = np.empty_like(weight_gradient)
    left_gradient = upstream if inplace and right is _EMPTY_PART else allocate_array(*left.shape)
    gradients = weight_gradient, bias_gradient, left_gradient, allocate_array(*right.shape)
    multiplicities = _NO_MULTIPLICITIES if norm.copies is None else norm.copies
    _backward_kernel(*gradients, left, right, upstream, affine, norm.population, multiplicities)
    return tuple(map(from_numpy, gradients[: 2 + len(parts)]))


@jit_kernel
def _backward_kernel(
    weight_gradient: ndarray,
    bias_gradient: ndarray,
    left_gradient: ndarray,
    right_gradient: ndarray,
    left: ndarray,
    right: ndarray,
    y_gradient: ndarray,
    affine: ndarray,
    sample_count: float,
    multiplicities: ndarray,
) -> None:
    block_count = ceil_divide(len(left), BLOCK_ROWS)
    left_width = left.shape[1]
    channels = y_gradient.shape[1]
    sums = np.empty((block_count, 2, channels), np.float32)
    for block in prange(block_count):
        _sum_gradients(sums[block], 0, left, block * BLOCK_ROWS, y_gradient, affine)
        _sum_gradients(sums[block], left_width, right, block * BLOCK_ROWS, y_gradient, affine)
    totals = _reduce_blocks(sums)
    # The gradient through the batch statistics is linear in x - mean: its intercept and slope.
    correction = np.empty((2, channels), np.float32)
    row_weight = 1 / sample_count if sample_count else 0.0
    for channel in range(channels):
        inverse_std = affine[INVERSE_STD, channel]
        bias_gradient[channel] = totals[0, channel]
        weight_gradient[channel] = totals[1, channel] * inverse_std
        correction[0, channel] = row_weight * totals[0, channel]
        correction[1, channel] = row_weight * weight_gradient[channel] * inverse_std
    for block in prange(block_count):
        start = block * BLOCK_ROWS
        _write_x_gradient(
            left_gradient, 0, left, start, y_gradient, affine, correction, multiplicities
        )
        _write_x_gradient(
            right_gradient, left_width, right, start, y_gradient, affine, correction, multiplicities
        )


@njit
def _sum_gradients(
    sums: ndarray, first_channel: int, x: ndarray, start: int, y_gradient: ndarray, affine: ndarray
) -> None:
    """Sum the gradient before ReLU, and its product with `x - mean`, over one block."""
    zero = splat(0)
    for column in range(0, x.shape[1], LANES):
        channel = first_channel + column
        mean = load(affine, MEAN, channel)
        scale = load(affine, SCALE, channel)
        bias = load(affine, BIAS, channel)
        total = zero
        product_total = zero
        for row in range(start, min(start + BLOCK_ROWS, len(x))):
            centred = load(x, row, column) - mean
            value = centred * scale + bias
            gradient = select_greater(value, zero, load(y_gradient, row, channel), zero)
            total = total + gradient
            product_total = product_total + gradient * centred
        store(sums, 0, channel, total)
        store(sums, 1, channel, product_total)


@njit
def _write_x_gradient(
    x_gradient: ndarray,
    first_channel: int,
    x: ndarray,
    start: int,
    y_gradient: ndarray,
    affine: ndarray,
    correction: ndarray,
    multiplicities: ndarray,
) -> None:
    zero = splat(0)
    for row in range(start, min(start + BLOCK_ROWS, len(x))):
        multiplicity = splat(multiplicities[row] if len(multiplicities) else 1)
        for column in range(0, x.shape[1], LANES):
            channel = first_channel + column
            centred = load(x, row, column) - load(affine, MEAN, channel)
            scale = load(affine, SCALE, channel)
            value = centred * scale + load(affine, BIAS, channel)
            gradient = select_greater(value, zero, load(y_gradient, row, channel), zero)
            statistics_term = load(correction, 0, channel) + centred * load(correction, 1, channel)
            store(x_gradient, row, column, (gradient - multiplicity * statistics_term) * scale)
