"""What a model knows of each point: its features, its class probabilities and its height."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pointprime.data.batch import Batch
from pointprime.pipeline.spec import ModelBase
from pointprime.tasks.segmentation.heights import measure_heights, split_vegetation
from pointprime.tasks.segmentation.network import Segmenter

HEIGHT_UNIT = 0.05  # metres: heights are encoded linearly up to about this, and then by logarithm
HEIGHT_STEPS = tuple(step / 2 for step in range(-2, 13))  # on that scale, from -6 cm to 10 m
STEP_WIDTH = 0.7


class Descriptors(NamedTuple):
    """The parts of the rows of `PointDescriber`."""

    features: Tensor  # (points, width), of the backbone
    probabilities: Tensor  # (points, classes) of the model's head. Without one, there is one class.
    heights: Tensor  # (points, 1) metres above the predicted ground, or (points, 0) without ground

    def encode_heights(self) -> Tensor:
        """Return soft steps of the heights, from which a linear map can select any band."""
        scaled = torch.asinh(self.heights / HEIGHT_UNIT)[:, :, None]
        return torch.tanh((scaled - scaled.new_tensor(HEIGHT_STEPS)) / STEP_WIDTH).flatten(1)


class PointDescriber(nn.Module):
    """Maps a batch of one cloud to a row for each point. It freezes the network of `model`."""

    def __init__(self, model: ModelBase) -> None:
        super().__init__()
        self.network = model.network.requires_grad_(False).eval()
        self.classes = model.spec.classes if isinstance(model.network, Segmenter) else None
        self._model = model
        self._has_ground = self.classes is not None and self.classes.ground_index is not None

    @torch.no_grad()
    def forward(self, batch: Batch) -> Tensor:
        """Return (points, columns), which `split_rows` divides."""
        encoding = self._model.backbone(batch)
        features = encoding.point_features.float()
        probabilities = features.new_ones(len(features), 1)
        if isinstance(self.network, Segmenter):
            probabilities = self.network.classify_encoding(encoding).float().exp()
        elif self._model.spec.simulation:
            probabilities = self._model.simulated_head(features).float().softmax(1)
        columns = [features, probabilities]
        if self.classes and self._has_ground:
            voxel_size = self._model.spec.preparation.scale
            columns.append(measure_heights(batch, probabilities, self.classes, voxel_size)[:, None])
        return torch.cat(columns, 1).nan_to_num(0)

    def split_rows(self, rows: Tensor, bounds: tuple[float, float] | None = None) -> Descriptors:
        """Divide `rows`. The heights `bounds` replace those of the model's vegetation bands."""
        width = self._model.backbone.width
        end = rows.shape[1] - self._has_ground
        features, probabilities, heights = rows.tensor_split([width, end], 1)
        if self.classes and self.classes.vegetation_heights:
            bounds = bounds or self.classes.vegetation_heights
            probabilities = split_vegetation(probabilities, self.classes, heights[:, 0], bounds)
        return Descriptors(features, probabilities, heights)
