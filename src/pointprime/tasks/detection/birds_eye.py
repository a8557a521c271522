"""A bird's-eye view of boxes on their points.

It is drawn with Pillow: `predict` draws one for every file, and Matplotlib would take longer than
the network does.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from numpy import ndarray
from PIL import Image, ImageDraw, ImageFont

from pointprime.datasets.palette import Palette, assign_colours
from pointprime.io.box_array import Boxes
from pointprime.ops.boxes import compute_footprints

MAX_DRAWN_POINTS = 150_000
MAX_NAMED_BOXES = 40  # with more, the names would hide the boxes, so a legend replaces them
PLOT_SIZE = 720  # pixels
MARGIN = 40  # pixels around the plot
LINE_HEIGHT = 16  # pixels


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    """Load Matplotlib's font, without its slow import. Pillow's font covers few alphabets."""
    package = find_spec("matplotlib")
    assert package and package.origin
    path = Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, LINE_HEIGHT - 3)


def _draw_points(xyz: ndarray, to_pixels: Callable[[ndarray], ndarray]) -> Image.Image:
    """Draw each point as 2 by 2 pixels, with higher points darker and on top."""
    image_size = PLOT_SIZE + 2 * MARGIN
    grey_levels = np.full((image_size, image_size), 255, np.uint8)
    columns, rows = to_pixels(xyz[xyz[:, 2].argsort(), :2]).T
    for row_offset, column_offset in np.ndindex(2, 2):
        grey_levels[rows + row_offset, columns + column_offset] = np.linspace(210, 60, len(xyz))
    return Image.fromarray(grey_levels).convert("RGB")


def draw_birds_eye_view(
    xyz: ndarray, boxes: Boxes, title: str, palette: Palette | None = None
) -> Image.Image:
    """Draw points and boxes from above. A line runs from each box's centre to its front.

    Args:
        xyz: (points, 3) coordinates, in metres.
        boxes: In the same frame.
        title: The text above the plot.
        palette: The colours of the classes.
    """
    xyz = xyz[:: 1 + len(xyz) // MAX_DRAWN_POINTS]
    footprints = compute_footprints(torch.from_numpy(boxes.values)).numpy()
    coordinates = np.concatenate([xyz[:, :2], footprints.reshape(-1, 2)]).T.copy()
    low = coordinates.min(1) if coordinates.size else np.zeros(2)
    high = coordinates.max(1) if coordinates.size else np.zeros(2)
    pixels_per_metre = PLOT_SIZE / max(*(high - low), 1e-3)

    def convert_to_pixels(xy: ndarray) -> ndarray:
        offsets = (xy - (low + high) / 2) * [pixels_per_metre, -pixels_per_metre]
        return (offsets + PLOT_SIZE / 2 + MARGIN).astype(np.int32)

    image = _draw_points(xyz, convert_to_pixels)
    draw = ImageDraw.Draw(image)
    draw.font = _load_font()
    draw.text((MARGIN, 4), title, "black")
    caption = (
        f"Horizontal: x from {low[0]:,.1f} to {high[0]:,.1f} m. "
        f"Vertical: y from {low[1]:,.1f} to {high[1]:,.1f} m."
    )
    draw.text((MARGIN, PLOT_SIZE + MARGIN + LINE_HEIGHT), caption, "black")

    colours = assign_colours(sorted(boxes.labels), palette)
    has_legend = len(boxes.labels) > MAX_NAMED_BOXES
    centres = convert_to_pixels(boxes.values[:, :2])
    for centre, corners, label in zip(centres, convert_to_pixels(footprints), boxes.labels):
        front = corners[[0, 3]].mean(0)
        draw.line(np.ravel([centre, front, *corners, front]).tolist(), colours[label], 3)
        if not has_legend:
            left, top = corners[corners[:, 1].argmin()]
            draw.text((left, top - LINE_HEIGHT), label, colours[label])
    if has_legend:
        for row, (label, colour) in enumerate(colours.items()):
            draw.text((4, MARGIN + row * LINE_HEIGHT), label, colour)
    return image
