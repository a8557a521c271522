"""The types of the verbs' results, which `--json` prints. This module does not import torch."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

# The result of `evaluate`. Each task defines a TypedDict for it, whose key `task` is its name.
Scores = Mapping[str, Any]


class ClassCount(TypedDict):
    """The number of valid points of one class code in a file."""

    code: int
    name: str
    points: int


class FileSummary(TypedDict):
    """What `inspect` has read from one file."""

    path: str
    format: str
    points: int
    valid_points: int
    min: list[float] | None  # x, y and z in the file's units, or None without valid points
    max: list[float] | None
    crs: str | None
    units: str | None
    vertical_units: str | None
    density: float | None  # points per square metre
    fields: list[str]
    label_field: str | None
    classes: list[ClassCount]
    units_assumed: NotRequired[bool]
    problem: NotRequired[str]  # why training and prediction would refuse the file


class DerivedVolumes(TypedDict):
    """The derived part of the settings table `volumes`."""

    size: float  # metres


class DerivedSettings(TypedDict):
    """The settings that training would derive from the inspected files."""

    voxel_size: float  # metres
    voxel_height: float  # metres
    inputs: list[str]
    crop_points: int
    volumes: DerivedVolumes


class InspectResult(TypedDict):
    """The result of `inspect`."""

    files: list[FileSummary]
    settings: DerivedSettings | None  # None if no file is usable


class TrainingResult(TypedDict):
    """The result of `pretrain` and `finetune`."""

    run: str  # the run directory
    settings: dict[str, Any]  # every setting, including the derived ones
    last: dict[str, float]  # the last record of metrics.jsonl
    val: NotRequired[Scores]  # if `finetune` had validation data


class FileResult(TypedDict):
    """What `predict` or `embed` has written for one file. A registered task may add keys."""

    path: str  # of the input
    output: str  # the first of `outputs`
    outputs: list[str]
    points: int
    skipped: bool  # whether the outputs were already up to date
    valid_points: NotRequired[int]  # of segmentation and `embed`
    field: NotRequired[str]  # of segmentation: the field that holds the class codes
    boxes: NotRequired[int]  # of detection


class OutputResult(TypedDict):
    """The result of `predict` and `embed`."""

    out: str
    files: list[FileResult]
    submission: NotRequired[str]  # the path of submission.zip


class SuggestedPoint(TypedDict):
    """A point to label, in the coordinates of its file."""

    path: str
    index: int  # in the file, from 0
    x: float
    y: float
    z: float


class SuggestionResult(TypedDict):
    """The result of `suggest`."""

    out: str  # the CSV
    page: str
    points: list[SuggestedPoint]


class ExportResult(TypedDict):
    """The result of `export`."""

    out: str
    format: str
    tensors: int
    needs: str  # the voxel size or radii, and the inputs, that the toolbox must be set to


class DemoResult(TypedDict):
    """The result of `demo`. `run`, `report` and `picture` are paths."""

    simulated: bool
    val: Scores
    scratch: NotRequired[Scores]  # of the same labels without pretraining, in segmentation
    run: str
    report: str
    picture: str
