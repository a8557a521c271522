"""The rows of a binary PLY element. Lists are kept as their raw bytes, with the length prefix."""

from collections.abc import Mapping
from typing import BinaryIO

import numpy as np
from numpy import ndarray

from pointprime.io.columns import pack_records, unpack_records
from pointprime.io.ply_header import Element


def _measure_row(data: memoryview, offset: int, element: Element) -> list[int]:
    """Return the size in bytes of each property of the row at `offset`."""
    sizes = []
    for item in element.properties:
        size = item.dtype.itemsize
        if item.length_dtype is not None:
            prefix = data[offset : offset + item.length_dtype.itemsize]
            is_little_endian = item.length_dtype.str[0] == "<"
            length = int.from_bytes(prefix, "little" if is_little_endian else "big")
            size = item.length_dtype.itemsize + length * size
        sizes.append(size)
        offset += size
    if offset > len(data):
        raise EOFError(f"the data ends within the element {element.name!r}")
    return sizes


def _map_uniform_rows(data: ndarray, offset: int, element: Element) -> ndarray | None:
    """Return the rows as a view of `data` if each list has one length in all rows, or None."""
    if element.count:
        sizes = _measure_row(data.data, offset, element)
    else:
        sizes = [item.dtype.itemsize for item in element.properties]
    end = offset + element.count * sum(sizes)
    if end > len(data):
        return None
    dtype = [
        (item.name, item.dtype) if item.length_dtype is None else (item.name, "u1", (size,))
        for item, size in zip(element.properties, sizes)
    ]
    records = data[offset:end].view(dtype)
    for item in element.properties:
        if item.length_dtype is not None:
            prefixes = records[item.name][:, : item.length_dtype.itemsize]
            if (prefixes != prefixes[:1]).any():
                return None
    return records


def read_element(data: ndarray, offset: int, element: Element) -> tuple[dict[str, ndarray], int]:
    """Return the columns of the `element` at `offset` in the bytes `data`, and its end offset."""
    if not element.properties:
        return {}, offset
    records = _map_uniform_rows(data, offset, element)
    if records is not None:
        return unpack_records(records), offset + records.nbytes
    buffer = data.data
    cells: list[list[bytes]] = [[] for _ in element.properties]
    for _ in range(element.count):
        for column, size in zip(cells, _measure_row(buffer, offset, element)):
            column.append(bytes(buffer[offset : offset + size]))
            offset += size
    table = {}
    for item, column in zip(element.properties, cells):
        if item.length_dtype is None:
            table[item.name] = np.frombuffer(b"".join(column), item.dtype)
        else:
            table[item.name] = np.array(column, object)
    return table, offset


def write_element(stream: BinaryIO, table: Mapping[str, ndarray]) -> None:
    """Write columns like those of `read_element`, whose dtypes have the file's byte order."""
    if not any(values.dtype.hasobject for values in table.values()):
        stream.write(pack_records(table).view(np.uint8).data)
        return
    for row in range(len(next(iter(table.values())))):
        for values in table.values():
            stream.write(values[row] if values.dtype.hasobject else values[row : row + 1].tobytes())
