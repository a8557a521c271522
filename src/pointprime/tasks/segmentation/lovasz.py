"""The Lovász-softmax loss (Berman et al. 2018): a surrogate for one minus the mean IoU."""

import torch
from torch import Tensor

SAMPLE_SIZE = 4096  # points. The loss sorts them once for each class, so it is given a sample.


def compute_lovasz_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the mean loss of the classes in the (points,) `labels`.

    `probabilities` has the shape (points, classes).
    """
    present_classes = labels.unique()
    truth = (labels == present_classes[:, None]).to(probabilities.dtype)
    return compute_jaccard_loss((truth - probabilities.T[present_classes]).abs(), truth)


def compute_jaccard_loss(errors: Tensor, truth: Tensor) -> Tensor:
    """Return the mean over the rows of the (classes, points) `errors` from the binary `truth`."""
    errors, order = errors.sort(dim=1, descending=True, stable=True)
    truth = truth.gather(1, order)
    # Column k is 1 - IoU if the k + 1 points of largest error are misclassified, and no other.
    totals = truth.sum(1, keepdim=True)
    jaccard_losses = 1 - (totals - truth.cumsum(1)) / (totals + (1 - truth).cumsum(1))
    increments = jaccard_losses.diff(dim=1, prepend=torch.zeros_like(totals))
    return (errors * increments).sum() / max(len(truth), 1)


def sample_indices(weights: Tensor) -> Tensor:
    """Return about SAMPLE_SIZE indices, by systematic sampling with the (points,) `weights`.

    The result is empty if all weights are zero.
    """
    cumulative = weights.cumsum(0)
    quantiles = (torch.arange(SAMPLE_SIZE) + torch.rand(())).to(cumulative) / SAMPLE_SIZE
    indices = torch.searchsorted(cumulative, quantiles * cumulative[-1:].sum(), right=True)
    indices = indices[indices < len(weights)]
    return indices[weights[indices] > 0]  # a GPU's rounded cumsum may rise at a weight of zero
