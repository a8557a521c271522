"""Training crops from scenes that are simulated as training proceeds."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import Cloud, voxel_downsample
from pointprime.data.codes import UNLABELLED
from pointprime.data.crops import sample_index
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.datasets.simulated.sources import SceneSource
from pointprime.seeding import get_crop_key

# A crop comes from a sliding window of scenes. It advances slowly, so that simulation takes under
# a tenth of the time of training on a CPU.
STEPS_PER_SCENE = 8
WINDOW_SCENES = 24
CANDIDATE_SCENES = 6  # of the window, among which a class-balanced centre is drawn
CACHED_SCENES = 2 * WINDOW_SCENES + 4  # timing a run in minutes alternates between two windows
SCENE_STREAM = 1 << 30  # separates the scenes' random numbers from those of the steps
CLASS_WEIGHT_EXPONENT = 0.25  # of the point counts, for drawing a centre's class
SOURCE_NAME = "a simulated scene"


class _Scene(NamedTuple):
    xyz: ndarray  # (points, 3) float32
    labels: ndarray  # (points,) int16 class indices, or UNLABELLED
    class_counts: ndarray  # (classes,)


class SimulatedCropSampler:
    """Draws crops whose codes are class indices. A crop depends only on its generator.

    Args:
        source: Generates the scenes.
        index_by_code: The class index for each simulated class code. Others are UNLABELLED.
        config: The model's preprocessing.
        max_points: The size of a crop.
        one_class_probability: The probability of a class-balanced centre.
    """

    def __init__(
        self,
        source: SceneSource,
        index_by_code: Mapping[int, int],
        config: PreprocessingConfig,
        max_points: int,
        one_class_probability: float,
    ) -> None:
        self.source = source
        self.config = config
        self.max_points = max_points
        self.one_class_probability = one_class_probability
        self._label_table = np.full(max(item.code for item in source.classes) + 1, UNLABELLED)
        self._label_table[list(index_by_code)] = list(index_by_code.values())
        self._scenes: OrderedDict[tuple[int, int], _Scene] = OrderedDict()

    def sample_crop(self, rng: np.random.Generator) -> Cloud:
        """Return a crop around the origin. `rng` is from `make_crop_generator`."""
        key = get_crop_key(rng)
        # The window grows from one scene, so that a short run simulates few.
        newest_index = min(key.step, WINDOW_SCENES) + key.step // STEPS_PER_SCENE
        window = np.arange(max(0, newest_index + 1 - WINDOW_SCENES), newest_index + 1)
        is_balanced = rng.random() < self.one_class_probability
        indices = rng.permutation(window)[: CANDIDATE_SCENES if is_balanced else 1]
        scenes = [self._get_scene(key.seed, index) for index in indices.tolist()]
        counts = np.array([scene.class_counts for scene in scenes])
        if is_balanced and counts.any():
            label = sample_index(rng, counts.sum(0) ** CLASS_WEIGHT_EXPONENT)
            scene = scenes[sample_index(rng, np.sqrt(counts[:, label]))]
            centre_row = rng.choice(np.flatnonzero(scene.labels == label))
        else:
            scene = scenes[0]
            centre_row = rng.integers(len(scene.xyz))
        return self._cut_crop(scene, scene.xyz[centre_row])

    def _cut_crop(self, scene: _Scene, centre: ndarray) -> Cloud:
        x, y, _ = scene.xyz.T
        distances = np.square(x - centre[0]) + np.square(y - centre[1])
        count = min(self.max_points, len(distances))
        rows = np.flatnonzero(distances <= np.partition(distances, count - 1)[count - 1])[:count]
        columns = np.empty((count, 4))
        columns[:, :3] = scene.xyz.take(rows, 0) - centre
        columns[:, 3] = scene.labels[rows]
        return Cloud(columns, has_codes=True, source=SOURCE_NAME)

    def _get_scene(self, seed: int, index: int) -> _Scene:
        key = seed, index
        if key not in self._scenes:
            self._scenes[key] = self._simulate_scene(seed, index)
            if len(self._scenes) > CACHED_SCENES:
                self._scenes.popitem(last=False)
        self._scenes.move_to_end(key)
        return self._scenes[key]

    def _simulate_scene(self, seed: int, index: int) -> _Scene:
        scan = self.source.simulate_scan(np.random.default_rng([seed, SCENE_STREAM, index]))
        cloud = Cloud(np.column_stack([scan.xyz, self._label_table[scan.class_codes]]), True)
        cloud = voxel_downsample(cloud, min(self.config.voxel_size))
        labels = cloud.codes.astype(np.int16)
        counts = np.bincount(labels[labels != UNLABELLED], minlength=self._label_table.max() + 1)
        return _Scene(cloud.xyz.astype(np.float32), labels, counts)
