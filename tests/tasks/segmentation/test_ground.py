"""The input `ground`, heights, vegetation bands and simulated noise, in a small trained model."""

import laspy
import numpy as np
import pytest
import torch
from samples import DATA, MAP_ORIGIN, QUICK, labels_of, needs_data, site, write_las

import pointprime as pp
from pointprime.data.cloud import Cloud
from pointprime.data.platform import describe_terrestrial_evidence
from pointprime.data.terrain import augment_terrain, occlude_ground
from pointprime.datasets.opening import open_scan
from pointprime.settings import Augmentation

US_FOOT = 1200 / 3937


def simulate_meadow(seed):
    """Return sloping ground, with leaves from 0.15 m above it: most share a voxel with ground."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, 30, (9000, 2))
    is_leaf = rng.random(len(xy)) < 0.4
    heights = is_leaf * np.where(rng.random(len(xy)) < 0.7, 0.15 + 0.2 * rng.random(len(xy)), 0)
    heights += (is_leaf & (heights == 0)) * rng.uniform(0.6, 5, len(xy))
    xyz = np.column_stack([xy, 0.2 * xy[:, 0] + heights]) + MAP_ORIGIN
    return xyz.round(3), np.where(is_leaf, 5, 2), heights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("meadows")
    return pp.finetune(
        write_las(root / "meadow.laz", *simulate_meadow(0)[:2]),
        root / "run",
        sources=[{"files": ["*"], "codes": {2: 2, 5: [3, 4, 5]}}],
        inputs=["height", "offset", "not_last_return", "ground"],
        augmentation={"noise": 0.5, "min_density": 3, "slope": 0, "thin": 1},
        vegetation_heights=(0.5, 2),
        airborne_only=True,
        voxel_size=0.5,
        widths=(16, 16, 16),
        steps=200,
        learning_rate=0.02,
        crops=2,
        crop_points=1500,
    )["run"]


def test_labels_are_finer_than_a_voxel(run):
    xyz, codes, _ = simulate_meadow(1)
    is_ground = pp.load_model(run).predict(xyz) == 2
    assert np.mean(is_ground == (codes == 2)) > 0.95


@pytest.mark.parametrize("bounds", [None, (1, 3)])
def test_heights_decide_the_code_of_vegetation(run, bounds):
    xyz, _, heights = simulate_meadow(1)
    model = pp.load_model(run)
    predicted = model.predict(xyz, vegetation_heights=bounds)
    expected = 3 + np.digitize(heights, bounds or (0.5, 2))
    is_vegetation = np.isin(predicted, [3, 4, 5])
    assert np.mean((predicted == expected)[is_vegetation]) > 0.97
    probabilities = model.predict_proba(xyz, vegetation_heights=bounds)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-4)
    np.testing.assert_array_equal(np.take(model.class_codes, probabilities.argmax(1)), predicted)


def test_heights_are_written_in_the_units_of_z(run, tmp_path):
    xyz, _, heights = simulate_meadow(1)
    path = write_las(tmp_path / "feet.laz", xyz / US_FOOT)
    pp.predict(run, path, tmp_path / "out", height=True, units="us-ft")
    written = laspy.read(tmp_path / "out" / "feet.laz")["HeightAboveGround"]
    assert np.quantile(abs(written * US_FOOT - heights), 0.95) < 0.05


def test_noise_gets_its_codes_and_flagged_noise_is_kept(run, tmp_path):
    xyz, codes, _ = simulate_meadow(1)
    xyz[:2] = np.add(MAP_ORIGIN, [[15, 15, -10], [10, 20, 90]])
    codes[2:4] = 7, 18
    pp.predict(run, write_las(tmp_path / "noisy.laz", xyz, codes), tmp_path / "out")
    predicted = labels_of(tmp_path / "out" / "noisy.laz")
    assert predicted[:4].tolist() == [7, 18, 7, 18]
    assert np.isin(predicted[4:], [7, 18]).mean() < 0.001


def test_only_covered_ground_is_occluded():
    xyz, codes, _ = simulate_meadow(0)
    is_open = xyz[:, 0] < MAP_ORIGIN[0] + 10
    codes[is_open] = 2
    cloud = Cloud(np.column_stack([xyz, codes]), has_codes=True)
    crops = [occlude_ground(cloud, np.random.default_rng(seed), 2) for seed in range(20)]
    for crop in crops:
        assert (crop.codes == 5).sum() == (codes == 5).sum()
        assert (crop.xyz[:, 0] < MAP_ORIGIN[0] + 9).sum() == (xyz[:, 0] < MAP_ORIGIN[0] + 9).sum()
    assert min(map(len, crops)) < len(cloud) - 0.9 * (codes[~is_open] == 2).sum()


def test_returns_are_read_where_they_exist(tmp_path):
    xyz = simulate_meadow(0)[0][:4]
    returns = {"return_number": np.array([1, 2, 1, 0]), "number_of_returns": np.array([2, 2, 1, 1])}
    np.save(tmp_path / "bare.npy", xyz)
    paths = write_las(tmp_path / "returns.laz", xyz, **returns), tmp_path / "bare.npy"
    clouds = [next(open_scan(path).read_clouds(["not_last_return"])) for path in paths]
    assert [cloud.values[:, 0].tolist() for cloud in clouds] == [[1, 0, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    "xyz",
    [
        site(0, beams=32, columns=1000)[0],
        np.random.default_rng(0).uniform(0, (6, 4, 3), (20_000, 3)),
    ],
)
def test_terrestrial_data_is_refused(run, xyz):
    model = pp.load_model(run)
    with pytest.raises(pp.PointprimeError, match=r"is not airborne.*--assume-airborne"):
        model.predict(xyz)
    assert len(model.predict(xyz, assume_airborne=True)) == len(xyz)


@needs_data
@pytest.mark.parametrize(
    ("pattern", "is_airborne"),
    [
        ("aerial/open/[efn]*.laz", True),
        ("aerial/other/*south.las", True),
        ("aerial/sparse/*.laz", True),
        ("kitti-unlabelled/object_training_*.laz", False),
        ("formats/**/*.pcd.bin", False),
    ],
)
def test_real_platforms_are_told_apart(pattern, is_airborne):
    paths = sorted(DATA.glob(pattern))
    assert paths
    for path in paths:
        xyz = next(open_scan(path).read_clouds()).xyz
        assert (describe_terrestrial_evidence(xyz) is None) == is_airborne, path


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": ["ground"]}, "The input 'ground' needs a class"),
        ({"ground_tolerance": 0.3}, "ground_tolerance needs a class"),
        ({"vegetation_heights": (1, 2)}, "codes 3, 4 and 5"),
        ({"vegetation_heights": (2, 1)}, "must not be above"),
        ({"augmentation": {"noise": 1}, "classes": ["building"]}, "augmentation.noise"),
    ],
)
def test_settings_that_lack_their_classes_are_refused(tiles, tmp_path, settings, message):
    with pytest.raises(pp.PointprimeError, match=message):
        pp.finetune(tiles, tmp_path, names={2: "floor"}, **QUICK, **settings)


def test_bands_need_their_codes_in_prediction(trained, tiles, tmp_path):
    with pytest.raises(pp.PointprimeError, match="codes 3, 4 and 5"):
        pp.predict(trained, tiles, tmp_path, vegetation_heights=(1, 2))


def test_fine_tuning_keeps_the_head_for_shared_classes(run, tmp_path):
    xyz, codes, heights = simulate_meadow(1)
    codes = np.where(codes == 2, 2, np.where(heights < 4.9, 3, 64))
    tile = write_las(tmp_path / "tile.laz", xyz, codes, intensity=np.arange(len(xyz)) % 200)
    options = {"inputs": ["intensity"], "learning_rate": 1e-9, **QUICK}
    network = pp.load_model(pp.finetune(tile, tmp_path / "run", init=run, **options)["run"]).network
    source = pp.load_model(run).network
    torch.testing.assert_close(network.head.output[:, :2], source.head.output[:, :2])
    torch.testing.assert_close(
        network.ground_head.output_layer.weight[:2], source.ground_head.output_layer.weight[:2]
    )
    torch.testing.assert_close(
        network.ground_head.point_layer.weight,
        torch.nn.functional.pad(source.ground_head.point_layer.weight, (0, 1)),
    )
    assert not torch.allclose(network.head.output[:, 2], source.head.output[:, 2])


def test_jitter_thickens_half_of_the_crops():
    rows = np.random.default_rng(0).uniform(0, (30, 30, 0, 0), (2000, 4))
    augmentation = Augmentation(jitter=0.15)
    crops = [
        augment_terrain(Cloud(rows.copy()), np.random.default_rng(seed), augmentation, 0.5)
        for seed in range(100)
    ]
    deviations = np.array([crop.xyz[:, 2].std() for crop in crops])
    assert 35 < np.count_nonzero(deviations) < 65
    assert 0.12 < deviations.max() < 0.3
