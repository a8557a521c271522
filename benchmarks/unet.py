"""Time the U-Net against the same network in spconv's CPU build, from points to their features.

python benchmarks/unet.py SEMANTICKITTI_ROOT
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from environments import set_up_peer
from peak_flops import measure_peak_gflops
from scipy.spatial.transform import Rotation
from side_by_side import Engine, compare_engines

import pointprime as pp
from pointprime.backbones.export import convert_to_spconv_tensors
from pointprime.ops.precision import fastest_type, products_in
from pointprime.ops.voxels import voxelise_points

VOXEL_SIZE = 0.1  # metres
CROP_COUNT = 4
CROP_POINTS = 10_000
JOBS = (  # name, training, cropped
    ("predict a scan", False, False),
    ("train on a scan", True, False),
    ("train on four crops", True, True),
)


def batches(root, cropped):
    """Return a list of (points, 3) arrays for each of up to 12 randomly rotated scans in `root`.

    Each list holds the whole scan or, if `cropped`, `CROP_COUNT` crops of it.
    """
    rng = np.random.default_rng(0)
    cloud_lists = []
    for path in sorted(root.rglob("*.bin"))[::2][:12]:
        xyz = np.fromfile(path, np.float32).reshape(-1, 4)[:, :3]
        xyz = Rotation.from_euler("z", rng.uniform(0, 7)).apply(xyz).astype(np.float32)
        crops = []
        for centre in rng.choice(xyz, CROP_COUNT):
            distances = np.linalg.norm((xyz - centre)[:, :2], axis=1)
            crops.append(xyz[distances.argsort()[:CROP_POINTS]])
        cloud_lists.append(crops if cropped else [xyz])
    return cloud_lists


def prepare_step(training, max_point_count, matmul_dtype):
    """Return the function that is timed on each list of (points, 3) arrays."""
    network = pp.SparseUNet(VOXEL_SIZE).train(training)
    output_gradient = torch.randn(max_point_count, network.width) if training else None

    @torch.set_grad_enabled(training)
    def run_step(clouds):
        with products_in(matmul_dtype):
            features = network(pp.Batch.from_points(clouds)).features
        if training:
            network.zero_grad()
            features.backward(output_gradient[: len(features)])

    return run_step


def list_engines(spconv_python, training, max_point_count, tune_malloc):
    """Return the engines to compare, by name. The first is ours, in its default precision."""
    shared = training, max_point_count
    default_dtype = fastest_type(torch.device("cpu")) if training else torch.float32
    engines = {"pointprime": Engine("unet:prepare_step", (*shared, default_dtype))}
    if default_dtype != torch.float32:
        engines["pointprime, float32"] = Engine("unet:prepare_step", (*shared, torch.float32))

    network = pp.SparseUNet(VOXEL_SIZE)
    checkpoint = {
        "state_dict": convert_to_spconv_tensors(network),
        "voxel_size": network.voxel_size,
    }

    def make_spconv_engine(tuned):
        return Engine("spconv_peer:prepare_step", (checkpoint, *shared, tuned), str(spconv_python))

    engines["spconv"] = make_spconv_engine(tuned=False)
    if tune_malloc:
        engines["spconv, tuned malloc"] = make_spconv_engine(tuned=True)
    return engines


def count_forward_gflop(clouds):
    """Count a forward pass's multiplications and additions, in billions, over occupied voxels."""
    network = pp.SparseUNet(VOXEL_SIZE)
    batch = pp.Batch.from_points(clouds)
    voxels = voxelise_points(
        batch.xyz, batch.cloud_indices, network.voxel_size, network.level_count
    )
    layers = [
        *zip(network.encoders, voxels.neighbours),
        *zip(network.decoders, voxels.neighbours),
        *zip(network.downs, voxels.down),
        *zip(network.ups, voxels.down),
    ]
    return sum(
        2e-9 * kernel_map.plan.counts.sum() * block.weight[0].numel()
        for block, kernel_map in layers
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tuned-malloc", action="store_true", help="also tune glibc for spconv")
    options = parser.parse_args()
    spconv_python = set_up_peer("spconv")
    peak_gflops = measure_peak_gflops()
    print(f"{torch.get_num_threads()} threads, peak {peak_gflops:.0f} GFLOP/s")
    for job, training, cropped in JOBS:
        inputs = batches(options.root, cropped)
        gflop = np.mean([count_forward_gflop(clouds) for clouds in inputs])
        if training:
            gflop *= 3  # the input gradient and the weight gradient each cost one forward pass
        max_point_count = max(sum(map(len, clouds)) for clouds in inputs)
        engines = list_engines(spconv_python, training, max_point_count, options.tuned_malloc)
        results = compare_engines(engines, inputs, options.rounds)
        for name, (seconds, peak_megabytes, _) in results.items():
            ratio = seconds / results["pointprime"].step_seconds
            print(
                f"{job:20} {name:21} {1e3 * seconds:5.0f} ms {ratio:5.1f}x {peak_megabytes:6.0f} MB"
                f" {gflop / seconds / peak_gflops:4.0%} of the float32 peak",
                flush=True,
            )


if __name__ == "__main__":
    main()
