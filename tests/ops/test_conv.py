"""Sparse convolutions against torch's dense ones, for the CPU kernels and the reference."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.functional import conv3d, conv_transpose3d

from pointprime.ops.conv import apply_linear, sparse_conv
from pointprime.ops.voxels import voxelise_points

GRID_SIZE = 8
cell_coordinates = st.integers(-GRID_SIZE // 2, GRID_SIZE // 2 - 1)
cell_lists = st.lists(st.tuples(cell_coordinates, cell_coordinates, cell_coordinates), max_size=200)
channel_counts = st.sampled_from([1, 3, 16, 17, 32, 48, 70, 112])


def scatter_to_grid(values, cells, grid_size):
    grid = values.new_zeros(grid_size, grid_size, grid_size, values.shape[1])
    return grid.index_put(tuple((cells + grid_size // 2).T), values).permute(3, 0, 1, 2)


def gather_from_grid(grid, cells):
    return grid.permute(1, 2, 3, 0)[tuple((cells + grid.shape[1] // 2).T)]


def get_parent_cells(cells, down_map):
    children = down_map.plan.to_table().amax(0).long()
    return cells[children] >> 1


def append_gradients(y, leaves, y_gradient):
    return [y, *torch.autograd.grad(y, leaves, y_gradient)]


@pytest.mark.parametrize("kind", ["submanifold", "strided", "transposed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(cell_lists, channel_counts, channel_counts)
@example([], 3, 17)
@example([(-1, -4, 3)], 1, 16)
@example([(0, 0, 0), (-1, 0, 0)], 17, 3)
@example([(1, 1, 1)] * 3, 16, 16)
def test_values_and_gradients_equal_dense_convolution(
    kind, dtype, cells, in_channels, out_channels
):
    points = torch.tensor(cells, dtype=torch.int64).view(-1, 3)
    voxels = voxelise_points(
        points + 0.5, torch.zeros(len(points), dtype=torch.int64), (1, 1, 1), 2
    )
    fine = points[voxels.first_points]
    assert len(fine) == len(set(cells))
    coarse = get_parent_cells(fine, voxels.down[0])
    kernel_size = 3 if kind == "submanifold" else 2
    row_count = len(coarse if kind == "transposed" else fine)
    x = torch.randn(row_count, in_channels, dtype=dtype, requires_grad=True)
    weight = torch.randn(kernel_size**3, in_channels, out_channels, dtype=dtype, requires_grad=True)

    dense_weight = weight.unflatten(0, (kernel_size,) * 3).permute(4, 3, 0, 1, 2)
    if kind == "submanifold":
        y = sparse_conv(x, weight, voxels.neighbours[0])
        grid = conv3d(scatter_to_grid(x, fine, GRID_SIZE), dense_weight, padding=1)
        dense_y = gather_from_grid(grid, fine)
    elif kind == "strided":
        y = sparse_conv(x, weight, voxels.down[0])
        grid = conv3d(scatter_to_grid(x, fine, GRID_SIZE), dense_weight, stride=2)
        dense_y = gather_from_grid(grid, coarse)
    else:
        y = sparse_conv(x, weight, voxels.down[0].transpose_map())
        grid = scatter_to_grid(x, coarse, GRID_SIZE // 2)
        grid = conv_transpose3d(grid, dense_weight.transpose(0, 1), stride=2)
        dense_y = gather_from_grid(grid, fine)

    y_gradient = torch.randn_like(dense_y)
    actual = append_gradients(y, (x, weight), y_gradient)
    expected = append_gradients(dense_y, (x, weight), y_gradient)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("in_channels, out_channels", [(1, 16), (32, 64), (19, 5), (160, 80)])
def test_input_of_many_blocks_agrees_with_reference(in_channels, out_channels):
    xyz = torch.rand(9000, 3) * torch.tensor([60, 60, 4])
    voxels = voxelise_points(xyz, torch.zeros(len(xyz), dtype=torch.int64), (1, 1, 1), 3)
    for kernel_map in (voxels.neighbours[0], voxels.down[0]):
        x = torch.randn(len(voxels.first_points), in_channels)
        weight = torch.randn(kernel_map.offsets, in_channels, out_channels) / 9
        results = []
        for dtype in (torch.float32, torch.float64):
            leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, weight)]
            y = sparse_conv(*leaves, kernel_map)
            results.append([y, *torch.autograd.grad(y.square().sum() / 100, leaves)])
        torch.testing.assert_close(*results, atol=2e-3, rtol=1e-4, check_dtype=False)


@given(st.sampled_from([0, 1, 2, 33, 1500]), channel_counts, channel_counts)
def test_linear_layer_equals_matrix_product(row_count, in_channels, out_channels):
    x = torch.randn(row_count, in_channels, requires_grad=True)
    weight = torch.randn(in_channels, out_channels, requires_grad=True)
    y_gradient = torch.randn(row_count, out_channels)
    actual = append_gradients(apply_linear(x, weight), (x, weight), y_gradient)
    expected = append_gradients(x @ weight, (x, weight), y_gradient)
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=1e-4)


def test_features_of_wrong_shape_are_rejected():
    voxels = voxelise_points(torch.rand(9, 3) * 9, torch.zeros(9, dtype=torch.int64), (1, 1, 1), 1)
    with pytest.raises(ValueError, match="Expected features of shape"):
        sparse_conv(torch.zeros(2, 4), torch.zeros(27, 4, 4), voxels.neighbours[0])


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests ran narrow vectors"
)
@pytest.mark.parametrize("cpu_features, lane_count", [("+avx,+avx2,+fma", 8), ("", 4)])
def test_narrower_vector_widths(cpu_features, lane_count, tmp_path):
    """ARM's NEON also has four lanes."""
    script = f"""
import torch
from pointprime.ops.conv import apply_linear
from pointprime.ops.cpu.simd import LANES
assert LANES == {lane_count}
leaves = [torch.randn(*shape, requires_grad=True) for shape in [(700, 37), (37, 52)]]
products = apply_linear(*leaves), torch.mm(*leaves)
actual, expected = ([y, *torch.autograd.grad(y.sum(), leaves)] for y in products)
torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
"""
    environment = os.environ | {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": cpu_features,
        "NUMBA_CACHE_DIR": tmp_path,
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
