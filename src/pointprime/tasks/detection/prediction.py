"""Boxes for a file, as arrays and as a box file with its picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.io.box_array import Boxes
from pointprime.io.boxes import COLUMNS, get_box_path, write_boxes
from pointprime.pipeline.outputs import OutputJob
from pointprime.pipeline.predictor import Predictor
from pointprime.tasks.detection.birds_eye import MAX_DRAWN_POINTS, draw_birds_eye_view
from pointprime.tasks.detection.network import Detections
from pointprime.tasks.detection.targets import check_box_units, convert_to_file_coordinates


def detect_objects(predictor: Predictor, scan: Scan) -> tuple[Detections, ndarray]:
    """Return the detections of `scan` in metres, and a (points, 3) sample of it for drawing."""
    boxes = [torch.zeros(0, 7, dtype=torch.float64)]
    scores = [torch.zeros(0, len(predictor.classes.codes))]
    samples = [np.zeros((0, 3))]
    for tile, (detections,) in predictor.map_tiles(
        predictor.network.detect, scan, covers_all_points=False
    ):
        is_in_core = tile.contains_positions(detections.boxes[:, :2].numpy())
        detections = detections.take(torch.from_numpy(is_in_core))
        detections.boxes[:, :3] += torch.from_numpy(tile.origin)
        boxes.append(detections.boxes)
        scores.append(detections.scores)
        samples.append(tile.cloud.xyz[tile.core] + tile.origin)
        if sum(map(len, samples)) > 2 * MAX_DRAWN_POINTS:
            samples = [xyz[::2].copy() for xyz in samples]
    detections = Detections(torch.cat(boxes), torch.cat(scores))
    return detections.apply_nms(predictor.network.nms_iou), np.concatenate(samples)


def format_box_labels(classes: Classes, codes: Sequence[int | str]) -> list[str]:
    """Return each class as a box file has it: by its name, or else by its code."""
    return [code if isinstance(code, str) else classes.names.get(code, str(code)) for code in codes]


def select_confident_boxes(predictor: Predictor, detections: Detections) -> tuple[Boxes, ndarray]:
    """Return the boxes that reach `min_score`, each with its best class, and their scores."""
    detections = detections.take(detections.scores.amax(1) >= predictor.options.min_score)
    scores, class_indices = detections.scores.max(1)
    codes = [predictor.classes.codes[index] for index in class_indices]
    labels = format_box_labels(predictor.classes, codes)
    return Boxes(detections.boxes.numpy(), labels), scores.numpy()


def make_box_records(predictor: Predictor, scan: Scan) -> ndarray:
    """Return the rows of the box file of `scan`, as a structured array."""
    check_box_units(scan)
    boxes, scores = select_confident_boxes(predictor, detect_objects(predictor, scan)[0])
    values = convert_to_file_coordinates(scan, boxes.values)
    columns = dict(zip((*COLUMNS, "score"), (*values.T, np.array(boxes.labels, str), scores)))
    records = np.empty(len(scores), [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        records[name] = column
    return records


def plan_box_files(predictor: Predictor, scan: Scan, relative_path: Path) -> OutputJob:
    """Name the box file of `scan` and its picture, and return the job that writes them."""
    check_box_units(scan)

    def write_files(table_path: Path, picture_path: Path) -> dict[str, Any]:
        detections, xyz = detect_objects(predictor, scan)
        boxes, scores = select_confident_boxes(predictor, detections)
        file_values = convert_to_file_coordinates(scan, boxes.values)
        write_boxes(table_path, Boxes(file_values, boxes.labels), scores)
        picture = draw_birds_eye_view(xyz, boxes, scan.path.name, predictor.classes.get_colours())
        picture.save(picture_path, "png", compress_level=1)
        return {"boxes": len(boxes.labels)}

    targets = [get_box_path(relative_path), relative_path.with_suffix(".boxes.png")]
    return OutputJob(targets, write_files)
