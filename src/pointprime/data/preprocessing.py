"""How points become a model's input. It is saved with the model, and reused in prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray
from pydantic import model_validator

from pointprime.data.batch import Batch
from pointprime.data.cloud import Cloud
from pointprime.data.inputs import Inputs
from pointprime.data.samplers import MAX_WHOLE_CELLS, NearestPointSampler, Sampler, WindowSampler
from pointprime.data.scan import Scan
from pointprime.data.tiling import WINDOW_CELLS
from pointprime.settings import ROOM_RADIUS, Augmentation, ReadOptions, StrictModel


class Window(StrictModel):
    """The area and sample size for a network that has a fixed number of sites for each cloud."""

    radius: float  # metres
    points: int  # that are sampled from a window
    max_whole_cells: int  # a cloud up to this wide is one window, as such clouds were in training

    @model_validator(mode="before")
    @classmethod
    def _infer_max_whole_cells(cls, values: Any) -> Any:
        """Format version 1 did not record it. Its models of rooms saw them whole, and no others."""
        if not isinstance(values, dict):
            return values
        is_indoor = values.get("radius", 0) <= ROOM_RADIUS
        return {"max_whole_cells": MAX_WHOLE_CELLS if is_indoor else WINDOW_CELLS} | values


class PreprocessingConfig(StrictModel):
    """A model's voxel size, inputs and sampling, and statistics of its training data."""

    voxel_size: tuple[float, float, float]  # metres
    inputs: Inputs
    density: float | None = None  # of the training data, in points per square metre
    window: Window | None = None
    density_range: tuple[float, float] | None = None  # over the training files that were sampled
    relief: float | None = None  # metres: the height of the tallest objects in those files
    distinct_share: float = 1  # of their points, which are not duplicates
    is_airborne_only: bool = False  # whether data that is plainly not airborne is refused
    read_options: ReadOptions = ReadOptions()  # the defaults for files that state nothing
    vote_augmentation: Augmentation = Augmentation(scale=0)  # within what training applied

    @property
    def scale(self) -> float:
        """The horizontal voxel size in metres, of which other lengths are multiples."""
        return max(self.voxel_size[:2])

    @property
    def sampler(self) -> Sampler:
        """What selects the points of training crops and of tiles."""
        removes_low_noise = "height" in self.inputs.names  # the input that low noise corrupts
        if self.window:
            return WindowSampler(self.voxel_size, removes_low_noise, **self.window.model_dump())
        return NearestPointSampler(self.voxel_size, removes_low_noise)

    def read_clouds(self, scan: Scan, label_field: str | None) -> Iterator[Cloud]:
        """Yield the chunks of `scan`, with the fields of this model's inputs on its scale."""
        return scan.read_clouds(self.inputs.fields, label_field, self.inputs.intensity_level)

    def compute_channels(self, cloud: Cloud) -> ndarray:
        """Return the (points, channels) float32 inputs of `cloud`."""
        return self.inputs.compute_channels(cloud, self.scale, self.sampler.room_scale)

    def make_batch(self, clouds: Sequence[Cloud], **targets: Sequence[ndarray]) -> Batch:
        """Join `clouds`, which must lie near the origin, where float32 is precise enough."""
        xyz = [cloud.xyz.astype(np.float32) for cloud in clouds]
        batch = Batch.from_points(xyz, list(map(self.compute_channels, clouds)), **targets)
        return replace(batch, sources=tuple(cloud.source for cloud in clouds))
