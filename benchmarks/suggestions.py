"""Compare suggested labels with twice as many random ones, on a classified airborne tile.

    python benchmarks/suggestions.py TILE.laz --out DIR

Every label is answered from the tile's own classes. The score is the mean IoU of codes 1 to 6.
"""

import argparse
from pathlib import Path
from statistics import fmean

import laspy
import numpy as np

import pointprime as pp

CODES = range(1, 7)
ROUND_COUNT = 2
ROUND_LABELS = 60
RANDOM_LABELS = 240


def write_labels(las: laspy.LasData, indices: list[int], path: Path) -> Path:
    """Write the points at `indices` with their classes. A point of another class is skipped."""
    rows = np.column_stack([las.xyz, las.classification])[indices]
    rows = rows[np.isin(rows[:, 3], CODES)]
    np.savetxt(path, rows, "%.12g", ",", header="x,y,z,class", comments="")
    return path


def score_labels(run: str, tile: Path, labels: Path) -> float:
    model = pp.finetune(tile, labels.with_suffix(""), labels=labels, init=run, overwrite=True)
    scores = pp.evaluate(model["run"], tile)["classes"]
    return fmean(entry["iou"] for entry in scores if entry["code"] in CODES and entry["points"])


def collect_suggested_labels(run: str, tile: Path, seed: int, directory: Path) -> Path:
    las = laspy.read(tile)
    indices = []
    labels = None
    for _ in range(ROUND_COUNT):
        options = {"count": ROUND_LABELS, "labels": labels, "seed": seed, "overwrite": True}
        points = pp.suggest(run, tile, directory / "next.csv", **options)["points"]
        indices += [point["index"] for point in points]
        labels = write_labels(las, indices, directory / f"suggested-{seed}.csv")
    return labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tile", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--run", default="airborne")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    cloud = laspy.read(options.tile)
    for seed in range(options.seeds):
        suggested = collect_suggested_labels(options.run, options.tile, seed, options.out)
        drawn = np.random.default_rng(seed).choice(len(cloud.points), RANDOM_LABELS, replace=False)
        random = write_labels(cloud, drawn.tolist(), options.out / f"random-{seed}.csv")
        for path in (suggested, random):
            print(f"{path.stem}: {score_labels(options.run, options.tile, path):.1f}", flush=True)
