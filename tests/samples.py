"""Small inputs that many tests share."""

import os
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
import simple_streets as simulated

DATA = Path(os.environ.get("POINTPRIME_DATA", Path(__file__).parents[2] / "shared" / "data"))
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="POINTPRIME_DATA names no real scans")

QUICK = {"steps": 3, "crops": 2, "crop_points": 800}
MAP_ORIGIN = np.array([650_000.0, 6_860_000.0, 40.0])
GROUND, VEGETATION, BUILDING, CLUTTER = 2, 5, 6, 1


def site(seed, beams=24, columns=400):
    """A simulated street in map coordinates, with ASPRS codes."""
    xyz, codes, _ = simulated.simulate_street(seed, beams, columns)
    flat = np.isin(codes, [simulated.ROAD, simulated.SIDEWALK, simulated.TERRAIN])
    kinds = [flat, codes == simulated.VEGETATION, codes == simulated.BUILDING]
    return (xyz + MAP_ORIGIN).round(3), np.select(kinds, [GROUND, VEGETATION, BUILDING], CLUTTER)


def simulate_village(seed, side=40, density=5):
    """Return the points and ASPRS codes of a house, a tree and a car in each 20 m, from above."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, side, (density * side**2, 2))
    x, y = (xy % 20).T
    crown = 16 - (x - 15) ** 2 - (y - 14) ** 2
    is_tree = (crown > 0) & (rng.random(len(xy)) < 0.8)
    kinds = [(abs(x - 6) < 4) & (abs(y - 7) < 5), is_tree, (abs(x - 15) < 2) & (abs(y - 3) < 1)]
    heights = [7 - abs(x - 6) / 2, 5 + np.sqrt(abs(crown)) * rng.uniform(-0.5, 1, len(xy)), 1.5]
    z = np.sin(xy[:, 0] / 9) + np.select(kinds, heights) + rng.normal(0, 0.02, len(xy))
    codes = np.select(kinds, [BUILDING, VEGETATION, CLUTTER], GROUND)
    return (np.column_stack([xy, z]) + MAP_ORIGIN).round(3), codes


def write_las(path, xyz, codes=None, point_format=6, crs=None, scale=0.001, **fields):
    header = laspy.LasHeader(point_format=point_format)
    header.scales = np.broadcast_to(scale, 3)
    header.offsets = np.floor(xyz.min(0)) if len(xyz) else np.zeros(3)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    for name in fields.keys() - set(header.point_format.dimension_names):
        header.add_extra_dim(laspy.ExtraBytesParams(name, fields[name].dtype))
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    las.x, las.y, las.z = xyz.T
    for name, values in (fields if codes is None else fields | {"classification": codes}).items():
        las[name] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def labels_of(path):
    return np.array(laspy.read(path).classification)


def get_totals(scores):
    """Return `scores` without those of each file, which name its path."""
    return {key: value for key, value in scores.items() if key != "files"}


def sample_label_rows(xyz, codes, count=5, seed=0):
    """Return (x, y, z, code) for `count` random points of each code."""
    rng = np.random.default_rng(seed)
    indices = [rng.choice(np.flatnonzero(codes == code), count) for code in np.unique(codes)]
    return [(*xyz[index], codes[index]) for index in np.concatenate(indices)]


def write_label_table(path, rows, header="x,y,z,class"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path
