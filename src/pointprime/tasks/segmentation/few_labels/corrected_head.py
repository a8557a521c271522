"""A model's own predictions, corrected by a linear probe on a few labels."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot

from pointprime.datasets.asprs import ASPRS_VEGETATION
from pointprime.datasets.classes import Classes
from pointprime.tasks.segmentation.few_labels.bands import fit_vegetation_heights
from pointprime.tasks.segmentation.few_labels.descriptors import Descriptors, PointDescriber
from pointprime.tasks.segmentation.few_labels.features import FeatureSample
from pointprime.tasks.segmentation.few_labels.matching import ClassMatches, match_by_affinity
from pointprime.tasks.segmentation.few_labels.prior_probe import (
    MIN_DEVIATION,
    compute_log_prior,
    minimise_loss,
)
from pointprime.tasks.segmentation.head_transfer import match_shared_classes
from pointprime.tasks.segmentation.heights import split_vegetation

# L2 penalties, for REFERENCE_LABELS. They fall with the square root of the label count.
FEATURE_PENALTY = 0.05
UNMATCHED_FEATURE_PENALTY = 0.01  # of a class that the model does not know
HEIGHT_PENALTY = 0.002  # and of the biases
REFERENCE_LABELS = 300
MIN_PROBABILITY = 6e-4  # so that labels can overrule a model that is certain
UNMATCHED_PROBABILITY = 0.02
PRIOR_ITERATIONS = 3  # with more, the priors of rare classes collapse
PRIOR_EXPONENT = 0.85  # under one, as a rare class has its best IoU below a probability of 0.5


class CorrectedHead(nn.Module):
    """Maps the rows of `describer` to the logits of `classes`, after fitting `sample`.

    Labels that were chosen by their features, as by `suggest`, have the true class probabilities.
    Those that were chosen by class, such as 50 of each, do not, so the priors are then estimated on
    the unlabelled points by expectation maximisation (Saerens et al. 2002).
    """

    mapping: Tensor  # (the model's classes, classes)
    floor: Tensor  # (classes,) probabilities that are added to the model's
    mean: Tensor  # (width,)
    deviation: Tensor  # (width,)
    weight: Tensor  # (features, height steps and a one; classes)
    offset: Tensor  # (classes,)

    def __init__(self, describer: PointDescriber, classes: Classes, sample: FeatureSample) -> None:
        super().__init__()
        self._split_rows = describer.split_rows
        self._classes = classes
        self.vegetation_heights = _fit_bands(describer, classes, sample)
        labelled = self._split_rows(sample.features, self.vegetation_heights)
        background = self._split_rows(sample.background, self.vegetation_heights)
        self.matches = _match_classes(describer.classes, classes, labelled, sample.labels)
        class_count = len(classes.codes)
        mapping = torch.zeros(labelled.probabilities.shape[1], class_count)
        mapping[list(self.matches), list(self.matches.values())] = 1
        self.register_buffer("mapping", mapping)
        floor = torch.where(mapping.any(0), MIN_PROBABILITY, UNMATCHED_PROBABILITY)
        self.register_buffer("floor", floor)
        self.register_buffer("mean", background.features.mean(0))
        self.register_buffer("deviation", background.features.std(0).nan_to_num() + MIN_DEVIATION)
        input_count = self._compute_inputs(labelled).shape[1]
        self.register_buffer("weight", torch.zeros(input_count, class_count))
        self.register_buffer("offset", torch.zeros(class_count))

        self._fit_weight(labelled, sample.labels)
        if self._are_labels_typical(sample):
            self._fit_with_priors(labelled, background, sample)

    def _compute_inputs(self, descriptors: Descriptors) -> Tensor:
        features = (descriptors.features - self.mean) / self.deviation
        ones = features.new_ones(len(features), 1)
        return torch.cat([features, descriptors.encode_heights(), ones], 1)

    def _compute_base_logits(self, descriptors: Descriptors) -> Tensor:
        probabilities = descriptors.probabilities @ self.mapping + self.floor
        if self.vegetation_heights:
            heights = descriptors.heights[:, 0]
            bounds = self.vegetation_heights
            probabilities = split_vegetation(probabilities, self._classes, heights, bounds)
        return (normalize(probabilities, p=1) + MIN_PROBABILITY**2).log()

    def _fit_weight(self, labelled: Descriptors, labels: Tensor) -> None:
        inputs = self._compute_inputs(labelled)
        base_logits = self._compute_base_logits(labelled) + self.offset
        penalties = torch.full_like(self.weight, HEIGHT_PENALTY)
        is_matched = self.mapping.any(0)
        penalties[: len(self.mean)] = is_matched * FEATURE_PENALTY
        penalties[: len(self.mean)] += ~is_matched * UNMATCHED_FEATURE_PENALTY
        penalties *= math.sqrt(REFERENCE_LABELS / len(labels))

        def compute_loss() -> Tensor:
            loss = cross_entropy(base_logits + inputs @ self.weight, labels)
            return loss + (penalties * self.weight.square()).sum()

        minimise_loss([self.weight.zero_()], compute_loss)

    def _are_labels_typical(self, sample: FeatureSample) -> bool:
        """Return whether the labelled points are easier than the median point of their class."""
        confidences, predicted = self(sample.features).softmax(1).max(1)
        other_confidences, other_predicted = self(sample.background).softmax(1).max(1)
        ranks = [torch.empty(0)]
        for index in other_predicted.unique():
            others = other_confidences[other_predicted == index].sort().values
            correct = confidences[(predicted == index) & (sample.labels == index)]
            ranks.append(torch.searchsorted(others, correct) / len(others))
        return bool(torch.cat(ranks).mean() > 0.5)

    def _fit_with_priors(
        self, labelled: Descriptors, background: Descriptors, sample: FeatureSample
    ) -> None:
        counts = sample.labels.bincount(minlength=len(self.offset)) + 1
        log_shares = (counts / counts.sum()).log()
        log_prior = compute_log_prior(self._compute_base_logits(background))
        self.offset += log_shares - log_prior
        self._fit_weight(labelled, sample.labels)
        self.offset -= log_shares
        log_likelihoods = self(sample.background)
        for _ in range(PRIOR_ITERATIONS):
            log_prior = compute_log_prior(log_likelihoods + log_prior)
        self.offset += PRIOR_EXPONENT * log_prior

    def forward(self, rows: Tensor) -> Tensor:
        """Map (points, columns) rows to (points, classes) logits."""
        descriptors = self._split_rows(rows, self.vegetation_heights)
        correction = self._compute_inputs(descriptors) @ self.weight + self.offset
        return self._compute_base_logits(descriptors) + correction


def _fit_bands(
    describer: PointDescriber, classes: Classes, sample: FeatureSample
) -> tuple[float, float] | None:
    """Return the bounds of the vegetation, if both the model and `classes` have its three bands."""
    source = describer.classes
    if not (source and source.vegetation_heights) or classes.ground_index is None:
        return None
    source_bands = [source.codes.index(code) for code in ASPRS_VEGETATION]
    shared = match_shared_classes(source, classes)
    bands = [classes.codes.index(code) for code in ASPRS_VEGETATION if code in classes.codes]
    if list(map(shared.get, bands)) != source_bands:
        return None
    rows, label_bands = (sample.labels[:, None] == torch.tensor(bands)).nonzero().T
    background = describer.split_rows(sample.background)
    # The lowest vegetation is predicted as ground.
    is_natural = background.probabilities[:, [source.ground_index, *source_bands]].sum(1) > 0.5
    return classes.vegetation_heights or fit_vegetation_heights(
        describer.split_rows(sample.features).heights[rows, 0].numpy(),
        label_bands.numpy(),
        background.heights[is_natural, 0].numpy(),
        source.vegetation_heights,
    )


def _match_classes(
    source: Classes | None, classes: Classes, labelled: Descriptors, labels: Tensor
) -> ClassMatches:
    """Match by name, and then by what the model predicts at the labelled points."""
    if labelled.probabilities.shape[1] == 1:
        return {}
    shared = match_shared_classes(source, classes) if source else {}
    membership = normalize(one_hot(labels, len(classes.codes)).float(), p=1, dim=0)
    affinities = (labelled.probabilities.T @ membership).numpy()
    matches = match_by_affinity({value: key for key, value in shared.items()}, affinities)
    if source and source.vegetation_heights:  # a band without labels goes with the next one
        bands = [source.codes.index(code) for code in ASPRS_VEGETATION]
        for band, other in ((1, 2), (0, 1), (1, 0), (2, 1)):
            if bands[other] in matches:
                matches.setdefault(bands[band], matches[bands[other]])
    return matches
