"""A cloud whose stored labels are replaced by labels on some of its points."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.io.field_names import find_field
from pointprime.io.label_file import LABEL_FIELD, LabelledFile
from pointprime.io.pointfile import Chunk, PointFile


class SparselyLabelledFile(PointFile):
    """`cloud`, in which the field `label_field` is NaN until `set_labels` gives points a code.

    Nothing that is read from it depends on the cloud's stored labels, except that points with one
    of the LAS `noise_codes` are excluded.
    """

    def __init__(self, cloud: PointFile, label_field: str, noise_codes: Sequence[int] = ()) -> None:
        cloud = cloud.cloud if isinstance(cloud, LabelledFile) else cloud
        super().__init__(cloud.path)
        self._cloud = cloud
        self._label_field = label_field
        self._noise_codes = noise_codes if cloud.label_scheme == "asprs" else ()
        self._point_indices = np.empty(0, np.int64)
        self._codes = np.empty(0)
        self._source_paths: Sequence[Path] = ()
        self._copy_conventions(cloud)
        self.label_scheme = cloud.label_scheme
        self.is_cheap_to_read = cloud.is_cheap_to_read
        other_fields = (name for name in cloud.fields if not find_field(label_field, [name]))
        self.fields = (*other_fields, label_field)

    @property
    def point_count(self) -> int:  # type: ignore[override]
        """That of the cloud, which some formats must decode to count."""
        return self._cloud.point_count

    @property
    def estimated_point_count(self) -> int:
        return self._cloud.estimated_point_count

    def set_labels(
        self, point_indices: ndarray, codes: ndarray, source_paths: Sequence[Path]
    ) -> None:
        """Give `codes`, from the files `source_paths`, to the ascending `point_indices`."""
        self._point_indices = point_indices
        self._codes = codes
        self._source_paths = source_paths
        self.label_path = source_paths[0]

    def get_labels(self) -> tuple[ndarray, ndarray]:
        """Return the indices of the labelled points, and their codes."""
        return self._point_indices, self._codes

    def list_auxiliary_label_paths(self) -> list[Path]:
        return list(self._source_paths[1:])

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        stored_fields = [name for name in fields if name != self._label_field]
        if self._noise_codes and LABEL_FIELD not in stored_fields:
            stored_fields.append(LABEL_FIELD)
        start = 0
        for chunk in self._cloud.read_chunks(stored_fields):
            excluded = chunk.excluded
            if self._noise_codes:
                is_noise = np.isin(chunk.fields[LABEL_FIELD], self._noise_codes)
                excluded = is_noise if excluded is None else excluded | is_noise
            values = dict(chunk.fields)
            if self._label_field in fields:
                values[self._label_field] = self._expand_codes(start, len(chunk.xyz))
            start += len(chunk.xyz)
            yield Chunk(chunk.xyz, {name: values[name] for name in fields}, excluded)

    def _expand_codes(self, start: int, count: int) -> ndarray:
        codes = np.full(count, np.nan)
        rows = slice(*self._point_indices.searchsorted([start, start + count]))
        codes[self._point_indices[rows] - start] = self._codes[rows]
        return codes

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        self._cloud.write_copy(target, columns, unchanged)
