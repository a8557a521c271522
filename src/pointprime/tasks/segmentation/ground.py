"""The input `ground`: a head for each point, which sees its height above the fitted ground."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pointprime.backbones.unet import VoxelEncoding
from pointprime.ops.ground_surface import compute_ground_heights
from pointprime.ops.rows import gather_rows

GROUND_CELL_VOXELS = 2  # the side of the surface's finest cells
SURFACE_COUNT = 3  # each twice as smooth as the one before
HEIGHT_UNIT_VOXELS = 0.3  # heights enter as logarithms, which are linear up to about this
MIN_GROUND_PROBABILITY = 0.4  # of a voxel that contributes to the surface
ENVELOPE_DEVIATION_VOXELS = 0.2  # of the Gaussian by which points above a surface lose weight
HIDDEN_WIDTH = 32
BLOCK_POINTS = 16_384  # at a time in prediction, so that the hidden layer stays in the cache


class PointLogits(NamedTuple):
    """The result of `GroundHead`."""

    logits: Tensor  # (points, classes)
    lowest_points: Tensor  # (voxels,) the index of each voxel's lowest point


class GroundHead(nn.Module):
    """Corrects the logits of each voxel for each of its points.

    A voxel's logits stand for its lowest point, and the surface is fitted to those of the ground.

    Args:
        width: The number of features of a voxel.
        input_count: The number of channels in `Batch.inputs`.
        class_count: The number of logits.
        ground_index: That of the class ground.
        voxel_size: The horizontal size in metres.
    """

    def __init__(
        self, width: int, input_count: int, class_count: int, ground_index: int, voxel_size: float
    ) -> None:
        super().__init__()
        self.ground_index = ground_index
        self.voxel_size = voxel_size
        self.voxel_layer = nn.Linear(width, HIDDEN_WIDTH)
        self.point_layer = nn.Linear(2 + SURFACE_COUNT + input_count, HIDDEN_WIDTH, bias=False)
        self.output_layer = nn.Linear(HIDDEN_WIDTH, class_count, bias=False)
        nn.init.normal_(self.point_layer.weight, std=0.5)
        nn.init.zeros_(self.output_layer.weight)

    def forward(self, encoding: VoxelEncoding, voxel_logits: Tensor) -> PointLogits:
        """Return the logits of the points of `encoding`, from its (voxels, classes) logits."""
        lowest_points = _find_lowest_points(encoding)
        inputs = self._compute_point_inputs(encoding, voxel_logits, lowest_points)
        context = self.voxel_layer(encoding.site_features).float()
        block_points = len(inputs) if self.training or not inputs.is_cpu else BLOCK_POINTS
        blocks = []
        for voxels, block in zip(
            encoding.point_to_site.split(block_points), inputs.split(block_points)
        ):
            hidden = (gather_rows(context, voxels) + self.point_layer(block)).relu_()
            blocks.append(gather_rows(voxel_logits, voxels) + self.output_layer(hidden))
        return PointLogits(torch.cat(blocks), lowest_points)

    @torch.no_grad()
    def _compute_point_inputs(
        self, encoding: VoxelEncoding, voxel_logits: Tensor, lowest_points: Tensor
    ) -> Tensor:
        """Return the heights above the voxel's lowest point and the surfaces, and the inputs."""
        batch = encoding.batch
        probabilities = voxel_logits.float().softmax(1)[:, self.ground_index].nan_to_num(0)
        weights = probabilities.new_zeros(len(batch.xyz))
        weights[lowest_points] = (probabilities - MIN_GROUND_PROBABILITY).clamp(min=0)
        weights /= 1 - MIN_GROUND_PROBABILITY
        clouds = zip(batch.xyz.split(batch.sizes), weights.split(batch.sizes))
        surface_heights = [self._compute_surface_heights(*cloud) for cloud in clouds]
        z = batch.xyz[:, 2].float()
        voxel_heights = z - z[lowest_points][encoding.point_to_site]
        heights = torch.cat([voxel_heights[:, None], torch.cat(surface_heights)], 1)
        heights /= HEIGHT_UNIT_VOXELS * self.voxel_size
        return torch.cat([heights.abs().log1p_().copysign_(heights), batch.inputs], 1)

    def _compute_surface_heights(self, xyz: Tensor, weights: Tensor) -> Tensor:
        """Return the heights above `SURFACE_COUNT` mean surfaces, and above the lower envelope.

        The envelope is refitted twice, with less weight for the points above the last fit (Kraus
        and Pfeifer, 1998). It sinks through undergrowth to the few returns from the ground.
        """
        cell_size = GROUND_CELL_VOXELS * self.voxel_size
        deviation = ENVELOPE_DEVIATION_VOXELS * self.voxel_size
        mean_heights = compute_ground_heights(xyz, weights, cell_size, SURFACE_COUNT)
        rows = weights.nonzero()[:, 0]

        def reduce_weights(heights: Tensor) -> Tensor:
            return weights[rows] * (heights[:, 0] / deviation).clamp(0, 6).square().neg().exp()

        heights = compute_ground_heights(xyz[rows], reduce_weights(mean_heights[rows]), cell_size)
        envelope_weights = weights.index_copy(0, rows, reduce_weights(heights))
        envelope_heights = compute_ground_heights(xyz, envelope_weights, cell_size)
        return torch.cat([mean_heights, envelope_heights], 1)


def _find_lowest_points(encoding: VoxelEncoding) -> Tensor:
    z = encoding.batch.xyz[:, 2].contiguous()
    voxels = encoding.point_to_site
    lowest = z[encoding.site_points].scatter_reduce_(0, voxels, z, "amin")
    candidates = (z == lowest[voxels]).nonzero()[:, 0]
    indices = torch.zeros_like(encoding.site_points)
    return indices.scatter_reduce_(0, voxels[candidates], candidates, "amax")
