"""The GPU primitives, each guarded by a self-test of the kernel variants that it will launch.

The arguments of a check are everything that selects a variant, so each check runs once per layer
shape and process. If it fails, that layer runs in plain torch, and the others are not affected.
"""

import torch
from torch import Tensor

from pointprime.ops import reference, selftest
from pointprime.ops.gpu import conv, norm, plans, sampling, tables, tiles
from pointprime.ops.gpu.plans import MaskedPlan


def supports_device(device: torch.device) -> bool:
    """Return whether the kernels that build tables and plans pass their self-tests on `device`."""
    checks = (selftest.check_tables, tables), (selftest.check_plans, plans)
    return all(selftest.run_check(check, ops, device) for check, ops in checks)


def conv_forward(x: Tensor, weight: Tensor, plan: MaskedPlan) -> Tensor:
    """See `reference.conv_forward`."""
    variant = weight.shape, x.dtype, tiles.get_precision(x.dtype) == "tf32", plans
    if selftest.run_check(selftest.check_convolution, conv, x.device, *variant):
        return conv.conv_forward(x, weight, plan)
    return reference.conv_forward(x.float(), weight, reference.build_plan(plan.to_table()))


def conv_backward(
    y_gradient: Tensor, x: Tensor, weight: Tensor, reverse: MaskedPlan, mirror: bool, of_x: bool
) -> tuple[Tensor | None, Tensor]:
    """See `reference.conv_backward`."""
    variant = weight.shape, x.dtype, tiles.get_precision(x.dtype) == "tf32", plans, of_x
    if selftest.run_check(selftest.check_convolution_gradients, conv, x.device, *variant):
        return conv.conv_backward(y_gradient, x, weight, reverse, mirror, of_x)
    pairs = reference.build_plan(reverse.to_table())
    return reference.conv_backward(y_gradient, x.float(), weight, pairs, mirror, of_x)


def _describe_norm(
    parts: tuple[Tensor, ...], layer: reference.NormArguments
) -> tuple[tuple[int, ...], bool, bool]:
    widths = tuple(x.shape[1] for x in parts)
    return widths, bool(layer.population), layer.copies is not None


def norm_relu_forward(
    parts: tuple[Tensor, ...], layer: reference.NormArguments, reuse: bool
) -> tuple[Tensor, Tensor]:
    """See `reference.norm_relu_forward`."""
    variant = *_describe_norm(parts, layer), layer.dtype
    passed = selftest.run_check(selftest.check_norm, norm, layer.weight.device, *variant)
    return (norm if passed else reference).norm_relu_forward(parts, layer, reuse)


def norm_relu_backward(
    y_gradient: Tensor,
    parts: tuple[Tensor, ...],
    affine: Tensor,
    layer: reference.NormArguments,
    reuse: bool,
) -> tuple[Tensor, ...]:
    """See `reference.norm_relu_backward`."""
    variant = _describe_norm(parts, layer)
    passed = selftest.run_check(selftest.check_norm_gradients, norm, affine.device, *variant)
    ops = norm if passed else reference
    return ops.norm_relu_backward(y_gradient, parts, affine, layer, reuse)


def sample_farthest_points(xyz: Tensor, starts: Tensor, count: int) -> Tensor:
    """See `reference.sample_farthest_points`."""
    passed = selftest.run_check(selftest.check_farthest_points, sampling, xyz.device)
    return (sampling if passed else reference).sample_farthest_points(xyz, starts, count)


def ball_query(
    xyz: Tensor, starts: Tensor, centres: Tensor, square: float, slots: int
) -> tuple[Tensor, Tensor]:
    """See `reference.ball_query`."""
    passed = selftest.run_check(selftest.check_ball_query, sampling, xyz.device)
    return (sampling if passed else reference).ball_query(xyz, starts, centres, square, slots)
