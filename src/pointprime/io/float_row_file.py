"""The base class of scans that are stored as float32 rows, without a header."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.errors import ColumnCountError
from pointprime.io.columns import iterate_chunks
from pointprime.io.float_rows import FloatSample, has_extreme_values
from pointprime.io.pointfile import Chunk, PointFile
from pointprime.io.units import UNITS, StatedUnits

COLUMNS_REMEDY = "name its float32 columns with an option such as --columns x,y,z,intensity,_"
_MAX_NEGATIVE_SHARE = 0.1  # of the values in the fourth column, if that is intensity


class FloatRowFile(PointFile):
    """A file with one float32 for each of `names` in a row. An empty name skips its column."""

    is_cheap_to_read = True
    _remedy: str  # for a file with another layout

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        super().__init__(path)
        self._names = names
        self._set_columns([name for name in names if name])
        self.point_count = path.stat().st_size // (4 * len(names))

    def _check_dataset_layout(self, is_width_confirmed: bool) -> None:
        """Refuse a file whose size or values do not fit the dataset's columns.

        The values are not sampled if the dataset's other files confirm the row width.
        """
        size = self.path.stat().st_size
        width = len(self._names)
        if size % (4 * width):
            raise self.make_error(
                f"is truncated, or no {self.format}: its {size:,} bytes are not a whole number of "
                f"{4 * width}-byte points. Copy it again, or {self._remedy}."
            )
        self.units = StatedUnits(UNITS["m"], UNITS["m"])
        self.z_is_up = True
        if is_width_confirmed:
            return
        sample = FloatSample(self.path)
        rows, _ = sample.get_rows(width)
        if has_extreme_values(rows):
            problem = "many of its values are implausible, as if it held another data type"
        elif sample.has_mixed_columns(width):
            estimate = sample.estimate_width() or "another number of"
            problem = f"it seems to have {estimate} values per point"
        elif (rows[:, 3] < 0).sum() > _MAX_NEGATIVE_SHARE * len(rows):
            problem = "its fourth column is often negative, so it is not intensity"
        else:
            return
        raise self.make_error(
            f"is not a {self.format} of {width} float32 values per point: {problem}. "
            f"To read it as float32 rows, {self._remedy}."
        )

    def _check_named_layout(self) -> None:
        """Refuse a file whose size or values do not fit the columns that the user named."""
        width = len(self._names)
        sample = FloatSample(self.path)
        is_whole = self.path.stat().st_size % (4 * width) == 0
        if not is_whole or sample.has_mixed_columns(width, test_multiples=False):
            estimate = sample.estimate_width()
            evidence = f"it seems to have {estimate}" if estimate else "its size does not fit that"
            raise ColumnCountError(
                f"{self.path}: --columns names {width} values per point, but {evidence}. "
                "Give each column a name, or _ to skip it."
            )
        rows, _ = sample.get_rows(width)
        if has_extreme_values(rows[:, [self._names.index(axis) for axis in self._axes]]):
            raise self.make_error(
                "many of its coordinates are implausible as float32. Save it as NPY."
            )

    def _attach_labels(self, path: Path, bytes_per_point: int, fields: tuple[str, ...]) -> None:
        size = path.stat().st_size
        if size != bytes_per_point * self.point_count:
            label_count = size // bytes_per_point
            raise self.make_error(
                f"has {self.point_count:,} points, but {path} has {label_count:,} labels. "
                "One of them is truncated, or they are of different scans."
            )
        self.label_path = path
        self._label_fields = fields
        self.fields = (*(name for name in self.fields if name not in fields), *fields)

    @abstractmethod
    def _read_labels(self, path: Path) -> dict[str, ndarray]: ...

    def _read_table(self, fields: Sequence[str]) -> dict[str, ndarray]:
        rows = np.memmap(self.path, "<f4", "r", shape=(self.point_count, len(self._names)))
        table = dict(zip(self._names, rows.T))
        if self.label_path and not set(fields).isdisjoint(self._label_fields):
            table |= self._read_labels(self.label_path)
        return table

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        return iterate_chunks(self._read_table(fields), self._axes, fields)
