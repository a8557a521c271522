"""Class codes in a separate text or NPY file, one for each point of a cloud in any format."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.errors import PointprimeError
from pointprime.io.box_array import Boxes
from pointprime.io.cells import is_missing, is_number, parse_number, read_line_blocks, strip_filler
from pointprime.io.columns import cast_if_lossless
from pointprime.io.field_names import find_field
from pointprime.io.pointfile import Chunk, PointFile, wrap_read_errors
from pointprime.io.table_layout import has_comment_mark

log = logging.getLogger(__name__)

LABEL_FIELD = "classification"
DEFAULT_SUFFIX = ".labels"


def is_label_suffix(label_file: str) -> bool:
    """Return True if `label_file` is a suffix such as `.labels` or `_labels.txt`, not a path."""
    return label_file.startswith((".", "_", "-")) and Path(label_file).name == label_file


def get_label_path(cloud: Path, label_file: str | None) -> Path:
    """Return the path of the label file of `cloud`, which may not exist.

    `label_file` is a path, or a suffix that replaces the cloud's suffix or follows it.
    """
    label_file = label_file or DEFAULT_SUFFIX
    if not is_label_suffix(label_file):
        return Path(label_file).expanduser()
    paths = [cloud.with_name(base_name + label_file) for base_name in (cloud.stem, cloud.name)]
    return next(filter(os.path.isfile, paths), paths[0])


def attach_label_file(cloud: PointFile, label_file: str | None) -> PointFile:
    """Return `cloud` with the labels of `label_file`, or of `NAME.labels` if that exists."""
    label_path = get_label_path(cloud.path, label_file)
    if not label_file and (cloud.label_path or not os.path.isfile(label_path)):  # noqa: PTH113
        return cloud
    if cloud.label_path and cloud.label_path.resolve() == label_path.resolve():
        return cloud
    if label_path.resolve() == cloud.path.resolve():
        raise cloud.make_error(
            f"--label-file {label_file} names the point cloud. Name its label file."
        )
    is_required = not is_label_suffix(label_file or DEFAULT_SUFFIX)
    if is_required and not label_path.is_file():
        raise cloud.make_error(
            f"--label-file {label_file} is not a file. Give the path of a file, or a suffix that "
            "starts with '.' or '_'."
        )
    return LabelledFile(cloud, label_path)


def read_codes(path: Path) -> ndarray:
    """Return the codes in a text or NPY file, as (points,). A missing value is NaN."""
    with wrap_read_errors(path):
        with path.open("rb") as stream:
            is_npy = stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        if not is_npy:
            return np.concatenate([np.empty(0, np.uint8), *_read_text_codes(path)])
        codes = np.load(path, "r")
    if codes.dtype.kind not in "fiub" or codes.size not in (*codes.shape, 1) or codes.ndim > 2:
        raise PointprimeError(
            f"{path}: has shape {codes.shape} and type {codes.dtype}. "
            "Save one number per point, with shape (points,)."
        )
    return codes.reshape(-1)


def _read_text_codes(path: Path) -> Iterator[ndarray]:
    """Titles above the first code, comments and blank lines are skipped."""
    line_count = code_count = 0
    for lines in read_line_blocks(path):
        try:
            codes = np.fromiter(map(int, lines), np.int64, len(lines))
        except (ValueError, OverflowError):
            codes = _parse_irregular_lines(path, lines, line_count, code_count > 0)
        line_count += len(lines)
        code_count += len(codes)
        yield cast_if_lossless(codes, np.uint8)  # a file may have hundreds of millions


def _parse_irregular_lines(path: Path, lines: list[str], start: int, has_codes: bool) -> ndarray:
    codes: list[float] = []
    for line_number, line in enumerate(lines, start + 1):
        cell = strip_filler(line)
        if "\0" in line:
            raise PointprimeError(
                f"{path}: is binary or UTF-16. Save the labels as UTF-8 text or as NPY."
            )
        # "1,000" and "7,2" are a grouped number and two columns, whereas "2,0" is a decimal.
        if is_number(cell) and cell.partition(",")[2] in ("", "0", "00"):
            codes.append(parse_number(cell))
        elif cell and is_missing(cell):
            codes.append(np.nan)
        elif cell and not has_comment_mark(line) and (has_codes or codes or cell[0].isdigit()):
            raise PointprimeError(
                f"{path}, line {line_number}: has {cell[:40]!r} where a class code is expected. "
                "Write one integer per line."
            )
    return np.array(codes, float)


class LabelledFile(PointFile):
    """A cloud whose `classification` field is read from `label_path`.

    The cloud's stored label fields are hidden. If `label_path` does not exist, the cloud is
    unlabelled, so training never falls back to other codes. The labelled copy is that of the
    cloud alone: the label file is an input only.
    """

    def __init__(self, cloud: PointFile, label_path: Path) -> None:
        super().__init__(cloud.path)
        self.cloud = cloud
        self._label_path = label_path
        self._copy_conventions(cloud)
        self.point_count = cloud.point_count
        self.fields = tuple(name for name in cloud.fields if not find_field(LABEL_FIELD, [name]))
        if not os.path.isfile(label_path):  # noqa: PTH113
            return
        self.label_path = label_path
        self.fields += (LABEL_FIELD,)
        self._read_codes()  # a mismatch is reported before any work starts
        if stored_field := find_field(LABEL_FIELD, cloud.fields):
            log.info(f"{self.path}: labels are read from {label_path}, not from {stored_field!r}.")

    def _read_codes(self) -> ndarray:
        codes = read_codes(self._label_path)
        if len(codes) != self.point_count:
            raise self.make_error(
                f"has {self.point_count:,} points, but {self._label_path} has {len(codes):,} "
                "labels. Give one class code for each point, in the same order."
            )
        return codes

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        codes = self._read_codes() if LABEL_FIELD in fields else None
        start = 0
        for chunk in self.cloud.read_chunks([name for name in fields if name != LABEL_FIELD]):
            values = dict(chunk.fields)
            if codes is not None:
                values[LABEL_FIELD] = np.asarray(codes[start : start + len(chunk.xyz)])
            start += len(chunk.xyz)
            yield chunk._replace(fields={name: values[name] for name in fields})

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        is_added = LABEL_FIELD in columns and LABEL_FIELD not in self.cloud.fields
        if is_added and self.label_path and unchanged is not None:
            codes = self._read_codes()
            predicted = columns[LABEL_FIELD]
            merged = np.where(unchanged & np.isfinite(codes), codes, predicted)
            columns = {**columns, LABEL_FIELD: cast_if_lossless(merged, predicted.dtype)}
        self.cloud.write_copy(target, columns, unchanged)

    def make_missing_field_error(self, field: str, purpose: str) -> PointprimeError:
        if not self.label_path and find_field(LABEL_FIELD, [field]):
            return self.make_error(
                f"has no labels, as {self._label_path} does not exist. Check --label-file."
            )
        return super().make_missing_field_error(field, purpose)

    def list_auxiliary_label_paths(self) -> list[Path]:
        return self.cloud.list_auxiliary_label_paths()

    def read_dataset_boxes(self) -> Boxes | None:
        return self.cloud.read_dataset_boxes()

    def get_output_path(self, relative: Path) -> Path:
        return self.cloud.get_output_path(relative)

    def choose_label_field(self, field: str, codes: Sequence[int]) -> str:
        return self.cloud.choose_label_field(field, codes)

    def get_unused_field_name(self, name: str) -> str:
        return self.cloud.get_unused_field_name(name)

    def get_sidecar_paths(self, target: Path, columns: Sequence[str]) -> dict[str, Path]:
        return self.cloud.get_sidecar_paths(target, columns)
