"""Supervision by the labels of simulated scenes, beside `shapes` on the user's scans."""

import torch
from torch import Tensor, nn

from pointprime.backbones.encoding import Backbone
from pointprime.data.batch import Batch
from pointprime.data.views import augmented
from pointprime.objectives.cross_entropy import (
    compute_class_weights,
    compute_weighted_cross_entropy,
)
from pointprime.objectives.shapes import Shapes
from pointprime.settings import Augmentation

SHAPE_WEIGHT = 0.5


class SimulatedSupervision(nn.Module):
    """Cross-entropy on the target `labels`, which real crops have as UNLABELLED.

    `shapes` applies to all crops of the steps in which the target `has_real_crop` is true. That
    flag is the same on all ranks, as `shapes` synchronises them.

    Args:
        backbone: The network to pretrain.
        head: Maps its features to the logits of the simulated classes.
        frequencies: The (classes,) relative point counts.
        shapes: The self-supervised objective around `backbone`, or None if no crop is real.
        augmentation: How the clouds are transformed.
    """

    class_weights: Tensor  # (classes,)

    def __init__(
        self,
        backbone: Backbone,
        head: nn.Module,
        frequencies: Tensor,
        shapes: Shapes | None,
        augmentation: Augmentation,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.shapes = shapes
        self.augmentation = augmentation
        self.register_buffer("class_weights", compute_class_weights(frequencies), persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss `simulated`, and `shape` in a step that has a real crop."""
        labels = batch.targets["labels"]
        losses = {}
        if self.shapes and batch.targets["has_real_crop"][0]:
            shape_loss, encoding, visible_points = self.shapes.encode_masked(batch)
            losses["shape"] = SHAPE_WEIGHT * shape_loss
            labels = labels[visible_points]
        else:
            encoding = self.backbone(augmented(batch, self.augmentation))
        loss = compute_weighted_cross_entropy(
            self.head(encoding.site_features).log_softmax(1),
            labels[encoding.site_points],
            self.class_weights,
        )
        if self.shapes and not losses:  # DDP needs a gradient for every parameter
            unused = torch.stack([tensor.sum() for tensor in self.shapes.head.parameters()])
            loss = loss + 0 * unused.sum()
        return {"simulated": loss} | losses
