"""Compile Numba kernels, and call them on torch tensors."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import numba
import torch
from numpy import ndarray
from torch import Tensor

from pointprime.jit import compile_cached
from pointprime.ops.cpu.simd import LANES

_thread_state = threading.local()  # Numba keeps a thread count for each calling thread


def get_thread_count() -> int:
    """Return the kernels' thread count, which follows torch's. No result depends on it."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def _synchronise_thread_count() -> None:
    """Give Numba torch's thread count, if that has changed since this thread's last call."""
    torch_thread_count = torch.get_num_threads()
    if getattr(_thread_state, "torch_thread_count", None) == torch_thread_count:
        return
    _thread_state.torch_thread_count = torch_thread_count
    numba.set_num_threads(get_thread_count())
    # Starting Numba's pool resets the OpenMP setting that it shares with torch.
    torch.set_num_threads(torch_thread_count)


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with Numba, cache it on disk, and pass it tensors as NumPy arrays.

    The kernel is multithreaded if it uses `prange`. Its tensors must be contiguous. If any requires
    a gradient, call the kernel with gradients disabled.
    """
    parallel = "prange" in function.__code__.co_names
    compiled = compile_cached(function, nogil=True, parallel=parallel, error_model="numpy")

    @wraps(function)
    def launch_kernel(*arguments: Any) -> Any:
        if parallel:
            _synchronise_thread_count()
        arrays = [value.numpy() if isinstance(value, Tensor) else value for value in arguments]
        return compiled(*arrays)

    return launch_kernel


def pad_to_lanes(tensor: Tensor) -> Tensor:
    """Return `tensor`, contiguous, with its last axis zero-padded to a multiple of `LANES`."""
    padding = -tensor.shape[-1] % LANES
    if padding:
        tensor = torch.nn.functional.pad(tensor, (0, padding))
    return tensor.contiguous()


def strip_padding(array: ndarray, width: int) -> Tensor:
    """Return a tensor that views the first `width` items of the last axis of `array`."""
    return torch.from_numpy(array if array.shape[-1] == width else array[..., :width])
