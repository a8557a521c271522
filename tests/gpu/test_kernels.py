"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter."""

from copy import deepcopy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pointprime as pp
from pointprime.ops import reference, selftest
from pointprime.ops.norm import NormReLU
from pointprime.ops.precision import products_in
from pointprime.ops.voxels import voxelise_points

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow to interpret")


@pytest.fixture(autouse=True)
def _disable_fallback(gpu, monkeypatch):
    """Otherwise the reference would replace a wrong kernel, and the test would pass."""
    monkeypatch.setattr(selftest, "run_check", lambda *_: True)


def voxelise_both_ways(cells, levels, gpu, device):
    table = torch.tensor(sorted(cells), dtype=torch.int64, device=device).view(-1, 4)
    arguments = table[:, 1:] + 0.5, table[:, 0].contiguous(), (1, 1, 1), levels
    return voxelise_points(*arguments, gpu), voxelise_points(*arguments, reference)


def sample_cells(count):
    return [(0, *cell) for cell in (2.5 * torch.randn(count, 3)).long().tolist()]


def assert_relative_error(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def run_with_float64_copy(network, batch, dtype):
    """Return the features and all gradients of `network`, and those of the float64 reference."""
    results = []
    for module in (network, deepcopy(network).double()):
        with products_in(dtype):
            features = module(batch).features
        torch.manual_seed(1)
        features.backward(torch.randn(features.shape).to(features))
        results.append([features, torch.cat([p.grad.flatten() for p in module.parameters()])])
    return results


coordinates = st.integers(-9, 9)
cell_lists = st.lists(st.tuples(st.integers(0, 1), *[coordinates] * 3), max_size=90)


@given(cells=cell_lists, levels=st.integers(1, 5))
@settings(max_examples=12)
@example(cells=[], levels=3)
@example(cells=[(0, -1, -1, -1)], levels=3)
@example(cells=[(0, 0, 0, 0), (0, 0, 0, 1)], levels=3)
@example(cells=[(0, 10**6, 0, 0), (1, -(10**6), 0, 1)], levels=7)
@example(cells=[(0, x, y, x % 3) for x in range(-12, 12) for y in range(24)], levels=3)
def test_tables_and_masks(gpu, device, monkeypatch, cells, levels):
    monkeypatch.setattr(gpu.plans, "MIN_SORTED_ROWS", 300)
    actual, expected = voxelise_both_ways(cells, levels, gpu, device)
    assert torch.equal(actual.point_to_voxel, expected.point_to_voxel)
    maps = zip(actual.neighbours + actual.down, expected.neighbours + expected.down, strict=True)
    for a, b in maps:
        for plan, expected_plan in [(a.plan, b.plan), (a.reverse or a.plan, b.reverse or b.plan)]:
            assert torch.equal(plan.to_table(), expected_plan.to_table())
            bits = plan.masks >> torch.arange(a.offsets, device=device)[:, None]
            assert torch.equal(bits & 1 == 1, plan.sources >= 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "kind, cell_count, in_channels, out_channels",
    [
        ("submanifold", 150, 5, 19),
        ("down", 200, 64, 70),
        ("up", 200, 70, 16),
        ("submanifold", 1, 1, 1),
        ("up", 0, 3, 3),
    ],
)
def test_convolution_and_gradients(
    kind, cell_count, in_channels, out_channels, dtype, gpu, device, monkeypatch
):
    monkeypatch.setattr(gpu.plans, "MIN_SORTED_ROWS", 100)
    monkeypatch.setattr(gpu.conv, "MIN_CHUNK_ROWS", 60)
    gpu_map, reference_map = (
        {"submanifold": v.neighbours[0], "down": v.down[0], "up": v.down[0].transpose_map()}[kind]
        for v in voxelise_both_ways(sample_cells(cell_count), 2, gpu, device)
    )
    # Every dtype holds these values exactly, so only a 16-bit accumulator could change a result.
    x, weight, y_gradient = (
        (16 * torch.randn(shape).to(device)).round() / 16
        for shape in [
            ((gpu_map.reverse or gpu_map.plan).rows, in_channels),
            (gpu_map.offsets, in_channels, out_channels),
            (gpu_map.plan.rows, out_channels),
        ]
    )

    def run_layer(kernel_map, x):
        y = kernel_map.ops.conv_forward(x, weight, kernel_map.plan)
        return y, *kernel_map.compute_gradients(y_gradient, x, weight, True)

    actual = run_layer(gpu_map, x.to(dtype))
    torch.testing.assert_close(actual, run_layer(reference_map, x), atol=1e-4, rtol=1e-5)


def test_weight_gradient_of_a_long_chunk_with_strided_and_misaligned_inputs(
    gpu, device, monkeypatch
):
    monkeypatch.setattr(gpu.conv, "MAX_PROGRAMS", 1)
    row_count = 2500
    plan = gpu.build_identity_plan(row_count, device)
    weight = torch.randn(1, 16, 16).to(device)
    aligned = torch.randn(2, row_count, 16).to(device)
    misaligned = torch.randn(row_count * 16 + 1).to(device)[1:].view(row_count, 16)
    strided = torch.randn(16, row_count).to(device).T
    for x, y_gradient in [aligned, (misaligned, strided), (strided, misaligned)]:
        _, (actual,) = gpu.conv_backward(y_gradient, x, weight, plan, True, False)
        assert_relative_error(actual, x.double().T @ y_gradient.double(), 1e-5)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "row_count, has_copies", [(0, False), (1, False), (2, False), (1100, False), (300, True)]
)
def test_norm_and_gradients(row_count, has_copies, training, gpu, device, monkeypatch):
    monkeypatch.setattr(gpu.norm, "MAX_CHUNKS", 2)
    monkeypatch.setattr(gpu.norm, "MAX_PROGRAMS", 4)
    layer = NormReLU(51).to(device).train(training)
    layer.weight.data.normal_()
    layer.bias.data.normal_()
    parts = [torch.randn(row_count, 19) + 30, torch.randn(row_count, 32)]
    copies = torch.randint(1, 9, [row_count])
    layers = layer, deepcopy(layer).double()
    inputs = [[x.to(m.weight, copy=True).requires_grad_() for x in parts] for m in layers]
    outputs = [
        module(*module_inputs, copies=copies.to(module.weight) if has_copies else None)
        for module, module_inputs in zip(layers, inputs)
    ]
    y_gradient = torch.randn(row_count, 51).to(device)
    y_gradient *= (outputs[0] > 0) == (outputs[1] > 0)  # near zero, rounding decides the slope
    results = []
    for module, module_inputs, y in zip(layers, inputs, outputs):
        y.backward(y_gradient.to(y))
        gradients = [x.grad for x in (*module_inputs, *module.parameters())]
        results.append([y, *module.buffers(), *gradients])
    for actual, expected in zip(*results):
        assert_relative_error(actual, expected, 1e-2 if row_count == 2 else 1e-4)


@pytest.mark.parametrize("sizes", [[1], [3, 700, 40]], ids=str)
def test_sampling_and_ball_query_with_ties(sizes, gpu, device, monkeypatch):
    monkeypatch.setattr(gpu.sampling, "SAMPLING_POINTS", 512)
    xyz = (4 * torch.randn(sum(sizes), 3).to(device)).round() / 4
    starts = torch.tensor([0, *sizes]).cumsum(0)
    samples = gpu.sample_farthest_points(xyz, starts, 20)
    assert torch.equal(samples, reference.sample_farthest_points(xyz, starts, 20))
    for squared_radius in (0.25, 9.0):
        centres = xyz[samples] + (torch.randn(len(sizes), 20, 1).to(device) > 1)
        arguments = xyz, starts, centres, squared_radius, 16
        torch.testing.assert_close(gpu.ball_query(*arguments), reference.ball_query(*arguments))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_unet_in_every_mode_and_dtype(dtype, training, device):
    network = pp.SparseUNet(0.5, widths=(16, 32), width=16).to(device).train(training)
    batch = pp.Batch.from_points([torch.randn(60, 3).to(device)])
    (features, gradients), expected = run_with_float64_copy(network, batch, dtype)
    assert features.dtype == torch.float32
    assert torch.allclose(features.double(), expected[0], 1e-4, 1e-4) == (dtype == torch.float32)
    assert_relative_error(features, expected[0], 0.03)
    assert_relative_error(gradients, expected[1], 1e-3 if dtype == torch.float32 else 0.3)


@needs_gpu
@pytest.mark.parametrize("backbone", ["unet", "pointnet2"])
def test_full_size_backbone(backbone, device):
    network = pp.SparseUNet(0.1) if backbone == "unet" else pp.PointNet2(0.6, sample=20_000)
    clouds = torch.randn(4, 100_000, 3) * torch.tensor([10, 10, 0.1])
    batch = pp.Batch.from_points(list(clouds.to(device)))
    (features, gradients), expected = run_with_float64_copy(
        network.to(device), batch, torch.float32
    )
    # Rounding flips some ReLUs, and in PointNet++ it also changes which row is a ball's maximum.
    feature_tolerance, gradient_tolerance = (1e-4, 2e-2) if backbone == "unet" else (1e-3, 0.1)
    assert_relative_error(features, expected[0], feature_tolerance)
    assert_relative_error(gradients, expected[1], gradient_tolerance)
