"""ScanNet v2 (Dai et al. 2017): the original download, and VoteNet's export of it."""

import csv
import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.datasets.dataset import (
    Dataset,
    Scheme,
    Split,
    parse_class_names,
    parse_integer_ranges,
    select_split,
)
from pointprime.datasets.palette import parse_colours
from pointprime.io.arrays import NpyFile
from pointprime.io.box_array import Boxes
from pointprime.io.formats import Format
from pointprime.io.ply import PlyFile
from pointprime.io.pointfile import wrap_read_errors

_NAME = "scannet"
_LABEL_FIELDS = ("classification", "instance")
_CATEGORY_TABLE = "scannetv2-labels.combined.tsv"
# The NYU40 codes of the benchmark's 20 classes.
_CLASS_NAMES = (
    parse_class_names("wall, floor, cabinet, bed, chair, sofa, table, door, window, bookshelf")
    | {11: "picture", 12: "counter", 14: "desk", 16: "curtain", 24: "refrigerator"}
    | {28: "shower curtain", 33: "toilet", 34: "sink", 36: "bathtub", 39: "garbage bin"}
)
_COLOURS = """
    aec7e8 98df8a 1f77b4 ffbb78 bcbd22 8c564b ff9896 d62728 c5b0d5 9467bd c49c94 17becf
    f7b6d2 dbdb8d ff7f0e 9edae5 2ca02c 708090 e377c2 5254a3
"""
# The space numbers of ScanNet v2's 312 validation scans.
_VAL_SPACES = """11 15 19 25 30 46 50 63 64 77 81 84 86 88 95 100 131 139 144 146 149 153 164 169
    187 193 196 203 207 208 217 221 222 231 246 249 251 256 257 277 278 300 304 307 314 316 328 329
    334 338 342 343 351 353 354 355 356 357 377 378 382 389 406 412 414 423 426 427 430 432 435 441
    458 461 462 474 488 490 494 496 500 518 527 535 549 550 552 553 558 559 565 568 574 575 578 580
    583 591 593 595 598 599 606 607 608 609 616 618 621 629 633 643 644 645 647 648 651 652 653 655
    658 660 663 664 665 670 671 678 684 685 686 689 690 693 695 696 697 699 700 701 702 704"""
_FIRST_TEST_SPACE = 707


class ScanNetMesh(PlyFile):
    """`S_vh_clean_2.ply`, with its alignment, and its labels from the JSON files beside it."""

    label_scheme = _NAME
    has_axis_aligned_boxes = True
    z_is_up = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        scene = path.name.removesuffix("_vh_clean_2.ply")
        self._segments_path = path.with_name(f"{scene}_vh_clean_2.0.010000.segs.json")
        metadata_path = path.with_name(f"{scene}.txt")
        if metadata_path.exists():
            metadata = metadata_path.read_text("utf-8")
            match = re.search(r"^axisAlignment = (.*)", metadata, re.MULTILINE)
            self.pose = np.array(match[1].split(), float).reshape(4, 4) if match else None
        aggregation_path = path.with_name(f"{scene}.aggregation.json")
        if aggregation_path.exists():
            self.label_path = aggregation_path
            self.fields += _LABEL_FIELDS

    def list_auxiliary_label_paths(self) -> list[Path]:
        return [self._segments_path]

    def _read_table(self, fields: Sequence[str]) -> dict[str, ndarray]:
        if not self.label_path or set(fields).isdisjoint(_LABEL_FIELDS):
            return super()._read_table(fields)
        table = super()._read_table([name for name in fields if name not in _LABEL_FIELDS])
        return table | dict(zip(_LABEL_FIELDS, self._read_annotations(self.label_path)))

    def _read_annotations(self, aggregation_path: Path) -> ndarray:
        """Return the NYU40 code and the instance id of each vertex, as (2, points)."""
        directories = self.path.absolute().parents[:3]
        table_paths = (directory / _CATEGORY_TABLE for directory in directories)
        if not (table_path := next(filter(Path.exists, table_paths), None)):
            raise self.make_error(
                f"its labels need {_CATEGORY_TABLE} in the dataset's root. Download it there."
            )
        segments_path = self._segments_path
        with wrap_read_errors(segments_path):
            segments = np.array(json.loads(segments_path.read_bytes())["segIndices"], np.int64)
        if len(segments) != self.point_count:
            raise self.make_error(
                f"has {self.point_count:,} points, but {segments_path.name} has {len(segments):,}."
            )
        labels = np.zeros((2, self.point_count), np.int32)
        with wrap_read_errors(aggregation_path):
            # Where groups overlap, the later one takes precedence.
            for group in json.loads(aggregation_path.read_bytes())["segGroups"]:
                code = _read_nyu40_codes(table_path).get(group["label"], 0)
                labels[:, np.isin(segments, group["segments"])] = [[code], [group["objectId"] + 1]]
        return labels


@cache
def _read_nyu40_codes(table_path: Path) -> dict[str, int]:
    with wrap_read_errors(table_path), table_path.open(encoding="utf-8") as stream:
        rows = csv.DictReader(stream, delimiter="\t")
        return {row["raw_category"]: int(row["nyu40id"]) for row in rows}


class ScanNetExport(NpyFile):
    """`S_vert.npy`, which is already aligned."""

    z_is_up = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        label_path = self._get_sibling_path("sem_label")
        if label_path.exists():
            self.label_path = label_path
            self.fields += ("classification",)
        if self.label_path or self._get_sibling_path("bbox").exists():
            self.label_scheme = _NAME

    def _get_sibling_path(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name.removesuffix('vert.npy')}{suffix}.npy")

    def list_auxiliary_label_paths(self) -> list[Path]:
        return [self._get_sibling_path("bbox")]

    def _read_table(self) -> dict[str, ndarray]:
        table = super()._read_table()
        if self.label_path:
            with wrap_read_errors(self.label_path):
                table["classification"] = np.load(self.label_path).reshape(self.point_count)
        return table

    def read_dataset_boxes(self) -> Boxes | None:
        path = self._get_sibling_path("bbox")
        if not path.exists():
            return None
        with wrap_read_errors(path):
            rows = np.load(path)
            rows = rows.reshape(len(rows), 7)
            return Boxes.from_arrays(np.pad(rows[:, :6], ((0, 0), (0, 1))), rows[:, 6].astype(int))


class ScanNet(Dataset):
    """The root has the scenes' directories, at most under `scans*`, or VoteNet's export."""

    name = _NAME
    title = "ScanNet"
    scheme = Scheme(
        _CLASS_NAMES,
        ignored=tuple(code for code in range(1, 41) if code not in _CLASS_NAMES),
        colours=parse_colours(_CLASS_NAMES, _COLOURS),
        stuff=(1, 2),
        rotation=5,
        sample_points=40_000,
    )
    formats = (Format("_vh_clean_2.ply", ScanNetMesh), Format("_vert.npy", ScanNetExport))
    sidecar_endings = ("_bbox.npy", "_sem_label.npy", "_ins_label.npy")

    def find_files(self, root: Path, split: Split) -> list[Path] | None:
        scene = "scene[0-9][0-9][0-9][0-9]_[0-9][0-9]"
        mesh = f"{scene}/{scene}_vh_clean_2.ply"
        export = f"{scene}_vert.npy"
        patterns = (f"scans*/{mesh}", mesh, export, f"scannet_train_detection_data/{export}")
        paths = next(filter(None, (sorted(root.glob(pattern)) for pattern in patterns)), [])
        validation_spaces = parse_integer_ranges(_VAL_SPACES)

        def get_split(path: Path) -> str:
            space = int(path.name[5:9])
            if space >= _FIRST_TEST_SPACE:
                return "test"
            return "val" if space in validation_spaces else "train"

        return select_split({path: get_split(path) for path in paths}, split)
