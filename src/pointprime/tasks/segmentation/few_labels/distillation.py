"""Self-training with a frozen teacher: a pretrained backbone and its prior-corrected probe."""

import torch
from torch import Tensor, nn

from pointprime.backbones.encoding import Backbone
from pointprime.data.batch import Batch
from pointprime.data.codes import UNLABELLED
from pointprime.data.stripe_mix import StripeMix
from pointprime.distributed import all_reduce_sum
from pointprime.objectives.cross_entropy import (
    compute_class_weights,
    compute_weighted_cross_entropy,
)
from pointprime.tasks.segmentation.few_labels.batches import CropKind
from pointprime.tasks.segmentation.few_labels.prior_probe import PriorProbe
from pointprime.tasks.segmentation.few_labels.propagation import propagate_by_features
from pointprime.tasks.segmentation.network import Segmenter
from pointprime.tasks.segmentation.self_training import CONFIDENCE_BINS, select_confident

PROPAGATED_WEIGHT = 0.5
PROPAGATED_CLASS_EXPONENT = 0.5  # of each class's inverse frequency
MAX_PSEUDO_LABEL_WEIGHT = 10


class Distillation(nn.Module):
    """Trains `student` on the batches of `DistillationBatches`, with one loss for each kind.

    The teacher labels each crop when it is drawn, so memory does not grow with the data.

    Args:
        student: The network to train.
        backbone: The teacher's backbone, which is frozen.
        probe: The teacher's classifier, which is frozen.
        simulated_frequencies: The (classes,) relative point counts in simulated scenes.
        stripe_mix: Augments the student's input.
        keep: The most confident fraction of each class's pseudo-labels.
    """

    histogram: Tensor  # (classes, CONFIDENCE_BINS) of recent pseudo-labels
    propagated_counts: Tensor  # (classes,) of all propagated labels so far
    simulated_weights: Tensor  # (classes,)

    def __init__(
        self,
        student: Segmenter,
        backbone: Backbone,
        probe: PriorProbe,
        simulated_frequencies: Tensor,
        stripe_mix: StripeMix,
        keep: float,
    ) -> None:
        super().__init__()
        self.student = student
        self.teacher_backbone = backbone.requires_grad_(False).eval()
        self.probe = probe.requires_grad_(False).eval()
        self.stripe_mix = stripe_mix
        self.keep = keep
        class_count = len(simulated_frequencies)
        self.register_buffer("histogram", torch.zeros(class_count, CONFIDENCE_BINS))
        self.register_buffer("propagated_counts", torch.zeros(class_count))
        self.register_buffer("simulated_weights", compute_class_weights(simulated_frequencies))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return a loss for each `CropKind`. That of a kind that the batch lacks is zero."""
        point_kinds = batch.targets["kinds"][batch.cloud_indices]
        labels = self.generate_labels(batch, point_kinds)
        mixed, source_rows = self.stripe_mix.augment_batch(batch.with_labels(labels))
        log_probabilities = self.student.compute_log_probabilities(mixed)
        losses = {}
        for kind, weights in self._compute_class_weights().items():
            kind_labels = torch.where(point_kinds == kind, labels, UNLABELLED)[source_rows]
            loss = compute_weighted_cross_entropy(log_probabilities, kind_labels, weights)
            factor = PROPAGATED_WEIGHT if kind is CropKind.PROPAGATED else 1
            losses[kind.name.lower()] = factor * loss
        return losses

    def _compute_class_weights(self) -> dict[CropKind, Tensor]:
        log_prior = self.probe.log_prior
        prior_weights = compute_class_weights((log_prior - log_prior.min()).exp())
        return {
            CropKind.PSEUDO_LABELLED: prior_weights.clamp(max=MAX_PSEUDO_LABEL_WEIGHT),
            CropKind.SIMULATED: self.simulated_weights,
            CropKind.PROPAGATED: self.propagated_counts.clamp(min=1) ** -PROPAGATED_CLASS_EXPONENT,
        }

    @torch.no_grad()
    def generate_labels(self, batch: Batch, point_kinds: Tensor) -> Tensor:
        """Return the (points,) labels of `batch`, with pseudo-labels and propagated labels."""
        labels = batch.targets["labels"].clone()
        confidences = torch.zeros_like(labels, dtype=torch.float32)
        clouds = zip(labels.split(batch.sizes), confidences.split(batch.sizes))
        for index, (cloud_labels, cloud_confidences) in enumerate(clouds):
            kind = int(batch.targets["kinds"][index])
            if kind == CropKind.SIMULATED:
                continue
            cloud = batch.select_clouds([index])
            encoding = self.teacher_backbone(cloud)
            if kind == CropKind.PSEUDO_LABELLED:
                probabilities = self.probe(encoding.site_features).softmax(1).nan_to_num(0)
                cloud_confidences[:], cloud_labels[:] = encoding.to_points(probabilities).max(1)
            else:
                features = encoding.point_features - self.probe.mean
                voxel_size = self.stripe_mix.voxel_size
                cloud_labels[:] = propagate_by_features(
                    cloud.xyz, features, cloud_labels, voxel_size
                )

        rows = (point_kinds == CropKind.PSEUDO_LABELLED).nonzero()[:, 0]
        is_confident = select_confident(confidences[rows], labels[rows], self.histogram, self.keep)
        labels[rows[~is_confident]] = UNLABELLED
        propagated = labels[(point_kinds == CropKind.PROPAGATED) & (labels != UNLABELLED)]
        self.propagated_counts += all_reduce_sum(propagated.bincount(minlength=len(self.histogram)))
        return labels
