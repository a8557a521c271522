"""Replacements for some of VoteNet's loss terms, which converge in far fewer steps."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from pointprime.distributed import all_reduce_sum, get_world_size
from pointprime.ops import ranks
from pointprime.ops.boxes import rotate_xy
from pointprime.tasks.detection.vote_loss import (
    NEGATIVE_DISTANCE,
    OBJECTNESS_WEIGHTS,
    GroundTruth,
    Proposals,
    compute_box_losses,
    find_nearest_boxes,
)

AXIS_CHANNELS = 4  # the cosines and sines of twice and four times a box's yaw
ROOM_FOREGROUND_FRACTION = 0.15  # in a furnished room, at least this many seeds are on objects
# The objectness target rises from 0 to 1 between these overlaps. The overlap is the fraction of a
# true box that its copy at the proposal's centre covers.
MIN_OVERLAP = 0.25
MAX_OVERLAP = 0.65


def compute_tuned_losses(
    proposals: Proposals, truth: GroundTruth, mean_sizes: Tensor
) -> dict[str, Tensor]:
    """Return the weighted terms, whose sum is the loss. `mean_sizes` is (classes, 3).

    `proposals.auxiliary` ends with the axis channels. Outdoors, it starts with a foreground logit.
    """
    is_inside = truth.find_containing_boxes(proposals.seeds)
    assignment = find_nearest_boxes(proposals, truth)
    # VoteNet does not supervise clusters between its two distances, and they become duplicates.
    is_positive = assignment.squared_distances < NEGATIVE_DISTANCE**2
    losses = compute_box_losses(proposals, truth, mean_sizes, assignment, is_positive)
    losses["heading_bin"] = 3 * losses["heading_bin"]
    losses["heading"] = losses["heading"] / 5  # it is noise until the bins are learned
    objectness_loss = _compute_objectness_loss(proposals, assignment.boxes, is_positive)
    losses = _compute_seed_losses(proposals, truth, is_inside) | losses
    if proposals.auxiliary.shape[2] > AXIS_CHANNELS:
        labels = is_inside.any(2).to(assignment.boxes)
        losses = _add_foreground_loss(losses, proposals.auxiliary[..., 0], labels)
    return losses | {"objectness": objectness_loss}


def _add_foreground_loss(
    losses: dict[str, Tensor], logits: Tensor, labels: Tensor
) -> dict[str, Tensor]:
    """Where few seeds are on objects, shift weight from `losses`, which are then mostly noise."""
    foreground_fraction = all_reduce_sum(ranks.mean(labels)) / get_world_size()
    weight = (foreground_fraction / ROOM_FOREGROUND_FRACTION).clamp(max=1)
    seed_losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
    foreground_loss = 40 * (1 - weight) * ranks.mean(seed_losses, 1 + 4 * labels)
    return {name: weight * loss for name, loss in losses.items()} | {"on_object": foreground_loss}


def _compute_seed_losses(
    proposals: Proposals, truth: GroundTruth, is_inside: Tensor
) -> dict[str, Tensor]:
    """Assign each seed to the smallest box that contains it, and weight boxes about equally."""
    volumes = truth.boxes[:, None, :, 3:6].prod(3)
    box_indices = volumes.where(is_inside, torch.inf).argmin(2)
    boxes = truth.gather_boxes(box_indices)
    is_foreground = is_inside.any(2)
    seed_counts = torch.zeros_like(truth.classes).scatter_add_(1, box_indices, is_foreground.long())
    vote_weights = is_foreground / (seed_counts.gather(1, box_indices) + 2)
    vote_errors = (proposals.votes - boxes[..., :3]).abs().sum(2)
    # A seed's neighbourhood shows its box's yaw only modulo 180 or 90 degrees.
    angles = boxes[..., 6:] * boxes.new_tensor([2, 4])
    axis_targets = torch.cat([angles.cos(), angles.sin()], 2)
    axis_errors = (proposals.auxiliary[..., -AXIS_CHANNELS:] - axis_targets).square().sum(2)
    return {
        "vote": 10 * ranks.mean(vote_errors, vote_weights),
        "axis": 4 * ranks.mean(axis_errors, is_foreground),
    }


def _compute_objectness_loss(proposals: Proposals, boxes: Tensor, is_positive: Tensor) -> Tensor:
    """Use soft targets that rise with the centre's accuracy, so the best proposal ranks first."""
    offsets = proposals.centres.detach() - boxes[..., :3]
    box_offsets = torch.cat([rotate_xy(offsets[..., :2], -boxes[..., 6]), offsets[..., 2:]], 2)
    overlaps = (1 - box_offsets.abs() / boxes[..., 3:6].clamp(min=0.3)).clamp(min=0).prod(2)
    ramp = ((overlaps - MIN_OVERLAP) / (MAX_OVERLAP - MIN_OVERLAP)).clamp(0, 1)
    targets = (ramp * is_positive).flatten()
    probabilities = torch.stack([1 - targets, targets], 1)
    logits = proposals.objectness.flatten(0, 1)
    weights = overlaps.new_tensor(OBJECTNESS_WEIGHTS)
    return 5 * ranks.mean(cross_entropy(logits, probabilities, weights, reduction="none"))
