"""Properties of the kernels' machine code, which need no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton is not installed")


@pytest.fixture(scope="module", params=[["80"], ["90", "--all-tiles"]], ids=["sm_80", "sm_90"])
def report(request):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *request.param]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_kernel_compiles_once_whatever_the_batch(report):
    assert len(report["names"]) == 14
    assert len(set(report["variant_counts"])) == 1


def test_self_test_covers_every_launched_variant(report):
    assert report["not_self_tested"] == []


def test_no_kernel_spills_registers(report):
    assert report["with_stack"] == []


def test_convolutions_use_tensor_cores_and_no_kernel_uses_atomics(report):
    assert report["with_tensor_cores"] == ["_convolve", "_sum_weight_gradient"]
    assert report["with_atomics"] == []


def test_shared_memory_fits_every_recent_gpu(report):
    assert report["shared_bytes"] <= 64 * 1024
