"""Detect representation collapse, which can happen while the pretraining loss still falls."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pointprime.backbones.encoding import Backbone
from pointprime.data.batch import Batch
from pointprime.errors import Collapsed

MIN_SPREAD = 0.01
MIN_EFFECTIVE_RANK = 1.5
MAX_CONSECUTIVE_FAILURES = 3
MAX_SAMPLED_SITES = 4096


def compute_spread(features: Tensor) -> float:
    """Return the RMS distance of L2-normalised (rows, width) `features` from their mean: 0 to 1."""
    return float(normalize(features, dim=1).var(0, correction=0).sum().sqrt())


def compute_effective_rank(features: Tensor) -> float:
    """Return the effective rank of (rows, width) `features`, from 1 to their width.

    It is the exponential of the entropy of the centred features' normalised singular values.
    """
    probabilities = normalize(torch.linalg.svdvals(features - features.mean(0)), p=1, dim=0)
    return float(torch.special.entr(probabilities).sum().exp())


class CollapseMonitor:
    """Monitors the features of `backbone` on one fixed `batch` for collapse."""

    def __init__(self, backbone: Backbone, batch: Batch) -> None:
        self.backbone = backbone
        self.batch = batch
        self.failure_count = 0

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics `feature_spread` and `effective_rank`."""
        features = self.backbone(self.batch).site_features
        stride = 1 + len(features) // MAX_SAMPLED_SITES
        features = features[::stride].cpu().nan_to_num(0, 0, 0)
        return {
            "feature_spread": compute_spread(features),
            "effective_rank": compute_effective_rank(features),
        }

    def check_collapse(self, metrics: dict[str, float]) -> None:
        """Raise `Collapsed` once `metrics` fail in `MAX_CONSECUTIVE_FAILURES` calls in a row."""
        spread = metrics["feature_spread"]
        effective_rank = metrics["effective_rank"]
        collapsed = spread < MIN_SPREAD or effective_rank < MIN_EFFECTIVE_RANK
        self.failure_count = self.failure_count + 1 if collapsed else 0
        if self.failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise Collapsed(
                f"Pretraining has collapsed: feature_spread is {spread:.2g} (minimum {MIN_SPREAD}) "
                f"and effective_rank is {effective_rank:.2g} (minimum {MIN_EFFECTIVE_RANK}). "
                "Lower learning_rate or weight_decay, and check that voxel_size suits the data."
            )
