"""Simulated street scans as files in SemanticKITTI's layout."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pointprime.datasets.simulated.sensor import LabelledScan, SpinningSensor
from pointprime.datasets.simulated.street.layout import simulate_street


def write_scan(directory: Path, number: int, scan: LabelledScan, labelled: bool = True) -> Path:
    """Write `scan` into a sequence's `directory`, with labels if `labelled`. Return its path."""
    path = directory / "velodyne" / f"{number:06}.bin"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.pad(scan.xyz, ((0, 0), (0, 1))).astype("<f4").tofile(path)  # the fourth column is intensity
    if labelled:
        label_path = directory / "labels" / f"{path.stem}.label"
        label_path.parent.mkdir(exist_ok=True)
        ((scan.instance_ids << 16) | scan.class_codes).astype("<u4").tofile(label_path)
    return path


def write_streets(
    directory: Path, seeds: Iterable[int], sensor: SpinningSensor, labelled: bool = True
) -> list[Path]:
    """Simulate and write one scan for each of `seeds`, which is also its file's number."""
    return [
        write_scan(directory, seed, simulate_street(np.random.default_rng(seed), sensor), labelled)
        for seed in seeds
    ]
