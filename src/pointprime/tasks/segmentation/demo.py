"""The demo of segmentation: simulated streets with a few hundred labelled points."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy import ndarray

from pointprime.datasets.registry import SCHEMES
from pointprime.datasets.simulated.sensor import SpinningSensor
from pointprime.datasets.simulated.street.classes import StreetClass
from pointprime.datasets.simulated.street.files import write_streets
from pointprime.pipeline.task import DemoData

STEPS = 1000
PRETRAINING_RATIO = 0.75
FINETUNING_RATIO = 0.15
CROP_POINTS = 10_000
SENSOR = SpinningSensor(beam_count=48, column_count=1100)
LABELS_PER_CLASS = 30
VIEW_AZIMUTH = np.radians(-25)
VIEW_ELEVATION = np.radians(40)
VIEW_PERCENTILES = 2, 98
_CLASSES = (
    StreetClass.CAR,
    StreetClass.PERSON,
    StreetClass.ROAD,
    StreetClass.SIDEWALK,
    StreetClass.BUILDING,
    StreetClass.FENCE,
    StreetClass.VEGETATION,
    StreetClass.TRUNK,
    StreetClass.TERRAIN,
    StreetClass.POLE,
)
CLASS_COLOURS = {code: SCHEMES["semantickitti"].colours[code] for code in _CLASSES}
CORRECT_COLOUR = "lightgray"
ERROR_COLOUR = "black"


def simulate_streets(root: Path) -> DemoData:
    """Write simulated scans below `root`, in SemanticKITTI's layout, and a list of labels."""
    sequences = root / "streets" / "sequences"
    labelled = write_streets(sequences / "00", range(6), SENSOR)
    labels_path = root / "streets" / "labels.csv"
    _write_point_labels(labels_path, labelled)
    ignored = [int(code) for code in StreetClass if code not in CLASS_COLOURS]
    return DemoData(
        labelled=labelled,
        unlabelled=write_streets(sequences / "01", range(6, 24), SENSOR, labelled=False),
        unseen=write_streets(sequences / "08", range(24, 27), SENSOR),
        steps=STEPS,
        draw_prediction=_draw_predictions,
        pretraining={"crop_points": CROP_POINTS},
        finetuning={"crop_points": CROP_POINTS, "ignore": ignored},
        labels=labels_path,
        pretraining_ratio=PRETRAINING_RATIO,
        finetuning_ratio=FINETUNING_RATIO,
        scratch_ratio=PRETRAINING_RATIO + FINETUNING_RATIO,
    )


def _read_scan(path: Path) -> tuple[ndarray, ndarray]:
    """Return the (points, 3) coordinates and the (points,) class codes."""
    codes = np.fromfile(path.parents[1] / "labels" / f"{path.stem}.label", "<u2")[::2]
    return np.fromfile(path, "<f4").reshape(-1, 4)[:, :3], codes


def _write_point_labels(path: Path, scan_paths: Sequence[Path]) -> None:
    """Write random points of each class, as a user would list them for `--labels`."""
    clouds, scan_codes = zip(*map(_read_scan, scan_paths))
    xyz = np.concatenate(clouds)
    codes = np.concatenate(scan_codes)
    scan_indices = np.repeat(range(len(clouds)), list(map(len, clouds)))
    rng = np.random.default_rng(0)
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["file", "x", "y", "z", "class"])
        for code in CLASS_COLOURS:
            for row in rng.permutation(np.flatnonzero(codes == code))[:LABELS_PER_CLASS]:
                name = scan_paths[scan_indices[row]].relative_to(path.parent).as_posix()
                writer.writerow([name, *xyz[row], int(code)])


def _project_obliquely(xyz: ndarray) -> ndarray:
    """Return coordinates to the right, upwards, and towards a viewer who looks down at a slant."""
    right = np.array([np.cos(VIEW_AZIMUTH), -np.sin(VIEW_AZIMUTH), 0])
    forward = np.array([np.sin(VIEW_AZIMUTH), np.cos(VIEW_AZIMUTH), 0])
    up = np.array([0, 0, 1])
    sine = np.sin(VIEW_ELEVATION)
    cosine = np.cos(VIEW_ELEVATION)
    return xyz @ np.transpose([right, forward * sine + up * cosine, up * sine - forward * cosine])


def _draw_points(axes: Axes, title: str, xy: ndarray, colours: ndarray) -> None:
    (left, bottom), (right, top) = np.percentile(xy, VIEW_PERCENTILES, axis=0)
    axes.scatter(xy[:, 0], xy[:, 1], s=1.2, c=colours, linewidths=0)
    axes.set(title=title, aspect="equal", xlim=(left, right), ylim=(bottom, top))


def _draw_predictions(cloud_path: Path, pretrained_path: Path, scratch_path: Path) -> Figure:
    """Draw the points of the labelled classes: the truth, both predictions, and their errors."""
    xyz, truth = _read_scan(cloud_path)
    projected = _project_obliquely(xyz)
    rows = projected[:, 2].argsort()
    rows = rows[np.isin(truth[rows], list(CLASS_COLOURS))]
    xy = projected[rows, :2]
    colours = np.zeros((max(StreetClass) + 1, 4))
    colours[list(CLASS_COLOURS)] = to_rgba_array(list(CLASS_COLOURS.values()))
    error_colours = to_rgba_array([CORRECT_COLOUR, ERROR_COLOUR])

    figure = Figure((16, 8), layout="constrained")
    figure.suptitle(
        f"Both networks had the same {LABELS_PER_CLASS} labelled points of each class, and as many "
        "steps in all.\nPretraining learned from other scenes of the simulator that made this "
        "scan, which favours it."
    )
    grid = figure.subplots(2, 3)
    _draw_points(grid[0, 0], "Truth", xy, colours[truth[rows]])
    for column, (name, path) in enumerate(
        [("From scratch", scratch_path), ("Pretrained", pretrained_path)], 1
    ):
        predicted = np.fromfile(path, "<u4")[rows]
        is_wrong = predicted != truth[rows]
        _draw_points(grid[0, column], name, xy, colours[predicted])
        title = f"Errors: {is_wrong.mean():.0%} of the points"
        _draw_points(grid[1, column], title, xy, error_colours[is_wrong.astype(int)])
    names = SCHEMES["semantickitti"].names
    keys = [Patch(color=colour, label=names[code]) for code, colour in CLASS_COLOURS.items()]
    keys.append(Patch(color=ERROR_COLOUR, label="error"))
    grid[1, 0].legend(handles=keys, loc="center", ncols=2, frameon=False, fontsize="large")
    for axes in grid.flat:
        axes.set_axis_off()
    return figure
