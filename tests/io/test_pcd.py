"""PCD files. pypcd4 is the independent reader where it supports the layout."""

import struct

import lzf
import numpy as np
import pytest
from point_files import read_table, save_file, write_copy
from pypcd4 import PointCloud

from pointprime.datasets.opening import open_points
from pointprime.errors import PointprimeError
from pointprime.io.pointfile import COLOURS

XYZ = np.array([[1, 2, 3], [4, 5, 6]], "<f4")
ENCODINGS = ["ascii", "binary", "binary_compressed"]


def save_pcd(path, encoding, fields, point_count=2):
    """`fields` lists (name, values), where values are (2,) or (2, count)."""
    fields = [*zip("xyz", XYZ.T), *fields]
    columns = [values.reshape(2, values.size // 2) for _, values in fields]
    entries = {
        "# caf\xe9": [],
        "FIELDS": [name for name, _ in fields],
        "SIZE": [column.itemsize for column in columns],
        "TYPE": [column.dtype.kind.upper() for column in columns],
        "COUNT": [column.shape[1] for column in columns],
        "WIDTH": [point_count],
        "VIEWPOINT": [1.5, 0, 0, 1, 0, 0, 0],
        "POINTS": [point_count],
        "DATA": [encoding],
    }
    header = "".join(" ".join(map(str, [key, *words])) + "\n" for key, words in entries.items())
    if encoding == "ascii":
        rows = (" ".join(str(v) for column in columns for v in column[row]) for row in (0, 1))
        data = "\n".join(rows).encode()
    elif encoding == "binary":
        data = b"".join(column[row].tobytes() for row in (0, 1) for column in columns)
    else:
        uncompressed = b"".join(column.tobytes() for column in columns)
        compressed = lzf.compress(uncompressed, 1000)
        data = struct.pack("<II", len(compressed), len(uncompressed)) + compressed
    return save_file(path, header.encode() + data)


def test_compressed_field_with_several_values_keeps_their_order(tmp_path):
    normals = np.arange(6, dtype="<f4").reshape(2, 3)
    path = save_pcd(tmp_path / "a.pcd", "binary_compressed", [("normal", normals)])
    header, _, data = write_copy(path, {"label": np.uint8([7, 8])}).read_bytes().partition(b"DATA")
    assert b"COUNT 1 1 1 3 1\n" in header
    compressed = data.removeprefix(b" binary_compressed\n")[8:]
    assert lzf.decompress(compressed, 50) == XYZ.T.tobytes() + normals.tobytes() + bytes([7, 8])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_padding_and_repeated_fields_are_read_and_kept(encoding, tmp_path):
    fields = [
        ("_", np.ones((2, 4), "u1")),
        ("ring", np.uint16([1, 2])),
        ("_", np.ones((2, 0), "u1")),
        ("ring", np.uint16([3, 4])),
        ("confidence", np.ones((2, 2), "<f4")),
    ]
    path = save_pcd(tmp_path / "a.pcd", encoding, fields)
    assert read_table(path).tolist() == [[1, 2, 3, 1, 3], [4, 5, 6, 2, 4]]
    name = open_points(path).get_unused_field_name("confidence")
    copy = write_copy(path, {name: np.float32([0.5, 1])})
    expected = save_pcd(tmp_path / "b.pcd", encoding, [*fields, (name, np.float32([0.5, 1]))])
    assert name == "confidence_2"
    assert copy.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_label_field_is_widened_and_pypcd4_reads_the_copy(encoding, tmp_path):
    path = save_pcd(tmp_path / "a.pcd", encoding, [("label", np.uint8([1, 2]))])
    copy = PointCloud.from_path(write_copy(path, {"label": np.int32([300, 9])}, unchanged=[0, 1]))
    assert copy.numpy().tolist() == [[1, 2, 3, 300], [4, 5, 6, 2]]
    assert copy.metadata.data == encoding


@pytest.mark.parametrize(
    "kind, cell, expected",
    [
        ("F", "4.2108e+06", [128, 128, 224]),  # the bits of this float32 are 0x4A8080E0
        ("F", "2.3418052e-38", [255, 0, 0]),
        ("F", "4278255615", [0, 255, 255]),
        ("U", "4210800", [64, 64, 112]),
        ("I", "-16776961", [0, 0, 255]),
        ("F", "nan", [np.nan] * 3),
    ],
)
def test_packed_colour_in_text(kind, cell, expected, tmp_path):
    text = f"FIELDS x y z rgb\nTYPE F F F {kind}\nPOINTS 1\nDATA ascii\n1 2 3 {cell}\n"
    path = save_file(tmp_path / "a.pcd", text)
    for readable in (path, write_copy(path, {"label": [1]})):
        np.testing.assert_array_equal(read_table(readable, COLOURS)[0, 3:], expected)
    with pytest.raises(PointprimeError, match="packed colour"):
        open_points(path).choose_label_field("red", [1])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_header_count_that_is_too_low_is_refused_with_both_counts(encoding, tmp_path):
    with pytest.raises(PointprimeError, match=r"promises 1 points, but it has .*2\."):
        read_table(save_pcd(tmp_path / "a.pcd", encoding, [], point_count=1))


def test_zero_padding_after_the_data_is_accepted(tmp_path):
    path = save_pcd(tmp_path / "a.pcd", "binary", [])
    assert read_table(save_file(path, path.read_bytes() + bytes(4000))).tolist() == XYZ.tolist()


def test_text_coordinates_keep_more_digits_than_float32(tmp_path):
    path = save_file(tmp_path / "a.pcd", "FIELDS x y z\nPOINTS 1\nDATA ascii\n6860000.123 2 3\n")
    assert read_table(write_copy(path, {"label": [1]})).tolist() == [[6860000.123, 2, 3, 1]]
