"""Copies of LAS and LAZ files that other programs wrote, and copies that `predict` writes."""

import shutil
import struct
from pathlib import Path

import laspy
import numpy as np
import pytest
from las_samples import read_cloud, set_classification, write_copy
from samples import DATA, needs_data

import pointprime as pp
from pointprime.datasets.opening import open_points
from pointprime.io import las_copy


def test_interrupted_write_leaves_no_file(trained, tiles, tmp_path, monkeypatch):
    def interrupt_write(output, *_):
        output.write(b"part of the points")
        raise KeyboardInterrupt

    monkeypatch.setattr(las_copy, "write_records", interrupt_write)
    with pytest.raises(KeyboardInterrupt):
        pp.predict(trained, tiles / "tile0.laz", tmp_path)
    assert not list(tmp_path.rglob("*laz*"))


@needs_data
@pytest.mark.parametrize("path", sorted(DATA.glob("formats/las/*.la[sz]")), ids=lambda p: p.name)
def test_public_file_keeps_its_records_version_and_crs(path, tmp_path):
    source = open_points(path)
    confidence = np.ones(source.point_count, np.float32)
    columns = {"classification": np.full(source.point_count, 6, np.uint8)}
    columns[source.get_unused_field_name("confidence")] = confidence
    source.write_copy(tmp_path / path.name, columns)
    original = laspy.read(path)
    result = laspy.read(tmp_path / path.name)
    records = original.points.array.view("u1").reshape(
        source.point_count, original.point_format.size
    )
    labelled = set_classification(records, original.point_format.id, 6)
    expected = np.hstack([labelled, confidence[:, None].view("u1")])
    assert result.points.array.tobytes() == expected.tobytes()
    assert result.header.version == original.header.version
    assert result.header.parse_crs() == original.header.parse_crs()
    assert not result.header.vlrs.get_by_id("copc")


@needs_data
def test_real_tile_with_three_extra_bytes_records(tmp_path):
    path = Path(shutil.copy(DATA / "aerial/val/fr0563_6449.laz", tmp_path))
    source = open_points(path)
    name = source.get_unused_field_name("confidence")
    result = laspy.read(write_copy(path, {name: np.ones(source.point_count, np.float32)}))
    expected_names = ["Deviation", "confidence", "Distance", "Group", "Normal", "confidence_2"]
    assert list(result.point_format.extra_dimension_names) == expected_names
    records = result.points.array.view("u1").reshape(source.point_count, -1)
    assert records[:, :-4].tobytes() == laspy.read(path).points.array.tobytes()


@needs_data
@pytest.mark.parametrize(
    "name, expected_fields",
    [
        ("plain", ["confidence"]),
        ("withheld_noise", ["confidence"]),
        ("legacy_counts", ["confidence"]),
        ("count_zero", ["confidence"]),
        ("own_confidence", ["confidence", "normal x", "normal y", "normal z", "confidence_2"]),
        ("extra_two_records", ["Amplitude", "Reflectance", "Group", "confidence"]),
        ("extra_no_data", ["Deviation", "confidence"]),
        ("extra_twice", ["treeID", "treeID_2", "confidence"]),
    ],
)
def test_edge_case_files(name, expected_fields, tmp_path):
    path = Path(shutil.copy(DATA / "edge-cases" / f"{name}.las", tmp_path))
    source = open_points(path)
    _, fields, excluded = read_cloud(path, "classification")
    assert np.bincount(fields["classification"][~excluded]).tolist() == [0, 0, 1800, 0, 0, 450, 750]
    copy = write_copy(
        path, {source.get_unused_field_name("confidence"): np.ones(source.point_count, "f4")}
    )
    result = laspy.read(copy)
    assert list(result.point_format.extra_dimension_names) == expected_fields
    records = result.points.array.view("u1").reshape(source.point_count, -1)
    assert path.read_bytes().endswith(records[:, :-4].tobytes())
    expected_legacy_count = 3000 if result.point_format.id < 6 else 0
    assert struct.unpack_from("<I", copy.read_bytes(), 107) == (expected_legacy_count,)
