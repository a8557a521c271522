"""The CPU backend's plan: a neighbour table as lists of (input row, output row) pairs."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numba import njit, prange
from numpy import ndarray
from torch import Tensor

from pointprime.ops.cpu.arithmetic import ceil_divide
from pointprime.ops.cpu.launch import jit_kernel
from pointprime.ops.cpu.memory import allocate_array

# Long blocks waste less work on partial tiles, but a small level needs several blocks to run in
# parallel. The maximum is not a power of two, so that the offsets' lists use different cache sets.
MIN_BLOCK_SIZE = 32
MAX_BLOCK_SIZE = 496
TARGET_BLOCK_COUNT = 8


class BlockedPairs(NamedTuple):
    """For each block of output rows and each kernel offset, the pairs that have an input."""

    sources: ndarray  # (blocks, offsets, block size) input rows
    targets: ndarray  # (blocks, offsets, block size) output rows, relative to the block's first
    counts: ndarray  # (blocks, offsets) the length of each list
    rows: int  # the number of output rows

    @classmethod
    def allocate_empty(cls, offset_count: int, row_count: int) -> Self:
        """Return a plan for `row_count` output rows, whose lists are empty."""
        block_size = ceil_divide(row_count, TARGET_BLOCK_COUNT)
        block_size = min(MAX_BLOCK_SIZE, max(MIN_BLOCK_SIZE, block_size))
        shape = ceil_divide(row_count, block_size), offset_count, block_size
        sources = allocate_array(*shape, dtype=np.int32)
        targets = allocate_array(*shape, dtype=np.int16)
        return cls(sources, targets, np.zeros(shape[:2], np.int32), row_count)

    @property
    def arrays(self) -> tuple[ndarray, ndarray, ndarray]:
        """`sources`, `targets` and `counts`, in the order in which the kernels take them."""
        return self.sources, self.targets, self.counts

    def to_table(self) -> Tensor:
        """Return the (offsets, output rows) neighbour table of this plan."""
        _, offset_count, block_size = self.sources.shape
        table = np.full((offset_count, self.rows), -1, np.int32)
        filled = np.nonzero(np.arange(block_size) < self.counts[..., None])
        blocks, offsets, _ = filled
        table[offsets, blocks * block_size + self.targets[filled]] = self.sources[filled]
        return torch.from_numpy(table)


def build_plan(table: Tensor) -> BlockedPairs:
    """Convert an (offsets, output rows) neighbour table to a plan."""
    pairs = BlockedPairs.allocate_empty(*table.shape)
    _compact_table(table, *pairs.arrays)
    return pairs


def build_identity_plan(row_count: int, device: torch.device) -> BlockedPairs:
    """Return the plan with one offset, which pairs each of `row_count` rows with itself."""
    pairs = BlockedPairs.allocate_empty(1, row_count)
    _fill_identity(*pairs.arrays, row_count)
    return pairs


@jit_kernel
def _fill_identity(sources: ndarray, targets: ndarray, counts: ndarray, row_count: int) -> None:
    block_size = sources.shape[2]
    for block in range(len(counts)):
        counts[block, 0] = min(block_size, row_count - block * block_size)
        for i in range(block_size):
            sources[block, 0, i] = block * block_size + i
            targets[block, 0, i] = i


@njit
def append_pair(
    sources: ndarray, targets: ndarray, counts: ndarray, offset: int, source: int, target: int
) -> None:
    """Append a pair to the list of `offset`. The three arrays are those of one block."""
    index = np.uint64(offset)  # an unsigned index avoids Numba's check for a negative one
    count = np.uint64(counts[index])
    sources[index, count] = source
    targets[index, count] = target
    counts[index] = count + np.uint64(1)


@jit_kernel
def _compact_table(table: ndarray, sources: ndarray, targets: ndarray, counts: ndarray) -> None:
    block_size = sources.shape[2]
    for block in prange(len(counts)):
        block_sources = sources[block]
        block_targets = targets[block]
        block_counts = counts[block]
        for offset in range(len(table)):
            block_table = table[offset, block * block_size : (block + 1) * block_size]
            for target, source in enumerate(block_table):
                if source >= 0:
                    append_pair(block_sources, block_targets, block_counts, offset, source, target)
