"""Farthest point sampling, ball query and interpolation, for a batch of concatenated clouds.

In every function, `xyz` is (points, 3), `sizes` has each cloud's point count, and no cloud is
empty. Distances are computed in float32. Point indices refer to the whole batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pointprime.ops.backend import get_primitives


@dataclass(frozen=True)
class Balls:
    """The result of a ball query, with one row for each distinct neighbour of each centre.

    A dense ball query pads a ball to `max_neighbours` by repeating its first neighbour. Here that
    padding is the multiplicity of the ball's first row.
    """

    point_indices: Tensor  # (rows,)
    ball_indices: Tensor  # (rows,) ascending
    starts: Tensor  # (balls + 1,) each ball's first row, then the row count
    multiplicities: Tensor  # (rows,) float32; those of a ball add up to `max_neighbours`
    max_neighbours: int


def _sanitise_coordinates(xyz: Tensor) -> Tensor:
    """Return finite float32 coordinates.

    A diverged detector's votes may be NaN or infinite. Its step must finish, with indices in
    range, so that the trainer can skip it.
    """
    return xyz.detach().float().nan_to_num(0).clamp_(-1e9, 1e9).contiguous()


def _prepare_clouds(xyz: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return sanitised `xyz`, and the (clouds + 1,) offsets at which the clouds start and end."""
    if xyz.shape != (sum(sizes), 3) or 0 in sizes:  # the kernels check no bounds
        raise ValueError(
            f"Expected xyz of shape {(sum(sizes), 3)} and no empty cloud, "
            f"got shape {tuple(xyz.shape)} and sizes {sizes}."
        )
    return _sanitise_coordinates(xyz), torch.tensor([0, *accumulate(sizes)])


def sample_farthest_points(xyz: Tensor, sizes: Sequence[int], sample_count: int) -> Tensor:
    """Return the (clouds, sample_count) indices that farthest point sampling selects.

    Sampling starts at each cloud's first point, and ties go to the lowest index. A cloud with fewer
    than `sample_count` distinct points therefore repeats its first point.
    """
    xyz, cloud_starts = _prepare_clouds(xyz, sizes)
    return get_primitives(xyz).sample_farthest_points(xyz, cloud_starts, sample_count)


def ball_query(
    xyz: Tensor, sizes: Sequence[int], centres: Tensor, radius: float, max_neighbours: int
) -> Balls:
    """Find the first `max_neighbours` points, by index, strictly within `radius` of each centre.

    `centres` is (clouds, balls, 3), in the units of `xyz` and `radius`. As in VoteNet, a ball that
    contains no point takes its cloud's first point.
    """
    xyz, cloud_starts = _prepare_clouds(xyz, sizes)
    centres = _sanitise_coordinates(centres).view(len(sizes), -1, 3)
    point_indices, neighbour_counts = get_primitives(xyz).ball_query(
        xyz, cloud_starts, centres, radius * radius, max_neighbours
    )
    starts = torch.cat([neighbour_counts.new_zeros(1), neighbour_counts.cumsum(0)])
    multiplicities = torch.ones_like(point_indices, dtype=torch.float32)
    multiplicities[starts[:-1]] = (1 + max_neighbours - neighbour_counts).float()
    ball_indices = torch.repeat_interleave(neighbour_counts, output_size=len(point_indices))
    return Balls(point_indices, ball_indices, starts, multiplicities, max_neighbours)


def interpolate_features(
    features: Tensor, source_xyz: Tensor, xyz: Tensor, sizes: Sequence[int]
) -> Tensor:
    """Return (points, channels) features at `xyz`, by inverse distance to the 3 nearest sources.

    Args:
        features: (clouds * sources, channels).
        source_xyz: (clouds, sources, 3), or the same with the first two axes flattened.
        xyz: (points, 3) query points.
        sizes: Each cloud's count of query points.
    """
    xyz, cloud_starts = _prepare_clouds(xyz, sizes)
    source_xyz = source_xyz.detach().float().contiguous().view(len(sizes), -1, 3)
    indices, squared_distances = get_primitives(xyz).find_three_nearest(
        xyz, cloud_starts, source_xyz
    )
    weights = 1 / (squared_distances.sqrt() + 1e-8)
    weights = (weights / weights.sum(1, keepdim=True)).to(features.dtype)
    return embedding_bag(indices, features, per_sample_weights=weights, mode="sum")
