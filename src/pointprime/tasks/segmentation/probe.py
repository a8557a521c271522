"""A linear probe: how well a backbone's features separate classes during pretraining."""

import math
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from pointprime.data.cache import CloudCache
from pointprime.data.cloud import Cloud
from pointprime.data.codes import UNLABELLED
from pointprime.data.crops import CropSampler
from pointprime.datasets.classes import Classes
from pointprime.datasets.discovery import Data, find_files
from pointprime.datasets.palette import assign_colours
from pointprime.distributed import is_main_process
from pointprime.errors import import_optional
from pointprime.pipeline.inputs import make_scan_opener, open_scans
from pointprime.pipeline.training_setup import TrainingSetup
from pointprime.tasks.segmentation.batches import ClassSampler
from pointprime.tasks.segmentation.class_discovery import find_classes
from pointprime.tasks.segmentation.task import SegmentationTask
from pointprime.training.run_directory import PROBE_FILE
from pointprime.training.run_writer import RunWriter

MAX_FILES = 8
CROP_COUNT = 12
MAX_CROP_POINTS = 20_000
POINT_COUNT = 3000  # divided evenly among the classes
TSNE_POINT_COUNT = 1200
SNAPSHOT_COUNT = 3  # of the features, after that of the random weights


class FeatureMap(NamedTuple):
    """A t-SNE of the probe's features at one step."""

    step: int
    accuracy: float  # of the linear classifier, in percent
    xy: ndarray  # (points, 2)
    names: ndarray  # (points,): each point's class name
    colours: dict[str, str]  # of the classes that are present


def _sample_labelled_crops(
    data: Data, setup: TrainingSetup, writer: RunWriter, rng: np.random.Generator
) -> tuple[list[Cloud], Classes]:
    """Return crops from a few of the files `data`, each centred on a random class."""
    settings = setup.settings
    config = setup.model.spec.preparation
    field = settings.label_field or "classification"
    task = SegmentationTask()
    paths = find_files(data, "train", settings.label_file)
    scans = open_scans(
        paths[:: math.ceil(len(paths) / MAX_FILES)],
        make_scan_opener(settings),
        config.inputs.fields,
        partial(task.check_label_source, field=field),
        task.list_label_files,
    )
    writer.reserve_file(PROBE_FILE)
    cache = CloudCache(scans, config, field, writer.directory.path)
    sampler = CropSampler(cache, min(settings.crop_points, MAX_CROP_POINTS))
    code_counts = cache.count_codes()
    classes = find_classes(code_counts, scans, settings)
    class_sampler = ClassSampler(code_counts, classes)
    crops = [
        sampler.sample_crop(rng, class_sampler.sample_codes(rng, one_class_probability=1))
        for _ in range(CROP_COUNT)
    ]
    return crops, classes


def _sample_balanced_rows(labels: ndarray, rng: np.random.Generator) -> ndarray:
    """Return up to POINT_COUNT shuffled indices into `labels`, with a quota for each class."""
    rows_by_class = [np.flatnonzero(labels == label) for label in np.setdiff1d(labels, UNLABELLED)]
    quota = POINT_COUNT // len(rows_by_class)
    sampled_rows = [rng.permutation(rows)[:quota] for rows in rows_by_class]
    return rng.permutation(np.concatenate(sampled_rows))


class Probe:
    """A fixed sample of the labelled files `data`, on which the backbone of `setup` is measured.

    Its features at a few steps are saved in the run of `writer`, so that they survive a resume.
    """

    def __init__(
        self, data: Data, setup: TrainingSetup, writer: RunWriter, device: torch.device
    ) -> None:
        import_optional("sklearn", "probe", "--probe")
        rng = np.random.default_rng(0)
        crops, classes = _sample_labelled_crops(data, setup, writer, rng)
        labels = classes.get_class_indices(np.concatenate([crop.codes for crop in crops]))
        class_names = np.array([classes.get_name(code) for code in classes.codes])
        self._directory = writer.directory
        self._backbone = setup.model.backbone
        self._batch = setup.model.spec.preparation.make_batch(crops).to(device)
        self._rows = _sample_balanced_rows(labels, rng)
        self._names = class_names[labels[self._rows]]
        self._colours = assign_colours(sorted(self._names.tolist()), classes.get_colours())
        self._is_training_point = self._batch.cloud_indices.cpu().numpy()[self._rows] % 2 == 0
        # An untrained backbone has no running statistics, so a copy uses those of the batch.
        self._snapshots = {"0": self._compute_features(deepcopy(self._backbone).train())}
        if writer.is_resumed and writer.run.has_file(PROBE_FILE):
            with np.load(writer.directory.path / PROBE_FILE) as saved:
                if np.array_equal(saved["names"], self._names):
                    self._snapshots |= {step: saved[step] for step in saved if step != "names"}

    @torch.no_grad()
    def _compute_features(self, backbone: torch.nn.Module) -> ndarray:
        return backbone(self._batch).point_features[self._rows].cpu().numpy()

    def _compute_accuracy(self, features: ndarray) -> float:
        """Fit a linear classifier on half of the crops, and return its accuracy on the others."""
        from sklearn.linear_model import RidgeClassifier
        from sklearn.preprocessing import scale

        is_training = self._is_training_point
        if len(set(self._names[is_training])) < 2 or is_training.all():
            return 0
        features = scale(features.astype(float))
        classifier = RidgeClassifier(alpha=10).fit(features[is_training], self._names[is_training])
        return 100 * float(classifier.score(features[~is_training], self._names[~is_training]))

    def measure_accuracy(self, step: int, steps: int) -> dict[str, float]:
        """Return `probe_accuracy` in percent on rank 0, at `step` of `steps`."""
        if not is_main_process():
            return {}
        features = self._compute_features(self._backbone)
        last_snapshot_step = max(map(int, self._snapshots))
        if SNAPSHOT_COUNT * step // steps > SNAPSHOT_COUNT * last_snapshot_step // steps:
            self._snapshots[str(step)] = features
            with self._directory.write_file(PROBE_FILE) as path, path.open("wb") as stream:
                np.savez(stream, allow_pickle=False, names=self._names, **self._snapshots)
        return {"probe_accuracy": self._compute_accuracy(features)}

    def compute_feature_maps(self) -> list[FeatureMap]:
        """Return a t-SNE of each snapshot of the features."""
        from sklearn.manifold import TSNE

        names = self._names[:TSNE_POINT_COUNT]
        tsne = TSNE(perplexity=min(30, len(names) / 3), max_iter=500, init="random", random_state=0)
        maps = []
        for step, features in self._snapshots.items():
            xy = tsne.fit_transform(features[:TSNE_POINT_COUNT])
            accuracy = self._compute_accuracy(features)
            maps.append(FeatureMap(int(step), accuracy, xy, names, self._colours))
        return maps
