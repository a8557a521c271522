"""The optional per-point input features of a network."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
from numpy import ndarray

from pointprime.data.cloud import Cloud
from pointprime.data.scan import NOT_LAST_RETURN, RETURN_FIELDS
from pointprime.io.pointfile import COLOURS
from pointprime.settings import Input, StrictModel

_FIELDS = {
    "height": (),
    "offset": (),
    "floor": (),
    "intensity": ("intensity",),
    "colour": COLOURS,
    "returns": RETURN_FIELDS,
    "not_last_return": (NOT_LAST_RETURN,),
    "ground": (),
}
_CHANNELS = {
    "height": 4,
    "offset": 0,  # it depends on the grid, so the U-Net computes it
    "floor": 1,
    "intensity": 1,
    "colour": 3,
    "returns": 2,
    "not_last_return": 1,
    "ground": 0,  # it depends on the prediction, so the segmenter computes it
}
VOXEL_INPUTS = ("offset", "ground")  # these need a backbone that has voxels
# In columns of two voxels. The largest is within a tile's margin, so tiling changes no input.
_HEIGHT_RADII = (0, 1, 4, 16)
_FLOOR_PERCENTILE = 0.99  # under one percent, as in VoteNet
_MAX_INTENSITY_DEVIATIONS = 4


class Inputs(StrictModel):
    """The optional inputs of a model, and their scaling."""

    names: tuple[Input, ...] = ()
    intensity_mean: float = 0
    intensity_deviation: float = 1

    @property
    def fields(self) -> list[str]:
        """The fields that are read from a file, in the order of `Cloud.values`."""
        return [field for name in self.names for field in _FIELDS[name]]

    @property
    def intensity_level(self) -> float:
        """The root mean square of the training data's intensity, or 0 if that is no input."""
        is_used = "intensity" in self.names
        return math.hypot(self.intensity_mean, self.intensity_deviation) if is_used else 0

    @property
    def width(self) -> int:
        """The number of channels that `compute_channels` returns."""
        return sum(_CHANNELS[name] for name in self.names)

    def compute_channels(self, cloud: Cloud, voxel_size: float, room_scale: float) -> ndarray:
        """Return the (points, width) float32 features of `cloud`, each of order one.

        `voxel_size` is in metres. `room_scale` is the size of the scenes relative to a room, by
        which the height above the floor is divided.
        """
        values = dict(zip(self.fields, cloud.values.T))
        channels = []
        for name in self.names:
            if name == "height":
                heights = compute_heights_above_minimum(cloud.xyz, voxel_size, _HEIGHT_RADII)
                channels += [np.log1p(2 * height) for height in heights]
            elif name == "floor":
                z = cloud.xyz[:, 2]
                channels.append((z - np.percentile(z, _FLOOR_PERCENTILE)) / room_scale)
            elif name == "intensity":
                z_scores = (values[name] - self.intensity_mean) / self.intensity_deviation
                channels.append(
                    z_scores.clip(-_MAX_INTENSITY_DEVIATIONS, _MAX_INTENSITY_DEVIATIONS)
                )
            elif name == "colour":
                channels += [4 * values[colour] - 2 for colour in COLOURS]
            elif name == "returns":
                return_number = values["return_number"]
                channels += [return_number > 1, return_number < values["number_of_returns"]]
            elif name == "not_last_return":
                channels.append(2 * values[NOT_LAST_RETURN])
        if not channels:
            return np.empty((len(cloud), 0), np.float32)
        return np.stack(channels, 1, dtype=np.float32)


def compute_heights_above_minimum(
    xyz: ndarray, voxel_size: float, radii: Sequence[int]
) -> list[ndarray]:
    """Return, for each of `radii`, the (points,) heights in voxels above the local minimum.

    `xyz` is (points, 3), in metres. The minimum is that of a square of vertical columns, each two
    voxels wide, that extends the radius, in columns, around the point's column.
    """
    x, y = (np.floor(axis / (2 * voxel_size)).astype(np.int64) for axis in xyz.T[:2])
    x -= x.min()
    y -= y.min()
    z = (xyz[:, 2] / voxel_size).astype(np.float32)
    lowest = np.full((x.max() + 1, y.max() + 1), np.inf, np.float32)
    columns = x * lowest.shape[1] + y
    np.minimum.at(lowest.reshape(-1), columns, z)
    minima = (
        scipy.ndimage.minimum_filter(lowest, 2 * radius + 1, mode="nearest") for radius in radii
    )
    return [z - minimum.take(columns) for minimum in minima]
