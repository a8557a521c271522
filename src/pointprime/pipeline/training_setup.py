"""What a task or an objective is given for training, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from pointprime.backbones.encoding import Backbone
from pointprime.data.crops import CropSampler
from pointprime.data.scan import Scan
from pointprime.data.shared_cache import SharedCloudCache
from pointprime.pipeline.defaults import DefaultsPolicy, Derived, derive_settings
from pointprime.pipeline.spec import ModelBase, ModelSpec
from pointprime.seeding import seed_torch
from pointprime.settings import ResolvedSettings, Settings
from pointprime.training.loader import BatchSource

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class TrainingRequest:
    """The user's settings and checked files."""

    settings: Settings
    scans: list[Scan]
    unlabelled: list[Scan]  # to self-train on
    start: ModelBase | None  # the model of `--init`
    spill_directory: Path

    def derive_settings(self, policy: DefaultsPolicy | None = None) -> Derived:
        """Return the complete settings, and the specification of a model without a task."""
        return derive_settings(
            self.settings, self.scans, self.start.spec if self.start else None, policy
        )

    def make_sampler(
        self, derived: Derived, label_field: str | None = None, scans: list[Scan] | None = None
    ) -> CropSampler:
        """Return a sampler of `scans`, by default the training files, that reads `label_field`."""
        config = derived.spec.preparation
        cache = SharedCloudCache(scans or self.scans, config, label_field, self.spill_directory)
        settings = derived.settings
        sources = () if scans else settings.sources
        return CropSampler(cache, settings.crop_points, sources, settings.augmentation.min_density)

    def build_model(
        self, spec: ModelSpec, build_network: Callable[[ModelSpec, Backbone], nn.Module]
    ) -> ModelBase:
        """Return a model with seeded random weights, or with the backbone weights of `start`."""
        with seed_torch(self.settings.seed):
            model = ModelBase(spec, build_network(spec, spec.build_backbone()))
        if self.start:
            model.backbone.load_pretrained(self.start.backbone)
        model.backbone.requires_grad_(not (spec.task and self.settings.freeze))
        return model


@dataclass(frozen=True)
class TrainingSetup:
    """Everything that the trainer needs."""

    settings: ResolvedSettings
    model: ModelBase
    module: nn.Module  # maps a batch to named losses, and contains the model's network
    batches: BatchSource
    label_picture: "Image | None" = None  # for the user to check the labels' convention
    view_count: int = 1  # of each crop, which multiplies the memory of a step
    max_default_steps: int | None = None  # limits a length that the user has not given
