"""The simulator's geometry, against closed forms and an exhaustive search."""

import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pointprime.datasets.simulated.ground import create_ground, sample_ground
from pointprime.datasets.simulated.raycast import NO_RETURN, RangeImage, cast_ground, cast_solids
from pointprime.datasets.simulated.sensor import SpinningSensor, estimate_sensor
from pointprime.datasets.simulated.solids import (
    BOX,
    CYLINDER,
    ELLIPSOID,
    Material,
    ObjectBuilder,
    Shape,
)
from pointprime.datasets.simulated.street.classes import COUNTABLE_CLASSES, StreetClass
from pointprime.datasets.simulated.street.layout import simulate_street

MAX_RANGE = 30.0


def create_image(height=0.0):
    azimuths = np.linspace(0, math.tau, 90, endpoint=False)
    elevations = np.radians(np.linspace(-55, 30, 20))
    shape = len(azimuths), len(elevations)
    ranges = np.full(shape, MAX_RANGE)
    class_codes = np.full(shape, NO_RETURN, np.int16)
    origin = np.array([0, 0, height], float)
    return RangeImage(origin, elevations, azimuths, ranges, class_codes, np.zeros(shape, np.int32))


def compute_directions(image):
    azimuths, elevations = np.meshgrid(image.azimuths, image.elevations, indexing="ij")
    horizontal = np.cos(elevations)
    axes = horizontal * np.cos(azimuths), horizontal * np.sin(azimuths), np.sin(elevations)
    return np.stack(axes, -1)


@pytest.mark.parametrize("shape", [BOX, CYLINDER, ELLIPSOID, Shape(1.3, 0.2, 0.5, 0.9)])
@pytest.mark.parametrize("centre", [(4, 0, 0), (-3, 2, -1), (0.6, 0.2, -1.7)])
def test_solid_ranges_match_sampling_along_each_ray(shape, centre):
    size, yaw, pitch = np.array([3, 5, 2]), 0.7, 0.3
    builder = ObjectBuilder([], (0, 0, 0), 0, class_code=7)
    builder.add_solid(shape, centre, tuple(size), yaw=yaw, pitch=pitch)
    image = create_image()
    cast_solids(image, np.array(builder.rows), np.random.default_rng(0))

    distances = np.arange(0, 8, 0.02)
    points = compute_directions(image)[:, :, None] * distances[:, None]
    rotation = Rotation.from_euler("ZY", [yaw, pitch]).as_matrix()
    x, y, z = np.moveaxis((points - centre) @ rotation / (size / 2), -1, 0)
    inside = (abs(z) <= 1) & (x * x + y * y + shape.z_weight * z * z <= shape.radius**2)
    inside &= abs(x) <= 1 - shape.taper_x * (z + 1) / 2
    inside &= abs(y) <= 1 - shape.taper_y * (z + 1) / 2
    is_hit = inside.any(2)
    assert is_hit.any()
    np.testing.assert_allclose(
        image.ranges[is_hit], distances[inside.argmax(2)][is_hit], atol=0.021
    )
    assert (image.class_codes[~is_hit] != NO_RETURN).sum() <= 0.05 * is_hit.sum()  # grazing rays


def test_transparency_is_the_fraction_of_rays_that_pass():
    hit_counts = []
    for transparency in (0, 0.75):
        builder = ObjectBuilder([], (0, 0, 0), 0, class_code=7)
        builder.add_solid(BOX, (1, 0, 0), (0.1, 20, 20), Material(transparency=transparency))
        image = create_image()
        cast_solids(image, np.array(builder.rows), np.random.default_rng(0))
        hit_counts.append((image.class_codes == 7).sum())
    assert hit_counts[1] / hit_counts[0] == pytest.approx(0.25, abs=0.05)


def test_ground_returns_lie_on_the_height_field():
    rng = np.random.default_rng(0)
    ground = create_ground(rng, StreetClass.ROAD, roughness=0)
    image = create_image(sample_ground(ground, 0.0, 0.0)[0] + 2)
    cast_ground(image, ground, rng)
    is_hit = image.class_codes == StreetClass.ROAD
    points = (image.origin + compute_directions(image) * image.ranges[..., None])[is_hit]
    assert is_hit[:, image.elevations < -0.2].all()
    expected = [sample_ground(ground, x, y)[0] for x, y, _ in points]
    np.testing.assert_allclose(points[:, 2], expected, atol=0.005)


def test_streets_are_reproducible_and_cover_every_class():
    sensor = SpinningSensor(beam_count=32, column_count=500)
    scans = [simulate_street(np.random.default_rng(seed), sensor) for seed in (*range(12), 0)]
    np.testing.assert_array_equal(scans[0].xyz, scans[-1].xyz)
    class_codes = np.concatenate([scan.class_codes for scan in scans])
    instance_ids = np.concatenate([scan.instance_ids for scan in scans])
    assert set(class_codes) == set(StreetClass)
    np.testing.assert_array_equal(instance_ids > 0, np.isin(class_codes, list(COUNTABLE_CLASSES)))


def test_estimate_sensor_recovers_the_simulated_sensor():
    sensor = SpinningSensor(32, 1500, (-30, -10, 2), height=2)
    estimate = estimate_sensor(simulate_street(np.random.default_rng(1), sensor).xyz)
    assert estimate.beam_count == pytest.approx(32, rel=0.15)
    assert estimate.column_count == pytest.approx(1500, rel=0.05)
    assert estimate.height == pytest.approx(2, abs=0.2)
    assert estimate.elevation_quantiles[0] == pytest.approx(-30, abs=1.5)
