import pytest
import torch

import pointprime as pp
from pointprime.data.views import sample_two_views
from pointprime.settings import Augmentation


@pytest.mark.parametrize("point_count", [1, 2, 300])
def test_views_overlap_and_keep_their_shape(point_count):
    batch = pp.Batch.from_points([torch.randn(point_count, 3)])
    for _ in range(20):
        views, sources = sample_two_views(batch, Augmentation(scale=0))
        first, second = sources.split(views.sizes)
        assert torch.isin(first, second).any()
        distances = torch.pdist(views.xyz[: len(first)]), torch.pdist(batch.xyz[first])
        torch.testing.assert_close(*distances, atol=1e-3, rtol=0)


def test_optional_inputs_are_sometimes_dropped_from_a_view():
    batch = pp.Batch.from_points([torch.randn(20, 3)] * 100, [torch.ones(20, 2)] * 100)
    views, _ = sample_two_views(batch, Augmentation())
    means = [float(inputs.mean()) for inputs in views.inputs.split(views.sizes)]
    assert set(means) == {0, 1}
    assert 20 < means.count(0) < 60
    assert batch.inputs.all()
