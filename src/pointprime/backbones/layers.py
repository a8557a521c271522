"""Multilayer perceptrons on (rows, channels) features."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from pointprime.ops.conv import apply_linear
from pointprime.ops.norm import NormReLU

CLASSIFIER_HIDDEN_WIDTH = 64  # of the segmentation head, and of the simulated head that it may copy


class SharedMLP(nn.Module):
    """The parameters of linear layers, each with batch norm and ReLU. A subclass defines `forward`.

    `widths` has the input's channel count, then that of each layer.
    """

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(in_channels, out_channels) * (2 / in_channels) ** 0.5
            for in_channels, out_channels in pairwise(widths)
        )
        self.norms = nn.ModuleList(NormReLU(width) for width in widths[1:])


class MLPHead(SharedMLP):
    """The MLP head of a task or an objective. Its last layer is linear, with a bias.

    `widths` has the channel counts of the input, of each hidden layer and of the output.
    """

    def __init__(self, *widths: int) -> None:
        super().__init__(*widths[:-1])
        self.output = nn.Parameter(torch.randn(widths[-2:]) * widths[-2] ** -0.5)
        self.bias = nn.Parameter(torch.zeros(widths[-1]))

    def forward(self, x: Tensor) -> Tensor:
        """Map (rows, widths[0]) to (rows, widths[-1])."""
        for weight, norm in zip(self.weights, self.norms):
            x = norm(apply_linear(x, weight), inplace=True)
        return apply_linear(x, self.output) + self.bias
