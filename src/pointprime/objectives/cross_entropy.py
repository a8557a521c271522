"""Class-weighted cross-entropy, for real and for simulated labels."""

from torch import Tensor

from pointprime.data.codes import UNLABELLED
from pointprime.ops import ranks


def compute_class_weights(counts: Tensor, exponent: float = 1 / 3) -> Tensor:
    """Return a power of each class's inverse frequency, from (classes,) point `counts`."""
    return (counts.max() / counts.clamp(min=1)) ** exponent


def compute_weighted_cross_entropy(
    log_probabilities: Tensor, labels: Tensor, class_weights: Tensor
) -> Tensor:
    """Return the weighted mean over labelled points. Without any, it is zero, with a gradient.

    Args:
        log_probabilities: (points, classes).
        labels: (points,) class indices, or UNLABELLED.
        class_weights: (classes,).
    """
    losses = -log_probabilities.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return ranks.mean(losses, get_point_weights(labels, class_weights))


def get_point_weights(labels: Tensor, class_weights: Tensor) -> Tensor:
    """Return the class weight of each of the (points,) `labels`, or zero if it is UNLABELLED."""
    return class_weights[labels.clamp(min=0)] * (labels != UNLABELLED)
