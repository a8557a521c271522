"""nuScenes (Caesar et al. 2020): its key frames, and the tables that link them to their labels."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from pointprime.datasets.dataset import (
    Dataset,
    Scheme,
    Split,
    parse_class_groups,
    parse_integer_ranges,
    select_split,
)
from pointprime.datasets.palette import parse_colours
from pointprime.io.float_row_file import COLUMNS_REMEDY, FloatRowFile
from pointprime.io.formats import Format
from pointprime.io.laz_output import CopiedToLaz
from pointprime.io.pointfile import wrap_read_errors

_SCAN_DIRECTORY = "samples/LIDAR_TOP"
_COLUMN_NAMES = ("x", "y", "z", "intensity", "ring")
_CLASS_GROUPS = {
    "barrier": (9,),
    "bicycle": (14,),
    "bus": (16, 15),
    "car": (17,),
    "construction vehicle": (18,),
    "motorcycle": (21,),
    "pedestrian": (2, 3, 4, 6),
    "traffic cone": (12,),
    "trailer": (22,),
    "truck": (23,),
    "driveable surface": (24,),
    "other flat": (25,),
    "sidewalk": (26,),
    "terrain": (27,),
    "manmade": (28,),
    "vegetation": (30,),
}
_COLOURS = """
    708090 dc143c ff4500 ff9e00 e99646 ff3d63 0000e6 2f4f4f ff8c00 ff6347 00cfbf af004b
    4b004b 70b43c deb887 00af00
"""
_VAL_SCENES = """3 12-18 35 36 38 39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627
    629 630 632-638 770 771 775 777 778 780-784 794-800 802 904-917 919-931 962 963 966-969 971
    972 1059-1073"""
# The full dataset validates on these scenes, but the mini version trains on them.
_MINI_TRAIN_SCENES = {553, 796}


class KeyFrame(NamedTuple):
    """What the tables say of one annotated scan."""

    scene: int
    label_path: Path | None
    version: str  # "v1.0-mini", "v1.0-trainval" or "v1.0-test"


def _read_table(path: Path) -> list[dict[str, Any]]:
    def filter_row(row: dict[str, Any]) -> dict[str, Any] | None:
        """Drop other sensors' rows during parsing, as they would occupy gigabytes."""
        is_needed = "sample_token" not in row or row["filename"].startswith(_SCAN_DIRECTORY)
        return row if is_needed else None

    with wrap_read_errors(path):
        return list(filter(None, json.loads(path.read_bytes(), object_hook=filter_row)))


@cache
def _read_key_frames(root: Path) -> dict[str, KeyFrame]:
    """Return the key frames by file name, from all table versions under the absolute `root`.

    The full dataset's tables sort after those of the mini version, and so take precedence.
    """
    frames = {}
    for sample_data_path in sorted(root.glob("v1.0-*/sample_data.json")):
        directory = sample_data_path.parent
        lidarseg_path = directory / "lidarseg.json"
        with wrap_read_errors(directory):
            scenes = _read_table(directory / "scene.json")
            scene_numbers = {row["token"]: int(row["name"][-4:]) for row in scenes}
            samples = _read_table(directory / "sample.json")
            scene_tokens = {row["token"]: row["scene_token"] for row in samples}
            lidarseg = _read_table(lidarseg_path) if lidarseg_path.exists() else []
            label_paths = {row["sample_data_token"]: root / row["filename"] for row in lidarseg}
            for row in _read_table(sample_data_path):
                frames[Path(row["filename"]).name] = KeyFrame(
                    scene_numbers[scene_tokens[row["sample_token"]]],
                    label_paths.get(row["token"]),
                    directory.name,
                )
    return frames


class NuScenesScan(FloatRowFile, CopiedToLaz):
    """A `.pcd.bin` file, with its lidarseg labels if the tables of its dataset name any."""

    format = "nuScenes scan"
    _remedy = f"change its suffix to .bin and {COLUMNS_REMEDY}"

    def __init__(self, path: Path) -> None:
        super().__init__(path, _COLUMN_NAMES)
        directory = path.absolute().parent
        frames = _read_key_frames(directory.parents[1]) if directory.match(_SCAN_DIRECTORY) else {}
        self._check_dataset_layout(is_width_confirmed=path.name in frames)
        label_path = frames[path.name].label_path if path.name in frames else None
        if label_path and label_path.is_file():
            self.label_scheme = NuScenes.name
            self._attach_labels(label_path, 1, ("classification",))

    def _read_labels(self, path: Path) -> dict[str, ndarray]:
        return {"classification": np.fromfile(path, np.uint8)}


class NuScenes(Dataset):
    """The root has `samples/LIDAR_TOP`, and the tables in `v1.0-*`."""

    name = "nuscenes"
    title = "nuScenes"
    scheme = Scheme(
        *parse_class_groups(_CLASS_GROUPS),
        ignored=(1, 5, 7, 8, 10, 11, 13, 19, 20, 29, 31),
        colours=parse_colours((codes[0] for codes in _CLASS_GROUPS.values()), _COLOURS),
        has_official_metric=True,
    )
    formats = (Format(".pcd.bin", NuScenesScan),)
    sidecar_endings = ("_lidarseg.bin", "_panoptic.npz")

    def find_files(self, root: Path, split: Split) -> list[Path] | None:
        scan_directory = root / _SCAN_DIRECTORY
        if not scan_directory.is_dir():
            return None
        validation_scenes = parse_integer_ranges(_VAL_SCENES)

        def get_split(frame: KeyFrame) -> str:
            if frame.version == "v1.0-test":
                return "test"
            if frame.version == "v1.0-mini" and frame.scene in _MINI_TRAIN_SCENES:
                return "train"
            return "val" if frame.scene in validation_scenes else "train"

        official_splits = {
            scan_directory / name: get_split(frame)
            for name, frame in sorted(_read_key_frames(root.absolute()).items())
            if (scan_directory / name).exists()
        }
        return select_split(official_splits, split)
