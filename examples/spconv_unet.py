"""pointprime's U-Net in spconv 2.x, for a backbone from `pointprime export RUN --to spconv`.

network = SpconvUNet(**torch.load("backbone.pth")).eval()
features = network(xyz, clouds)  # (points, 3) in metres, and each point's cloud index, from 0
"""

import torch
from torch import nn

LEVEL_COUNT = 7
NORM_EPS = 1e-4
# The grid is padded to a multiple of this, as spconv drops the last slice of an odd extent.
COARSEST_STRIDE = 2 ** (LEVEL_COUNT - 1)


class SpconvUNet(nn.Module):
    """The sparse U-Net. The layers of a level share their index pairs, through `indice_key`.

    Args:
        state_dict: The exported weights, which also determine the widths.
        voxel_size: The voxel's size along x, y and z, in metres.
        offsets: Whether the points' positions within their voxels are input features.
        spconv: The module to use in place of `spconv.pytorch`.
    """

    def __init__(self, state_dict, voxel_size, offsets=False, spconv=None):
        super().__init__()
        if spconv is None:
            import spconv.pytorch as spconv
        self.spconv = spconv
        self.voxel_size = voxel_size
        self.offsets = offsets

        def build_conv(conv_class, name, indice_key, **options):
            out_channels, kernel_size, *_, in_channels = state_dict[f"{name}.weight"].shape
            return conv_class(
                in_channels, out_channels, kernel_size, bias=False, indice_key=indice_key, **options
            )

        def build_norm_relu(name):
            channels = len(state_dict[f"{name}.weight"])
            return nn.BatchNorm1d(channels, NORM_EPS), nn.ReLU(inplace=True)

        def build_blocks(conv_class, name, count, key_prefix, **options):
            return nn.ModuleList(
                spconv.SparseSequential(
                    *build_norm_relu(f"{name}.{level}.0"),
                    build_conv(conv_class, f"{name}.{level}.2", f"{key_prefix}{level}", **options),
                )
                for level in range(count)
            )

        self.stem = build_conv(spconv.SubMConv3d, "stem", "level0")
        self.encoders = build_blocks(spconv.SubMConv3d, "encoders", LEVEL_COUNT, "level")
        self.downs = build_blocks(spconv.SparseConv3d, "downs", LEVEL_COUNT - 1, "down", stride=2)
        self.ups = build_blocks(spconv.SparseInverseConv3d, "ups", LEVEL_COUNT - 1, "down")
        self.decoders = build_blocks(spconv.SubMConv3d, "decoders", LEVEL_COUNT - 1, "level")
        self.norm = nn.Sequential(*build_norm_relu("norm.0"))
        self.load_state_dict(state_dict)

    def voxelise_points(self, xyz, clouds, inputs):
        """Return the sparse input tensor, and the (points,) index of each point's voxel.

        A voxel's features are a constant one, then the mean of its points' inputs and offsets.
        """
        grid_xyz = xyz / xyz.new_tensor(self.voxel_size)
        cells = grid_xyz.floor().long()
        if self.offsets:
            offsets = (4 * (grid_xyz - cells) - 2).float()
            inputs = offsets if inputs is None else torch.cat([inputs, offsets], 1)
        cells -= cells.amin(0) // COARSEST_STRIDE * COARSEST_STRIDE
        grid_shape = ((cells.amax(0) // COARSEST_STRIDE + 1) * COARSEST_STRIDE).tolist()
        x, y, z = grid_shape
        keys = ((clouds * x + cells[:, 0]) * y + cells[:, 1]) * z + cells[:, 2]
        keys, point_to_voxel = keys.unique(return_inverse=True)
        indices = torch.stack(
            [keys // (x * y * z), keys // (y * z) % x, keys // z % y, keys % z], 1
        )
        features = torch.ones(len(keys), 1, device=xyz.device)
        if inputs is not None:
            sums = inputs.new_zeros(len(keys), inputs.shape[1])
            sums.index_add_(0, point_to_voxel, inputs)
            features = torch.cat([features, sums / point_to_voxel.bincount()[:, None]], 1)
        cloud_count = int(clouds[-1]) + 1
        tensor = self.spconv.SparseConvTensor(features, indices.int(), grid_shape, cloud_count)
        return tensor, point_to_voxel

    def forward(self, xyz, clouds, inputs=None):
        """Return (points, width) features.

        Args:
            xyz: (points, 3) coordinates in metres.
            clouds: (points,) the index of each point's cloud, ascending from 0.
            inputs: (points, channels) input features, if the backbone was trained with any.
        """
        x, point_to_voxel = self.voxelise_points(xyz, clouds, inputs)
        x = self.stem(x)
        skips = []
        for encoder, down in zip(self.encoders, self.downs):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.encoders[-1](x)
        for up, decoder in zip(self.ups[::-1], self.decoders[::-1]):
            skip = skips.pop()
            x = decoder(skip.replace_feature(torch.cat([skip.features, up(x).features], 1)))
        return self.norm(x.features).index_select(0, point_to_voxel)
