"""The paper's baselines, DepthContrast and BYOL, which compute one embedding for each cloud."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pointprime.backbones.encoding import Backbone
from pointprime.data.batch import Batch
from pointprime.data.views import sample_two_views
from pointprime.objectives.losses import compute_queue_nce
from pointprime.objectives.teacher import EMATeacher
from pointprime.ops import ranks
from pointprime.settings import Augmentation, SceneSettings

EMBEDDING_WIDTH = 128


def _build_mlp(in_channels: int, hidden_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(in_channels, hidden_channels),
        nn.ReLU(),
        nn.Linear(hidden_channels, EMBEDDING_WIDTH),
    )


class SceneEncoder(nn.Module):
    """`backbone`, followed by global max pooling and a projection MLP."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.projector = _build_mlp(backbone.width, 2 * backbone.width)

    def forward(self, batch: Batch) -> Tensor:
        """Return (non-empty clouds, EMBEDDING_WIDTH) embeddings."""
        encoding = self.backbone(batch)
        features = encoding.site_features
        clouds = features.split(encoding.site_counts)
        pooled = [cloud.max(0, keepdim=True).values for cloud in clouds]
        # The empty slice lets `cat` work when every cloud is empty.
        return self.projector(torch.cat([features[:0], *pooled]))


class _SceneObjective(nn.Module):
    settings_table = "scenes"
    view_count = 2

    def __init__(
        self,
        backbone: Backbone,
        settings: SceneSettings | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings or SceneSettings()
        self.augmentation = augmentation or Augmentation()
        self.student = SceneEncoder(backbone)
        self.teacher = EMATeacher(self.student, self.settings.momentum)


class DepthContrast(_SceneObjective):
    """DepthContrast (Zhang et al. 2021), within one input format: MoCo on whole scenes.

    A batch may have the target `scenes`, with a (1, 4) row for each cloud: the index of its file,
    then the x, y and radius of its crop in metres. Queued keys of the same scene are then not used
    as negatives. Without that target, every cloud is assumed to be a different scene.

    Args:
        backbone: The network to pretrain.
        settings: The teacher's EMA decay, the queue length and the temperature.
        augmentation: How the two views are made.
    """

    queue: Tensor  # (queue length, EMBEDDING_WIDTH) keys of earlier steps
    scenes: Tensor  # (queue length, 4) the scene of each key

    def __init__(
        self,
        backbone: Backbone,
        settings: SceneSettings | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(backbone, settings, augmentation)
        self.register_buffer("queue", normalize(torch.randn(self.settings.queue, EMBEDDING_WIDTH)))
        self.register_buffer("scenes", torch.full((len(self.queue), 4), -1, dtype=torch.float64))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss `contrast`, and add the keys of `batch` to the queue."""
        query_views, key_views = sample_two_views(batch, self.augmentation).batch.split_halves()
        keys = normalize(self.teacher(self.student, key_views))
        queries = normalize(self.student(query_views))
        scenes = batch.targets.get("scenes", self.scenes.new_full((len(batch), 4), -1))
        scenes = scenes[[size > 0 for size in batch.sizes]].double()
        excluded = is_same_scene(scenes, self.scenes)
        # The backward pass needs the queue as it is now, so the loss gets a copy.
        loss = compute_queue_nce(
            queries, keys, self.queue.clone(), excluded, self.settings.temperature
        )
        _enqueue_rows(self.queue, keys)
        _enqueue_rows(self.scenes, scenes)
        return {"contrast": loss}


def _enqueue_rows(queue: Tensor, rows: Tensor) -> None:
    """Append every rank's `rows` to `queue` in place, and drop as many of its oldest."""
    all_rows, _ = ranks.joined(rows)
    queue.copy_(torch.cat([queue, all_rows])[-len(queue) :])


def is_same_scene(a: Tensor, b: Tensor) -> Tensor:
    """Return (len(a), len(b)): whether two crops are from one file, and their circles intersect.

    Each row of `a` and `b` is a file index, then x, y and radius in metres.
    """
    distances = (a[:, None, 1:3] - b[:, 1:3]).norm(dim=2)
    same_file = a[:, None, 0] == b[:, 0]
    return same_file & (distances <= a[:, None, 3] + b[:, 3])


class Byol(_SceneObjective):
    """BYOL (Grill et al. 2020). As in the paper's baseline, the teacher starts from random weights.

    Args:
        backbone: The network to pretrain.
        settings: Only `momentum`, the teacher's EMA decay, is used.
        augmentation: How the two views are made.
    """

    def __init__(
        self,
        backbone: Backbone,
        settings: SceneSettings | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(backbone, settings, augmentation)
        self.predictor = _build_mlp(EMBEDDING_WIDTH, 2 * backbone.width)
        for weight in self.teacher.parameters():
            if weight.ndim > 1:
                weight.normal_(0, float(weight.std()))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss `distance`: squared, from each prediction to the other view's target."""
        views = sample_two_views(batch, self.augmentation).batch
        targets = normalize(self.teacher(self.student, views))
        predictions = normalize(self.predictor(self.student(views)))
        swapped_targets = targets.roll(len(targets) // 2, 0)
        return {"distance": ranks.mean((predictions - swapped_targets).square().sum(1))}
