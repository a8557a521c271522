"""Reading LAS and LAZ: field values, excluded points, and headers that miscount."""

import struct

import laspy
import numpy as np
import pytest
from las_samples import (
    COUNT_OFFSET,
    LEGACY_COUNT_OFFSET,
    LasSample,
    make_descriptor,
    make_extra_bytes_vlr,
    make_records,
    make_vlr,
    read_cloud,
    write_copy,
)

from pointprime.datasets.opening import open_points
from pointprime.errors import PointprimeError
from pointprime.io import las


@pytest.mark.parametrize("point_format, chunk_size", [(0, None), (5, 128), (6, None), (10, 128)])
def test_each_field_read_alone_matches_laspy(point_format, chunk_size, tmp_path):
    vlrs = [make_extra_bytes_vlr(make_descriptor(b"gain", "i2", options=24, scaling=(0.1, 3)))]
    records = make_records(point_format, extra_size=2)
    path = LasSample(point_format, records, chunk_size=chunk_size, vlrs=vlrs).write_file(tmp_path)
    expected = laspy.read(path)
    names = open_points(path).fields
    assert names == tuple(expected.point_format.dimension_names)[3:]
    for name in names:
        xyz, fields, excluded = read_cloud(path, name)
        np.testing.assert_array_equal(xyz, expected.xyz)
        np.testing.assert_array_equal(fields[name], np.array(expected[name]), name)
        np.testing.assert_array_equal(excluded, np.array(expected.withheld))


def test_layers_of_other_fields_are_not_decoded(tmp_path):
    path = LasSample(6, make_records(6), chunk_size=300).write_file(tmp_path)
    expected = read_cloud(path, "classification")[1]["classification"]
    data = bytearray(path.read_bytes())
    sizes_offset = struct.unpack_from("<I", data, 96)[0] + 8 + 30 + 4
    struct.pack_into("<I", data, sizes_offset + 4 * 8, 5)  # cuts the last layer, of GPS time
    path.write_bytes(data)
    np.testing.assert_array_equal(read_cloud(path, "classification")[1]["classification"], expected)
    with pytest.raises(PointprimeError, match="damaged"):
        read_cloud(path, "gps_time")


@pytest.mark.parametrize("chunk_size", [None, 40, 300, [10, 200, 90]])
@pytest.mark.parametrize("point_format", [1, 6])
def test_batches_are_bounded_whatever_the_chunks(point_format, chunk_size, tmp_path, monkeypatch):
    monkeypatch.setattr(las, "CHUNK_POINTS", 100)
    records = make_records(point_format)
    path = LasSample(point_format, records, chunk_size=chunk_size).write_file(tmp_path)
    batches = [chunk.xyz for chunk in open_points(path).read_chunks()]
    assert max(map(len, batches)) <= 100
    expected = records[:, :12].view("<i4") * 0.01 + 1000
    np.testing.assert_array_equal(np.concatenate(batches), expected)


@pytest.mark.parametrize("scale, expected_rows", [(0.01, [3, 8]), (4.656612875e-7, [])])
def test_int32_limits_are_excluded_unless_the_scale_was_fitted(scale, expected_rows, tmp_path):
    records = make_records(6)
    records[:, 15] = 0  # no flags
    records[:, :12].view("<i4")[[3, 8], [0, 2]] = [-(2**31), 2**31 - 1]
    (chunk,) = open_points(LasSample(6, records, scale=scale).write_file(tmp_path)).read_chunks()
    assert np.flatnonzero(chunk.excluded).tolist() == expected_rows
    assert (chunk.excluded is None) == (not expected_rows)


@pytest.mark.parametrize("dtype, no_data", [("u2", 65535), ("i1", -128), ("f4", -9999.9)])
@pytest.mark.parametrize("scale", [1, 0.5])
def test_no_data_is_nan(dtype, no_data, scale, tmp_path):
    stored = np.array([2, no_data, 6], dtype)
    records = np.hstack([make_records(6, 3), stored[:, None].view("u1")])
    descriptor = make_descriptor(
        b"code", dtype, 1 if scale == 1 else 9, no_data, scaling=(scale, 0)
    )
    path = LasSample(6, records, vlrs=[make_extra_bytes_vlr(descriptor)]).write_file(tmp_path)
    expected = [2 * scale, np.nan, 6 * scale]
    np.testing.assert_array_equal(read_cloud(path, "code")[1]["code"], expected)


def patch_counts(legacy_count, count):
    patches = [(LEGACY_COUNT_OFFSET, "<I", legacy_count)]
    return patches if count is None else [*patches, (COUNT_OFFSET, "<Q", count)]


@pytest.mark.parametrize(
    "point_format, chunk_size, legacy_count, count",
    [
        *[(1, None, low, None) for low in (0, 100, 299)],
        *[(6, size, 0, low) for size in (None, 128, [100, 200]) for low in (0, 100, 299)],
        *[(1, size, 300, wrong) for size in (None, 128) for wrong in (0, 100, 290, 310, 10**12)],
        *[(1, size, wrong, 300) for size in (None, 128) for wrong in (100, 290, 310)],
    ],
)
def test_all_points_are_read_and_the_copy_is_recounted(
    point_format, chunk_size, legacy_count, count, tmp_path, caplog
):
    sample = LasSample(point_format, make_records(point_format), 2, chunk_size)
    if count is not None:
        sample.minor_version = 4
        sample.evlrs = [make_vlr(b"survey", 1, bytes(100), is_extended=True)]
    expected = write_copy(sample.write_file(tmp_path), {}).read_bytes()
    assert not caplog.text
    path = sample.write_file(tmp_path, patch_counts(legacy_count, count))
    assert len(read_cloud(path)[0]) == 300
    assert "but it holds 300" in caplog.text
    assert write_copy(path, {}).read_bytes() == expected


def test_header_that_was_never_filled_in_is_completed(tmp_path):
    sample = LasSample(1, make_records(1), 2)
    patches = [(LEGACY_COUNT_OFFSET, "24s", b""), (179, "48s", b"")]  # counts and bounds
    assert write_copy(sample.write_file(tmp_path, patches), {}).read_bytes() == sample.to_bytes()


@pytest.mark.parametrize(
    "point_format, chunk_size, declared",
    [
        *[(1, 128, wrong) for wrong in (0, 100, 256, 257, 299, 301, 1000)],
        *[(6, size, 301) for size in (None, 128, [100, 200])],
    ],
)
@pytest.mark.parametrize("batch_size", [20, 1000])
def test_count_that_cannot_be_corrected_is_refused_with_both_counts(
    point_format, chunk_size, declared, batch_size, tmp_path, monkeypatch
):
    monkeypatch.setattr(las, "CHUNK_POINTS", batch_size)
    sample = LasSample(point_format, make_records(point_format), chunk_size=chunk_size)
    path = sample.write_file(tmp_path, patch_counts(0, declared))
    with pytest.raises(PointprimeError, match=rf"promises {declared:,} points, but .* 300\."):
        read_cloud(path)


@pytest.mark.parametrize("trailer", [bytes(28 * 5), bytes(100), b"vendor data " * 10])
def test_bytes_after_the_points_are_not_points(trailer, tmp_path):
    path = LasSample(1, make_records(1), 2, gap=trailer).write_file(tmp_path)
    assert open_points(path).point_count == 300
    assert write_copy(path, {}).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("trailer", [b"x" * 56, make_records(1, 3).tobytes()[:-1]])
def test_bytes_that_may_be_points_are_refused(trailer, tmp_path):
    path = LasSample(1, make_records(1), 2, gap=trailer).write_file(tmp_path)
    with pytest.raises(PointprimeError, match="promises 300 points, but it has data for 302"):
        open_points(path)


@pytest.mark.parametrize(
    "patch",
    [(100, "<I", 5), (235 + 20, "<H", 999), (227, "<Q", 1000)],
    ids=["VLR count", "length of the last VLR", "stale waveform offset"],
)
def test_harmless_header_errors_are_tolerated(patch, tmp_path):
    sample = LasSample(4, make_records(4), 3, vlrs=[make_vlr(b"survey", 1, b"log")])
    copy = write_copy(sample.write_file(tmp_path, [patch]), {})
    assert laspy.read(copy).points.array.tobytes() == sample.records.tobytes()


def test_chunk_table_offset_at_the_end_of_the_file(tmp_path):
    sample = LasSample(1, make_records(1), 2, chunk_size=128)
    data = sample.to_bytes()
    (point_offset,) = struct.unpack_from("<I", data, 96)
    sample.gap = data[point_offset : point_offset + 8]
    assert len(read_cloud(sample.write_file(tmp_path, [(point_offset, "<q", -1)]))[0]) == 300


def test_laz_without_chunks_is_not_called_damaged(tmp_path):
    path = LasSample(1, make_records(1), 2, chunk_size=300).write_file(tmp_path, [(281, "<H", 1)])
    with pytest.raises(PointprimeError, match=r"without chunks.*laszip -i") as error:
        open_points(path)
    assert "truncated" not in str(error.value)
