from itertools import combinations

import numpy as np
import pytest
from samples import DATA, MAP_ORIGIN, needs_data, site

from pointprime.data.fingerprints import (
    Fingerprint,
    FingerprintIndex,
    compute_fingerprint,
    compute_scan_fingerprints,
    encode_fingerprints,
)
from pointprime.datasets.opening import open_scan


def has_same_points(first, second):
    first = compute_fingerprint([first])
    second = compute_fingerprint([second])
    forward = FingerprintIndex([first]).find_match(second)
    assert forward == FingerprintIndex([second]).find_match(first)
    return forward == 0


@pytest.fixture(scope="module")
def cloud():
    return site(0)[0]


@pytest.fixture(scope="module")
def terrain():
    """A square of 100 m, with 6 points per square metre."""
    xy = np.random.default_rng(0).uniform(0, 100, (60_000, 2))
    return (np.c_[xy, np.sin(xy / 9).sum(1)] + MAP_ORIGIN).round(3)


COPIES = {
    "same": lambda xyz: xyz,
    "centimetres": lambda xyz: xyz.round(2),
    "centimetres from another offset": lambda xyz: (xyz - 0.0047).round(2) + 0.0047,
    "truncated to centimetres": lambda xyz: np.floor(xyz * 100) / 100,
    "decimetres": lambda xyz: xyz.round(1),
    "float32 map coordinates": lambda xyz: xyz.astype(np.float32).astype(float),
    "hundredths of a foot": lambda xyz: (xyz / 0.3048).round(2) * 0.3048,
    "every point twice": lambda xyz: np.r_[xyz, xyz],
    "with invalid points": lambda xyz: np.r_[xyz, np.full((9, 3), np.nan)],
    "a tenth of the points": lambda xyz: xyz[::10],
    "a crop in centimetres": lambda xyz: xyz[xyz[:, 0] < np.quantile(xyz[:, 0], 0.2)].round(2),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_shuffled_copy_is_recognised(name, cloud):
    assert has_same_points(cloud, COPIES[name](np.random.default_rng(0).permutation(cloud)))


def test_chunking_changes_nothing(cloud):
    whole = compute_fingerprint([cloud])
    chunked = compute_fingerprint([cloud[:0], *np.array_split(cloud[::-1], 7)])
    np.testing.assert_array_equal(chunked.hashes, whole.hashes)
    np.testing.assert_allclose(chunked.summary["deviation"], [cloud.std(0)], atol=1e-5)


@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_tiny_cloud_matches_only_its_copy(count, cloud):
    assert has_same_points(cloud[:count], cloud[:count][::-1])
    assert not has_same_points(cloud[:count], cloud[count : 2 * count])


def test_a_small_object_matches_only_its_copy():
    first, second = np.random.default_rng(0).uniform(0, 0.05, (2, 5000, 3))
    assert has_same_points(first, first[::-1].astype(np.float32).astype(float))
    assert not has_same_points(first, second)


@pytest.mark.parametrize("border", [0, 1, 10])
def test_adjacent_tiles_with_a_shared_border_differ(border, terrain):
    x = terrain[:, 0] - MAP_ORIGIN[0]
    assert not has_same_points(terrain[x < 50 + border / 2], terrain[x > 50 - border / 2])


def test_other_scans_of_one_sensor_differ(cloud):
    for first, second in combinations([cloud, site(1)[0], site(2)[0]], 2):
        assert not has_same_points(first, second)
    rescan = (cloud + np.random.default_rng(0).normal(0, 0.02, cloud.shape)).round(3)
    assert not has_same_points(cloud, rescan)


def test_flat_tiles_of_one_regular_grid_differ():
    grid = np.indices((100, 100, 1)).reshape(3, -1).T + MAP_ORIGIN
    assert not has_same_points(grid, grid + np.array([100, 0, 0]))


def test_thousands_of_files_fit_in_a_model_and_each_is_still_found(terrain):
    tiles = np.array_split(terrain[terrain[:, 0].argsort()], 1000)
    fingerprints = [compute_fingerprint([tile]) for tile in tiles]
    large = compute_fingerprint([terrain])
    texts = encode_fingerprints([*fingerprints, *[large] * 4000])
    assert len(texts) == 1001 and max(map(len, texts)) <= 152
    index = FingerprintIndex(fingerprints)
    assert [index.find_match(Fingerprint.from_text(text)) for text in texts[:1000]] == [
        *range(1000)
    ]


def test_a_fingerprint_does_not_hold_the_position(cloud):
    (summary,) = Fingerprint.from_text(compute_fingerprint([cloud]).to_text()).summary
    assert max(summary[name].max() for name in ("centroid", "deviation", "resolution")) < 32


@needs_data
def test_real_scans_of_one_sensor_match_only_themselves():
    paths = sorted(DATA.glob("semantickitti/**/*.bin"))
    fingerprints = [compute_scan_fingerprints(open_scan(path))[0] for path in paths]
    assert len(fingerprints) > 20
    for index, fingerprint in enumerate(fingerprints):
        others = FingerprintIndex([*fingerprints[:index], *fingerprints[index + 1 :], fingerprint])
        assert others.find_match(fingerprint) == len(fingerprints) - 1
