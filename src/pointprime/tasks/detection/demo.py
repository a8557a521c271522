"""The demo of detection: simulated rooms, and a picture of the true and the predicted boxes."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pointprime.datasets.palette import assign_colours
from pointprime.datasets.simulated.room import write_rooms
from pointprime.io.boxes import get_box_path, read_boxes
from pointprime.pipeline.task import DemoData
from pointprime.tasks.detection.birds_eye import draw_birds_eye_view

STEPS = 600


def simulate_rooms(root: Path) -> DemoData:
    """Write simulated rooms, with their box files, below `root`."""
    return DemoData(
        labelled=write_rooms(root / "rooms" / "train", range(80)),
        unlabelled=[],
        unseen=write_rooms(root / "rooms" / "val", range(80, 90)),
        steps=STEPS,
        draw_prediction=_draw_prediction,
        pretraining={"backbone": "pointnet2"},
    )


def _draw_prediction(cloud_path: Path, prediction_path: Path) -> Figure:
    xyz = np.load(cloud_path)["xyz"]
    panels = {
        "Truth": read_boxes(get_box_path(cloud_path)),
        "Prediction": read_boxes(prediction_path),
    }
    palette = assign_colours(sorted(label for boxes in panels.values() for label in boxes.labels))
    figure = Figure((13, 6.8), layout="constrained")
    for axes, (title, boxes) in zip(figure.subplots(1, 2), panels.items()):
        axes.imshow(draw_birds_eye_view(xyz, boxes, title, palette))
        axes.set_axis_off()
    return figure
