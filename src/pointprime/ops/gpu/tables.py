"""Voxel keys and neighbour tables. One launch builds each table."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor

from pointprime.ops.gpu.launch import count_blocks, define_kernel
from pointprime.ops.gpu.plans import BLOCK_ROWS, MaskedPlan, make_masked_plan


def compute_voxel_keys(
    cells: Tensor, clouds: Tensor, corner: Tensor, strides: Tensor, depth: int
) -> Tensor:
    """Return the (points,) int64 keys of (3, points) cells. See `reference`."""
    point_count = clouds.shape[0]
    keys = clouds.new_empty(point_count)
    _compute_keys.launch(
        (count_blocks(point_count, BLOCK_ROWS), 1, 1),
        (keys,),
        (cells, clouds, corner, strides),
        (point_count, depth),
        (BLOCK_ROWS,),
    )
    return keys


@define_kernel(values=["point_count", "depth"])
def _compute_keys(
    keys: tl.tensor,
    cells: tl.tensor,
    clouds: tl.tensor,
    corner: tl.tensor,
    strides: tl.tensor,
    point_count: tl.tensor,
    depth: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    point = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_range = point < point_count
    ancestor = tl.load(clouds + point, in_range, 0) * tl.load(strides + 3)
    octants = tl.zeros((BLOCK_ROWS,), tl.int64)
    for axis in tl.static_range(3):
        cell = tl.load(cells + axis * point_count.to(tl.int64) + point, in_range, 0)
        ancestor += ((cell >> depth) - tl.load(corner + axis)) * tl.load(strides + axis)
        for level in range(depth):
            octants |= (cell >> level & 1) << (3 * level + 2 - axis)
    tl.store(keys + point, ancestor << 3 * depth | octants, in_range)


def coarsen_levels(
    keys: Tensor, depth: int
) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor], MaskedPlan, MaskedPlan]]:
    """Yield `depth` coarser levels of sorted `keys`, as `reference.coarsen_levels` does.

    One prefix sum numbers the voxels of all levels, so the host synchronises only once.
    """
    leaf_count = keys.shape[0]
    is_first = keys.new_empty(depth * leaf_count, dtype=torch.int32)
    grid = count_blocks(leaf_count, BLOCK_ROWS), depth, 1
    _mark_first_leaves.launch(grid, (is_first,), (keys,), (leaf_count,), (BLOCK_ROWS,))
    ranks = is_first.cumsum(0, dtype=torch.int32)
    level_ends = ranks[leaf_count - 1 :: leaf_count].tolist() if leaf_count else [0] * depth

    leaves = torch.arange(leaf_count, dtype=torch.int32, device=keys.device)
    for level, (start, end) in enumerate(pairwise([0, *level_ends])):
        row_count = keys.shape[0]
        parent_count = end - start
        parent_keys = keys.new_empty(parent_count)
        parent_leaves = ranks.new_empty(parent_count)
        down = ranks.new_empty(8, parent_count)
        down_masks = ranks.new_empty(parent_count)
        parents = ranks.new_empty(row_count)
        up = ranks.new_empty(8, row_count)
        up_masks = ranks.new_empty(row_count)
        _link_parents.launch(
            (count_blocks(row_count, BLOCK_ROWS), 1, 1),
            (parent_keys, parent_leaves, down, down_masks, parents, up, up_masks),
            (keys, leaves, ranks),
            (row_count, parent_count, leaf_count, level, start + 1),
            (BLOCK_ROWS,),
        )
        yield (
            parent_keys,
            (parents, down),
            make_masked_plan(down, down_masks),
            make_masked_plan(up, up_masks),
        )
        keys = parent_keys
        leaves = parent_leaves


@define_kernel(values=["leaf_count"])
def _mark_first_leaves(
    is_first: tl.tensor, keys: tl.tensor, leaf_count: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> None:
    """For each level, mark the leaves (finest voxels) that are the first below their ancestor."""
    leaf = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    level = tl.program_id(1).to(tl.int64)
    in_range = leaf < leaf_count
    key = tl.load(keys + leaf, in_range, 0)
    previous_key = tl.load(keys + leaf - 1, in_range & (leaf > 0), -1)
    differs = (key ^ previous_key) >> (3 * level + 3) != 0
    tl.store(is_first + level * leaf_count + leaf, differs.to(tl.int32), in_range)


@define_kernel(values=["row_count", "parent_count", "leaf_count", "level", "first_rank"])
def _link_parents(
    parent_keys: tl.tensor,
    parent_leaves: tl.tensor,
    down: tl.tensor,
    down_masks: tl.tensor,
    parents: tl.tensor,
    up: tl.tensor,
    up_masks: tl.tensor,
    keys: tl.tensor,
    leaves: tl.tensor,
    ranks: tl.tensor,
    row_count: tl.tensor,
    parent_count: tl.tensor,
    leaf_count: tl.tensor,
    level: tl.tensor,
    first_rank: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Build the tables between a level and its parents. `leaves` has each voxel's first leaf."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_range = row < row_count
    key = tl.load(keys + row, in_range, 0)
    leaf = tl.load(leaves + row, in_range, 0)
    parent = tl.load(ranks + level.to(tl.int64) * leaf_count + leaf, in_range, 0) - first_rank
    octant = (key & 7).to(tl.int32)
    tl.store(parents + row, parent, in_range)
    tl.store(up_masks + row, tl.full((BLOCK_ROWS,), 1, tl.int32) << octant, in_range)

    # Siblings are consecutive rows in octant order. The first writes their parent's entries.
    previous_key = tl.load(keys + row - 1, in_range & (row > 0), -1)
    is_first_child = in_range & (previous_key >> 3 != key >> 3)
    child = row
    child_mask = tl.zeros((BLOCK_ROWS,), tl.int32)
    for offset in tl.static_range(8):
        up_entry = tl.where(octant == offset, parent, -1)
        tl.store(up + offset * row_count.to(tl.int64) + row, up_entry, in_range)
        child_key = tl.load(keys + child, is_first_child & (child < row_count), -1)
        exists = child_key == (key >> 3 << 3) + offset
        down_entry = tl.where(exists, child, -1)
        tl.store(down + offset * parent_count.to(tl.int64) + parent, down_entry, is_first_child)
        child_mask |= exists.to(tl.int32) << offset
        child += exists.to(tl.int32)
    tl.store(parent_keys + parent, key >> 3, is_first_child)
    tl.store(parent_leaves + parent, leaf, is_first_child)
    tl.store(down_masks + parent, child_mask, is_first_child)


def refine_neighbours(
    keys: Tensor, families: tuple[Tensor, Tensor], coarse: Tensor, steps: Tensor, last: bool
) -> tuple[Tensor, MaskedPlan]:
    """Return a level's (27, rows) neighbour table and its plan. See `reference`."""
    row_count = keys.shape[0]
    table = coarse.new_empty(27, row_count)
    masks = coarse.new_empty(row_count)
    _find_neighbours.launch(
        (count_blocks(row_count, BLOCK_ROWS), 1, 1),
        (table, masks),
        (keys, *families, coarse, steps),
        (row_count, coarse.shape[1]),
        (BLOCK_ROWS,),
    )
    return table, make_masked_plan(table, masks)


@define_kernel(values=["row_count", "parent_count"])
def _find_neighbours(
    table: tl.tensor,
    masks: tl.tensor,
    keys: tl.tensor,
    parents: tl.tensor,
    children: tl.tensor,
    parent_table: tl.tensor,
    steps: tl.tensor,
    row_count: tl.tensor,
    parent_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_range = row < row_count
    octant = tl.load(keys + row, in_range, 0) & 7
    parent = tl.load(parents + row, in_range, 0)
    mask = tl.zeros((BLOCK_ROWS,), tl.int32)
    for offset in range(27):
        parent_offset = tl.load(steps + 8 * offset + octant)
        neighbour_octant = tl.load(steps + 8 * (27 + offset) + octant)
        entry = parent_table + parent_offset * parent_count + parent
        neighbour_parent = tl.load(entry, in_range, -1)
        entry = children + neighbour_octant * parent_count + neighbour_parent
        neighbour = tl.load(entry, neighbour_parent >= 0, -1)
        tl.store(table + offset * row_count.to(tl.int64) + row, neighbour, in_range)
        mask |= (neighbour >= 0).to(tl.int32) << offset
    tl.store(masks + row, mask, in_range)
