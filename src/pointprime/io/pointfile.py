"""The interface that the reader and writer of every format implements."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.errors import PointprimeError
from pointprime.io.box_array import Boxes
from pointprime.io.column_units import find_axes, get_axis_units
from pointprime.io.field_names import find_field, normalise_name
from pointprime.io.units import StatedUnits

log = logging.getLogger(__name__)

CHUNK_POINTS = 1_000_000  # points per chunk
COLOURS = ("red", "green", "blue")

# Fields, by normalised name, that exporters copy from LAS and E57 to mark a point as no
# measurement, each with the bits that do so.
_EXCLUSION_BITS = {
    "withheld": 0xFF,
    "withheldflag": 0xFF,
    "classflags": 0b100,
    "classificationflags": 0b100,
    "cartesianinvalidstate": 0xFF,
}


class Chunk(NamedTuple):
    xyz: ndarray  # (points, 3) float64, in the file's units
    fields: dict[str, ndarray]  # NaN where a field holds its no-data value
    excluded: ndarray | None = None  # (points,) bool: the file marks these as no measurement


class PointFile(ABC):
    """A point cloud file whose header has been read and validated.

    A subclass sets `format`, `point_count` and `fields` by the end of its constructor.
    """

    format: str
    point_count: int
    fields: tuple[str, ...]  # numeric, with one value per point; without the coordinates
    units = StatedUnits()
    bounds: ndarray | None = None  # (2, 3): the lowest and highest coordinates, by its header
    label_scheme: str | None = None  # the standard that its class codes follow
    label_path: Path | None = None  # a separate file that holds its labels
    colour_dtype: type[np.uint8 | np.uint16] | None = None  # if viewers display its colours
    pose: ndarray | None = None  # (4, 4): the dataset's rigid alignment, for column vectors
    has_axis_aligned_boxes = False  # whether boxes fitted to its instances are axis-aligned
    z_is_up = False  # True where the format or dataset defines z as the vertical axis
    is_cheap_to_read = False  # whether reading it again is as cheap as caching a decoded copy

    _axes: Sequence[str] = ("x", "y", "z")  # the file's names for the coordinates
    _opaque_names: Sequence[str] = ()  # stored columns that are not fields, such as text or lists
    _flag_fields: Sequence[str] = ()  # the fields from which `Chunk.excluded` is derived
    _name_pattern = re.compile(r".+")  # the field names that the format can store
    _name_rule = "printable characters"  # describes `_name_pattern` in error messages

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def estimated_point_count(self) -> int:
        """An estimate of `point_count` for planning training, which never decodes the points."""
        return self.point_count

    @abstractmethod
    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        """Yield every point in file order, with `fields`, about a million points at a time."""

    @abstractmethod
    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        """Write a copy with `columns` replaced or added, and everything else unchanged.

        Points in the boolean mask `unchanged` keep the file's value of each replaced field.
        """

    def read_chunks(self, fields: Sequence[str] = ()) -> Iterator[Chunk]:
        """Yield every point in file order, with the named `fields`."""
        point_count = 0
        flag_fields = [name for name in self._flag_fields if name not in fields]
        with wrap_read_errors(self.path):
            for chunk in self.decode_chunks([*fields, *flag_fields]):
                point_count += len(chunk.xyz)
                yield self._apply_flags(chunk, fields) if self._flag_fields else chunk
        if point_count != self.point_count:
            raise self.make_count_mismatch_error(f"it has {point_count:,}")

    def _apply_flags(self, chunk: Chunk, fields: Sequence[str]) -> Chunk:
        excluded = np.zeros(len(chunk.xyz), bool)
        for name in self._flag_fields:
            flags = np.nan_to_num(chunk.fields[name].astype(float)).clip(0, 255).astype(np.uint8)
            excluded |= flags & _EXCLUSION_BITS[normalise_name(name)] != 0
        return Chunk(chunk.xyz, {name: chunk.fields[name] for name in fields}, excluded)

    def list_auxiliary_label_paths(self) -> list[Path]:
        """Return the paths besides `label_path` that its labels come from. They may not exist."""
        return []

    def read_dataset_boxes(self) -> Boxes | None:
        """Return the boxes that its dataset provides, in the file's coordinates, or None."""
        return None

    def get_output_path(self, relative: Path) -> Path:
        """Return the path of its labelled copy, given its path relative to the data directory."""
        return relative

    def choose_label_field(self, field: str, codes: Sequence[int]) -> str:
        """Return the name of the field to which the class `codes` are written.

        A coordinate, or a name that the format cannot store, is refused.
        """
        if existing := find_field(field, self.fields):
            return existing
        is_axis = field in self._axes or find_axes([field, *self._axes]) != list(self._axes)
        if is_axis or find_field(field, self._axes):
            raise self.make_error(
                f"--label-field {field!r} names a coordinate. Choose another name."
            )
        if not (field.isprintable() and self._name_pattern.fullmatch(field)):
            raise self.make_error(
                f"its copy cannot store a field named {field!r}. "
                f"Choose a --label-field of {self._name_rule}."
            )
        name = self.get_unused_field_name(field)
        if name != field:
            log.warning(f"{self.path}: {field!r} holds other data, so labels go to {name!r}.")
        return name

    def get_unused_field_name(self, name: str) -> str:
        """Return `name`, or the first of `name_2`, `name_3`, ... that the file does not use."""
        stored_names = ("x", "y", "z", *self._axes, *self.fields, *self._opaque_names)
        used = set(map(normalise_name, stored_names))
        base_name = re.sub(r"[(\[].*", "", name)  # a number after a bracket would be disregarded
        candidates = chain([name], (f"{base_name}_{number}" for number in count(2)))
        return next(candidate for candidate in candidates if normalise_name(candidate) not in used)

    def get_sidecar_paths(self, target: Path, columns: Sequence[str]) -> dict[str, Path]:
        """Return an NPY path beside `target` for each of `columns` that a copy cannot store."""
        return {}

    def make_error(self, message: str) -> PointprimeError:
        """Return an error that starts with the file's path."""
        return PointprimeError(f"{self.path}: {message}")

    def make_missing_field_error(self, field: str, purpose: str) -> PointprimeError:
        """Return the error for a missing `field`. `purpose` is a clause on why it is needed."""
        fields = ", ".join(("x, y, z", *self.fields))
        message = f"has no field '{field}', {purpose}. It has {fields}."
        if opaque_name := find_field(field, self._opaque_names):
            message += f" Its column {opaque_name!r} does not hold one number per point."
        return self.make_error(message)

    def make_count_mismatch_error(self, evidence: str) -> PointprimeError:
        """Return the error for a header count that the data contradicts, as `evidence` says."""
        return self.make_error(
            f"its header promises {self.point_count:,} points, but {evidence}. "
            "The file is truncated or damaged; copy or export it again."
        )

    def _copy_conventions(self, cloud: "PointFile") -> None:
        """Take the format and the coordinate conventions of `cloud`, which this file wraps."""
        self.format = cloud.format
        self.units = cloud.units
        self.bounds = cloud.bounds
        self.colour_dtype = cloud.colour_dtype
        self.pose = cloud.pose
        self.has_axis_aligned_boxes = cloud.has_axis_aligned_boxes
        self.z_is_up = cloud.z_is_up

    def _set_columns(self, numeric_names: Sequence[str], opaque_names: Iterable[str] = ()) -> None:
        """Divide `numeric_names` into coordinates and fields, and read their stated units."""
        self._axes = find_axes(numeric_names)
        if len(self._axes) < 3:
            names = ", ".join(numeric_names) or "none"
            raise self.make_error(
                f"it needs numeric fields named x, y and z, but has {names[:400]}."
            )
        self.fields = tuple(name for name in numeric_names if name not in self._axes)
        self._opaque_names = tuple(opaque_names)
        self._flag_fields = [
            name for name in self.fields if normalise_name(name) in _EXCLUSION_BITS
        ]
        self.units = get_axis_units(self.path, self._axes)

    def _check_writable(self, names: Iterable[str]) -> None:
        """Refuse to write to a coordinate, or to a stored column that is not a field."""
        for name in names:
            if name in self._axes or name in self._opaque_names:
                raise self.make_error(
                    f"its column {name!r} cannot be replaced. Choose another name."
                )


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception raised while reading `path` into an error that names the file."""
    try:
        yield
    except (PointprimeError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except OSError as error:
        raise PointprimeError(f"{path}: cannot be read: {error.strerror or error}.") from error
    except MemoryError as error:
        raise PointprimeError(
            f"{path}: does not fit in memory, or its header is damaged. "
            "Split it, or copy or export it again."
        ) from error
    except BaseException as error:  # a Rust panic in lazrs does not derive from Exception
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise PointprimeError(
            f"{path}: is truncated, damaged or not a {path.suffix} file ({reason}). "
            "Copy or export it again."
        ) from error
