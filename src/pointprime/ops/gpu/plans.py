"""Neighbour tables in the form that the convolution kernels read."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pointprime.ops.gpu.launch import count_blocks, define_kernel

BLOCK_ROWS = 256
MIN_SORTED_ROWS = 100_000  # with fewer rows, launching a sort costs more time than it saves


class MaskedPlan(NamedTuple):
    """A neighbour table, with a bit mask for each output row of the offsets that it has.

    The kernels skip an offset that every row of a tile lacks. The rows of a large table are
    sorted by mask, so that the rows of a tile lack the same offsets.
    """

    rows: int
    sources: Tensor  # (offsets, rows) int32: the input row, or -1
    masks: Tensor  # (rows,) int32: bit k is set where sources[k] is not -1
    order: Tensor | None  # (rows,) int32: the output row at each position, if they are sorted

    def to_table(self) -> Tensor:
        """Return the (offsets, rows) table, in the order of the output rows."""
        return self.sources if self.order is None else self.sources[:, self.order.argsort()]


def make_masked_plan(table: Tensor, masks: Tensor) -> MaskedPlan:
    """Return the plan of an (offsets, rows) table whose (rows,) masks are known."""
    unsorted = MaskedPlan(masks.shape[0], table, masks, None)
    return unsorted if unsorted.rows < MIN_SORTED_ROWS else sort_plan(unsorted)


def sort_plan(unsorted: MaskedPlan) -> MaskedPlan:
    """Return the same plan with its rows sorted by mask."""
    row_count, table, masks, _ = unsorted
    offset_count = table.shape[0]
    # A radix sort takes one pass for each byte of the key. Descending order starts the tiles
    # with the most work first.
    keys = masks.to(torch.uint8) if offset_count <= 8 else masks
    permutation = keys.argsort(descending=True, stable=True)
    sources = torch.empty_like(table)
    sorted_masks = torch.empty_like(masks)
    order = torch.empty_like(masks)
    _permute_table.launch(
        (count_blocks(row_count, BLOCK_ROWS), 1, 1),
        (sources, sorted_masks, order),
        (table, masks, permutation),
        (row_count, offset_count),
        (BLOCK_ROWS,),
    )
    return MaskedPlan(row_count, sources, sorted_masks, order)


@define_kernel(values=["row_count", "offset_count"])
def _permute_table(
    sources: tl.tensor,
    sorted_masks: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    masks: tl.tensor,
    permutation: tl.tensor,
    row_count: tl.tensor,
    offset_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    position = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_range = position < row_count
    row = tl.load(permutation + position, in_range, 0)
    mask = tl.load(masks + row, in_range, 0)
    tl.store(order + position, row, in_range)
    tl.store(sorted_masks + position, mask, in_range)
    for offset in range(offset_count):
        start = offset * row_count.to(tl.int64)
        source = tl.load(table + start + row, (mask >> offset & 1) != 0, -1)
        tl.store(sources + start + position, source, in_range)


def build_plan(table: Tensor) -> MaskedPlan:
    """Return the plan of an (offsets, rows) int32 table."""
    table = table.contiguous()
    offset_count, row_count = table.shape
    masks = table.new_empty(row_count)
    grid = count_blocks(row_count, BLOCK_ROWS), 1, 1
    _compute_masks.launch(grid, (masks,), (table,), (row_count, offset_count), (BLOCK_ROWS,))
    return make_masked_plan(table, masks)


@define_kernel(values=["row_count", "offset_count"])
def _compute_masks(
    masks: tl.tensor,
    table: tl.tensor,
    row_count: tl.tensor,
    offset_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mask = tl.zeros((BLOCK_ROWS,), tl.int32)
    for offset in range(offset_count):
        source = tl.load(table + offset * row_count.to(tl.int64) + row, row < row_count, -1)
        mask |= (source >= 0).to(tl.int32) << offset
    tl.store(masks + row, mask, row < row_count)


def build_identity_plan(rows: int, device: torch.device) -> MaskedPlan:
    """Return the plan of a linear layer: one offset, at which each row reads itself."""
    sources = torch.arange(rows, dtype=torch.int32, device=device)
    return MaskedPlan(rows, sources[None], torch.ones_like(sources), None)
