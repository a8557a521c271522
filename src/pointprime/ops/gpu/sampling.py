"""Farthest-point sampling and ball query.

Multiplications and additions are not fused, so distances round as the reference's do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointprime.ops.gpu.launch import count_blocks, define_kernel

SAMPLING_POINTS = 4096  # that sampling visits in one iteration
QUERY_BALLS = 16  # of one program
QUERY_POINTS = 128  # that a program compares with its balls in one iteration


@triton.jit
def _compute_squared_distances(
    coordinates: tl.tensor,
    point_count: tl.tensor,
    point: tl.tensor,
    in_range: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
) -> tl.tensor:
    """`coordinates` is (3, point_count)."""
    dx = tl.load(coordinates + point, in_range, 0.0) - x
    dy = tl.load(coordinates + point_count + point, in_range, 0.0) - y
    dz = tl.load(coordinates + 2 * point_count.to(tl.int64) + point, in_range, 0.0) - z
    return dx * dx + dy * dy + dz * dz


def sample_farthest_points(xyz: Tensor, starts: Tensor, count: int) -> Tensor:
    """Return (clouds, count) rows of the (points, 3) `xyz`, as the reference does."""
    cloud_count = starts.shape[0] - 1
    samples = xyz.new_empty(cloud_count, count, dtype=torch.int64)
    distances = xyz.new_full([xyz.shape[0]], torch.inf)
    _sample_farthest.launch(
        (cloud_count, 1, 1),
        (samples, distances),
        (xyz.T, starts.to(xyz.device)),
        (xyz.shape[0], count),
        (SAMPLING_POINTS,),
        num_warps=16,
    )
    return samples


@define_kernel(values=["point_count", "sample_count"], enable_fp_fusion=False)
def _sample_farthest(
    samples: tl.tensor,
    distances: tl.tensor,
    coordinates: tl.tensor,
    starts: tl.tensor,
    point_count: tl.tensor,
    sample_count: tl.tensor,
    POINTS: tl.constexpr,
) -> None:
    """`distances` holds each point's squared distance to its nearest sample so far."""
    cloud = tl.program_id(0)
    start = tl.load(starts + cloud).to(tl.int32)
    stop = tl.load(starts + cloud + 1).to(tl.int32)
    sample = start
    for sample_index in range(sample_count):
        tl.store(samples + cloud * sample_count + sample_index, sample)
        x = tl.load(coordinates + sample)
        y = tl.load(coordinates + point_count + sample)
        z = tl.load(coordinates + 2 * point_count.to(tl.int64) + sample)
        best_distance = tl.full((POINTS,), -1.0, tl.float32)
        best_point = tl.zeros((POINTS,), tl.int32)
        for block_start in range(start, stop, POINTS):
            point = block_start + tl.arange(0, POINTS)
            in_range = point < stop
            nearest = tl.load(distances + point, in_range, -1.0)
            latest = _compute_squared_distances(coordinates, point_count, point, in_range, x, y, z)
            distance = tl.minimum(nearest, latest)
            tl.store(distances + point, distance, in_range & (latest < nearest))
            best_point = tl.where(distance > best_distance, point, best_point)
            best_distance = tl.maximum(distance, best_distance)
        sample = tl.min(tl.where(best_distance == tl.max(best_distance), best_point, stop - 1))
        tl.debug_barrier()


def ball_query(
    xyz: Tensor, starts: Tensor, centres: Tensor, square: float, slots: int
) -> tuple[Tensor, Tensor]:
    """Return every ball's points and their number. `square` is the squared radius."""
    cloud_count, ball_count, _ = centres.shape
    members = xyz.new_full((cloud_count * ball_count, slots), -1, dtype=torch.int64)
    _query_balls.launch(
        (count_blocks(ball_count, QUERY_BALLS), cloud_count, 1),
        (members,),
        (xyz.T, starts.to(xyz.device), centres),
        (xyz.shape[0], ball_count, slots, float(square)),
        (QUERY_BALLS, QUERY_POINTS),
    )
    is_filled = members >= 0
    return members[is_filled], is_filled.sum(1)


@define_kernel(values=["point_count", "ball_count", "slot_count"], enable_fp_fusion=False)
def _query_balls(
    members: tl.tensor,
    coordinates: tl.tensor,
    starts: tl.tensor,
    centres: tl.tensor,
    point_count: tl.tensor,
    ball_count: tl.tensor,
    slot_count: tl.tensor,
    squared_radius: tl.tensor,
    BALLS: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    cloud = tl.program_id(1)
    start = tl.load(starts + cloud).to(tl.int32)
    stop = tl.load(starts + cloud + 1).to(tl.int32)
    ball_in_cloud = tl.program_id(0) * BALLS + tl.arange(0, BALLS)
    is_ball = ball_in_cloud < ball_count
    ball = (cloud * ball_count + ball_in_cloud).to(tl.int64)
    x = tl.load(centres + 3 * ball, is_ball, 0.0)[:, None]
    y = tl.load(centres + 3 * ball + 1, is_ball, 0.0)[:, None]
    z = tl.load(centres + 3 * ball + 2, is_ball, 0.0)[:, None]
    member_count = tl.where(is_ball, 0, slot_count)
    block_start = start
    while (block_start < stop) & (tl.min(member_count) < slot_count):
        point = block_start + tl.arange(0, POINTS)[None, :]
        distance = _compute_squared_distances(
            coordinates, point_count, point, point < stop, x, y, z
        )
        is_inside = (distance < squared_radius) & (point < stop)
        slot = member_count[:, None] + tl.cumsum(is_inside.to(tl.int32), 1) - 1
        tl.store(
            members + ball[:, None] * slot_count + slot, point, is_inside & (slot < slot_count)
        )
        member_count += tl.sum(is_inside.to(tl.int32), 1)
        block_start += POINTS
    # An empty ball takes its cloud's first point.
    tl.store(members + ball * slot_count, start, member_count == 0)
