"""The decoded training files, which may be larger than memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pointprime.data.cloud import FIXED_COLUMN_COUNT, MAX_SPARSE_SHARE, Cloud
from pointprime.data.codes import MAX_CODE_COUNT, choose_unlabelled_code, count_codes
from pointprime.data.grid_index import GridIndex
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.scan import Scan
from pointprime.data.spill import SpillBuffer
from pointprime.progress import track_progress

MEMORY_BYTES = 2 << 30  # of decoded points, beyond which they spill to disk
MAX_REREAD_BYTES = 16 << 20  # a smaller raw file is as quick to read again as a spilled copy


def _clear_unlabelled_codes(chunk: Cloud, counts: Counter[int], unlabelled_code: int) -> None:
    """If most of `chunk` is unlabelled, mark that by NaN, so that sampling keeps its labels."""
    marker = choose_unlabelled_code(counts, unlabelled_code)
    if counts.total() - counts[marker] < MAX_SPARSE_SHARE * len(chunk):
        chunk.codes[chunk.codes == marker] = np.nan


class CloudCache:
    """Decodes each of `scans` when it is first needed, and only once.

    `label_field` is None for data without labels. A pickled copy has the counts of class codes,
    but none of the points, and decodes the files again as it needs them.
    """

    def __init__(
        self,
        scans: Sequence[Scan],
        config: PreprocessingConfig,
        label_field: str | None,
        spill_directory: Path,
    ) -> None:
        self.scans = scans
        self.config = config
        self.point_counts = np.array([scan.file.estimated_point_count for scan in scans])
        self.cached_code_counts = [Counter[int]() for _ in scans]  # after downsampling
        self.file_code_counts = [Counter[int]() for _ in scans]
        self._label_field = label_field
        self._spill_directory = spill_directory
        self._clear_points()

    def _clear_points(self) -> None:
        self._buffer = SpillBuffer(self._spill_directory, MEMORY_BYTES)
        self._indexes: dict[int, GridIndex] = {}
        self._transient_index: dict[int, GridIndex] = {}  # at most one file, to be read again

    def __getstate__(self) -> dict[str, Any]:
        point_attributes = ("_buffer", "_indexes", "_transient_index")
        return {name: value for name, value in vars(self).items() if name not in point_attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._clear_points()

    def count_codes(self) -> Counter[int]:
        """Read every file, and return the number of cached points of each class code."""
        for file_index in track_progress(range(len(self.scans)), "Reading labels", len(self.scans)):
            self.get_index(file_index)
        return sum(self.cached_code_counts, Counter())

    def get_index(self, file_index: int) -> GridIndex:
        """Return the points of one file, and decode it if they are not cached."""
        for indexes in (self._indexes, self._transient_index):
            if file_index in indexes:
                return indexes[file_index]
        file = self.scans[file_index].file
        column_count = FIXED_COLUMN_COUNT + len(self.config.inputs.fields)
        byte_count = 8 * column_count * file.estimated_point_count
        is_transient = (
            file.is_cheap_to_read
            and byte_count < MAX_REREAD_BYTES
            and not self._buffer.has_free_memory(byte_count)
        )
        index = GridIndex(
            self._read_chunks(file_index),
            self.config.sampler.cell_size,
            SpillBuffer(None, byte_count) if is_transient else self._buffer,
            index_codes=bool(self._label_field),
        )
        if is_transient:
            self._transient_index = {file_index: index}
        else:
            self._indexes[file_index] = index
        return index

    def _read_chunks(self, file_index: int) -> Iterator[Cloud]:
        scan = self.scans[file_index]
        file_counts = Counter[int]()
        cached_counts = Counter[int]()
        for chunk in self.config.read_clouds(scan, self._label_field):
            if self._label_field:
                chunk_counts = count_codes(chunk.codes)
                file_counts.update(chunk_counts)
                _clear_unlabelled_codes(chunk, chunk_counts, scan.unlabelled_code)
            reduced = self.config.sampler.reduce_chunk(chunk)
            if self._label_field:
                cached_counts.update(count_codes(reduced.codes))
            if len(file_counts) > MAX_CODE_COUNT:
                raise scan.file.make_error(
                    f"its field '{self._label_field}' has over {MAX_CODE_COUNT} values, so holds "
                    "no class codes. --label-field names another field."
                )
            yield reduced
        self.file_code_counts[file_index] = file_counts
        self.cached_code_counts[file_index] = cached_counts
