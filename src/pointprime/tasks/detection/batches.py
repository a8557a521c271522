"""The training batches of detection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from pointprime.data.batch import Batch
from pointprime.data.crops import CropSampler
from pointprime.data.samplers import WindowSampler
from pointprime.data.tiling import CORE_CELLS
from pointprime.data.views import sample_transforms
from pointprime.ops.boxes import is_inside_box, transform_boxes
from pointprime.settings import Augmentation

NEAR_BOX_PROBABILITY = 0.8  # that a crop is centred near a box, and not on any point


class FileBoxes(NamedTuple):
    """The true boxes of one file."""

    values: ndarray  # (boxes, 7), in metres
    class_indices: ndarray  # (boxes,)


@dataclass(frozen=True)
class DetectionBatches:
    """Augmented windows, with the targets `boxes` and `classes`. Empty boxes are left out."""

    sampler: CropSampler
    boxes: Sequence[FileBoxes]  # of each of the sampler's files
    augmentation: Augmentation
    is_axis_aligned: bool

    def __call__(self, rngs: Sequence[np.random.Generator]) -> Batch:
        crops = []
        boxes = []
        classes = []
        for rng, matrix in zip(rngs, sample_transforms(len(rngs), self.augmentation).double()):
            file_index, centre = self._sample_centre(rng)
            crop = self.sampler.read_crop(file_index, centre, rng)
            values, class_indices = self.boxes[file_index]
            local_boxes = torch.from_numpy(values - np.append(centre, np.zeros(4)))
            is_visible = _find_visible_boxes(torch.from_numpy(crop.xyz), local_boxes)
            crop.xyz[:] = crop.xyz @ matrix.numpy()  # before the inputs, as heights scale with it
            visible = transform_boxes(local_boxes[is_visible], matrix, self.is_axis_aligned)
            crops.append(crop)
            boxes.append(visible.float().numpy())
            classes.append(class_indices[is_visible.numpy()])
        return self.sampler.cache.config.make_batch(crops, boxes=boxes, classes=classes)

    def _sample_centre(self, rng: np.random.Generator) -> tuple[int, ndarray]:
        file_index, centre = self.sampler.sample_centre(rng)
        values = self.boxes[file_index].values
        if len(values) and rng.random() < NEAR_BOX_PROBABILITY:
            windows = self.sampler.cache.config.sampler
            assert isinstance(windows, WindowSampler)
            offset = np.append(rng.uniform(-0.5, 0.5, 2) * CORE_CELLS * windows.cell_size, 0)
            near_box = values[rng.integers(len(values)), :3] + offset
            if len(windows.find_window_runs(self.sampler.cache.get_index(file_index), near_box)):
                centre = near_box
        return file_index, centre


def _find_visible_boxes(xyz: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """Return a mask of the boxes that hold a point of a crop around the origin."""
    max_offsets = xyz[:, :2].abs().amax(0) + boxes[:, 3:5].amax(1, keepdim=True)
    is_near = (boxes[:, :2].abs() <= max_offsets).all(1)
    is_visible = is_near.clone()
    is_visible[is_near] = is_inside_box(xyz[:, None].float(), boxes[is_near].float()).any(0)
    return is_visible
