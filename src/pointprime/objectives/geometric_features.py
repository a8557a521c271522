"""Local geometric features that are invariant to rotation about z: the targets of `shapes`.

Each is computed over the cell that contains the point, in a randomly shifted grid. The network is
not given the shift, so it learns the mean over all shifts. All lengths are in voxels.
"""

import torch
from torch import Tensor

from pointprime.ops.rows import gather_rows, scatter_mean
from pointprime.ops.voxels import group_by_cell

COVARIANCE_CELL_SIZES = 5, 15
TEXTURE_CELL_SIZES = (10, 10, 10), (30, 30, 10)  # over which the finest covariances are averaged
COLUMN_WIDTHS = 3, 8, 24  # of the vertical columns that height histograms cover
MAX_HEIGHT = 1000
HEIGHT_BIN_EDGES = -MAX_HEIGHT, -15, -6, -2, -0.6, 0.6, 2, 6, 15, MAX_HEIGHT  # from the point's z
NOISE_FLOOR = 0.05  # a surface that is thinner than this counts as flat
FEATURE_COUNT = (
    6 * len(COVARIANCE_CELL_SIZES)
    + 3 * len(TEXTURE_CELL_SIZES)
    + len(HEIGHT_BIN_EDGES) * len(COLUMN_WIDTHS)
)


def compute_geometric_features(xyz: Tensor, cloud_indices: Tensor, query_indices: Tensor) -> Tensor:
    """Return the (queries, FEATURE_COUNT) features of some points, from all those of their clouds.

    Args:
        xyz: (points, 3) coordinates, in voxels.
        cloud_indices: (points,) the index of each point's cloud.
        query_indices: (queries,) the points to describe.
    """
    fine, coarse = (
        compute_covariance_features(xyz, *_group_by_shifted_cell(xyz, cloud_indices, (size,) * 3))
        for size in COVARIANCE_CELL_SIZES
    )
    features = [fine[query_indices], coarse[query_indices]]
    texture = fine[:, 2:5].contiguous()  # vertical variance, thickness and horizontality
    for cell_size in TEXTURE_CELL_SIZES:
        cell_indices, cell_count = _group_by_shifted_cell(xyz, cloud_indices, cell_size)
        cell_means = scatter_mean(texture, cell_indices, cell_count)
        features.append(cell_means[cell_indices[query_indices]])
    projected_xyz = xyz * xyz.new_tensor([1, 1, 0])
    for width in COLUMN_WIDTHS:
        column_indices, _ = _group_by_shifted_cell(projected_xyz, cloud_indices, (width, width, 1))
        features.append(compute_height_profile(xyz[:, 2], column_indices, query_indices))
    return torch.cat(features, 1)


def _group_by_shifted_cell(
    xyz: Tensor, cloud_indices: Tensor, cell_size: tuple[int, int, int]
) -> tuple[Tensor, int]:
    shift = (torch.rand(3) * torch.tensor(cell_size)).to(xyz)
    return group_by_cell(xyz + shift, cloud_indices, cell_size)


def compute_covariance_features(xyz: Tensor, cell_indices: Tensor, cell_count: int) -> Tensor:
    """Return (points, 6) features from the covariance of each point's cell.

    Columns 0 to 3 are log variances: along the cell's horizontal major axis, along its horizontal
    minor axis, along z, and along its normal. Column 4 is horizontality, about the square of the
    normal's z. Column 5 is the asinh of the point's height above the cell's centroid.

    Ratios of the covariance's principal minors approximate its eigenvalues, which are slow to find.
    """
    centroids = scatter_mean(xyz, cell_indices, cell_count)
    x, y, z = (xyz - gather_rows(centroids, cell_indices)).unbind(1)
    products = torch.stack([x * x, y * y, z * z, x * y, x * z, y * z], 1)
    xx, yy, zz, xy, xz, yz = scatter_mean(products, cell_indices, cell_count).unbind(1)
    xx, yy, zz = (variance + NOISE_FLOOR**2 for variance in (xx, yy, zz))
    xy_minor = xx * yy - xy * xy
    minor_sum = xy_minor + xx * zz - xz * xz + yy * zz - yz * yz
    determinant = zz * xy_minor - xx * yz * yz - yy * xz * xz + 2 * xy * xz * yz
    variances = torch.stack([xx + yy, xy_minor / (xx + yy), zz, determinant / minor_sum], 1)
    log_variances = variances.clamp(min=NOISE_FLOOR**2 / 9).log()
    horizontality = xy_minor / minor_sum
    cell_features = torch.cat([log_variances, horizontality[:, None]], 1)
    return torch.cat([gather_rows(cell_features, cell_indices), z[:, None].asinh()], 1)


def compute_height_profile(z: Tensor, column_indices: Tensor, query_indices: Tensor) -> Tensor:
    """Return (queries, bins + 1) features of the heights in each query point's column.

    They are the square root of the fraction of the column's points in each height bin, and then
    `log1p(2 * height)` for the query's height above the column's lowest point.

    Args:
        z: (points,) heights, in voxels.
        column_indices: (points,) the index of each point's column.
        query_indices: (queries,) the points to describe.
    """
    # With the column in the high bits of a key, one binary search counts every bin of every column.
    keys = (z / NOISE_FLOOR).long() + (column_indices << 32)
    sorted_keys = keys.sort().values
    query_keys = keys[query_indices]
    edges = query_keys.new_tensor([round(edge / NOISE_FLOOR) for edge in HEIGHT_BIN_EDGES])
    edge_positions = torch.searchsorted(sorted_keys, query_keys[:, None] + edges)
    counts = edge_positions.diff(dim=1)
    lowest_keys = sorted_keys[edge_positions[:, 0]]
    log_height = (2 * NOISE_FLOOR * (query_keys - lowest_keys)).log1p()
    return torch.cat([(counts / counts.sum(1, keepdim=True)).sqrt(), log_height[:, None]], 1)
