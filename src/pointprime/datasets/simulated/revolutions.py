"""Recognition of files that each hold one revolution of a spinning LiDAR near the ground."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
from numpy import ndarray

from pointprime.data.cloud import hash_points
from pointprime.data.scan import Scan
from pointprime.datasets.simulated.sensor import MIN_RANGE, SpinningSensor, estimate_sensor

MAX_SAMPLED_FILES = 8
MIN_REVOLUTION_SHARE = 0.75  # of the sampled files
POINT_COUNTS = 4000, 1_000_000
AZIMUTH_SECTORS = 36
MIN_OCCUPIED_SECTORS = 32
LOWEST_ELEVATIONS = -55, -8  # degrees
HIGHEST_ELEVATIONS = -2, 55
MIN_REACH = 15  # metres: a twentieth of a street's points are further away, and none of a room's
MAX_RANGE_STEP = 0.02  # the median relative difference between the ranges of adjacent rays
SAMPLED_RAYS = 2000
BEAM_COUNTS = 10, 160
HEIGHTS = 0.8, 3.5  # metres


def _is_within(value: float, bounds: tuple[float, float]) -> bool:
    return bounds[0] <= value <= bounds[1]


def is_revolution(xyz: ndarray) -> bool:
    """Return whether the distinct (points, 3) `xyz` are an outdoor scene, seen from the origin."""
    ranges = np.linalg.norm(xyz, axis=1)
    is_outside_vehicle = ranges > MIN_RANGE
    ranges = ranges[is_outside_vehicle]
    if not _is_within(len(ranges), POINT_COUNTS) or np.quantile(ranges, 0.95) < MIN_REACH:
        return False
    directions = xyz[is_outside_vehicle] / ranges[:, None]
    azimuths = np.arctan2(directions[:, 1], directions[:, 0])
    sector_counts = np.histogram(azimuths, AZIMUTH_SECTORS, (-math.pi, math.pi))[0]
    lowest, highest = np.degrees(np.arcsin(np.quantile(directions[:, 2], [0.002, 0.998])))
    if not (
        np.count_nonzero(sector_counts) >= MIN_OCCUPIED_SECTORS
        and _is_within(lowest, LOWEST_ELEVATIONS)
        and _is_within(highest, HIGHEST_ELEVATIONS)
    ):
        return False
    # A map that is merged from several positions has many surfaces along one direction.
    rows = np.arange(0, len(ranges), 1 + len(ranges) // SAMPLED_RAYS)
    neighbours = scipy.spatial.KDTree(directions).query(directions[rows], k=[2])[1][:, 0]
    return bool(np.median(abs(ranges[neighbours] / ranges[rows] - 1)) < MAX_RANGE_STEP)


def _estimate_file_sensor(scan: Scan) -> SpinningSensor | None:
    if not _is_within(scan.file.estimated_point_count, POINT_COUNTS):
        return None
    xyz = np.concatenate([np.empty((0, 3)), *(cloud.xyz for cloud in scan.read_clouds())])
    xyz = xyz[np.unique(hash_points(xyz), return_index=True)[1]]
    if not is_revolution(xyz):
        return None
    sensor = estimate_sensor(xyz)
    is_plausible = _is_within(sensor.beam_count, BEAM_COUNTS) and _is_within(sensor.height, HEIGHTS)
    return sensor if is_plausible else None


def find_spinning_sensor(scans: Sequence[Scan]) -> SpinningSensor | None:
    """Return the median sensor of a sample of `scans`, or None unless they are revolutions."""
    sampled = scans[:: math.ceil(len(scans) / MAX_SAMPLED_FILES)]
    sensors = list(filter(None, map(_estimate_file_sensor, sampled)))
    if len(sensors) < MIN_REVOLUTION_SHARE * len(sampled):
        return None
    quantiles = np.median([sensor.elevation_quantiles for sensor in sensors], 0)
    return SpinningSensor(
        beam_count=round(np.median([sensor.beam_count for sensor in sensors])),
        column_count=round(np.median([sensor.column_count for sensor in sensors])),
        elevation_quantiles=tuple(quantiles.round(2).tolist()),
        height=round(float(np.median([sensor.height for sensor in sensors])), 2),
    )
