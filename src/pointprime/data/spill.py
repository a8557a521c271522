"""Storage for decoded points that overflows from memory to disk."""

import tempfile
from pathlib import Path
from typing import IO

from numpy import ndarray

Handle = ndarray | int  # the rows themselves, or their byte offset in the spill file


class SpillBuffer:
    """Holds arrays in memory up to `memory_bytes`, and the rest in an anonymous temporary file.

    The file is created in `directory`, or in the system's temporary directory if that is None.
    """

    def __init__(self, directory: Path | None, memory_bytes: int) -> None:
        self._directory = directory
        self._free_bytes = memory_bytes
        self._file: IO[bytes] | None = None

    def has_free_memory(self, byte_count: int) -> bool:
        """Return whether `byte_count` more bytes would stay in memory."""
        return byte_count <= self._free_bytes

    def store_rows(self, rows: ndarray) -> Handle:
        """Store a contiguous array, and return the handle by which `read_rows` finds it."""
        if self.has_free_memory(rows.nbytes):
            self._free_bytes -= rows.nbytes
            return rows
        if self._file is None:
            if self._directory:
                self._directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        offset = self._file.seek(0, 2)
        self._file.write(rows.data)
        return offset

    def read_rows(self, handle: Handle, first_row: int, output: ndarray) -> None:
        """Fill `output` with consecutive rows of a stored array, from `first_row` on."""
        if isinstance(handle, ndarray):
            output[:] = handle[first_row : first_row + len(output)]
            return
        # The file is not memory-mapped, because mapped pages count towards the process's memory.
        assert self._file
        self._file.seek(handle + first_row * output[0].nbytes)
        self._file.readinto(output.data)  # type: ignore[attr-defined]

    def __del__(self) -> None:
        if self._file:
            self._file.close()
