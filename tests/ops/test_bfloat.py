"""The CPU's bfloat16 products, against float64 products of the same rounded operands."""

import pytest
import torch

import pointprime as pp
from pointprime.ops import cpu, reference
from pointprime.ops.cpu.simd import HAS_FAST_BFLOAT16
from pointprime.ops.precision import products_in
from pointprime.ops.voxels import voxelise_points

pytestmark = pytest.mark.skipif(not HAS_FAST_BFLOAT16, reason="this processor trains in float32")


@pytest.fixture
def set_thread_count():
    initial_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(initial_count)


def run_forward_and_backward(kernel_map, x, weight, y_gradient):
    y = kernel_map.ops.conv_forward(x, weight, kernel_map.plan)
    return y, *kernel_map.compute_gradients(y_gradient, x, weight, needs_x_gradient=True)


@pytest.mark.parametrize("point_count", [301, 9000])
@pytest.mark.parametrize("in_channels, out_channels", [(16, 16), (32, 64), (48, 5), (160, 80)])
def test_convolution_equals_reference_on_rounded_operands(
    point_count, in_channels, out_channels, set_thread_count
):
    xyz = torch.rand(point_count, 3) * torch.tensor([point_count / 150, 60, 4])
    voxels = voxelise_points(xyz, torch.zeros(point_count, dtype=torch.int64), (1, 1, 1), 2)
    for kernel_map in (voxels.neighbours[0], voxels.down[0]):
        x = torch.randn(len(voxels.first_points), in_channels).bfloat16()
        weight = torch.randn(kernel_map.offsets, in_channels, out_channels) / 9
        y_gradient = torch.randn(kernel_map.plan.rows, out_channels)

        actual = run_forward_and_backward(kernel_map.to_backend(cpu), x, weight, y_gradient)
        rounded = (tensor.bfloat16().double() for tensor in (x, weight, y_gradient))
        expected = run_forward_and_backward(kernel_map.to_backend(reference), *rounded)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4, check_dtype=False)

        set_thread_count(1 if torch.get_num_threads() > 1 else 2)
        repeated = run_forward_and_backward(kernel_map, x, weight, y_gradient)
        torch.testing.assert_close(repeated, actual, atol=0, rtol=0)


def test_network_in_bfloat16_is_close_to_float32():
    network = pp.SparseUNet(0.5, widths=(16, 32, 48), width=16)
    batch = pp.Batch.from_points([torch.rand(4000, 3) * torch.tensor([20, 20, 2])])
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        with products_in(dtype):
            features = network(batch).features
        gradients = torch.autograd.grad((features - 1).square().sum(), [*network.parameters()])
        results.append([features, torch.cat([gradient.flatten() for gradient in gradients])])
    # Gradients differ more: when rounding changes an activation's sign, ReLU's gradient flips.
    for expected, actual, max_error in zip(*results, (0.03, 0.3)):
        assert actual.dtype == torch.float32
        assert 1e-5 < (actual - expected).norm() / expected.norm() < max_error
