"""A caching allocator for the kernels' buffers.

The system allocator unmaps a large buffer when it is freed, and the page faults of mapping it again
cost a fifth of a training step. These buffers come from slabs that stay mapped, on huge pages where
NumPy obtains them.
"""

import ctypes
import threading
import weakref
from bisect import bisect
from collections import deque
from math import prod
from typing import Any

import numpy as np
from numpy import ndarray

from pointprime.ops.cpu.arithmetic import round_up

SLAB_BYTES = 128 << 20
RETAINED_SLAB_COUNT = 4  # beyond this many, an unused slab is returned to the system
MAX_POOLED_BYTES = SLAB_BYTES // 2  # a larger buffer is allocated by itself
CACHE_LINE_BYTES = 64
_ITEM_SIZES: dict[type, int] = {np.int16: 2, np.uint16: 2, np.int32: 4, np.float32: 4, np.int64: 8}


class _Slab:
    """A cache-aligned block of memory, with a first-fit free list."""

    def __init__(self, byte_count: int = SLAB_BYTES) -> None:
        memory = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
        alignment_offset = -memory.ctypes.data % CACHE_LINE_BYTES
        # If this were an array, NumPy would make it the `base` of any view of a buffer, and the
        # view would not keep the buffer itself alive.
        self.memory: Any = (ctypes.c_char * byte_count).from_buffer(memory.data, alignment_offset)
        self.free_ranges = [(0, byte_count)]  # (start, stop), sorted

    def reserve_range(self, byte_count: int) -> int | None:
        """Return the offset of `byte_count` newly reserved bytes, or None if they do not fit."""
        for index, (start, stop) in enumerate(self.free_ranges):
            if stop - start > byte_count:
                self.free_ranges[index] = start + byte_count, stop
                return start
            if stop - start == byte_count:
                del self.free_ranges[index]
                return start
        return None

    def release_range(self, start: int, stop: int) -> None:
        """Add a byte range to the free list, merged with the free ranges next to it."""
        index = bisect(self.free_ranges, (start, stop))
        if index < len(self.free_ranges) and self.free_ranges[index][0] == stop:
            stop = self.free_ranges.pop(index)[1]
        if index and self.free_ranges[index - 1][1] == start:
            index -= 1
            start = self.free_ranges.pop(index)[0]
        self.free_ranges.insert(index, (start, stop))


class _Allocation(weakref.ref):
    """A weak reference to a buffer, which records its slab and its byte range."""

    __slots__ = ("location",)
    location: tuple[_Slab, int, int]


_slabs: list[_Slab] = []
_allocations: dict[int, _Allocation] = {}  # by id, because a reference to an array is unhashable
_lock = threading.Lock()
# A buffer may be collected on any thread, even while that thread holds the lock. Its callback
# therefore only queues it, and the next allocation releases its range.
_pending_releases: deque[_Allocation] = deque()


def _release_pending() -> None:
    while _pending_releases:
        slab, start, stop = _allocations.pop(id(_pending_releases.popleft())).location
        slab.release_range(start, stop)
        if len(_slabs) > RETAINED_SLAB_COUNT and slab.free_ranges == [(0, SLAB_BYTES)]:
            _slabs.remove(slab)


def _reserve_bytes(byte_count: int) -> tuple[_Slab, int]:
    for slab in _slabs:
        start = slab.reserve_range(byte_count)
        if start is not None:
            return slab, start
    _slabs.append(_Slab())
    return _reserve_bytes(byte_count)


def allocate_array(*shape: int, dtype: type[np.generic] = np.float32) -> ndarray:
    """Return an uninitialised, cache-aligned array, whose memory is reused once it is collected.

    It returns an array and not a tensor, because a tensor takes longer to create.
    """
    byte_count = round_up(prod(shape) * _ITEM_SIZES[dtype], CACHE_LINE_BYTES)
    if not byte_count:
        return np.empty(shape, dtype)
    if byte_count > MAX_POOLED_BYTES:
        return ndarray(shape, dtype, _Slab(byte_count).memory)
    with _lock:
        _release_pending()
        slab, start = _reserve_bytes(byte_count)
    array: ndarray = ndarray(shape, dtype, slab.memory, start)
    allocation = _Allocation(array, _pending_releases.append)
    allocation.location = slab, start, start + byte_count
    _allocations[id(allocation)] = allocation
    return array
