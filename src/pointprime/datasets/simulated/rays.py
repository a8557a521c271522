"""Ray casting against a scene of primitive solids. Lengths are in metres, and angles in radians."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

# A cylinder is upright. Foliage is an ellipsoid that a ray penetrates to a random depth.
Shape = Literal["box", "cylinder", "foliage"]
FOLIAGE_MEAN_FREE_PATH = 0.4
_CURVED_AXIS_COUNTS = {"box": 0, "cylinder": 2, "foliage": 3}  # of x, y and z, in that order


class Solid(NamedTuple):
    """One primitive of a scene."""

    shape: Shape
    centre: ndarray  # (3,)
    size: ndarray  # (3,) full extents
    yaw: float
    class_code: int
    instance_id: int


class LidarReturns(NamedTuple):
    """The points of a simulated scan."""

    xyz: ndarray  # (points, 3)
    codes: ndarray  # (points,) class codes
    instances: ndarray  # (points,) instance ids, with 0 for none


def rotate_about_z(points: ArrayLike, yaw: float) -> ndarray:
    """Rotate (..., 3) `points` anticlockwise about the z axis by `yaw`."""
    cos = np.cos(yaw)
    sin = np.sin(yaw)
    return np.asarray(points) @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def compute_directions(azimuths: ndarray, elevations: ndarray) -> ndarray:
    """Return (rays, 3) unit vectors, for arrays of angles that broadcast together."""
    horizontal = np.cos(elevations)
    components = horizontal * np.cos(azimuths), horizontal * np.sin(azimuths), np.sin(elevations)
    return np.stack(np.broadcast_arrays(*components), -1).reshape(-1, 3)


@dataclass
class Scene:
    """A list of solids, and the random generator for its scans' noise."""

    rng: np.random.Generator
    solids: list[Solid] = field(default_factory=list)

    def add_solid(
        self,
        shape: Shape,
        class_code: int,
        base: ArrayLike,
        size: ArrayLike,
        yaw: float = 0,
        instance_id: int = 0,
    ) -> None:
        """Add a solid with (3,) full extents `size`, whose bottom face is centred on `base`."""
        size = np.asarray(size, float)
        centre = np.add(base, [0, 0, size[2] / 2])
        self.solids.append(Solid(shape, centre, size, yaw, class_code, instance_id))

    def cast_rays(
        self, origin: ArrayLike, directions: ndarray, max_range: float, range_noise: float
    ) -> LidarReturns:
        """Return the first hit of each ray that hits a solid.

        Args:
            origin: (3,) the sensor's position.
            directions: (rays, 3) unit vectors.
            max_range: The distance beyond which a ray has no return.
            range_noise: The standard deviation of the noise in each range.
        """
        origin = np.asarray(origin, float)
        ranges = np.full(len(directions), float(max_range))
        solid_indices = np.full(len(directions), -1)
        for index, solid in enumerate(self.solids):
            offset = solid.centre - origin
            candidates = _cull_rays(offset, solid.size, directions)
            half_size = solid.size / 2
            local_origin = rotate_about_z(-offset, -solid.yaw) / half_size
            local_directions = rotate_about_z(directions[candidates], -solid.yaw) / half_size
            entries, exits = _intersect_unit_shape(solid.shape, local_origin, local_directions)
            if solid.shape == "foliage":
                entries += self.rng.exponential(FOLIAGE_MEAN_FREE_PATH, len(entries))
            is_nearest = (entries > 0) & (entries < exits) & (entries < ranges[candidates])
            ranges[candidates[is_nearest]] = entries[is_nearest]
            solid_indices[candidates[is_nearest]] = index
        has_return = solid_indices >= 0
        ranges = ranges[has_return] + self.rng.normal(0, range_noise, has_return.sum())
        labels = np.array([(solid.class_code, solid.instance_id) for solid in self.solids])
        codes, instances = labels[solid_indices[has_return]].T
        return LidarReturns(origin + directions[has_return] * ranges[:, None], codes, instances)


def _cull_rays(offset: ndarray, size: ndarray, directions: ndarray) -> ndarray:
    """Return the indices of the rays that hit the bounding sphere of a solid at `offset`."""
    squared_tangent_length = offset @ offset - size @ size / 4
    is_outside = squared_tangent_length > 0
    min_projection = np.sqrt(squared_tangent_length) if is_outside else -np.inf
    return np.flatnonzero(directions @ offset > min_projection)


def _intersect_unit_shape(
    shape: Shape, origin: ndarray, directions: ndarray
) -> tuple[ndarray, ndarray]:
    """Return the ray parameters at which rays enter and exit a `shape` that spans -1 to 1.

    A ray that misses gets NaN, or an entry beyond its exit.
    """
    axis_count = _CURVED_AXIS_COUNTS[shape]
    with np.errstate(divide="ignore", invalid="ignore"):
        slab_hits = np.stack([-1 - origin, 1 - origin])[:, :, None] / directions.T
        entries = slab_hits.min(0).max(0)
        exits = slab_hits.max(0).min(0)
        if axis_count:
            # Solve a t^2 + 2 b t + c = 0 for the unit circle or sphere.
            origin = origin[:axis_count]
            directions = directions[:, :axis_count]
            a = np.square(directions).sum(1)
            b = directions @ origin
            c = origin @ origin - 1
            root = np.sqrt(b * b - a * c)
            entries = np.maximum(entries, (-b - root) / a)
            exits = np.minimum(exits, (root - b) / a)
    return entries, exits
