"""Checks a device's kernels against the reference, on small random inputs.

Each check takes a module of primitives, a device, and whatever selects a variant of its kernels.
The expected values are computed on the CPU, and torch's global random state is not used.
"""

import logging
from collections.abc import Callable, Hashable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pointprime.ops import reference

log = logging.getLogger(__name__)

ROW_COUNT = 300  # several tiles, the last one partial
TOLERANCE = 1e-4  # relative to the norm of a result
ROUNDING_TOLERANCE = 1e-2  # the same, where a kernel rounds to 16 bits or to TF32


@cache
def run_check(
    check: Callable[..., None], ops: ModuleType, device: torch.device, *variant: Hashable
) -> bool:
    """Return whether `check(ops, device, *variant)` passes. It runs once, and warns if it fails."""
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False), torch.device("cpu"):
            check(ops, device, *variant)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler, the driver and the kernel raise many types
        warn_of_fallback(device, error)
        return False
    return True


def warn_of_fallback(device: torch.device, error: Exception) -> None:
    """Log that `error` makes `device` use plain torch, once for each distinct message."""
    reason = (str(error).strip() or type(error).__name__).splitlines()[-1][:200].rstrip(".")
    _warn_once(
        f"A Triton kernel cannot be used on {device} ({reason}). "
        "Plain torch, which is slower, runs there instead."
    )


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _assert_close(name: str, actual: Any, expected: Any, tolerance: float = TOLERANCE) -> None:
    """Compare two sequences of tensors. Integers must be equal."""
    for result, truth in zip(actual, expected, strict=True):
        limit = tolerance * truth.norm() if truth.is_floating_point() else 0
        if result.shape != truth.shape or not (result.cpu() - truth).double().norm() <= limit:
            raise ArithmeticError(f"its {name} differ from those of plain torch")


def _move_tensors(values: Any, device: torch.device) -> list[Any]:
    return [x.to(device, copy=True) if isinstance(x, Tensor) else x for x in values]


def _make_generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _sample_normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _sample_table(generator: torch.Generator, offset_count: int, row_count: int) -> Tensor:
    """Half of the entries are -1, as are all those of the odd offsets in the first rows."""
    shape = offset_count, row_count
    table = torch.randint(-row_count, row_count, shape, generator=generator, dtype=torch.int32)
    table[1::2, : row_count // 2] = -1
    return table.clamp_(min=-1)


def check_tables(ops: ModuleType, device: torch.device) -> None:
    """Check `compute_voxel_keys`, `coarsen_levels` and `refine_neighbours`."""

    def build_tables(ops: ModuleType, device: torch.device) -> list[Tensor]:
        generator = _make_generator()
        cells = torch.randint(-6, 6, (3, ROW_COUNT), generator=generator)
        clouds = torch.arange(ROW_COUNT) // 200
        grid = torch.full([3], -2), torch.tensor([25, 5, 1, 125])
        keys = ops.compute_voxel_keys(*_move_tensors([cells, clouds, *grid], device), 2)
        sorted_keys = keys.unique()
        (parent_keys, families, down, up), coarsest = ops.coarsen_levels(sorted_keys, 2)
        # Look-ups need no geometry, so any parent table and any steps will do.
        parent_table = _sample_table(generator, 27, len(parent_keys))
        steps = torch.stack([torch.randint(n, (27, 8), generator=generator) for n in (27, 8)])
        lookup = _move_tensors([parent_table, steps], device)
        _, neighbours = ops.refine_neighbours(sorted_keys, families, *lookup, False)
        tables = [plan.to_table() for plan in (down, up, neighbours, *coarsest[2:])]
        return [keys, parent_keys, *tables]

    expected = build_tables(reference, torch.device("cpu"))
    _assert_close("neighbour tables", build_tables(ops, device), expected)


def _build_plans(plan_ops: ModuleType, table: Tensor) -> tuple[Any, Any]:
    """Return an unsorted and a sorted plan, as kernels treat the two differently."""
    plan = plan_ops.build_plan(table)
    return plan, plan_ops.sort_plan(plan)


def check_plans(ops: ModuleType, device: torch.device) -> None:
    """Check `plan` and `sort_plan`."""
    table = _sample_table(_make_generator(), 27, ROW_COUNT)
    masks = ((table >= 0) << torch.arange(27)[:, None]).sum(0)
    unsorted, ordered = _build_plans(ops, table.to(device))
    actual = unsorted.masks, ordered.masks, ordered.to_table()
    _assert_close("plans", actual, [masks, masks[ordered.order.cpu()], table])


def _sample_convolution(shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return a table, and float32 features, weights and gradients that `dtype` holds exactly."""
    generator = _make_generator()
    offset_count, in_channels, out_channels = shape
    shapes = (ROW_COUNT, in_channels), shape, (ROW_COUNT, out_channels)
    operands = [_sample_normal(generator, *size).to(dtype).float() for size in shapes]
    return _sample_table(generator, offset_count, ROW_COUNT), *operands


def check_convolution(
    ops: ModuleType,
    device: torch.device,
    shape: torch.Size,
    dtype: torch.dtype,
    allow_tf32: bool,
    plan_ops: ModuleType,
) -> None:
    """Check `conv_forward` for weights of `shape` (offsets, in, out) and features of `dtype`."""
    table, x, weight, _ = _sample_convolution(shape, dtype)
    expected = reference.conv_forward(x.double(), weight.double(), reference.build_plan(table))
    tolerance = ROUNDING_TOLERANCE if allow_tf32 else TOLERANCE
    for plan in _build_plans(plan_ops, table.to(device)):
        actual = ops.conv_forward(x.to(device, dtype), weight.to(device), plan)
        _assert_close("convolutions", [actual], [expected], tolerance)


def check_convolution_gradients(
    ops: ModuleType,
    device: torch.device,
    shape: torch.Size,
    dtype: torch.dtype,
    allow_tf32: bool,
    plan_ops: ModuleType,
    needs_x_gradient: bool,
) -> None:
    """Check `conv_backward`, with the parameters of `check_convolution`."""
    table, x, weight, y_gradient = _sample_convolution(shape, dtype)
    operands = y_gradient.double(), x.double(), weight.double()
    expected = reference.conv_backward(*operands, reference.build_plan(table), True, True)
    operands = y_gradient.to(device), x.to(device, dtype), weight.to(device)
    first = 0 if needs_x_gradient else 1
    tolerance = ROUNDING_TOLERANCE if allow_tf32 else TOLERANCE
    for plan in _build_plans(plan_ops, table.to(device)):
        actual = ops.conv_backward(*operands, plan, True, needs_x_gradient)
        _assert_close("convolution gradients", actual[first:], expected[first:], tolerance)


def _sample_norm(
    widths: tuple[int, ...], training: bool, has_copies: bool
) -> tuple[tuple[Tensor, ...], reference.NormArguments, Tensor]:
    """Return the parts, a layer, and a gradient of its output."""
    generator = _make_generator()
    parts = tuple(_sample_normal(generator, ROW_COUNT, width) + 1 for width in widths)
    weight, bias, mean, log_variance = _sample_normal(generator, 4, sum(widths))
    copies = torch.arange(ROW_COUNT, dtype=torch.float32) % 3 + 1 if has_copies else None
    population = float(ROW_COUNT if copies is None else copies.sum()) if training else 0.0
    layer = reference.NormArguments(
        weight, bias, mean, log_variance.exp(), 0.1, 1e-4, population, copies
    )
    return parts, layer, _sample_normal(generator, ROW_COUNT, sum(widths))


def check_norm(
    ops: ModuleType,
    device: torch.device,
    widths: tuple[int, ...],
    training: bool,
    has_copies: bool,
    dtype: torch.dtype,
) -> None:
    """Check `norm_relu_forward` for parts of these `widths` and an output of `dtype`."""
    parts, layer, _ = _sample_norm(widths, training, has_copies)
    moved = reference.NormArguments(*_move_tensors(layer, device))._replace(dtype=dtype)
    y, affine = ops.norm_relu_forward(tuple(_move_tensors(parts, device)), moved, False)
    expected_y, expected_affine = reference.norm_relu_forward(parts, layer, False)
    tolerance = TOLERANCE if dtype == torch.float32 else ROUNDING_TOLERANCE
    _assert_close("batch norms", [y], [expected_y], tolerance)
    actual = affine, moved.running_mean, moved.running_var
    expected = expected_affine, layer.running_mean, layer.running_var
    _assert_close("batch statistics", actual, expected)


def check_norm_gradients(
    ops: ModuleType, device: torch.device, widths: tuple[int, ...], training: bool, has_copies: bool
) -> None:
    """Check `norm_relu_backward` for parts of these `widths`."""
    parts, layer, y_gradient = _sample_norm(widths, training, has_copies)
    _, affine = reference.norm_relu_forward(parts, layer, False)
    mean, scale, shift, _ = affine
    preactivation = (torch.cat(parts, 1) - mean) * scale + shift
    y_gradient *= preactivation.abs() > 1e-3  # nearer to zero, rounding decides the ReLU's slope
    moved_parts = tuple(_move_tensors(parts, device))
    moved = reference.NormArguments(*_move_tensors(layer, device))
    actual = ops.norm_relu_backward(
        y_gradient.to(device), moved_parts, affine.to(device), moved, False
    )
    expected = reference.norm_relu_backward(y_gradient, parts, affine, layer, False)
    _assert_close("batch norm gradients", actual, expected)


def _sample_clouds() -> tuple[Tensor, Tensor]:
    """Return the points of two clouds, on a grid so that distances are exact, and their starts."""
    xyz = (64 * _sample_normal(_make_generator(), 5000, 3)).round() / 64
    return xyz, torch.tensor([0, 120, 5000])


def check_farthest_points(ops: ModuleType, device: torch.device) -> None:
    """Check `sample_farthest_points`."""
    xyz, starts = _sample_clouds()
    actual = ops.sample_farthest_points(xyz.to(device), starts, 8)
    _assert_close("samples", [actual], [reference.sample_farthest_points(xyz, starts, 8)])


def check_ball_query(ops: ModuleType, device: torch.device) -> None:
    """Check `ball_query`."""
    xyz, starts = _sample_clouds()
    centres = xyz[:40].view(2, 20, 3)
    actual = ops.ball_query(xyz.to(device), starts, centres.to(device), 0.25, 8)
    _assert_close("balls", actual, reference.ball_query(xyz, starts, centres, 0.25, 8))
