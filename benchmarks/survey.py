"""Measure how a survey's labels, time and memory depend on how it is cut into files.

    python benchmarks/survey.py TILE.laz --out DIR

TILE is cut into four files, whose labels are compared with those of the whole. Then a sample of it
is repeated on square grids of adjacent files, each of which `predict` labels in a new process.
"""

import argparse
import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import laspy
import numpy as np

import pointprime as pp

GRID_SIDES = (10, 20)


def write_subset(las: laspy.LasData, rows: np.ndarray, path: Path, shift=(0, 0)) -> None:
    part = laspy.LasData(deepcopy(las.header), las.points[rows].copy())
    part.xyz = part.xyz + np.append(shift, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    part.write(path)


def measure_agreement(run: str, tile: Path, directory: Path) -> float:
    """Return the share of points whose label in one of four files is that in the whole."""
    las = laspy.read(tile)
    quarters = (las.xyz[:, :2] > np.median(las.xyz[:, :2], 0)) @ [1, 2]
    for index in range(4):
        write_subset(las, quarters == index, directory / f"quarters/{index}.laz")
    (whole,) = pp.predict(run, tile, directory / "whole")["files"]
    expected = np.array(laspy.read(whole["output"]).classification)
    parts = pp.predict(run, directory / "quarters", directory / "parts")["files"]
    matches = (
        laspy.read(part["output"]).classification == expected[quarters == index]
        for index, part in enumerate(parts)
    )
    return sum(map(np.sum, matches)) / len(expected)


def measure_grid(run: str, tile: Path, side: int, file_points: int, directory: Path) -> str:
    """Return the processor time and the peak memory of predicting `side` by `side` files."""
    las = laspy.read(tile)
    rows = np.sort(np.random.default_rng(0).permutation(len(las.points))[:file_points])
    size = np.ptp(las.xyz[:, :2], axis=0)
    for cell in np.ndindex(side, side):
        write_subset(las, rows, directory / "tiles/{:02}-{:02}.laz".format(*cell), size * cell)
    command = ["-m", "pointprime", "predict", run, directory / "tiles", "--out", directory / "out"]
    process = subprocess.Popen([sys.executable, *command, "--overwrite"])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tile", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--run", default="airborne")
    parser.add_argument("--file-points", type=int, default=20_000)
    options = parser.parse_args()
    print(f"Four files agree on {measure_agreement(options.run, options.tile, options.out):.3%}")
    for side in GRID_SIDES:
        directory = options.out / f"grid-{side}"
        cost = measure_grid(options.run, options.tile, side, options.file_points, directory)
        print(f"{side * side} files: {cost}", flush=True)
