"""The header of a PLY file, which is parsed here so that a copy can keep its bytes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointprime.errors import PointprimeError
from pointprime.io.field_names import make_unique_names

_MAX_HEADER_SIZE = 1 << 20  # bytes
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_STANDARD_TYPES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
}
_TYPES = {
    **_STANDARD_TYPES,
    **{np.dtype(code).name: code for code in (*_STANDARD_TYPES.values(), "i8", "u8")},
}
_TYPE_NAMES = {code: name for name, code in _STANDARD_TYPES.items()}


class Property(NamedTuple):
    name: str  # unique within its element
    dtype: np.dtype  # of the value, or of each item of a list
    length_dtype: np.dtype | None  # None for a scalar
    line: int  # index into `PlyHeader.lines`


@dataclass
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def scalar_names(self) -> list[str]:
        return [item.name for item in self.properties if item.length_dtype is None]

    @property
    def list_names(self) -> list[str]:
        return [item.name for item in self.properties if item.length_dtype is not None]

    @property
    def min_row_size(self) -> int:
        """The bytes of a binary row whose lists are empty."""
        return sum(
            (item.dtype if item.length_dtype is None else item.length_dtype).itemsize
            for item in self.properties
        )


@dataclass
class PlyHeader:
    lines: list[bytes]  # with their endings
    is_text: bool
    byte_order: str
    elements: list[Element]

    @property
    def size(self) -> int:
        """The header's length in bytes."""
        return sum(map(len, self.lines))

    def get_supported_dtype(self, dtype: np.dtype) -> np.dtype:
        """Return the standard PLY type that holds `dtype`, in this file's byte order."""
        code = "u1" if dtype.kind == "b" else dtype.str[1:]
        return np.dtype(self.byte_order + (code if code in _TYPE_NAMES else "f8"))

    def to_bytes(self, element: Element, dtypes: Mapping[str, np.dtype]) -> bytes:
        """Return the header with the properties in `dtypes` retyped in, or added to, `element`."""
        lines = list(self.lines)
        properties = {item.name: item for item in element.properties}
        last_line = element.properties[-1].line
        ending = lines[last_line].removeprefix(lines[last_line].rstrip(b"\r\n"))
        added_lines = []
        for name, dtype in dtypes.items():
            if name in properties and properties[name].dtype == dtype:
                continue
            prefix = f"property {_TYPE_NAMES[dtype.str[1:]]} ".encode()
            if name in properties:
                line = properties[name].line
                lines[line] = prefix + lines[line].split(None, 2)[2]
            else:
                added_lines.append(prefix + name.encode() + ending)
        return b"".join([*lines[: last_line + 1], *added_lines, *lines[last_line + 1 :]])


def _read_header_lines(path: Path) -> list[bytes]:
    with path.open("rb") as stream:
        data = stream.read(1 << 12)
        if b"end_header" not in data[:-80]:
            data += stream.read(_MAX_HEADER_SIZE)
    if not (magic := re.match(rb"(?:\xef\xbb\xbf)?ply[ \t]*(\r?)", data, re.IGNORECASE)):
        raise PointprimeError(f"{path}: is not a PLY file: it does not begin with 'ply'.")
    # After a header with CR line endings, an LF is the first byte of the binary data.
    uses_cr = magic[1] and data[magic.end() : magic.end() + 1] != b"\n"
    ending = rb"\r" if uses_cr else rb"(?:\r?\n|\Z)"
    if not (end := re.search(rb"[\r\n][ \t]{0,9}end_header[ \t]*" + ending, data)):
        raise PointprimeError(f"{path}: is truncated: its header has no end_header line.")
    return data[: end.end()].splitlines(keepends=True)


def read_ply_header(path: Path) -> PlyHeader:
    """Parse the header. Comments may be in any encoding, and property names may repeat."""
    lines = _read_header_lines(path)
    encoding = ""
    elements: list[Element] = []

    def get_dtype(type_name: str) -> np.dtype:
        return np.dtype(_BYTE_ORDERS[encoding] + _TYPES[type_name])

    for index, line in enumerate(lines[1:-1], 1):
        match line.decode("utf-8", "replace").split():
            case [] | ["comment" | "obj_info", *_]:
                pass
            case ["format", name, _] if name in _BYTE_ORDERS and not encoding:
                encoding = name
            case ["element", name, count] if encoding and re.fullmatch(r"[0-9]{1,18}", count):
                elements.append(Element(name, int(count)))
            case ["property", "list", length_type, item_type, name] if (
                elements and item_type in _TYPES and _TYPES.get(length_type, "f")[0] != "f"
            ):
                dtypes = get_dtype(item_type), get_dtype(length_type)
                elements[-1].properties.append(Property(name, *dtypes, index))
            case ["property", type_name, *words] if elements and words and type_name in _TYPES:
                name = " ".join(words)
                elements[-1].properties.append(Property(name, get_dtype(type_name), None, index))
            case words:
                raise PointprimeError(
                    f"{path}, line {index + 1}: {' '.join(words)[:80]!r} is not valid at this "
                    "position in a PLY header. Correct the line, or export the file again."
                )
    for element in elements:
        names = make_unique_names(item.name for item in element.properties)
        element.properties = [
            item._replace(name=name) for item, name in zip(element.properties, names)
        ]
    return PlyHeader(lines, encoding == "ascii", _BYTE_ORDERS.get(encoding, "="), elements)
