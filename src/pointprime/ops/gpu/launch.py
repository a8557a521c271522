"""Launches Triton kernels with little work on the host.

On a batch of one or two scans most kernels finish in a few microseconds, so the time of a step is
the time that Python takes to launch them.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

ALIGNMENT = 16  # bytes; Triton compiles another variant for a pointer that is not a multiple


def count_blocks(size: int, block_size: int) -> int:
    """Divide and round up. `triton.cdiv` does the same, but takes microseconds on the host."""
    return (size + block_size - 1) // block_size


class Kernel:
    """A Triton kernel whose parameters are outputs, inputs, values and constants, in that order.

    The constants and the tensors' dtypes alone determine the compiled variant, so that a self-test
    with the same constants runs the same machine code as any later launch.
    """

    def __init__(self, function: Any, enable_fp_fusion: bool) -> None:
        self._function = function
        self._enable_fp_fusion = enable_fp_fusion
        self._variants: dict[tuple[Any, ...], Any] = {}

    def launch(
        self,
        grid: tuple[int, int, int],
        outputs: tuple[Tensor, ...],
        inputs: tuple[Tensor, ...],
        values: tuple[float, ...],
        constants: tuple[Any, ...],
        num_warps: int = 4,
        num_stages: int = 1,
    ) -> None:
        """Launch on the current stream. Inputs that are strided or misaligned are copied first."""
        tensors = [*outputs]
        for tensor in inputs:
            if tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous():
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            tensors.append(tensor)
        dtypes = [tensor.dtype for tensor in tensors]
        key = outputs[0].get_device(), constants, num_warps, num_stages, *dtypes
        variant = self._variants.get(key)
        if variant is not None:
            variant[grid](*tensors, *values, *constants)
            return
        # Triton's own dispatch compiles and returns the variant. Its interpreter returns None.
        self._variants[key] = self._function[grid](
            *tensors,
            *values,
            *constants,
            num_warps=num_warps,
            num_stages=num_stages,
            enable_fp_fusion=self._enable_fp_fusion,
        )


def define_kernel(
    values: list[str], unaligned: list[str] | None = None, enable_fp_fusion: bool = True
) -> Callable[[Callable[..., None]], Kernel]:
    """Return a decorator that makes a `Kernel` of a Triton function.

    `values` names the scalars that vary between launches of one variant, such as row counts.
    `unaligned` names the outputs that the caller did not allocate, and so may have any address.
    """

    def decorate(function: Callable[..., None]) -> Kernel:
        jit = triton.jit(do_not_specialize=values, do_not_specialize_on_alignment=unaligned)
        return Kernel(jit(function), enable_fp_fusion)

    return decorate
