"""The LASzip VLR, which says how the points of a LAZ file are compressed."""

import struct
from typing import NamedTuple

import lazrs

from pointprime.errors import PointprimeError
from pointprime.io.las_fields import PointLayout
from pointprime.io.las_header import LASZIP_KEY, LasHeader, Record

MAX_CHUNK_SIZE = 0xFFFFFFFE  # the next value, like 0, means that chunks vary in size
_SETTINGS = struct.Struct("<HH4sIIqqH")
_ITEM = struct.Struct("<HHH")  # type, size and version
_UNCHUNKED, _POINTWISE, _LAYERED = range(1, 4)  # compressors
_ITEM_VERSIONS = {_POINTWISE: (1, 2), _LAYERED: (3, 4)}
_LAYER_COUNTS = {10: 9, 11: 1, 12: 2, 13: 1}  # by item type; extra bytes have one layer each


class LaszipSettings(NamedTuple):
    """The payload of the LASzip VLR."""

    compressor: int
    coder: int
    version: bytes
    options: int
    chunk_size: int  # in points
    special_evlr_count: int  # EVLRs that the header does not list, such as a spatial index
    special_evlr_offset: int
    items: list[tuple[int, int, int]]

    @property
    def has_fixed_chunks(self) -> bool:
        return 0 < self.chunk_size <= MAX_CHUNK_SIZE

    @property
    def layer_count(self) -> int:
        """The layers in each chunk. Point formats 0 to 5 are compressed pointwise, with none."""
        if self.compressor != _LAYERED:
            return 0
        return sum(_LAYER_COUNTS.get(item_type, size) for item_type, size, _ in self.items)

    @classmethod
    def from_bytes(cls, payload: bytes) -> "LaszipSettings":
        *values, item_count = _SETTINGS.unpack_from(payload)
        items = payload[_SETTINGS.size :][: item_count * _ITEM.size]
        return cls._make([*values, list(_ITEM.iter_unpack(items))])

    @classmethod
    def from_layout(cls, layout: PointLayout) -> "LaszipSettings":
        """Return lazrs's default settings for points of `layout`."""
        extra_size = layout.record_length - layout.standard_size
        vlr = lazrs.LazVlr.new_for_compression(layout.format_id, extra_size)
        return cls.from_bytes(vlr.record_data())

    def adapt_to_layout(self, layout: PointLayout) -> "LaszipSettings":
        """Return these settings for points of `layout`, with fixed chunks of bounded size."""
        default = self.from_layout(layout)
        versions = {item_type: version for item_type, _, version in self.items}
        point_version = self.items[0][2]
        items = [
            (item_type, size, versions.get(item_type, point_version))
            for item_type, size, _ in default.items
        ]
        max_chunk_size = layout.max_batch_size
        if 0 < self.chunk_size <= max_chunk_size:
            return self._replace(items=items)
        return self._replace(items=items, chunk_size=min(default.chunk_size, max_chunk_size))

    def to_record(self) -> Record:
        return Record(*LASZIP_KEY, b"LASzip settings", self.to_bytes())

    def to_bytes(self) -> bytes:
        items = (_ITEM.pack(*item) for item in self.items)
        return b"".join([_SETTINGS.pack(*self[:-1], len(self.items)), *items])


def read_laszip_settings(header: LasHeader, layout: PointLayout) -> LaszipSettings:
    """Return the settings of a compressed file, if lazrs can decode `layout` with them."""
    payloads = header.get_payloads(LASZIP_KEY)
    if not payloads or len(payloads[0]) < _SETTINGS.size:
        raise header.make_damage_error("its points are compressed, but it has no LASzip VLR")
    settings = LaszipSettings.from_bytes(payloads[0])
    if settings.compressor == _UNCHUNKED:
        raise PointprimeError(
            f"{header.path}: is an early kind of LAZ, without chunks, which lazrs cannot decode. "
            "Convert it with LASzip: laszip -i OLD.laz -o NEW.las"
        )
    expected = LaszipSettings.from_layout(layout)
    if (
        settings.compressor != expected.compressor
        or [item[:2] for item in settings.items] != [item[:2] for item in expected.items]
        or any(item[2] not in _ITEM_VERSIONS[settings.compressor] for item in settings.items)
    ):
        raise header.make_damage_error(
            f"its LASzip VLR does not describe point format {layout.format_id} "
            f"with {layout.record_length} bytes a point"
        )
    return settings
