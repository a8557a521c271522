"""Selection of the files that make up a fraction of the data."""

from pathlib import Path

import numpy as np

from pointprime.datasets.registry import DATASETS
from pointprime.errors import PointprimeError
from pointprime.settings import Settings


def select_fraction(paths: list[Path], settings: Settings) -> list[Path]:
    """Return `settings.fraction` of `paths`, and at least one.

    With one `settings.seed`, a larger fraction contains every smaller one.
    """
    if settings.subset == "community":
        return _select_community_subset(paths, settings.fraction)
    order = np.random.default_rng(settings.seed).permutation(len(paths))
    file_count = max(1, round(settings.fraction * len(paths)))
    return [paths[index] for index in sorted(order[:file_count])]


def _select_community_subset(paths: list[Path], fraction: float) -> list[Path]:
    for dataset in DATASETS.values():
        subset = dataset.select_community_subset(paths, fraction)
        if subset is not None:
            return subset
    raise PointprimeError(
        f"--subset community: {paths[0]} is not in a dataset that has published subsets. "
        "Name the root of such a dataset, or use --subset seeded."
    )
