"""Write one of the simulated inputs of benchmarks/verbs.py.

python benchmarks/simulated_inputs.py DIRECTORY/NAME
"""

import sys
from pathlib import Path

import laspy
import numpy as np
from plyfile import PlyData, PlyElement

from pointprime.datasets.simulated.room import write_rooms
from pointprime.datasets.simulated.sensor import SpinningSensor
from pointprime.datasets.simulated.street.files import write_streets

PLOT_SIZE = 30  # metres; each plot of land has a house, a tree or nothing
MAP_ORIGIN = np.array([480_000, 5_400_000, 300])
GROUND = 2  # ASPRS class codes
VEGETATION = 5
BUILDING = 6


def simulate_airborne_tile(point_count, density, seed=0):
    """Return the (points, 3) map coordinates and class codes of hills with houses and trees.

    `density` is in points per square metre. The points are ordered along x, as in a flight line.
    """
    rng = np.random.default_rng(seed)
    tile_size = np.sqrt(point_count / density)
    xy = tile_size * np.c_[np.linspace(0, 1, point_count), rng.random(point_count)]
    plots, xy_in_plot = np.divmod(xy, PLOT_SIZE)
    plot_types = (plots @ [7, 13] // 2) % 3
    centre_offsets = abs(xy_in_plot - PLOT_SIZE / 2)
    is_house = (plot_types == 0) & (centre_offsets.max(1) < 7)
    is_under_crown = (plot_types == 1) & (np.hypot(*centre_offsets.T) < 6)
    is_tree = is_under_crown & (rng.random(point_count) < 0.8)
    z = 9 * np.sin(xy / [80, 130]).sum(1) + rng.normal(0, 0.03, point_count)
    z += is_house * (9 - centre_offsets[:, 0] / 2) + is_tree * rng.uniform(3, 14, point_count)
    xyz = np.c_[xy, z] + MAP_ORIGIN
    codes = np.select([is_house, is_tree], [BUILDING, VEGETATION], GROUND)
    return xyz.round(2), codes.astype(np.uint8)


def write_cloud(path, xyz, codes):
    """Write a labelled cloud in the format that the suffix of `path` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records = np.rec.fromarrays([*xyz.T, codes], names="x,y,z,label")
    match path.suffix[1:]:
        case "las" | "laz":
            las = laspy.create(point_format=6)
            las.header.offsets = xyz.min(0).round()
            las.x, las.y, las.z = xyz.T
            las.classification = codes
            las.write(path)
        case "ply":
            PlyData([PlyElement.describe(records, "vertex")]).write(path)
        case "pcd":
            from pypcd4 import PointCloud

            types = [records.dtype[name].type for name in records.dtype.names]
            PointCloud.from_points([*xyz.T, codes], records.dtype.names, types).save(path)
        case "e57":
            import pye57

            local_axes = np.ascontiguousarray((xyz - xyz.min(0)).T)
            fields = {f"cartesian{axis}": values for axis, values in zip("XYZ", local_axes)}
            with pye57.E57(str(path), "w") as file:
                file.write_scan_raw(fields)
        case "npy":
            np.save(path, records)
        case "npz":
            np.savez(path, xyz=xyz, label=codes)
        case "csv":
            np.savetxt(path, records, "%.2f,%.2f,%.2f,%d", header="x,y,z,label", comments="")


def write_input(path):
    """Write the input that `path.name` names: one of the cases below, or `tile.FORMAT`."""
    match path.name:
        case "tiny.laz":
            write_cloud(path, *simulate_airborne_tile(500, 10))
        case "many":
            for seed in range(5000):
                tile_path = path / f"{seed // 100}" / f"{seed}.laz"
                write_cloud(tile_path, *simulate_airborne_tile(2000, 10, seed))
        case "sparse.laz":
            write_cloud(path, *simulate_airborne_tile(1_000_000, 0.7))
        case "huge.laz":
            write_cloud(path, *simulate_airborne_tile(20_000_000, 10))
        case "rooms":
            write_rooms(path, range(500, 700), rays=6000)
        case "dense":
            write_rooms(path, range(900, 901), rays=700_000)
        case "scan":
            write_streets(path, range(70, 71), SpinningSensor())
        case _:
            write_cloud(path, *simulate_airborne_tile(2_000_000, 10))


if __name__ == "__main__":
    write_input(Path(sys.argv[1]))
