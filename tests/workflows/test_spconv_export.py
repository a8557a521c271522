"""An exported U-Net against spconv, which runs in a separate environment."""

import os
from copy import deepcopy

import pytest
import torch
from environments import call_in_subprocess, get_peer_python
from samples import site

import pointprime as pp
from pointprime.backbones.export import convert_to_spconv_tensors

SPCONV_PYTHON = get_peer_python("spconv")

pytestmark = pytest.mark.skipif(
    not SPCONV_PYTHON.exists() and not os.environ.get("POINTPRIME_CI"),
    reason="spconv's environment is missing; run `scripts/setup spconv`",
)


def export_gradients(backbone):
    """Return the gradients of `backbone` with spconv's parameter names and layout."""
    holder = deepcopy(backbone)
    for target, source in zip(holder.parameters(), backbone.parameters(), strict=True):
        target.data = source.grad
    return convert_to_spconv_tensors(holder)


def test_exported_unet_has_the_same_features_and_gradients_in_spconv(trained, tmp_path):
    result = pp.export(trained, "spconv", tmp_path / "unet.pth")
    assert "0.2 x 0.2 x 0.2 m" in result["needs"]
    backbone = pp.load_model(trained).backbone.requires_grad_()
    clouds = [site(seed)[0] for seed in range(2)]
    clouds = [xyz - xyz.mean(0) for xyz in clouds]
    batch = pp.Batch.from_points(clouds, [torch.rand(len(xyz), 4) for xyz in clouds])
    output_gradient = torch.randn(len(batch.xyz), backbone.width)

    expected_evaluation, expected_training, expected_gradients = call_in_subprocess(
        SPCONV_PYTHON,
        "spconv_peer:compute_reference",
        torch.load(tmp_path / "unet.pth"),
        batch.xyz,
        batch.cloud_indices,
        batch.inputs,
        output_gradient,
        thread_count=1,  # with more, spconv's results vary from run to run
    )

    features = backbone.eval()(batch).features
    torch.testing.assert_close(features, expected_evaluation, atol=1e-3, rtol=1e-3)
    features = backbone.train()(batch).features
    torch.testing.assert_close(features, expected_training, atol=1e-3, rtol=1e-3)
    features.backward(output_gradient)
    gradients = export_gradients(backbone)
    assert len(expected_gradients) > 70
    for name, expected in expected_gradients.items():
        # Rounding moves a few activations across zero, which changes their ReLU's gradient.
        assert (gradients[name] - expected).norm() < 0.02 * expected.norm(), name
