"""Heights above the predicted ground, and the vegetation classes that they decide."""

from typing import NamedTuple

import torch
from torch import Tensor

from pointprime.data.batch import Batch
from pointprime.datasets.asprs import ASPRS_VEGETATION
from pointprime.datasets.classes import Classes
from pointprime.ops.ground_surface import compute_ground_heights
from pointprime.pipeline.predictor import Predictor
from pointprime.tasks.segmentation.ground import GROUND_CELL_VOXELS


class TilePrediction(NamedTuple):
    """What a segmenter gives for the points of one tile."""

    probabilities: Tensor  # (points, classes)
    heights: Tensor | None  # (points,) metres above the ground, if they were needed


def _get_band_indices(classes: Classes) -> list[int]:
    return [classes.codes.index(code) for code in ASPRS_VEGETATION]


def _sum_vegetation(probabilities: Tensor, classes: Classes) -> Tensor:
    low, medium, high = (probabilities[:, index] for index in _get_band_indices(classes))
    return low + medium + high


def measure_heights(
    batch: Batch, probabilities: Tensor, classes: Classes, voxel_size: float
) -> Tensor:
    """Return the (points,) metres above the surface through the points predicted to be ground."""
    assert classes.ground_index is not None
    largest, indices = probabilities.max(1)
    is_ground = indices == classes.ground_index
    if classes.vegetation_heights:
        is_ground &= largest >= _sum_vegetation(probabilities, classes)
    return compute_ground_heights(batch.xyz, is_ground, GROUND_CELL_VOXELS * voxel_size)[:, 0]


def split_vegetation(
    probabilities: Tensor, classes: Classes, heights: Tensor, bounds: tuple[float, float]
) -> Tensor:
    """Return (points, classes) probabilities in which each point's band has all three's share."""
    vegetation = _sum_vegetation(probabilities, classes)
    bands = torch.bucketize(heights.contiguous(), heights.new_tensor(bounds), right=True)
    probabilities = probabilities.clone()
    for band, index in enumerate(_get_band_indices(classes)):
        probabilities[:, index] = vegetation * (bands == band)
    return probabilities


def predict_tile(predictor: Predictor, batch: Batch) -> TilePrediction:
    """Run the network on one cloud, and apply any bands of vegetation and ground tolerance."""
    probabilities = predictor.network.average_votes(batch, predictor.options.votes)
    bounds = predictor.options.vegetation_heights or predictor.classes.vegetation_heights
    if not (bounds or predictor.options.height or predictor.classes.ground_tolerance):
        return TilePrediction(probabilities, None)
    classes = predictor.classes.model_copy(update={"vegetation_heights": bounds})
    heights = measure_heights(batch, probabilities, classes, predictor.config.scale)
    if bounds:
        probabilities = split_vegetation(probabilities, classes, heights, bounds)
    if classes.ground_tolerance:  # training left the class of these points open
        rows = (heights.abs() < classes.ground_tolerance) & (
            probabilities.max(1).indices != classes.ground_index
        )
        probabilities[rows] = torch.eye(len(classes.codes))[classes.ground_index].to(probabilities)
    return TilePrediction(probabilities, heights)
