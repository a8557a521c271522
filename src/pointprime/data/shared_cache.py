"""A cache of decoded files that the data-loading workers of one rank share on disk."""

import pickle
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from numpy import ndarray
from torch.utils.data import get_worker_info

from pointprime.data.cache import MAX_REREAD_BYTES, MEMORY_BYTES, CloudCache
from pointprime.data.cloud import FIXED_COLUMN_COUNT
from pointprime.data.grid_index import GridIndex
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.scan import Scan
from pointprime.data.spill import Handle, SpillBuffer
from pointprime.distributed import get_rank


def _get_shared_directory(spill_directory: Path) -> Path:
    return spill_directory / f".pointprime-points-{get_rank()}"


@contextmanager
def clean_shared_caches(spill_directory: Path) -> Iterator[None]:
    """Delete this rank's shared files after the block, and before it those of a killed job."""
    shutil.rmtree(_get_shared_directory(spill_directory), ignore_errors=True)
    try:
        yield
    finally:
        shutil.rmtree(_get_shared_directory(spill_directory), ignore_errors=True)


class _NamedFileBuffer(SpillBuffer):
    """Keeps all rows in the file `path`, so that a pickled copy reads the same rows."""

    def __init__(self, path: Path) -> None:
        super().__init__(None, 0)
        self._path = path

    def store_rows(self, rows: ndarray) -> Handle:
        with self._path.open("ab") as stream:
            offset = stream.tell()
            stream.write(rows.data)
        return offset

    def read_rows(self, handle: Handle, first_row: int, output: ndarray) -> None:
        with self._path.open("rb") as stream:
            stream.seek(int(handle) + first_row * output[0].nbytes)
            stream.readinto(output.data)


class SharedCloudCache(CloudCache):
    """Outside a `DataLoader`'s workers, this is an ordinary `CloudCache`.

    The first worker that needs a file decodes it to disk, and all read their crops from there. The
    points are then in memory once, in the operating system's page cache.
    """

    def __init__(
        self,
        scans: list[Scan],
        config: PreprocessingConfig,
        label_field: str | None,
        spill_directory: Path,
    ) -> None:
        super().__init__(scans, config, label_field, spill_directory)
        self._directory = _get_shared_directory(spill_directory) / secrets.token_hex(8)
        self._shared_indexes: dict[int, GridIndex] = {}
        self._last_reread: tuple[int, GridIndex] | None = None
        column_count = FIXED_COLUMN_COUNT + len(config.inputs.fields)
        self._byte_counts = 8 * column_count * self.point_counts
        self._exceeds_memory = self._byte_counts.sum() > MEMORY_BYTES

    def get_index(self, file_index: int) -> GridIndex:
        if get_worker_info() is None:
            return super().get_index(file_index)
        if self._exceeds_memory and self._is_quick_to_reread(file_index):
            if not self._last_reread or self._last_reread[0] != file_index:
                buffer = SpillBuffer(None, MAX_REREAD_BYTES)
                self._last_reread = file_index, self._decode_file(file_index, buffer)
            return self._last_reread[1]
        if file_index not in self._shared_indexes:
            self._shared_indexes[file_index] = self._load_shared_index(file_index)
        return self._shared_indexes[file_index]

    def _is_quick_to_reread(self, file_index: int) -> bool:
        is_small = self._byte_counts[file_index] < MAX_REREAD_BYTES
        return is_small and self.scans[file_index].file.is_cheap_to_read

    def _decode_file(self, file_index: int, buffer: SpillBuffer) -> GridIndex:
        chunks = self._read_chunks(file_index)
        return GridIndex(chunks, self.config.sampler.cell_size, buffer, bool(self._label_field))

    def _load_shared_index(self, file_index: int) -> GridIndex:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        index_path = self._directory / f"{file_index}.index"
        with FileLock(index_path.with_suffix(".lock")):
            if not index_path.exists():
                buffer = _NamedFileBuffer(index_path.with_suffix(".rows"))
                temporary_path = index_path.with_suffix(".partial")
                temporary_path.write_bytes(pickle.dumps(self._decode_file(file_index, buffer)))
                temporary_path.rename(index_path)
            return pickle.loads(index_path.read_bytes())
