"""LAS, LAZ and COPC files."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from laspy.point.dims import WAVEFORM_FIELDS_NAMES
from numpy import ndarray

from pointprime.io.field_names import find_field
from pointprime.io.las_compression import CompressedPoints
from pointprime.io.las_copy import LasCopy
from pointprime.io.las_fields import (
    AXES,
    MAX_NAME_BYTES,
    get_unique_name,
    is_valid_name,
    read_layout,
)
from pointprime.io.las_header import COPC_USER_ID, EXTERNAL_WAVEFORM_BIT, read_header
from pointprime.io.las_points import UncompressedPoints, get_integer_coordinates, read_coordinates
from pointprime.io.las_units import read_stated_units
from pointprime.io.pointfile import CHUNK_POINTS, Chunk, PointFile

log = logging.getLogger(__name__)

_INT32 = np.iinfo(np.int32)
# Other parts of the file depend on these, or they change what a point means.
_STRUCTURAL_FIELDS = ("return_number", "number_of_returns", "withheld", *WAVEFORM_FIELDS_NAMES)


class LasFile(PointFile):
    """A LAS, LAZ or COPC file of version 1.0 to 1.5."""

    label_scheme = "asprs"
    colour_dtype = np.uint16

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._header = header = read_header(path)
        self._layout = read_layout(header)
        self._points: CompressedPoints | UncompressedPoints
        if header.is_compressed:
            self._points = CompressedPoints(header, self._layout)
        else:
            self._points = UncompressedPoints(header, self._layout)
        self.point_count = self._points.count
        self.fields = tuple(name for name in self._layout.fields if name not in AXES)
        self.units = read_stated_units(header)
        bounds = header.values["bounds"].T[::-1]
        if (bounds[0, :2] < bounds[1, :2]).all():  # some writers leave them at zero
            self.bounds = np.array(bounds)
        self._is_copc = any(vlr.key[0] == COPC_USER_ID for vlr in header.vlrs)
        container = "COPC" if self._is_copc else "LAZ" if header.is_compressed else "LAS"
        version = f"1.{header.values['minor_version']}"
        self.format = f"{container} {version}, point format {header.format_id}"
        if not header.declares_count(self.point_count):
            log.warning(
                f"{path}: its header gives {header.describe_counts()} points, but it holds "
                f"{self.point_count:,}. All are read, and a copy gets the right count."
            )

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        for records in self._points.read_records(CHUNK_POINTS, fields):
            xyz = read_coordinates(records, self._header.values)
            values = {name: self._layout.fields[name].read_values(records) for name in fields}
            yield Chunk(xyz, values, self._find_excluded(records))

    def _find_excluded(self, records: ndarray) -> ndarray | None:
        """Return the mask of points that are withheld, or have a coordinate at an int32 limit."""
        excluded = self._layout.fields["withheld"].read_values(records).view(bool)
        scales = self._header.values["scales"]
        for integers, scale in zip(get_integer_coordinates(records).T, scales):
            is_at_limit = integers.min() == _INT32.min or integers.max() == _INT32.max
            if is_at_limit and not _is_fitted_scale(scale):
                excluded |= (integers == _INT32.min) | (integers == _INT32.max)
        return excluded if excluded.any() else None

    def get_output_path(self, relative: Path) -> Path:
        """Return the copy's relative path, and log what the copy will not contain."""
        has_waveforms = WAVEFORM_FIELDS_NAMES[0] in self.fields
        if has_waveforms and self._header.values["global_encoding"] & EXTERNAL_WAVEFORM_BIT:
            log.warning(
                f"{self.path}: its waveforms are in {self.path.with_suffix('.wdp').name}, which is "
                "not copied. To use them, copy or link that file beside the output, with the "
                "output's base name. The points' offsets into it are unchanged."
            )
        if self._is_copc:
            log.info(f"{self.path} is COPC. Its copy is plain LAZ, without the spatial index.")
            return relative.with_name(re.sub(r"(?i)(?<=.)\.copc\.", ".", relative.name))
        return relative

    def choose_label_field(self, field: str, codes: Sequence[int]) -> str:
        """Return the field to write `codes` to: `field`, or a new one if it would alter a code."""
        remedy = "Choose another --label-field."
        if field.strip().upper() in AXES:
            raise self.make_error(f"'{field}' is a coordinate, so it cannot hold labels. {remedy}")
        name = find_field(field, self.fields)
        if name is None and not is_valid_name(field):
            raise self.make_error(
                f"the name of a LAS field must be 1 to {MAX_NAME_BYTES} bytes of printable text, "
                f"and {field!r} is not. {remedy}"
            )
        if name is None and self.get_unused_field_name(field) == field:
            return field
        if name is None:
            raise self.make_error(
                f"its field '{field}' is not one number a point, so it cannot hold labels. {remedy}"
            )
        if name in _STRUCTURAL_FIELDS and name not in self._layout.descriptors:
            raise self.make_error(
                f"LAS reserves the field '{name}', so it cannot hold labels. {remedy}"
            )
        rejected = [
            code for code in codes if not self._layout.fields[name].can_store(np.array([code]))
        ]
        if not rejected:
            return name
        new_name = self.get_unused_field_name("label")
        log.warning(
            f"{self.path}: '{name}' cannot hold code {rejected[0]}, and the model's codes run from "
            f"{min(codes)} to {max(codes)}. They go to a new field, '{new_name}'."
        )
        return new_name

    def get_unused_field_name(self, name: str) -> str:
        """Return `name`, or `name_2`, ..., avoiding arrays and packed bytes too, in 32 bytes."""
        return get_unique_name(name, self._layout.names)

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        copy = LasCopy(self._header, self._layout, self._points, columns, unchanged, CHUNK_POINTS)
        copy.write_file(target)


def _is_fitted_scale(scale: float) -> bool:
    """Return whether `scale` is not a round number.

    A writer's automatic scale maps the extreme points to the int32 limits, so they are real.
    """
    return not np.isclose(scale, float(f"{scale:.3g}"), rtol=1e-6, atol=0)
