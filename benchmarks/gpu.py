"""A backbone on a GPU against the same weights in other engines, from points to features.

python benchmarks/gpu.py SEMANTICKITTI_ROOT --precision fp16

The U-Net is compared with spconv's CUDA build and spconv-triton, if they are installed, and
PointNet++ with plain torch. Every step has new coordinates, already on the GPU, and includes
voxelisation or sampling. A training step is forward, backward and fused AdamW. spconv caches its
choice of kernels without regard to TF32, so one process times one precision.
"""

import argparse
import statistics
import time
from contextlib import nullcontext
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from peers import in_spconv
from unet import batches

import pointprime as pp
from pointprime.ops import backend, reference, selftest

DTYPES = {"float32": None, "tf32": None, "fp16": torch.float16, "bf16": torch.bfloat16}
PEERS = ["spconv", "spconv_triton"]
ROUNDS = 3


class Engine:
    """Runs a copy of `network` in the engine called `name`."""

    def __init__(self, name, network, precision, training):
        self.name = name
        self.dtype = DTYPES[precision]
        self.training = training
        if name in PEERS:
            import_module(f"{name}.constants").SPCONV_ALLOW_TF32 = precision == "tf32"
            self.network = in_spconv(network, name)
            if self.dtype and not training:  # spconv applies autocast only in training
                self.network.half()
                self.network.stem.register_forward_pre_hook(
                    lambda _, inputs: inputs[0].replace_feature(inputs[0].features.half())
                )
        else:
            self.network = deepcopy(network)
        self.network.train(training)
        self.optimiser = torch.optim.AdamW(self.network.parameters(), fused=True)
        self.gradient = None

    def select_primitives(self):
        if self.name != "plain torch":
            return nullcontext()
        return patch.object(backend, "load_gpu_primitives", lambda _: reference)

    def run_step(self, batch):
        """Return the features. In training, also update the weights."""
        autocast = torch.autocast("cuda", self.dtype, enabled=bool(self.dtype))
        with torch.set_grad_enabled(self.training), autocast:
            if self.name in PEERS:
                features = self.network(batch.xyz, batch.cloud_indices)
            else:
                features = self.network(batch).features
        if self.training:
            if self.gradient is None or len(self.gradient) < len(features):
                generator = torch.Generator("cuda").manual_seed(0)
                noise = torch.randn(features.shape, generator=generator, device="cuda")
                self.gradient = (noise / 64).to(features.dtype)  # small enough for fp16 sums
            self.optimiser.zero_grad()
            features.backward(self.gradient[: len(features)])
            self.optimiser.step()
        return features.detach()

    def get_stem_gradient(self):
        """Return the gradient of the first layer, which depends on every other layer's."""
        if self.name in PEERS:
            return self.network.stem.weight.grad.flatten(1, 3).permute(1, 2, 0)
        return self.network.get_parameter(self.network.input_weight_name).grad

    def time_steps(self, step_batches):
        """Return the seconds of each step, with the GPU idle before and after it."""
        seconds = []
        with self.select_primitives():
            for batch in step_batches:
                torch.cuda.synchronize()
                start = time.perf_counter()
                self.run_step(batch)
                torch.cuda.synchronize()
                seconds.append(time.perf_counter() - start)
        return seconds


def sample_batches(scans, scan_count, batch_count, rng):
    """Each scan of a batch is moved at random, so that no two have the same voxels."""
    result = []
    for _ in range(batch_count):
        indices = np.resize(rng.permutation(len(scans)), scan_count)
        shifts = torch.tensor(rng.uniform(0, 6.4, (scan_count, 3))).to(scans[0])
        batch = pp.Batch.from_points([scans[i] + shift for i, shift in zip(indices, shifts)])
        assert batch.cloud_indices.is_cuda  # cached from here on, as it is an input of every engine
        result.append(batch)
    return result


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def print_errors(engines, network, batch):
    """Run each engine's first step, which compiles and tunes, and compare it with float64."""
    training = engines[0].training
    oracle = Engine("float64", deepcopy(network).double(), "float32", training)
    expected = oracle.run_step(batch)
    for engine in engines:
        start = time.perf_counter()
        with engine.select_primitives():
            error = compute_relative_error(engine.run_step(batch), expected)
        line = f"  {engine.name:14} first step {time.perf_counter() - start:5.1f} s"
        line += f", relative error of the features {error:.1e}"
        if training:
            error = compute_relative_error(engine.get_stem_gradient(), oracle.get_stem_gradient())
            line += f", of the first layer's gradient {error:.1e}"
        print(line, flush=True)


def print_timings(engines, step_batches):
    """The engines take turns. The first round warms up, and the others give the median."""
    seconds = {engine.name: [] for engine in engines}
    for _ in range(1 + ROUNDS):
        for engine in engines:
            seconds[engine.name] += engine.time_steps(step_batches)
    medians = {name: statistics.median(s[len(step_batches) :]) for name, s in seconds.items()}
    cells = [
        f"{name} {1e3 * median:.2f} ms ({median / medians[engines[0].name]:.2f}x)"
        for name, median in medians.items()
    ]
    print(f"  {len(step_batches[0]):2} scans: {', '.join(cells)}", flush=True)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--backbone", choices=["unet", "pointnet2"], default="unet")
    parser.add_argument("--precision", choices=DTYPES, default="fp16")
    parser.add_argument("--engines", nargs="*", choices=[*PEERS, "plain torch"])
    parser.add_argument("--scans", type=int, nargs="+", default=[12, 2, 1], help="in a batch")
    parser.add_argument("--steps", type=int, default=6, help="in a round")
    options = parser.parse_args(arguments)
    if options.engines is None:
        has_peers = options.backbone == "unet" and options.precision != "bf16"
        options.engines = list(filter(find_spec, PEERS)) if has_peers else ["plain torch"]
    return options


def refuse_fallback(device, error):
    raise RuntimeError(f"A kernel failed its self-test on {device}, and is not timed.") from error


def main(arguments=None):
    options = parse_arguments(arguments)
    selftest.warn_of_fallback = refuse_fallback
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.backends.cuda.matmul.fp32_precision = "tf32" if options.precision == "tf32" else "ieee"
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    is_unet = options.backbone == "unet"
    network = (pp.SparseUNet(0.1) if is_unet else pp.PointNet2(0.6, sample=20_000)).cuda()
    scans = [torch.tensor(rng.permutation(xyz)).cuda() for (xyz,) in batches(options.root, False)]
    workloads = [sample_batches(scans, count, options.steps, rng) for count in options.scans]
    for training in (True, False):
        print(options.backbone, options.precision, "training step" if training else "prediction")
        names = ["pointprime", *options.engines]
        engines = [Engine(name, network, options.precision, training) for name in names]
        # The peers tune their kernels on the first batch, so that should be the largest.
        print_errors(engines, network, workloads[0][0])
        for step_batches in workloads:
            print_timings(engines, step_batches)


if __name__ == "__main__":
    main()
