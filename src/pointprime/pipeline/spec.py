"""Everything about a model besides its weights."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field
from torch import nn

from pointprime.backbones.encoding import Backbone
from pointprime.backbones.layers import CLASSIFIER_HIDDEN_WIDTH, MLPHead
from pointprime.backbones.registry import BACKBONES
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.datasets.classes import Classes
from pointprime.datasets.simulated.sources import Simulation
from pointprime.settings import BackboneName, StrictModel

FORMAT_VERSION = 2


class BoxPriors(StrictModel):
    """What a detector's outputs are relative to."""

    sizes: list[tuple[float, float, float]]  # each class's mean, in metres
    headings: int  # the number of heading bins, which is 1 for axis-aligned boxes
    tuned: bool  # whether it has our losses and suppression, or VoteNet's


class ModelSpec(StrictModel):
    """The metadata of a model file. The field names are the keys of its JSON document."""

    format_version: int = FORMAT_VERSION
    backbone: BackboneName
    backbone_options: dict[str, Any] = Field(default_factory=dict)  # such as the U-Net's widths
    preparation: PreprocessingConfig
    task: str | None = None  # a pretrained backbone has none
    task_options: dict[str, Any] = Field(
        default_factory=dict
    )  # JSON, that only the task interprets
    classes: Classes | None = None
    boxes: BoxPriors | None = None
    simulation: Simulation | None = None  # of a pretrained backbone that has a simulated head
    # Of the files whose labels this model, or one that it started from, was trained on.
    training_fingerprints: tuple[str, ...] = Field(default=(), repr=False)

    def build_backbone(self) -> Backbone:
        """Return the backbone with random weights."""
        return BACKBONES[self.backbone].from_config(self.preparation, **self.backbone_options)


@dataclass(frozen=True)
class ModelBase:
    """A network with its specification, which need not have been saved."""

    spec: ModelSpec
    network: nn.Module

    @property
    def backbone(self) -> Backbone:
        """The part of the network that computes features. Every network has this attribute."""
        assert isinstance(self.network.backbone, Backbone)
        return self.network.backbone

    @property
    def simulated_head(self) -> MLPHead:
        """The classifier of the classes of `spec.simulation`, which must not be None."""
        assert isinstance(self.network.simulated_head, MLPHead)
        return self.network.simulated_head


def wrap_backbone(spec: ModelSpec, backbone: Backbone) -> nn.Module:
    """Return the network of a model that has no task."""
    network = nn.ModuleDict({"backbone": backbone})
    if spec.simulation:
        class_count = len(spec.simulation.classes)
        network["simulated_head"] = MLPHead(backbone.width, CLASSIFIER_HIDDEN_WIDTH, class_count)
    return network
