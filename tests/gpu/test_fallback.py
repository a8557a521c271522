"""Kernels that fail their self-test, and a GPU that runs out of memory."""

import sys

import pytest
import torch
from samples import labels_of

import pointprime as pp
from pointprime.ops import backend, reference, selftest


def bind_primitives(ops, device):
    """Return, by name, a call of each primitive that has a self-test for each variant."""
    torch.manual_seed(0)
    x, y_gradient = torch.randn(2, 40, 3).to(device)
    weight = torch.randn(2, 3, 3).to(device)
    plan = ops.build_plan(torch.randint(-1, 40, (2, 40), dtype=torch.int32).to(device))
    layer = reference.NormArguments(*torch.rand(4, 3).to(device), 0.1, 1e-4, 40.0, None)
    affine = torch.rand(4, 3).to(device)
    starts = torch.tensor([0, 40])
    return {
        "conv_forward": lambda: ops.conv_forward(x, weight, plan),
        "conv_backward": lambda: ops.conv_backward(y_gradient, x, weight, plan, True, True),
        "norm_relu_forward": lambda: ops.norm_relu_forward((x,), layer, False),
        "norm_relu_backward": lambda: ops.norm_relu_backward(
            y_gradient, (x,), affine, layer, False
        ),
        "sample_farthest_points": lambda: ops.sample_farthest_points(x, starts, 5),
        "ball_query": lambda: ops.ball_query(x, starts, x[None, :4], 1.0, 4),
    }


def corrupt(result):
    """Return `result` with an error in its last tensor."""
    if isinstance(result, tuple):
        return *result[:-1], corrupt(result[-1])
    return result * 1.001 if result.is_floating_point() else result + 1


@pytest.mark.parametrize(
    "module_name, name, description",
    [
        ("conv", "conv_forward", "convolutions"),
        ("conv", "conv_backward", "convolution gradients"),
        ("norm", "norm_relu_forward", "batch statistics"),
        ("norm", "norm_relu_backward", "batch norm gradients"),
        ("sampling", "sample_farthest_points", "samples"),
        ("sampling", "ball_query", "balls"),
    ],
)
def test_only_a_wrong_kernel_is_replaced_and_with_one_warning(
    module_name, name, description, gpu, device, monkeypatch, caplog
):
    expected = bind_primitives(reference, device)[name]()
    torch.testing.assert_close(bind_primitives(gpu, device)[name](), expected)
    assert not caplog.messages

    module = getattr(gpu, module_name)
    primitive = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: corrupt(primitive(*arguments)))
    selftest.run_check.cache_clear()
    for _ in range(2):
        torch.testing.assert_close(bind_primitives(gpu, device)[name](), expected)
    (message,) = caplog.messages
    assert f"its {description} differ" in message


def test_self_test_leaves_the_random_state_alone(gpu, device):
    state = torch.get_rng_state()
    assert backend.load_gpu_primitives(device) is gpu
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("cause", ["C compiler", "import of pointprime.ops.gpu halted"])
def test_device_without_working_triton_uses_plain_torch(cause, gpu, device, monkeypatch, caplog):
    def fail_to_launch(*_):
        raise RuntimeError("Failed to find C compiler.")

    if cause == "C compiler":
        monkeypatch.setattr(gpu.launch.Kernel, "launch", fail_to_launch)
    else:
        monkeypatch.delattr("pointprime.ops.gpu")
        monkeypatch.setitem(sys.modules, "pointprime.ops.gpu", None)
    assert {backend.load_gpu_primitives(device) for _ in range(3)} == {reference}
    (message,) = caplog.messages
    assert cause in message
    assert "Plain torch" in message


@pytest.mark.parametrize("max_fraction", [0.95, 0])
def test_running_out_of_memory_splits_the_tile(max_fraction, trained, tiles, tmp_path, monkeypatch):
    (whole,) = pp.predict(trained, tiles / "tile0.laz", tmp_path / "whole")["files"]
    average_votes = pp.Segmenter.average_votes
    sizes = []

    def vote_with_memory_limit(self, batch, votes):
        if len(batch.xyz) > max_fraction * whole["points"]:
            raise torch.OutOfMemoryError
        sizes.append(len(batch.xyz))
        return average_votes(self, batch, votes)

    monkeypatch.setattr(pp.Segmenter, "average_votes", vote_with_memory_limit)
    if not max_fraction:
        with pytest.raises(pp.PointprimeError, match=r"tile0\.laz: out of memory on "):
            pp.predict(trained, tiles / "tile0.laz", tmp_path / "split")
        return
    (split,) = pp.predict(trained, tiles / "tile0.laz", tmp_path / "split")["files"]
    assert len(sizes) > 1
    assert split["valid_points"] == whole["points"]
    assert (labels_of(split["output"]) == labels_of(whole["output"])).mean() > 0.995
