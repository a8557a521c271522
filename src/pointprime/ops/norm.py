"""Concatenation, batch norm and ReLU, fused into one layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pointprime.ops.backend import get_primitives
from pointprime.ops.conv import KernelMap
from pointprime.ops.precision import get_matmul_dtype
from pointprime.ops.reference import NormArguments


class NormReLU(nn.Module):
    """Computes `relu(batch_norm(cat(parts, 1)))` without the intermediate tensors.

    The arguments are those of `nn.BatchNorm1d`. A batch of fewer than two rows has no variance, so
    it is normalised by the running statistics.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.eps = eps
        self.momentum = momentum
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(
        self,
        *parts: Tensor,
        copies: Tensor | None = None,
        fused_conv: tuple[Tensor, KernelMap] | None = None,
        inplace: bool = False,
    ) -> Tensor:
        """Return the (rows, channels) output, or its convolution if `fused_conv` is given.

        Args:
            parts: (rows, part channels) tensors, whose channels add up to the layer's.
            copies: (rows,) how many identical rows each row counts as in the batch statistics.
            fused_conv: The weight and kernel map of a convolution to apply to the output, in the
                same autograd node. Its products may be computed in 16 bits.
            inplace: Allow `parts` to be overwritten when gradients are disabled.
        """
        weight = self.weight
        shapes = [part.shape for part in parts]
        row_count = shapes[0][0]
        channels = weight.shape[0]
        rows_match = all(shape[0] == row_count for shape in shapes)
        if not rows_match or sum(shape[1] for shape in shapes) != channels:
            raise ValueError(
                f"Expected parts with equal row counts and {channels} channels in total, "
                f"got shapes {shapes}."
            )
        parts = tuple(part.to(weight.dtype).contiguous() for part in parts)
        norm = NormArguments(
            weight,
            self.bias,
            self.running_mean,
            self.running_var,
            self.momentum,
            self.eps,
            self._count_samples(row_count, copies),
            copies,
            get_matmul_dtype() if fused_conv else torch.float32,
        )
        conv_weight = None
        kernel_map = None
        if fused_conv:
            conv_weight, kernel_map = fused_conv
            kernel_map = kernel_map.prepare_for((row_count, channels), conv_weight)
        if torch.is_grad_enabled():
            return _NormReLU.apply(norm, kernel_map, conv_weight, weight, norm.bias, *parts)
        y, _ = get_primitives(weight).norm_relu_forward(parts, norm, inplace)
        return kernel_map.ops.conv_forward(y, conv_weight, kernel_map.plan) if kernel_map else y

    def _count_samples(self, row_count: int, copies: Tensor | None) -> float:
        """Return the sample count of the batch statistics, or 0 to use the running statistics."""
        if not self.training:
            return 0.0
        sample_count = float(row_count if copies is None else copies.sum())
        return sample_count if sample_count > 1 else 0.0


class _NormReLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        norm: NormArguments,
        kernel_map: KernelMap | None,
        conv_weight: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        *parts: Tensor,
    ) -> Tensor:
        """`weight` and `bias` repeat those of `norm`, as autograd tracks only tensor arguments."""
        ctx.backend = get_primitives(weight)
        y, ctx.affine = ctx.backend.norm_relu_forward(parts, norm, False)
        ctx.save_for_backward(y if kernel_map else None, conv_weight, *parts)
        ctx.norm = norm
        ctx.kernel_map = kernel_map
        return kernel_map.ops.conv_forward(y, conv_weight, kernel_map.plan) if kernel_map else y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        y, conv_weight, *parts = ctx.saved_tensors
        has_conv = ctx.kernel_map is not None
        conv_weight_gradient = None
        if has_conv:
            gradient, conv_weight_gradient = ctx.kernel_map.compute_gradients(
                gradient, y, conv_weight, needs_x_gradient=True
            )
        # After a convolution, `gradient` is a new tensor, so it may be overwritten.
        gradients = ctx.backend.norm_relu_backward(
            gradient.contiguous(), tuple(parts), ctx.affine, ctx.norm, has_conv
        )
        return None, None, conv_weight_gradient, *gradients
