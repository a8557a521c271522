"""A crop of one file, with a model's features and predictions, for a report's 3D view."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from pointprime.data.cache import CloudCache
from pointprime.data.crops import CropSampler
from pointprime.data.scan import Scan
from pointprime.pipeline.predictor import Predictor
from pointprime.pipeline.task import Annotations
from pointprime.report.pca_colours import PcaColours
from pointprime.tasks.registry import get_task

MAX_POINTS = 40_000
CANDIDATE_COUNT = 50  # of positions, of which the most central is shown


class Preview(NamedTuple):
    """The content of a 3D view."""

    xyz: ndarray  # (points, 3) metres, relative to one of the points
    colours: ndarray  # (points, 3) bytes, from the features
    annotations: Annotations


@torch.no_grad()
def make_preview(predictor: Predictor, scan: Scan, spill_directory: Path) -> Preview | None:
    """Return the preview of `scan`, or None if it has no point to show."""
    task_name = predictor.model.spec.task
    task = get_task(task_name) if task_name else None
    config = predictor.config
    label_field = task.get_preview_field(predictor) if task else None
    cache = CloudCache([scan], config, label_field, spill_directory)
    if not len(cache.get_index(0)):
        return None
    sampler = CropSampler(cache, config.window.points if config.window else MAX_POINTS)
    rng = np.random.default_rng(0)
    candidates = task.find_preview_centres(predictor, sampler, rng) if task else None
    if candidates is None:
        candidates = np.array([sampler.sample_centre(rng)[1] for _ in range(CANDIDATE_COUNT)])
    distances = np.linalg.norm(candidates - np.median(candidates, 0), axis=1)
    centre = candidates[distances.argmin()]
    crop = sampler.read_crop(0, centre, rng)
    if not len(crop):
        return None
    batch = config.make_batch([crop]).to(predictor.device)
    colours = PcaColours().colour_features(predictor.compute_features(batch))
    if task is None:
        return Preview(crop.xyz, colours, Annotations())
    return Preview(crop.xyz, colours, task.annotate_preview(predictor, scan, crop, batch, centre))
