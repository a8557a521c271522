"""Recognition of scans that were plainly not taken from the air, by how their density varies."""

import numpy as np
from numpy import ndarray

from pointprime.data.cloud import compute_cell_keys
from pointprime.data.scan import Scan

CELL_SIZE = 2  # metres
MAX_SAMPLE_POINTS = 300_000
MAX_DENSITY = 4000  # points per square metre. Surveys by drone stay below it.
MAX_ROOM_AREA = 400  # square metres
MIN_ROOM_DENSITY = 200
# A ratio is of the density around a typical point to that of a typical cell. It is 1 to 2.2 on the
# built-in model's training sites, and 20 to 100 in KITTI's scans, or 5 to 16 within 25 m.
MIN_MOBILE_RATIO = 10
MIN_MOBILE_DENSITY = 40
MIN_SCANNER_RATIO = 4
MIN_SCANNER_DENSITY = 10
MAX_SCANNER_RADIUS = 14  # metres, within which a scanner on the ground has half of its points


def describe_terrestrial_evidence(xyz: ndarray) -> str | None:
    """Return a clause on why the (points, 3) `xyz`, in metres, are not airborne, or else None."""
    stride = 1 + len(xyz) // MAX_SAMPLE_POINTS
    xy = xyz[::stride, :2]
    counts = np.unique(compute_cell_keys(xy, CELL_SIZE), return_counts=True)[1]
    densities = counts * stride / CELL_SIZE**2
    area = len(counts) * CELL_SIZE**2
    density = np.quantile(densities, 0.5, weights=counts, method="inverted_cdf")
    if density > MAX_DENSITY or (density > MIN_ROOM_DENSITY and area < MAX_ROOM_AREA):
        return f"it has about {density:,.0f} points per square metre on {area:,} square metres"
    ratio = density / np.median(densities)
    radius = np.median(np.hypot(*(xy - np.median(xy, 0)).T))
    is_one_scan = ratio > MIN_SCANNER_RATIO and density > MIN_SCANNER_DENSITY
    is_mobile = ratio > MIN_MOBILE_RATIO and density > MIN_MOBILE_DENSITY
    if is_mobile or (is_one_scan and radius < MAX_SCANNER_RADIUS):
        return f"half of its points are {ratio:,.0f} times as dense as most of its area, or more"
    return None


def check_airborne(scan: Scan, xyz: ndarray) -> None:
    """Refuse a file whose points `xyz` are those of a room, or of a scanner on the ground."""
    if not scan.options.assume_airborne and (evidence := describe_terrestrial_evidence(xyz)):
        raise scan.file.make_error(
            f"is not airborne data, which is all that this model knows: {evidence}. For a room or "
            "a street, label some points and train a model with `pointprime finetune --labels`. "
            "If it is airborne, check its units, or pass --assume-airborne."
        )
