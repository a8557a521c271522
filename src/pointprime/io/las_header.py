"""The public header block, VLRs and EVLRs of a LAS file, kept as the bytes that were read."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.errors import PointprimeError

HEADER_DTYPE = np.dtype(
    [
        ("signature", "S4"),
        ("file_source_id", "<u2"),
        ("global_encoding", "<u2"),
        ("project_id", "V16"),
        ("major_version", "u1"),
        ("minor_version", "u1"),
        ("system_identifier", "S32"),
        ("generating_software", "S32"),
        ("creation_day", "<u2"),
        ("creation_year", "<u2"),
        ("header_size", "<u2"),
        ("point_offset", "<u4"),
        ("vlr_count", "<u4"),
        ("point_format", "u1"),
        ("record_length", "<u2"),
        ("legacy_count", "<u4"),
        ("legacy_counts_by_return", "<u4", 5),
        ("scales", "<f8", 3),
        ("offsets", "<f8", 3),
        ("bounds", "<f8", (3, 2)),  # the maximum, then the minimum, of each axis
        ("waveform_offset", "<u8"),  # since LAS 1.3
        ("evlr_offset", "<u8"),  # this and the rest since LAS 1.4
        ("evlr_count", "<u4"),
        ("point_count", "<u8"),
        ("counts_by_return", "<u8", 15),
    ]
)
_HEADER_SIZES = (227, 227, 227, 235, 375, 375)  # bytes of HEADER_DTYPE, by minor version

EXTERNAL_WAVEFORM_BIT = 0x04  # of global_encoding
WKT_BIT = 0x10
COMPRESSION_BITS = 0xC0  # of point_format

type RecordKey = tuple[bytes, int]  # user id and record id
COPC_USER_ID = b"copc"
EXTRA_BYTES_KEY = (b"LASF_Spec", 4)
LASZIP_KEY = (b"laszip encoded", 22204)
WKT_KEY = (b"LASF_Projection", 2112)
GEO_KEYS_KEY = (b"LASF_Projection", 34735)
GEO_DOUBLES_KEY = (b"LASF_Projection", 34736)

# Other EVLRs stay on disk: a waveform record can be larger than memory.
_LOADED_EVLR_KEYS = (EXTRA_BYTES_KEY, WKT_KEY, GEO_KEYS_KEY, GEO_DOUBLES_KEY)
_MAX_LOADED_EVLR_SIZE = 1 << 20
_WAVEFORM_RECORD_ID = 65535
_VLR_HEADER = struct.Struct("<H16sHH32s")
_EVLR_HEADER = struct.Struct("<H16sHQ32s")


class Record(NamedTuple):
    """A VLR or EVLR. Its text fields are not decoded, so any encoding survives a copy."""

    user_id: bytes
    record_id: int
    description: bytes
    payload: bytes
    reserved: int = 0
    byte_range: range = range(0)  # in the file that it was read from, with its header

    @property
    def key(self) -> RecordKey:
        return self.user_id.partition(b"\0")[0], self.record_id

    def to_bytes(self) -> bytes:
        """Serialize the record as a VLR."""
        values = self.reserved, self.user_id, self.record_id, len(self.payload), self.description
        return _VLR_HEADER.pack(*values) + self.payload


@dataclass(frozen=True)
class LasHeader:
    """Everything in a LAS file but its point data."""

    path: Path
    file_size: int
    values: ndarray  # 0-d, of HEADER_DTYPE; zero in the fields that the file's version lacks
    user_bytes: bytes  # the rest of the header block
    vlrs: list[Record]
    padding: range  # the bytes between the last VLR and the point data
    point_range: range  # from the first point to the waveforms, the EVLRs or the end of the file
    evlrs: list[Record]

    @property
    def format_id(self) -> int:
        return int(self.values["point_format"]) & ~COMPRESSION_BITS

    @property
    def is_compressed(self) -> bool:
        return bool(self.values["point_format"] & COMPRESSION_BITS)

    @property
    def record_length(self) -> int:
        return int(self.values["record_length"])

    @property
    def declared_counts(self) -> set[int]:
        """The legacy and 64-bit point counts that are not zero."""
        return {int(self.values["legacy_count"]), int(self.values["point_count"])} - {0}

    def declares_count(self, count: int) -> bool:
        """Return whether every reader would take the header to say `count` points."""
        return self.declared_counts <= {count} and self._primary_count == count

    def describe_counts(self) -> str:
        """Return the header's point count for a message, or both of them if they differ."""
        counts = sorted(self.declared_counts | {self._primary_count})
        return " or ".join(f"{count:,}" for count in counts)

    @property
    def _primary_count(self) -> int:
        return int(
            self.values["legacy_count" if self.values["minor_version"] < 4 else "point_count"]
        )

    def get_payloads(self, key: RecordKey) -> list[bytes]:
        """Return the payloads of the VLRs and EVLRs with this key, in file order."""
        return [record.payload for record in (*self.vlrs, *self.evlrs) if record.key == key]

    def make_damage_error(self, cause: str) -> PointprimeError:
        """Return the error for an inconsistent file. `cause` is a clause with no full stop."""
        return _make_damage_error(self.path, cause)

    def make_count_error(self, stored: str) -> PointprimeError:
        """Return the error for point data that the header miscounts. `stored` says what it is."""
        declared = self.describe_counts()
        return self.make_damage_error(f"its header promises {declared} points, but {stored}")


def read_header(path: Path) -> LasHeader:
    """Read the header, VLRs and EVLRs, and check every offset and length against the file."""
    file_size = path.stat().st_size
    with path.open("rb") as stream:
        values = _read_header_values(path, stream)
        header_size = int(values["header_size"])
        point_offset = int(values["point_offset"])
        if not header_size <= point_offset <= file_size:
            raise _make_damage_error(
                path, f"its points start at byte {point_offset:,} of {file_size:,}"
            )
        user_bytes = stream.read(header_size - stream.tell())
        vlrs = _read_vlrs(path, stream, values)
        padding = range(stream.tell(), point_offset)
        evlrs = _read_evlrs(path, stream, values, file_size)
        point_end = evlrs[0].byte_range.start if evlrs else file_size
        waveform_offset = int(values["waveform_offset"])
        if point_offset <= waveform_offset < point_end and _has_waveforms(stream, waveform_offset):
            point_end = waveform_offset
    point_range = range(point_offset, point_end)
    return LasHeader(path, file_size, values, user_bytes, vlrs, padding, point_range, evlrs)


def serialize_header(values: ndarray, vlrs: list[Record], user_bytes: bytes = b"") -> bytes:
    """Return the header block and the VLRs as they are stored."""
    known_size = int(values["header_size"]) - len(user_bytes)
    return b"".join([values.tobytes()[:known_size], user_bytes, *(vlr.to_bytes() for vlr in vlrs)])


def _read_header_values(path: Path, stream: BinaryIO) -> ndarray:
    """Read the fields that the file's version defines, and leave `stream` after them."""
    data = stream.read(HEADER_DTYPE.itemsize)
    if not data.startswith(b"LASF"):
        raise PointprimeError(f"{path}: is not a LAS or LAZ file: it does not begin with 'LASF'.")
    if len(data) < _HEADER_SIZES[0]:
        raise _make_damage_error(path, "it ends inside its header")
    values = _parse_header_values(data)
    minor_version = int(values["minor_version"])
    version = f"{values['major_version']}.{minor_version}"
    if values["major_version"] != 1 or minor_version >= len(_HEADER_SIZES):
        raise PointprimeError(
            f"{path}: states LAS version {version}, and only 1.0 to 1.5 are read. "
            "Export it again as LAS 1.4."
        )
    known_size = _HEADER_SIZES[minor_version]
    if minor_version == 3 and values["header_size"] < known_size:
        known_size = _HEADER_SIZES[2]  # some LAS 1.3 writers omit waveform_offset
    if values["header_size"] < known_size:
        raise _make_damage_error(
            path, f"its header has {values['header_size']} bytes, too few for LAS {version}"
        )
    with np.errstate(all="ignore"):
        extremes = abs(values["scales"]) * 2**31 + abs(values["offsets"])
    if not (np.isfinite(extremes).all() and values["scales"].all()):
        raise _make_damage_error(
            path,
            f"its scales {values['scales'].tolist()} and offsets {values['offsets'].tolist()} "
            "give no coordinates",
        )
    stream.seek(known_size)
    return _parse_header_values(data[:known_size])


def _parse_header_values(data: bytes) -> ndarray:
    return np.frombuffer(data.ljust(HEADER_DTYPE.itemsize, b"\0"), HEADER_DTYPE).reshape(())


def _read_vlrs(path: Path, stream: BinaryIO, values: ndarray) -> list[Record]:
    """Read up to the point data. Writers often overstate the count, or the last VLR's length."""
    end = int(values["point_offset"])
    vlr_count = int(values["vlr_count"])
    vlrs: list[Record] = []
    while len(vlrs) < vlr_count and stream.tell() + _VLR_HEADER.size <= end:
        start = stream.tell()
        reserved, user_id, record_id, size, description = _VLR_HEADER.unpack(
            stream.read(_VLR_HEADER.size)
        )
        available = end - stream.tell()
        if size > available and len(vlrs) + 1 < vlr_count:
            raise _make_damage_error(path, f"its VLR at byte {start:,} overlaps the points")
        payload = stream.read(min(size, available))
        byte_range = range(start, stream.tell())
        vlrs.append(Record(user_id, record_id, description, payload, reserved, byte_range))
    return vlrs


def _read_evlrs(path: Path, stream: BinaryIO, values: ndarray, file_size: int) -> list[Record]:
    start = int(values["evlr_offset"])
    evlr_count = int(values["evlr_count"])
    evlrs = []
    for index in range(evlr_count):
        cause = f"its EVLR {index + 1:,} of {evlr_count:,} is not between the points and the end"
        if not int(values["point_offset"]) <= start <= file_size - _EVLR_HEADER.size:
            raise _make_damage_error(path, cause)
        stream.seek(start)
        reserved, user_id, record_id, size, description = _EVLR_HEADER.unpack(
            stream.read(_EVLR_HEADER.size)
        )
        end = stream.tell() + size
        if end > file_size:
            raise _make_damage_error(path, cause)
        record = Record(user_id, record_id, description, b"", reserved, range(start, end))
        if record.key in _LOADED_EVLR_KEYS:
            record = record._replace(payload=stream.read(min(size, _MAX_LOADED_EVLR_SIZE)))
        evlrs.append(record)
        start = end
    return evlrs


def _has_waveforms(stream: BinaryIO, offset: int) -> bool:
    """Check the record id at `offset`: programs that drop the waveforms leave it in the header."""
    stream.seek(offset)
    record_header = stream.read(_EVLR_HEADER.size).ljust(_EVLR_HEADER.size, b"\0")
    return _EVLR_HEADER.unpack(record_header)[2] == _WAVEFORM_RECORD_ID


def _make_damage_error(path: Path, cause: str) -> PointprimeError:
    return PointprimeError(
        f"{path}: {cause}. The file is truncated or damaged; copy or export it again."
    )
