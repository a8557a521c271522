"""The paper's sparse convolutional U-Net."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from pointprime.backbones.encoding import Backbone, Encoding
from pointprime.data.batch import Batch
from pointprime.data.inputs import Inputs
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.errors import PointprimeError
from pointprime.ops.conv import KernelMap, sparse_conv
from pointprime.ops.norm import NormReLU
from pointprime.ops.rows import gather_rows, scatter_mean
from pointprime.ops.voxels import Voxels, voxelise_points
from pointprime.settings import Settings

WIDTHS = (16, 32, 48, 64, 80, 96, 112)
NORM_EPS = 1e-4
SUBMANIFOLD_OFFSETS = 27  # a 3x3x3 kernel
STRIDED_OFFSETS = 8  # a 2x2x2 kernel


@dataclass(frozen=True)
class VoxelEncoding(Encoding):
    """An encoding whose sites are the occupied voxels. Each point has its voxel's features."""

    point_to_site: Tensor  # (points,)

    @cached_property
    def features(self) -> Tensor:
        return self.point_features

    @property
    def xyz(self) -> Tensor:
        return self.batch.xyz

    def to_points(self, values: Tensor) -> Tensor:
        return gather_rows(values, self.point_to_site)


class SparseUNet(Backbone):
    """A U-Net of submanifold sparse convolutions, which computes features for every point.

    Args:
        voxel_size: The finest voxel's size in metres: one number, or one for each of x, y and z.
        inputs: The number of channels in `Batch.inputs`. Occupancy is always an input too.
        widths: The channel count of each level, finest first. There must be at least two.
        width: The number of output channels.
        offsets: Also use the points' mean position within each voxel as an input.
    """

    input_weight_name = "stem"
    has_voxels = True
    gigabytes_per_point = 4e-6

    def __init__(
        self,
        voxel_size: float | Sequence[float] = 0.1,
        inputs: int = 0,
        widths: Sequence[int] = WIDTHS,
        width: int = 64,
        offsets: bool = False,
    ) -> None:
        super().__init__()
        x, y, z = voxel_size if isinstance(voxel_size, Sequence) else [voxel_size] * 3
        if not all(0 < size < float("inf") for size in (x, y, z)):
            raise PointprimeError(f"voxel_size must be a positive length, not {voxel_size}.")
        self.voxel_size = x, y, z
        self.width = width
        self.level_count = len(widths)
        self.level_widths = tuple(widths)
        self.stem = _create_weight(SUBMANIFOLD_OFFSETS, 1 + inputs, widths[0])
        self.encoders = nn.ModuleList(
            _ConvBlock(SUBMANIFOLD_OFFSETS, channels, channels) for channels in widths
        )
        self.downs = nn.ModuleList(
            _ConvBlock(STRIDED_OFFSETS, fine, coarse) for fine, coarse in pairwise(widths)
        )
        self.ups = nn.ModuleList(
            _ConvBlock(STRIDED_OFFSETS, coarse, fine) for fine, coarse in pairwise(widths)
        )
        decoder_widths = [width, *widths[1:-1]]
        self.decoders = nn.ModuleList(
            _ConvBlock(SUBMANIFOLD_OFFSETS, 2 * skip_channels, out_channels)
            for skip_channels, out_channels in zip(widths, decoder_widths)
        )
        self.norm = NormReLU(width, NORM_EPS)
        self.offset_stem = _create_weight(SUBMANIFOLD_OFFSETS, 3, widths[0]) if offsets else None

    @classmethod
    def from_config(cls, config: PreprocessingConfig, **options: Any) -> Self:
        offsets = "offset" in config.inputs.names
        return cls(config.voxel_size, config.inputs.width, offsets=offsets, **options)

    def to_config(self, inputs: Inputs) -> tuple[PreprocessingConfig, dict[str, Any]]:
        if self.level_count > len(WIDTHS):  # the margins of tiles are sized for that many
            raise PointprimeError(f"A saved U-Net may have at most {len(WIDTHS)} levels.")
        if self.offset_stem is not None and "offset" not in inputs.names:
            inputs = inputs.model_copy(update={"names": (*inputs.names, "offset")})
        config = PreprocessingConfig(voxel_size=self.voxel_size, inputs=inputs)
        return config, {"widths": list(self.level_widths), "width": self.width}

    @classmethod
    def get_options(cls, settings: Settings, inherited: dict[str, Any] | None) -> dict[str, Any]:
        if inherited is None:
            return {"widths": list(settings.widths)} if settings.widths else {}
        widths = tuple(inherited.get("widths", WIDTHS))
        if settings.widths not in (None, widths):
            raise PointprimeError(f"widths is {settings.widths}, but --init has {widths}.")
        return inherited

    @property
    def padded_weights(self) -> tuple[str, ...]:
        return ("stem", "offset_stem")

    @property
    def stem_weight(self) -> Tensor:
        """The first layer's (27, in, widths[0]) weight, for occupancy, the inputs and offsets."""
        if self.offset_stem is None:
            return self.stem
        return torch.cat([self.stem, self.offset_stem], 1)

    def forward(self, batch: Batch) -> VoxelEncoding:
        """Return `width` features for each occupied voxel of `batch`."""
        voxels = voxelise_points(batch.xyz, batch.cloud_indices, self.voxel_size, self.level_count)
        x = self._compute_voxel_inputs(batch, voxels)
        x = sparse_conv(x, self.stem_weight, voxels.neighbours[0])
        skips = []
        for encoder, down, neighbour_map, down_map in zip(
            self.encoders, self.downs, voxels.neighbours, voxels.down
        ):
            skips.append(encoder(neighbour_map, x))
            x = down(down_map, skips[-1], inplace=False)
        x = self.encoders[-1](voxels.neighbours[-1], x)
        for level in reversed(range(self.level_count - 1)):
            x = self.ups[level](voxels.down[level].transpose_map(), x)
            x = self.decoders[level](voxels.neighbours[level], skips.pop(), x)
        x = self.norm(x, inplace=True)
        return VoxelEncoding(batch, x, voxels.first_points, voxels.point_to_voxel)

    def _compute_voxel_inputs(self, batch: Batch, voxels: Voxels) -> Tensor:
        """Return a one for each voxel, followed by the mean of its points' inputs and offsets."""
        occupancy = self.stem.new_ones(len(voxels.first_points), 1)
        inputs = batch.inputs
        if self.offset_stem is not None:
            grid_xyz = batch.xyz / batch.xyz.new_tensor(self.voxel_size)
            offsets = 4 * (grid_xyz - grid_xyz.floor()) - 2  # from -2 to 2, for a variance near one
            inputs = torch.cat([inputs, offsets.to(inputs)], 1)
        if not inputs.shape[1]:
            return occupancy
        return torch.cat(
            [occupancy, scatter_mean(inputs, voxels.point_to_voxel, len(occupancy))], 1
        )


class _ConvBlock(nn.Module):
    """A pre-activation block: batch norm, ReLU, then sparse convolution."""

    def __init__(self, offset_count: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm = NormReLU(in_channels, NORM_EPS)
        self.weight = _create_weight(offset_count, in_channels, out_channels)

    def forward(self, kernel_map: KernelMap, *parts: Tensor, inplace: bool = True) -> Tensor:
        return self.norm(*parts, fused_conv=(self.weight, kernel_map), inplace=inplace)


def _create_weight(offset_count: int, in_channels: int, out_channels: int) -> nn.Parameter:
    """Return a convolution weight with He normal initialisation."""
    std = (2 / (offset_count * in_channels)) ** 0.5
    return nn.Parameter(torch.randn(offset_count, in_channels, out_channels) * std)
