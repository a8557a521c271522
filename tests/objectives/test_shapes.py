from itertools import pairwise

import numpy as np
import pytest
import torch
from simple_streets import simulate_street

import pointprime as pp
from pointprime.objectives import shapes
from pointprime.objectives.geometric_features import (
    HEIGHT_BIN_EDGES,
    NOISE_FLOOR,
    compute_covariance_features,
    compute_height_profile,
)
from pointprime.settings import ShapesSettings


def test_covariance_features_approximate_eigenvalues_of_a_tilted_slab():
    slab = torch.randn(4000, 3) * torch.tensor([4, 1.5, 0.1])
    rotation = torch.linalg.matrix_exp(torch.tensor([[0, 0, 0], [0, 0, -1.0], [0, 1, 0]]))
    xyz = torch.cat([slab, slab @ rotation]) + 900
    cell_indices = torch.arange(2).repeat_interleave(4000)
    flat, tilted = compute_covariance_features(xyz, cell_indices, 2)[[0, -1]].numpy()
    normal_variance = 0.1**2 + NOISE_FLOOR**2
    expected_variances = [18.25, 16 * 2.25 / 18.25, normal_variance, normal_variance]
    assert np.exp(flat[:4]) == pytest.approx(expected_variances, 0.1)
    assert tilted[3] == pytest.approx(flat[3], abs=0.01)
    assert (flat[4], tilted[4]) == pytest.approx((1, np.cos(1) ** 2), abs=0.02)


def test_height_profile_is_a_histogram_of_the_query_column():
    z = torch.randint(-80, 80, (300,)) / 4 + 0.01
    column_indices = torch.randint(3, (300,))
    profiles = compute_height_profile(z + 50, column_indices, torch.arange(9))
    for query, actual in zip(range(9), profiles, strict=True):
        heights = z[column_indices == column_indices[query]] - z[query]
        fractions = [
            ((low - 0.01 <= heights) & (heights < high - 0.01)).float().mean()
            for low, high in pairwise(HEIGHT_BIN_EDGES)
        ]
        expected = torch.stack([*map(torch.sqrt, fractions), (-2 * heights.min()).log1p()])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_input_is_masked_and_targets_use_every_point(monkeypatch):
    objective = pp.Shapes(pp.SparseUNet(0.1, widths=(16, 16)))
    point_counts = {}

    def record_target_points(xyz, cloud_indices, query_indices):
        point_counts["targets"] = len(xyz)
        return objective.moments[:1].repeat(len(query_indices), 1)

    def record_input_points(backbone, arguments):
        point_counts["input"] = len(arguments[0].xyz)

    monkeypatch.setattr(shapes, "compute_geometric_features", record_target_points)
    objective.backbone.register_forward_pre_hook(record_input_points)
    objective(pp.Batch.from_points(list(9 * torch.rand(40, 200, 3))))
    assert point_counts["targets"] == 8000
    assert point_counts["input"] == pytest.approx(0.73 * 8000, 0.1)


def test_loss_falls_in_a_plain_torch_training_loop():
    batch = pp.Batch.from_points([simulate_street(0, 12, 150).xyz])
    objective = pp.Shapes(pp.SparseUNet(0.3, widths=(16, 32, 32)), ShapesSettings(unit=0.3))
    optimiser = torch.optim.Adam(objective.parameters(), 3e-3)
    losses = []
    for _ in range(80):
        optimiser.zero_grad()
        loss = objective(batch)["shape"]
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert sum(losses[-10:]) / 10 < 0.65 * losses[0]


@pytest.mark.parametrize("backbone_class", [pp.SparseUNet, pp.PointNet2])
@pytest.mark.parametrize("sizes", [(1,), (0, 3), (1, 1, 1, 1)])
def test_tiny_clouds_give_a_finite_loss(backbone_class, sizes):
    objective = pp.Shapes(backbone_class(), ShapesSettings(mask=0.9))
    for _ in range(4):
        losses = objective(pp.Batch.from_points([torch.rand(size, 3) for size in sizes]))
        assert losses["shape"].isfinite()
