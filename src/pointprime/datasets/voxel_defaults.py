"""The default settings of a voxel network. Training derives them, and `inspect` prints them."""

from collections.abc import Sequence

from pointprime.data.scan import Scan
from pointprime.data.statistics import DataStatistics
from pointprime.datasets.dataset import Scheme
from pointprime.datasets.registry import SCHEMES
from pointprime.settings import Input

MAX_TERRESTRIAL_VOXEL_SIZE = 0.15  # metres: data that needs larger voxels is most likely airborne
VOLUME_VOXELS = 10  # the side of a volume in the objective `volumes`
CROP_VOXELS = 6000
WIDE_CROP_FACTOR = 3


def get_common_scheme(scans: Sequence[Scan]) -> Scheme:
    """Return the scheme of the dataset that all `scans` belong to, or else an empty one."""
    name, *others = {scan.file.label_scheme for scan in scans}
    return SCHEMES[name] if name and not others else Scheme({})


def derive_voxel_size(statistics: DataStatistics, scheme: Scheme) -> float:
    """Return the horizontal voxel size in metres: a known dataset's own, or else from the data."""
    return scheme.voxel_size[0] if scheme.voxel_size else statistics.estimate_voxel_size()


def is_airborne(voxel_size: float) -> bool:
    """Return whether data with this voxel size, in metres, is treated as airborne."""
    return voxel_size > MAX_TERRESTRIAL_VOXEL_SIZE


def get_default_inputs(voxel_size: float) -> tuple[Input, ...]:
    """Return the inputs for voxels of `voxel_size` metres.

    The coarse voxels of airborne data hide small heights, on which its classes depend.
    """
    return ("height", "offset") if is_airborne(voxel_size) else ()


def uses_wide_crops(voxel_size: float) -> bool:
    """Return whether crops have `WIDE_CROP_FACTOR` times the usual number of points.

    Terrestrial points are densest at the scanner, where a usual crop spans only a few metres.
    """
    return not is_airborne(voxel_size)


def derive_crop_points(statistics: DataStatistics, voxel_size: float, is_wide: bool) -> int:
    """Return how many downsampled points occupy the voxels of one crop."""
    point_count = int(round(CROP_VOXELS * statistics.count_points_per_voxel(voxel_size), -3))
    return WIDE_CROP_FACTOR * point_count if is_wide else point_count
