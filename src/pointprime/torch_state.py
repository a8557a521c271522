"""Isolation from the global torch state of the program that calls the library."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_dtype_lock = threading.Lock()
_previous_dtypes: list[torch.dtype] = []  # one for each active block; the first is the caller's


@contextmanager
def _use_default_float32() -> Iterator[None]:
    """The default dtype is shared by all threads, so the last block to end restores it."""
    with _dtype_lock:
        _previous_dtypes.append(torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        with _dtype_lock:
            torch.set_default_dtype(_previous_dtypes.pop())


@contextmanager
def use_default_torch_state() -> Iterator[None]:
    """Enable gradients, disable autocast, and create float32 CPU tensors within the block."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_use_default_float32())
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # a device context slows every torch call
            stack.enter_context(torch.device("cpu"))
        yield
