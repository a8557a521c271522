"""A LAZ copy of a file whose own format cannot hold the fields to be written."""

import logging
import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.io.field_names import find_field
from pointprime.io.las_fields import AXES, PointLayout, get_unique_name
from pointprime.io.las_header import HEADER_DTYPE, WKT_BIT, WKT_KEY, Record, serialize_header
from pointprime.io.las_laszip import LaszipSettings
from pointprime.io.las_points import PointStatistics, get_integer_coordinates, write_records
from pointprime.io.pointfile import COLOURS, Chunk, PointFile

log = logging.getLogger(__name__)

_POINT_FORMAT = 7  # class codes up to 255, and colour
_COMPRESSED_BIT = 0x80
_MAX_INTEGER = 2.1e9  # below the int32 limits, which mean no data
_MAX_COORDINATE = 1e12  # larger values are no-data markers, such as the largest float32
_PREFERRED_MAX_SCALE = 0.001
_SAMPLE_SIZE = 10_000


def write_laz_copy(
    source: PointFile,
    target: Path,
    columns: Mapping[str, ndarray],
    unchanged: ndarray | None = None,
) -> None:
    """Write every point of `source` in order, with its fields and units, as LAZ 1.4.

    Excluded points are flagged as withheld. So are points whose coordinates LAS cannot store,
    such as NaN; those are written at the centre of the bounds.

    Args:
        source: The file to copy.
        target: The path to write.
        columns: One (points,) array for each field to add. It replaces a field of `source` only
            if the names are exactly equal.
        unchanged: A (points,) mask of those that keep the source's value of each replaced field.
    """
    bounds, samples = _compute_ranges(source, _merge_chunks(source, columns, unchanged))
    layout, field_names = _choose_layout(samples)
    values = _create_header(layout, bounds)
    vlrs = []
    if wkt := source.units.to_wkt():
        vlrs.append(Record(*WKT_KEY, b"OGC coordinate system WKT", wkt.encode() + b"\0"))
    if layout.descriptors:
        vlrs.append(layout.to_record(source.path))
    settings = LaszipSettings.from_layout(layout)
    vlrs.append(settings.to_record())
    colours = [name for name, field_name in field_names.items() if field_name in COLOURS]
    is_eight_bit = len(colours) == 3 and all(samples[name].max(initial=0) < 256 for name in colours)

    def encode_chunks() -> Iterator[ndarray]:
        distant_count = 0
        for xyz, fields, excluded in _merge_chunks(source, columns, unchanged):
            records = np.zeros((len(xyz), layout.record_length), np.uint8)
            for name in ("return_number", "number_of_returns"):
                layout.fields[name].write_values(records, np.array(1))
            for name, field_name in field_names.items():
                column = fields[name]
                if is_eight_bit and name in colours:  # LAS colour has 16 bits
                    column = column.astype(np.uint16) * 257
                layout.fields[field_name].write_values(records, column)
            withheld = ~_write_coordinates(records, xyz, values)
            distant_count += int((withheld & _find_measured(xyz, excluded)).sum())
            if excluded is not None:
                withheld |= excluded
            layout.fields["withheld"].write_values(records, np.array(1), withheld)
            yield records
        if distant_count:
            log.warning(
                f"{source.path}: {distant_count:,} points are too far from the others for LAS "
                "coordinates. In the copy they are withheld, and lie at the centre."
            )

    statistics = PointStatistics(layout, values)
    values["vlr_count"] = len(vlrs)
    values["point_offset"] = len(serialize_header(values, vlrs))
    with target.open("wb") as output:
        output.seek(int(values["point_offset"]))
        write_records(output, statistics.observe_batches(encode_chunks()), settings)
        statistics.update_header()
        output.seek(0)
        output.write(serialize_header(values, vlrs))


def _merge_chunks(
    source: PointFile, columns: Mapping[str, ndarray], unchanged: ndarray | None
) -> Iterator[Chunk]:
    """Yield the source's chunks with `columns` merged in. These come first in each `fields`."""
    names = [name for name in source.fields if unchanged is not None or name not in columns]
    start = 0
    for xyz, source_fields, excluded in source.read_chunks(names):
        rows = slice(start, start + len(xyz))
        fields = {name: column[rows] for name, column in columns.items()}
        for name, values in source_fields.items():
            if unchanged is not None and name in columns:
                values = np.where(unchanged[rows], values, fields[name])
            fields[name] = values
        yield Chunk(xyz, fields, excluded)
        start = rows.stop


def _find_measured(xyz: ndarray, excluded: ndarray | None) -> ndarray:
    is_measured = (abs(xyz) < _MAX_COORDINATE).all(1)
    return is_measured if excluded is None else is_measured & ~excluded


def _compute_ranges(
    source: PointFile, chunks: Iterator[Chunk]
) -> tuple[ndarray, dict[str, ndarray]]:
    """Return the (2, 3) lower and upper bounds to store, and the extreme values of each field."""
    stride = source.point_count // _SAMPLE_SIZE + 1
    extreme_points = []
    sampled_points = []
    samples: dict[str, ndarray] = {}
    for xyz, fields, excluded in chunks:
        measured = xyz[_find_measured(xyz, excluded)]
        if len(measured):
            extreme_points += [measured.min(0), measured.max(0)]
            sampled_points.append(measured[::stride].copy())
        for name, values in fields.items():
            extremes = _get_extreme_values(values)
            samples[name] = _get_extreme_values(np.append(extremes, samples.get(name, extremes)))
    if not extreme_points:
        return np.zeros((2, 3)), samples
    # A distant point must not cost all the others their precision.
    lower, median, upper = np.percentile(np.concatenate(sampled_points), [25, 50, 75], axis=0)
    radius = max(0.95 * _MAX_INTEGER * _PREFERRED_MAX_SCALE, 1000 * (upper - lower).max())
    bounds = np.stack([np.min(extreme_points, 0), np.max(extreme_points, 0)])
    return bounds.clip(median - radius, median + radius), samples


def _get_extreme_values(values: ndarray) -> ndarray:
    """Return a few of `values` that an integer field can store only if it can store them all."""
    if not len(values):
        return values
    fractional = values[values != np.round(values)] if values.dtype.kind == "f" else values[:0]
    return np.concatenate([[values.min(), values.max()], fractional[:1]])


def _choose_layout(samples: Mapping[str, ndarray]) -> tuple[PointLayout, dict[str, str]]:
    """Return the layout of the copy, and the name that each field has in it.

    A standard field takes the one field of its name or meaning, if it can store the values. The
    others become extra fields.
    """
    standard = PointLayout(_POINT_FORMAT)
    field_names: dict[str, str] = {}
    for field_name, field in standard.fields.items():
        name = find_field(field_name, [name for name in samples if name not in field_names])
        if name and field_name not in AXES and field.can_store(samples[name]):
            field_names[name] = field_name
    extra_dtypes: dict[str, np.dtype] = {}
    for name, sample in samples.items():
        if name not in field_names:
            preferred = f"{name}_value" if name in standard.names else name
            field_names[name] = get_unique_name(preferred, {*standard.names, *extra_dtypes})
            extra_dtypes[field_names[name]] = sample.dtype
    return standard.add_fields(extra_dtypes, _POINT_FORMAT), field_names


def _create_header(layout: PointLayout, bounds: ndarray) -> ndarray:
    today = datetime.now(UTC).timetuple()
    values = np.zeros((), HEADER_DTYPE)
    values["signature"] = b"LASF"
    values["global_encoding"] = WKT_BIT  # point formats 6 to 10 require it, even with no CRS
    values["major_version"] = 1
    values["minor_version"] = 4
    values["system_identifier"] = b"OTHER"
    values["generating_software"] = b"pointprime"
    values["creation_day"] = today.tm_yday
    values["creation_year"] = today.tm_year
    values["header_size"] = HEADER_DTYPE.itemsize
    values["point_format"] = _COMPRESSED_BIT | layout.format_id
    values["record_length"] = layout.record_length
    values["offsets"] = np.round(bounds.mean(0))
    values["scales"] = [_choose_scale(radius) for radius in abs(bounds - values["offsets"]).max(0)]
    return values


def _choose_scale(radius: float) -> float:
    """Return a power of ten for coordinates within `radius` of the offset.

    Eight digits are more than float32 has, and each further one makes the file larger.
    """
    radius = max(radius, 0.5)
    scale = max(min(radius / 1e8, _PREFERRED_MAX_SCALE), radius / _MAX_INTEGER)
    return 10.0 ** math.ceil(math.log10(scale))


def _write_coordinates(records: ndarray, xyz: ndarray, header_values: ndarray) -> ndarray:
    """Store the coordinates that fit in int32, and return their (points,) mask."""
    with np.errstate(over="ignore"):
        integers = np.round((xyz - header_values["offsets"]) / header_values["scales"])
    is_storable = (abs(integers) <= _MAX_INTEGER).all(1)
    integers[~is_storable] = 0
    get_integer_coordinates(records)[:] = integers
    return is_storable
