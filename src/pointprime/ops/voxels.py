"""Voxelisation, and the kernel maps of every level of a U-Net, built once per batch.

Voxels are sorted by an octree key, whose last three bits are the voxel's octant in its parent. The
parent's key is thus `key >> 3`, and a level's neighbour table follows from that of the next coarser
level by look-ups, without hashing.
"""

from dataclasses import dataclass
from itertools import product
from math import prod
from types import ModuleType

import torch
from torch import Tensor

from pointprime.errors import PointprimeError
from pointprime.ops.backend import get_primitives
from pointprime.ops.conv import KernelMap

_KERNEL_OFFSETS = torch.tensor(list(product((-1, 0, 1), repeat=3)))


def _build_neighbour_lookup() -> Tensor:
    """Return a (2, 27, 8) table, indexed by a kernel offset and by a voxel's octant.

    It has the kernel offset from the voxel's parent to the neighbour's parent, and then the
    neighbour's octant.
    """
    octant_corners = torch.tensor(list(product((0, 1), repeat=3)))
    neighbour_cells = _KERNEL_OFFSETS[:, None] + octant_corners
    parent_offsets = ((neighbour_cells >> 1) + 1) @ torch.tensor([9, 3, 1])
    neighbour_octants = (neighbour_cells & 1) @ torch.tensor([4, 2, 1])
    return torch.stack([parent_offsets, neighbour_octants])


_NEIGHBOUR_LOOKUP = _build_neighbour_lookup()


@dataclass(frozen=True)
class Voxels:
    """The occupied voxels of a batch. The lists have a kernel map for each level, finest first."""

    point_to_voxel: Tensor  # (points,) the index of each point's voxel
    first_points: Tensor  # (voxels,) the index of each voxel's first point
    neighbours: list[KernelMap]  # 3x3x3 submanifold; offset k is 9 (dx+1) + 3 (dy+1) + (dz+1)
    down: list[KernelMap]  # 2x2x2 with stride 2, to the next level; offset k is 4 dx + 2 dy + dz


def voxelise_points(
    xyz: Tensor,
    cloud_indices: Tensor,
    voxel_size: tuple[float, float, float],
    level_count: int,
    backend: ModuleType | None = None,
) -> Voxels:
    """Assign points to the voxels of a grid anchored at the origin, and build the kernel maps.

    Args:
        xyz: (points, 3) finite coordinates.
        cloud_indices: (points,) the index of each point's cloud, ascending.
        voxel_size: The finest voxel's size along x, y and z, in the units of `xyz`.
        level_count: The number of levels. Each has voxels twice the size of the one before.
        backend: The module of primitives. By default, that of the tensors' device.
    """
    backend = backend or get_primitives(cloud_indices)
    depth = level_count - 1
    keys, strides = _compute_keys(xyz, cloud_indices, voxel_size, depth, backend)
    keys, point_to_voxel, first_points = backend.find_unique_keys(keys)

    finer_levels = []
    down_maps = []
    for parent_keys, octree_links, down_plan, up_plan in backend.coarsen_levels(keys, depth):
        finer_levels.append((keys, octree_links))
        down_maps.append(KernelMap(backend, 8, down_plan, up_plan))
        keys = parent_keys

    table = _search_neighbours(keys, strides[:3])
    lookup = _NEIGHBOUR_LOOKUP.to(keys.device)
    neighbour_maps = [KernelMap(backend, 27, backend.build_plan(table))]
    while finer_levels:
        keys, octree_links = finer_levels.pop()
        is_finest = not finer_levels
        table, plan = backend.refine_neighbours(keys, octree_links, table, lookup, is_finest)
        neighbour_maps.insert(0, KernelMap(backend, 27, plan))
    return Voxels(point_to_voxel, first_points, neighbour_maps, down_maps)


def group_by_cell(
    xyz: Tensor, cloud_indices: Tensor, cell_size: tuple[float, float, float]
) -> tuple[Tensor, int]:
    """Return the (points,) index of each point's grid cell, and the number of occupied cells.

    The arguments are as for `voxelise_points`, but no kernel map is built.
    """
    backend = get_primitives(cloud_indices)
    keys, _ = _compute_keys(xyz, cloud_indices, cell_size, 0, backend)
    unique_keys, point_to_cell, _ = backend.find_unique_keys(keys)
    return point_to_cell, len(unique_keys)


def _compute_keys(
    xyz: Tensor,
    cloud_indices: Tensor,
    voxel_size: tuple[float, float, float],
    depth: int,
    backend: ModuleType,
) -> tuple[Tensor, Tensor]:
    """Return each point's key, and the coarsest level's strides along x, y, z and the clouds."""
    if not len(xyz):
        return cloud_indices, cloud_indices.new_ones(4)
    cells, bounds = backend.compute_voxel_cells(xyz, xyz.new_tensor(voxel_size))
    # One transfer, so that a GPU is synchronised only once.
    *host_bounds, last_cloud = torch.cat([bounds.flatten(), cloud_indices[-1:]]).tolist()
    cloud_count = last_cloud + 1
    if not _keys_fit_int64(host_bounds, cloud_count, depth):
        cells, bounds = _compress_gaps(cells, depth)
        host_bounds = bounds.flatten().tolist()
    if not _keys_fit_int64(host_bounds, cloud_count, depth):
        raise PointprimeError(
            f"The points are too scattered to index with a voxel_size of {voxel_size}: their voxel "
            "keys need more than 63 bits. Increase voxel_size."
        )
    x, y, z = _compute_grid_shape(host_bounds, depth)
    strides = cloud_indices.new_tensor([y * z, z, 1, x * y * z])
    return backend.compute_voxel_keys(
        cells, cloud_indices, bounds[0] >> depth, strides, depth
    ), strides


def _compute_grid_shape(bounds: list[int], depth: int) -> list[int]:
    """Return the coarsest grid's shape, given the three lowest and three highest cell indices.

    Each axis has one cell of padding, so that no neighbour's key wraps into another row.
    """
    return [(high >> depth) - (low >> depth) + 2 for low, high in zip(bounds[:3], bounds[3:])]


def _keys_fit_int64(bounds: list[int], cloud_count: int, depth: int) -> bool:
    coarse_cell_count = cloud_count * prod(_compute_grid_shape(bounds, depth))
    return coarse_cell_count << (3 * depth) < 1 << 63


def _compress_gaps(cells: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Shrink each empty interval of each axis to one coarsest cell, and return cells and bounds.

    No voxel gains or loses a neighbour at any level.
    """
    fine_bits = (1 << depth) - 1
    compressed_axes = []
    for axis_cells in cells:
        coarse, inverse = (axis_cells >> depth).unique(return_inverse=True)
        compressed = coarse.diff(prepend=coarse[:1]).clamp(max=2).cumsum(0)
        compressed_axes.append((compressed[inverse] << depth) | (axis_cells & fine_bits))
    cells = torch.stack(compressed_axes)
    return cells, torch.stack(cells.aminmax(dim=1))


def _search_neighbours(keys: Tensor, strides: Tensor) -> Tensor:
    """Return the (27, voxels) neighbour table of the coarsest level, by binary search."""
    neighbour_keys = keys + (_KERNEL_OFFSETS.to(keys.device) * strides).sum(1, keepdim=True)
    rows = torch.searchsorted(keys, neighbour_keys).clamp_(max=max(len(keys) - 1, 0))
    return torch.where(keys[rows] == neighbour_keys, rows, -1).int()
