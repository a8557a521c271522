"""NumPy's NPY and NPZ formats. Nothing is ever unpickled."""

import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from numpy import ndarray
from numpy.lib import format as npy

from pointprime.io.column_units import find_axes
from pointprime.io.columns import (
    get_default_names,
    iterate_chunks,
    merge_table,
    pack_records,
    parse_column_option,
    unpack_records,
)
from pointprime.io.field_names import find_field, make_unique_names
from pointprime.io.pointfile import COLOURS, Chunk, PointFile

_POINT_KEYS = ("xyz", "points", "pc", "coord", "coords", "pos", "positions", "vertices")
_COLOUR_KEYS = ("rgb", "color", "colors", "colour", "colours")
_NUMERIC_KINDS = "fiub"
_MAX_TRANSPOSED_ROWS = 16  # a matrix with no more rows, and more columns, is (columns, points)
_OBJECTS_MESSAGE = "holds Python objects, which are unsafe to load. Save arrays of numbers."


def _is_point_array(array: ndarray) -> bool:
    is_matrix = array.ndim == 2 and array.shape[1] >= 3 and array.dtype.kind in "fiu"
    return is_matrix or (array.ndim == 1 and bool(array.dtype.names))


def _split_array(array: ndarray, names: Sequence[str]) -> dict[str, ndarray]:
    """Return a view of each field of a structured array, or of each column of any other."""
    if array.dtype.names:
        return dict(zip(names, unpack_records(array).values()))
    return dict(zip(names, array.reshape(len(array), len(names)).T))


def _merge_array(
    array: ndarray, names: Sequence[str], columns: Mapping[str, ndarray], unchanged: ndarray | None
) -> ndarray:
    """Return `array`, whose columns are `names`, with `columns` replaced or appended."""
    table = merge_table(_split_array(array, names), columns, unchanged)
    if array.dtype.names:
        stored_names = [*array.dtype.names, *list(table)[len(names) :]]
        return pack_records(dict(zip(stored_names, table.values())))
    matrix = np.stack(list(table.values()), 1)
    return matrix[:, 0] if array.ndim == 1 else matrix


class _ArrayFile(PointFile):
    def _read_header(self, stream: IO[bytes], size: int) -> ndarray:
        """Return an array with the stored shape and dtype that occupies no memory.

        `size` is the length of the NPY stream in bytes.
        """
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        spare_bytes = size - stream.tell() - prod(shape) * dtype.itemsize
        row_bytes = prod(shape[1:]) * dtype.itemsize
        if not dtype.hasobject and (spare_bytes < 0 or spare_bytes >= max(row_bytes, 1)):
            self.point_count = shape[0] if shape else 1
            row_count = self.point_count + spare_bytes // max(row_bytes, 1)
            raise self.make_count_mismatch_error(f"its {size:,} bytes hold {row_count:,}")
        return np.broadcast_to(np.zeros((), dtype), shape)

    def _name_columns(self, array: ndarray, columns: Sequence[str] | None) -> list[str]:
        """Return a unique name for each column of a point array. Skipped ones start with NUL."""
        if array.dtype.hasobject:
            raise self.make_error(_OBJECTS_MESSAGE)
        if array.dtype.names:
            return list(array.dtype.names)
        row_count, column_count = array.shape
        if columns:
            names = parse_column_option(self.path, columns, column_count)
            return [name or f"\0{index}" for index, name in enumerate(names)]
        if 3 <= row_count <= _MAX_TRANSPOSED_ROWS < column_count:
            raise self.make_error(
                f"has an array of shape {array.shape}. Transpose it: each row must be a point."
            )
        return get_default_names(column_count)

    def _set_table(self, table: Mapping[str, ndarray], other_names: Sequence[str] = ()) -> None:
        is_field = {
            name: values.ndim == 1 and values.dtype.kind in _NUMERIC_KINDS
            for name, values in table.items()
            if not name.startswith("\0")
        }
        opaque_names = [name for name in is_field if not is_field[name]]
        self._set_columns(
            [name for name in is_field if is_field[name]], [*opaque_names, *other_names]
        )


class NpyFile(_ArrayFile):
    """A (points, columns) matrix, or a structured array."""

    format = "NPY"
    is_cheap_to_read = True

    def __init__(self, path: Path, columns: Sequence[str] | None = None) -> None:
        super().__init__(path)
        with path.open("rb") as stream:
            array = self._read_header(stream, path.stat().st_size)
        if array.dtype.hasobject:
            raise self.make_error(_OBJECTS_MESSAGE)
        if not _is_point_array(array):
            raise self.make_error(
                f"has shape {array.shape} and type {array.dtype}. "
                "A cloud needs numbers of shape (points, 3 or more)."
            )
        self.point_count = len(array)
        self._names = self._name_columns(array, columns)
        self._set_table(_split_array(array, self._names))

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        return iterate_chunks(self._read_table(), self._axes, fields)

    def _read_table(self) -> dict[str, ndarray]:
        return _split_array(np.load(self.path, "r"), self._names)

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        self._check_writable(columns)
        array = _merge_array(np.load(self.path, "r"), self._names, columns, unchanged)
        with target.open("wb") as stream:
            np.save(stream, array)


class NpzFile(_ArrayFile):
    """A point array or arrays x, y and z, with any others that have one value per point."""

    format = "NPZ"
    _name_pattern = re.compile(r"[^/\\]{1,200}")
    _name_rule = "at most 200 printable characters without slashes"

    def __init__(self, path: Path, columns: Sequence[str] | None = None) -> None:
        super().__init__(path)
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    with archive.open(member) as stream:
                        key = member.filename.removesuffix(".npy")
                        arrays[key] = self._read_header(stream, member.file_size)
        point_key = self._find_point_key(arrays)
        self.point_count = len(arrays[point_key or find_axes(list(arrays))[0]])

        self._names: dict[str, list[str]] = {}  # the column names of each array that is read
        for key, array in arrays.items():
            if key == point_key or array.dtype.kind not in _NUMERIC_KINDS:
                continue
            if array.shape in ((self.point_count,), (self.point_count, 1)):
                self._names[key] = [key]
            elif array.shape == (self.point_count, 3) and key.lower() in _COLOUR_KEYS:
                self._names[key] = list(COLOURS)
        if point_key:
            self._add_point_array(point_key, arrays[point_key], columns)
        names = iter(make_unique_names(name for group in self._names.values() for name in group))
        self._names = {key: [next(names) for _ in group] for key, group in self._names.items()}
        table = self._split_arrays(arrays, list(self._names))
        self._set_table(table, [key for key in arrays if key not in table])

    def _find_point_key(self, arrays: Mapping[str, ndarray]) -> str | None:
        """Return the key of the point array, or None if each coordinate has an array."""
        candidates = [key for key, array in arrays.items() if _is_point_array(array)]
        for name in _POINT_KEYS:
            if key := find_field(name, candidates):
                return key
        if len(find_axes([key for key, array in arrays.items() if array.ndim])) == 3:
            return None
        if len(candidates) == 1:
            return candidates[0]
        if any(array.dtype.hasobject for array in arrays.values()):
            raise self.make_error(_OBJECTS_MESSAGE)
        keys = ", ".join(arrays) or "no arrays"
        raise self.make_error(f"name its (points, 3) array 'xyz'; it has {keys}.")

    def _add_point_array(self, key: str, array: ndarray, columns: Sequence[str] | None) -> None:
        """Name the point array's columns. It is listed first, so its names take precedence.

        An array named `y`, which holds labels in PyTorch Geometric, thus becomes `y_2`.
        """
        is_named = array.shape[1:] == (3,) and bool(find_field(key, _POINT_KEYS))
        names = self._name_columns(array, None if is_named else columns)
        if not array.dtype.names and not columns:  # an inferred name yields to a stored one
            stored_names = {name for group in self._names.values() for name in group}
            for index in range(3, len(names)):
                names[index] = (
                    f"column{index + 1}" if names[index] in stored_names else names[index]
                )
        self._names = {key: names, **self._names}

    def _split_arrays(
        self, arrays: Mapping[str, ndarray], keys: Sequence[str]
    ) -> dict[str, ndarray]:
        table: dict[str, ndarray] = {}
        for key in keys:
            table |= _split_array(arrays[key], self._names[key])
        return table

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        required_names = {*self._axes, *fields}
        keys = [key for key, names in self._names.items() if required_names.intersection(names)]
        with np.load(self.path) as arrays:
            return iterate_chunks(self._split_arrays(arrays, keys), self._axes, fields)

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        self._check_writable(columns)
        added = dict(columns)
        with zipfile.ZipFile(self.path) as source, zipfile.ZipFile(target, "w") as copy:
            for member in source.infolist():
                copy.compression = member.compress_type
                names = self._names.get(member.filename.removesuffix(".npy"), [])
                replaced = {name: added.pop(name) for name in names if name in added}
                with (
                    source.open(member) as stored,
                    copy.open(member.filename, "w", force_zip64=True) as stream,
                ):
                    if replaced:
                        array = npy.read_array(stored)
                        np.save(stream, _merge_array(array, names, replaced, unchanged))
                    else:
                        shutil.copyfileobj(stored, stream)
            for name, values in added.items():
                with copy.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    np.save(stream, values)
