"""A pretraining objective as a user would write it, in a module outside the package."""

SOURCE = """
import math

from torch import nn


class Height(nn.Module):
    def __init__(self, backbone, weight: float = 1):
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(backbone.width, 1)
        self.weight = weight

    def forward(self, batch):
        errors = self.head(self.backbone(batch).point_features)[:, 0] - batch.xyz[:, 2]
        return {"height": math.sqrt(self.weight) * errors.square().mean()}
"""


def write_objective_module(directory):
    """Write the module of the method `height_objective:Height`, and return its path."""
    path = directory / "height_objective.py"
    path.write_text(SOURCE)
    return path
