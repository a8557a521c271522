"""The behaviour that all formats share: reading, labelled copies and refusal of damaged files."""

import struct
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pye57
import pytest
from plyfile import PlyData, PlyElement
from point_files import read_table, save_file
from pye57 import libe57
from pypcd4 import Encoding, PointCloud
from samples import write_las
from scipy.spatial.transform import Rotation

from pointprime.datasets.opening import open_points
from pointprime.errors import PointprimeError
from pointprime.io.formats import get_unsupported_reason

XYZ = np.random.default_rng(0).integers(-9999, 9999, (500, 3)) / 8
INTENSITY = np.arange(500) % 200
TABLE = np.column_stack([XYZ, INTENSITY]).astype(np.float32)
NAMES = ("x", "y", "z", "intensity")
RECORDS = np.rec.fromarrays(TABLE.T, names=NAMES)


def make_ply_writer(**options):
    faces = np.array([([0, 1, 2],)], [("vertex_indices", "i4", 3)])
    elements = [PlyElement.describe(RECORDS, "vertex"), PlyElement.describe(faces, "face")]
    return lambda path: PlyData(elements, **options).write(path)


def make_pcd_writer(encoding):
    return lambda path: PointCloud.from_xyzi_points(TABLE).save(path, encoding)


def write_e57(path):
    """Write two scans with different poses."""
    with pye57.E57(str(path), "w") as file:
        for rows, angle in [(slice(200), 0.5), (slice(200, None), -2)]:
            rotation = Rotation.from_euler("z", angle)
            translation = np.array([angle, 7, 1.0])
            local_xyz = np.ascontiguousarray(rotation.inv().apply(XYZ[rows] - translation).T)
            data = {f"cartesian{axis}": values for axis, values in zip("XYZ", local_xyz)}
            data["intensity"] = INTENSITY[rows].astype(np.float32)
            quaternion = rotation.as_quat(scalar_first=True)
            file.write_scan_raw(data, rotation=quaternion, translation=translation)


WRITERS = {
    "old.las": lambda path: write_las(path, XYZ, point_format=0, intensity=INTENSITY),
    "new.laz": lambda path: write_las(path, XYZ, intensity=INTENSITY),
    "little.ply": make_ply_writer(),
    "big.ply": make_ply_writer(byte_order=">"),
    "text.ply": make_ply_writer(text=True),
    "text.pcd": make_pcd_writer(Encoding.ASCII),
    "binary.pcd": make_pcd_writer(Encoding.BINARY),
    "compressed.pcd": make_pcd_writer(Encoding.BINARY_COMPRESSED),
    "posed.e57": write_e57,
    "plain.npy": lambda path: np.save(path, TABLE),
    "records.npy": lambda path: np.save(path, RECORDS),
    "named.npz": lambda path: np.savez(path, xyz=XYZ, intensity=INTENSITY),
    "scan.bin": TABLE.tofile,
    "sweep.pcd.bin": np.pad(TABLE, ((0, 0), (0, 1))).tofile,
    "counted.pts": lambda path: np.savetxt(path, TABLE, "%.3f", header="500", comments=""),
    "header.csv": lambda path: np.savetxt(path, TABLE, "%.3f", ",", header=",".join(NAMES)),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


def get_target(cloud):
    output_directory = cloud.path.parent / "out"
    output_directory.mkdir()
    return output_directory / cloud.get_output_path(Path(cloud.path.name))


def test_points_and_fields_are_read(path):
    np.testing.assert_allclose(read_table(path, ["intensity"]), TABLE, atol=1e-3)
    assert open_points(path).z_is_up == (path.suffix in (".bin", ".e57"))


def test_labelled_copy_keeps_the_points(path):
    cloud = open_points(path)
    codes = (INTENSITY % 7).astype(np.uint8)
    field = cloud.choose_label_field("classification", [0, 6])
    target = get_target(cloud)
    cloud.write_copy(target, {field: codes})
    if target.suffix == ".label":
        np.testing.assert_array_equal(np.fromfile(target, "<u4"), codes)
        return
    fields = ("intensity", field) if field in open_points(target).fields else None  # unnamed
    np.testing.assert_allclose(read_table(target, fields), np.c_[TABLE, codes], atol=1e-3)


@pytest.mark.parametrize("path", [name for name in WRITERS if name != "scan.bin"], indirect=True)
def test_unchanged_points_keep_a_replaced_field_and_get_an_added_one(path):
    cloud = open_points(path)
    unchanged = INTENSITY % 3 == 0
    values = np.full(500, 201, np.uint8)
    target = get_target(cloud)
    cloud.write_copy(target, {"intensity": values, "score": values}, unchanged)
    fields = ("intensity", "score") if "score" in open_points(target).fields else None  # unnamed
    expected = np.c_[np.where(unchanged, INTENSITY, 201), values]
    np.testing.assert_array_equal(read_table(target, fields)[:, 3:], expected)


@pytest.mark.parametrize("field", ["Z", "x", "two\nlines", ""])
def test_coordinates_and_unprintable_names_are_refused_as_label_fields(field, path):
    with pytest.raises(PointprimeError, match=f"(?s){path.name}.*--label-field"):
        open_points(path).choose_label_field(field, [1])


@pytest.mark.parametrize(
    "path, field",
    [
        ("text.ply", "my class"),
        ("binary.pcd", "klass\xe9"),
        ("binary.pcd", "_"),
        ("named.npz", "../label"),
        ("header.csv", "=1+1"),
        ("posed.e57", "a" * 40),
    ],
    indirect=["path"],
)
def test_name_that_the_format_cannot_store_is_refused(path, field):
    with pytest.raises(PointprimeError, match="cannot store a field named"):
        open_points(path).choose_label_field(field, [1])


def test_label_field_that_would_be_read_as_a_coordinate_is_refused(tmp_path):
    cloud = open_points(save_file(tmp_path / "a.csv", "east,north,height\n1,2,3\n"))
    for field in ("Height", "elevation", "z"):
        with pytest.raises(PointprimeError, match="names a coordinate"):
            cloud.choose_label_field(field, [1])


@pytest.mark.parametrize("name, flag", [("withheld", 1), ("scalar_Withheld", 1), ("ClassFlags", 4)])
@pytest.mark.parametrize("suffix", [".csv", ".ply", ".pcd", ".npy", ".npz"])
def test_exported_withheld_flag_excludes_points(name, flag, suffix, tmp_path):
    matrix = np.c_[XYZ[:3], [0, flag, 0]]
    records = np.rec.fromarrays(matrix.T, names=(*"xyz", name))
    writers = {
        ".csv": lambda path: np.savetxt(path, matrix, "%g", ",", header=f"x,y,z,{name}"),
        ".ply": PlyData([PlyElement.describe(records, "vertex")]).write,
        ".pcd": PointCloud.from_points(matrix, records.dtype.names, [np.float32] * 4).save,
        ".npy": lambda path: np.save(path, records),
        ".npz": lambda path: np.savez(path, xyz=matrix[:, :3], **{name: matrix[:, 3]}),
    }
    writers[suffix](tmp_path / f"a{suffix}")
    (chunk,) = open_points(tmp_path / f"a{suffix}").read_chunks()
    assert chunk.excluded.tolist() == [False, True, False]
    assert chunk.fields == {}


def write_e57_fields(path, fields):
    """Write one scan with any standard fields, which pye57's writer does not support."""
    with pye57.E57(str(path), "w") as file:
        image = file.image_file
        prototype = libe57.StructureNode(image)
        arrays = {name: np.array(values, float) for name, values in fields.items()}
        for name in arrays:
            prototype.set(name, libe57.FloatNode(image))
        points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
        scan = libe57.StructureNode(image)
        scan.set("points", points)
        file.data3d.append(scan)
        buffers = libe57.VectorSourceDestBuffer()
        for name, array in arrays.items():
            buffers.append(libe57.SourceDestBuffer(image, name, array, len(array), True, True))
        writer = points.writer(buffers)
        writer.write(len(array))
        writer.close()


def test_invalid_e57_points_are_excluded_and_invalid_values_are_nan(tmp_path):
    fields = {f"cartesian{axis}": [1, 2, 3] for axis in "XYZ"}
    fields |= {"cartesianInvalidState": [0, 2, 0], "intensity": [5, 6, 7]}
    write_e57_fields(tmp_path / "a.e57", fields | {"isIntensityInvalid": [0, 0, 1]})
    cloud = open_points(tmp_path / "a.e57")
    (chunk,) = cloud.read_chunks(["intensity"])
    assert chunk.excluded.tolist() == [False, True, False]
    np.testing.assert_array_equal(chunk.fields["intensity"], [5, 6, np.nan])
    cloud.write_copy(tmp_path / "a.laz", {"classification": np.uint8([2, 0, 2])})
    copy = laspy.read(tmp_path / "a.laz")
    assert list(copy.withheld) == [0, 1, 0]
    assert list(copy.intensity) == [5, 6, 0]


@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_truncated_file_is_refused_by_name(path, fraction):
    data = path.read_bytes()
    size = int(fraction * len(data))
    # Rows without a count are a valid, shorter file if they are truncated between two points.
    if size and path.suffix == ".csv":
        size = data.rfind(b",", 0, size)
    elif size:
        size |= 1
    path.write_bytes(data[:size])
    with pytest.raises(PointprimeError, match=path.name):
        read_table(path)


def inflate_header_count(path):
    data = path.read_bytes()
    count = 4_000_000_000
    if path.suffix in (".las", ".laz"):
        offset, layout = (107, "<I") if path.suffix == ".las" else (247, "<Q")
        data = data[:offset] + struct.pack(layout, count) + data[offset + struct.calcsize(layout) :]
    elif path.suffix == ".npy":
        data = data.replace(b"(500,", b"(%d," % count).replace(b" " * 7 + b"\n", b"\n", 1)
    else:
        data = data[:400].replace(b"500\n", b"%d\n" % count) + data[400:]
    path.write_bytes(data)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits allocations only on Linux")
def test_header_count_of_billions_is_refused_under_a_memory_cap(tmp_path):
    suffixes = (".las", ".laz", ".ply", ".pcd", ".npy", ".pts")
    names = [name for name in WRITERS if name.endswith(suffixes)]
    for name in names:
        WRITERS[name](tmp_path / name)
        inflate_header_count(tmp_path / name)
    program = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)"
    program += "; import pointprime.cli; pointprime.cli.main()"
    command = [sys.executable, "-c", program, "inspect", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    for name in names:
        assert f"{name}: its header promises 4,000,000,000 points" in result.stderr


@pytest.mark.parametrize(
    "name, remedy",
    [("a.PTX", "Convert it to E57"), ("a.las.gz", "Decompress"), ("a.zlas", "Convert it to LAS")],
)
def test_unsupported_point_cloud_format_has_a_remedy(name, remedy):
    assert remedy in get_unsupported_reason(Path(name))
    with pytest.raises(PointprimeError, match=f"{name}: .*{remedy}"):
        open_points(Path(name))


@pytest.mark.parametrize("name", ["a.las", "photo.jpg", "notes.tar.gz"])
def test_other_files_have_no_unsupported_reason(name):
    assert get_unsupported_reason(Path(name)) is None
