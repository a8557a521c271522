"""Named columns in memory: naming unnamed ones, reading them in chunks, and replacing them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from pointprime.errors import ColumnCountError, PointprimeError
from pointprime.io.column_units import find_axes
from pointprime.io.field_names import SKIPPED_COLUMN
from pointprime.io.pointfile import CHUNK_POINTS, COLOURS, Chunk

_DEFAULT_FIELDS = {4: ("intensity",), 6: COLOURS}  # by column count, as most exporters write them


def get_default_names(column_count: int) -> list[str]:
    """Return x, y, z and the conventional names of the other unnamed columns."""
    numbered_names = (f"column{number}" for number in range(4, column_count + 1))
    return ["x", "y", "z", *_DEFAULT_FIELDS.get(column_count, numbered_names)]


def parse_column_option(path: Path, columns: Sequence[str], column_count: int) -> list[str]:
    """Validate `--columns` for a file of `column_count` columns. A skipped column's name is ""."""
    option = f"--columns {','.join(columns)}"
    if len(columns) != column_count:
        raise ColumnCountError(
            f"{path}: has {column_count} columns, but {option} names {len(columns)}. "
            f"Give each column a name, or {SKIPPED_COLUMN} to skip it."
        )
    names = ["" if name.strip() == SKIPPED_COLUMN else name.strip() for name in columns]
    if len(find_axes(names)) < 3:
        raise PointprimeError(f"{path}: {option} must include x, y and z.")
    name, occurrences = Counter(name.lower() for name in names if name).most_common(1)[0]
    if occurrences > 1:
        raise PointprimeError(f"{path}: {option} repeats {name!r}. Use each name once.")
    return names


def iterate_chunks(
    table: ndarray | Mapping[str, ndarray], axes: Sequence[str], fields: Sequence[str]
) -> Iterator[Chunk]:
    """Yield chunks of a `table` of named columns that is in memory or memory-mapped."""
    for start in range(0, len(table[axes[0]]), CHUNK_POINTS):
        rows = slice(start, start + CHUNK_POINTS)
        with np.errstate(invalid="ignore"):  # widening a signalling NaN sets this flag
            xyz = np.stack([table[axis][rows] for axis in axes], 1, dtype=np.float64)
        yield Chunk(xyz, {name: np.asarray(table[name][rows]) for name in fields})


def cast_if_lossless(values: ndarray, dtype: DTypeLike) -> ndarray:
    """Return `values` as `dtype` if that changes none of them, and otherwise as they are."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast_values = values.astype(dtype)
    return cast_values if np.array_equal(cast_values, values, equal_nan=True) else values


def get_storage_dtype(stored_dtype: np.dtype, values: ndarray) -> np.dtype:
    """Return `stored_dtype` if it holds `values` exactly, and otherwise a type that holds both."""
    if cast_if_lossless(values, stored_dtype).dtype == stored_dtype:
        return stored_dtype
    return np.result_type(stored_dtype, values.dtype)


def merge_column(stored: ndarray, values: ndarray, unchanged: ndarray | None) -> ndarray:
    """Return `values`, with the `stored` values where the mask `unchanged` is True."""
    changed = slice(None) if unchanged is None else ~unchanged
    merged = np.array(stored, get_storage_dtype(stored.dtype, values[changed]))
    merged[changed] = values[changed]
    return merged


def merge_table(
    table: Mapping[str, ndarray], columns: Mapping[str, ndarray], unchanged: ndarray | None
) -> dict[str, ndarray]:
    """Return `table` with `columns` merged into those of the same name, and the rest appended."""
    merged = dict(table)
    for name, values in columns.items():
        merged[name] = merge_column(table[name], values, unchanged) if name in table else values
    return merged


def unpack_records(records: ndarray) -> dict[str, ndarray]:
    """Return a view of each field of a structured array."""
    return {name: records[name] for name in records.dtype.names or ()}


def pack_records(table: Mapping[str, ndarray]) -> ndarray:
    """Return a structured array, without padding, with one field for each column of `table`."""
    dtype = [(name, values.dtype, values.shape[1:]) for name, values in table.items()]
    records = np.empty(len(next(iter(table.values()))), dtype)
    for name, values in table.items():
        records[name] = values
    return records
