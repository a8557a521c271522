"""The optimiser, and its learning rate at each step."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pointprime.training.config import OptimiserConfig
from pointprime.training.muon import Muon

SGD_MOMENTUM = 0.9
_ADAPTIVE_OPTIMISERS = {"muon": Muon, "adamw": torch.optim.AdamW, "adam": torch.optim.Adam}


def build_optimiser(
    parameters: Sequence[nn.Parameter], config: OptimiserConfig
) -> torch.optim.Optimizer:
    """Return the optimiser of `parameters`. Scales and biases get no weight decay."""
    kernels = [parameter for parameter in parameters if parameter.ndim > 2]
    matrices = [parameter for parameter in parameters if parameter.ndim == 2]
    vectors = [parameter for parameter in parameters if parameter.ndim < 2]
    groups: list[dict[str, Any]] = [
        {"params": kernels, "whitened": True, "weight_decay": config.weight_decay},
        {"params": matrices, "weight_decay": config.weight_decay},
        {"params": vectors, "weight_decay": 0},
    ]
    if config.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=SGD_MOMENTUM, fused=True)
    return _ADAPTIVE_OPTIMISERS[config.optimiser](groups, fused=True)


def compute_learning_rate(config: OptimiserConfig, step: int, step_count: int) -> float:
    """Return the rate at the zero-based `step`: linear warm-up, times cosine or step decay."""
    warm_up_steps = max(math.ceil(config.warm_up * step_count), 1)
    warm_up_factor = min(1, (step + 1) / warm_up_steps)
    if config.decay_at:
        milestone_count = sum(step >= fraction * step_count for fraction in config.decay_at)
        decay_factor = config.decay**milestone_count
    else:
        decay_factor = 1 - (1 - config.decay) * (1 - math.cos(math.pi * step / step_count)) / 2
    return config.learning_rate * warm_up_factor * decay_factor
