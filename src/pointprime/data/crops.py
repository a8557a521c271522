"""Random training crops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from pointprime.data.batch import Batch
from pointprime.data.cache import CloudCache
from pointprime.data.cloud import Cloud
from pointprime.data.grid_index import GridIndex
from pointprime.data.no_data import MAX_COORDINATE
from pointprime.data.sources import compute_point_weights
from pointprime.data.terrain import sample_mask
from pointprime.errors import PointprimeError
from pointprime.settings import Source

MAX_SCENE_POINTS = 1_000_000  # a larger file counts as many scenes
THINNING_PROBABILITY = 0.7
MIN_KEPT_SHARE = 1 / 12  # which bounds the points that are read for one crop


def sample_index(rng: np.random.Generator, weights: ndarray) -> int:
    """Return an index with a probability that is proportional to its weight."""
    totals = weights.cumsum()
    return int(totals.searchsorted(rng.random() * totals[-1], "right"))


class CropSampler:
    """Draws crops of at most `max_points` points from the files of `cache`.

    A crop depends only on the generator that is passed in, and not on earlier calls. `sources` may
    weight the files. With `min_density`, in points per square metre, some crops are thinned towards
    it, and cover a larger area in return.
    """

    def __init__(
        self,
        cache: CloudCache,
        max_points: int,
        sources: Sequence[Source] = (),
        min_density: float | None = None,
    ) -> None:
        self.cache = cache
        self.max_points = max_points
        self.min_density = min_density
        paths = [scan.path for scan in cache.scans]
        self.point_weights = compute_point_weights(sources, paths, cache.point_counts)  # by file
        self._file_weights: dict[tuple[int, ...], ndarray] = {}

    def sample_crop(self, rng: np.random.Generator, codes: Sequence[int] | None = None) -> Cloud:
        """Return the crop around a random point with one of `codes`, which becomes its origin."""
        return self.read_crop(*self.sample_centre(rng, codes), rng)

    def sample_centre(
        self, rng: np.random.Generator, codes: Sequence[int] | None = None
    ) -> tuple[int, ndarray]:
        """Return a file's index, and the position of one of its points, drawn uniformly.

        To draw among the points that have one of `codes`, the cache must have counted its codes.
        """
        file_index = self._sample_file(rng, codes)
        index = self.cache.get_index(file_index)
        if codes is None:
            candidates = index.read_runs(np.array([sample_index(rng, index.counts)]))
        else:
            code_counts = self.cache.cached_code_counts[file_index]
            code = codes[sample_index(rng, np.array([code_counts[code] for code in codes]))]
            runs, counts = index.get_runs_with_code(code)
            candidates = index.read_runs(runs[[sample_index(rng, counts)]])
            candidates = candidates.take(candidates.codes == code)
        return file_index, candidates.xyz[rng.integers(len(candidates))]

    def _sample_file(self, rng: np.random.Generator, codes: Sequence[int] | None) -> int:
        counts = self.cache.point_counts if codes is None else self._count_points(tuple(codes))
        weights = counts * self.point_weights
        while weights.any():
            file_index = sample_index(rng, weights)
            if len(self.cache.get_index(file_index)):
                return file_index
            weights = np.where(np.arange(len(weights)) == file_index, 0, weights)
        raise PointprimeError(
            f"{self.cache.scans[0].path}: has no valid points, and no other file has any."
        )

    def _count_points(self, codes: tuple[int, ...]) -> ndarray:
        if codes not in self._file_weights:
            totals = [
                sum(counts[code] for code in codes) for counts in self.cache.cached_code_counts
            ]
            self._file_weights[codes] = np.array(totals)
        return self._file_weights[codes]

    def read_crop(self, file_index: int, centre: ndarray, rng: np.random.Generator) -> Cloud:
        """Return the crop of one file around `centre`, which becomes its origin."""
        index = self.cache.get_index(file_index)
        share = self._sample_kept_share(index, rng)
        crop = self.cache.config.sampler.read_crop(index, centre, int(self.max_points / share), rng)
        if share < 1:
            crop = crop.take(sample_mask(rng, len(crop), share))
        crop.subtract_origin(centre)
        return replace(crop, source=str(self.cache.scans[file_index].path))

    def _sample_kept_share(self, index: GridIndex, rng: np.random.Generator) -> float:
        if not self.min_density or rng.random() >= THINNING_PROBABILITY:
            return 1
        cell_count = len(np.unique(index.cells[0] + 1j * index.cells[1]))
        density = len(index) / (cell_count * index.cell_size**2)
        least = max(self.min_density / density, MIN_KEPT_SHARE, self.max_points / 2 / len(index))
        return min(least, 1) ** rng.random()


@dataclass(frozen=True)
class SceneBatches:
    """The batches of pretraining: crops without labels."""

    sampler: CropSampler

    def __call__(self, rngs: Sequence[np.random.Generator]) -> Batch:
        """Return one crop for each generator.

        The target `scenes` has a row for each crop: its file's index, its x and y, and its radius.
        """
        cache = self.sampler.cache
        crops = []
        scenes = []
        for rng in rngs:
            file_index, centre = self.sampler.sample_centre(rng)
            crop = self.sampler.read_crop(file_index, centre, rng)
            is_one_scene = cache.point_counts[file_index] <= MAX_SCENE_POINTS
            radius = MAX_COORDINATE if is_one_scene else np.hypot(*crop.xyz.T[:2]).max()
            crops.append(crop)
            scenes.append(np.array([[file_index, *centre[:2], radius]]))
        return cache.config.make_batch(crops, scenes=scenes)
