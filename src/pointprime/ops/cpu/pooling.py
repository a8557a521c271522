"""Grouping and max pooling over balls on the CPU. `pointprime.ops.reference` documents them."""

import numpy as np
from numba import njit, prange
from numpy import ndarray
from torch import Tensor, from_numpy

from pointprime.ops import reference
from pointprime.ops.cpu.arithmetic import ceil_divide
from pointprime.ops.cpu.conv import fill_zeros
from pointprime.ops.cpu.launch import jit_kernel
from pointprime.ops.cpu.memory import allocate_array
from pointprime.ops.cpu.scheduling import claim_tasks, create_task_counters
from pointprime.ops.cpu.simd import LANES, load, select_greater, splat, store
from pointprime.ops.cpu.tiles import add_products

TASK_ROWS = 192  # the most rows of `x @ weight` that a worker holds, unless one ball has more
SHARD_COUNT = 8  # ranges of balls, each with its partial sum of the weight gradient


def subtract_centres(
    point_values: Tensor, centre_values: Tensor, point_indices: Tensor, ball_indices: Tensor
) -> Tensor:
    """Return (rows, channels): each neighbour's values minus those of its ball's centre."""
    if point_values.shape[1] % LANES:
        return reference.subtract_centres(point_values, centre_values, point_indices, ball_indices)
    y = allocate_array(len(point_indices), point_values.shape[1])
    _subtract_centres_kernel(
        y, point_values.contiguous(), centre_values.contiguous(), point_indices, ball_indices
    )
    return from_numpy(y)


@jit_kernel
def _subtract_centres_kernel(
    y: ndarray,
    point_values: ndarray,
    centre_values: ndarray,
    point_indices: ndarray,
    ball_indices: ndarray,
) -> None:
    for row in prange(len(y)):
        for column in range(0, y.shape[1], LANES):
            point = load(point_values, point_indices[row], column)
            centre = load(centre_values, ball_indices[row], column)
            store(y, row, column, point - centre)


def _is_lane_aligned(weight: Tensor) -> bool:
    return weight.shape[0] % LANES == 0 and weight.shape[1] % LANES == 0


def max_pool_forward(
    x: Tensor, weight: Tensor, ball_starts: Tensor, max_neighbours: int
) -> tuple[Tensor, Tensor]:
    """Return each ball's (balls, out) maximum of `x @ weight`, and its argmax within the ball.

    The kernel stores the argmax as float32, so that it shares the vector type of the maxima.
    """
    if not _is_lane_aligned(weight):
        return reference.max_pool_forward(x, weight, ball_starts, max_neighbours)
    maxima = allocate_array(len(ball_starts) - 1, weight.shape[1])
    argmax = allocate_array(*maxima.shape)
    task_counters = create_task_counters()
    balls_per_task = max(TASK_ROWS // max_neighbours, 1)
    scratch = allocate_array(len(task_counters), balls_per_task * max_neighbours, weight.shape[1])
    _max_pool_kernel(maxima, argmax, scratch, x, weight, ball_starts, balls_per_task, task_counters)
    return from_numpy(maxima), from_numpy(argmax)


@jit_kernel
def _max_pool_kernel(
    maxima: ndarray,
    argmax: ndarray,
    scratch: ndarray,
    x: ndarray,
    weight: ndarray,
    ball_starts: ndarray,
    balls_per_task: int,
    task_counters: ndarray,
) -> None:
    all_rows = np.empty(scratch.shape[1], np.int32)
    for row in range(len(all_rows)):
        all_rows[row] = row
    task_count = ceil_divide(len(maxima), balls_per_task)
    for worker in prange(len(task_counters)):
        for task in claim_tasks(task_counters, worker, task_count):
            first_ball = task * balls_per_task
            stop_ball = min((task + 1) * balls_per_task, len(maxima))
            first_row = ball_starts[first_ball]
            row_count = ball_starts[stop_ball] - first_row
            products = scratch[worker, :row_count]
            fill_zeros(products)
            rows = all_rows[:row_count]
            add_products(products, x[first_row:], weight, rows, rows)
            for ball in range(first_ball, stop_ball):
                start = ball_starts[ball] - first_row
                stop = ball_starts[ball + 1] - first_row
                _reduce_ball(maxima, argmax, ball, products[start:stop])


@njit
def _reduce_ball(maxima: ndarray, argmax: ndarray, ball: int, products: ndarray) -> None:
    for column in range(0, maxima.shape[1], LANES):
        maximum = load(products, 0, column)
        best_row = splat(0)
        current_row = splat(0)
        for row in range(1, len(products)):
            value = load(products, row, column)
            current_row = current_row + splat(1)
            best_row = select_greater(value, maximum, current_row, best_row)
            maximum = select_greater(value, maximum, value, maximum)
        store(maxima, ball, column, maximum)
        store(argmax, ball, column, best_row)


def max_pool_backward(
    x_gradient: Tensor,
    sums_gradient: Tensor,
    multiplicities: Tensor,
    maxima_gradient: Tensor,
    argmax: Tensor,
    x: Tensor,
    weight: Tensor,
    ball_starts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `weight`. The first may overwrite `x_gradient`."""
    shared_arguments = multiplicities, maxima_gradient.contiguous(), argmax, x
    if not _is_lane_aligned(weight):
        return reference.max_pool_backward(
            x_gradient, sums_gradient, *shared_arguments, weight, ball_starts
        )
    transposed_weight = weight.T.contiguous()
    partial_sums = allocate_array(SHARD_COUNT, *transposed_weight.shape)
    sums_gradient = sums_gradient[None].contiguous()
    _max_pool_backward_kernel(
        x_gradient, partial_sums, sums_gradient, *shared_arguments, transposed_weight, ball_starts
    )
    return x_gradient, from_numpy(partial_sums).sum(0).T


@jit_kernel
def _max_pool_backward_kernel(
    x_gradient: ndarray,
    partial_sums: ndarray,
    sums_gradient: ndarray,
    multiplicities: ndarray,
    maxima_gradient: ndarray,
    argmax: ndarray,
    x: ndarray,
    transposed_weight: ndarray,
    ball_starts: ndarray,
) -> None:
    shard_count = len(partial_sums)
    ball_count = len(maxima_gradient)
    out_channels = len(transposed_weight)
    for shard in prange(shard_count):
        weight_gradient = partial_sums[shard]
        fill_zeros(weight_gradient)
        active_channels = np.empty(out_channels + 1, np.uint32)
        first_ball = shard * ball_count // shard_count
        stop_ball = (shard + 1) * ball_count // shard_count
        for ball in range(first_ball, stop_ball):
            for row in range(ball_starts[ball], ball_starts[ball + 1]):
                for column in range(0, x.shape[1], LANES):
                    value = load(x_gradient, row, column) + load(sums_gradient, 0, column)
                    store(x_gradient, row, column, value * splat(multiplicities[row]))
            # ReLU zeroes channels unpredictably, so the others are listed without branching.
            active_count = 0
            for channel in range(out_channels):
                active_channels[active_count] = channel
                active_count += maxima_gradient[ball, channel] != 0
            for channel in active_channels[:active_count]:
                row = ball_starts[ball] + int(argmax[ball, channel])
                gradient = splat(maxima_gradient[ball, channel])
                for column in range(0, x.shape[1], LANES):
                    term = gradient * load(transposed_weight, channel, column)
                    store(x_gradient, row, column, load(x_gradient, row, column) + term)
                    term = gradient * load(x, row, column)
                    total = load(weight_gradient, channel, column) + term
                    store(weight_gradient, channel, column, total)
