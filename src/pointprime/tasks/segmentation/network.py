"""The segmentation network and its losses."""

import torch
from torch import Tensor, nn

from pointprime.backbones.encoding import Backbone, Encoding
from pointprime.backbones.layers import CLASSIFIER_HIDDEN_WIDTH, MLPHead
from pointprime.data.batch import Batch
from pointprime.data.views import augmented
from pointprime.objectives.cross_entropy import compute_weighted_cross_entropy, get_point_weights
from pointprime.ops.rows import gather_rows
from pointprime.seeding import seed_torch
from pointprime.settings import Augmentation
from pointprime.tasks.segmentation.ground import GroundHead, PointLogits
from pointprime.tasks.segmentation.lovasz import compute_lovasz_loss, sample_indices
from pointprime.tasks.segmentation.partial_labels import PartialLabelLoss

VOXEL_LOSS_WEIGHT = 0.5


class Segmenter(nn.Module):
    """A backbone with a two-layer head that has `classes` outputs.

    It trains on a batch whose target `labels` has each point's class index, or UNLABELLED.
    """

    class_weights: Tensor  # (classes,)
    lovasz_weight = 1.0  # of the Lovász-softmax term
    vote_augmentation = Augmentation(scale=0)  # at test time, and for a teacher's input

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.partial_loss: PartialLabelLoss | None = None  # for labels that may be sets of classes
        self.backbone = backbone
        self.decoder, width = backbone.build_decoder()
        self.head = MLPHead(width, CLASSIFIER_HIDDEN_WIDTH, classes)
        self.register_buffer("class_weights", torch.ones(classes), persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the named scalar losses."""
        return self.compute_losses(self.compute_log_probabilities(batch), batch.targets["labels"])

    def compute_log_probabilities(self, batch: Batch) -> Tensor:
        """Return (points, classes) log-probabilities."""
        return self.classify_encoding(self.backbone(batch))

    def classify_encoding(self, encoding: Encoding) -> Tensor:
        """Return (points, classes) log-probabilities, from the output of the backbone."""
        encoding = self.decoder(encoding)
        return encoding.to_points(self.head(encoding.site_features).log_softmax(1))

    def compute_probabilities(self, batch: Batch) -> Tensor:
        """Return (points, classes) probabilities."""
        encoding = self.decoder(self.backbone(batch))
        return encoding.to_points(self.head(encoding.site_features).softmax(1))

    def compute_losses(self, log_probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the losses of (points, classes) `log_probabilities` for (points,) `labels`."""
        losses = {"cross_entropy": self._compute_cross_entropy(log_probabilities, labels)}
        if self.lovasz_weight:
            losses["lovasz"] = self.lovasz_weight * self._compute_lovasz(log_probabilities, labels)
        return losses

    def _compute_cross_entropy(self, log_probabilities: Tensor, labels: Tensor) -> Tensor:
        if self.partial_loss:
            return self.partial_loss.compute_cross_entropy(log_probabilities, labels)
        return compute_weighted_cross_entropy(log_probabilities, labels, self.class_weights)

    def _compute_lovasz(self, log_probabilities: Tensor, labels: Tensor) -> Tensor:
        if self.partial_loss:
            return self.partial_loss.compute_lovasz_loss(log_probabilities, labels)
        rows = sample_indices(get_point_weights(labels, self.class_weights))
        return compute_lovasz_loss(gather_rows(log_probabilities, rows).exp(), labels[rows])

    @torch.no_grad()
    def average_votes(self, batch: Batch, votes: int = 1) -> Tensor:
        """Return (points, classes) probabilities, with test-time augmentation if `votes` > 1.

        The augmentations are seeded, so the result is the same on every call.
        """
        totals = self.compute_probabilities(batch)
        if votes == 1:
            return totals
        with seed_torch(0):
            for _ in range(votes - 1):
                totals += self.compute_probabilities(augmented(batch, self.vote_augmentation))
        return totals / votes


class GroundSegmenter(Segmenter):
    """A segmenter whose labels are finer than a voxel. See `GroundHead` for the arguments."""

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        input_count: int,
        ground_index: int,
        voxel_size: float,
    ) -> None:
        super().__init__(backbone, classes)
        self.ground_head = GroundHead(
            backbone.width, input_count, classes, ground_index, voxel_size
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the losses of the points, and as `voxels` that of each voxel's lowest point."""
        labels = batch.targets["labels"]
        voxel_logits, (logits, lowest_points) = self._compute_logits(self.backbone(batch))
        loss = self._compute_cross_entropy(voxel_logits.log_softmax(1), labels[lowest_points])
        losses = self.compute_losses(logits.log_softmax(1), labels)
        return losses | {"voxels": VOXEL_LOSS_WEIGHT * loss}

    def classify_encoding(self, encoding: Encoding) -> Tensor:
        return self._compute_logits(encoding)[1].logits.log_softmax(1)

    def compute_probabilities(self, batch: Batch) -> Tensor:
        return self._compute_logits(self.backbone(batch))[1].logits.softmax(1)

    def _compute_logits(self, encoding: Encoding) -> tuple[Tensor, PointLogits]:
        voxel_logits = self.head(encoding.site_features)
        return voxel_logits, self.ground_head(encoding, voxel_logits)
