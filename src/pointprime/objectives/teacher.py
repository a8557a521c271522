"""A momentum teacher: an exponential moving average (EMA) of a student network."""

from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pointprime.data.batch import Batch
from pointprime.ops.norm import NormReLU

STATISTICS_INTERVAL = 4  # calls between updates of batch norm's running statistics
MIN_NORM_MOMENTUM = 0.1


class EMATeacher(nn.Module):
    """An EMA copy of `network`, which always runs in evaluation mode.

    Batch norm uses the statistics of earlier batches. Those of the current batch would leak into
    the outputs, and the student could match them without learning anything.

    Args:
        network: The student, whose weights are copied.
        decay: The fraction of the teacher's weights that each update keeps.
    """

    calls: Tensor

    def __init__(self, network: nn.Module, decay: float) -> None:
        super().__init__()
        self.network = deepcopy(network).requires_grad_(False).eval()
        self.decay = decay
        self.register_buffer("calls", torch.tensor(0))

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever `mode` is."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, student: nn.Module, batch: Batch) -> Any:
        """Update the EMA with the weights of `student`, then return the output for `batch`."""
        update_average = get_ema_multi_avg_fn(self.decay)
        update_average(list(self.network.parameters()), list(student.parameters()), None)
        output = self.network(batch)
        update_count, remainder = divmod(int(self.calls), STATISTICS_INTERVAL)
        if remainder == 0:
            self._update_statistics(batch, update_count)
        self.calls += 1
        return output

    def _update_statistics(self, batch: Batch, update_count: int) -> None:
        """Add `batch` to the running statistics: a cumulative average at first, then an EMA."""
        for layer in self.network.modules():
            if isinstance(layer, NormReLU):
                layer.momentum = max(1 / (update_count + 1), MIN_NORM_MOMENTUM)
        self.network.train()
        self.network(batch)
        self.network.eval()
