"""The header of a PCD file, which is parsed here so that a copy can keep its other lines."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointprime.errors import PointprimeError
from pointprime.io.field_names import SKIPPED_COLUMN, make_unique_names

_MAX_LINE_COUNT = 1000
_MAX_LINE_LENGTH = 1 << 16  # bytes
_MAX_VALUES_PER_POINT = 1 << 15
_SIZES = {"F": ("4", "8"), "U": ("1", "2", "4", "8"), "I": ("1", "2", "4", "8")}
_ENCODINGS = {
    "ascii": "ascii",
    "binary": "binary",
    "binary_compressed": "binary_compressed",
    "binaryscompressed": "binary_compressed",  # written by old versions of pypcd
}


class PcdField(NamedTuple):
    name: str  # unique within the file
    stored_name: str
    dtype: np.dtype
    value_count: int  # per point; ROS writes padding with a count of 0

    @property
    def is_padding(self) -> bool:
        return self.stored_name == SKIPPED_COLUMN

    @property
    def size(self) -> int:
        """The bytes per point."""
        return self.dtype.itemsize * self.value_count


@dataclass(frozen=True)
class PcdHeader:
    lines: list[bytes]  # with their endings
    fields: list[PcdField]
    point_count: int
    encoding: str

    @property
    def size(self) -> int:
        """The header's length in bytes."""
        return sum(map(len, self.lines))

    def update_fields(self, dtypes: Mapping[str, np.dtype]) -> list[PcdField]:
        """Return the fields, with those in `dtypes` retyped or appended."""
        fields = {field.name: field for field in self.fields}
        for name, dtype in dtypes.items():
            stored_name = fields[name].stored_name if name in fields else name
            code = {"b1": "u1", "f2": "f4"}.get(dtype.str[1:], dtype.str[1:])
            fields[name] = PcdField(name, stored_name, np.dtype(f"<{code}"), 1)
        return list(fields.values())

    def to_bytes(self, fields: list[PcdField]) -> bytes:
        """Return the header with its FIELDS, SIZE, TYPE and COUNT lines describing `fields`."""
        if fields == self.fields:
            return b"".join(self.lines)
        entries = {
            "FIELDS": [field.stored_name for field in fields],
            "SIZE": [str(field.dtype.itemsize) for field in fields],
            "TYPE": [field.dtype.kind.upper() for field in fields],
            "COUNT": [str(field.value_count) for field in fields],
        }
        lines = []
        for line in self.lines:
            key, _ = _split_line(line)
            if key == "FIELDS":
                ending = "\r\n" if line.endswith(b"\r\n") else "\n"
                text = "".join(" ".join([key, *words]) + ending for key, words in entries.items())
                lines.append(text.encode("utf-8", "surrogateescape"))
            elif key not in entries:
                lines.append(line)
        return b"".join(lines)


def _split_line(line: bytes) -> tuple[str, list[str]]:
    key, *words = line.decode("utf-8-sig", "surrogateescape").split() or [""]
    return "FIELDS" if key.upper() == "COLUMNS" else key.upper(), words


def read_pcd_header(path: Path) -> PcdHeader:
    """Parse the header. Entries that versions before 0.7 omit get PCL's defaults."""

    def make_error(problem: str) -> PointprimeError:
        return PointprimeError(
            f"{path}: is truncated, damaged or not a PCD file: {problem}. Copy or export it again."
        )

    def parse_integer(key: str, words: list[str]) -> int:
        if len(words) != 1 or not re.fullmatch(r"[0-9]{1,18}", words[0]):
            raise make_error(f"{key} has {' '.join(words)[:40]!r} where an integer is expected")
        return int(words[0])

    lines = []
    entries: dict[str, list[str]] = {}
    with path.open("rb") as stream:
        for line in islice(iter(lambda: stream.readline(_MAX_LINE_LENGTH), b""), _MAX_LINE_COUNT):
            key, words = _split_line(line)
            if key in entries and key in ("FIELDS", "SIZE", "TYPE", "COUNT", "POINTS"):
                raise make_error(f"its header has two {key} lines")
            lines.append(line)
            entries[key] = words
            if key == "DATA":
                break
    for key in ("DATA", "FIELDS"):
        if not entries.get(key):
            raise make_error(f"its header has no {key} line")
    if not (encoding := _ENCODINGS.get(entries["DATA"][0].lower())):
        raise make_error(f"DATA is {entries['DATA'][0][:40]!r}, not ascii, binary or compressed")

    if "POINTS" in entries:
        point_count = parse_integer("POINTS", entries["POINTS"])
    else:
        width = parse_integer("WIDTH", entries.get("WIDTH", []))
        point_count = width * parse_integer("HEIGHT", entries.get("HEIGHT", ["1"]))

    stored_names = entries["FIELDS"]
    for key, default in (("TYPE", "F"), ("SIZE", "4"), ("COUNT", "1")):
        words = entries.setdefault(key, [default] * len(stored_names))
        if len(words) != len(stored_names):
            raise make_error(f"FIELDS has {len(stored_names)} entries, and {key} has {len(words)}")
    fields = []
    for index, name in enumerate(make_unique_names(stored_names)):
        kind = entries["TYPE"][index].upper()
        size = entries["SIZE"][index]
        if size not in _SIZES.get(kind, ()):
            raise make_error(f"the field {name[:40]!r} has TYPE {kind[:9]!r} and SIZE {size[:9]!r}")
        value_count = parse_integer("COUNT", [entries["COUNT"][index]])
        dtype = np.dtype(f"<{kind.lower()}{size}")
        fields.append(PcdField(name, stored_names[index], dtype, value_count))
    if sum(field.value_count for field in fields) > _MAX_VALUES_PER_POINT:
        raise make_error(f"COUNT gives a point over {_MAX_VALUES_PER_POINT:,} values")
    return PcdHeader(lines, fields, point_count, encoding)
