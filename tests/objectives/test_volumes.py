from math import log

import pytest
import torch
from simple_streets import simulate_street
from torch.nn.functional import pad

import pointprime as pp
from pointprime.backbones.unet import VoxelEncoding
from pointprime.objectives.health import CollapseMonitor, compute_effective_rank, compute_spread
from pointprime.settings import Augmentation, VolumesSettings


class IdentityBackbone(torch.nn.Module):
    """A backbone whose features are its inputs."""

    width = 4

    def forward(self, batch):
        indices = torch.arange(len(batch.xyz))
        return VoxelEncoding(batch, batch.inputs, indices, indices)


def test_positive_pair_is_the_same_cube_of_the_same_cloud():
    clouds = [10 * torch.rand(4000, 3) for _ in range(2)]
    # Each point's inputs are its original position and a label of its cloud.
    inputs = [pad(xyz, (0, 1), value=label) for xyz, label in zip(clouds, (0, 99))]
    settings = VolumesSettings(size=1.5)
    objective = pp.Volumes(IdentityBackbone(), settings, Augmentation(drop_inputs=0))
    a, b = objective.pool_volume_pairs(pp.Batch.from_points(clouds, inputs)).tensor_split(2)
    assert len(a) > 100
    assert (a - b).abs().max() < 1.5
    assert set(a[:, 3].tolist()) == {0, 99}
    assert len(a.unique(dim=0)) == len(a)


def test_loss_falls_in_a_plain_torch_training_loop():
    batch = pp.Batch.from_points([simulate_street(0, 12, 150).xyz])
    backbone = pp.SparseUNet(0.3, widths=(16, 32, 32))
    objective = pp.Volumes(backbone, VolumesSettings(size=3, pairs=64))
    optimiser = torch.optim.Adam(objective.parameters(), 3e-3)
    contrast_losses = []
    for _ in range(80):
        losses = objective(batch)
        optimiser.zero_grad()
        sum(losses.values()).backward()
        optimiser.step()
        contrast_losses.append(losses["contrast"].item())
    assert sum(contrast_losses[-10:]) / 10 < 0.85 * log(64) < contrast_losses[0]


def test_collapse_metrics_at_their_extremes():
    isotropic = torch.cat([torch.eye(8), -torch.eye(8)])
    rank_one = torch.randn(50, 1) * torch.randn(8)
    assert compute_spread(torch.ones(50, 8)) == pytest.approx(0, abs=1e-6)
    assert compute_spread(isotropic) == pytest.approx(1)
    assert compute_effective_rank(isotropic) == pytest.approx(8)
    assert compute_effective_rank(rank_one) == pytest.approx(1, abs=1e-3)


def test_collapse_raises_at_the_third_consecutive_check():
    batch = pp.Batch.from_points([torch.rand(9, 3)], [torch.ones(9, 4)])
    check = CollapseMonitor(IdentityBackbone(), batch)
    for _ in range(2):
        check.check_collapse(check.compute_metrics())
    with pytest.raises(pp.PointprimeError, match="collapsed"):
        check.check_collapse(check.compute_metrics())
