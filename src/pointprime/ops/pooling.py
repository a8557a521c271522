"""Grouping and max pooling for PointNet++'s set abstraction, without dense grouped tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pointprime.ops.backend import get_primitives
from pointprime.ops.conv import build_identity_map
from pointprime.ops.norm import NormReLU
from pointprime.ops.sampling import Balls


def group_relative(point_values: Tensor, centre_values: Tensor, balls: Balls) -> Tensor:
    """Return (rows, channels): each neighbour's values minus those of its ball's centre.

    Args:
        point_values: (points, channels).
        centre_values: (balls, channels).
        balls: The neighbours of each centre.
    """
    return _GroupRelative.apply(point_values, centre_values, balls)


def max_pool_balls(x: Tensor, weight: Tensor, norm: NormReLU, balls: Balls) -> Tensor:
    """Return (balls, out): the maximum of `norm(x @ weight)` over the rows of each ball.

    `x @ weight` is the network's widest tensor, and is never stored. `norm` is monotonic in each
    channel, so it is applied after the maximum, and its statistics follow from the moments of `x`.

    Args:
        x: (rows, in), one row for each neighbour in `balls`.
        weight: (in, out).
        norm: A layer of `out` channels. In training, its running statistics are updated.
        balls: The neighbours of each centre.
    """
    signs = torch.where(norm.weight < 0, -1, 1)  # a negative scale selects the minimum
    maxima, x_sums, x_gram = _LinearMaxPool.apply(x, weight * signs, balls, norm.training)
    if norm.training:
        sample_count = len(maxima) * balls.max_neighbours
        x_mean = x_sums / sample_count
        x_covariance = x_gram / sample_count - x_mean.outer(x_mean)
        mean = x_mean @ weight
        variance = ((x_covariance @ weight) * weight).sum(0).clamp(min=0)
        unbiased_variance = variance.detach() * (sample_count / (sample_count - 1))
        norm.running_mean.lerp_(mean.detach(), norm.momentum)
        norm.running_var.lerp_(unbiased_variance, norm.momentum)
    else:
        mean = norm.running_mean
        variance = norm.running_var
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.addcmul(norm.bias - mean * scale, maxima, signs * scale).relu_()


class _GroupRelative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, point_values: Tensor, centre_values: Tensor, balls: Balls) -> Tensor:
        ctx.balls = balls
        ctx.point_count = len(point_values)
        ctx.ball_count = len(centre_values)
        backend = get_primitives(point_values)
        return backend.subtract_centres(
            point_values, centre_values, balls.point_indices, balls.ball_indices
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        backend = get_primitives(gradient)
        point_sums = backend.scatter_sum(gradient, ctx.balls.point_indices, ctx.point_count)
        ball_sums = backend.scatter_sum(gradient, ctx.balls.ball_indices, ctx.ball_count)
        return point_sums, -ball_sums, None


class _LinearMaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, balls: Balls, with_moments: bool) -> Any:
        """Return each ball's maximum of `x @ weight` and, if `with_moments`, `x.sum(0)` and
        `x.T @ x`, in which the balls' padding is counted."""
        x = x.contiguous()
        weight = weight.contiguous()
        backend = get_primitives(x)
        maxima, argmax = backend.max_pool_forward(x, weight, balls.starts, balls.max_neighbours)
        ctx.save_for_backward(x, weight, argmax)
        ctx.balls = balls
        if not with_moments:
            return maxima, None, None
        first_rows = balls.starts[:-1]
        padding = x[first_rows].T * (balls.multiplicities[first_rows] - 1)
        # x.T @ x is the weight gradient of a linear layer whose output gradient is x.
        dummy_weight = x.new_empty(1, x.shape[1], x.shape[1])
        _, gram = build_identity_map(x).compute_gradients(
            x, x, dummy_weight, needs_x_gradient=False
        )
        return maxima, x.sum(0) + padding.sum(1), gram[0] + padding @ x[first_rows]

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, maxima_gradient: Tensor, sums_gradient: Tensor | None, gram_gradient: Any
    ) -> Any:
        x, weight, argmax = ctx.saved_tensors
        backend = get_primitives(x)
        if sums_gradient is None:
            x_gradient = torch.zeros_like(x)
            sums_gradient = x.new_zeros(x.shape[1])
        else:
            symmetric_gradient = gram_gradient + gram_gradient.T
            x_gradient = backend.conv_forward(
                x, symmetric_gradient[None], build_identity_map(x).plan
            )
        x_gradient, weight_gradient = backend.max_pool_backward(
            x_gradient,
            sums_gradient,
            ctx.balls.multiplicities,
            maxima_gradient,
            argmax,
            x,
            weight,
            ctx.balls.starts,
        )
        return x_gradient, weight_gradient, None, None
