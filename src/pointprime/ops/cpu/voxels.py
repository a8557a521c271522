"""Voxel keys and neighbour tables on the CPU. `pointprime.ops.reference` documents them.

Indices are cast to `uint64` in hot loops, which avoids Numba's check for a negative index.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray, uint64
from torch import Tensor, from_numpy

from pointprime.ops.cpu.launch import jit_kernel
from pointprime.ops.cpu.memory import allocate_array
from pointprime.ops.cpu.pairs import BlockedPairs, append_pair


class OctreeLinks(NamedTuple):
    """The links between the voxels of one level and their parents."""

    parents: ndarray  # (voxels,) the index of each voxel's parent
    first_children: ndarray  # the index of each parent's first child, then the voxel count
    child_masks: ndarray  # at parent + 1, a bit for each occupied octant; so parent -1 has none


def compute_voxel_cells(xyz: Tensor, voxel_size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (3, points) integer cells of (points, 3) `xyz`, and their (2, 3) min and max."""
    cells = allocate_array(3, len(xyz), dtype=np.int64)
    bounds = np.empty((2, 3), dtype=np.int64)
    _quantise_kernel(cells, bounds, xyz.detach().contiguous(), voxel_size)
    return from_numpy(cells), from_numpy(bounds)


@jit_kernel
def _quantise_kernel(cells: ndarray, bounds: ndarray, xyz: ndarray, voxel_size: ndarray) -> None:
    for axis in prange(3):
        low = 1 << 62
        high = -1 << 62
        for i in range(len(xyz)):
            cell = math.floor(xyz[i, axis] / voxel_size[axis])
            cells[axis, i] = cell
            low = min(low, cell)
            high = max(high, cell)
        bounds[0, axis] = low
        bounds[1, axis] = high


def compute_voxel_keys(
    cells: Tensor, cloud_indices: Tensor, origin: Tensor, strides: Tensor, depth: int
) -> Tensor:
    """Return the (points,) octree keys of (3, points) `cells`."""
    keys = allocate_array(len(cloud_indices), dtype=np.int64)
    _encode_keys_kernel(keys, cells, cloud_indices, origin, strides, depth)
    return from_numpy(keys)


@jit_kernel
def _encode_keys_kernel(
    keys: ndarray,
    cells: ndarray,
    cloud_indices: ndarray,
    origin: ndarray,
    strides: ndarray,
    depth: int,
) -> None:
    morton_bits = np.zeros(1 << depth, np.int64)  # bit i of the index goes to bit 3 i
    for value in range(1, len(morton_bits)):
        morton_bits[value] = (morton_bits[value >> 1] << 3) | (value & 1)
    fine_bits = len(morton_bits) - 1
    for i in prange(len(keys)):
        root = cloud_indices[i] * strides[3]
        morton_code = 0
        for axis in range(3):
            root += ((cells[axis, i] >> depth) - origin[axis]) * strides[axis]
            morton_code = (morton_code << 1) | morton_bits[cells[axis, i] & fine_bits]
        keys[i] = (root << (3 * depth)) | morton_code


def find_unique_keys(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorted unique keys, each key's index in them, and where each first occurs."""
    unique, inverse, first_indices = (allocate_array(len(keys), dtype=np.int64) for _ in range(3))
    count = _deduplicate_kernel(unique, inverse, first_indices, keys, _argsort_keys(keys))
    return from_numpy(unique[:count]), from_numpy(inverse), from_numpy(first_indices[:count])


def _argsort_keys(keys: Tensor) -> ndarray:
    """Return the indices that stably sort non-negative int64 `keys`."""
    index_bits = len(keys).bit_length()
    key_bits = int(keys.numpy().max(initial=0)).bit_length()
    if key_bits + index_bits >= 64:
        return keys.numpy().argsort(stable=True)
    # Sorting keys with their indices in the low bits is several times faster than argsort.
    order = allocate_array(len(keys), dtype=np.int64)
    torch.arange(len(keys), out=from_numpy(order)).add_(keys, alpha=1 << index_bits)
    order.sort()
    order &= (1 << index_bits) - 1
    return order


@jit_kernel
def _deduplicate_kernel(
    unique: ndarray, inverse: ndarray, first_indices: ndarray, keys: ndarray, order: ndarray
) -> int:
    count = 0
    previous_key = -1
    for i in order:
        key = keys[i]
        # Writing every key, and advancing only past a new one, avoids an unpredictable branch.
        unique[count] = key
        first_indices[count] = i
        count += key != previous_key
        inverse[i] = count - 1
        previous_key = key
    return count


def coarsen_levels(
    keys: Tensor, depth: int
) -> Iterator[tuple[Tensor, OctreeLinks, BlockedPairs, BlockedPairs]]:
    """Yield the keys, the links and the down and up plans of `depth` ever coarser levels."""
    for _ in range(depth):
        parent_keys = allocate_array(len(keys), dtype=np.int64)
        links = OctreeLinks(
            parents=np.empty(len(keys), np.int32),
            first_children=np.empty(len(keys) + 1, np.int32),
            child_masks=np.zeros(len(keys) + 1, np.uint8),
        )
        parent_count = _link_parents_kernel(parent_keys, *links, keys)
        links.first_children[parent_count] = len(keys)
        down = BlockedPairs.allocate_empty(8, parent_count)
        up = BlockedPairs.allocate_empty(8, len(keys))
        _fill_strided_pairs_kernel(
            *down.arrays, *up.arrays, keys, links.parents, links.first_children, parent_count
        )
        keys = from_numpy(parent_keys[:parent_count])
        yield keys, links, down, up


@jit_kernel
def _link_parents_kernel(
    parent_keys: ndarray,
    parents: ndarray,
    first_children: ndarray,
    child_masks: ndarray,
    keys: ndarray,
) -> int:
    parent_count = 0
    previous_key = -1
    for i, key in enumerate(keys):
        parent_key = key >> 3
        first_children[parent_count] = i
        parent_count += parent_key != previous_key
        parent_keys[parent_count - 1] = parent_key
        parents[i] = parent_count - 1
        child_masks[parent_count] |= 1 << (key & 7)
        previous_key = parent_key
    return parent_count


@jit_kernel
def _fill_strided_pairs_kernel(
    down_sources: ndarray,
    down_targets: ndarray,
    down_counts: ndarray,
    up_sources: ndarray,
    up_targets: ndarray,
    up_counts: ndarray,
    keys: ndarray,
    parents: ndarray,
    first_children: ndarray,
    parent_count: int,
) -> None:
    for block in prange(len(down_counts)):
        sources = down_sources[block]
        targets = down_targets[block]
        counts = down_counts[block]
        start = block * sources.shape[1]
        stop = min((block + 1) * sources.shape[1], parent_count)
        for i in range(first_children[start], first_children[stop]):
            append_pair(sources, targets, counts, keys[i] & 7, i, parents[i] - start)
    for block in prange(len(up_counts)):
        sources = up_sources[block]
        targets = up_targets[block]
        counts = up_counts[block]
        start = block * sources.shape[1]
        stop = min((block + 1) * sources.shape[1], len(keys))
        for i in range(start, stop):
            append_pair(sources, targets, counts, keys[i] & 7, parents[i], i - start)


def _build_occupancy_lookup() -> ndarray:
    """Return the (27, 256) occupancy bits that a neighbouring parent contributes.

    A parent's 2x2x2 children and their neighbours span 4x4x4 cells, whose occupancy is a 64-bit
    mask, with bit 16 x + 4 y + z for each cell. The table is indexed by the kernel offset to the
    neighbouring parent, and by that parent's child mask.
    """
    lookup = np.zeros((27, 256), uint64)
    for k, offset in enumerate(np.ndindex(3, 3, 3)):
        for octant, corner in enumerate(np.ndindex(2, 2, 2)):
            x, y, z = (2 * parent + child - 1 for parent, child in zip(offset, corner))
            if min(x, y, z) >= 0 and max(x, y, z) < 4:
                has_octant = ((np.arange(256) >> octant) & 1) == 1
                lookup[k, has_octant] |= uint64(1 << (16 * x + 4 * y + z))
    return lookup


_OCCUPANCY_LOOKUP = _build_occupancy_lookup()
_KERNEL_MASK = uint64(sum(1 << (16 * x + 4 * y + z) for x, y, z in np.ndindex(3, 3, 3)))
_BIT_TO_OFFSET = np.array([9 * x + 3 * y + z for x, y, z in np.ndindex(4, 4, 4)], np.uint8)
_POPCOUNT = np.bitwise_count(np.arange(256))


def refine_neighbours(
    keys: Tensor, octree_links: OctreeLinks, parent_table: Tensor, lookup: Tensor, is_finest: bool
) -> tuple[Tensor, BlockedPairs]:
    """Return a level's (27, voxels) neighbour table, empty if `is_finest`, and its plan."""
    table = allocate_array(0 if is_finest else 27, len(keys), dtype=np.int32)
    pairs = BlockedPairs.allocate_empty(27, len(keys))
    _refine_kernel(
        table, *pairs.arrays, keys, *octree_links, parent_table, lookup, _OCCUPANCY_LOOKUP
    )
    return from_numpy(table), pairs


@jit_kernel
def _refine_kernel(
    table: ndarray,
    sources: ndarray,
    targets: ndarray,
    counts: ndarray,
    keys: ndarray,
    parents: ndarray,
    first_children: ndarray,
    child_masks: ndarray,
    parent_table: ndarray,
    lookup: ndarray,
    occupancy_lookup: ndarray,
) -> None:
    """About 75% of neighbours are absent, so occupancy masks select the ones to look up."""
    block_size = sources.shape[2]
    for block in prange(len(counts)):
        block_sources = sources[block]
        block_targets = targets[block]
        block_counts = counts[block]
        start = block * block_size
        stop = min((block + 1) * block_size, len(keys))

        first_parent = parents[start]
        occupancy = np.zeros(parents[stop - 1] + 1 - first_parent, uint64)
        for k in range(27):
            neighbour_parents = parent_table[k, first_parent:]
            for i in range(len(occupancy)):
                occupancy[i] |= occupancy_lookup[k, child_masks[uint64(neighbour_parents[i] + 1)]]

        for i in range(start, stop):
            parent = uint64(parents[uint64(i)])
            octant = keys[uint64(i)] & 7
            shift = 16 * (octant >> 2) + 4 * ((octant >> 1) & 1) + (octant & 1)
            mask = (occupancy[parent - uint64(first_parent)] >> uint64(shift)) & _KERNEL_MASK
            while mask:
                offset = _BIT_TO_OFFSET[uint64(trailing_zeros(mask))]
                neighbour_parent = parent_table[uint64(lookup[0, offset, uint64(octant)]), parent]
                lower_octants = (1 << lookup[1, offset, uint64(octant)]) - 1
                earlier_siblings = child_masks[uint64(neighbour_parent + 1)] & lower_octants
                row = first_children[uint64(neighbour_parent)] + _POPCOUNT[uint64(earlier_siblings)]
                append_pair(block_sources, block_targets, block_counts, offset, row, i - start)
                mask &= mask - uint64(1)

        for k in range(len(table)):
            rows = table[k, start:stop]
            for i in range(len(rows)):
                rows[i] = -1
            for i in range(block_counts[k]):
                rows[uint64(block_targets[k, i])] = block_sources[k, i]
