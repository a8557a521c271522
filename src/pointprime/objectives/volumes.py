"""The `volumes` objective, our reconstruction of the paper's: local contrast and clustering."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pointprime.backbones.encoding import Backbone
from pointprime.backbones.layers import MLPHead
from pointprime.data.batch import Batch
from pointprime.data.views import sample_two_views
from pointprime.objectives.losses import compute_info_nce, compute_swav_loss
from pointprime.ops.rows import gather_rows, scatter_mean
from pointprime.ops.voxels import group_by_cell
from pointprime.settings import Augmentation, VolumesSettings

HIDDEN_WIDTH = 128
EMBEDDING_WIDTH = 64


class Volumes(nn.Module):
    """Splits each cloud into cubes, and matches each cube's mean features between two views.

    Args:
        backbone: The network to pretrain.
        settings: The cube size in metres, the numbers of pairs and of prototypes, the temperature
            and the weight of the clustering loss.
        augmentation: How the two views are made.
    """

    settings_table = "volumes"
    view_count = 2

    def __init__(
        self,
        backbone: Backbone,
        settings: VolumesSettings | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings or VolumesSettings()
        self.augmentation = augmentation or Augmentation()
        self.backbone = backbone
        self.projector = MLPHead(backbone.width, HIDDEN_WIDTH, EMBEDDING_WIDTH)
        prototypes = torch.randn(self.settings.prototypes, EMBEDDING_WIDTH)
        self.prototypes = nn.Parameter(prototypes * EMBEDDING_WIDTH**-0.5)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the losses `contrast` (InfoNCE) and `clustering` (swapped prediction)."""
        embeddings = normalize(self.projector(self.pool_volume_pairs(batch)), dim=1)
        a, b = embeddings.tensor_split(2)
        temperature = self.settings.temperature
        clustering = compute_swav_loss(a, b, normalize(self.prototypes), temperature)
        return {
            "contrast": compute_info_nce(a, b, temperature),
            "clustering": self.settings.cluster_weight * clustering,
        }

    def pool_volume_pairs(self, batch: Batch) -> Tensor:
        """Return the (2 * pairs, width) mean features of random cubes that both views contain.

        The first half of the rows is from the first view, and the second half matches it.
        """
        cube_size = self.settings.size or 1.0
        shifted_xyz = batch.xyz + cube_size * torch.rand(3).to(batch.xyz)
        point_to_cube, cube_count = group_by_cell(
            shifted_xyz, batch.cloud_indices, (cube_size,) * 3
        )

        views, source_indices = sample_two_views(batch, self.augmentation)
        encoding = self.backbone(views)
        first_view_size = sum(views.sizes[: len(batch)])
        view_indices = (encoding.site_points >= first_view_size).long()
        site_to_cube = point_to_cube[source_indices[encoding.site_points]]
        group_indices = site_to_cube + cube_count * view_indices
        site_counts = torch.bincount(group_indices, minlength=2 * cube_count).view(2, cube_count)
        shared_cubes = site_counts.all(0).nonzero()[:, 0]
        shared_cubes = shared_cubes[torch.randperm(len(shared_cubes))[: self.settings.pairs]]
        means = scatter_mean(encoding.site_features, group_indices, 2 * cube_count)
        return gather_rows(means, torch.cat([shared_cubes, shared_cubes + cube_count]))
