"""Measure this machine's peak float32 rate, with fused multiply-adds that stay in registers."""

import time

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from pointprime.ops.cpu import simd
from pointprime.ops.cpu.launch import get_thread_count, jit_kernel

ACCUMULATOR_COUNT = 12  # independent dependency chains, enough to hide an instruction's latency
ITERATION_COUNT = 20_000_000
REPEAT_COUNT = 6


@intrinsic
def _run_fma_loop(typing_context, matrix):
    def emit_code(context, builder, signature, args):
        data = simd.MatrixView.from_array(context, builder, matrix, args[0]).data
        factor = simd.emit_load(builder, data, ACCUMULATOR_COUNT)
        accumulators = [
            cgutils.alloca_once_value(builder, simd.emit_load(builder, data, index))
            for index in range(ACCUMULATOR_COUNT)
        ]
        with cgutils.for_range(builder, simd.INDEX(ITERATION_COUNT)):
            for accumulator in accumulators:
                value = simd.emit_fma(builder, factor, builder.load(accumulator), factor)
                builder.store(value, accumulator)
        for index, accumulator in enumerate(accumulators):
            simd.emit_store(builder, builder.load(accumulator), data, index)

    return types.void(matrix), emit_code


@jit_kernel
def _run_on_all_threads(data):
    for thread in numba.prange(len(data)):
        _run_fma_loop(data[thread])


def measure_peak_gflops():
    """Return the best rate of several runs on all of torch's threads, in GFLOP/s."""
    thread_count = get_thread_count()
    shape = thread_count, ACCUMULATOR_COUNT + 1, simd.LANES
    data = np.random.default_rng(0).random(shape, np.float32)
    durations = []
    for _ in range(REPEAT_COUNT):
        start = time.perf_counter()
        _run_on_all_threads(data)
        durations.append(time.perf_counter() - start)
    operation_count = 2 * thread_count * ACCUMULATOR_COUNT * simd.LANES * ITERATION_COUNT
    return operation_count / min(durations) / 1e9
