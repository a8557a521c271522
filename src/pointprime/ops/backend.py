"""Chooses the primitives for a tensor's device."""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from pointprime.ops import cpu, reference, selftest


def get_primitives(tensor: Tensor) -> ModuleType:
    """Return the module of primitives for this tensor. `reference` documents them."""
    if tensor.is_floating_point() and tensor.dtype != torch.float32:
        return reference
    # Triton launches its kernels on the current device only.
    if tensor.is_cuda and tensor.get_device() == torch.cuda.current_device():
        return load_gpu_primitives(tensor.device)
    return cpu if tensor.is_cpu else reference


@cache
def load_gpu_primitives(device: torch.device) -> ModuleType:
    """Return the Triton primitives if they work on `device`, and otherwise warn and use torch's.

    Triton is optional and slow to import, and it needs a C compiler at its first launch.
    """
    try:
        from pointprime.ops import gpu
    except Exception as error:  # a missing or mismatched Triton raises more than ImportError
        selftest.warn_of_fallback(device, error)
        return reference
    return gpu if gpu.supports_device(device) else reference
