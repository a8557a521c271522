"""Sparse convolution and its gradients, over a kernel map from input rows to output rows."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pointprime.ops.backend import get_primitives
from pointprime.ops.precision import disable_autocast


@dataclass(frozen=True)
class KernelMap:
    """The (input row, output row) pairs of each kernel offset, in one backend's format.

    Attributes:
        ops: The backend, a module of primitives, that built the plans.
        offsets: The number of kernel offsets.
        plan: The pairs from input rows to output rows.
        reverse: The pairs from output rows to input rows. It is None for a submanifold map, whose
            reverse is `plan` with the offsets mirrored.
    """

    ops: ModuleType
    offsets: int
    plan: Any
    reverse: Any = None

    def transpose_map(self) -> "KernelMap":
        """Return the map of the transposed convolution. The map must have a `reverse`."""
        return KernelMap(self.ops, self.offsets, self.reverse, self.plan)

    def to_backend(self, backend: ModuleType) -> "KernelMap":
        """Return this map in the format of `backend`, as float64 features on the CPU need."""
        if backend is self.ops:
            return self
        plan = backend.build_plan(self.plan.to_table())
        reverse = None if self.reverse is None else backend.build_plan(self.reverse.to_table())
        return KernelMap(backend, self.offsets, plan, reverse)

    def prepare_for(self, input_shape: tuple[int, ...], weight: Tensor) -> "KernelMap":
        """Check the shapes, as the kernels check no bounds, and return the map for `weight`.

        Args:
            input_shape: (input rows, in channels).
            weight: (offsets, in channels, out channels). Its device and type select the backend.
        """
        offset_count, in_channels, _ = weight.shape
        expected_shape = (self.reverse or self.plan).rows, in_channels
        if input_shape != expected_shape or offset_count != self.offsets:
            raise ValueError(
                f"Expected features of shape {expected_shape} and {self.offsets} kernel offsets, "
                f"got {tuple(input_shape)} and {offset_count}."
            )
        return self.to_backend(get_primitives(weight))

    def compute_gradients(
        self, y_gradient: Tensor, x: Tensor, weight: Tensor, needs_x_gradient: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Return the gradient of `x`, or None unless `needs_x_gradient`, and that of `weight`.

        Args:
            y_gradient: (output rows, out channels).
            x: (input rows, in channels).
            weight: (offsets, in channels, out channels).
            needs_x_gradient: Whether to compute the first result.
        """
        mirror = self.reverse is None
        reverse = self.plan if mirror else self.reverse
        return self.ops.conv_backward(y_gradient, x, weight, reverse, mirror, needs_x_gradient)


def sparse_conv(x: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    """Convolve (input rows, in) `x` with (offsets, in, out) `weight`, giving (output rows, out)."""
    return _SparseConv.apply(x.to(weight.dtype), weight, kernel_map.prepare_for(x.shape, weight))


def apply_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight` for (rows, in) `x` and (in, out) `weight`, in the type of `weight`.

    On the CPU, the convolution kernels are faster than BLAS for such tall, thin matrices.
    """
    x = x.to(weight.dtype)
    if x.is_cpu:
        return sparse_conv(x, weight[None], build_identity_map(x))
    with disable_autocast(x):
        return x @ weight


def build_identity_map(x: Tensor) -> KernelMap:
    """Return the one-offset kernel map that makes a convolution of `x` a linear layer."""
    backend = get_primitives(x)
    return KernelMap(backend, 1, backend.build_identity_plan(len(x), x.device))


class _SparseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernel_map = kernel_map
        return kernel_map.ops.conv_forward(x, weight, kernel_map.plan)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradients = ctx.kernel_map.compute_gradients(y_gradient, x, weight, ctx.needs_input_grad[0])
        return *gradients, None
