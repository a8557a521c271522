from copy import deepcopy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pointprime.settings import Settings
from pointprime.training.config import OptimiserConfig
from pointprime.training.muon import (
    ADAM_UPDATE_RMS,
    Muon,
    compute_whitening,
    update_in_batches,
    update_separately,
)
from pointprime.training.schedule import build_optimiser

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class OperatorLog(TorchDispatchMode):
    """Records the operators that are not views."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_whitening_equalises_singular_values_and_keeps_singular_vectors(scale):
    left, _, right = torch.linalg.svd(torch.randn(400, 16), full_matrices=False)
    matrix = left * torch.logspace(0, -1.5, 16) @ right * scale
    (whitening,) = compute_whitening((matrix.T @ matrix)[None], torch.eye(16)[None])
    spectrum = left.T @ matrix @ whitening @ right.T
    assert spectrum.diagonal().min() > 0.6
    assert spectrum.diagonal().max() < 1.25
    assert (spectrum - spectrum.diagonal().diag()).abs().max() < 1e-2


def test_kernel_updates_have_adams_rms_and_other_updates_equal_adams():
    def run_step(name):
        torch.manual_seed(0)
        weights = [torch.zeros(shape, requires_grad=True) for shape in [(27, 8, 16), (8, 4), (4,)]]
        unused = torch.zeros(8, 4, 4, requires_grad=True)
        unused.grad = torch.zeros_like(unused)
        config = OptimiserConfig.from_settings(Settings(optimiser=name))
        optimiser = build_optimiser([*weights, unused], config)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimiser.step()
        assert not unused.any()
        return weights

    kernel, *others = run_step("muon")
    assert 0.6 < kernel.square().mean().sqrt() / (1e-3 * ADAM_UPDATE_RMS) < 1.25
    torch.testing.assert_close(others, run_step("adamw")[1:])


def test_batched_update_equals_separate_updates():
    shapes = [(27, 1, 16), (27, 32, 16), (8, 5, 7), (2, 2, 9), (27, 400, 3), (8, 20, 130)]
    scales = [1, 1e-5, 1e3, 1, 1, 0]
    updates = [scale * torch.randn(shape) for shape, scale in zip(shapes, scales)]
    expected = [torch.randn(shape) for shape in shapes]
    actual = [weight.to(DEVICE, copy=True) for weight in expected]
    update_separately(expected, updates, 0.5, 0.9)
    update_in_batches(actual, [update.to(DEVICE) for update in updates], 0.5, 0.9)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, check_device=False)


def test_batched_update_takes_few_operators_and_reads_no_value():
    def count_operators(kernel_count):
        # A meta tensor has no values, so reading one on the host raises an error.
        weights = [torch.empty(27, 16, 8 + index, device="meta") for index in range(kernel_count)]
        update_in_batches(weights, weights, 0.1, 1.0)  # builds the cached layout
        with OperatorLog() as log:
            update_in_batches(weights, weights, 0.1, 1.0)
        return len(log.operators)

    assert count_operators(2) == count_operators(26) < 40


def test_state_holds_momentum_and_step_and_resumes_exactly():
    def build_optimiser(weight):
        return Muon([{"params": [weight], "whitened": True}], fused=True)

    def run_step(optimiser, weight, gradient):
        weight.grad = gradient.clone()
        optimiser.step()

    weight = torch.randn(8, 4, 4, device=DEVICE, requires_grad=True)
    gradients = torch.randn(2, 8, 4, 4, device=DEVICE)
    optimiser = build_optimiser(weight)
    run_step(optimiser, weight, gradients[0])
    saved = deepcopy(optimiser.state_dict())
    assert saved["state"][0].keys() == {"momentum", "step"}
    torch.testing.assert_close(saved["state"][0]["momentum"], 0.1 * gradients[0])

    resumed_weight = weight.detach().clone().requires_grad_()
    resumed = build_optimiser(resumed_weight)
    resumed.load_state_dict(saved)
    run_step(optimiser, weight, gradients[1])
    run_step(resumed, resumed_weight, gradients[1])
    assert torch.equal(resumed_weight, weight)
