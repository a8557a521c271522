"""Arrays in memory, behind the interface of a point file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from pointprime.errors import PointprimeError
from pointprime.io.columns import iterate_chunks
from pointprime.io.pointfile import COLOURS, Chunk, PointFile

_COLOUR_NAMES = ("colour", "color", "rgb")


def _convert_to_numbers(name: str, values: ArrayLike) -> ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor on a GPU
        raise PointprimeError(f"{name} cannot be converted to an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise PointprimeError(f"{name} must be an array of numbers, not of {array.dtype}.")
    return array


class ArrayFile(PointFile):
    """(points, 3) coordinates `xyz`, and `fields` of shape (points,). Colour may be (points, 3)."""

    format = "array"

    def __init__(self, xyz: ArrayLike, fields: Mapping[str, ArrayLike]) -> None:
        super().__init__(Path("xyz"))
        coordinates = _convert_to_numbers("xyz", xyz)
        if coordinates.ndim != 2 or coordinates.shape[1] != 3:
            raise PointprimeError(
                f"xyz must have shape (points, 3), not {coordinates.shape}. "
                "Pass other columns by keyword, as in intensity=."
            )
        self.point_count = len(coordinates)
        self._columns: dict[str, ndarray] = {}
        for name, values in fields.items():
            array = _convert_to_numbers(name, values)
            is_colour = name in _COLOUR_NAMES
            expected = (self.point_count, 3) if is_colour else (self.point_count,)
            if array.shape != expected:
                raise PointprimeError(
                    f"{name} is no option, and as a field it must have shape {expected}, "
                    f"not {array.shape}."
                )
            self._columns |= dict(zip(COLOURS, array.T)) if is_colour else {name: array}
        self._columns |= dict(zip("xyz", coordinates.T))
        self._set_columns(list(self._columns))

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        return iterate_chunks(self._columns, self._axes, fields)

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        raise self.make_error("is an array, and has no file format in which to write a copy.")
