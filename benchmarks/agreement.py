"""Measure how many of a tile's predicted labels survive translation, a change of unit and tiling.

python benchmarks/agreement.py RUN TILE.laz
"""

import argparse
import tempfile
from pathlib import Path

import laspy
import numpy as np

import pointprime as pp

TRANSLATION = np.array([3_141_592.65, -2_718_281.83, 987.6])  # metres
METRES_PER_FOOT = 0.3048


def predict_labels(run, xyz, **options):
    """Return the (points,) labels that `pp.predict` writes for (points, 3) `xyz`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "tile.npz")
        np.savez(path, xyz=xyz)
        (file,) = pp.predict(run, path, Path(directory, "out"), **options)["files"]
        return np.load(file["output"])[file["field"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("tile")
    options = parser.parse_args()
    xyz = laspy.read(options.tile).xyz
    expected = predict_labels(options.run, xyz, tile_points=len(xyz))
    for name, variant_xyz, variant_options in [
        ("moved by millions of metres", xyz + TRANSLATION, {}),
        ("in feet", xyz / METRES_PER_FOOT, {"units": "ft"}),
        ("in tiles of a fifth of its points", xyz, {"tile_points": len(xyz) // 5}),
    ]:
        actual = predict_labels(options.run, variant_xyz, **variant_options)
        print(f"{name:35} {(actual == expected).mean():.3%} of {len(xyz):,}")


if __name__ == "__main__":
    main()
