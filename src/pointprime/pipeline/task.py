"""The interface of a task, which is all that the rest of the package knows about one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import nn

from pointprime.backbones.encoding import Backbone
from pointprime.data.batch import Batch
from pointprime.data.cloud import Cloud
from pointprime.data.crops import CropSampler
from pointprime.data.scan import Scan
from pointprime.datasets.classes import Classes
from pointprime.errors import PointprimeError
from pointprime.io.box_array import Boxes
from pointprime.pipeline.outputs import OutputJob
from pointprime.pipeline.predictor import Predictor
from pointprime.pipeline.spec import ModelSpec
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.results import Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ClassScore(NamedTuple):
    """One class's headline score, in percent."""

    key: tuple[int | None, str]  # its code and name, which identify it across runs
    value: float
    point_count: int


class ScoreTable(NamedTuple):
    """Scores as text. A heading that starts with '>' is of a numeric column."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    summary: Sequence[str]  # sentences


class ConfusionPlot(NamedTuple):
    """A confusion matrix, for a report."""

    names: Sequence[str]
    counts: ndarray  # (true classes, predicted classes)


class ErrorMap(NamedTuple):
    """A plan of adjacent or overlapping files. Rasters are (rows, columns), from the south-west."""

    paths: list[str]
    origin: ndarray  # (2,): the centre of the first cell, in the files' units
    cell_size: float
    error_rates: ndarray  # percent, with NaN for a cell without labelled points
    true_codes: ndarray  # each cell's most frequent class, or NaN
    predicted_codes: ndarray


class Assessment(NamedTuple):
    """The content of an error report."""

    scores: Scores
    classes: Classes | None = None  # to which the codes of `maps` refer
    maps: Sequence[ErrorMap] = ()


class CurvePlot(NamedTuple):
    """Precision against recall, in percent, for a report."""

    note: str
    recalls: Sequence[float]
    precisions: dict[str, Sequence[float]]  # by class name


class Annotations(NamedTuple):
    """The truth and the prediction for a report's 3D view."""

    labels: tuple[ndarray, ndarray] | None = None  # class names by point; "" for no truth
    boxes: tuple[Boxes, Boxes] | None = None


@dataclass(frozen=True)
class DemoData:
    """The simulated files of a demo, and its settings."""

    labelled: list[Path]
    unlabelled: list[Path]
    unseen: list[Path]
    steps: int  # the default of `--steps`
    # From a cloud's path, that of its prediction, and then that of any prediction from scratch.
    draw_prediction: "Callable[..., Figure]"
    pretraining: dict[str, Any] = field(default_factory=dict)
    finetuning: dict[str, Any] = field(default_factory=dict)
    labels: Path | None = None  # for `--labels`
    # The length of each run, relative to `--steps`. Without a ratio, there is no run from scratch.
    pretraining_ratio: float = 1 / 3
    finetuning_ratio: float = 1
    scratch_ratio: float | None = None


class Task(ABC):
    """What a network is fine-tuned for. Subclass it, and pass an instance to `register_task`."""

    name: str  # the value of the setting `task`
    metric_name: str  # of the mean of `get_class_scores`
    supports_self_training = False
    supports_votes = False
    labels_points = False  # whether its output is a class code for each point

    @abstractmethod
    def build_network(self, spec: ModelSpec, backbone: Backbone) -> nn.Module:
        """Return a network with a new head, which keeps `backbone` in an attribute of that name."""

    @abstractmethod
    def prepare_training(self, request: TrainingRequest) -> TrainingSetup:
        """Read the labels, derive the open settings, and return the model and its batches."""

    @abstractmethod
    def evaluate_scans(self, predictor: Predictor, scans: Sequence[Scan]) -> Scores:
        """Score a model on labelled files."""

    @abstractmethod
    def get_class_scores(self, scores: Scores) -> list[ClassScore]:
        """Return the headline score of each class that is present in the truth."""

    @abstractmethod
    def plan_output(self, predictor: Predictor, scan: Scan, relative_path: Path) -> OutputJob:
        """Name the files that `predict` writes for `scan`, and return the job that writes them."""

    def assess_scans(self, predictor: Predictor, scans: Sequence[Scan]) -> Assessment:
        """Return the result of `evaluate_scans`, with anything else that an error report shows."""
        return Assessment(self.evaluate_scans(predictor, scans), predictor.model.spec.classes)

    def keep_head(self, request: TrainingRequest, setup: TrainingSetup) -> TrainingSetup:
        """Adapt a pretraining `setup` from a model of this task, so that it keeps the task."""
        return setup

    def list_label_files(self, scan: Scan) -> list[Path]:
        """Return the files beside `scan` from which this task reads labels."""
        return scan.list_label_files()

    def check_label_source(self, scan: Scan, field: str, classes: Classes | None = None) -> None:
        """Refuse a file that cannot provide labels, without reading its points."""
        scan.find_fields((), field)

    def check_scorable(self, scans: Sequence[Scan], classes: Classes | None) -> None:  # noqa: B027
        """Refuse validation files among which there would be nothing to score."""

    def get_source_digest(self, self_trains: bool) -> str | None:
        """Return a digest of code on which cached runs depend, if there is any."""
        return None

    def tabulate_scores(self, scores: Scores) -> ScoreTable:
        """Return `scores` as a table for the terminal and for reports."""
        class_scores = self.get_class_scores(scores)
        rows = [(score.key[1], f"{score.value:.1f}") for score in class_scores]
        mean = np.mean([score.value for score in class_scores])
        return ScoreTable(("Class", ">Score"), rows, [f"{self.metric_name} {mean:.1f}."])

    def get_score_plot(self, scores: Scores) -> ConfusionPlot | CurvePlot | None:
        """Return the chart that explains `scores` in a report."""
        return None

    def get_preview_field(self, predictor: Predictor) -> str | None:
        """Return the field of class codes that the crop of a report's 3D view needs, if any."""
        return None

    def find_preview_centres(
        self, predictor: Predictor, sampler: CropSampler, rng: np.random.Generator
    ) -> ndarray | None:
        """Return (count, 3) positions that are worth showing, or None if any point will do."""
        return None

    def annotate_preview(
        self, predictor: Predictor, scan: Scan, crop: Cloud, batch: Batch, centre: ndarray
    ) -> Annotations:
        """Return the truth and the prediction for `crop`, whose origin is `centre` in `scan`."""
        return Annotations()

    def simulate_demo(self, root: Path) -> DemoData:
        """Write the simulated files of `pointprime demo` below the directory `root`."""
        raise PointprimeError(f"The task '{self.name}' has no demo.")

    def predict_codes(self, predictor: Predictor, scan: Scan) -> ndarray:
        """Return a class code for each point of `scan`."""
        raise self._make_unsupported_error("predict")

    def predict_probabilities(self, predictor: Predictor, scan: Scan) -> ndarray:
        """Return (points, classes) probabilities for `scan`."""
        raise self._make_unsupported_error("predict_proba")

    def detect_boxes(self, predictor: Predictor, scan: Scan) -> ndarray:
        """Return the rows of the box file of `scan`, as a structured array."""
        raise self._make_unsupported_error("detect")

    def _make_unsupported_error(self, method: str) -> PointprimeError:
        return PointprimeError(f"This model's task is '{self.name}', so it has no {method}().")
