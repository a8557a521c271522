"""SemanticKITTI (Behley et al. 2019), whose `.bin` and `.label` formats other data uses too."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy import ndarray

from pointprime.datasets.dataset import (
    Dataset,
    Scheme,
    Split,
    SubmissionFormat,
    parse_class_groups,
    parse_integer_ranges,
)
from pointprime.datasets.palette import parse_colours
from pointprime.errors import PointprimeError
from pointprime.io.columns import merge_column, parse_column_option
from pointprime.io.field_names import find_field
from pointprime.io.float_row_file import COLUMNS_REMEDY, FloatRowFile
from pointprime.io.formats import Format

log = logging.getLogger(__name__)

_COLUMN_NAMES = ("x", "y", "z", "intensity")
_MAX_LABEL_CODE = 0xFFFF
_CLASS_GROUPS = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (20, 13, 16, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
_COLOURS = """
    6496f5 64e6f5 1e3c96 501eb4 0000ff ff1e1e ff28c8 961e5a ff00ff ff96ff 4b004b af004b
    ffc800 ff7832 00af00 873c00 96f050 fff096 ff0000
"""
_SEQUENCES = {
    "pretrain": (*range(8), 9, 10),
    "train": (*range(8), 9, 10),
    "val": (8,),
    "predict": (8, *range(11, 22)),
    "all": range(22),
}
_TEST_SEQUENCES = [str(number) for number in range(11, 22)]
# SegContrast's frames of each sequence (Nunes et al. 2022), which later papers share.
_THOUSANDTH = """
    00: 13 1564 1643 2989; 01: 523; 02: 270 734 1439 4016; 03: 49; 04: 58; 05: 730 1333; 06:
    867; 07: 215; 09: 760; 10: 189;
"""
_HUNDREDTH = """
    00: 38 135 149 349 404 520 735 756 764 850 851 1079 1084 1155 1235 1631 1639 1672 1679 1732
        1760 1794 1835 2067 2183 2393 2655 2692 2709 2773 2784 2876 2888 2890 2928 3106 3160
        3520 3893 3931 3949 4009 4037 4229 4406;
    01: 33 107 212 256 354 445 498 625 643 650 1098;
    02: 41 108 159 205 378 475 520 545 559 682 783 826 849 888 1221 1300 1424 1600 1631 2032
        2106 2271 2296 2468 2589 2658 2742 2810 2855 2898 3033 3083 3152 3426 3529 3544 3634
        3759 3800 3983 4100 4126 4140 4284 4365 4390;
    03: 35 95 260 283 534 626 695 704;
    04: 1 74;
    05: 105 299 403 433 629 675 687 696 819 898 1180 1303 1338 1433 1548 1573 1610 1781 1865
        1953 2197 2388 2551 2566 2585 2595 2679;
    06: 6 56 194 305 380 431 673 905 948 1032 1060;
    07: 25 48 70 277 502 544 568 766 879 960 982;
    09: 145 358 403 441 693 760 910 976 1150 1164 1185 1348 1538 1541 1552;
    10: 164 305 356 462 496 543 621 683 693 823 988 1184;
"""
_COMMUNITY_SUBSETS = {0.001: _THOUSANDTH, 0.01: _HUNDREDTH}


class KittiScan(FloatRowFile):
    """KITTI's four columns, or any that `columns` names. Predictions go to a `.label` file."""

    format = "KITTI scan"
    _remedy = COLUMNS_REMEDY

    def __init__(
        self, path: Path, columns: Sequence[str] | None = None, label_path: Path | None = None
    ) -> None:
        names = parse_column_option(path, columns, len(columns)) if columns else _COLUMN_NAMES
        super().__init__(path, names)
        directory = path.absolute().parent
        label_paths = [path.with_suffix(".label")]
        if directory.name == "velodyne":
            label_paths.insert(0, directory.parent / "labels" / f"{path.stem}.label")
        label_path = label_path or next(filter(Path.is_file, label_paths), None)
        if columns:
            self.format = f"float32 rows of {len(names)} values"
            self._check_named_layout()
        else:
            label_count = label_path.stat().st_size // 4 if label_path else None
            self._check_dataset_layout(is_width_confirmed=label_count == self.point_count)
        if label_path:
            self._attach_labels(label_path, 4, ("classification", "instance"))
        if self.label_path or not columns:
            self.label_scheme = SemanticKitti.name

    def _read_labels(self, path: Path) -> dict[str, ndarray]:
        return dict(zip(self._label_fields, np.fromfile(path, "<u2").reshape(-1, 2).T))

    def get_output_path(self, relative: Path) -> Path:
        """Return the path at which SemanticKITTI's tools expect predictions."""
        parts = self.path.absolute().parts
        if parts[-2] != "velodyne":
            return relative.with_suffix(".label")
        sequence_parts = relative.parts[:-2]
        if len(parts) > 4 and parts[-4] == "sequences":
            sequence_parts = (*relative.parts[:-4], *parts[-4:-2])
        return Path(*sequence_parts, "predictions", f"{relative.stem}.label")

    def choose_label_field(self, field: str, codes: Sequence[int]) -> str:
        super().choose_label_field(field, codes)  # refuses a coordinate
        if min(codes) < 0 or max(codes) > _MAX_LABEL_CODE:
            raise self.make_error(
                f"a .label file holds codes from 0 to {_MAX_LABEL_CODE}, but the model's are from "
                f"{min(codes)} to {max(codes)}. Convert the scan to NPY or PLY."
            )
        return "classification"

    def get_sidecar_paths(self, target: Path, columns: Sequence[str]) -> dict[str, Path]:
        names = (name for name in columns if name != "classification")
        return {name: target.with_suffix(f".{name}.npy") for name in names}

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        codes = columns["classification"]
        field = find_field("classification", self.fields)
        if field and unchanged is not None:
            stored_codes = self._read_table([field])[field]
            is_storable = (stored_codes >= 0) & (stored_codes <= _MAX_LABEL_CODE)
            codes = merge_column(stored_codes, codes, unchanged & is_storable)
        codes.astype("<u4").tofile(target)


def _get_test_sequence(scan: Path) -> str | None:
    """Return the number of the test sequence that `scan` is in, or None."""
    directory = scan.absolute().parent
    sequence = directory.parent.name
    return sequence if directory.name == "velodyne" and sequence in _TEST_SEQUENCES else None


class KittiSubmission(SubmissionFormat):
    """A `.label` file for each scan of the test sequences."""

    def includes_scan(self, scan: Path) -> bool:
        return _get_test_sequence(scan) is not None

    def check_scans(self, scans: Sequence[Path]) -> None:
        missing = sorted(set(_TEST_SEQUENCES) - set(map(_get_test_sequence, scans)))
        if missing == _TEST_SEQUENCES:
            raise PointprimeError("--submission needs SemanticKITTI's test sequences, 11 to 21.")
        if missing:
            log.warning(
                f"The server will refuse the zip, as it lacks sequences {', '.join(missing)}."
            )

    def write_entries(self, archive: ZipFile, predictions: Mapping[Path, Path]) -> None:
        # The server's validator needs an entry for every directory.
        archive.mkdir("sequences")
        for sequence in sorted(set(filter(None, map(_get_test_sequence, predictions)))):
            archive.mkdir(f"sequences/{sequence}")
            archive.mkdir(f"sequences/{sequence}/predictions")
        for scan, prediction in predictions.items():
            directory = f"sequences/{_get_test_sequence(scan)}/predictions"
            archive.write(prediction, f"{directory}/{scan.stem}.label")


def list_community_scans(fraction: float) -> list[str]:
    """Return the scans of the published subset for `fraction`, relative to `sequences/`."""
    if fraction not in _COMMUNITY_SUBSETS:
        raise PointprimeError("The community's subsets are of --fraction 0.001 and 0.01 only.")
    sequences = (part.strip().split(":") for part in _COMMUNITY_SUBSETS[fraction].split(";")[:-1])
    return [
        f"{sequence}/velodyne/{frame:06}.bin"
        for sequence, frames in sequences
        for frame in sorted(parse_integer_ranges(frames))
    ]


class SemanticKitti(Dataset):
    """The root is the `sequences` directory, or has it at `sequences` or `dataset/sequences`."""

    name = "semantickitti"
    title = "SemanticKITTI"
    scheme = Scheme(
        *parse_class_groups(_CLASS_GROUPS),
        ignored=(1, 52, 99),
        colours=parse_colours((codes[0] for codes in _CLASS_GROUPS.values()), _COLOURS),
        stuff=(40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81),
        instance_gap=3,
        has_official_metric=True,
        absent_iou=0,
        voxel_size=(0.1, 0.1, 0.1),
    )
    formats = (Format(".bin", KittiScan, accepts_columns=True),)
    submission = KittiSubmission()

    def find_files(self, root: Path, split: Split) -> list[Path] | None:
        for sequences in (root / "sequences", root / "dataset" / "sequences", root):
            if sequences.absolute().name == "sequences" and any(
                sequences.glob("[0-2][0-9]/velodyne")
            ):
                directories = (
                    sequences / f"{number:02}" / "velodyne" for number in _SEQUENCES[split]
                )
                return [path for scans in directories for path in sorted(scans.glob("[!.]*.bin"))]
        return None

    def select_community_subset(self, paths: Sequence[Path], fraction: float) -> list[Path] | None:
        if not any(path.absolute().parent.name == "velodyne" for path in paths):
            return None
        names = list_community_scans(fraction)
        paths_by_name = {"/".join(path.absolute().parts[-3:]): path for path in paths}
        if missing := [name for name in names if name not in paths_by_name]:
            raise PointprimeError(
                f"The community's subset has {len(names)} SemanticKITTI scans, and the data lacks "
                f"{len(missing)}, such as sequences/{missing[0]}. Name the whole dataset's root."
            )
        return [paths_by_name[name] for name in names]
