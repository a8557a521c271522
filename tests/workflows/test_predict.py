"""The content of the outputs of `predict` and `embed`."""

import tracemalloc

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.vlrlist import VLRList
from samples import QUICK, labels_of, site, write_las

import pointprime as pp
from pointprime.data import tiles as tiling
from pointprime.io import las as las_format
from pointprime.io import scattered


@pytest.fixture(scope="module")
def cloud():
    return site(5)[0]


@pytest.fixture
def predict_labels(trained, tmp_path):
    def predict_file(path, **options):
        result = pp.predict(trained, path, tmp_path / "out", overwrite=True, **options)
        codes = labels_of(result["files"][0]["output"])
        assert len(set(codes)) == 4
        return codes

    return predict_file


@pytest.mark.parametrize(
    "crs, units, metres",
    [
        ("EPSG:2263", None, 1200 / 3937),
        ("EPSG:2992+5703", None, [0.3048, 0.3048, 1]),
        ("EPSG:26910+6360", "ft", [1, 1, 1200 / 3937]),  # the file's units take precedence
        (None, "ft", 0.3048),
    ],
)
def test_feet_change_no_label(crs, units, metres, predict_labels, cloud, tmp_path):
    feet = write_las(tmp_path / "feet.laz", cloud / metres, crs=crs, scale=1e-4)
    expected = predict_labels(write_las(tmp_path / "m.laz", cloud))
    assert (predict_labels(feet, units=units) == expected).mean() >= 0.995


def test_degrees_are_projected_or_refused(predict_labels, cloud, tmp_path):
    to_degrees = pyproj.Transformer.from_crs(2154, 4326, always_xy=True)
    degrees = np.c_[*to_degrees.transform(*cloud.T[:2]), cloud[:, 2]]
    scale = [1e-9, 1e-9, 1e-3]
    stated = predict_labels(
        write_las(tmp_path / "stated.laz", degrees, crs="EPSG:4326", scale=scale)
    )
    assert (
        stated == predict_labels(write_las(tmp_path / "m.laz", cloud))
    ).mean() > 0.9  # another grid
    unstated = write_las(tmp_path / "unstated.laz", degrees, scale=scale)
    with pytest.raises(pp.PointprimeError, match="--units degrees"):
        predict_labels(unstated)
    np.testing.assert_array_equal(predict_labels(unstated, units="degrees"), stated)


def test_tiles_in_any_point_order_agree_with_the_whole(predict_labels, tmp_path, monkeypatch):
    xyz = np.concatenate([site(n)[0] + [70 * (n % 3), 30 * (n // 3), 0] for n in range(9)])
    whole = predict_labels(write_las(tmp_path / "whole.laz", xyz))
    order = np.random.default_rng(0).permutation(len(xyz))
    sizes = []
    average_votes = pp.Segmenter.average_votes

    def record_size(segmenter, batch, votes):
        sizes.append(len(batch.xyz))
        return average_votes(segmenter, batch, votes)

    monkeypatch.setattr(pp.Segmenter, "average_votes", record_size)
    monkeypatch.setattr(tiling, "MEMORY_BYTES", 0)
    monkeypatch.setattr(las_format, "CHUNK_POINTS", 7000)
    tiled = predict_labels(write_las(tmp_path / "shuffled.laz", xyz[order]), tile_points=20_000)
    assert len(sizes) > 5
    assert max(sizes) <= 20_000
    assert (tiled == whole[order]).mean() >= 0.995


def test_memory_does_not_follow_the_size_of_the_file(trained, cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "MEMORY_BYTES", 0)
    monkeypatch.setattr(las_format, "CHUNK_POINTS", 10_000)
    peaks = []
    for copies in (4, 4, 40):
        xyz = np.concatenate([cloud + np.array([120 * n, 0, 0]) for n in range(copies)])
        path = write_las(tmp_path / "long.laz", xyz)
        tracemalloc.start()
        pp.predict(trained, path, tmp_path / "out", tile_points=20_000, overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10 * len(xyz)  # bytes: the coordinates alone are 24 a point


@pytest.mark.parametrize("point_format, suffix", [(1, ".las"), (3, ".laz"), (8, ".laz")])
@pytest.mark.parametrize("verb", ["predict", "embed"])
def test_all_else_in_a_las_file_is_unchanged(verb, point_format, suffix, trained, cloud, tmp_path):
    path = tmp_path / f"attributes{suffix}"
    rng = np.random.default_rng(0)
    extras = {
        name: rng.integers(0, 2, len(cloud)) for name in ("synthetic", "intensity", "gps_time")
    }
    write_las(
        path, cloud, None, point_format, "EPSG:2154", amplitude=rng.random(len(cloud)), **extras
    )
    old = laspy.read(path)
    old.vlrs.append(laspy.VLR("survey", 7, "flight", b"north"))
    old.evlrs = VLRList([laspy.VLR("survey", 8, "log", b"calm")]) if point_format > 5 else None
    old.write(path)
    before = path.read_bytes()

    options = {"confidence": True} if verb == "predict" else {}
    (file,) = getattr(pp, verb)(trained, path, tmp_path / "out", **options)["files"]
    new = laspy.read(file["outputs"][-1])

    assert path.read_bytes() == before
    changed = {"classification"} if verb == "predict" else {"red", "green", "blue"}
    for name in set(old.point_format.dimension_names) - changed:
        np.testing.assert_array_equal(new[name], old[name], name)
    np.testing.assert_array_equal(
        [new.header.scales, new.header.offsets], [old.header.scales, old.header.offsets]
    )
    assert new.header.parse_crs().to_epsg() == 2154
    assert new.vlrs.get_by_id("survey")[0].record_data == b"north"
    expected_evlrs = [b"calm"] if point_format > 5 else []
    assert [record.record_data for record in new.evlrs or ()] == expected_evlrs
    if verb == "predict":
        assert 0.25 <= new["confidence"].min() < new["confidence"].max() <= 1
    else:
        assert np.ptp(new.red) == 65535


def test_a_code_too_big_for_the_point_format_goes_to_a_new_field(cloud, tmp_path, caplog):
    codes = np.where(site(5)[1] == 2, 64, 65)
    pp.finetune(write_las(tmp_path / "new.laz", cloud, codes), tmp_path / "run", **QUICK)
    old = write_las(tmp_path / "old.las", cloud, np.full(len(cloud), 3), point_format=1)
    pp.predict(tmp_path / "run", old, tmp_path / "out")
    copy = laspy.read(tmp_path / "out" / "old.las")
    assert set(copy["label"]) <= {64, 65}
    assert set(np.array(copy.classification)) == {3}
    assert "They go to a new field, 'label'" in caplog.text


def test_points_that_are_not_finite_are_kept_and_change_nothing(
    predict_labels, trained, cloud, tmp_path
):
    with_gaps = np.insert(cloud, [0, 7], [[np.nan, 0, 0], [0, np.inf, 0]], 0)
    np.save(tmp_path / "with_gaps.npy", with_gaps)
    (file,) = pp.predict(trained, tmp_path / "with_gaps.npy", tmp_path / "out")["files"]
    assert (file["points"], file["valid_points"]) == (len(with_gaps), len(cloud))
    expected = np.insert(predict_labels(write_las(tmp_path / "a.laz", cloud)), [0, 7], 0)
    np.testing.assert_array_equal(np.load(file["output"]), np.c_[with_gaps, expected])


@pytest.mark.parametrize("count", [0, 1, 2])
def test_tiny_clouds_get_labels(count, trained, cloud, tmp_path):
    pp.predict(trained, write_las(tmp_path / "tiny.laz", cloud[:count]), tmp_path / "out")
    assert np.count_nonzero(labels_of(tmp_path / "out" / "tiny.laz")) == count


def test_another_density_is_warned_of(trained, cloud, tmp_path, caplog):
    pp.predict(trained, write_las(tmp_path / "same.laz", cloud), tmp_path / "out")
    assert "density" not in caplog.text
    pp.predict(trained, write_las(tmp_path / "thin.laz", cloud[::30]), tmp_path / "out")
    assert "thin.laz: has a density of" in caplog.text


def test_features_are_in_the_order_of_the_points(pretrained, cloud, tmp_path, monkeypatch):
    order = np.random.default_rng(0).permutation(len(cloud))
    np.save(tmp_path / "a.npy", cloud)
    np.save(tmp_path / "b.npy", np.r_[cloud[order], np.full((1, 3), np.nan)])
    monkeypatch.setattr(scattered, "_WINDOW_ROWS", 1000)
    pp.embed(pretrained, tmp_path / "a.npy", tmp_path / "out")
    pp.embed(pretrained, tmp_path / "b.npy", tmp_path / "out")
    a, b = (np.load(tmp_path / "out" / f"{name}.features.npy") for name in "ab")
    assert a.shape == (len(cloud), 64)
    np.testing.assert_allclose(b[:-1], a[order], atol=1e-4)
    assert np.isnan(b[-1]).all()
    assert len(laspy.read(tmp_path / "out" / "b.features.laz")) == len(b)


def test_scattered_rows_from_several_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr(scattered, "_WINDOW_ROWS", 16)
    values = np.random.default_rng(0).random((100, 3), np.float32)
    matrix = scattered.RandomAccessNpyWriter(tmp_path / "m.npy", 100, 3)
    for rows in np.split(np.random.default_rng(1).permutation(100), 4):
        matrix.write_rows(rows, values, rows)
    assert matrix.fill_missing_rows() == 100
    np.testing.assert_array_equal(np.load(tmp_path / "m.npy"), values)


def test_a_pretrained_run_cannot_predict(pretrained, tiles, tmp_path):
    with pytest.raises(pp.PointprimeError, match="only pretrained"):
        pp.predict(pretrained, tiles, tmp_path)


def test_votes_are_deterministic_and_keep_the_accuracy(trained, tiles):
    single, voted, repeated = (pp.evaluate(trained, tiles, votes=votes) for votes in (1, 5, 5))
    assert single != voted == repeated
    assert voted["accuracy"] > single["accuracy"] - 0.5
