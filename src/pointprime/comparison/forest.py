"""The baseline without a network: extra trees on the geometric features that `shapes` predicts."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from pointprime.data.cloud import compute_cell_keys
from pointprime.data.codes import UNLABELLED, count_codes
from pointprime.data.scan import Scan
from pointprime.data.tiles import Tile, iterate_tiles
from pointprime.datasets.classes import Classes
from pointprime.errors import import_optional
from pointprime.objectives.geometric_features import compute_geometric_features
from pointprime.pipeline.defaults import derive_settings
from pointprime.pipeline.predictor import aggregate_metrics
from pointprime.seeding import seed_torch
from pointprime.settings import Settings
from pointprime.tasks.segmentation.class_discovery import find_classes
from pointprime.tasks.segmentation.file_scores import count_code_pairs
from pointprime.tasks.segmentation.metrics import ConfusionMatrix, SegmentationScores

TREE_COUNT = 200
GRID_SHIFT_COUNT = 4  # over which each feature is averaged
MAX_CLASS_POINTS = 5000  # that the trees are fitted to
PREDICTION_ROWS = 100_000  # at a time, which bounds the memory


class ForestResult(NamedTuple):
    """The scores on the validation files, and the time that training took."""

    scores: SegmentationScores
    seconds: float


class ForestBaseline:
    """Sees the same tiles and inputs as a network with `settings`, and is scored like one."""

    def __init__(self, scans: Sequence[Scan], settings: Settings, spill_directory: Path) -> None:
        derived = derive_settings(settings, scans)
        self._scans = scans
        self._settings = settings
        self._config = derived.spec.preparation.model_copy(update={"window": None})
        self._unit = derived.settings.shapes.unit or self._config.scale
        self._label_field = settings.label_field or "classification"
        self._spill_directory = spill_directory

    def train_and_score(self, validation: Sequence[Scan]) -> ForestResult:
        """Fit the trees to the labelled points, and score them on every point of `validation`."""
        ensemble = import_optional("sklearn.ensemble", "probe", "The baseline 'forest'")
        start_time = time.perf_counter()
        code_counts = Counter[int]()
        for scan in self._scans:
            for cloud in scan.read_clouds((), self._label_field):
                code_counts.update(count_codes(cloud.codes))
        classes = find_classes(code_counts, self._scans, self._settings)
        forest = ensemble.ExtraTreesClassifier(
            TREE_COUNT, random_state=self._settings.seed % 2**32, n_jobs=torch.get_num_threads()
        )
        forest.fit(*self._sample_training_points(classes, code_counts))
        seconds = time.perf_counter() - start_time
        total = aggregate_metrics(
            ConfusionMatrix(classes),
            lambda scan: self._count_confusions(forest, classes, scan),
            validation,
        )
        return ForestResult(total.compute_scores(), seconds)

    def _compute_features(self, tile: Tile, rows: ndarray) -> ndarray:
        """Return the (rows, features) geometric features, followed by the network's inputs."""
        batch = tile.batch
        xyz = batch.xyz / self._unit
        queries = torch.from_numpy(rows)
        with seed_torch(self._settings.seed):
            samples = [
                compute_geometric_features(xyz, batch.cloud_indices, queries)
                for _ in range(GRID_SHIFT_COUNT)
            ]
        return torch.cat([torch.stack(samples).mean(0), batch.inputs[queries]], 1).numpy()

    def _sample_training_points(
        self, classes: Classes, code_counts: Counter[int]
    ) -> tuple[ndarray, ndarray]:
        """Return features and class indices, of about `MAX_CLASS_POINTS` of each class at most."""
        totals = classes.count_class_points(code_counts)
        probabilities = np.array(
            [MAX_CLASS_POINTS / max(totals[code], 1) for code in classes.codes]
        )
        rng = np.random.default_rng(self._settings.seed)
        features = []
        targets = []
        for scan in self._scans:
            for tile in iterate_tiles(scan, self._config, self._label_field, self._spill_directory):
                indices = classes.get_class_indices(tile.codes)
                is_kept = (indices != UNLABELLED) & (
                    rng.random(len(indices)) < probabilities[indices]
                )
                if is_kept.any():
                    features.append(self._compute_features(tile, tile.core[is_kept]))
                    targets.append(indices[is_kept])
        return np.concatenate(features), np.concatenate(targets)

    def _count_confusions(self, forest: Any, classes: Classes, scan: Scan) -> ConfusionMatrix:
        """Like a network, the forest gives one class to all the points of a voxel."""
        matrix = ConfusionMatrix(classes)
        for tile in iterate_tiles(scan, self._config, self._label_field, self._spill_directory):
            matrix.unassigned_counts.update(
                map(classes.get_point_class, tile.low_noise.codes.tolist())
            )
            if not len(tile.core):
                continue
            keys = compute_cell_keys(tile.cloud.xyz[tile.core] / self._config.voxel_size, 1)
            _, first_rows, voxel_indices = np.unique(keys, return_index=True, return_inverse=True)
            features = self._compute_features(tile, tile.core[first_rows])
            parts = np.array_split(features, 1 + len(features) // PREDICTION_ROWS)
            predictions = np.concatenate(list(map(forest.predict, parts)))
            codes = np.array(classes.codes)[predictions[voxel_indices]]
            matrix.add_pairs(count_code_pairs(tile.codes, codes))
        return matrix
