"""Prediction on arrays, which must equal the verbs' outputs exactly."""

import csv

import laspy
import numpy as np
import pytest
import torch
from samples import DATA, QUICK, labels_of, needs_data, site, write_las

import pointprime as pp
from pointprime.datasets.simulated.room import write_rooms


@pytest.fixture(scope="module")
def model(trained):
    return pp.load_model(trained)


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return write_las(tmp_path_factory.mktemp("unseen") / "tile.laz", site(5)[0])


@pytest.fixture(scope="module")
def xyz(unseen):
    return laspy.read(unseen).xyz


def predict_file(run, path, directory, **options):
    (file,) = pp.predict(run, path, directory / "predictions", **options)["files"]
    return file["output"]


@pytest.mark.parametrize("options", [{}, {"votes": 2}, {"tile_points": 3000}, {"units": "ft"}])
def test_predict_equals_the_verb(options, model, unseen, xyz, tmp_path):
    expected = labels_of(predict_file(model.path, unseen, tmp_path, **options))
    assert len(set(expected)) > 1
    np.testing.assert_array_equal(model.predict(xyz, **options), expected)


@needs_data
def test_predict_equals_the_verb_on_a_real_street_scan(tmp_path):
    train, unseen = sorted(DATA.glob("semantickitti/sequences/0[01]/velodyne/*.bin"))[:2]
    pp.finetune(train, tmp_path / "run", inputs=["intensity"], **QUICK | {"steps": 25})
    expected = np.fromfile(predict_file(tmp_path / "run", unseen, tmp_path), "<u4")
    points = np.fromfile(unseen, "<f4").reshape(-1, 4)
    codes = pp.load_model(tmp_path / "run").predict(points[:, :3], intensity=points[:, 3])
    assert len(set(expected)) > 1
    np.testing.assert_array_equal(codes, expected)


@needs_data
def test_predict_equals_the_verb_on_a_real_airborne_tile(tmp_path):
    train, unseen = sorted(DATA.glob("aerial/train/*.laz"))[:2]
    pp.finetune(train, tmp_path / "run", inputs=["height", "returns"], **QUICK | {"steps": 25})
    expected = labels_of(predict_file(tmp_path / "run", unseen, tmp_path))
    las = laspy.read(unseen)
    codes = pp.load_model(tmp_path / "run").predict(
        las.xyz, return_number=las.return_number, number_of_returns=las.number_of_returns
    )
    assert len(set(expected)) > 1
    np.testing.assert_array_equal(codes, expected)


def test_probabilities_are_in_the_order_of_the_class_codes(model, xyz):
    assert model.class_codes == (1, 2, 5, 6)
    assert model.class_names == ("unclassified", "ground", "high vegetation", "building")
    probabilities = model.predict_proba(xyz)
    assert (probabilities.shape, probabilities.dtype) == ((len(xyz), 4), np.float32)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    codes = np.take(model.class_codes, probabilities.argmax(1))
    np.testing.assert_array_equal(codes, model.predict(xyz))


def test_embed_equals_the_verb_and_needs_no_classes(pretrained, unseen, xyz, tmp_path):
    (file,) = pp.embed(pretrained, unseen, tmp_path)["files"]
    model = pp.load_model(pretrained)
    np.testing.assert_array_equal(model.embed(xyz), np.load(file["output"]))
    assert model.class_codes == ()
    with pytest.raises(pp.PointprimeError, match="only pretrained"):
        model.predict(xyz)


def test_detect_equals_the_box_file(model, tmp_path):
    (room,) = write_rooms(tmp_path, range(1), rays=700)
    pp.finetune(room, tmp_path / "run", task="detect", steps=1, crops=1)
    with open(predict_file(tmp_path / "run", room, tmp_path, min_score=0)) as stream:  # noqa: PTH123
        rows = list(csv.DictReader(stream))
    detector = pp.load_model(tmp_path / "run")
    xyz = np.load(room)["xyz"]
    boxes = detector.detect(xyz, min_score=0)
    assert rows and boxes.dtype.names == tuple(rows[0])
    for name in boxes.dtype.names:
        expected = np.array([row[name] for row in rows]).astype(boxes.dtype[name])
        assert boxes[name].tolist() == pytest.approx(expected.tolist(), abs=1e-3), name
    assert len(detector.detect(xyz, min_score=1)) == len(detector.detect(xyz[:0])) == 0
    with pytest.raises(pp.PointprimeError, match=r"has no predict\(\)"):
        detector.predict(xyz)
    with pytest.raises(pp.PointprimeError, match=r"has no detect\(\)"):
        model.detect(xyz)


def test_any_array_type_is_taken_and_left_unchanged(model, xyz):
    expected = model.predict(xyz)
    read_only = np.asfortranarray(xyz)
    read_only.flags.writeable = False
    tensor = torch.tensor(xyz)
    for points in (read_only, tensor, xyz.tolist(), xyz.astype(">f8")):
        np.testing.assert_array_equal(model.predict(points), expected)
    np.testing.assert_array_equal(tensor, read_only)


def test_invalid_and_withheld_points_get_no_class(model, xyz):
    points = np.r_[xyz, [[np.nan, 0, 0]], xyz[:1]]
    withheld = np.arange(len(points)) == len(points) - 1
    codes = model.predict(points, withheld=withheld)
    np.testing.assert_array_equal(codes, [*model.predict(xyz), 0, 0])
    for method in (model.predict_proba, model.embed):
        is_nan = np.isnan(method(points, withheld=withheld)).any(1)
        assert np.flatnonzero(is_nan).tolist() == [len(xyz), len(xyz) + 1]


@pytest.mark.parametrize("count", [0, 1])
def test_an_empty_or_single_point_cloud_is_valid(count, model, xyz):
    assert model.predict(xyz[:count]).shape == (count,)
    assert model.predict_proba(xyz[:count]).shape == (count, 4)
    assert model.embed(xyz[:count]).shape == (count, 64)


@pytest.mark.parametrize(
    "points, arguments, message",
    [
        (np.zeros((5, 4)), {}, r"shape \(points, 3\), not \(5, 4\)"),
        (np.zeros(3), {}, r"shape \(points, 3\)"),
        ("tile.laz", {}, "array of numbers"),
        (None, {}, "array of numbers"),
        ([[0, 0, 0], [0, 0]], {}, "cannot be converted"),
        (np.zeros((5, 3), complex), {}, "array of numbers"),
        (np.zeros((5, 3)), {"intensity": np.zeros(4)}, r"intensity .* shape \(5,\)"),
        (np.zeros((5, 3)), {"vote": 3}, "vote "),
        (np.zeros((5, 3)), {"units": "yards"}, "units = 'yards'"),
        (np.zeros((5, 3)), {"device": "abacus"}, "device 'abacus'"),
    ],
)
def test_a_bad_argument_is_named(points, arguments, message, model):
    with pytest.raises(pp.PointprimeError, match=message):
        model.predict(points, **arguments)


def test_a_missing_input_names_its_keyword(tmp_path):
    pp.save_backbone(pp.SparseUNet(0.2, 4, (8, 8)), tmp_path, inputs=["intensity", "colour"])
    model = pp.load_model(tmp_path)
    rng = np.random.default_rng(0)
    xyz = rng.random((50, 3))
    with pytest.raises(pp.PointprimeError, match="Pass intensity=, colour="):
        model.embed(xyz)
    with pytest.raises(pp.PointprimeError, match="Pass colour="):
        model.embed(xyz, intensity=rng.random(50))
    assert np.isfinite(model.embed(xyz, intensity=rng.random(50), rgb=rng.random((50, 3)))).all()
