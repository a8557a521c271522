"""VoteNet's targets and loss terms. Lengths are in the detector's length unit."""

from math import pi
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, huber_loss

from pointprime.ops import ranks
from pointprime.ops.boxes import is_inside_box

POSITIVE_DISTANCE = 0.3  # a cluster within this distance of a true centre is an object
NEGATIVE_DISTANCE = 0.6  # one beyond this distance of every true centre is background
OBJECTNESS_WEIGHTS = (0.2, 0.8)  # of background and of objects


class Proposals(NamedTuple):
    """The detector's outputs. Each has a first axis of clouds, before the axes given here."""

    seeds: Tensor  # (seeds, 3)
    votes: Tensor  # (seeds, 3)
    clusters: Tensor  # (proposals, 3): the votes that proposals are centred on
    objectness: Tensor  # (proposals, 2) logits
    centres: Tensor  # (proposals, 3)
    heading_bins: Tensor  # (proposals, headings) logits
    heading_residuals: Tensor  # (proposals, headings), in half bin widths
    size_bins: Tensor  # (proposals, classes) logits
    size_residuals: Tensor  # (proposals, 3 * classes), as fractions of each bin's mean size
    classes: Tensor  # (proposals, classes) logits
    auxiliary: Tensor = torch.empty(0)  # (seeds, channels), for `compute_tuned_losses`

    def get_size_residual(self, bins: Tensor) -> Tensor:
        """Return the (clouds, proposals, 3) residuals of the (clouds, proposals) size `bins`."""
        indices = 3 * bins[..., None] + torch.arange(3, device=bins.device)
        return self.size_residuals.gather(2, indices)


class GroundTruth(NamedTuple):
    """The true boxes of a batch. Every cloud has at least one row of padding."""

    boxes: Tensor  # (clouds, boxes, 7)
    classes: Tensor  # (clouds, boxes) class indices, and -1 for padding

    def find_containing_boxes(self, xyz: Tensor) -> Tensor:
        """Return a (clouds, points, boxes) mask of the true boxes that contain each point."""
        return is_inside_box(xyz[:, :, None], self.boxes[:, None]) & (self.classes[:, None] >= 0)

    def gather_boxes(self, indices: Tensor) -> Tensor:
        """Return the (clouds, count, 7) boxes at the (clouds, count) `indices`."""
        return self.boxes.gather(1, indices[..., None].expand(-1, -1, 7))


class Assignment(NamedTuple):
    """The true box whose centre is nearest to each cluster."""

    squared_distances: Tensor  # (clouds, proposals)
    boxes: Tensor  # (clouds, proposals, 7)
    classes: Tensor  # (clouds, proposals)


def compute_vote_targets(xyz: Tensor, truth: GroundTruth) -> tuple[Tensor, Tensor]:
    """Return a foreground mask and three target centres for each of the (clouds, points, 3) `xyz`.

    The (clouds, points, 3, 3) centres are those of the first, the second and the last box that
    contain the point. The first is repeated for a point in fewer than three boxes.
    """
    is_inside = truth.find_containing_boxes(xyz)
    running_counts = is_inside.cumsum(2)
    counts = is_inside.sum(2, keepdim=True)
    ordinals = torch.cat([counts.clamp(max=1), counts.clamp(max=2), counts.where(counts > 2, 1)], 2)
    box_indices = (running_counts[:, :, None] >= ordinals[..., None]).byte().argmax(3)
    cloud_indices = torch.arange(len(xyz), device=xyz.device)[:, None, None]
    return is_inside.any(2), truth.boxes[cloud_indices, box_indices, :3]


def _compute_squared_distances(xyz: Tensor, truth: GroundTruth) -> Tensor:
    """Return (clouds, points, boxes) squared distances to the boxes' centres."""
    return (xyz[:, :, None] - truth.boxes[:, None, :, :3]).square().sum(3)


def find_nearest_boxes(proposals: Proposals, truth: GroundTruth) -> Assignment:
    """Assign a true box to each cluster. In a cloud without boxes, the distances are infinite."""
    squared_distances = _compute_squared_distances(proposals.clusters.detach(), truth)
    minima, indices = squared_distances.where(truth.classes[:, None] >= 0, torch.inf).min(2)
    classes = truth.classes.gather(1, indices).clamp(min=0)
    return Assignment(minima, truth.gather_boxes(indices), classes)


def _compute_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the (clouds, proposals) losses, without reduction."""
    losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), weights, reduction="none")
    return losses.view_as(labels)


def compute_vote_losses(
    proposals: Proposals, truth: GroundTruth, mean_sizes: Tensor
) -> dict[str, Tensor]:
    """Return VoteNet's weighted terms, whose sum is the loss. `mean_sizes` is (classes, 3)."""
    is_foreground, targets = compute_vote_targets(proposals.seeds, truth)
    vote_errors = (proposals.votes[:, :, None] - targets).abs().sum(3).min(2).values
    assignment = find_nearest_boxes(proposals, truth)
    is_positive = assignment.squared_distances < POSITIVE_DISTANCE**2
    is_negative = assignment.squared_distances > NEGATIVE_DISTANCE**2
    weights = vote_errors.new_tensor(OBJECTNESS_WEIGHTS)
    objectness_losses = _compute_cross_entropy(proposals.objectness, is_positive.long(), weights)
    return {
        "vote": 10 * ranks.mean(vote_errors, is_foreground),
        "objectness": 5 * ranks.mean(objectness_losses, is_positive | is_negative),
        **compute_box_losses(proposals, truth, mean_sizes, assignment, is_positive),
    }


def compute_box_losses(
    proposals: Proposals,
    truth: GroundTruth,
    mean_sizes: Tensor,
    assignment: Assignment,
    is_positive: Tensor,
) -> dict[str, Tensor]:
    """Return the weighted centre, heading, size and class terms.

    They are means over the proposals in the (clouds, proposals) mask `is_positive`.
    """
    is_box = truth.classes >= 0
    centre_errors = _compute_squared_distances(proposals.centres, truth)
    nearest_errors = centre_errors.where(is_box[:, None], torch.inf).min(2).values
    nearest_errors = nearest_errors.where(is_positive, 0)

    bin_count = proposals.heading_bins.shape[2]
    bin_width = 2 * pi / bin_count
    headings = (assignment.boxes[..., 6] + bin_width / 2) % (2 * pi) / bin_width  # in bins
    heading_bins = headings.long().clamp(0, bin_count - 1)
    heading_targets = 2 * (headings - heading_bins) - 1
    heading_residuals = proposals.heading_residuals.gather(2, heading_bins[..., None])[..., 0]

    classes = assignment.classes
    size_targets = assignment.boxes[..., 3:6] / mean_sizes[classes] - 1
    size_losses = huber_loss(proposals.get_size_residual(classes), size_targets, "none")

    def average_positives(losses: Tensor) -> Tensor:
        return ranks.mean(losses, is_positive)

    chamfer = average_positives(nearest_errors) + ranks.mean(centre_errors.min(1).values, is_box)
    return {
        "centre": 10 * chamfer,
        "heading_bin": average_positives(
            _compute_cross_entropy(proposals.heading_bins, heading_bins)
        ),
        "heading": 10 * average_positives(huber_loss(heading_residuals, heading_targets, "none")),
        "size_bin": average_positives(_compute_cross_entropy(proposals.size_bins, classes)),
        "size": 10 * average_positives(size_losses.mean(2)),
        "class": average_positives(_compute_cross_entropy(proposals.classes, classes)),
    }
