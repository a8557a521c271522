"""Load our U-Net's weights into spconv in this process, for the GPU benchmark.

The CPU benchmark and the tests use spconv_peer.py, in a separate environment.
"""

import sys
from importlib import import_module
from pathlib import Path

from pointprime.backbones.export import convert_to_spconv_tensors

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def in_spconv(unet, package="spconv"):
    """Return a `SpconvUNet` with the weights of `unet`, on the same device.

    `package` is `spconv`, or another package with its API, such as `spconv_triton`.
    """
    spconv = import_module(f"{package}.pytorch")
    if unet.stem.is_cpu:  # the CPU build asks for a CUDA stream, and does not use it
        spconv.ops.get_current_stream = lambda: 0
    network_class = import_module("spconv_unet").SpconvUNet
    network = network_class(convert_to_spconv_tensors(unet), unet.voxel_size, spconv=spconv)
    return network.to(unet.stem.device)
