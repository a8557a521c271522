"""The `shapes` objective: from a masked cloud, regress local geometric features of the full one."""

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from pointprime.backbones.encoding import Backbone, Encoding
from pointprime.backbones.layers import MLPHead
from pointprime.data.batch import Batch
from pointprime.data.views import augmented
from pointprime.distributed import all_reduce_sum
from pointprime.objectives.geometric_features import FEATURE_COUNT, compute_geometric_features
from pointprime.ops import ranks
from pointprime.ops.rows import gather_rows
from pointprime.ops.voxels import group_by_cell
from pointprime.settings import Augmentation, ShapesSettings

HIDDEN_WIDTH = 128
MASK_CUBE_SIZES = 2, 4, 8  # voxels


def sample_visible_points(batch: Batch, voxel_size: float, mask_ratio: float) -> Tensor:
    """Mask random cubes of `batch`, and return the indices of the points that remain.

    Args:
        batch: The clouds.
        voxel_size: The unit of `MASK_CUBE_SIZES`, in metres.
        mask_ratio: About the mean fraction of points to mask. Each cloud draws its ratio between
            zero and twice this, so that the network also sees nearly complete clouds.
    """
    cloud_probabilities = torch.rand(len(batch)) * 2 * mask_ratio / len(MASK_CUBE_SIZES)
    mask_probabilities = cloud_probabilities.to(batch.inputs)[batch.cloud_indices]
    visible = torch.ones_like(mask_probabilities, dtype=torch.bool)
    for cube_size in MASK_CUBE_SIZES:
        cell_size = (cube_size * voxel_size,) * 3
        point_to_cube, cube_count = group_by_cell(batch.xyz, batch.cloud_indices, cell_size)
        draws = torch.rand(cube_count).to(mask_probabilities)
        visible &= draws[point_to_cube] >= mask_probabilities
    return visible.nonzero()[:, 0]


class Shapes(nn.Module):
    """Masked regression of geometric features, the default objective.

    The targets are computed from the points alone, so it needs one view and cannot collapse.

    Args:
        backbone: The network to pretrain.
        settings: The unit length in metres, the mask ratio, and the number of sites in the loss.
        augmentation: How the clouds are transformed.
    """

    settings_table = "shapes"

    moments: Tensor  # (2, FEATURE_COUNT) the mean and the mean square of all targets so far
    seen: Tensor  # the number of those targets

    def __init__(
        self,
        backbone: Backbone,
        settings: ShapesSettings | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings or ShapesSettings()
        self.augmentation = augmentation or Augmentation()
        self.backbone = backbone
        self.head = MLPHead(backbone.width, HIDDEN_WIDTH, FEATURE_COUNT)
        self.register_buffer("moments", torch.zeros(2, FEATURE_COUNT))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss `shape`: smooth L1, on the standardised features of random sites."""
        return {"shape": self.encode_masked(batch)[0]}

    def encode_masked(self, batch: Batch) -> tuple[Tensor, Encoding, Tensor]:
        """Return the loss, the encoding of the visible points, and their indices in `batch`."""
        voxel_size = self.settings.unit or 0.1
        batch = augmented(batch, self.augmentation)
        visible_points = sample_visible_points(batch, voxel_size, self.settings.mask)
        encoding = self.backbone(batch.take(visible_points))
        site_indices = torch.randperm(len(encoding.site_points))[: self.settings.sites]
        site_indices = site_indices.sort().values.to(visible_points.device)
        query_indices = visible_points[encoding.site_points[site_indices]]
        grid_xyz = (batch.xyz / voxel_size).float()
        targets = compute_geometric_features(grid_xyz, batch.cloud_indices, query_indices)
        targets = self._standardise_targets(targets)
        predictions = self.head(gather_rows(encoding.site_features, site_indices))
        losses = smooth_l1_loss(predictions, targets, reduction="none", beta=0.5)
        return ranks.mean(losses), encoding, visible_points

    def _standardise_targets(self, targets: Tensor) -> Tensor:
        """Add `targets` to the cumulative moments, then scale them to zero mean and variance 1."""
        sums = all_reduce_sum(torch.stack([targets.sum(0), targets.square().sum(0)]))
        count = all_reduce_sum(targets.new_tensor(len(targets)))
        self.seen += count
        self.moments += (sums - count * self.moments) / self.seen.clamp(min=1)
        mean, mean_square = self.moments
        variance = (mean_square - mean.square()).clamp(min=1e-4)
        return (targets - mean) * variance.rsqrt()
