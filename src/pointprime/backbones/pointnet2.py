"""VoteNet's PointNet++: four set abstraction layers and two feature propagation layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from pointprime.backbones.encoding import Backbone, Encoding
from pointprime.backbones.layers import SharedMLP
from pointprime.data.batch import Batch
from pointprime.data.inputs import Inputs
from pointprime.data.preprocessing import PreprocessingConfig, Window
from pointprime.data.samplers import RADIUS_VOXELS, WINDOW_POINTS
from pointprime.errors import PointprimeError
from pointprime.ops.conv import apply_linear, build_identity_map
from pointprime.ops.pooling import group_relative, max_pool_balls
from pointprime.ops.precision import disable_autocast
from pointprime.ops.sampling import ball_query, interpolate_features, sample_farthest_points
from pointprime.settings import ROOM_RADIUS


class LevelConfig(NamedTuple):
    """The hyperparameters of one set abstraction layer."""

    centre_count: int
    radius_multiple: int  # of the first level's radius
    max_neighbours: int
    widths: tuple[int, int, int]


LEVELS = (
    LevelConfig(2048, 1, 64, (64, 64, 128)),
    LevelConfig(1024, 2, 32, (128, 128, 256)),
    LevelConfig(512, 4, 16, (128, 128, 256)),
    LevelConfig(256, 6, 16, (128, 128, 256)),
)
SITE_COUNT = LEVELS[1].centre_count  # the output is at the second level's centres


class SetAbstraction(SharedMLP):
    """A three-layer MLP on each neighbour's offset and features, max-pooled over each ball.

    Args:
        radius: The ball radius, in the units of the coordinates.
        max_neighbours: The most points in a ball.
        in_channels: The number of feature channels, without the coordinates.
        widths: The output channels of the three layers.
    """

    def __init__(
        self, radius: float, max_neighbours: int, in_channels: int, widths: Sequence[int]
    ) -> None:
        super().__init__(3 + in_channels, *widths)
        self.radius = radius
        self.max_neighbours = max_neighbours

    def forward(
        self, xyz: Tensor, features: Tensor, sizes: Sequence[int], centres: Tensor
    ) -> Tensor:
        """Return (clouds * balls, widths[-1]) features.

        Args:
            xyz: (points, 3), near the origin so that float32 is precise enough.
            features: (points, in_channels).
            sizes: Each cloud's point count.
            centres: (clouds, balls, 3).
        """
        balls = ball_query(xyz, sizes, centres, self.radius, self.max_neighbours)
        first, second, third = self.weights
        # The first layer is linear, so it can run before grouping, on far fewer rows.
        point_values = apply_linear(torch.cat([xyz / self.radius, features], 1), first)
        centre_values = apply_linear(centres.flatten(0, 1) / self.radius, first[:3])
        x = group_relative(point_values, centre_values, balls)
        second_layer = second[None], build_identity_map(x)
        x = self.norms[0](x, copies=balls.multiplicities, fused_conv=second_layer, inplace=True)
        x = self.norms[1](x, copies=balls.multiplicities, inplace=True)
        with disable_autocast(x):
            return max_pool_balls(x, third, self.norms[2], balls)  # type: ignore[arg-type]


class FeaturePropagation(SharedMLP):
    """A two-layer MLP on interpolated coarse features, concatenated with skip features."""

    def forward(
        self,
        coarse_features: Tensor,
        coarse_xyz: Tensor,
        skip_features: Tensor,
        xyz: Tensor,
        sizes: Sequence[int],
    ) -> Tensor:
        """Return (points, widths[-1]) features.

        Args:
            coarse_features: (clouds * coarse points, channels).
            coarse_xyz: (clouds, coarse points, 3), or the same with the first two axes flattened.
            skip_features: (points, channels), possibly with no channels.
            xyz: (points, 3).
            sizes: Each cloud's point count.
        """
        first, second = self.weights
        coarse_channels = coarse_features.shape[1]
        # The first layer is linear, so its coarse part can run before interpolation.
        x = apply_linear(coarse_features, first[:coarse_channels])
        x = interpolate_features(x, coarse_xyz, xyz, sizes)
        if skip_features.shape[1]:
            x = x + apply_linear(skip_features, first[coarse_channels:])
        x = self.norms[0](x, fused_conv=(second[None], build_identity_map(x)), inplace=True)
        return self.norms[1](x, inplace=True)


@dataclass(frozen=True)
class SampledEncoding(Encoding):
    """An encoding whose sites are each cloud's first `SITE_COUNT` farthest point samples."""

    local_xyz: Tensor  # (points, 3) each cloud relative to its first point
    sizes: list[int]  # the point counts of the non-empty clouds
    centres: Tensor  # (clouds, 2048, 3) the first level's centres, in the frames of `local_xyz`
    centre_features: Tensor  # (clouds * 2048, 128)

    @property
    def features(self) -> Tensor:
        return self.site_features

    @property
    def xyz(self) -> Tensor:
        return self.batch.xyz[self.site_points]

    def to_points(self, values: Tensor) -> Tensor:
        if not self.sizes:
            return values
        site_xyz = self.centres[:, :SITE_COUNT]
        return interpolate_features(values, site_xyz, self.local_xyz, self.sizes)

    def sample_seeds(self, seed_count: int) -> tuple[Tensor, Tensor]:
        if seed_count == SITE_COUNT:
            return self.xyz.view(-1, seed_count, 3), self.site_features
        return super().sample_seeds(seed_count)


@dataclass(frozen=True)
class PointEncoding(Encoding):
    """An encoding in which every input point is a site."""

    @property
    def features(self) -> Tensor:
        return self.site_features

    @property
    def xyz(self) -> Tensor:
        return self.batch.xyz

    def to_points(self, values: Tensor) -> Tensor:
        return values


class PointNet2(Backbone):
    """PointNet++, which computes 256 features at 1024 sampled points of each cloud.

    A ball takes its first neighbours by index, so shuffle each cloud's points.

    Args:
        radius: The first level's ball radius, in metres.
        inputs: The number of channels in `Batch.inputs`.
        sample: If given, only this many of each cloud's first points are encoded.
    """

    width = 256
    input_weight_name = "levels.0.weights.0"
    needs_windows = True

    def __init__(
        self, radius: float = ROOM_RADIUS, inputs: int = 0, sample: int | None = None
    ) -> None:
        super().__init__()
        if not 0 < radius < float("inf"):
            raise PointprimeError(f"radius must be a positive length, not {radius}.")
        self.radius = radius
        self.input_channels = inputs
        self.max_points = sample
        in_channels = [inputs, *(level.widths[-1] for level in LEVELS)]
        self.levels = nn.ModuleList(
            SetAbstraction(
                radius * level.radius_multiple, level.max_neighbours, channels, level.widths
            )
            for level, channels in zip(LEVELS, in_channels)
        )
        self.ups = nn.ModuleList(FeaturePropagation(512, 256, 256) for _ in range(2))

    @classmethod
    def from_config(cls, config: PreprocessingConfig, **options: Any) -> Self:
        assert config.window
        return cls(config.window.radius, config.inputs.width, config.window.points, **options)

    def to_config(self, inputs: Inputs) -> tuple[PreprocessingConfig, dict[str, Any]]:
        window = Window.from_options(radius=self.radius, points=self.max_points or WINDOW_POINTS)
        side = self.radius / RADIUS_VOXELS
        return PreprocessingConfig(voxel_size=(side, side, side), inputs=inputs, window=window), {}

    def forward(self, batch: Batch) -> SampledEncoding:
        """Return (1024, 256) features for each non-empty cloud of `batch`."""
        input_weight_name = self.get_parameter(self.input_weight_name)
        sizes = [size for size in batch.sizes if size]
        local_xyz = torch.cat([cloud - cloud[:1] for cloud in batch.xyz.split(batch.sizes)])
        local_xyz = local_xyz.to(input_weight_name.dtype)
        point_indices = torch.arange(len(batch.xyz), device=batch.xyz.device)
        if not sizes:
            # Adding a parameter keeps the empty result differentiable.
            empty = input_weight_name.sum() + local_xyz.new_zeros(0, self.width)
            return SampledEncoding(batch, empty, point_indices, local_xyz, sizes, local_xyz, empty)

        xyz = local_xyz
        x = batch.inputs.to(input_weight_name.dtype)
        level_sizes = sizes
        if self.max_points and max(sizes) > self.max_points:
            clouds = point_indices.split(sizes)
            point_indices = torch.cat([indices[: self.max_points] for indices in clouds])
            xyz = xyz[point_indices]
            x = x[point_indices]
            level_sizes = [min(size, self.max_points) for size in sizes]

        # Farthest point sampling of its own result gives a prefix, so one call serves all levels.
        samples = sample_farthest_points(xyz, level_sizes, LEVELS[0].centre_count)
        centres = xyz[samples]
        level_outputs = []
        for layer, level in zip(self.levels, LEVELS):
            x = layer(xyz, x, level_sizes, centres[:, : level.centre_count])
            xyz = centres[:, : level.centre_count].flatten(0, 1)
            level_sizes = [level.centre_count] * len(sizes)
            level_outputs.append((x, xyz, level_sizes))
        skips = level_outputs[2], level_outputs[1]
        for layer, (skip_features, fine_xyz, fine_sizes) in zip(self.ups, skips):
            x = layer(x, xyz, skip_features, fine_xyz, fine_sizes)
            xyz = fine_xyz
        site_points = point_indices[samples[:, :SITE_COUNT].flatten()]
        centre_features = level_outputs[0][0]
        return SampledEncoding(batch, x, site_points, local_xyz, sizes, centres, centre_features)

    def build_decoder(self) -> tuple[nn.Module, int]:
        return _SegmentationDecoder(self.input_channels), _SegmentationDecoder.width


class _SegmentationDecoder(nn.Module):
    """Two more feature propagation layers: to the first level's centres, then to every point."""

    width = 64

    def __init__(self, input_channels: int) -> None:
        super().__init__()
        self.to_centres = FeaturePropagation(384, 128, 128)
        self.to_points = FeaturePropagation(128 + input_channels, 64, 64)

    def forward(self, encoding: SampledEncoding) -> PointEncoding:
        batch = encoding.batch
        centres = encoding.centres
        x = encoding.site_features
        if encoding.sizes:
            site_xyz = centres[:, :SITE_COUNT]
            centre_counts = [centres.shape[1]] * len(centres)
            x = self.to_centres(
                x, site_xyz, encoding.centre_features, centres.flatten(0, 1), centre_counts
            )
            x = self.to_points(x, centres, batch.inputs.to(x), encoding.local_xyz, encoding.sizes)
        # The slice gives an empty batch's features the right width.
        return PointEncoding(batch, x[:, : self.width], torch.arange(len(x), device=x.device))
