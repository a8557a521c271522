"""Every primitive in plain torch: the tests' reference, and the backend for any other device.

A neighbour table is an int32 (offsets, output rows) tensor of input row indices, with -1 where
there is no input. A plan is a table in the format that one backend's convolution reads.
`cloud_starts` is (clouds + 1,): the index of each cloud's first point, then the point count.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_DISTANCE_COUNT = 1 << 24  # pairwise distances in memory at once


class PairLists(NamedTuple):
    """A plan: for each kernel offset, the input rows and the output rows of its pairs."""

    rows: int  # the number of output rows
    index_pairs: list[tuple[Any, Any]]

    def to_table(self) -> Tensor:
        """Return the neighbour table of this plan."""
        table = self.index_pairs[0][0].new_full((len(self.index_pairs), self.rows), -1)
        for offset_row, (sources, targets) in zip(table, self.index_pairs):
            offset_row[targets] = sources
        return table.int()


def compute_voxel_cells(xyz: Tensor, voxel_size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (3, points) integer cells of (points, 3) `xyz`, and their (2, 3) min and max."""
    cells = (xyz / voxel_size).floor().long().T.contiguous()
    return cells, torch.stack(cells.aminmax(dim=1))


def compute_voxel_keys(
    cells: Tensor, cloud_indices: Tensor, origin: Tensor, strides: Tensor, depth: int
) -> Tensor:
    """Return (points,) keys: the index of the coarsest cell, then three bits for each finer level.

    Args:
        cells: (3, points) cells at the finest level.
        cloud_indices: (points,).
        origin: (3,) the lowest cell at the coarsest level.
        strides: (4,) the coarsest level's strides along x, y, z and the clouds.
        depth: The number of halvings from the finest level to the coarsest.
    """
    keys = cloud_indices * strides[3] + (((cells.T >> depth) - origin) * strides[:3]).sum(1)
    for level in reversed(range(depth)):
        for axis in range(3):
            keys = (keys << 1) | ((cells[axis] >> level) & 1)
    return keys


def find_unique_keys(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorted unique keys, each key's index in them, and where each first occurs."""
    unique, inverse = keys.unique(return_inverse=True)
    indices = torch.arange(len(keys), device=keys.device)
    first_indices = torch.empty_like(unique)
    first_indices.scatter_reduce_(0, inverse, indices, "amin", include_self=False)
    return unique, inverse, first_indices


def coarsen_levels(
    keys: Tensor, depth: int
) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor], PairLists, PairLists]]:
    """Halve the resolution of sorted unique `keys`, `depth` times.

    Yields:
        The coarser level's keys, the octree links for `refine_neighbours`, and the plans of the
        strided convolution to that level and of its transpose. The format of the links is a
        backend's choice. Here they are each voxel's parent, and the (8, parents) table of children.
    """
    for _ in range(depth):
        parent_keys, parents = (keys >> 3).unique_consecutive(return_inverse=True)
        rows = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
        down_table = rows.new_full((8, len(parent_keys)), -1)
        down_table[keys & 7, parents] = rows
        up_table = rows.new_full((8, len(keys)), -1)
        up_table[keys & 7, rows] = parents.int()
        yield parent_keys, (parents, down_table), build_plan(down_table), build_plan(up_table)
        keys = parent_keys


def refine_neighbours(
    keys: Tensor,
    octree_links: tuple[Tensor, Tensor],
    parent_table: Tensor,
    lookup: Tensor,
    is_finest: bool,
) -> tuple[Tensor, PairLists]:
    """Return a level's (27, voxels) neighbour table and its plan, from the next coarser level's.

    Args:
        keys: (voxels,) sorted keys.
        octree_links: As `coarsen_levels` yields them for this level.
        parent_table: (27, parents) the coarser level's neighbour table.
        lookup: (2, 27, 8) by kernel offset and octant: the kernel offset to the neighbour's parent,
            and the neighbour's octant.
        is_finest: Nothing reads the finest level's table, so a backend may return it empty.
    """
    parents, children = octree_links
    parent_offsets, neighbour_octants = lookup[:, :, keys & 7]
    neighbour_parents = parent_table[parent_offsets, parents]
    table = children[neighbour_octants, neighbour_parents].masked_fill_(neighbour_parents < 0, -1)
    return table, build_plan(table)


def build_plan(table: Tensor) -> PairLists:
    """Convert a neighbour table to the format that `conv_forward` and its gradients read."""
    occupied = table >= 0
    targets_by_offset = occupied.nonzero()[:, 1].split(occupied.sum(1).tolist())
    index_pairs = [
        (offset_row[targets].long(), targets)
        for offset_row, targets in zip(table, targets_by_offset)
    ]
    return PairLists(table.shape[1], index_pairs)


def build_identity_plan(row_count: int, device: torch.device) -> PairLists:
    """Return the plan with one offset, which pairs each of `row_count` rows with itself."""
    return PairLists(row_count, [(slice(None), slice(None))])


def conv_forward(x: Tensor, weight: Tensor, pairs: PairLists) -> Tensor:
    """Return (output rows, out) `y`, where `y[i]` sums `x[table[k, i]] @ weight[k]` over k."""
    y = x.new_zeros(pairs.rows, weight.shape[2])
    for matrix, (sources, targets) in zip(weight, pairs.index_pairs):
        y[targets] += x[sources] @ matrix
    return y


def conv_backward(
    y_gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    reverse: PairLists,
    mirror: bool,
    needs_x_gradient: bool,
) -> tuple[Tensor | None, Tensor]:
    """Return the gradient of `x`, or None unless `needs_x_gradient`, and that of `weight`.

    `reverse` is the plan from output rows to input rows. With `mirror`, it is a submanifold
    convolution's forward plan, whose offsets must be read in reverse order.
    """
    weight_gradient = torch.stack(
        [x[targets].T @ y_gradient[sources] for sources, targets in reverse.index_pairs]
    )
    if mirror:
        weight = weight.flip(0)
        weight_gradient = weight_gradient.flip(0)
    x_gradient = conv_forward(y_gradient, weight.mT, reverse) if needs_x_gradient else None
    return x_gradient, weight_gradient


def gather_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[indices]`, for (rows, channels) `x`."""
    return x.index_select(0, indices)


def scatter_sum(x: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    """Return the (group_count, channels) sums of the rows of `x`, by (rows,) `group_indices`."""
    return x.new_zeros(group_count, x.shape[1]).index_add_(0, group_indices, x)


class NormArguments(NamedTuple):
    """The arguments of one call of a batch norm layer. Its tensors are (channels,)."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    momentum: float
    eps: float
    population: float  # the sample count of the batch statistics; 0 to use the running statistics
    copies: Tensor | None  # (rows,) how many samples each row counts as; None for one each
    dtype: torch.dtype = torch.float32  # the type that the output may be rounded to


def _compute_row_weights(norm: NormArguments) -> Tensor | float:
    """Return each row's weight in the batch statistics. The weights add up to one."""
    return (1 if norm.copies is None else norm.copies[:, None]) / norm.population


def norm_relu_forward(
    parts: tuple[Tensor, ...], norm: NormArguments, inplace: bool
) -> tuple[Tensor, Tensor]:
    """Compute `relu(batch_norm(cat(parts, 1)))`, and update the running statistics in training.

    With `inplace`, a backend may overwrite `parts`.

    Returns:
        The (rows, channels) output, and the (4, channels) `affine` for the backward pass: the mean,
        the scale, the bias and the inverse standard deviation.
    """
    x = torch.cat(parts, 1)
    if norm.population:
        row_weights = _compute_row_weights(norm)
        mean = (x * row_weights).sum(0)
        variance = ((x - mean).square() * row_weights).sum(0)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (norm.population / (norm.population - 1)), norm.momentum)
    else:
        mean = norm.running_mean
        variance = norm.running_var
    inverse_std = (variance + norm.eps).rsqrt()
    scale = norm.weight * inverse_std
    y = ((x - mean) * scale + norm.bias).relu()
    return y, torch.stack([mean, scale, norm.bias, inverse_std])


def norm_relu_backward(
    y_gradient: Tensor,
    parts: tuple[Tensor, ...],
    affine: Tensor,
    norm: NormArguments,
    inplace: bool,
) -> tuple[Tensor, ...]:
    """Return the gradients of the weight, the bias and each of `parts`.

    `affine` is the second result of `norm_relu_forward`. With `inplace`, a backend may overwrite
    `y_gradient`.
    """
    mean, scale, bias, inverse_std = affine
    centred = torch.cat(parts, 1) - mean
    gradient = y_gradient * (centred * scale + bias > 0)
    weight_gradient = (gradient * centred).sum(0) * inverse_std
    bias_gradient = gradient.sum(0)
    if norm.population:
        statistics_term = bias_gradient + centred * (inverse_std * weight_gradient)
        gradient = gradient - _compute_row_weights(norm) * statistics_term
    part_gradients = (gradient * scale).split([part.shape[1] for part in parts], 1)
    return weight_gradient, bias_gradient, *part_gradients


def _compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return (len(a), len(b)) squared distances, summed in the same order as in the kernels."""
    x, y, z = ((a[:, axis, None] - b[:, axis]).square() for axis in range(3))
    return x + y + z


def _expand_ranges(starts: Tensor, length: int) -> Tensor:
    """Return (ranges, length) indices: each range of `starts`, padded with its first index."""
    indices = starts[:-1, None] + torch.arange(length, device=starts.device)
    return indices.where(indices < starts[1:, None], starts[:-1, None])


def sample_farthest_points(xyz: Tensor, cloud_starts: Tensor, sample_count: int) -> Tensor:
    """Return the (clouds, sample_count) indices that farthest point sampling selects."""
    indices = _expand_ranges(cloud_starts.to(xyz.device), int(cloud_starts.diff().max()))
    points = xyz[indices]
    samples = [indices[:, :1]]
    min_distances = torch.full_like(points[..., 0], torch.inf)
    while len(samples) < sample_count:
        x, y, z = (points - xyz[samples[-1]]).square().unbind(2)
        min_distances = min_distances.minimum(x + y + z)
        samples.append(indices.gather(1, min_distances.argmax(1, keepdim=True)))
    return torch.cat(samples, 1)


def ball_query(
    xyz: Tensor, cloud_starts: Tensor, centres: Tensor, squared_radius: float, max_neighbours: int
) -> tuple[Tensor, Tensor]:
    """Return the concatenated point indices of all balls, and each ball's neighbour count.

    `centres` is (clouds, balls, 3). An empty ball takes its cloud's first point.
    """
    point_indices = []
    neighbour_counts = []
    for (start, stop), cloud_centres in zip(pairwise(cloud_starts.tolist()), centres):
        for chunk in cloud_centres.split(1 + _MAX_DISTANCE_COUNT // (stop - start)):
            within = _compute_squared_distances(chunk, xyz[start:stop]) < squared_radius
            within[:, 0] |= ~within.any(1)
            within &= within.cumsum(1, dtype=torch.int32) <= max_neighbours
            point_indices.append(start + within.nonzero()[:, 1])
            neighbour_counts.append(within.sum(1))
    return torch.cat(point_indices), torch.cat(neighbour_counts)


def find_three_nearest(
    xyz: Tensor, cloud_starts: Tensor, source_xyz: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (points, 3) indices and squared distances of each point's 3 nearest sources.

    `source_xyz` is (clouds, sources, 3), and the indices refer to its first two axes, flattened.
    """
    indices = []
    squared_distances = []
    clouds = xyz.split(cloud_starts.diff().tolist())
    for cloud_index, (points, sources) in enumerate(zip(clouds, source_xyz)):
        for chunk in points.split(1 + _MAX_DISTANCE_COUNT // len(sources)):
            nearest = _compute_squared_distances(chunk, sources).topk(3, largest=False)
            indices.append(cloud_index * len(sources) + nearest.indices)
            squared_distances.append(nearest.values)
    return torch.cat(indices), torch.cat(squared_distances)


def subtract_centres(
    point_values: Tensor, centre_values: Tensor, point_indices: Tensor, ball_indices: Tensor
) -> Tensor:
    """Return (rows, channels): each neighbour's values minus those of its ball's centre."""
    return point_values[point_indices] - centre_values[ball_indices]


def max_pool_forward(
    x: Tensor, weight: Tensor, ball_starts: Tensor, max_neighbours: int
) -> tuple[Tensor, Tensor]:
    """Return each ball's (balls, out) maximum of `x @ weight`, and its argmax within the ball."""
    maxima, argmax = (x @ weight)[_expand_ranges(ball_starts, max_neighbours)].max(1)
    return maxima, argmax


def max_pool_backward(
    x_gradient: Tensor,
    sums_gradient: Tensor,
    multiplicities: Tensor,
    maxima_gradient: Tensor,
    argmax: Tensor,
    x: Tensor,
    weight: Tensor,
    ball_starts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `weight`, through the maxima and the moments of `x`.

    Args:
        x_gradient: (rows, in) gradient through `x.T @ x`, for one copy of each row. A backend may
            overwrite it.
        sums_gradient: (in,) gradient of `x.sum(0)`.
        multiplicities: (rows,) how many times each row counts in those moments.
        maxima_gradient: (balls, out).
        argmax: (balls, out), as `max_pool_forward` returns it.
        x: (rows, in).
        weight: (in, out).
        ball_starts: (balls + 1,) each ball's first row, then the row count.
    """
    y_gradient = x.new_zeros(len(x), weight.shape[1])
    y_gradient.scatter_(0, ball_starts[:-1, None] + argmax, maxima_gradient)
    moments_gradient = (x_gradient + sums_gradient) * multiplicities[:, None]
    return moments_gradient.addmm(y_gradient, weight.T), x.T @ y_gradient
