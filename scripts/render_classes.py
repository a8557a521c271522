"""Render an oblique view of a classified LAS or LAZ file, as in the README.

    pointprime predict RUN TILE.laz --out classified/
    python scripts/render_classes.py classified/TILE.laz docs/images/airborne-prediction.jpg

Points are drawn as discs into a depth buffer, and shaded by eye-dome lighting.
"""

import argparse
from pathlib import Path

import laspy
import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy import ndarray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from pointprime.datasets.asprs import ASPRS_SCHEME

BACKGROUND = "#171b22"  # dark, so that occluded ground looks like shadow
BUFFER_WIDTH = 3000  # pixels
FIGURE_WIDTH = 10  # inches
FIGURE_DPI = 150
LEGEND_HEIGHT = 0.4  # inches
SHADING_RADII = (2, 6, 18)  # pixels
SHADING_STRENGTH = 0.45


def project_points(xyz: ndarray, azimuth: float, elevation: float) -> ndarray:
    """Return (points, 3) column, row and depth in pixels, for view angles in degrees."""
    rotation = Rotation.from_euler("zx", [azimuth, elevation + 90], degrees=True)
    view = rotation.apply(xyz - xyz.mean(0))
    view -= view.min(0)
    return view * (BUFFER_WIDTH - 1) / view[:, 0].max()


def rasterise_points(view: ndarray, radius: int) -> ndarray:
    """Return the index of the nearest point at each pixel, or `len(view)` where there is none."""
    order = view[:, 2].argsort()
    columns, rows = view[order, :2].round().astype(int).T + radius
    ranks = np.full((rows.max() + radius + 1, columns.max() + radius + 1), len(view))
    np.minimum.at(ranks, (rows, columns), np.arange(len(view)))
    disc = np.hypot(*np.indices((2 * radius + 1,) * 2) - radius) <= radius
    return np.append(order, len(view))[ndimage.minimum_filter(ranks, footprint=disc)]


def compute_shading(depth: ndarray) -> ndarray:
    """Return each pixel's brightness, which is lower where its neighbours are nearer."""
    occlusion = np.zeros_like(depth)
    for radius in SHADING_RADII:
        for shift in [(radius, 0), (-radius, 0), (0, radius), (0, -radius)]:
            slope = (depth - np.roll(depth, shift, (0, 1))) / radius
            occlusion += np.log1p(np.nan_to_num(slope).clip(0)) / (4 * len(SHADING_RADII))
    return np.exp(-SHADING_STRENGTH * occlusion)


def draw_figure(view: ndarray, codes: ndarray, radius: int) -> Figure:
    """Return the shaded points with a legend of the classes that are present."""
    codes = np.where(np.isin(codes, list(ASPRS_SCHEME.colours)), codes, 1)
    colours = np.full((len(codes) + 1, 3), to_rgb(BACKGROUND))  # the last row is for empty pixels
    handles = []
    for code, colour in ASPRS_SCHEME.colours.items():
        if code in codes:
            colours[np.flatnonzero(codes == code)] = to_rgb(colour)
            handles.append(Patch(color=colour, label=ASPRS_SCHEME.names[code].capitalize()))
    indices = rasterise_points(view, radius)
    shading = compute_shading(np.append(view[:, 2], np.nan)[indices])

    height = FIGURE_WIDTH * indices.shape[0] / indices.shape[1] + LEGEND_HEIGHT
    figure = Figure(figsize=(FIGURE_WIDTH, height), facecolor=BACKGROUND)
    axes = figure.add_axes((0.02, LEGEND_HEIGHT / height, 0.96, 1 - LEGEND_HEIGHT / height))
    axes.imshow(colours[indices] * shading[..., None])
    axes.set_axis_off()
    figure.legend(
        handles=handles, loc="lower center", ncols=len(handles), frameon=False, labelcolor="white"
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--azimuth", type=float, default=30, help="degrees")
    parser.add_argument("--elevation", type=float, default=25, help="degrees")
    parser.add_argument("--radius", type=int, default=3, help="of a point, in buffer pixels")
    options = parser.parse_args()
    las = laspy.read(options.cloud)
    view = project_points(las.xyz, options.azimuth, options.elevation)
    figure = draw_figure(view, np.array(las.classification), options.radius)
    figure.savefig(
        options.image,
        dpi=FIGURE_DPI,
        pil_kwargs={"quality": 88, "subsampling": 0, "optimize": True},
    )


if __name__ == "__main__":
    main()
