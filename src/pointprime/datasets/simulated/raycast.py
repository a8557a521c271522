"""Ray casting into a range image, with one column per azimuth and one row per beam.

Each solid is tested only against the rays within its angular bounds, as in a rasteriser. Both
casters update `image` in place, and draw random numbers from `rng`.
"""

import math
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
from numpy import ndarray

from pointprime.datasets.simulated.ground import Ground, sample_ground
from pointprime.datasets.simulated.solids import (
    CENTRE,
    CLASS_CODE,
    INSTANCE_ID,
    MATERIAL,
    PITCH,
    SHAPE,
    SIZE,
    STOREY_HEIGHT,
    YAW,
)
from pointprime.jit import compile_cached

NO_RETURN = -1
MIN_GROUND_STEP = 0.05  # metres
RELATIVE_GROUND_STEP = 0.01  # of the distance from the sensor
MAX_GRASS_PATH = 6.0  # in grass heights, for a grazing ray
WINDOW_SILL, WINDOW_LINTEL = 0.45, 0.9  # fractions of a storey
WINDOW_DROPOUT = 0.35
WINDOW_TRANSMISSION = 0.25
ROOM_DEPTH = 3.0


class RangeImage(NamedTuple):
    """The rays of one scan, and their nearest hits as (columns, beams) arrays."""

    origin: ndarray  # (3,)
    elevations: ndarray  # (beams,) ascending, in radians
    azimuths: ndarray  # (columns,) evenly spaced from 0, in radians
    ranges: ndarray
    class_codes: ndarray  # NO_RETURN where a ray hit nothing, or was absorbed
    instance_ids: ndarray


@partial(compile_cached, fastmath=True)
def cast_ground(image: RangeImage, ground: Ground, rng: np.random.Generator) -> None:
    """March outwards along each azimuth. Beams meet a height field in ascending order."""
    x, y, z = image.origin
    slopes = np.tan(image.elevations)
    max_range = image.ranges.max()
    for column, azimuth in enumerate(image.azimuths):
        cosine, sine = math.cos(azimuth), math.sin(azimuth)
        beam = 0
        near = 1.0
        near_height = sample_ground(ground, x + near * cosine, y + near * sine)[0] - z
        while beam < len(slopes) and near < max_range:
            far = near + max(MIN_GROUND_STEP, RELATIVE_GROUND_STEP * near)
            height, roughness, class_code = sample_ground(ground, x + far * cosine, y + far * sine)
            far_height = height - z
            while beam < len(slopes) and slopes[beam] * far <= far_height:
                slope = slopes[beam]
                clearance = max(slope * near - near_height, 1e-9)
                depth = far_height - slope * far
                distance = near + (far - near) * clearance / (clearance + depth)
                if roughness > 0:  # blades of grass intercept the ray before the soil does
                    path = min(1 / max(abs(slope), 1e-3), MAX_GRASS_PATH)
                    distance -= roughness * path * abs(rng.standard_normal())
                image.ranges[column, beam] = distance * math.sqrt(1 + slope * slope)
                image.class_codes[column, beam] = class_code
                beam += 1
            near = far
            near_height = far_height


@numba.njit(fastmath=True, inline="always")
def _clip_to_half_space(
    entry: float, exit: float, margin: float, rate: float
) -> tuple[float, float]:
    """Restrict a ray interval to the distances t for which rate * t <= margin."""
    if rate > 1e-12:
        return entry, min(exit, margin / rate)
    if rate < -1e-12:
        return max(entry, margin / rate), exit
    return entry, exit if margin >= 0 else -1.0


@numba.njit(fastmath=True, inline="always")
def _intersect_shape(
    solid: ndarray, start: tuple[float, float, float], step: tuple[float, float, float]
) -> tuple[float, float]:
    """Return the entry and exit distances of a ray in unit coordinates; a miss has exit < entry."""
    radius, z_weight = solid[SHAPE], solid[SHAPE + 1]
    a = step[0] ** 2 + step[1] ** 2 + z_weight * step[2] ** 2 + 1e-12
    b = start[0] * step[0] + start[1] * step[1] + z_weight * start[2] * step[2]
    c = start[0] ** 2 + start[1] ** 2 + z_weight * start[2] ** 2 - radius**2
    if b * b < a * c:
        return 0.0, -1.0
    root = math.sqrt(b * b - a * c)
    entry, exit = (-b - root) / a, (root - b) / a
    for sign in (-1.0, 1.0):
        entry, exit = _clip_to_half_space(entry, exit, 1 - sign * start[2], sign * step[2])
        for axis in range(2):
            taper = solid[SHAPE + 2 + axis] / 2
            margin = 1 - sign * start[axis] - taper * (start[2] + 1)
            rate = sign * step[axis] + taper * step[2]
            entry, exit = _clip_to_half_space(entry, exit, margin, rate)
    return entry, exit


@numba.njit(fastmath=True, inline="always")
def _compute_bump(x: float, y: float, z: float) -> float:
    """Return smooth noise between 0 and 1, with wavelengths of about 0.5 m and 1.5 m."""
    coarse = math.sin(3.1 * x + 2.3 * z + 2 * math.sin(1.7 * y)) * math.sin(3.7 * y - 2.9 * z)
    fine = math.sin(11 * x - 5 * y + 3 * coarse) * math.sin(9 * y + 12 * z + 4 * x)
    return 0.5 + 0.32 * coarse + 0.18 * fine


@numba.njit(fastmath=True, inline="always")
def _is_in_opening(solid: ndarray, x: float, y: float, z: float) -> bool:
    """Return whether a point on the surface, in unit coordinates, is in a window or a gap."""
    along = x * solid[SIZE] / 2 if abs(y) > abs(x) else y * solid[SIZE + 1] / 2
    if (along / solid[MATERIAL + 4]) % 1 > solid[MATERIAL + 5]:
        return False
    storey = (z + 1) * solid[SIZE + 2] / 2 / STOREY_HEIGHT
    return solid[MATERIAL + 6] == 0 or (storey > 1 and WINDOW_SILL < storey % 1 < WINDOW_LINTEL)


@numba.njit(fastmath=True)
def _compute_axes(solid: ndarray) -> ndarray:
    """Return the solid's unit axes in world coordinates, as rows."""
    cos_yaw, sin_yaw = math.cos(solid[YAW]), math.sin(solid[YAW])
    cos_pitch, sin_pitch = math.cos(solid[PITCH]), math.sin(solid[PITCH])
    return np.array(
        (
            (cos_pitch * cos_yaw, cos_pitch * sin_yaw, -sin_pitch),
            (-sin_yaw, cos_yaw, 0.0),
            (sin_pitch * cos_yaw, sin_pitch * sin_yaw, cos_pitch),
        )
    )


@numba.njit(fastmath=True)
def _find_ray_bounds(image: RangeImage, solid: ndarray, axes: ndarray) -> tuple[int, int, int, int]:
    """Return the ranges of columns (not wrapped) and of beams that can hit the solid."""
    x = solid[CENTRE] - image.origin[0]
    y = solid[CENTRE + 1] - image.origin[1]
    z = solid[CENTRE + 2] - image.origin[2]
    distance = max(math.hypot(x, y), 1e-6)
    radial = tangential = vertical = 0.0  # half extents, as seen from the sensor
    for axis in range(3):
        half_size = solid[SIZE + axis] / 2
        radial += half_size * abs(axes[axis, 0] * x + axes[axis, 1] * y) / distance
        tangential += half_size * abs(axes[axis, 1] * x - axes[axis, 0] * y) / distance
        vertical += half_size * abs(axes[axis, 2])
    near = max(distance - radial, 1e-6)
    far = math.hypot(distance + radial, tangential)
    half_angle = math.atan2(tangential, near) if distance > radial else math.pi
    lowest = math.atan2(z - vertical, near if z < vertical else far)
    highest = math.atan2(z + vertical, near if z > -vertical else far)
    columns_per_radian = len(image.azimuths) / math.tau
    first_column = math.ceil((math.atan2(y, x) - half_angle) * columns_per_radian)
    end_column = math.floor((math.atan2(y, x) + half_angle) * columns_per_radian) + 1
    first_beam = int(np.searchsorted(image.elevations, lowest))
    end_beam = int(np.searchsorted(image.elevations, highest))
    return first_column, end_column, first_beam, end_beam


@numba.njit(fastmath=True, inline="always")
def _transform(matrix: ndarray, x: float, y: float, z: float) -> tuple[float, float, float]:
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z,
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z,
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z,
    )


@partial(compile_cached, fastmath=True)
def cast_solids(image: RangeImage, solids: ndarray, rng: np.random.Generator) -> None:
    """Intersect the rays with `solids`, which has one row per solid."""
    cosines, sines = np.cos(image.azimuths), np.sin(image.azimuths)
    horizontals, verticals = np.cos(image.elevations), np.sin(image.elevations)
    ranges = image.ranges
    for solid in solids:
        to_unit = _compute_axes(solid)
        first_column, end_column, first_beam, end_beam = _find_ray_bounds(image, solid, to_unit)
        for axis in range(3):
            for component in range(3):
                to_unit[axis, component] /= solid[SIZE + axis] / 2
        x = image.origin[0] - solid[CENTRE]
        y = image.origin[1] - solid[CENTRE + 1]
        z = image.origin[2] - solid[CENTRE + 2]
        start = _transform(to_unit, x, y, z)
        penetration, bumpiness, transparency, dropout = solid[MATERIAL : MATERIAL + 4]
        opening_period, _, window_depth = solid[MATERIAL + 4 :]
        for unwrapped_column in range(first_column, end_column):
            column = unwrapped_column % len(cosines)
            for beam in range(first_beam, end_beam):
                dx = cosines[column] * horizontals[beam]
                dy = sines[column] * horizontals[beam]
                dz = verticals[beam]
                step = _transform(to_unit, dx, dy, dz)
                hit, exit = _intersect_shape(solid, start, step)
                if not 0 < hit < min(exit, ranges[column, beam]):
                    continue
                if transparency > 0 and rng.random() < transparency:
                    continue
                is_absorbed = dropout > 0 and rng.random() < dropout
                if opening_period > 0 and _is_in_opening(
                    solid,
                    start[0] + hit * step[0],
                    start[1] + hit * step[1],
                    start[2] + hit * step[2],
                ):
                    if window_depth == 0:
                        continue
                    is_absorbed = rng.random() < WINDOW_DROPOUT
                    is_transmitted = rng.random() < WINDOW_TRANSMISSION
                    hit += ROOM_DEPTH if is_transmitted else window_depth
                if bumpiness > 0:
                    hit += bumpiness * _compute_bump(x + hit * dx, y + hit * dy, z + hit * dz)
                if penetration > 0:
                    hit += penetration * rng.standard_exponential()
                if hit < min(exit, ranges[column, beam]):
                    ranges[column, beam] = hit
                    image.class_codes[column, beam] = (
                        NO_RETURN if is_absorbed else solid[CLASS_CODE]
                    )
                    image.instance_ids[column, beam] = solid[INSTANCE_ID]
