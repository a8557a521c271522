"""Time `predict` on a large LAZ file, against a lower bound: a laspy copy plus the network.

python benchmarks/big_file.py RUN TILE.laz... [--points 50e6]

The large file is made by repeating the given tiles on a grid.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import laspy
import numpy as np

import pointprime as pp


def write_large_file(tile_paths, target_point_count, path):
    """Write about `target_point_count` points to `path`, and return their exact count."""
    tiles = [laspy.read(tile_path) for tile_path in tile_paths]
    header = tiles[0].header
    records = np.concatenate([tile.points.array for tile in tiles])
    repeat_count = round(target_point_count / len(records))
    column_count = int(np.ceil(np.sqrt(repeat_count)))
    with laspy.open(path, "w", header=header) as writer:
        for index in range(repeat_count):
            row, column = divmod(index, column_count)
            shifted = records.copy()
            shifted["X"] += column * np.ptp(records["X"])
            shifted["Y"] += row * np.ptp(records["Y"])
            writer.write_points(laspy.PackedPointRecord(shifted, header.point_format))
    return repeat_count * len(records)


def time_laspy_copy(path):
    """Return the seconds that laspy takes to read `path` and write it again."""
    start = time.perf_counter()
    with (
        laspy.open(path) as reader,
        laspy.open(path.with_stem("copy"), "w", header=reader.header) as writer,
    ):
        for points in reader.chunk_iterator(1_000_000):
            writer.write_points(points)
    return time.perf_counter() - start


def time_prediction(run, path):
    """Return the total seconds, the network's seconds without the tiles' margins, and peak GB."""
    average_votes = pp.Segmenter.average_votes
    forward_passes = []  # seconds and point count

    def vote_with_timer(segmenter, batch, votes):
        start = time.perf_counter()
        result = average_votes(segmenter, batch, votes)
        forward_passes.append((time.perf_counter() - start, len(batch.xyz)))
        return result

    pp.Segmenter.average_votes = vote_with_timer
    start = time.perf_counter()
    (file,) = pp.predict(run, path, path.parent / "out", overwrite=True)["files"]
    total_seconds = time.perf_counter() - start
    network_seconds, points_with_margins = np.sum(forward_passes, 0)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return total_seconds, network_seconds * file["points"] / points_with_margins, peak_gigabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("tiles", nargs="+")
    parser.add_argument("--points", type=float, default=50e6)
    options = parser.parse_args()
    for target_point_count in (options.points / 10, options.points):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "big.laz")
            point_count = write_large_file(options.tiles, target_point_count, path)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                future = executor.submit(time_prediction, options.run, path)
                total_seconds, network_seconds, peak_gigabytes = future.result()
            copy_seconds = time_laspy_copy(path)
        ratio = total_seconds / (copy_seconds + network_seconds)
        print(
            f"{point_count:>11,} points: {total_seconds:5.1f} s, {peak_gigabytes:.2f} GB; laspy "
            f"{copy_seconds:.1f} s and network {network_seconds:.1f} s, so {ratio:.2f}x the lower "
            "bound",
            flush=True,
        )


if __name__ == "__main__":
    main()
