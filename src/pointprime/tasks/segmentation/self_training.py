"""Self-training with a mean teacher (Tarvainen and Valpola 2017), an EMA of the student."""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from pointprime.data.batch import Batch
from pointprime.data.stripe_mix import StripeMix
from pointprime.data.views import augmented
from pointprime.distributed import all_reduce_sum
from pointprime.ops import ranks
from pointprime.ops.rows import gather_rows
from pointprime.settings import SelfTrainingSettings
from pointprime.tasks.segmentation.network import Segmenter

CONFIDENCE_BINS = 100
MAX_THRESHOLD = 0.9  # a pseudo-label of at least this confidence is always kept
HISTOGRAM_DECAY = 0.99  # per forward pass


def select_confident(
    confidences: Tensor, classes: Tensor, histogram: Tensor, keep: float
) -> Tensor:
    """Return a mask of the pseudo-labels among the most confident fraction `keep` of their class.

    One threshold for all classes would remove the rare ones. The (points,) `confidences` and
    `classes` of all ranks are first added to the (classes, CONFIDENCE_BINS) `histogram`, in place.
    """
    bins = (confidences * CONFIDENCE_BINS).long().clamp(max=CONFIDENCE_BINS - 1)
    counts = torch.bincount(classes * CONFIDENCE_BINS + bins, minlength=histogram.numel())
    histogram.mul_(HISTOGRAM_DECAY).add_(all_reduce_sum(counts).view_as(histogram))
    cumulative = histogram.cumsum(1)
    thresholds = (cumulative < (1 - keep) * cumulative[:, -1:]).sum(1)
    thresholds = thresholds.clamp(max=round(MAX_THRESHOLD * CONFIDENCE_BINS))
    return bins >= thresholds[classes]


class SelfTraining(nn.Module):
    """Trains `student` on batches whose target `is_labelled` has one flag for each cloud.

    Before `settings.start`, only the labelled clouds are used. After it, half of each kind are, so
    that a step takes little longer. `stripe_mix` augments the student's input.
    """

    # (classes, CONFIDENCE_BINS): a histogram of recent pseudo-labels. Checkpoints fix its name.
    guesses: Tensor

    def __init__(
        self, student: Segmenter, stripe_mix: StripeMix, settings: SelfTrainingSettings
    ) -> None:
        super().__init__()
        self.student = student
        self.stripe_mix = stripe_mix
        self.settings = settings
        update_ema = get_ema_multi_avg_fn(settings.momentum)
        self.teacher = AveragedModel(student, multi_avg_fn=update_ema, use_buffers=True)
        self.teacher.requires_grad_(False)
        self.register_buffer("guesses", torch.zeros(len(student.class_weights), CONFIDENCE_BINS))
        self._uses_teacher = False
        self._is_teacher_updated = False

    def schedule(self, step: int, steps: int) -> None:
        """Begin `step` of `steps`."""
        self._uses_teacher = step >= self.settings.start * steps
        self._is_teacher_updated = False

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the student's losses, and the pseudo-label loss as `teacher` once it applies."""
        flags = batch.targets["is_labelled"].tolist()
        labelled = [index for index, is_labelled in enumerate(flags) if is_labelled]
        if not self._uses_teacher:
            return self.student(self.stripe_mix.augment_batch(batch.select_clouds(labelled))[0])
        if not self._is_teacher_updated:  # once a step, however many micro-batches it has
            self.teacher.update_parameters(self.student)
            self._is_teacher_updated = True
        labelled = labelled[: math.ceil(len(labelled) / 2)]
        unlabelled = [index for index, is_labelled in enumerate(flags) if not is_labelled]
        unlabelled = unlabelled[: len(labelled)]
        targets, weights = self.generate_pseudo_labels(batch.select_clouds(unlabelled))
        mixed, source_rows = self.stripe_mix.augment_batch(
            batch.select_clouds([*labelled, *unlabelled])
        )
        log_probabilities = self.student.compute_log_probabilities(mixed)

        # Before mixing, the labelled points came first. They get negative rows here.
        target_rows = source_rows - sum(batch.sizes[index] for index in labelled)
        mixed_rows = (target_rows >= 0).nonzero()[:, 0]
        target_rows = target_rows[mixed_rows]
        point_losses = -(gather_rows(log_probabilities, mixed_rows) * targets[target_rows]).sum(1)
        teacher_loss = self.settings.weight * ranks.mean(point_losses, weights[target_rows])
        losses = self.student.compute_losses(log_probabilities, mixed.targets["labels"])
        return losses | {"teacher": teacher_loss}

    @torch.no_grad()
    def generate_pseudo_labels(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the teacher's sharpened (points, classes) probabilities, and (points,) weights.

        The least confident points of each class get a weight of zero.
        """
        teacher = cast(Segmenter, self.teacher.module)
        view = augmented(batch, self.student.vote_augmentation)
        probabilities = teacher.compute_probabilities(view)
        confidences, classes = probabilities.nan_to_num(0).max(1)
        is_confident = select_confident(confidences, classes, self.guesses, self.settings.keep)
        sharpened = nn.functional.normalize(probabilities ** (1 / self.settings.temperature), p=1)
        return sharpened, is_confident * self.student.class_weights.sqrt()[classes]
