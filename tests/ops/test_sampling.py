"""The CPU and reference backends against loops. Points on a coarse grid often tie or coincide."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointprime.ops import cpu, reference, sampling
from pointprime.ops.sampling import ball_query, interpolate_features, sample_farthest_points

cloud_sizes = st.lists(st.sampled_from([1, 2, 3, 17, 64, 65, 1100]), min_size=1, max_size=3)


@pytest.fixture(autouse=True, params=[cpu, reference], ids=["cpu", "reference"])
def _select_backend(request, monkeypatch):
    monkeypatch.setattr(sampling, "get_primitives", lambda _: request.param)


def make_grid_points(*shape, extent=8):
    return torch.randint(-extent, extent, (*shape, 3)) / 4


def split_clouds(xyz, sizes):
    """Return each cloud's first index and its points."""
    return zip(np.cumsum([0, *sizes]), (cloud.numpy() for cloud in xyz.split(sizes)))


@given(cloud_sizes, st.sampled_from([1, 5, 150]), st.sampled_from([1, 8, 1000]))
def test_farthest_point_sampling_equals_loop(sizes, sample_count, extent):
    xyz = make_grid_points(sum(sizes), extent=extent)
    expected = []
    for start, cloud in split_clouds(xyz, sizes):
        samples = [0]
        min_distances = np.inf
        while len(samples) < sample_count:
            min_distances = np.minimum(min_distances, np.square(cloud - cloud[samples[-1]]).sum(1))
            samples.append(min_distances.argmax())
        expected.append([start + index for index in samples])
    assert sample_farthest_points(xyz, sizes, sample_count).tolist() == expected


@given(cloud_sizes, st.sampled_from([0.25, 1, 9]), st.sampled_from([1, 16, 100]))
def test_ball_query_equals_loop(sizes, radius, max_neighbours):
    xyz = make_grid_points(sum(sizes))
    centres = make_grid_points(len(sizes), 9)
    expected = []
    for (start, cloud), cloud_centres in zip(split_clouds(xyz, sizes), centres.numpy()):
        for centre in cloud_centres:
            within = np.flatnonzero(np.square(cloud - centre).sum(1) < radius**2)
            neighbours = (start + within[:max_neighbours]).tolist() or [start]
            padding = neighbours[:1] * (max_neighbours - len(neighbours))
            expected += padding + neighbours
    balls = ball_query(xyz, sizes, centres, radius, max_neighbours)
    assert balls.point_indices.repeat_interleave(balls.multiplicities.long()).tolist() == expected


@given(cloud_sizes, st.sampled_from([3, 40]))
def test_interpolation_equals_inverse_distance_weighting(sizes, source_count):
    xyz = torch.randn(sum(sizes), 3)
    source_xyz = torch.randn(len(sizes), source_count, 3)
    features = torch.randn(len(sizes), source_count, 5)
    expected = []
    for cloud, sources, source_features in zip(xyz.split(sizes), source_xyz, features):
        distances, indices = (cloud[:, None] - sources).norm(dim=2).topk(3, largest=False)
        weights = 1 / (distances[..., None] + 1e-8)
        expected.append((source_features[indices] * weights).sum(1) / weights.sum(1))
    actual = interpolate_features(features.flatten(0, 1), source_xyz, xyz, sizes)
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_non_finite_coordinates_give_indices_in_bounds():
    """A diverging detector's votes reach these operators before its loss is checked."""
    xyz = torch.randn(300, 3).index_fill_(0, torch.tensor([0, 7]), torch.nan)
    xyz[9] = torch.inf
    samples = sample_farthest_points(xyz, [300], 20)
    indices = torch.cat([samples[0], ball_query(xyz, [300], xyz[samples], 1, 8).point_indices])
    assert 0 <= indices.min() <= indices.max() < 300
