"""The fields of a LAS point record: those of its point format, and its extra bytes.

Point records are arrays of shape (points, record length) and dtype uint8 throughout.
"""

import struct
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from laspy.point.dims import COMPOSED_FIELDS, POINT_FORMATS_DTYPE
from numpy import ndarray

from pointprime.errors import PointprimeError
from pointprime.io.las_header import EXTRA_BYTES_KEY, LasHeader, Record

MAX_NAME_BYTES = 32
AXES = ("X", "Y", "Z")
_MAX_SIZE = 65535  # bytes of a point record, and of the payload of a VLR
_MAX_BATCH_BYTES = 128 << 20
_DESCRIPTOR = struct.Struct("<2sBB32s4s24s24s24s24s24s32s")
_DATA_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")  # data types 1 to 10
_MAX_DATA_TYPE = 30  # 11 to 30 are the same types in arrays of two and of three
_NO_DATA_BIT, _MIN_BIT, _MAX_BIT, _SCALE_BIT, _OFFSET_BIT = (1 << bit for bit in range(5))
_UNDOCUMENTED_NAME = "ExtraBytes"  # laspy's name for bytes that no descriptor covers


class Descriptor(NamedTuple):
    """One entry of an extra bytes record, with its members as they are stored."""

    reserved: bytes = b""
    data_type: int = 0  # 0 for undocumented bytes, whose count is then in `options`
    options: int = 0
    name: bytes = b""
    unused: bytes = b""
    no_data: bytes = b""
    minimum: bytes = b""
    maximum: bytes = b""
    scale: bytes = b""
    offset: bytes = b""
    description: bytes = b""

    @property
    def dtype(self) -> np.dtype:
        """The stored type. It has a shape unless the field is a documented scalar."""
        if not self.data_type:
            return np.dtype(("u1", (self.options,)))
        dimension, index = divmod(self.data_type - 1, len(_DATA_TYPES))
        return np.dtype((f"<{_DATA_TYPES[index]}", (dimension + 1,) if dimension else ()))

    def get_scaling(self) -> tuple[float, float] | None:
        """Return the scale and offset of a scalar field, or None if it has neither."""
        if not self.options & (_SCALE_BIT | _OFFSET_BIT):
            return None
        scale = struct.unpack_from("<d", self.scale)[0] if self.options & _SCALE_BIT else 1.0
        offset = struct.unpack_from("<d", self.offset)[0] if self.options & _OFFSET_BIT else 0.0
        return scale, offset

    def get_no_data(self) -> float | None:
        """Return the stored value that means no data in a scalar field, if there is one."""
        return self._unpack_value(self.no_data) if self.options & _NO_DATA_BIT else None

    def extend_range(self, stored: ndarray) -> "Descriptor":
        """Return a descriptor whose declared minimum and maximum, if any, include `stored`."""
        changes = {}
        if self.options & _MIN_BIT and stored.min() < self._unpack_value(self.minimum):
            changes["minimum"] = stored.min().astype(self._wide_type).tobytes()
        if self.options & _MAX_BIT and stored.max() > self._unpack_value(self.maximum):
            changes["maximum"] = stored.max().astype(self._wide_type).tobytes()
        return self._replace(**changes)

    def to_bytes(self) -> bytes:
        return _DESCRIPTOR.pack(*self)

    @property
    def _wide_type(self) -> str:
        return f"<{self.dtype.kind}8"

    def _unpack_value(self, data: bytes) -> float:
        return np.frombuffer(data, self._wide_type, 1).item()


class Field(NamedTuple):
    """The position and encoding of one scalar in a point record."""

    offset: int  # in bytes
    dtype: np.dtype
    bit_mask: int = 0  # of a field that shares its byte with others
    scaling: tuple[float, float] | None = None  # scale and offset
    no_data: float | None = None  # as it is stored

    def get_view(self, records: ndarray) -> ndarray:
        """Return the field's bytes as a writable (points,) array of its dtype."""
        return records[:, self.offset : self.offset + self.dtype.itemsize].view(self.dtype)[:, 0]

    def read_values(self, records: ndarray) -> ndarray:
        """Return a copy of the field's values, scaled, with NaN for its no-data value."""
        stored = self.get_view(records)
        if self.bit_mask:
            return (stored & self.bit_mask) // self._lowest_bit
        return self._decode_values(stored.copy())

    def write_values(self, records: ndarray, values: ndarray, mask: ndarray | bool = True) -> None:
        """Store `values` in the records where `mask` is true. Check them with `can_store`."""
        view = self.get_view(records)
        stored = self.encode_values(values)
        if self.bit_mask:
            stored = view & (0xFF ^ self.bit_mask) | stored * self._lowest_bit
        np.copyto(view, stored, where=mask)

    def encode_values(self, values: ndarray) -> ndarray:
        """Return `values` as they are stored, before any bit shift."""
        with np.errstate(all="ignore"):
            if self.scaling:
                scale, offset = self.scaling
                values = (values.astype(np.float64) - offset) / scale
                values = values if self.dtype.kind == "f" else np.round(values)
            return values.astype(self.dtype, copy=False)

    def can_store(self, values: ndarray) -> bool:
        """Return whether every one of `values` would be read back exactly."""
        stored = self.encode_values(values)
        if self.bit_mask:
            stored = stored & self.bit_mask // self._lowest_bit
        return np.array_equal(self._decode_values(stored), values, equal_nan=True)

    @property
    def _lowest_bit(self) -> int:
        return self.bit_mask & -self.bit_mask

    def _decode_values(self, stored: ndarray) -> ndarray:
        values = stored
        with np.errstate(all="ignore"):
            if self.scaling:
                scale, offset = self.scaling
                values = stored.astype(np.float64) * scale + offset
            if self.no_data is not None:
                values = np.where(stored == self.no_data, np.nan, values)
        return values


class PointLayout:
    """The fields of point format `format_id`, followed by those of `descriptors`.

    Attributes:
        fields: Every scalar field by name, the integer coordinates X, Y and Z included.
        descriptors: The extra fields by name, in order. Each has a unique name and UTF-8 text.
        names: Every name in use, those of arrays and packed bytes included.
        standard_size: The bytes of a point record that the point format defines.
        record_length: The bytes of a whole point record.
    """

    def __init__(self, format_id: int, descriptors: Sequence[Descriptor] = ()) -> None:
        self.format_id = format_id
        standard_dtype = POINT_FORMATS_DTYPE[format_id]
        self.fields: dict[str, Field] = {}
        for name, (dtype, offset) in standard_dtype.fields.items():
            for bit_name, bit_mask in COMPOSED_FIELDS[format_id].get(name, [(name, 0)]):
                self.fields[bit_name] = Field(offset, dtype.newbyteorder("<"), bit_mask)
        self.names = {*standard_dtype.names, *self.fields}
        self.standard_size: int = standard_dtype.itemsize
        self.record_length = self.standard_size
        self.descriptors: dict[str, Descriptor] = {}
        stated_names = {_decode_text(descriptor.name) for descriptor in descriptors}
        for descriptor in descriptors:
            name = _decode_text(descriptor.name)
            if not name or name in self.names:
                name = get_unique_name(name or _UNDOCUMENTED_NAME, self.names | stated_names)
            self._append_field(name, descriptor)

    @property
    def max_batch_size(self) -> int:
        """The most points to hold at a time, so that long records take bounded memory."""
        return _MAX_BATCH_BYTES // self.record_length

    def add_fields(self, dtypes: Mapping[str, np.dtype], format_id: int) -> "PointLayout":
        """Return a layout of point format `format_id` with further extra fields of `dtypes`."""
        added = [
            Descriptor(data_type=_get_data_type(dtype), name=name.encode())
            for name, dtype in dtypes.items()
        ]
        return PointLayout(format_id, [*self.descriptors.values(), *added])

    def to_record(self, path: Path) -> Record:
        """Return one VLR that describes every extra byte. An error names the input, `path`."""
        payload = b"".join(descriptor.to_bytes() for descriptor in self.descriptors.values())
        if max(len(payload), self.record_length) > _MAX_SIZE:
            raise PointprimeError(
                f"{path}: its copy would have {len(self.descriptors):,} extra fields in points of "
                f"{self.record_length:,} bytes. LAS allows {_MAX_SIZE // _DESCRIPTOR.size} fields "
                f"and {_MAX_SIZE:,} bytes. Remove some of its fields."
            )
        return Record(*EXTRA_BYTES_KEY, b"Extra bytes", payload)

    def is_described_by(self, payload: bytes) -> bool:
        """Return whether an extra bytes record fits in the points, and repeats no name."""
        descriptors = _parse_descriptors(payload)
        names = [_decode_text(descriptor.name) for descriptor in descriptors]
        standard_names = self.names - self.descriptors.keys()
        return (
            len(set(names) - standard_names) == len(payload) // _DESCRIPTOR.size
            and _get_total_size(descriptors) <= self.record_length - self.standard_size
        )

    def _append_field(self, name: str, descriptor: Descriptor) -> None:
        if not descriptor.dtype.shape:
            self.fields[name] = Field(
                self.record_length,
                descriptor.dtype,
                scaling=descriptor.get_scaling(),
                no_data=descriptor.get_no_data(),
            )
        self.names.add(name)
        self.descriptors[name] = descriptor._replace(
            name=_replace_text(descriptor.name, name),
            description=_replace_text(descriptor.description, _decode_text(descriptor.description)),
        )
        self.record_length += descriptor.dtype.itemsize


def read_layout(header: LasHeader) -> PointLayout:
    """Return the layout of a file's point records, however its extra bytes are described."""
    if header.format_id not in POINT_FORMATS_DTYPE:
        raise header.make_damage_error(f"its point format is {header.format_id}, not 0 to 10")
    extra_size = header.record_length - POINT_FORMATS_DTYPE[header.format_id].itemsize
    if extra_size < 0:
        raise header.make_damage_error(
            f"its points have {header.record_length} bytes, "
            f"too few for point format {header.format_id}"
        )
    records = [_parse_descriptors(payload) for payload in header.get_payloads(EXTRA_BYTES_KEY)]
    # Programs that add a field write a second record, with that field alone or with all of them.
    concatenated = list(chain.from_iterable(records))
    exact = (record for record in (concatenated, *records) if _get_total_size(record) == extra_size)
    descriptors: list[Descriptor] = []
    for descriptor in next(exact, concatenated):
        if descriptor.dtype.itemsize > extra_size:
            break
        extra_size -= descriptor.dtype.itemsize
        if descriptor.data_type:
            descriptors.append(descriptor)
        else:
            descriptors.extend(_describe_undocumented_bytes(descriptor, descriptor.options))
    remainder = Descriptor(name=_UNDOCUMENTED_NAME.encode())
    descriptors.extend(_describe_undocumented_bytes(remainder, extra_size))
    return PointLayout(header.format_id, descriptors)


def is_valid_name(name: str) -> bool:
    """Return whether a descriptor can hold `name` as it is."""
    return name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES


def get_unique_name(name: str, used_names: Collection[str]) -> str:
    """Return the first of `name`, `name_2`, ... that is unused in any case, within 32 bytes."""
    used = {used_name.casefold() for used_name in used_names}
    suffixes = chain([""], (f"_{number}" for number in count(2)))
    candidates = (
        _truncate_text(name, MAX_NAME_BYTES - len(suffix)) + suffix for suffix in suffixes
    )
    return next(candidate for candidate in candidates if candidate.casefold() not in used)


def _parse_descriptors(payload: bytes) -> list[Descriptor]:
    """Parse up to the first reserved data type, after which no field's offset is known."""
    descriptors = []
    for start in range(0, len(payload) - _DESCRIPTOR.size + 1, _DESCRIPTOR.size):
        descriptor = Descriptor(*_DESCRIPTOR.unpack_from(payload, start))
        if descriptor.data_type > _MAX_DATA_TYPE:
            break
        descriptors.append(descriptor)
    return descriptors


def _describe_undocumented_bytes(template: Descriptor, size: int) -> Iterator[Descriptor]:
    """Split `size` into counts with no scale or offset bit: laspy reads the count as options."""
    while size:
        part = min(size, 7) if size < 32 else min(size, 255) & ~(_SCALE_BIT | _OFFSET_BIT)
        yield template._replace(options=part)
        size -= part


def _get_total_size(descriptors: Iterable[Descriptor]) -> int:
    return sum(descriptor.dtype.itemsize for descriptor in descriptors)


def _get_data_type(dtype: np.dtype) -> int:
    """Return the smallest data type that holds `dtype`. LAS has no bool and no float16."""
    dtype = np.promote_types(dtype, {"b": "u1", "f": "f4"}.get(dtype.kind, dtype))
    return _DATA_TYPES.index(f"{dtype.kind}{min(dtype.itemsize, 8)}") + 1


def _decode_text(data: bytes) -> str:
    return _truncate_text(data.partition(b"\0")[0].decode(errors="backslashreplace"))


def _replace_text(data: bytes, text: str) -> bytes:
    """Return `data` itself if it already holds `text`, so that any bytes after the NUL stay."""
    return data if data.partition(b"\0")[0] == text.encode() else text.encode()


def _truncate_text(text: str, byte_count: int = MAX_NAME_BYTES) -> str:
    return text.encode()[:byte_count].decode(errors="ignore")
