"""Sparse convolution as masked implicit GEMM.

A program computes one tile of the output. It skips the offsets that all the tile's rows lack,
gathers the inputs of the others straight into matrix products, and stores once. Operands have the
dtype of the layer's input; accumulators and results are float32.

The loops run over the set bits of a mask, not over all offsets with a condition, because Triton
prefetches loads only in a loop without branches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointprime.ops.gpu import tiles
from pointprime.ops.gpu.launch import count_blocks, define_kernel
from pointprime.ops.gpu.plans import MaskedPlan

MAX_PROGRAMS = 2048  # that share one weight gradient
MIN_CHUNK_ROWS = 512  # that one of those programs sums over


def conv_forward(x: Tensor, weight: Tensor, plan: MaskedPlan) -> Tensor:
    """Convolve (input rows, in) features with (offsets, in, out) weights, giving float32."""
    offset_count, in_channels, out_channels = weight.shape
    transposed = x.new_empty(offset_count, out_channels, in_channels).copy_(weight.mT)
    return _launch_convolution(x, transposed, plan, mirror=False)


def conv_backward(
    y_gradient: Tensor, x: Tensor, weight: Tensor, reverse: MaskedPlan, mirror: bool, of_x: bool
) -> tuple[Tensor | None, Tensor]:
    """Return the gradients of `x`, if `of_x`, and of `weight`, as the reference does."""
    y_gradient = y_gradient.to(x.dtype).contiguous()
    weight_gradient = _launch_weight_gradient(y_gradient, x, weight.shape[0], reverse, mirror)
    if not of_x:
        return None, weight_gradient
    return _launch_convolution(y_gradient, weight.to(x.dtype), reverse, mirror), weight_gradient


def _get_order(plan: MaskedPlan) -> tuple[Tensor, int]:
    """Return the plan's order and its length. An unsorted plan passes a tensor that is not read."""
    return (plan.masks, 0) if plan.order is None else (plan.order, plan.rows)


def _launch_convolution(x: Tensor, weight: Tensor, plan: MaskedPlan, mirror: bool) -> Tensor:
    """`weight` is (offsets, out, in) in the dtype of `x`: the layout that tensor cores read."""
    offset_count, out_channels, in_channels = weight.shape
    precision = tiles.get_precision(x.dtype)
    tile = tiles.choose_convolution_tile(in_channels, out_channels, precision)
    y = x.new_empty(plan.rows, out_channels, dtype=torch.float32)
    order, order_length = _get_order(plan)
    _convolve.launch(
        (count_blocks(plan.rows, tile.rows), count_blocks(out_channels, tile.out_channels), 1),
        (y,),
        (x, weight, plan.sources, plan.masks, order),
        (plan.rows, offset_count, order_length, int(mirror)),
        (in_channels, out_channels, tile.rows, tile.in_channels, tile.out_channels, precision),
        tile.num_warps,
        tile.num_stages,
    )
    return y


def _launch_weight_gradient(
    y_gradient: Tensor, x: Tensor, offset_count: int, plan: MaskedPlan, mirror: bool
) -> Tensor:
    """Sum over chunks of the rows of `x`, and then over the chunks, which needs no atomics."""
    in_channels = x.shape[1]
    out_channels = y_gradient.shape[1]
    precision = tiles.get_precision(x.dtype)
    tile = tiles.choose_weight_gradient_tile(in_channels, out_channels, precision)
    tile_count = count_blocks(in_channels, tile.in_channels)
    tile_count *= count_blocks(out_channels, tile.out_channels)
    chunk_limit = MAX_PROGRAMS // (offset_count * tile_count)
    chunk_count = max(min(chunk_limit, plan.rows // MIN_CHUNK_ROWS), 1)
    chunks = x.new_empty(chunk_count, offset_count, in_channels, out_channels, dtype=torch.float32)
    order, order_length = _get_order(plan)
    _sum_weight_gradient.launch(
        (tile_count, offset_count, chunk_count),
        (chunks,),
        (x, y_gradient, plan.sources, plan.masks, order),
        (plan.rows, offset_count, order_length, int(mirror)),
        (in_channels, out_channels, tile.rows, tile.in_channels, tile.out_channels, precision),
        tile.num_warps,
        tile.num_stages,
    )
    return chunks.sum(0) if chunk_count > 1 else chunks[0]


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4)) & 0x0F0F0F0F) % 255


@triton.jit
def _find_lowest_bit(bits: tl.tensor) -> tl.tensor:
    """Return the index of the lowest set bit, which is the exponent of that bit as a float."""
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _load_rows(order: tl.tensor, position: tl.tensor, order_length: tl.tensor) -> tl.tensor:
    """Return the output rows at these positions of a plan, whose `order` may be empty."""
    is_sorted = position < order_length
    return tl.where(is_sorted, tl.load(order + position, is_sorted, 0), position)


@triton.jit
def _gather_tile(
    matrix: tl.tensor, row: tl.tensor, exists: tl.tensor, column: tl.tensor, width: tl.tensor
) -> tl.tensor:
    pointers = matrix + row.to(tl.int64)[:, None] * width + column[None, :]
    return tl.load(pointers, exists[:, None] & (column < width)[None, :], 0.0)


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, sums, input_precision="ieee" if PRECISION == "half" else PRECISION)


@define_kernel(values=["row_count", "offset_count", "order_length", "mirror"])
def _convolve(
    y: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    sources: tl.tensor,
    masks: tl.tensor,
    order: tl.tensor,
    row_count: tl.tensor,
    offset_count: tl.tensor,
    order_length: tl.tensor,
    mirror: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_IN: tl.constexpr,
    TILE_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    position = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    in_range = position < row_count
    out_channel = tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT)
    pending_offsets = tl.reduce_or(tl.load(masks + position, in_range, 0), 0)
    block_count = tl.cdiv(in_channels, TILE_IN)
    block = 0
    sums = tl.zeros((TILE_ROWS, TILE_OUT), tl.float32)
    for _ in range(_count_bits(pending_offsets) * block_count):
        offset = _find_lowest_bit(pending_offsets)
        source = tl.load(sources + offset.to(tl.int64) * row_count + position, in_range, -1)
        in_channel = block * TILE_IN + tl.arange(0, TILE_IN)
        features = _gather_tile(x, source, source >= 0, in_channel, in_channels)
        weight_offset = tl.where(mirror != 0, offset_count - 1 - offset, offset)
        weight_row = weight_offset * out_channels + out_channel
        matrix = _gather_tile(
            weight, weight_row, out_channel < out_channels, in_channel, in_channels
        )
        sums = _add_product(features, tl.trans(matrix), sums, PRECISION)
        is_last_block = block == block_count - 1
        later_offsets = pending_offsets & (pending_offsets - 1)
        pending_offsets = tl.where(is_last_block, later_offsets, pending_offsets)
        block = tl.where(is_last_block, 0, block + 1)
    row = _load_rows(order, position, order_length).to(tl.int64)
    pointers = y + row[:, None] * out_channels + out_channel[None, :]
    tl.store(pointers, sums, in_range[:, None] & (out_channel < out_channels)[None, :])


@define_kernel(values=["row_count", "offset_count", "order_length", "mirror"])
def _sum_weight_gradient(
    chunks: tl.tensor,
    x: tl.tensor,
    y_gradient: tl.tensor,
    sources: tl.tensor,
    masks: tl.tensor,
    order: tl.tensor,
    row_count: tl.tensor,
    offset_count: tl.tensor,
    order_length: tl.tensor,
    mirror: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_IN: tl.constexpr,
    TILE_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Chunks take the row tiles in turn, which spreads the tiles that have an offset evenly."""
    out_blocks = tl.cdiv(out_channels, TILE_OUT)
    in_channel = tl.program_id(0) // out_blocks * TILE_IN + tl.arange(0, TILE_IN)
    out_channel = tl.program_id(0) % out_blocks * TILE_OUT + tl.arange(0, TILE_OUT)
    offset = tl.program_id(1)
    chunk = tl.program_id(2)
    tile_stride = tl.num_programs(2) * TILE_ROWS
    offset_sources = sources + offset.to(tl.int64) * row_count
    GROUP_TILES: tl.constexpr = 16  # whose masks are examined together
    tile = tl.arange(0, GROUP_TILES)
    sums = tl.zeros((TILE_IN, TILE_OUT), tl.float32)
    for group_start in range(chunk * TILE_ROWS, row_count, GROUP_TILES * tile_stride):
        group = group_start + tile[:, None] * tile_stride + tl.arange(0, TILE_ROWS)[None, :]
        has_offset = tl.load(masks + group, group < row_count, 0) >> offset & 1
        pending_tiles = tl.sum(tl.max(has_offset, 1) << tile)
        for _ in range(_count_bits(pending_tiles)):
            tile_start = group_start + _find_lowest_bit(pending_tiles) * tile_stride
            position = tile_start + tl.arange(0, TILE_ROWS)
            source = tl.load(offset_sources + position, position < row_count, -1)
            row = _load_rows(order, position, order_length)
            features = _gather_tile(x, row, source >= 0, in_channel, in_channels)
            gradients = _gather_tile(y_gradient, source, source >= 0, out_channel, out_channels)
            sums = _add_product(tl.trans(features), gradients, sums, PRECISION)
            pending_tiles &= pending_tiles - 1
    weight_offset = tl.where(mirror != 0, offset_count - 1 - offset, offset)
    weight_row = (chunk * offset_count + weight_offset) * in_channels + in_channel
    pointers = chunks + weight_row[:, None] * out_channels + out_channel[None, :]
    is_weight = (in_channel < in_channels)[:, None] & (out_channel < out_channels)[None, :]
    tl.store(pointers, sums, is_weight)
