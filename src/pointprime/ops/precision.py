"""The mixed-precision policy.

A convolution that follows a batch norm may compute its products in a 16-bit type. Accumulation,
and every other operation, is in float32, in training and in prediction.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from pointprime.ops.cpu.simd import HAS_FAST_BFLOAT16

_matmul_dtype: ContextVar[torch.dtype] = ContextVar("matmul_dtype", default=torch.float32)


def fastest_type(device: torch.device) -> torch.dtype:
    """Return the fastest type for products on `device` that has the range of float32."""
    if device.type == "cuda":
        supports_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        supports_bfloat16 = device.type == "cpu" and HAS_FAST_BFLOAT16
    return torch.bfloat16 if supports_bfloat16 else torch.float32


@contextmanager
def products_in(dtype: torch.dtype) -> Iterator[None]:
    """Compute the products of convolutions in `dtype` within the block.

    Unlike `torch.autocast`, this does not affect losses or coordinates.
    """
    token = _matmul_dtype.set(dtype)
    try:
        yield
    finally:
        _matmul_dtype.reset(token)


def get_matmul_dtype() -> torch.dtype:
    """Return the current type for products: that of CUDA autocast if it is on, or else ours."""
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    return _matmul_dtype.get()


def disable_autocast(tensor: torch.Tensor) -> torch.autocast:
    """Return a context that disables autocast on the device of `tensor`.

    16 bits are too few for coordinates and for statistical moments.
    """
    return torch.autocast(tensor.device.type, enabled=False)
