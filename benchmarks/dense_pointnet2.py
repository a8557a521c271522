"""PointNet++ in its usual dense form, initialised from the weights of a `pointprime.PointNet2`.

Neighbours are grouped into (batch, channels, centres, neighbours) tensors for Conv2d and
BatchNorm2d. Sampling is fpsample's bucket method, and neighbours come from SciPy's KD-tree.
"""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import nn

from pointprime.backbones.pointnet2 import LEVELS


def _build_dense_layers(source):
    """Return Conv2d, BatchNorm2d and ReLU layers with the weights of one of our shared MLPs."""
    layers = []
    for weight, norm in zip(source.weights, source.norms):
        conv = nn.Conv2d(*weight.shape, 1, bias=False)
        conv.weight.data.copy_(weight.detach().T[..., None, None])
        batch_norm = nn.BatchNorm2d(weight.shape[1])
        batch_norm.load_state_dict(norm.state_dict(), strict=False)
        layers += [conv, batch_norm, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def _group_points(values, indices):
    """Index (batch, channels, points) `values` with (batch, centres, neighbours) `indices`."""
    flat_indices = indices.flatten(1)[:, None].expand(-1, values.shape[1], -1)
    return values.gather(2, flat_indices).unflatten(2, indices.shape[1:])


def _query_balls(xyz, centres, radius, max_neighbours):
    """Return (centres, max_neighbours) point indices, padded with each ball's first neighbour."""
    thread_count = torch.get_num_threads()
    balls = KDTree(xyz).query_ball_point(centres, radius, return_sorted=True, workers=thread_count)
    return np.array(
        [ball[:max_neighbours] + ball[:1] * (max_neighbours - len(ball)) for ball in balls]
    )


def sample_with_fpsample(cloud, count):
    """Return the indices of `count` farthest points of a (points, 3) array."""
    import fpsample  # installed only in .venv-fpsample; the tests pass another sampler

    return fpsample.bucket_fps_kdline_sampling(cloud, count, h=7, start_idx=0).astype(np.int64)


class DensePointNet2(nn.Module):
    """The dense equivalent of `source`, a `pointprime.PointNet2`.

    Like `source`, it calls `sample_points` once, and each level's centres are a prefix of those.
    """

    def __init__(self, source, sample_points=sample_with_fpsample):
        super().__init__()
        self.sample_points = sample_points
        self.radii = [level.radius for level in source.levels]
        self.levels = nn.ModuleList(map(_build_dense_layers, source.levels))
        self.ups = nn.ModuleList(map(_build_dense_layers, source.ups))

    def forward(self, xyz, inputs):
        """Map (batch, points, 3) `xyz` and (batch, points, channels) to (batch, 1024, 256)."""
        sample_count = LEVELS[0].centre_count
        samples = torch.stack(
            [cloud[self.sample_points(cloud.numpy(), sample_count)] for cloud in xyz]
        )
        x = inputs.mT
        stages = []
        for layers, radius, level in zip(self.levels, self.radii, LEVELS):
            centres = samples[:, : level.centre_count]
            balls = [
                _query_balls(cloud, cloud_centres, radius, level.max_neighbours)
                for cloud, cloud_centres in zip(xyz.numpy(), centres.numpy())
            ]
            indices = torch.from_numpy(np.stack(balls))
            offsets = (_group_points(xyz.mT, indices) - centres.mT[..., None]) / radius
            x = layers(torch.cat([offsets, _group_points(x, indices)], 1))
            x = nn.functional.max_pool2d(x, (1, level.max_neighbours))[..., 0]
            xyz = centres
            stages.append((x, xyz))
        for layers, (skip_features, fine_xyz) in zip(self.ups, stages[2:0:-1]):
            nearest = [KDTree(coarse).query(fine, 3) for coarse, fine in zip(xyz, fine_xyz)]
            distances, indices = (torch.from_numpy(np.stack(part)) for part in zip(*nearest))
            weights = nn.functional.normalize(1 / (distances.to(x) + 1e-8), p=1, dim=2)
            interpolated = (_group_points(x, indices) * weights[:, None]).sum(3)
            x = layers(torch.cat([interpolated, skip_features], 1)[..., None])[..., 0]
            xyz = fine_xyz
        return x.mT
