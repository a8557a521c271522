"""The built-in model. Its simulated test scenes have seeds that it was not trained on."""

import shutil

import laspy
import numpy as np
import pytest
import torch
from samples import (
    DATA,
    MAP_ORIGIN,
    QUICK,
    labels_of,
    needs_data,
    sample_label_rows,
    write_label_table,
    write_las,
)

import pointprime as pp
from pointprime.datasets.simulated.airborne.layout import simulate_airborne
from pointprime.models.loading import AIRBORNE_PATH
from pointprime.ops.ground_surface import compute_ground_heights

US_FOOT = 1200 / 3937
GROUND_TOLERANCE = 0.3  # metres, within which the model may take any point for ground
VILLAGE_SEED = 1000


@pytest.fixture(scope="module")
def model():
    return pp.load_model("airborne")


@pytest.fixture(scope="module")
def village():
    scan = simulate_airborne(np.random.default_rng(VILLAGE_SEED))
    return scan._replace(xyz=(scan.xyz + MAP_ORIGIN).round(3))


def merge_vegetation(codes):
    return np.where(np.isin(codes, [3, 4]), 5, codes)


def test_it_is_small_and_writes_asprs_codes(model):
    assert AIRBORNE_PATH.stat().st_size < 8_000_000
    assert model.class_codes == (1, 2, 3, 4, 5, 6, 7, 18)


def test_a_path_of_its_name_takes_precedence(pretrained, tmp_path, monkeypatch):
    shutil.copytree(pretrained, tmp_path / "airborne")
    monkeypatch.chdir(tmp_path)
    assert pp.load_model("airborne").class_codes == ()


@pytest.mark.parametrize("has_returns", [True, False])
def test_it_classifies_with_and_without_returns(model, village, has_returns):
    returns = {"return_number": village.return_numbers, "number_of_returns": village.return_counts}
    predicted = merge_vegetation(model.predict(village.xyz, **returns if has_returns else {}))
    is_ground = village.class_codes == 2
    xyz = torch.from_numpy(village.xyz - MAP_ORIGIN)
    heights = compute_ground_heights(xyz, torch.from_numpy(is_ground), 1.0).numpy()[:, 0]
    is_decided = is_ground | (heights > GROUND_TOLERANCE)
    for code, min_recall in {2: 0.99, 5: 0.7, 6: 0.95}.items():  # opaque hedges resemble walls
        assert np.mean(predicted[is_decided & (village.class_codes == code)] == code) > min_recall


def test_points_near_the_predicted_ground_are_ground(village, tmp_path):
    path = write_las(tmp_path / "village.laz", village.xyz)
    (file,) = pp.predict("airborne", path, tmp_path / "out", height=True)["files"]
    las = laspy.read(file["output"])
    assert set(las.classification[abs(las.HeightAboveGround) < 0.2]) == {2}
    assert (las.classification == 3).any()


def test_a_file_in_feet_needs_no_option(model, village, tmp_path):
    path = write_las(tmp_path / "feet.laz", village.xyz / US_FOOT, crs="EPSG:2263", scale=1e-4)
    pp.predict("airborne", path, tmp_path / "out")
    assert np.mean(labels_of(tmp_path / "out" / "feet.laz") == model.predict(village.xyz)) > 0.99


def test_runs_start_from_it(village, tmp_path):
    tile = write_las(tmp_path / "tile.laz", village.xyz)
    labels = write_label_table(tmp_path / "labels.csv", sample_label_rows(*village[:2]))
    pretrained = pp.pretrain(tile, tmp_path / "pretrained", init="airborne", **QUICK)
    assert pretrained["settings"]["init"] == "airborne"
    run = pp.finetune(tile, tmp_path / "model", labels=labels, init=pretrained["run"], **QUICK)
    assert set(pp.load_model(run["run"]).predict(village.xyz)) <= set(village.class_codes)


@needs_data
def test_a_real_site_is_classified_locally(model):
    las = laspy.read(DATA / "aerial" / "test" / "au_fusa.laz")
    codes = np.array(las.classification)
    predicted = model.predict(las.xyz)
    for code in (2, 5, 6):
        assert np.mean(merge_vegetation(predicted)[codes == code] == code) > 0.9
    assert np.mean(model.predict(las.xyz, tile_points=150_000) == predicted) > 0.999


@needs_data
def test_a_real_street_scan_is_refused(tmp_path):
    scan = min((DATA / "kitti-unlabelled").glob("*.laz"))
    with pytest.raises(pp.PointprimeError, match="is not airborne data"):
        pp.predict("airborne", scan, tmp_path)
