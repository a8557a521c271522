"""Scoring labelled files against reference files that have the same points."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.data.codes import check_class_codes
from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.datasets.discovery import Data, find_files, list_data_items
from pointprime.datasets.opening import open_scan
from pointprime.datasets.semantickitti import KittiScan
from pointprime.errors import PointprimeError, raise_file_errors
from pointprime.file_errors import map_files
from pointprime.io.pointfile import Chunk
from pointprime.pipeline.inputs import open_scans
from pointprime.settings import Settings
from pointprime.tasks.segmentation.file_scores import CodePairs, FileComparison, compare_codes

log = logging.getLogger(__name__)

POSITION_TOLERANCE = 0.02  # metres, for files that round their coordinates differently
METRES_PER_DEGREE = 111_000
_KITTI_DIRECTORIES = ("velodyne", "predictions")  # the sequence above them tells files apart
_REMEDY = "Both files must have the same points, in the same order."


class FilePair(NamedTuple):
    """A file with predicted labels, and the one with the true labels of its points."""

    predicted: Path
    reference: Path


def _get_name_parts(path: Path) -> tuple[str, ...]:
    """Return the names from the file's up to the root's, without the suffix of its format."""
    path = path.absolute()
    directories = (name for name in path.parent.parts[::-1] if name not in _KITTI_DIRECTORIES)
    return path.stem.removesuffix(".copc"), *directories


def _count_common_parts(first: Path, second: Path) -> int:
    pairs = zip(_get_name_parts(first), _get_name_parts(second))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(first.parts))


def pair_files(predicted_paths: Sequence[Path], reference_paths: Sequence[Path]) -> list[FilePair]:
    """Pair files by name, and namesakes by directory. Two files alone are a pair."""
    if len(predicted_paths) == len(reference_paths) == 1:
        return [FilePair(predicted_paths[0], reference_paths[0])]
    by_name: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, paths in enumerate((predicted_paths, reference_paths)):
        for path in paths:
            by_name[_get_name_parts(path)[0]][side].append(path)
    pairs = []
    for reference in reference_paths:
        candidates, namesakes = by_name[_get_name_parts(reference)[0]]
        predicted = _find_closest(reference, candidates)
        if predicted and _find_closest(predicted, namesakes) == reference:
            pairs.append(FilePair(predicted, reference))
    if not pairs:
        raise PointprimeError(
            f"{reference_paths[0]}: no predicted file has its name, or that of another reference "
            f"file. The first is {predicted_paths[0]}. Rename them, or score one pair at a time."
        )
    paired = {pair.reference for pair in pairs}
    if missing := [path for path in reference_paths if path not in paired]:
        log.warning(f"{len(missing):,} reference files have no prediction, such as {missing[0]}.")
    if unchecked_count := len(predicted_paths) - len(pairs):
        log.info(f"{unchecked_count:,} predicted files have no reference, and are not scored.")
    return pairs


def _find_closest(path: Path, candidates: Sequence[Path]) -> Path | None:
    """Return the candidate whose path ends most like `path`, and then has its suffix."""
    ranks = [(_count_common_parts(path, item), item.suffix == path.suffix) for item in candidates]
    best = [item for item, rank in zip(candidates, ranks) if rank == max(ranks)]
    if len(best) > 1:
        raise PointprimeError(
            f"{path}: could be paired with {best[0]} or {best[1]}. Name only one of them."
        )
    return best[0] if best else None


class _PredictionReader:
    """Reads the positions and codes of a file, any number of points at a time."""

    def __init__(self, scan: Scan, label_field: str) -> None:
        self._file = scan.file
        self._field = scan.find_field(label_field, "so no predicted labels")
        self._chunks: Iterator[Chunk] = scan.file.read_chunks([self._field])
        self._rows = np.empty((0, 4))

    def read_rows(self, count: int) -> ndarray:
        """Return the next (count, 4) x, y, z and codes."""
        while len(self._rows) < count:
            chunk = next(self._chunks)
            codes = chunk.fields[self._field].astype(np.float64)
            check_class_codes(self._file, self._field, codes)
            self._rows = np.concatenate([self._rows, np.column_stack([chunk.xyz, codes])])
        rows, self._rows = np.split(self._rows, [count])
        return rows


def _compare_files(
    predicted: Scan, reference: Scan, fields: tuple[str, str], unlabelled: int, sample_size: int
) -> FileComparison:
    """Compare the two label `fields` point by point, or raise if the points do not correspond.

    A point without a predicted code gets the code `unlabelled`.
    """
    if predicted.file.point_count != reference.file.point_count:
        raise predicted.file.make_error(
            f"has {predicted.file.point_count:,} points, but {reference.path} has "
            f"{reference.file.point_count:,}. {_REMEDY}"
        )
    reader = _PredictionReader(predicted, fields[0])
    horizontal = reference.conventions.horizontal.metres or METRES_PER_DEGREE
    vertical = reference.conventions.vertical.metres or 1
    tolerances = POSITION_TOLERANCE / np.array([horizontal, horizontal, vertical])

    def iterate_chunks() -> Iterator[tuple[ndarray, ndarray, ndarray]]:
        start = 0
        for xyz, true_codes in reference.read_labels(fields[1]):
            rows = reader.read_rows(len(xyz))
            is_apart = ~np.isnan(true_codes) & ~(abs(rows[:, :3] - xyz) <= tolerances).all(1)
            if is_apart.any():
                row = int(is_apart.argmax())
                raise predicted.file.make_error(
                    f"its point {start + row + 1:,} is at {_format_position(rows[row, :3])}, but "
                    f"that of {reference.path} is at {_format_position(xyz[row])}. {_REMEDY}"
                )
            start += len(xyz)
            yield xyz, true_codes, np.nan_to_num(rows[:, 3], nan=unlabelled)

    return compare_codes(reference, iterate_chunks(), sample_size)


def _format_position(xyz: ndarray) -> str:
    return f"({', '.join(f'{value:.10g}' for value in xyz)})"


def open_predictions(
    predicted: Data, references: Sequence[Scan], settings: Settings
) -> list[tuple[Scan, Scan]]:
    """Return each predicted file that has one of `references`, with that one."""
    options = settings.read_options.model_copy(update={"label_file": None})
    by_path = {scan.path: scan for scan in references}
    if label_paths := _find_label_outputs(predicted, references):
        pairs = pair_files(label_paths, list(by_path))
        return [(_attach_labels(by_path[path], labels), by_path[path]) for labels, path in pairs]
    pairs = pair_files(find_files(predicted), list(by_path))
    scans = open_scans([pair.predicted for pair in pairs], partial(open_scan, options=options))
    return [(scan, by_path[pair.reference]) for scan, pair in zip(scans, pairs)]


def _find_label_outputs(predicted: Data, references: Sequence[Scan]) -> list[Path]:
    """Return the `.label` files of `predicted`, which is what `predict` writes for KITTI scans."""
    if not all(isinstance(scan.file, KittiScan) for scan in references):
        return []
    items = map(Path, list_data_items(predicted))
    paths = (path for item in items for path in [item, *sorted(item.rglob("*.label"))])
    return [path for path in paths if path.suffix == ".label" and path.is_file()]


def _attach_labels(reference: Scan, label_path: Path) -> Scan:
    return Scan(KittiScan(reference.path, reference.options.columns, label_path))


def compare_delivery(
    pairs: Sequence[tuple[Scan, Scan]],
    settings: Settings,
    predicted_field: str | None,
    sample_size: int,
) -> tuple[list[FileComparison], Classes]:
    """Compare each predicted scan with its reference, and return the classes of all their codes."""
    field = settings.label_field or "classification"
    fields = predicted_field or field, field
    comparisons, errors = map_files(
        lambda pair: _compare_files(*pair, fields, settings.unlabelled_code, sample_size),
        pairs,
        "Scoring",
    )
    raise_file_errors(errors)
    codes = {code for item in comparisons for code_pair in item.pairs for code in code_pair}
    classes = Classes.from_codes(codes, {scan.file.label_scheme for _, scan in pairs}, settings)
    return [_merge_predicted_codes(item, classes) for item in comparisons], classes


def _merge_predicted_codes(comparison: FileComparison, classes: Classes) -> FileComparison:
    """Return `comparison` with the code of its class in place of each predicted raw code."""
    pairs = CodePairs()
    sample = comparison.sample.copy()
    for (true_code, code), count in comparison.pairs.items():
        pairs[true_code, classes.merge.get(code, code)] += count
    for code, merged in classes.merge.items():
        sample[comparison.sample[:, 3] == code, 3] = merged
    return comparison._replace(pairs=pairs, sample=sample)
