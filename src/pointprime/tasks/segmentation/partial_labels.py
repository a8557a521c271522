"""Labels that are sets of classes: a point is of one of them, and nobody has said which."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from pointprime.data.cloud import Cloud
from pointprime.data.codes import UNLABELLED
from pointprime.datasets.classes import Classes
from pointprime.objectives.cross_entropy import compute_class_weights, get_point_weights
from pointprime.ops import ranks
from pointprime.ops.ground_surface import compute_ground_heights
from pointprime.ops.rows import gather_rows
from pointprime.tasks.segmentation.ground import GROUND_CELL_VOXELS
from pointprime.tasks.segmentation.lovasz import compute_jaccard_loss, sample_indices

EXCLUDED_LOG_PROBABILITY = -1e4


class LabelTable:
    """Numbers the labels: each class, then each set, then each of those with ground added.

    Args:
        classes: The network's outputs.
        class_sets: The raw codes of each set, by its set code.
        ground_tolerance: The distance in metres from the labelled ground within which any point
            may be ground too.
        voxel_size: In metres.
    """

    def __init__(
        self,
        classes: Classes,
        class_sets: Mapping[int, tuple[int, ...]],
        ground_tolerance: float,
        voxel_size: float,
    ) -> None:
        self.classes = classes
        self.ground_tolerance = ground_tolerance
        self.voxel_size = voxel_size
        class_count = len(classes.codes)
        rows = list(np.eye(class_count, dtype=bool))
        self._index_by_set_code: dict[int, int] = {}
        for set_code, codes in class_sets.items():
            indices = classes.get_class_indices(np.array(codes))
            is_usable = UNLABELLED not in indices  # an ignored class may be the right one
            self._index_by_set_code[set_code] = len(rows) if is_usable else UNLABELLED
            rows.append(np.isin(np.arange(class_count), indices))
        self.membership = np.array(rows)  # (labels, classes), before ground is added

    def get_code_labels(self, codes: ndarray) -> ndarray:
        """Return the (points,) label indices of raw codes and set codes."""
        labels = self.classes.get_class_indices(codes)
        for set_code, index in self._index_by_set_code.items():
            labels[codes == set_code] = index
        return labels

    def get_crop_labels(self, crop: Cloud) -> ndarray:
        """Return the (points,) label indices of `crop`, with the ground tolerance applied."""
        labels = self.get_code_labels(crop.codes)
        is_ground = labels == self.classes.ground_index
        if self.ground_tolerance and is_ground.any():
            heights = compute_ground_heights(
                torch.from_numpy(crop.xyz),
                torch.from_numpy(is_ground),
                GROUND_CELL_VOXELS * self.voxel_size,
            )
            is_near = abs(heights.numpy()[:, 0]) < self.ground_tolerance
            labels[is_near & ~is_ground & (labels != UNLABELLED)] += len(self.membership)
        return labels

    def build_loss(
        self, code_counts: Counter[int], class_balance: float = 1 / 3
    ) -> "PartialLabelLoss":
        """Return the loss for these labels, from the points of each raw code and set code."""
        labels = self.get_code_labels(np.array(list(code_counts), float))
        counts = np.bincount(1 + labels, list(code_counts.values()), 1 + len(self.membership))[1:]
        is_subset = (self.membership[:, None] >= self.membership).all(2)  # column of row
        weights = compute_class_weights(torch.from_numpy(is_subset @ counts).float(), class_balance)
        is_minimal = (counts > 0) & (is_subset @ (counts > 0).astype(int) == 1)
        with_ground = self.membership.copy()
        with_ground[:, self.classes.ground_index or 0] |= bool(self.ground_tolerance)
        membership = torch.from_numpy(np.concatenate([self.membership, with_ground]))
        return PartialLabelLoss(
            membership, weights.repeat(2), membership[: len(counts)][is_minimal]
        )


class PartialLabelLoss(nn.Module):
    """Cross-entropy on each label's summed probability, and the Lovász loss of the smallest sets.

    Args:
        membership: (labels, classes) mask of each label's classes.
        weights: (labels,).
        groups: (groups, classes) mask of the sets that no other label divides.
    """

    log_membership: Tensor
    weights: Tensor
    groups: Tensor
    is_positive: Tensor  # (groups, labels): the label lies within the group
    is_negative: Tensor  # the label and the group are disjoint

    def __init__(self, membership: Tensor, weights: Tensor, groups: Tensor) -> None:
        super().__init__()
        buffers = {
            "log_membership": EXCLUDED_LOG_PROBABILITY * ~membership,
            "weights": weights,
            "groups": groups.float(),
            "is_positive": (groups[:, None] >= membership).all(2),
            "is_negative": ~(groups[:, None] & membership).any(2),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def compute_cross_entropy(self, log_probabilities: Tensor, labels: Tensor) -> Tensor:
        """Return the weighted mean for (points, classes) values and (points,) label indices."""
        allowed = log_probabilities + self.log_membership[labels.clamp(min=0)]
        return ranks.mean(-allowed.logsumexp(1), get_point_weights(labels, self.weights))

    def compute_lovasz_loss(self, log_probabilities: Tensor, labels: Tensor) -> Tensor:
        """Return the mean over the groups. A label that straddles a group does not count for it."""
        rows = sample_indices(get_point_weights(labels, self.weights))
        probabilities = self.groups @ gather_rows(log_probabilities, rows).exp().T
        is_positive = self.is_positive[:, labels[rows]]
        is_decided = is_positive | self.is_negative[:, labels[rows]]
        truth = is_positive.to(probabilities.dtype)
        is_present = is_positive.any(1)
        errors = (truth - probabilities).abs() * is_decided
        return compute_jaccard_loss(errors[is_present], truth[is_present])
