import numpy as np
import pytest
import torch

from pointprime.data.platform import describe_terrestrial_evidence
from pointprime.datasets.simulated.airborne.layout import simulate_airborne
from pointprime.datasets.simulated.airborne.pulses import AirborneClass
from pointprime.ops.ground_surface import compute_ground_heights


@pytest.fixture(scope="module")
def scans():
    return [simulate_airborne(np.random.default_rng(seed)) for seed in range(2, 8)]


def test_a_scan_depends_only_on_its_seed(scans):
    for array, expected in zip(simulate_airborne(np.random.default_rng(2)), scans[0]):
        np.testing.assert_array_equal(array, expected)


def test_returns_descend_and_end_at_the_ground(scans):
    for scan in scans:
        is_last = scan.return_numbers == scan.return_counts
        assert is_last[scan.class_codes == AirborneClass.GROUND].all()
        assert (np.diff(scan.xyz[:, 2])[~is_last[:-1]] < 0).all()


def test_every_class_occurs_above_the_ground(scans):
    heights = []
    for scan in scans:
        is_ground = torch.from_numpy(scan.class_codes == AirborneClass.GROUND)
        heights.append(compute_ground_heights(torch.from_numpy(scan.xyz), is_ground, 1.0)[:, 0])
    heights = np.concatenate(heights)
    codes = np.concatenate([scan.class_codes for scan in scans])
    assert abs(np.median(heights[codes == AirborneClass.GROUND])) < 0.02
    for code in set(AirborneClass) - {AirborneClass.GROUND}:
        assert np.median(heights[codes == code]) > 0.5


def test_no_scan_looks_terrestrial(scans):
    assert not any(describe_terrestrial_evidence(scan.xyz) for scan in scans)
