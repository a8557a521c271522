"""Stripe mixing, as in LaserMix (Kong et al. 2023), for labelled crops.

With few labelled scenes, a network otherwise memorises which objects stand beside which.
"""

from dataclasses import dataclass, replace
from math import cos, pi, sin

import torch
from torch import Tensor

from pointprime.data.batch import Batch
from pointprime.data.views import augmented
from pointprime.settings import Augmentation

MIN_STRIPE_VOXELS = 20
MAX_STRIPE_VOXELS = 80
GROUND_QUANTILE = 0.1  # of a crop's heights


@dataclass(frozen=True)
class StripeMix:
    """Mixes the crops of a batch, and then applies the geometric part of `augmentation`."""

    augmentation: Augmentation
    voxel_size: float  # metres

    def augment_batch(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Return the new batch with its `labels`, and the row in `batch` of each of its points."""
        mixed, rows = mix_stripes(batch, self.voxel_size, self.augmentation.mix or 0)
        mixed = mixed.with_labels(batch.targets["labels"][rows])
        return augmented(mixed, self.augmentation), rows


def mix_stripes(batch: Batch, voxel_size: float, probability: float) -> tuple[Batch, Tensor]:
    """With `probability`, swap every other stripe between a cloud and its partner.

    Cloud `i` of the first half of the batch is the partner of cloud `i` of the second half. The
    clouds must lie around the origin, and their ground levels are aligned. Returns the new batch,
    and the row in `batch` of each of its points.
    """
    pair_count = len(batch) // 2
    draws = torch.rand(pair_count, 4).tolist()
    if all(draw >= probability for draw, *_ in draws):
        return batch, torch.arange(len(batch.xyz), device=batch.xyz.device)
    xyz = batch.xyz.clone()
    cloud_indices = batch.cloud_indices.clone()
    xyz_by_cloud = xyz.split(batch.sizes)
    indices_by_cloud = cloud_indices.split(batch.sizes)
    for first, (draw, angle, width_share, phase) in enumerate(draws):
        pair = (first, first + pair_count)
        if draw >= probability or not all(batch.sizes[cloud] for cloud in pair):
            continue
        width_voxels = MIN_STRIPE_VOXELS + width_share * (MAX_STRIPE_VOXELS - MIN_STRIPE_VOXELS)
        width = voxel_size * width_voxels
        for cloud, partner in (pair, pair[::-1]):
            x, y, z = xyz_by_cloud[cloud].unbind(1)
            z -= z[:: 1 + len(z) // 1000].quantile(GROUND_QUANTILE)
            stripes = (x * cos(pi * angle) + y * sin(pi * angle)) / width + 2 * phase
            indices_by_cloud[cloud].masked_fill_(stripes % 2 < 1, partner)
    cloud_indices, rows = cloud_indices.sort(stable=True)
    return replace(batch, xyz=xyz).take(rows, cloud_indices), rows
