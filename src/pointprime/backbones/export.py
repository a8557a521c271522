"""A backbone as the checkpoint of another toolbox."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pointprime.backbones.encoding import Backbone
from pointprime.backbones.export_inputs import adapt_pointnet_inputs, adapt_unet_inputs
from pointprime.backbones.pointnet2 import PointNet2
from pointprime.backbones.unet import SparseUNet
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.errors import PointprimeError


class _PointNetToolbox(NamedTuple):
    entry: str  # of the checkpoint
    layer_patterns: tuple[str, str]  # of set abstraction and of feature propagation
    first_number: int  # in those patterns
    norm_name: str
    input_order: tuple[str, ...]  # of the channels after xyz
    colour_mean: float  # that it subtracts from colours between 0 and 1


_POINTNET_TOOLBOXES = {
    "votenet": _PointNetToolbox(
        entry="model_state_dict",
        layer_patterns=("backbone_net.sa{}.mlp_module", "backbone_net.fp{}.mlp"),
        first_number=1,
        norm_name="bn.bn",
        input_order=("colour", "floor"),
        colour_mean=0.5,
    ),
    "mmdetection3d": _PointNetToolbox(
        entry="state_dict",
        layer_patterns=("backbone.SA_modules.{}.mlps.0", "backbone.FP_modules.{}.mlps"),
        first_number=0,
        norm_name="bn",
        input_order=("floor", "colour"),
        colour_mean=0,
    ),
}
TOOLBOX_BACKBONES = dict.fromkeys(_POINTNET_TOOLBOXES, "pointnet2") | {"spconv": "unet"}


def check_toolbox(toolbox: str, backbone_name: str, model_path: Path) -> None:
    """Refuse a `toolbox` that is unknown, or that lacks the backbone of the model."""
    if toolbox not in TOOLBOX_BACKBONES:
        raise PointprimeError(f"--to is '{toolbox}'. Use one of {', '.join(TOOLBOX_BACKBONES)}.")
    suitable = [name for name, required in TOOLBOX_BACKBONES.items() if required == backbone_name]
    if toolbox not in suitable:
        raise PointprimeError(
            f"{model_path}: has a {backbone_name}, and {toolbox} takes a "
            f"{TOOLBOX_BACKBONES[toolbox]}. Use --to {' or '.join(suitable)}."
        )


def is_export(path: Path) -> bool:
    """Return whether `path` has the layout of an export. No manifest records these files."""
    try:
        checkpoint = torch.load(path, "meta", weights_only=True, mmap=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        return False
    if not isinstance(checkpoint, dict):
        return False
    if list(checkpoint) == ["state_dict", "voxel_size", "offsets"]:
        return True
    with torch.device("meta"):
        backbone = PointNet2()
    return any(
        list(checkpoint) == [toolbox.entry]
        and list(checkpoint[toolbox.entry]) == list(dict(_convert_pointnet(backbone, toolbox)))
        for toolbox in _POINTNET_TOOLBOXES.values()
    )


def make_checkpoint(
    backbone: Backbone, config: PreprocessingConfig, to: str
) -> tuple[dict[str, Any], str]:
    """Return the checkpoint, and what the toolbox must be set to, as the weights do not say."""
    if isinstance(backbone, SparseUNet):
        inputs = adapt_unet_inputs(backbone, config)
        checkpoint = {
            "state_dict": convert_to_spconv_tensors(backbone),
            "voxel_size": list(backbone.voxel_size),
            "offsets": backbone.offset_stem is not None,
        }
        sides = " x ".join(f"{side:g}" for side in backbone.voxel_size)
        return checkpoint, f"voxels of {sides} m, with as inputs {', '.join(inputs)}"
    assert isinstance(backbone, PointNet2)
    toolbox = _POINTNET_TOOLBOXES[to]
    inputs = adapt_pointnet_inputs(backbone, config, toolbox.input_order, toolbox.colour_mean)
    radii = ", ".join(f"{level.radius:g}" for level in backbone.levels)
    tensors = dict(_convert_pointnet(backbone, toolbox))
    return {toolbox.entry: tensors}, f"radii of {radii} m, with as inputs {', '.join(inputs)}"


def _convert_batch_norm(name: str, norm: nn.Module) -> dict[str, Tensor]:
    tensors = norm.state_dict() | {"num_batches_tracked": torch.tensor(0)}
    return {f"{name}.{key}": tensor for key, tensor in tensors.items()}


def _convert_pointnet(
    backbone: PointNet2, toolbox: _PointNetToolbox
) -> Iterator[tuple[str, Tensor]]:
    stages: tuple[Any, Any] = backbone.levels, backbone.ups
    for pattern, blocks in zip(toolbox.layer_patterns, stages):
        for number, block in enumerate(blocks, toolbox.first_number):
            for index, (weight, norm) in enumerate(zip(block.weights, block.norms)):
                name = f"{pattern.format(number)}.layer{index}"
                yield f"{name}.conv.weight", weight.detach().T.contiguous()[..., None, None]
                yield from _convert_batch_norm(f"{name}.{toolbox.norm_name}", norm).items()


def convert_to_spconv_tensors(backbone: SparseUNet) -> dict[str, Tensor]:
    """Return a state dict for spconv 2.2 and later, in blocks of batch norm, ReLU, convolution."""

    def convert_kernel(weight: Tensor) -> Tensor:
        side = round(len(weight) ** (1 / 3))
        return weight.detach().permute(2, 0, 1).unflatten(1, (side,) * 3).contiguous()

    tensors = {"stem.weight": convert_kernel(backbone.stem_weight)}
    tensors |= _convert_batch_norm("norm.0", backbone.norm)
    for stage in ("encoders", "downs", "ups", "decoders"):
        for level, block in enumerate(getattr(backbone, stage)):
            tensors |= _convert_batch_norm(f"{stage}.{level}.0", block.norm)
            tensors[f"{stage}.{level}.2.weight"] = convert_kernel(block.weight)
    return tensors
