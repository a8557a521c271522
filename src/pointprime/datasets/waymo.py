"""Waymo Open Dataset v2 (Sun et al. 2020): the top laser's frames, from its parquet files.

A segment's file holds many frames. The path of a frame is `SEGMENT.parquet/TIMESTAMP`.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy import ndarray

from pointprime.datasets.dataset import (
    LABELLED_SPLITS,
    Dataset,
    Scheme,
    Split,
    parse_class_names,
    select_split,
)
from pointprime.errors import PointprimeError, import_optional
from pointprime.io.formats import Format
from pointprime.io.laz_output import CopiedToLaz
from pointprime.io.pointfile import Chunk, wrap_read_errors
from pointprime.io.units import UNITS, StatedUnits

_NAME = "waymo"
_CLASS_NAMES = """car, truck, bus, other vehicle, motorcyclist, bicyclist, pedestrian, sign,
    traffic light, pole, construction cone, bicycle, motorcycle, building, vegetation, tree trunk,
    curb, road, lane marker, other ground, walkable, sidewalk"""
_SPLIT_DIRECTORIES = {"training": "train", "validation": "val", "testing": "test"}
_TOP_LASER = 1  # the only laser that has labels
_TIMESTAMP_KEY = "key.frame_timestamp_micros"
_LASER_KEY = "key.laser_name"
_COLUMN_PREFIXES = {
    "lidar": "[LiDARComponent]",
    "lidar_calibration": "[LiDARCalibrationComponent]",
    "lidar_pose": "[LiDARPoseComponent]",
    "lidar_segmentation": "[LiDARSegmentationLabelComponent]",
    "vehicle_pose": "[VehiclePoseComponent]",
}


class _Component:
    """One of a segment's files. Rows are streamed, as a whole file decodes to gigabytes."""

    def __init__(self, path: Path) -> None:
        self._prefix = _COLUMN_PREFIXES[path.parent.name] + "."
        parquet = import_optional("pyarrow.parquet", "waymo", "Reading Waymo's files")
        self._file = parquet.ParquetFile(path)
        names = self._file.schema_arrow.names
        self._columns = [name for name in names if name.startswith(self._prefix)]
        key_names = [name for name in (_TIMESTAMP_KEY, _LASER_KEY) if name in names]
        self.positions: dict[int | None, tuple[int, int]] = {}  # (row group, row) by timestamp
        for group in range(self._file.num_row_groups):
            for row, key in enumerate(self._file.read_row_group(group, key_names).to_pylist()):
                if key.get(_LASER_KEY, _TOP_LASER) == _TOP_LASER:
                    self.positions[key.get(_TIMESTAMP_KEY)] = group, row
        self._group = -1
        self._row = -1
        self._batches: Any = None
        self._batch: Any = None

    def read_value(self, timestamp: int | None, field: str) -> Any:
        """Return a number or an array, or None for a null cell."""
        group, row = self.positions[timestamp]
        if group != self._group or row < self._row:
            self._batches = self._file.iter_batches(1, [group], self._columns, use_threads=False)
            self._group = group
            self._row = -1
        while self._row < row:
            self._batch = next(self._batches)
            self._row += 1
        cell = self._batch[self._prefix + field][0]
        is_array = cell.is_valid and hasattr(cell, "values")
        return np.asarray(cell.values) if is_array else cell.as_py()

    def read_range_image(self, timestamp: int, return_number: int) -> ndarray | None:
        """Return the (height, width, channels) image of return 1 or 2, or None if it is absent."""
        field = f"range_image_return{return_number}"
        values = self.read_value(timestamp, f"{field}.values")
        if values is None or not len(values):
            return None
        return values.reshape(self.read_value(timestamp, f"{field}.shape"))

    def read_range_images(self, timestamp: int) -> Iterator[tuple[int, ndarray]]:
        """Yield (return number, range image) for the returns that are present."""
        for return_number in (1, 2):
            image = self.read_range_image(timestamp, return_number)
            if image is not None:
                yield return_number, image

    def count_points(self, timestamp: int) -> int:
        return sum(int((image[..., 0] > 0).sum()) for _, image in self.read_range_images(timestamp))

    @cached_property
    def first_frame_count(self) -> int:
        return self.count_points(next(key for key in self.positions if key is not None))


@lru_cache(len(_COLUMN_PREFIXES))
def _open_component(path: Path, modification_time: int) -> _Component:
    """`modification_time` only invalidates the cache."""
    with wrap_read_errors(path):
        return _Component(path)


def _get_component_path(segment: Path, name: str) -> Path:
    return segment.absolute().parents[1] / name / segment.name


def _find_component(segment: Path, name: str) -> _Component | None:
    path = _get_component_path(segment, name)
    return _open_component(path, path.stat().st_mtime_ns) if path.exists() else None


def list_frames(segment: Path, labelled_only: bool) -> list[Path]:
    """Return the paths of a segment's frames, in order of time."""
    if segment.absolute().parent.name != "lidar":
        raise PointprimeError(f"{segment}: of parquet files, only Waymo's in lidar/ hold points.")
    component = _find_component(segment, "lidar_segmentation" if labelled_only else "lidar")
    timestamps = sorted(filter(None, component.positions)) if component else []
    return [segment / str(timestamp) for timestamp in timestamps]


class WaymoFrame(CopiedToLaz):
    """The first returns, then the second, in the vehicle's coordinate frame."""

    format = "Waymo frame"
    units = StatedUnits(UNITS["m"], UNITS["m"])
    z_is_up = True
    label_scheme = _NAME

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._timestamp = int(path.name) if path.name.isdecimal() else -1
        if not self._has_component("lidar"):
            raise self.make_error("its segment has no frame with that timestamp.")
        self._require_component("lidar_calibration")
        self.fields = ("intensity", "elongation", "return_number")
        if self._has_component("lidar_segmentation"):
            self.fields += ("classification", "instance")
        self._first_frame_count = self._require_component("lidar").first_frame_count

    @cached_property
    def point_count(self) -> int:  # type: ignore[override]
        with wrap_read_errors(self.path):
            return self._require_component("lidar").count_points(self._timestamp)

    @property
    def estimated_point_count(self) -> int:
        """The count of the segment's first frame, as counting a frame's points decodes it."""
        return max(self._first_frame_count, 1)

    def list_auxiliary_label_paths(self) -> list[Path]:
        return [_get_component_path(self.path.parent, "lidar_segmentation")]

    def _has_component(self, name: str) -> bool:
        component = _find_component(self.path.parent, name)
        return component is not None and self._timestamp in component.positions

    def _require_component(self, name: str) -> _Component:
        if not (component := _find_component(self.path.parent, name)):
            raise self.make_error(f"needs {name}/{self.path.parent.name} too. Download it there.")
        return component

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        lidar = self._require_component("lidar")
        for return_number, image in lidar.read_range_images(self._timestamp):
            has_return = image[..., 0] > 0
            ranges, intensity, elongation, _ = image[has_return].T
            columns = {"intensity": intensity, "elongation": elongation}
            columns["return_number"] = np.full(len(ranges), return_number, np.uint8)
            if {"classification", "instance"} & set(fields):
                segmentation = self._require_component("lidar_segmentation")
                labels = segmentation.read_range_image(self._timestamp, return_number)
                if labels is None:
                    labels = np.zeros((*has_return.shape, 2), np.int32)
                columns["instance"], columns["classification"] = labels[has_return].T
            xyz = self._compensate_motion(self._unproject_ranges(has_return, ranges), has_return)
            yield Chunk(xyz, {name: columns[name] for name in fields})

    def _unproject_ranges(self, has_return: ndarray, ranges: ndarray) -> ndarray:
        """Return the points of the pixels in the mask `has_return`, relative to the vehicle."""
        calibration = self._require_component("lidar_calibration")
        height, width = has_return.shape
        extrinsic = calibration.read_value(None, "extrinsic.transform").reshape(4, 4)
        inclinations = calibration.read_value(None, "beam_inclination.values")
        if inclinations is None or not len(inclinations):
            lowest = calibration.read_value(None, "beam_inclination.min")
            highest = calibration.read_value(None, "beam_inclination.max")
            inclinations = lowest + (highest - lowest) * (np.arange(height) + 0.5) / height
        rows, columns = has_return.nonzero()
        inclination = inclinations[::-1][rows]
        sensor_yaw = np.arctan2(extrinsic[1, 0], extrinsic[0, 0])
        azimuth = np.pi * (1 - (2 * columns + 1) / width) - sensor_yaw
        x = np.cos(inclination) * np.cos(azimuth)
        y = np.cos(inclination) * np.sin(azimuth)
        directions = np.stack([x, y, np.sin(inclination)], 1)
        return (ranges[:, None] * directions) @ extrinsic[:3, :3].T + extrinsic[:3, 3]

    def _compensate_motion(self, xyz: ndarray, has_return: ndarray) -> ndarray:
        """Transform each point from the vehicle's pose at its pixel to the frame's pose."""
        if not len(xyz) or not self._has_component("lidar_pose"):
            return xyz
        pixel_poses = self._require_component("lidar_pose").read_range_image(self._timestamp, 1)
        if pixel_poses is None:
            return xyz
        angles, translations = np.hsplit(pixel_poses[has_return].astype(float), 2)
        vehicle = self._require_component("vehicle_pose")
        pose = vehicle.read_value(self._timestamp, "world_from_vehicle.transform").reshape(4, 4)
        rotations = scipy.spatial.transform.Rotation.from_euler("xyz", angles)
        world_xyz = rotations.apply(xyz) + translations
        return (world_xyz - pose[:3, 3]) @ pose[:3, :3]

    def get_output_path(self, relative: Path) -> Path:
        return Path(*(part.removesuffix(".parquet") for part in relative.parts)).with_suffix(".laz")


class Waymo(Dataset):
    """The root is the download's root, one split's directory, or the `lidar` directory in that."""

    name = _NAME
    title = "Waymo"
    scheme = Scheme(
        parse_class_names(_CLASS_NAMES),
        stuff=(9, 10, 11, *range(14, 23)),
        has_official_metric=True,
        absent_iou=100,
        voxel_size=(0.1, 0.1, 0.15),
    )
    formats = (Format(".parquet", WaymoFrame, list_members=list_frames, is_discoverable=False),)

    def find_files(self, root: Path, split: Split) -> list[Path] | None:
        official_splits = {
            path: name
            for directory, name in _SPLIT_DIRECTORIES.items()
            for path in sorted(root.glob(f"{directory}/lidar/[!.]*.parquet"))
        }
        segments = select_split(official_splits, split)
        if segments is None:
            lidar_directory = root if root.absolute().name == "lidar" else root / "lidar"
            segments = sorted(lidar_directory.glob("[!.]*.parquet"))
            if not segments:
                return None
        labelled_only = split in LABELLED_SPLITS
        return [frame for segment in segments for frame in list_frames(segment, labelled_only)]
