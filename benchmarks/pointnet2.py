"""Time PointNet++ against its usual dense form, including sampling and neighbour search.

python benchmarks/pointnet2.py SUNRGBD_EXPORT

The dense form uses fpsample, which has no wheels for this Python. The first run builds it in a
separate environment, and needs a C++ compiler.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from dense_pointnet2 import DensePointNet2
from environments import set_up_peer
from side_by_side import Engine, compare_engines

import pointprime as pp


def load_rooms(root, point_count):
    """Return a (point_count, 3) random sample of every second room in `root`."""
    rng = np.random.default_rng(0)
    clouds = [np.load(path)["pc"][:, :3] for path in sorted(root.rglob("*_pc.npz"))[::2]]
    return [torch.from_numpy(rng.choice(cloud, point_count, replace=False)) for cloud in clouds]


def prepare_step(dense, training):
    """Return the function that is timed on each (points, 3) tensor."""
    network = pp.PointNet2(inputs=1)
    if dense:
        network = DensePointNet2(network)
    network.train(training)
    output_gradient = torch.randn(1024, 256)

    @torch.set_grad_enabled(training)
    def run_step(xyz):
        height = xyz[:, 2:] - xyz[:, 2].min()
        if dense:
            features = network(xyz[None], height[None])[0]
        else:
            features = network(pp.Batch.from_points([xyz], [height])).features
        if training:
            network.zero_grad()
            features.backward(output_gradient)

    return run_step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    fpsample_python = str(set_up_peer("fpsample"))
    print(f"{torch.get_num_threads()} threads")
    for point_count in (20_000, 40_000):
        rooms = load_rooms(options.root, point_count)
        for job, training in [("predict", False), ("train", True)]:
            engines = {
                "pointprime": Engine("pointnet2:prepare_step", (False, training)),
                "dense": Engine("pointnet2:prepare_step", (True, training), fpsample_python),
            }
            results = compare_engines(engines, rooms, options.rounds)
            for name, (seconds, peak_megabytes, added_megabytes) in results.items():
                ratio = seconds / results["pointprime"].step_seconds
                print(
                    f"{job:8}{point_count:,} points  {name:11}{1e3 * seconds:5.0f} ms {ratio:5.1f}x"
                    f" {added_megabytes:5.0f} MB added, {peak_megabytes:.0f} in all",
                    flush=True,
                )


if __name__ == "__main__":
    main()
