"""A classifier on frozen features: the simulated head, corrected by a linear probe."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from pointprime.tasks.segmentation.few_labels.features import FeatureSample
from pointprime.tasks.segmentation.few_labels.matching import ClassMatches

# L2 penalties, for a sample of REFERENCE_ROWS. They fall with the square root of its size.
RESIDUAL_PENALTY = 0.1
PLAIN_PENALTY = 0.02
REFERENCE_ROWS = 640
MAX_ITERATIONS = 40
BIAS_UPDATES = 3
MIN_DEVIATION = 0.05
MIN_PRIOR = 1e-4
MAPPING_SMOOTHING = 1e-3
ABSENT_LOGIT = -30  # of a class without labels


def minimise_loss(parameters: Sequence[Tensor], compute_loss: Callable[[], Tensor]) -> None:
    """Fit `parameters` in place, by L-BFGS."""
    optimiser = torch.optim.LBFGS(
        [tensor.requires_grad_() for tensor in parameters],
        max_iter=MAX_ITERATIONS,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def compute_gradients() -> Tensor:
        optimiser.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss.detach()

    optimiser.step(compute_gradients)
    for tensor in parameters:
        tensor.grad = None
        tensor.requires_grad_(False)


def compute_log_prior(logits: Tensor) -> Tensor:
    """Return the (classes,) log of the mean probabilities of (rows, classes) `logits`."""
    return (logits.softmax(1).mean(0) + MIN_PRIOR).log()


class PriorProbe(nn.Module):
    """Maps features to the logits of the user's classes, with the class priors of real points.

    A class without a match has the probability of a plain linear probe. The matched classes share
    the rest as `head` does, and a strongly penalised linear residual then corrects all of them.
    Users label classes evenly and points are not even, so the residual is fitted with the log prior
    subtracted from the logits.

    Args:
        head: The simulated head, in evaluation mode.
        matches: The user's class for some of its outputs.
        sample: The features to fit.
        class_count: The number of the user's classes.
    """

    mean: Tensor  # (width,)
    deviation: Tensor  # (width,)
    mapping: Tensor  # (simulated classes, classes)
    is_unmatched: Tensor  # (classes,)
    plain_weight: Tensor  # (width, classes)
    plain_bias: Tensor  # (classes,)
    residual_weight: Tensor  # (width, classes)
    residual_bias: Tensor  # (classes,)
    log_prior: Tensor  # (classes,)

    def __init__(
        self, head: nn.Module, matches: ClassMatches, sample: FeatureSample, class_count: int
    ) -> None:
        super().__init__()
        self.head = head
        mapping = torch.zeros(head(sample.features).shape[1], class_count)
        mapping[list(matches), list(matches.values())] = 1
        is_matched = mapping.any(0)
        self.register_buffer("mean", sample.background.mean(0))
        self.register_buffer("deviation", sample.background.std(0) + MIN_DEVIATION)
        self.register_buffer("mapping", mapping + MAPPING_SMOOTHING * is_matched)
        self.register_buffer("is_unmatched", ~is_matched)
        for name in ("plain_weight", "residual_weight"):
            self.register_buffer(name, torch.zeros(len(self.mean), class_count))
        for name in ("plain_bias", "residual_bias", "log_prior"):
            self.register_buffer(name, torch.zeros(class_count))

        counts = sample.labels.bincount(minlength=class_count)
        balancing_weights = (counts > 0) / counts.clamp(min=1)
        penalty_factor = math.sqrt(REFERENCE_ROWS / len(sample.labels))
        self._fit_plain_probe(sample, balancing_weights, PLAIN_PENALTY * penalty_factor)
        self._fit_residual(sample, balancing_weights, RESIDUAL_PENALTY * penalty_factor)

    def _standardise_features(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation

    def _compute_plain_logits(self, features: Tensor) -> Tensor:
        return self._standardise_features(features) @ self.plain_weight + self.plain_bias

    def _compute_base_logits(self, features: Tensor) -> Tensor:
        unmatched = self._compute_plain_logits(features).softmax(1) * self.is_unmatched
        matched = normalize(self.head(features).softmax(1) @ self.mapping, p=1)
        remainder = (1 - unmatched.sum(1, keepdim=True)).clamp(min=MIN_PRIOR)
        return (unmatched + remainder * matched + math.exp(ABSENT_LOGIT)).log()

    def _fit_plain_probe(self, sample: FeatureSample, weights: Tensor, penalty: float) -> None:
        self.plain_bias[weights == 0] = ABSENT_LOGIT

        def compute_loss() -> Tensor:
            loss = cross_entropy(
                self._compute_plain_logits(sample.features), sample.labels, weights
            )
            return loss + penalty * self.plain_weight.square().sum()

        minimise_loss([self.plain_weight, self.plain_bias], compute_loss)

    def _fit_residual(self, sample: FeatureSample, weights: Tensor, penalty: float) -> None:
        self.log_prior.copy_(compute_log_prior(self._compute_base_logits(sample.background)))
        adjusted_logits = self._compute_base_logits(sample.features) - self.log_prior
        features = self._standardise_features(sample.features)

        def compute_loss() -> Tensor:
            logits = adjusted_logits + features @ self.residual_weight
            loss = cross_entropy(logits, sample.labels, weights)
            return loss + penalty * self.residual_weight.square().sum()

        minimise_loss([self.residual_weight], compute_loss)
        # The residual must not change the priors.
        logits = self(sample.background)
        for _ in range(BIAS_UPDATES):
            self.residual_bias += self.log_prior - compute_log_prior(logits + self.residual_bias)

    def forward(self, features: Tensor) -> Tensor:
        """Map (rows, width) features to (rows, classes) logits."""
        residual = self._standardise_features(features) @ self.residual_weight + self.residual_bias
        return self._compute_base_logits(features) + residual
