import torch

import pointprime as pp
from pointprime.data.stripe_mix import StripeMix, mix_stripes
from pointprime.settings import Augmentation


def make_flat_clouds(*heights):
    """Return clouds with the same x and y. A point's input and label are its row in the batch."""
    plane = torch.cat([40 * torch.rand(2000, 2) - 20, torch.zeros(2000, 1)], 1)
    indices = torch.arange(2000 * len(heights)).split(2000)
    clouds = [plane + torch.tensor([0, 0, height]) for height in heights]
    return pp.Batch.from_points(clouds, [rows[:, None] for rows in indices], labels=indices)


def test_partners_partition_the_area_and_share_one_ground_level():
    mixed, rows = mix_stripes(make_flat_clouds(5, -3, 9), 0.1, 1)
    first, second, unpaired = rows.split(mixed.sizes)
    for cloud_rows in (first, second):
        assert sorted((cloud_rows % 2000).tolist()) == list(range(2000))
        assert 0.35 < (cloud_rows < 2000).float().mean() < 0.65
    assert unpaired.tolist() == list(range(4000, 6000))
    assert mixed.xyz[:, 2].tolist() == [0] * 4000 + [9] * 2000


def test_labels_and_inputs_stay_with_their_points():
    batch = make_flat_clouds(0, 1, 2, 3)
    mixed, rows = StripeMix(Augmentation(mix=1), 0.1).augment_batch(batch)
    assert rows.tolist() != sorted(rows.tolist()) == list(range(8000))
    assert mixed.targets["labels"].tolist() == mixed.inputs[:, 0].tolist() == rows.tolist()
    _, unmixed_rows = StripeMix(Augmentation(mix=0), 0.1).augment_batch(batch)
    assert unmixed_rows.tolist() == list(range(8000))
