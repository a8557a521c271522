"""A spinning LiDAR: its parameters, their estimation from a real scan, and its measurements."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy
from numpy import ndarray

from pointprime.datasets.simulated.ground import Ground, sample_ground
from pointprime.datasets.simulated.raycast import NO_RETURN, RangeImage, cast_ground, cast_solids

MIN_RANGE = 2.0  # metres: nearer returns are from the sensor's own vehicle
MAX_RANGE = 70.0
RETURN_RATE = 0.93  # the typical fraction of a street scan's rays that return
QUANTILE_COUNT = 17
MIXED_RETURN_DEPTH = 0.8  # metres: surfaces closer than this along a beam give one echo
MIXED_RETURN_RATE = 0.4
TILT_DEVIATION = math.radians(0.5)


class LabelledScan(NamedTuple):
    """Points in the sensor's frame, in metres."""

    xyz: ndarray  # (points, 3) float32
    class_codes: ndarray  # (points,)
    instance_ids: ndarray  # (points,) 0 for points of no countable object


@dataclass(frozen=True)
class SpinningSensor:
    """A multi-beam LiDAR that rotates about z.

    Attributes:
        beam_count: Number of lasers.
        column_count: Firings per revolution.
        elevation_quantiles: Evenly spaced quantiles of the beams' elevations, in degrees.
        height: Above the ground, in metres.
        range_error: Standard deviation of the lasers' calibration errors, in metres.
    """

    beam_count: int = 64
    column_count: int = 2000
    elevation_quantiles: tuple[float, ...] = (-24.0, -9.0, 3.0)
    height: float = 1.75
    range_error: float = 0.025

    def perturb(self, rng: np.random.Generator) -> Self:
        """Return a similar sensor, so that a network does not depend on one ring pattern."""
        lowest, highest = rng.normal(0, (0.8, 0.6))
        shifts = np.linspace(lowest, highest, len(self.elevation_quantiles))
        return replace(
            self,
            beam_count=max(round(self.beam_count * rng.uniform(0.9, 1.1)), 2),
            column_count=round(self.column_count * rng.uniform(0.9, 1.1)),
            elevation_quantiles=tuple(self.elevation_quantiles + shifts),
            height=self.height * rng.uniform(0.95, 1.05),
            range_error=self.range_error * rng.uniform(0.4, 1.5),
        )

    def sample_elevations(self, rng: np.random.Generator) -> ndarray:
        """Return ascending beam elevations in radians, unevenly spaced as in a real sensor."""
        positions = np.arange(self.beam_count) + rng.normal(0, 0.1, self.beam_count)
        knots = np.linspace(0, self.beam_count - 1, len(self.elevation_quantiles))
        return np.radians(np.sort(np.interp(positions, knots, self.elevation_quantiles)))


def estimate_sensor(xyz: ndarray) -> SpinningSensor:
    """Estimate the sensor of one unthinned revolution, given as (points, 3) in its own frame."""
    xyz = xyz[np.linalg.norm(xyz, axis=1) > MIN_RANGE]
    directions = xyz / np.linalg.norm(xyz, axis=1, keepdims=True)
    # Firings are closer together than beams, so the nearest direction is the next firing.
    sample = directions[:: 1 + len(directions) // 2000]
    spacings = scipy.spatial.KDTree(directions).query(sample, k=[2])[0][:, 0]
    column_count = round(math.tau / np.median(spacings / np.hypot(sample[:, 0], sample[:, 1])))
    elevations = np.degrees(np.arcsin(directions[:, 2]))
    quantiles = np.quantile(elevations, np.linspace(0.002, 0.998, QUANTILE_COUNT))
    return SpinningSensor(
        beam_count=round(len(xyz) / column_count / RETURN_RATE),
        column_count=column_count,
        elevation_quantiles=tuple(quantiles.tolist()),
        height=-float(np.median(xyz[elevations < quantiles[2], 2])),
    )


def scan_scene(
    sensor: SpinningSensor,
    position: tuple[float, float],
    ground: Ground,
    solids: ndarray,
    rng: np.random.Generator,
) -> LabelledScan:
    """Return one revolution of `sensor` above the world position (x, y)."""
    shape = sensor.column_count, sensor.beam_count
    image = RangeImage(
        origin=np.array([*position, sample_ground(ground, *position)[0] + sensor.height]),
        elevations=sensor.sample_elevations(rng),
        azimuths=np.linspace(0, math.tau, sensor.column_count, endpoint=False),
        ranges=np.full(shape, MAX_RANGE),
        class_codes=np.full(shape, NO_RETURN, np.int16),
        instance_ids=np.zeros(shape, np.int32),
    )
    cast_ground(image, ground, rng)
    cast_solids(image, solids, rng)

    columns, beams = np.nonzero(_sample_return_mask(image, rng))
    ranges = _measure_ranges(image, sensor.range_error, rng)[columns, beams]
    # Lasers do not fire at the same azimuth, so a pole's points do not form exact columns.
    phases = rng.uniform(-0.5, 0.5, sensor.beam_count) * math.tau / sensor.column_count
    azimuths = (image.azimuths[columns] + phases[beams]).astype(np.float32)
    distances = ranges * np.cos(image.elevations)[beams]
    heights = ranges * np.sin(image.elevations)[beams]
    xyz = np.stack([distances * np.cos(azimuths), distances * np.sin(azimuths), heights], 1)
    tilt = scipy.spatial.transform.Rotation.from_rotvec(
        [*rng.normal(0, TILT_DEVIATION, 2), 0]
    ).as_matrix()
    return LabelledScan(
        (xyz @ tilt).astype(np.float32),
        image.class_codes[columns, beams],
        image.instance_ids[columns, beams],
    )


def _measure_ranges(image: RangeImage, range_error: float, rng: np.random.Generator) -> ndarray:
    """Return the (columns, beams) ranges with mixed returns, calibration error and noise."""
    shape = image.ranges.shape
    steps = np.roll(image.ranges, 1, axis=0) - image.ranges
    draws = rng.random(shape) / MIXED_RETURN_RATE
    is_mixed = (abs(steps) < MIXED_RETURN_DEPTH) & (draws < 1)
    ranges = image.ranges + is_mixed * draws * steps
    ranges += rng.normal(0, range_error, shape[1])
    return ranges + rng.normal(0, rng.uniform(0.008, 0.024), shape)


def _sample_return_mask(image: RangeImage, rng: np.random.Generator) -> ndarray:
    """Return which rays give a point, after signal loss and occlusion by the sensor's vehicle."""
    beam_sensitivity = rng.uniform(0.6, 1.4, len(image.elevations))
    dropout = rng.uniform(0, 0.04) + (image.ranges / (MAX_RANGE * beam_sensitivity)) ** 3
    mask = (image.class_codes != NO_RETURN) & (image.ranges > MIN_RANGE)
    mask &= rng.random(mask.shape) > dropout
    for _ in range(rng.integers(7)):
        azimuth_offsets = (image.azimuths - rng.uniform(0, math.tau)) % math.tau - math.pi
        elevation_offsets = image.elevations - image.elevations[0] - rng.uniform(-0.05, 0.1)
        horizontal = np.square(azimuth_offsets / rng.uniform(0.04, 0.4))
        vertical = np.square(elevation_offsets / rng.uniform(0.03, 0.07))
        mask &= horizontal[:, None] > 1 - vertical
    return mask
