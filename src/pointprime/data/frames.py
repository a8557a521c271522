"""The transform from a file's coordinates to true metres, with z up."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from pointprime.data.orientation import UP_ROTATIONS, find_other_up_axis
from pointprime.io.pointfile import PointFile
from pointprime.io.units import UNITS, Unit
from pointprime.settings import ReadOptions

if TYPE_CHECKING:
    import pyproj

MAX_SCALE_ERROR = 0.01  # of a map projection whose units are taken as true lengths
AREA_OF_USE_MARGIN = 5  # degrees


@dataclass(frozen=True)
class Conventions:
    """A file's units and vertical axis, from its header, the options, or the model's defaults."""

    horizontal: Unit
    vertical: Unit
    up_axis: str
    units_assumed: bool  # neither the file nor this call's options state them
    vertical_units_assumed: bool
    up_axis_assumed: bool


def resolve_conventions(
    file: PointFile, options: ReadOptions, defaults: ReadOptions
) -> Conventions:
    """What `file` states takes precedence over `options`, and those over a model's `defaults`."""
    stated = file.units
    if stated.crs and stated.crs.is_geocentric:
        raise file.make_error(
            f"is in earth-centred coordinates ({stated.crs.name}), where z is not up. "
            "Reproject it to a map projection such as UTM."
        )
    if stated.problem and not (stated.horizontal or options.units):
        raise file.make_error(f"{stated.problem} Give its units with --units.")
    horizontal = stated.horizontal or UNITS[options.units or defaults.units or "m"]
    vertical_name = options.vertical_units or (None if options.units else defaults.vertical_units)
    vertical = stated.vertical or UNITS.get(vertical_name or "")
    z_is_up = bool(file.z_is_up or stated.crs)
    return Conventions(
        horizontal=horizontal,
        vertical=vertical or (horizontal if horizontal.metres else UNITS["m"]),
        up_axis="z" if z_is_up else options.up_axis or defaults.up_axis or "z",
        units_assumed=not (stated.horizontal or options.units),
        vertical_units_assumed=not vertical,
        up_axis_assumed=not (z_is_up or options.up_axis or defaults.up_axis == "z"),
    )


@dataclass(frozen=True)
class Frame:
    """Row vectors become `project(xyz @ up_rotation) @ matrix + shift`."""

    up_rotation: ndarray  # (3, 3)
    project: Callable[[ndarray, ndarray], tuple[ndarray, ndarray]] | None  # for degrees only
    matrix: ndarray  # (3, 3), which keeps z upright
    shift: ndarray  # (3,) metres

    def transform_points(self, xyz: ndarray) -> None:
        """Transform (points, 3) coordinates in place."""
        matrix = self.up_rotation @ self.matrix
        if self.project:
            xyz[:, 0], xyz[:, 1] = self.project(xyz[:, 0], xyz[:, 1])
        if np.count_nonzero(matrix - np.diag(matrix.diagonal())):
            xyz[:] = xyz @ matrix
        elif (matrix.diagonal() != 1).any():
            xyz *= matrix.diagonal()
        if self.shift.any():
            xyz += self.shift


def build_frame(file: PointFile, conventions: Conventions, sample: ndarray) -> Frame:
    """Return the frame of `file`, or refuse it if an assumed convention is implausible.

    `sample` holds (points, 3) measured coordinates of the file, and may be empty.
    """
    horizontal = conventions.horizontal.metres
    if horizontal and conventions.units_assumed and _look_like_degrees(sample):
        raise file.make_error(
            "states no units, and x and y look like longitude and latitude. "
            "If they are, pass --units degrees; if not, --units m."
        )
    scales = np.array([horizontal or 1, horizontal or 1, conventions.vertical.metres], float)
    project = None
    if len(sample) and not horizontal:
        project = _make_local_projection(file, sample)
    elif len(sample) and file.units.crs and file.units.crs.is_projected:
        scales[:2] *= _compute_map_scales(file.units.crs, *np.median(sample[:, :2], 0))
    pose = np.eye(4) if file.pose is None else file.pose
    up_rotation = UP_ROTATIONS[conventions.up_axis if horizontal else "z"]
    frame = Frame(up_rotation, project, np.diag(scales) @ pose[:3, :3].T, pose[:3, 3])

    if conventions.up_axis_assumed and horizontal:
        other_axis = find_other_up_axis(sample @ up_rotation * scales)
        if other_axis:
            file_axis = "xyz"[abs(up_rotation[:, "xy".index(other_axis)]).argmax()]
            raise file.make_error(
                f"states no vertical axis, and looks like terrain with {file_axis} up, not "
                f"{conventions.up_axis}. Pass --up-axis {file_axis}, or --up-axis=-{file_axis} if "
                f"that axis points down, or else confirm --up-axis={conventions.up_axis}."
            )
    return frame


def _is_on_globe(xyz: ndarray) -> bool:
    return bool(abs(xyz[:, 0]).max() <= 360 and abs(xyz[:, 1]).max() <= 90)


def _look_like_degrees(xyz: ndarray) -> bool:
    """In degrees a site is far taller than it is wide."""
    if not len(xyz) or abs(xyz[:, 1]).min() > 90:  # a quick exit for map coordinates
        return False
    bounds = np.percentile(xyz, [1, 99], axis=0)
    x, y, z = bounds[1] - bounds[0]
    return _is_on_globe(bounds) and bool(0 < max(x, y) < z / 100)


def _make_local_projection(file: PointFile, sample: ndarray) -> "pyproj.Proj":
    import pyproj

    centre = np.median(sample, 0, keepdims=True)
    if not _is_on_globe(centre):
        raise file.make_error(
            "is said to be in degrees, but x and y are out of range for longitude and latitude."
        )
    longitude, latitude = centre[0, :2].round(1)
    return pyproj.Proj(proj="sterea", lon_0=longitude, lat_0=latitude, ellps="WGS84")


@lru_cache(16)
def _get_map_projection(crs: "pyproj.CRS") -> "pyproj.Transformer":
    import pyproj

    return pyproj.Transformer.from_crs(crs.to_2d().geodetic_crs, crs.to_2d(), always_xy=True)


def _compute_map_scales(crs: "pyproj.CRS", x: float, y: float) -> ndarray:
    """Return the true length of one nominal metre along x and along y, near this map position.

    It is 1 for the projections made for surveying, and about cos(latitude) for Web Mercator. The
    position is rounded to a tenth of a degree, so that no single point can change the result.
    """
    import pyproj

    geodetic_crs = crs.geodetic_crs
    ellipsoid = crs.get_geod()
    if not (geodetic_crs and ellipsoid):
        return np.ones(2)
    try:
        projection = _get_map_projection(crs)
    except pyproj.exceptions.ProjError:  # PROJ does not implement the projection's method
        return np.ones(2)
    longitude, latitude = np.round(projection.transform(x, y, direction="INVERSE"), 1)
    x, y = projection.transform(longitude, latitude)
    step = 100
    ends = projection.transform([x + step, x], [y, y + step], direction="INVERSE")
    degrees = np.degrees(geodetic_crs.axis_info[0].unit_conversion_factor)  # some use grads
    start = [[longitude] * 2, [latitude] * 2]
    lengths = np.array(ellipsoid.inv(*degrees * np.array([*start, *ends]))[2])
    scales = lengths / (step * crs.axis_info[0].unit_conversion_factor)
    is_distorted = np.isfinite(scales).all() and abs(scales - 1).max() > MAX_SCALE_ERROR
    if is_distorted and _is_in_area_of_use(crs, degrees * longitude, degrees * latitude):
        return scales
    return np.ones(2)


@lru_cache(16)
def _is_in_area_of_use(crs: "pyproj.CRS", longitude: float, latitude: float) -> bool:
    """Far outside it, the coordinates are local ones that were saved under an unrelated CRS."""
    import pyproj

    code = crs.to_2d().to_epsg()
    area = pyproj.CRS.from_epsg(code).area_of_use if code else None
    if area is None:
        return True
    width = (area.east - area.west) % 360 or 360
    eastward = (longitude - area.west + AREA_OF_USE_MARGIN) % 360
    return (
        eastward <= width + 2 * AREA_OF_USE_MARGIN
        and area.south - AREA_OF_USE_MARGIN <= latitude <= area.north + AREA_OF_USE_MARGIN
    )
