"""Folding of a model's input scaling and channel order into its first layer, for `export`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pointprime.backbones.pointnet2 import PointNet2
from pointprime.backbones.unet import SparseUNet
from pointprime.data.inputs import Inputs
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.settings import ROOM_RADIUS


class _Conversion(NamedTuple):
    """The model's input is `gain` times the toolbox's, plus `offset`."""

    gain: float
    offset: float
    description: str  # of what the toolbox must supply


def _get_conversion(name: str, config: PreprocessingConfig, colour_mean: float) -> _Conversion:
    if name == "colour":
        description = f"colour from {0 - colour_mean:g} to {1 - colour_mean:g}"
        return _Conversion(4, 4 * colour_mean - 2, description)
    if name == "floor":
        gain = ROOM_RADIUS / config.window.radius if config.window else 1
        return _Conversion(gain, 0, "height above the floor in metres")
    if name == "intensity":
        mean = config.inputs.intensity_mean
        deviation = config.inputs.intensity_deviation
        description = f"intensity clipped to {mean:.4g} ± {4 * deviation:.4g}"
        return _Conversion(1 / deviation, -mean / deviation, description)
    return _Conversion(1, 0, name)  # it is not linear in anything that a toolbox has


def _split_by_input(weight: Tensor, names: Sequence[Any]) -> dict[str, Tensor]:
    """Return views of the (..., channels, outputs) `weight`, one for each input."""
    widths = [Inputs(names=(name,)).width for name in names]
    return dict(zip(names, weight.split(widths, -2))) if names else {}


@torch.no_grad()
def adapt_pointnet_inputs(
    backbone: PointNet2,
    config: PreprocessingConfig,
    input_order: Sequence[str],
    colour_mean: float,
) -> list[str]:
    """Change `backbone` in place to take a toolbox's inputs, and return their descriptions.

    `input_order` names the inputs that the toolbox has. Any others follow them.
    """
    level: Any = backbone.levels[0]
    weight = level.weights[0]
    rows = _split_by_input(weight[3:], config.inputs.names)
    if rows.keys() <= set(input_order):  # both toolboxes supply a height, which zeros ignore
        rows.setdefault("floor", torch.zeros_like(weight[:1]))
    names = [name for name in dict.fromkeys([*input_order, *rows]) if name in rows]
    conversions = {name: _get_conversion(name, config, colour_mean) for name in names}
    for name, conversion in conversions.items():
        # The layer has no bias, so the batch norm after it absorbs the offset.
        level.norms[0].running_mean -= conversion.offset * rows[name].sum(0)
    scaled_rows = [conversions[name].gain * rows[name] for name in names]
    level.weights[0] = nn.Parameter(torch.cat([weight[:3], *scaled_rows]))
    return [conversion.description for conversion in conversions.values()]


@torch.no_grad()
def adapt_unet_inputs(backbone: SparseUNet, config: PreprocessingConfig) -> list[str]:
    """Change `backbone` in place to take unscaled inputs, and return their descriptions."""
    names = sorted(config.inputs.names, key=lambda name: name == "offset")
    descriptions = ["a one"]
    for name, rows in _split_by_input(backbone.stem[:, 1:], names).items():
        conversion = _get_conversion(name, config, colour_mean=0)
        # The first channel is 1 in every occupied voxel, so it absorbs the offset.
        backbone.stem[:, 0] += conversion.offset * rows.sum(1)
        rows *= conversion.gain
        descriptions.append(conversion.description)
    return descriptions
