import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pointprime.ops.norm import NormReLU
from pointprime.ops.rows import gather_rows, scatter_mean

part_widths = st.sampled_from([(16,), (48,), (5,), (16, 32), (7, 16), (16, 16, 16)])


@pytest.mark.parametrize("training", [True, False])
@given(st.sampled_from([5, 64, 65, 700]), part_widths, st.booleans())
def test_layer_equals_batch_norm_on_concatenated_and_repeated_rows(
    training, row_count, widths, repeated
):
    torch.manual_seed(row_count)
    layer = NormReLU(sum(widths)).train(training)
    for tensor in layer.state_dict().values():
        tensor.uniform_(0.5, 1.5)
    batch_norm = nn.BatchNorm1d(sum(widths)).double().train(training)
    batch_norm.load_state_dict(layer.state_dict(), strict=False)
    parts = [(3 * torch.randn(row_count, width) + 20).requires_grad_() for width in widths]
    repeats = torch.randint(1, 4, (row_count,)) if repeated else torch.ones(row_count).long()

    y = layer(*parts, copies=repeats.float() if repeated else None)
    dense_input = torch.cat(parts, 1).double().repeat_interleave(repeats, 0)
    expected_y = batch_norm(dense_input).relu()[repeats.cumsum(0) - 1]
    y_gradient = torch.randn_like(y)

    def collect_results(module, output):
        gradients = torch.autograd.grad(output, [*parts, *module.parameters()], y_gradient)
        return [output, module.running_mean, module.running_var, *gradients]

    actual = collect_results(layer, y)
    expected = collect_results(batch_norm, expected_y)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("row_count", [0, 1, 2])
@pytest.mark.parametrize("width", [16, 5])
def test_tiny_batches_give_finite_gradients_and_statistics(row_count, width):
    layer = NormReLU(width)
    x = torch.randn(row_count, width, requires_grad=True)
    layer(x).sum().backward()
    assert all(tensor.isfinite().all() for tensor in (x.grad, layer.weight.grad, *layer.buffers()))
    assert layer.running_mean.any() == (row_count == 2)


def test_nan_propagates_through_relu():
    assert NormReLU(16).eval()(torch.full((3, 16), torch.nan)).isnan().all()


@given(st.lists(st.integers(0, 5), max_size=40), st.sampled_from([1, 16, 19, 64]))
def test_gather_and_scatter_mean_equal_dense_form_with_gradients(group_indices, width):
    group_indices = torch.tensor(group_indices, dtype=torch.int64)
    x = torch.randn(len(group_indices), width, requires_grad=True)
    membership = (group_indices == torch.arange(6)[:, None]).float()
    expected_y = (membership @ x / membership.sum(1, keepdim=True).clamp(min=1))[group_indices]
    y = gather_rows(scatter_mean(x, group_indices, 6), group_indices)
    y_gradient = torch.randn_like(x)
    torch.testing.assert_close(y, expected_y)
    torch.testing.assert_close(
        torch.autograd.grad(y, x, y_gradient), torch.autograd.grad(expected_y, x, y_gradient)
    )
