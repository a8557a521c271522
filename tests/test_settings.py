"""The bounds of settings."""

import pytest

import pointprime as pp
from pointprime.settings import InferenceOptions, Settings


@pytest.mark.parametrize(
    "values, message",
    [
        ({"voxel_size": 1e-300}, "voxel_size = 1e-300: .* greater than or equal to 0.0001"),
        ({"voxel_size": [0.1, 0.1, 1e9]}, "voxel_size"),
        ({"radius": 1e-6}, "radius = 1e-06: .* greater than or equal to 0.001"),
        ({"crops": 100_000}, "crops = 100000: .* less than or equal to 16384"),
        ({"crop_points": 10**12}, "crop_points"),
        ({"epochs": 1e300}, "epochs"),
        ({"scenes": {"queue": 10**12}}, "scenes.queue"),
        ({"volumes": {"size": 1e-30}}, "volumes.size"),
        ({"volumes": {"prototypes": 10**9}}, "volumes.prototypes"),
        ({"self_training": {"temperature": 1e-300}}, "self_training.temperature"),
        ({"unlabelled_code": 10**30}, "unlabelled_code"),
        ({"workers": -1}, "workers = -1"),
        ({"cls": 1}, "unknown setting 'cls'"),
    ],
)
def test_a_setting_beyond_its_bound_is_refused(values, message):
    with pytest.raises(pp.PointprimeError, match=message):
        Settings.from_options(**values)


def test_counts_of_work_are_bounded(tiles, tmp_path):
    for name in ("votes", "devices"):
        with pytest.raises(pp.PointprimeError, match=name):
            InferenceOptions.from_options(**{name: 10**6})
    with pytest.raises(pp.PointprimeError, match="seeds"):
        pp.compare(labelled=tiles, val=tiles, out=tmp_path, seeds=10**12)
