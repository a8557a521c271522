"""Tile sizes and precision of the convolution kernels."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Tile(NamedTuple):
    """The work of one program in one iteration, and its launch options."""

    rows: int
    in_channels: int
    out_channels: int
    num_warps: int
    num_stages: int


MIN_CHANNELS = 16  # of a tile: tensor cores multiply no smaller matrices
NARROW_CHANNELS = 32  # the most inputs and outputs of a narrow layer

# For each precision, the largest tile of a narrow layer and that of any other layer.
CONVOLUTION_TILES = {
    "half": (Tile(64, 32, 32, 4, 3), Tile(64, 64, 64, 4, 3)),
    "tf32": (Tile(64, 32, 32, 4, 3), Tile(64, 32, 64, 4, 3)),
    "tf32x3": (Tile(64, 32, 32, 4, 3), Tile(64, 32, 64, 4, 3)),
}
WEIGHT_GRADIENT_TILES = {
    "half": (Tile(64, 32, 32, 4, 3), Tile(64, 64, 64, 4, 3)),
    "tf32": (Tile(32, 32, 32, 4, 3), Tile(32, 64, 64, 4, 3)),
    "tf32x3": (Tile(32, 32, 32, 4, 3), Tile(32, 64, 64, 4, 3)),
}


def _fit_tile(limits: tuple[Tile, Tile], in_channels: int, out_channels: int) -> Tile:
    """Shrink the narrow or the wide tile to the powers of two that cover a layer's channels."""
    narrow, wide = limits
    tile = narrow if max(in_channels, out_channels) <= NARROW_CHANNELS else wide
    in_cover = triton.next_power_of_2(max(in_channels, MIN_CHANNELS))
    out_cover = triton.next_power_of_2(max(out_channels, MIN_CHANNELS))
    return tile._replace(
        in_channels=min(tile.in_channels, in_cover), out_channels=min(tile.out_channels, out_cover)
    )


@cache
def choose_convolution_tile(in_channels: int, out_channels: int, precision: str) -> Tile:
    """Return the tile of the forward pass, or with the channels swapped, of the input gradient."""
    return _fit_tile(CONVOLUTION_TILES[precision], in_channels, out_channels)


@cache
def choose_weight_gradient_tile(in_channels: int, out_channels: int, precision: str) -> Tile:
    """Return the tile of the weight gradient."""
    return _fit_tile(WEIGHT_GRADIENT_TILES[precision], in_channels, out_channels)


def get_precision(dtype: torch.dtype) -> str:
    """Return how operands of `dtype` are multiplied: "half", "tf32" or "tf32x3".

    TF32 is used only if torch's matrix products use it. Otherwise three TF32 products give the
    accuracy of float32 on tensor cores.
    """
    if dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
