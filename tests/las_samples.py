"""LAS and LAZ files built byte by byte, independently of the code under test."""

import io
import struct
from dataclasses import dataclass, field

import lazrs
import numpy as np

from pointprime.datasets.opening import open_points

STANDARD_SIZES = (20, 28, 26, 34, 57, 63, 30, 36, 38, 59, 67)  # by point format
HEADER_SIZES = (227, 227, 227, 235, 375, 393)  # by minor version
DATA_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
LEGACY_COUNT_OFFSET = 107
COUNT_OFFSET = 247


def make_descriptor(name, dtype, options=0, no_data=0, limits=(0, 0), scaling=(0, 0), elements=1):
    """A 192-byte extra bytes descriptor. With no `dtype`, `options` counts undocumented bytes."""
    data_type = DATA_TYPES.index(dtype) + 1 + 10 * (elements - 1) if dtype else 0
    code = {"u": "Q", "i": "q", "f": "d"}[(dtype or "u")[0]]
    layout = f"<2xBB32s4x{code}16x{code}16x{code}16xd16xd16x32s"
    description = b"a description of 32 characters.."
    return struct.pack(layout, data_type, options, name, no_data, *limits, *scaling, description)


def make_vlr(user_id, record_id, payload, description=b"", is_extended=False):
    layout = "<H16sHQ32s" if is_extended else "<H16sHH32s"
    return struct.pack(layout, 0xAABB, user_id, record_id, len(payload), description) + payload


def make_extra_bytes_vlr(*descriptors, is_extended=False):
    return make_vlr(b"LASF_Spec", 4, b"".join(descriptors), is_extended=is_extended)


def make_records(point_format, count=300, extra_size=0, seed=0):
    """Random point records of shape (count, record length), within a cube of 20 m."""
    generator = np.random.default_rng(seed)
    records = generator.integers(0, 256, (count, STANDARD_SIZES[point_format] + extra_size), "u1")
    records[:, :12] = generator.integers(0, 2000, (count, 3), "i4").view("u1")
    return records


@dataclass
class LasSample:
    """The parts of a file. `chunk_size` compresses it; a list gives chunks of varying size."""

    point_format: int
    records: np.ndarray
    minor_version: int = 4
    chunk_size: int | list[int] | None = None
    vlrs: list[bytes] = field(default_factory=list)
    evlrs: list[bytes] = field(default_factory=list)
    user_bytes: bytes = b""
    padding: bytes = b""
    gap: bytes = b""  # between the points and the waveforms or EVLRs
    waveforms: bytes = b""
    global_encoding: int = 0
    scale: float = 0.01

    def to_bytes(self):
        count, record_length = self.records.shape
        vlrs = list(self.vlrs)
        if self.chunk_size:
            vlrs.insert(0, make_vlr(b"laszip encoded", 22204, self._make_laszip_payload(), b"zip"))
        header_size = HEADER_SIZES[self.minor_version] + len(self.user_bytes)
        stream = io.BytesIO()
        stream.write(b"".join([bytes(HEADER_SIZES[self.minor_version]), self.user_bytes, *vlrs]))
        stream.write(self.padding)
        point_offset = stream.tell()
        self._write_points(stream)
        stream.write(self.gap)
        evlrs = list(self.evlrs)
        if self.waveforms:
            evlrs.append(make_vlr(b"LASF_Spec", 65535, self.waveforms, is_extended=True))
        evlr_offset = stream.tell() if evlrs else 0
        stream.writelines(evlrs)
        waveform_offset = stream.tell() - len(evlrs[-1]) if self.waveforms else 0

        return_numbers = self.records[:, 14] & (7 if self.point_format < 6 else 15)
        by_return = np.bincount(return_numbers, minlength=16)[1:]
        legacy_counts = [count, *by_return[:5]] if self.point_format < 6 else [0] * 6
        xyz = self.records[:, :12].view("<i4") * self.scale + 1000 if count else np.zeros((1, 3))
        format_byte = self.point_format | (0x80 if self.chunk_size else 0)
        header = b"".join(
            [
                struct.pack("<4sHH16s", b"LASF", 7, self.global_encoding, b"a project's GUID"),
                struct.pack("<BB32s32s", 1, self.minor_version, b"Syst\xe8me", b"s" * 32),
                struct.pack("<HHHII", 100, 2015, header_size, point_offset, len(vlrs)),
                struct.pack("<BH6I", format_byte, record_length, *legacy_counts),
                struct.pack("<6d", *[self.scale] * 3, *[1000] * 3),
                np.column_stack([xyz.max(0), xyz.min(0)]).tobytes(),
                struct.pack(
                    "<QQIQ15Q", waveform_offset, evlr_offset, len(evlrs), count, *by_return
                ),
                struct.pack("<ddH", 2.0, 1.0, 0),
            ]
        )
        stream.seek(0)
        stream.write(header[: HEADER_SIZES[self.minor_version]])
        return stream.getvalue()

    def write_file(self, directory, patches=()):
        """Write the file, with each (offset, struct format, value) of `patches` applied."""
        data = bytearray(self.to_bytes())
        for offset, layout, value in patches:
            struct.pack_into(layout, data, offset, value)
        path = directory / ("input.laz" if self.chunk_size else "input.las")
        path.write_bytes(data)
        return path

    def _make_laszip_payload(self):
        extra_size = self.records.shape[1] - STANDARD_SIZES[self.point_format]
        payload = lazrs.LazVlr.new_for_compression(self.point_format, extra_size).record_data()
        chunk_size = 0xFFFFFFFF if isinstance(self.chunk_size, list) else self.chunk_size
        writer_version = b"\3\4\3\0"
        return payload[:4] + writer_version + struct.pack("<II", 0, chunk_size) + payload[16:]

    def _write_points(self, stream):
        if not self.chunk_size:
            stream.write(self.records.tobytes())
            return
        compressor = lazrs.LasZipCompressor(stream, lazrs.LazVlr(self._make_laszip_payload()))
        if isinstance(self.chunk_size, list):
            chunks = np.split(self.records, np.cumsum(self.chunk_size)[:-1])
            compressor.compress_chunks([chunk.tobytes() for chunk in chunks])
        else:
            compressor.compress_many(self.records.tobytes())
        compressor.done()
        stream.seek(0, io.SEEK_END)


def read_cloud(path, *fields):
    """The coordinates, the named fields and the excluded mask of a whole file."""
    chunks = list(open_points(path).read_chunks(fields))
    xyz = np.concatenate([np.empty((0, 3)), *(chunk.xyz for chunk in chunks)])
    values = {name: np.concatenate([chunk.fields[name] for chunk in chunks]) for name in fields}
    masks = [np.zeros(len(c.xyz), bool) if c.excluded is None else c.excluded for c in chunks]
    return xyz, values, np.concatenate([np.empty(0, bool), *masks])


def write_copy(path, columns, unchanged=None):
    target = path.with_stem("copy")
    open_points(path).write_copy(target, columns, unchanged)
    return target


def set_classification(records, point_format, codes):
    """A copy of `records` with these class codes."""
    records = records.copy()
    if point_format < 6:
        records[:, 15] = records[:, 15] & 0xE0 | codes
    else:
        records[:, 16] = codes
    return records
