"""SUN RGB-D (Song et al. 2015): the original download, and VoteNet's export of it."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from pointprime.datasets.dataset import Dataset, Scheme, Split, parse_class_names, select_split
from pointprime.io.arrays import NpzFile
from pointprime.io.box_array import Boxes
from pointprime.io.formats import Format
from pointprime.io.laz_output import CopiedToLaz
from pointprime.io.pointfile import Chunk, wrap_read_errors
from pointprime.io.units import UNITS, StatedUnits

_NAME = "sunrgbd"
_CLASS_NAMES = "bed, table, sofa, chair, toilet, desk, dresser, night_stand, bookshelf, bathtub"
_METADATA_V1 = "SUNRGBDtoolbox/Metadata/SUNRGBDMeta.mat"
_METADATA_V2 = "SUNRGBDMeta3DBB_v2.mat"
_SPLIT_FILE = "SUNRGBDtoolbox/traintestSUNRGBD/allsplit.mat"
_MAX_DEPTH = 8  # metres


def _read_mat_variable(path: Path, name: str) -> Any:
    from scipy.io import loadmat  # slow to import

    with wrap_read_errors(path):
        return np.atleast_1d(loadmat(str(path), squeeze_me=True, struct_as_record=False)[name])


def _get_relative_path(stored_path: str) -> Path:
    """The metadata holds absolute paths of the authors' machine."""
    parts = PurePosixPath(stored_path).parts
    return Path(*parts[parts.index("SUNRGBD") :])


@cache
def _read_frame_records(root: Path) -> dict[Path, tuple[Any, Any]]:
    """Return the camera record and the box record of each depth image, paired as in VoteNet."""
    paths = [root / name for name in (_METADATA_V2, _METADATA_V1) if (root / name).exists()]
    records = [_read_mat_variable(path, "SUNRGBDMeta") for path in paths or [root / _METADATA_V1]]
    return {_get_relative_path(pair[0].depthpath): pair for pair in zip(records[0], records[-1])}


def _read_official_splits(root: Path) -> dict[Path, str]:
    """Return "train" or "val" for each depth image under `root`."""
    training = set(map(_get_relative_path, _read_mat_variable(root / _SPLIT_FILE, "alltrain")))
    paths = (path for path in _read_frame_records(root.absolute()) if (root / path).exists())
    return {root / path: "train" if path.parents[1] in training else "val" for path in paths}


class SunFrame(CopiedToLaz):
    """A depth image, as points with x to the right, y forward and z up."""

    format = "SUN RGB-D depth image"
    label_scheme = _NAME
    units = StatedUnits(UNITS["m"], UNITS["m"])
    z_is_up = True
    fields = ()
    is_cheap_to_read = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        parents = path.absolute().parents
        root = next((parent for parent in parents if (parent / "SUNRGBDtoolbox").is_dir()), None)
        records = _read_frame_records(root).get(path.absolute().relative_to(root)) if root else None
        if not records:
            raise self.make_error(
                "is an image, and not one of SUN RGB-D's depth maps with its toolbox."
            )
        self._camera, self._annotation = records
        self.point_count = int(np.count_nonzero(self._read_depth()))

    def _read_depth(self) -> np.ndarray:
        """Return depths in metres. The image holds millimetres, rotated left by three bits."""
        from PIL import Image  # slow to import

        with Image.open(self.path) as image:
            pixels = np.asarray(image).astype(np.uint16)
        return np.minimum((pixels >> 3 | pixels << 13) / 1000, _MAX_DEPTH)

    def decode_chunks(self, fields: Sequence[str]) -> Iterator[Chunk]:
        depth = self._read_depth()
        (fx, _, cx), (_, fy, cy), _ = self._camera.K
        rows, columns = depth.nonzero()
        forward = depth[rows, columns]
        right = (columns + 1 - cx) * forward / fx
        down = (rows + 1 - cy) * forward / fy
        yield Chunk(np.stack([right, forward, -down], 1) @ self._camera.Rtilt.T, {})

    def read_dataset_boxes(self) -> Boxes:
        records = np.atleast_1d(self._annotation.groundtruth3DBB)
        boxes = [box for box in records if np.size(box.centroid) == 3]
        values = [
            [
                *box.centroid,
                *2 * abs(box.coeffs[[1, 0, 2]]),
                np.arctan2(box.orientation[1], box.orientation[0]),
            ]
            for box in boxes
        ]
        return Boxes.from_arrays(values, [box.classname for box in boxes])


class SunExport(NpzFile):
    """`ID_pc.npz`, with `ID_bbox.npy` beside it."""

    z_is_up = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        box_path = path.with_name(f"{path.name.removesuffix('pc.npz')}bbox.npy")
        if box_path.exists():
            self.label_scheme = _NAME
            self.label_path = box_path

    def read_dataset_boxes(self) -> Boxes | None:
        if not self.label_path:
            return None
        with wrap_read_errors(self.label_path):
            rows = np.load(self.label_path)
            rows = rows.reshape(len(rows), 8)
            # The export has half sizes and clockwise headings.
            return Boxes.from_arrays(rows[:, :7] * [1, 1, 1, 2, 2, 2, -1], rows[:, 7].astype(int))


class SunRgbd(Dataset):
    """The root has `SUNRGBD` and `SUNRGBDtoolbox`, or VoteNet's export."""

    name = _NAME
    title = "SUN RGB-D"
    scheme = Scheme(parse_class_names(_CLASS_NAMES, 0), rotation=30, flip="x", sample_points=20_000)
    formats = (Format("_pc.npz", SunExport), Format(".png", SunFrame, is_discoverable=False))
    sidecar_endings = ("_bbox.npy", "_votes.npz")

    def find_files(self, root: Path, split: Split) -> list[Path] | None:
        if (root / "SUNRGBD").is_dir() and (root / "SUNRGBDtoolbox").is_dir():
            return select_split(_read_official_splits(root), split)
        for version in ("v1", "v2"):
            if paths := sorted(root.glob(f"sunrgbd_pc_bbox_votes_50k_{version}_*/[!.]*_pc.npz")):
                official_splits = {path: path.parent.name.rpartition("_")[2] for path in paths}
                return select_split(official_splits, split)
        return None
