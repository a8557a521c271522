import numpy as np
import pytest
import scipy
import torch

from pointprime.ops.ground_surface import COARSEST_CELLS, compute_ground_heights


def compute_heights(xyz, weights, surface_count=1):
    weights = torch.as_tensor(np.broadcast_to(weights, len(xyz)).copy())
    return compute_ground_heights(torch.as_tensor(xyz), weights, 1.0, surface_count).numpy()


def get_hill_height(xy):
    return 4 * np.sin(xy[:, 0] / 15) * np.cos(xy[:, 1] / 20) + 0.3 * xy[:, 0]


def sample_ground(get_height, count=20_000, side=80):
    xy = np.random.default_rng(0).uniform(-side / 2, side / 2, (count, 2))
    return np.column_stack([xy, get_height(xy)])


@pytest.mark.parametrize("slope", [0, 0.2, 1.5])
def test_a_plane_continues_under_a_large_roof(slope):
    xyz = sample_ground(lambda xy: 100 + slope * (xy[:, 0] - 0.5 * xy[:, 1]))
    is_roof = (abs(xyz[:, :2]) < 20).all(1)
    xyz[is_roof, 2] += 7
    heights = compute_heights(xyz, ~is_roof, surface_count=3)
    np.testing.assert_allclose(heights, np.outer(7 * is_roof, np.ones(3)), atol=0.02)


def test_heights_agree_with_a_triangulation():
    xyz = sample_ground(get_hill_height)
    is_ground = np.arange(len(xyz)) % 4 == 0
    xyz[~is_ground, 2] += np.linspace(0, 30, np.count_nonzero(~is_ground))
    surface = scipy.interpolate.LinearNDInterpolator(xyz[is_ground, :2], xyz[is_ground, 2])
    errors = abs(compute_heights(xyz, is_ground)[:, 0] - (xyz[:, 2] - surface(xyz[:, :2])))
    assert np.nanmean(errors) < 0.02
    assert np.nanquantile(errors, 0.999) < 0.1


def test_duplicates_and_distant_points_change_nothing():
    xyz = sample_ground(get_hill_height, 3000)
    expected = compute_heights(xyz, True)
    distant = xyz[:50] - [10 * COARSEST_CELLS, 0, 200]
    heights = compute_heights(np.concatenate([xyz, xyz, distant]), True)
    np.testing.assert_allclose(heights[: len(xyz)], expected, atol=1e-3)


def test_without_ground_heights_start_at_the_lowest_point():
    xyz = sample_ground(get_hill_height, 500, side=20)
    np.testing.assert_allclose(
        compute_heights(xyz, False)[:, 0], xyz[:, 2] - xyz[:, 2].min(), atol=1e-3
    )


def test_no_points_and_one_point():
    assert compute_heights(np.empty((0, 3)), True).shape == (0, 1)
    assert abs(compute_heights(np.array([[-32.0, 0, 5]]), True)) < 1e-6
