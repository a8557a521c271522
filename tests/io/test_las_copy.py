"""A LAS or LAZ copy is the input, byte for byte, except what must change."""

import struct
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from las_samples import (
    DATA_TYPES,
    STANDARD_SIZES,
    LasSample,
    make_descriptor,
    make_extra_bytes_vlr,
    make_records,
    make_vlr,
    read_cloud,
    set_classification,
    write_copy,
)

from pointprime.datasets.opening import open_points
from pointprime.errors import PointprimeError
from pointprime.io import las

CODES = (np.arange(300) % 7).astype(np.uint8)
CONFIDENCE = np.linspace(0, 1, 300, dtype=np.float32)
CONFIDENCE_DESCRIPTOR = struct.pack("<2xBB32s156x", 9, 0, b"confidence")
POINT_FORMATS = [range(2), range(2), range(4), range(6), range(11), range(6, 11)]  # by version
COLOUR_FORMATS = {0: (2, 20), 1: (3, 28), 4: (5, 28), 6: (7, 30), 9: (10, 30)}  # and red's offset


@st.composite
def draw_samples(draw):
    """A file, and its descriptors, which are spread over one or several records."""
    minor_version = draw(st.sampled_from([0, 1, 2, 3, 4, 4, 4, 5]))
    point_format = draw(st.sampled_from(POINT_FORMATS[minor_version]))
    field_types = st.tuples(st.sampled_from(DATA_TYPES), st.integers(1, 3), st.integers(0, 31))
    extra_fields = draw(st.lists(field_types, max_size=4))
    descriptors = [
        make_descriptor(b"field %d" % index, dtype, options, 9, (1, 5), (0.5, 2), elements)
        for index, (dtype, elements, options) in enumerate(extra_fields)
    ]
    extra_size = sum(np.dtype(dtype).itemsize * elements for dtype, elements, _ in extra_fields)
    count = draw(st.sampled_from([0, 1, 2, 100, 300, 300]))
    user_ids = st.sampled_from([b"survey", "Géomètre".encode(), b"sixteen bytes id", b"a\0junk"])
    records = st.tuples(user_ids, st.integers(0, 999), st.binary(), st.binary(max_size=32))
    vlrs = [make_vlr(*values) for values in draw(st.lists(records, max_size=3))]
    split = draw(st.integers(0, len(descriptors)))
    for group in filter(None, [descriptors[split:], descriptors[:split]]):
        vlrs.insert(0, make_extra_bytes_vlr(*group))
    evlrs = draw(st.lists(records, max_size=2 if minor_version >= 4 else 0))
    has_waveforms = point_format in (4, 5, 9, 10) and draw(st.booleans())
    sample = LasSample(
        point_format,
        make_records(point_format, count, extra_size, seed=draw(st.integers(0, 99))),
        minor_version,
        chunk_size=draw(st.sampled_from([None, None, 100, 128, 50_000])),
        vlrs=vlrs,
        evlrs=[make_vlr(*values, is_extended=True) for values in evlrs],
        user_bytes=draw(st.binary(max_size=5)),
        padding=draw(st.binary(max_size=70)),
        gap=draw(st.binary(max_size=9)),
        waveforms=b"waveform samples" if has_waveforms else b"",
        global_encoding=draw(st.sampled_from([0, 1, 17])),
    )
    return sample, descriptors


def append_confidence(sample, descriptors):
    """The sample with one more field, and all its descriptors in the first record."""
    count = len(sample.records)
    records = np.hstack([sample.records, CONFIDENCE[:count, None].view("u1")])
    payload = b"".join([*descriptors, CONFIDENCE_DESCRIPTOR])
    other_vlrs = [vlr for vlr in sample.vlrs if vlr[2:11] != b"LASF_Spec"]
    if descriptors:
        return replace(sample, records=records, vlrs=[make_extra_bytes_vlr(payload), *other_vlrs])
    new_vlr = b"\0\0" + make_vlr(b"LASF_Spec", 4, payload, b"Extra bytes")[2:]
    return replace(sample, records=records, vlrs=[*other_vlrs, new_vlr])


def insert_colour(sample, colour):
    """The sample in a point format with colour, with `colour` in all three channels."""
    point_format = sample.point_format
    records = sample.records.copy()
    if point_format in COLOUR_FORMATS:
        new_format, offset = COLOUR_FORMATS[point_format]
        size = STANDARD_SIZES[new_format] - STANDARD_SIZES[point_format]
        records = np.insert(records, [offset] * size, 0, axis=1)
        sample = replace(sample, point_format=new_format)
    offset = {2: 20, 3: 28, 5: 28}.get(sample.point_format, 30)
    records[:, offset : offset + 6] = np.tile(colour[:, None].view("u1"), 3)
    return replace(sample, records=records, minor_version=max(sample.minor_version, 2))


@settings(max_examples=120)
@given(draw_samples(), st.sampled_from(["labels", "confidence", "colour"]), st.booleans())
def test_copy_differs_only_where_it_must(tmp_path, monkeypatch, drawn, change, is_batched):
    sample, descriptors = drawn
    monkeypatch.setattr(las, "CHUNK_POINTS", 110 if is_batched else 1000)
    count = len(sample.records)
    unchanged = np.arange(count) % 5 == 0
    columns = {"classification": CODES[:count]}
    records = set_classification(sample.records, sample.point_format, CODES[:count])
    records[unchanged] = sample.records[unchanged]
    expected = replace(sample, records=records)
    if change == "confidence":
        columns["confidence"] = CONFIDENCE[:count]
        expected = append_confidence(expected, descriptors)
    elif change == "colour":
        colour = np.arange(count, dtype=np.uint16) * 200
        columns = dict.fromkeys(("red", "green", "blue"), colour)
        unchanged = None
        expected = insert_colour(sample, colour)

    copy = write_copy(sample.write_file(tmp_path), columns, unchanged)

    assert copy.read_bytes() == expected.to_bytes()
    result = laspy.read(copy)
    assert result.points.array.tobytes() == expected.records.tobytes()
    if change == "confidence":
        names = [f"field {index}" for index in range(len(descriptors))]
        assert list(result.point_format.extra_dimension_names) == [*names, "confidence"]


A = make_descriptor(b"a", "u2")
B = make_descriptor(b"b", "u4")
IRREGULAR_DESCRIPTIONS = {  # the records, the extra bytes a point, and the copy's fields
    "two records": ([[A], [B]], 6, {"a": 2, "b": 4}),
    "superseding record": ([[A], [A, B]], 6, {"a": 2, "b": 4}),
    "repeated record": ([[A, B], [A, B]], 6, {"a": 2, "b": 4}),
    "duplicate name": ([[A, A, make_descriptor(b"a_2", "u1")]], 5, {"a": 2, "a_3": 2, "a_2": 1}),
    "standard name": ([[make_descriptor(b"intensity", "f4")]], 4, {"intensity_2": 4}),
    "Latin-1 name": ([[make_descriptor(b"H\xf6he", "u1")]], 1, {"H\\xf6he": 1}),
    "no record": ([], 3, {"ExtraBytes": 3}),
    "undescribed bytes": ([[A]], 11, {"a": 2, "ExtraBytes": 7, "ExtraBytes_2": 2}),
    "undocumented type": ([[make_descriptor(b"raw", None, 5), A]], 7, {"raw": 5, "a": 2}),
    "too many bytes": ([[A, B]], 3, {"a": 2, "ExtraBytes": 1}),
    "stale record": ([[A, B]], 0, {}),
    "reserved type": ([[A, b"\0\0\x63" + B[3:]]], 6, {"a": 2, "ExtraBytes": 4}),
}


@pytest.mark.parametrize("chunk_size", [None, 128])
@pytest.mark.parametrize("case", IRREGULAR_DESCRIPTIONS)
def test_field_is_added_however_extra_bytes_are_described(case, chunk_size, tmp_path):
    groups, extra_size, expected_sizes = IRREGULAR_DESCRIPTIONS[case]
    records = make_records(6, extra_size=extra_size)
    vlrs = [make_extra_bytes_vlr(*group) for group in groups]
    path = LasSample(6, records, chunk_size=chunk_size, vlrs=vlrs).write_file(tmp_path)

    result = laspy.read(write_copy(path, {"confidence": CONFIDENCE}))
    sizes = {field.name: field.num_bytes for field in result.point_format.extra_dimensions}
    assert list(sizes.items()) == [*expected_sizes.items(), ("confidence", 4)]
    np.testing.assert_array_equal(result["confidence"], CONFIDENCE)
    np.testing.assert_array_equal(result.points.array.view("u1").reshape(300, -1)[:, :-4], records)


@pytest.mark.parametrize("case", IRREGULAR_DESCRIPTIONS)
def test_only_invalid_descriptions_are_rewritten_when_no_field_is_added(case, tmp_path):
    groups, extra_size, expected_sizes = IRREGULAR_DESCRIPTIONS[case]
    vlrs = [make_extra_bytes_vlr(*group) for group in groups]
    path = LasSample(6, make_records(6, extra_size=extra_size), vlrs=vlrs).write_file(tmp_path)
    copy = write_copy(path, {})
    if case in ("duplicate name", "standard name", "too many bytes", "reserved type"):
        assert list(laspy.read(copy).point_format.extra_dimension_names) == list(expected_sizes)
    else:
        assert copy.read_bytes() == path.read_bytes()


def test_descriptors_in_an_evlr_move_to_the_vlr(tmp_path):
    other_evlr = make_vlr(b"survey", 1, b"log", is_extended=True)
    evlrs = [make_extra_bytes_vlr(A, is_extended=True), other_evlr]
    sample = LasSample(9, make_records(9, extra_size=2), evlrs=evlrs, waveforms=b"samples")
    copy = write_copy(sample.write_file(tmp_path), {"confidence": CONFIDENCE})
    result = laspy.read(copy)
    assert list(result.point_format.extra_dimension_names) == ["a", "confidence"]
    assert [evlr.record_data for evlr in result.evlrs] == [b"log", b"samples"]
    assert (
        copy.read_bytes()[result.header.start_of_waveform_data_packet_record + 60 :] == b"samples"
    )


def test_text_that_is_not_utf8_is_kept(tmp_path):
    vlrs = [make_vlr(b"G\xe9om\xe8tre", 1, b"\xff", b"relev\xe9")]
    path = LasSample(1, make_records(1), 2, vlrs=vlrs).write_file(tmp_path)
    assert write_copy(path, {}).read_bytes() == path.read_bytes()


def test_copc_copy_is_plain_laz(tmp_path):
    other_evlr = make_vlr(b"survey", 1, b"log", is_extended=True)
    plain = LasSample(6, make_records(6), chunk_size=50_000, evlrs=[other_evlr])
    copc = replace(
        plain,
        chunk_size=[10, 200, 90],
        vlrs=[make_vlr(b"copc", 1, bytes(160))],
        evlrs=[make_vlr(b"copc", 1000, bytes(96), is_extended=True), other_evlr],
    )
    path = copc.write_file(tmp_path)
    assert open_points(path).get_output_path(Path("a/b.COPC.laz")) == Path("a/b.laz")
    assert write_copy(path, {}).read_bytes() == plain.to_bytes()


def test_offset_of_a_laszip_index_follows_the_index(tmp_path):
    sample = LasSample(1, make_records(1), 2, chunk_size=128, gap=b"spatial index")
    patch = 227 + 54 + 24, "<q", len(sample.to_bytes()) - len(sample.gap)
    data = write_copy(sample.write_file(tmp_path, [patch]), {"confidence": CONFIDENCE}).read_bytes()
    assert data[struct.unpack_from("<q", data, patch[0])[0] :] == b"spatial index"


@pytest.mark.parametrize("global_encoding", [0, 4])
def test_external_waveform_file_is_named(global_encoding, tmp_path, caplog):
    path = LasSample(4, make_records(4), 3, global_encoding=global_encoding).write_file(tmp_path)
    open_points(path).get_output_path(Path(path.name))
    assert ("input.wdp, which is not copied" in caplog.text) == bool(global_encoding)


def test_extra_field_named_red_survives_added_colour(tmp_path):
    records = make_records(6, extra_size=1)
    vlrs = [make_extra_bytes_vlr(make_descriptor(b"red", "u1"))]
    path = LasSample(6, records, vlrs=vlrs).write_file(tmp_path)
    colours = dict.fromkeys(("red", "green", "blue"), np.full(300, 60_000, np.uint16))
    result = laspy.read(write_copy(path, colours, unchanged=CODES == 0))
    np.testing.assert_array_equal(result["red_2"], records[:, 30])
    assert set(result.red) == {60_000}


@pytest.fixture
def extra_fields_path(tmp_path):
    descriptors = [
        make_descriptor(b"Confidence", "u1"),
        make_descriptor(b"normal", "i1", elements=3),
        make_descriptor(b"deviation", "u2", options=7, no_data=999, limits=(0, 250)),
        make_descriptor(b"halves", "i2", options=24, scaling=(0.5, 10)),
        make_descriptor(b"tens", "u1", options=8, scaling=(10, 0)),
    ]
    vlrs = [make_extra_bytes_vlr(*descriptors)]
    return LasSample(1, make_records(1, extra_size=9), vlrs=vlrs).write_file(tmp_path)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("predicted", "predicted"),
        ("confidence", "confidence_2"),
        ("normal", "normal_2"),
        ("bit_fields", "bit_fields_2"),
        ("z", "z_2"),
    ],
)
def test_added_field_gets_an_unused_name(name, expected, extra_fields_path):
    assert open_points(extra_fields_path).get_unused_field_name(name) == expected


@pytest.mark.parametrize(
    "field, codes, expected",
    [
        ("classification", [2, 31], "classification"),
        ("classification", [2, 32], "label"),
        ("classification", [-1, 2], "label"),
        ("user_data", [2, 255], "user_data"),
        ("deviation", [2, 300], "deviation"),
        ("deviation", [2, 999, 1000], "label"),
        ("halves", [-3, 7], "halves"),
        ("tens", [10, 20], "tens"),
        ("tens", [10, 15, 20], "label"),
        ("é" * 16, [2, 6], "é" * 16),
    ],
)
def test_labels_go_to_a_field_that_keeps_them(field, codes, expected, extra_fields_path):
    assert open_points(extra_fields_path).choose_label_field(field, codes) == expected
    labels = np.resize(codes, 300)
    copy = write_copy(extra_fields_path, {expected: labels})
    np.testing.assert_array_equal(np.array(laspy.read(copy)[expected]), labels)
    np.testing.assert_array_equal(read_cloud(copy, expected)[1][expected], labels)


@pytest.mark.parametrize(
    "field", ["X", "z", "Z", "a" * 33, "é" * 17, "", "a\0b", "normal", "bit_fields", "withheld"]
)
def test_field_that_cannot_hold_labels_is_refused(field, extra_fields_path):
    with pytest.raises(PointprimeError, match=r"input.las: .* Choose another --label-field"):
        open_points(extra_fields_path).choose_label_field(field, [0, 1])


@pytest.mark.parametrize("name", ["Z", "normal", "classification"])
def test_write_refuses_to_lose_data(name, extra_fields_path):
    with pytest.raises(PointprimeError, match=f"input.las: .*'{name}'"):
        write_copy(extra_fields_path, {name: np.full(300, 64)})


@pytest.mark.parametrize("code, expected_maximum", [(6, 250), (300, 300)])
def test_declared_range_grows_only_to_include_the_labels(code, expected_maximum, extra_fields_path):
    copy = write_copy(extra_fields_path, {"deviation": np.full(300, code)})
    descriptor = make_descriptor(b"deviation", "u2", 7, no_data=999, limits=(0, expected_maximum))
    assert descriptor in copy.read_bytes()
