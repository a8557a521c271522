"""Adjacent files as one survey, and the options that keep and merge codes."""

import laspy
import numpy as np
import pytest
from samples import MAP_ORIGIN, labels_of, simulate_village, write_las

import pointprime as pp
from pointprime.data import survey
from pointprime.data.survey import Survey
from pointprime.datasets.opening import open_scan
from pointprime.io.las import LasFile

CRS = "EPSG:2154"


def cut_into_quarters(directory, xyz, codes=None, buffer=0, **options):
    """Write four files, cut through houses, and return each one's mask of `xyz`."""
    offsets = xyz[:, :2] - np.quantile(xyz[:, :2], 0.526, axis=0)
    masks = [(offsets * signs > -buffer).all(1) for signs in [(1, 1), (1, -1), (-1, 1), (-1, -1)]]
    for index, mask in enumerate(masks):
        part_codes = None if codes is None else codes[mask]
        write_las(directory / f"part{index}.laz", xyz[mask], part_codes, **options)
    return masks


def list_neighbours(paths):
    scans = list(map(open_scan, paths))
    joined = Survey(scans, pp.load_model("airborne").spec.preparation)
    return [[other.path.stem for other in joined.find_neighbours(scan)] for scan in scans]


@pytest.mark.parametrize(
    ("crs", "metres", "buffer"),
    [(CRS, 1, 0), (None, 1, 0), ("EPSG:2263", 1200 / 3937, 0), (CRS, 1, 3), ("EPSG:3857", 0.6, 0)],
)
def test_four_files_get_the_features_and_labels_of_the_whole(crs, metres, buffer, tmp_path):
    xyz = simulate_village(0, side=50)[0]
    xyz = MAP_ORIGIN + (xyz - MAP_ORIGIN) / metres
    whole = write_las(tmp_path / "whole.laz", xyz, crs=crs)
    masks = cut_into_quarters(tmp_path / "parts", xyz, buffer=buffer, crs=crs)
    (expected,) = pp.predict("airborne", whole, tmp_path / "a", confidence=True)["files"]
    expected = laspy.read(expected["output"])
    files = pp.predict("airborne", tmp_path / "parts", tmp_path / "b", confidence=True)["files"]
    for file, mask in zip(files, masks, strict=True):
        part = laspy.read(file["output"])
        assert (part.classification == expected.classification[mask]).mean() >= 0.999
        assert np.quantile(abs(part.confidence - expected.confidence[mask]), 0.99) < 1e-3
    (alone,) = pp.predict("airborne", files[0]["path"], tmp_path / "c", confidence=True)["files"]
    assert abs(laspy.read(alone["output"]).confidence - expected.confidence[masks[0]]).max() > 0.01


def test_only_adjacent_files_in_one_map_are_joined(tmp_path):
    xyz = simulate_village(0, density=1)[0]
    files = {
        "west": (xyz, CRS),
        "east": (np.add(xyz, [40, 0, 0]), CRS),
        "distant": (np.add(xyz, [400, 0, 0]), CRS),
        "repeat": (np.add(xyz, [401, 1, 0]), CRS),
        "other-crs": (np.add(xyz, [0, 40, 0]), "EPSG:32631"),
        "no-crs": (xyz - [0, 40, 0], None),
        "sensor": (xyz - MAP_ORIGIN - 20, None),
        "sensor-front": (xyz - MAP_ORIGIN + [20, -20, 0], None),
    }
    paths = [write_las(tmp_path / f"{name}.laz", p, crs=crs) for name, (p, crs) in files.items()]
    assert list_neighbours(paths) == [["east"], ["west"], *[[]] * 6]


def test_a_rerun_redoes_the_neighbours_of_a_changed_tile(trained, tmp_path):
    xyz = simulate_village(0, side=20, density=2)[0]
    for index in range(4):
        write_las(tmp_path / f"tiles/{index}.laz", np.add(xyz, [20 * index, 0, 0]), crs=CRS)

    def list_skipped():
        files = pp.predict(trained, tmp_path / "tiles", tmp_path / "out")["files"]
        return [file["skipped"] for file in files]

    assert list_skipped() == [False] * 4
    assert list_skipped() == [True] * 4
    write_las(tmp_path / "tiles/0.laz", np.add(xyz, [0, 0, 1]), crs=CRS)
    assert list_skipped() == [False, False, True, True]
    (tmp_path / "tiles/3.laz").unlink()
    assert list_skipped() == [True, True, False]


def test_a_damaged_neighbour_fails_alone(trained, tmp_path, monkeypatch):
    cut_into_quarters(tmp_path / "tiles", simulate_village(0)[0], crs=CRS)
    decode_chunks = LasFile.decode_chunks

    def decode_unless_damaged(file, fields):
        if file.path.stem == "part1":
            raise ValueError("bad chunk")
        return decode_chunks(file, fields)

    monkeypatch.setattr(LasFile, "decode_chunks", decode_unless_damaged)
    with pytest.raises(pp.PointprimeError, match=r"part1\.laz: is truncated.*\n.*other 3 files"):
        pp.predict(trained, tmp_path / "tiles", tmp_path / "out")


@pytest.mark.parametrize(("cache_bytes", "expected_count"), [(1 << 30, 8), (0, 16)])
def test_borders_are_decoded_once_while_they_fit_in_the_cache(
    cache_bytes, expected_count, trained, tmp_path, monkeypatch
):
    cut_into_quarters(tmp_path / "tiles", simulate_village(0, density=1)[0], crs=CRS)
    decoded = []
    decode_chunks = LasFile.decode_chunks
    monkeypatch.setattr(survey, "CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(
        LasFile, "decode_chunks", lambda *args: decoded.append(args) or decode_chunks(*args)
    )
    pp.predict(trained, tmp_path / "tiles", tmp_path / "out")
    assert len(decoded) == expected_count


def test_kept_codes_stay_and_merged_codes_are_mapped(tmp_path):
    xyz, _ = simulate_village(0)
    codes = np.resize([0, 9, 6, 1, 200], len(xyz))
    path = write_las(tmp_path / "tile.laz", xyz, codes)
    (plain,) = pp.predict("airborne", path, tmp_path / "out", confidence=True)["files"]
    plain = laspy.read(plain["output"])
    options = {"keep_classes": [9, 6, 200], "merge": {5: 1, 6: 1}, "confidence": True}
    (file,) = pp.predict("airborne", path, tmp_path / "out", **options)["files"]
    assert not file["skipped"]
    predicted = np.array(plain.classification)
    assert {5, 6} <= set(predicted)
    is_kept = np.isin(codes, [9, 6, 200])
    expected = np.where(is_kept, codes, np.where(np.isin(predicted, [5, 6]), 1, predicted))
    assert (labels_of(file["output"]) == expected).all()
    confidences = laspy.read(file["output"]).confidence
    assert (confidences[is_kept] == 1).all()
    assert (confidences >= plain.confidence - 1e-6).all()
    assert (confidences > plain.confidence + 0.01)[~is_kept].any()


def test_keeping_classes_needs_codes(trained, tmp_path):
    np.save(tmp_path / "bare.npy", simulate_village(0)[0])
    with pytest.raises(pp.PointprimeError, match="no field 'classification', which --keep-classes"):
        pp.predict(trained, tmp_path / "bare.npy", tmp_path / "out", keep_classes=[2])
    with pytest.raises(pp.PointprimeError, match=r"keep_classes\.0 = 'ground'"):
        pp.predict(trained, tmp_path / "bare.npy", tmp_path / "out", keep_classes=["ground"])
