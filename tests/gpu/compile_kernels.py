"""Compiles the kernels for a GPU that need not be present, and prints a JSON report.

python tests/gpu/compile_kernels.py COMPUTE_CAPABILITY [--all-tiles]

It must run in a process of its own, as the other tests put Triton in interpreter mode.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import pointprime as pp
from pointprime.ops import backend, gpu, reference, selftest
from pointprime.ops.norm import NormReLU
from pointprime.ops.precision import products_in

CPU = torch.device("cpu")
launches = []  # the compiled variant of every launch
self_tested = set()  # the hashes of those that a self-test launched


def install_mocks(capability):
    """Make a launch compile its kernel and fill its outputs with ones, which are valid indices."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    run = triton.JITFunction.run
    launch = gpu.launch.Kernel.launch
    run_check = selftest.run_check
    compute_voxel_keys = gpu.compute_voxel_keys

    def compile_kernel(function, *arguments, grid, warmup, **options):
        assert "enable_fp_fusion" in options
        launches.append(run(function, *arguments, grid=grid, warmup=True, **options))

    def launch_and_fill(kernel, grid, outputs, *arguments, **options):
        launch(kernel, grid, outputs, *arguments, **options)
        for output in outputs:
            output.data.fill_(1)

    def record_check(*arguments):
        start = len(launches)
        assert run_check(*arguments)
        self_tested.update(variant.hash for variant in launches[start:])
        return True

    def compute_true_keys(*arguments):
        compute_voxel_keys(*arguments)
        return reference.compute_voxel_keys(*arguments)

    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_kernel
    gpu.launch.Kernel.launch = launch_and_fill
    gpu.compute_voxel_keys = compute_true_keys
    gpu.plans.MIN_SORTED_ROWS = 1000
    selftest.run_check = record_check
    selftest._assert_close = lambda *_: None
    backend.cpu = backend.load_gpu_primitives(CPU)


def launch_every_kernel(point_count):
    xyz = torch.randn(point_count, 3)
    network = pp.SparseUNet(0.1, widths=(16, 32), width=64)
    for training in (True, False):
        with products_in(torch.bfloat16):
            features = network.train(training)(pp.Batch.from_points([xyz])).site_features
        NormReLU(64).train(training)(features, copies=torch.ones(len(features))).sum().backward()
    starts = torch.tensor([0, point_count])
    gpu.sample_farthest_points(xyz, starts, point_count)
    gpu.ball_query(xyz, starts, xyz[None], 0.04, 16)


def launch_every_weight_gradient_tile():
    channel_counts = range(16, 257, 16)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        precision = gpu.tiles.get_precision(dtype)
        shapes = {
            gpu.tiles.choose_weight_gradient_tile(*channels, precision): channels
            for channels in product(channel_counts, repeat=2)
        }
        for in_channels, out_channels in shapes.values():
            x = torch.ones(1, in_channels, dtype=dtype)
            weight = torch.ones(1, in_channels, out_channels)
            plan = gpu.build_identity_plan(1, CPU)
            gpu.conv_backward(torch.ones(1, out_channels), x, weight, plan, True, False)


def read_stack_bytes(variant):
    """Return the size of a thread's stack, which is where registers spill to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(variant.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main():
    install_mocks(int(sys.argv[1]))
    variant_counts = []
    for point_count in (4096, 1, 37):
        launch_every_kernel(point_count)
        variant_counts.append(len({variant.hash for variant in launches}))
    if "--all-tiles" in sys.argv:
        launch_every_weight_gradient_tile()
    variants = {variant.hash: variant for variant in launches}.values()
    report = {
        "variant_counts": variant_counts,
        "names": sorted({v.name for v in variants}),
        "not_self_tested": [v.name for v in variants if v.hash not in self_tested],
        "with_stack": [v.name for v in variants if read_stack_bytes(v)],
        "with_atomics": [v.name for v in variants if re.search(r"\b(atom|red)\.", v.asm["ptx"])],
        "with_tensor_cores": sorted({v.name for v in variants if "mma" in v.asm["ptx"]}),
        "shared_bytes": max(v.metadata.shared for v in variants),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
