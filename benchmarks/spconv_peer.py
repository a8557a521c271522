"""Run an exported U-Net in spconv's CPU build.

This module runs in `.venv-spconv`, through `environments.call_in_subprocess`. That environment has
no pointprime. `checkpoint` is the dictionary that `pointprime export --to spconv` saves.
"""

import ctypes
import warnings

import numpy as np
import torch
from spconv_unet import SpconvUNet

M_TRIM_THRESHOLD = -1  # mallopt parameters, from glibc's malloc.h
M_MMAP_THRESHOLD = -3


def build_network(checkpoint):
    """Return the `SpconvUNet` of `checkpoint`, able to compute gradients on the CPU."""
    with warnings.catch_warnings(action="ignore"):  # spconv uses deprecated torch APIs
        import spconv.pytorch as spconv
    # The CPU build asks for a CUDA stream in its backward pass, and does not use it.
    spconv.ops.get_current_stream = lambda: 0
    return SpconvUNet(**checkpoint, spconv=spconv)


def compute_reference(checkpoint, xyz, cloud_indices, inputs, output_gradient):
    """Return the features in evaluation mode, and the results of one training step.

    Args:
        checkpoint: The exported backbone.
        xyz: (points, 3) coordinates in metres.
        cloud_indices: (points,) the index of each point's cloud.
        inputs: (points, channels) input features.
        output_gradient: (points, width) gradient to backpropagate in the training step.

    Returns:
        The (points, width) features in evaluation mode, those in training mode, and the gradient
        of each parameter by name.
    """
    network = build_network(checkpoint)
    with torch.no_grad():
        evaluation_features = network.eval()(xyz, cloud_indices, inputs)
    training_features = network.train()(xyz, cloud_indices, inputs)
    training_features.backward(output_gradient)
    gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
    return evaluation_features, training_features.detach(), gradients


def prepare_step(checkpoint, training, max_point_count, tune_malloc):
    """Return the function that benchmarks/unet.py times on each list of (points, 3) arrays."""
    network = build_network(checkpoint).train(training)
    if tune_malloc:
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 27)
    width = network.norm[0].num_features
    output_gradient = torch.randn(max_point_count, width) if training else None

    @torch.set_grad_enabled(training)
    def run_step(clouds):
        xyz = torch.from_numpy(np.concatenate(clouds))
        cloud_indices = np.repeat(np.arange(len(clouds)), [len(cloud) for cloud in clouds])
        features = network(xyz, torch.from_numpy(cloud_indices))
        if training:
            network.zero_grad()
            features.backward(output_gradient[: len(features)])

    return run_step
