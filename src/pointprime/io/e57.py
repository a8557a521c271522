"""E57, through pye57: all scans in order, each transformed by its pose."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from pathlib import Path

import numpy as np
import scipy
from numpy import ndarray
from pye57 import ScanHeader, libe57

from pointprime.io.laz_output import CopiedToLaz
from pointprime.io.pointfile import CHUNK_POINTS, COLOURS, Chunk
from pointprime.io.units import UNITS, StatedUnits

_CARTESIAN_AXES = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL_AXES = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_RENAMED_FIELDS = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_NO_DATA_FLAGS = {"intensity": "isIntensityInvalid", **dict.fromkeys(COLOURS, "isColorInvalid")}
_SCAN_INDEX_FIELD = "point_source_id"  # its name in LAS


class E57File(CopiedToLaz):
    format = "E57"
    units = StatedUnits(UNITS["m"], UNITS["m"])
    z_is_up = True
    _no_data_value = np.nan

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with closing(libe57.ImageFile(str(path), "r")) as image:
            scans = ScanHeader.from_data3d(image.root()["data3D"])
            self.point_count = sum(scan.point_count for scan in scans)
            stored_names = dict.fromkeys(name for scan in scans for name in scan.point_fields)
        self._stored_names = {
            _RENAMED_FIELDS.get(name, name): name
            for name in stored_names
            if not name.startswith(("cartesian", "spherical"))
            and (":" not in name or name.startswith("nor:"))  # of extensions, only normals
        }
        self.fields = (*self._stored_names, _SCAN_INDEX_FIELD)

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        field_names = {self._stored_names.get(name) for name in fields}
        field_names |= {_NO_DATA_FLAGS.get(name) for name in fields}
        with closing(libe57.ImageFile(str(self.path), "r")) as image:
            for scan_index, scan in enumerate(ScanHeader.from_data3d(image.root()["data3D"])):
                is_cartesian = _CARTESIAN_AXES[0] in scan.point_fields
                state_name = "cartesianInvalidState" if is_cartesian else "sphericalInvalidState"
                axes = _CARTESIAN_AXES if is_cartesian else _SPHERICAL_AXES
                required_names = {*axes, state_name, *field_names}
                names = [name for name in scan.point_fields if name in required_names]
                for table in _read_scan(image, scan, names):
                    xyz = np.stack([table[axis] for axis in axes], 1)
                    xyz = _apply_pose(xyz if is_cartesian else _convert_spherical(*xyz.T), scan)
                    excluded = table[state_name] != 0 if state_name in table else None
                    if excluded is not None:
                        xyz[excluded] = np.nan
                    values = {name: self._get_field(table, name, scan_index) for name in fields}
                    yield Chunk(xyz, values, excluded)

    def _get_field(self, table: Mapping[str, ndarray], name: str, scan_index: int) -> ndarray:
        """Return a field's values, with no-data where flagged invalid or absent from this scan."""
        point_count = len(next(iter(table.values())))
        if name == _SCAN_INDEX_FIELD:
            return np.full(point_count, scan_index, float)
        if self._stored_names[name] not in table:
            return np.full(point_count, self._no_data_value)
        values = table[self._stored_names[name]]
        flags = table.get(_NO_DATA_FLAGS.get(name, ""))
        return values if flags is None else np.where(flags != 0, self._no_data_value, values)

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        # LAS colour and intensity cannot hold NaN. The copy has zeros there, and the flag fields.
        source = copy(self)
        source._no_data_value = 0.0
        CopiedToLaz.write_copy(source, target, columns, unchanged)


def _read_scan(
    image: libe57.ImageFile, scan: ScanHeader, names: list[str]
) -> Iterator[dict[str, ndarray]]:
    """Yield chunks of float64 fields. pye57's buffers hold a whole scan, and only 8-bit colour."""
    size = min(CHUNK_POINTS, scan.point_count)
    if not size:
        return
    arrays = {name: np.empty(size) for name in names}
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(image, name, array, size, True, True))
    with closing(scan.points.reader(buffers)) as reader:
        while count := reader.read():
            yield {name: array[:count].copy() for name, array in arrays.items()}


def _convert_spherical(distance: ndarray, azimuth: ndarray, elevation: ndarray) -> ndarray:
    horizontal_distance = distance * np.cos(elevation)
    x = horizontal_distance * np.cos(azimuth)
    y = horizontal_distance * np.sin(azimuth)
    return np.stack([x, y, distance * np.sin(elevation)], 1)


def _apply_pose(xyz: ndarray, scan: ScanHeader) -> ndarray:
    if scan.node.isDefined("pose/rotation"):
        # Components are read by name, as files store them in any order.
        quaternion = [scan.node["pose"]["rotation"][component].value() for component in "xyzw"]
        xyz = (
            scipy.spatial.transform.Rotation.from_quat(quaternion).apply(xyz)
            if any(quaternion)
            else xyz
        )
    if scan.node.isDefined("pose/translation"):
        xyz += [scan.node["pose"]["translation"][axis].value() for axis in "xyz"]
    return xyz
