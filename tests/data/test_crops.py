import pickle

import numpy as np
import pytest
from samples import site, write_las

from pointprime.data import cache
from pointprime.data.crops import CropSampler
from pointprime.data.inputs import Inputs
from pointprime.data.preprocessing import PreprocessingConfig, Window
from pointprime.datasets.discovery import find_files
from pointprime.datasets.opening import open_scan
from pointprime.io import las

CONFIG = PreprocessingConfig(voxel_size=(0.2, 0.2, 0.2), inputs=Inputs(), density=20)


def make_sampler(data, spill_directory, max_points=500):
    scans = [open_scan(path) for path in find_files(data)]
    clouds = cache.CloudCache(scans, CONFIG, "classification", spill_directory)
    return CropSampler(clouds, max_points)


def sample_crops(sampler, codes=None):
    rng = np.random.default_rng(0)
    return np.stack([sampler.sample_crop(rng, codes).rows for _ in range(30)])


def test_spilled_crops_are_the_same_and_each_file_is_decoded_once(tiles, tmp_path, monkeypatch):
    monkeypatch.setattr(las, "CHUNK_POINTS", 3000)
    expected = sample_crops(make_sampler(tiles, tmp_path))
    decoded_paths = []
    decode_chunks = las.LasFile.decode_chunks

    def record_path(file, fields):
        decoded_paths.append(file.path)
        return decode_chunks(file, fields)

    monkeypatch.setattr(cache, "MEMORY_BYTES", 0)
    monkeypatch.setattr(las.LasFile, "decode_chunks", record_path)
    np.testing.assert_array_equal(sample_crops(make_sampler(tiles, tmp_path)), expected)
    assert sorted(decoded_paths) == sorted(tiles.iterdir())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("memory_bytes", [0, cache.MEMORY_BYTES])
@pytest.mark.parametrize("data_fixture", ["tiles", "kitti"])
def test_a_pickled_sampler_gives_the_same_crops(
    data_fixture, memory_bytes, request, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "MEMORY_BYTES", memory_bytes)
    sampler = make_sampler(request.getfixturevalue(data_fixture), tmp_path)
    codes = sorted(sampler.cache.count_codes())[-2:]
    expected = [sample_crops(sampler), sample_crops(sampler, codes)]
    pickled = pickle.dumps(sampler)
    assert len(pickled) < 8 * sampler.cache.point_counts.sum()  # it has none of the points
    copy = pickle.loads(pickled)
    np.testing.assert_array_equal(sample_crops(copy, codes), expected[1])
    np.testing.assert_array_equal(sample_crops(copy), expected[0])


def test_crops_are_centred_on_the_few_labelled_points(tmp_path):
    xyz, codes = site(0)
    write_las(tmp_path / "a.laz", xyz, codes * (np.arange(len(codes)) % 900 == 0))
    sampler = make_sampler(tmp_path, tmp_path, 100)
    labelled_codes = [code for code in sampler.cache.count_codes() if code]
    rng = np.random.default_rng(0)
    for _ in range(10):
        crop = sampler.sample_crop(rng, labelled_codes)
        assert crop.codes[~crop.xyz.any(1)].tolist() in [[code] for code in labelled_codes]


@pytest.mark.parametrize("window", [None, Window(radius=1, points=500, max_whole_cells=20)])
@pytest.mark.parametrize("unlabelled_code", [0, 9])
def test_sampling_keeps_the_labels_of_a_partly_labelled_cloud(window, unlabelled_code, tmp_path):
    xyz = np.random.default_rng(0).random((20_000, 3)) * (1, 1, 0.1)
    xyz[-1] = xyz[-2] + 0.001
    codes = np.full(len(xyz), unlabelled_code)
    codes[-4:] = 2, 6, 2, 6
    path = write_las(tmp_path / "partly.las", xyz, codes)
    scans = [open_scan(path, unlabelled_code=unlabelled_code)]
    config = CONFIG.model_copy(update={"window": window})
    clouds = cache.CloudCache(scans, config, "classification", tmp_path)
    assert clouds.count_codes() == {2: 2, 6: 2}
    crop = CropSampler(clouds, 500).sample_crop(np.random.default_rng(0), [2])
    assert len(crop) <= 500
    assert sorted(crop.codes[~np.isnan(crop.codes)]) == [2, 2, 6, 6]


def test_downsampling_of_a_mostly_labelled_cloud_ignores_its_codes(tmp_path):
    rng = np.random.default_rng(0)
    path = write_las(tmp_path / "full.las", rng.random((5000, 3)), rng.choice([0, 2, 6], 5000))
    indexes = [
        cache.CloudCache([open_scan(path)], CONFIG, field, tmp_path).get_index(0)
        for field in ("classification", None)
    ]
    labelled, unlabelled = (index.read_runs(np.arange(len(index.counts))) for index in indexes)
    np.testing.assert_array_equal(labelled.xyz, unlabelled.xyz)
    assert 0 in labelled.codes
