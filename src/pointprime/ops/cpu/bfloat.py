"""Pack bfloat16 operands for processors that compute two such products per lane at once.

NumPy has no bfloat16, so the arrays are uint16. Each 32-bit word holds two operands whose products
go to the same sum: two channels of one row, or one channel of two rows.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange
from numba.core import types
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from pointprime.ops.cpu.launch import jit_kernel
from pointprime.ops.cpu.memory import allocate_array
from pointprime.ops.cpu.simd import (
    BFLOAT16_VECTOR,
    INDEX,
    INT32,
    LANES,
    VECTOR,
    MatrixView,
    emit_store,
)

MIN_BFLOAT16_ROWS = 256  # with fewer, converting the weights costs more than it saves


def to_bfloat16_bits(tensor: Tensor) -> ndarray:
    """Return `tensor` rounded to bfloat16, as a uint16 array. A bfloat16 tensor is not copied."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy()
    bits = allocate_array(*tensor.shape, dtype=np.uint16)
    from_bfloat16_bits(bits).copy_(tensor)
    return bits


def from_bfloat16_bits(bits: ndarray) -> Tensor:
    """Return a bfloat16 tensor that views the uint16 array `bits`."""
    return torch.from_numpy(bits).view(torch.bfloat16)


def pack_weight(weight: Tensor) -> ndarray:
    """Pack (offsets, in, out) `weight` as (offsets, in / 2, 2 * out): two inputs in each word."""
    offset_count, in_channels, out_channels = weight.shape
    packed = allocate_array(offset_count, in_channels // 2, 2 * out_channels, dtype=np.uint16)
    _pack_weight_kernel(packed, to_bfloat16_bits(weight), np.arange(in_channels))
    return packed


@jit_kernel
def _pack_weight_kernel(packed: ndarray, weight: ndarray, rows: ndarray) -> None:
    for offset in prange(len(weight)):
        interleave_rows(packed[offset], weight[offset], rows)


@njit
def interleave_rows(packed: ndarray, matrix: ndarray, rows: ndarray) -> None:
    """Write rows `rows[2 i]` and `rows[2 i + 1]` of `matrix`, interleaved, to `packed[i]`.

    If `rows` has an odd length, its last row is interleaved with zeros.
    """
    pair_count = len(rows) // 2
    vector_count = matrix.shape[1] // LANES
    for i in range(pair_count):
        first = rows[np.uint64(2 * i)]
        second = rows[np.uint64(2 * i + 1)]
        for vector in range(vector_count):
            _interleave_vectors(packed, i, matrix, first, second, vector, True)
    if len(rows) % 2:
        for vector in range(vector_count):
            _interleave_vectors(packed, pair_count, matrix, rows[-1], rows[-1], vector, False)


@intrinsic
def _interleave_vectors(
    typing_context: Any,
    packed: Any,
    packed_row: Any,
    matrix: Any,
    first_row: Any,
    second_row: Any,
    vector_index: Any,
    has_second: Any,
) -> Any:
    """Interleave one vector of two rows of `matrix`. Unless `has_second`, the second is zeros."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        packed_array, target_row, source_array, row_a, row_b, vector, use_row_b = args
        target = MatrixView.from_array(context, builder, packed, packed_array)
        source = MatrixView.from_array(context, builder, matrix, source_array)

        def load_vector(row: Any) -> Any:
            row_start = source.emit_address(row, INDEX(0))
            row_start = builder.bitcast(row_start, BFLOAT16_VECTOR.as_pointer())
            return builder.load(builder.gep(row_start, [vector]), align=2)

        first = load_vector(row_a)
        second = builder.select(use_row_b, load_vector(row_b), BFLOAT16_VECTOR(None))
        order = [lane + LANES * side for lane in range(LANES) for side in (0, 1)]
        words = builder.shuffle_vector(first, second, ir.VectorType(INT32, 2 * LANES)(order))
        address = target.emit_address(target_row, builder.mul(vector, INDEX(LANES)))
        emit_store(builder, builder.bitcast(words, VECTOR), address)

    index = types.int64
    return types.void(packed, index, matrix, index, index, index, types.boolean), emit_code
