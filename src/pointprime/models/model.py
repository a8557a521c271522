"""A saved model, and prediction on arrays."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy import ndarray
from numpy.typing import ArrayLike

from pointprime.data.scan import NOT_LAST_RETURN, Scan
from pointprime.errors import PointprimeError
from pointprime.io.field_names import find_field
from pointprime.io.memory import ArrayFile
from pointprime.io.pointfile import COLOURS
from pointprime.pipeline.embedding import compute_scan_features
from pointprime.pipeline.predictor import Predictor
from pointprime.pipeline.spec import ModelBase
from pointprime.pipeline.task import Task
from pointprime.settings import InferenceOptions
from pointprime.storage.digests import get_digest
from pointprime.tasks.registry import get_task
from pointprime.torch_state import use_default_torch_state

_ARRAY_OPTIONS = (
    "units",
    "vertical_units",
    "up_axis",
    "votes",
    "min_score",
    "tile_points",
    "vegetation_heights",
    "assume_airborne",
)


@dataclass(frozen=True, repr=False)
class Model(ModelBase):
    """A model that `load_model` has read from the file `path`.

    Its methods take (points, 3) coordinates `xyz`, as a file that states no units would have them:
    in the units of the training data, by default metres with z up. Each keyword argument is one of:

    - a field of shape (points,) that the model takes as an input, such as `intensity`,
      `return_number` or `number_of_returns`; `withheld`; or `colour`, of shape (points, 3)
    - an option of the command: `device`, `units`, `vertical_units`, `up_axis`, `votes`,
      `min_score`, `tile_points`, `vegetation_heights` or `assume_airborne`
    """

    path: Path

    def __repr__(self) -> str:
        return f"<Model {self.path}: backbone={self.spec.backbone}, task={self.spec.task}>"

    @property
    def sha256(self) -> str:
        """The digest of the model's file."""
        return get_digest(self.path)

    @property
    def task(self) -> Task:
        """What the model was fine-tuned for. A model that is only pretrained raises an error."""
        if self.spec.task is None:
            raise PointprimeError(
                f"{self.path}: is only pretrained, so it knows no classes. "
                "Give it to finetune as --init first, or use embed."
            )
        return get_task(self.spec.task)

    @property
    def class_codes(self) -> tuple[int, ...]:
        """The user's code of each class, in the order of the columns of `predict_proba`."""
        return self.spec.classes.codes if self.spec.classes else ()

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class, in the order of `class_codes`."""
        classes = self.spec.classes
        return tuple(map(classes.get_name, classes.codes)) if classes else ()

    def make_predictor(
        self, device: str, options: InferenceOptions, spill_directory: Path | None = None
    ) -> Predictor:
        """Return the predictor that the commands and the methods below have in common."""
        if options.votes > 1 and not (self.spec.task and self.task.supports_votes):
            raise PointprimeError("--votes is for models that segment.")
        classes = self.spec.classes if self.spec.task and self.task.labels_points else None
        if classes is None and (options.keep_classes or options.merge or options.min_points):
            raise PointprimeError(
                "--keep-classes, --merge and --min-points are for models that segment."
            )
        if (options.height or options.vegetation_heights) and (
            classes is None or classes.ground_index is None
        ):
            raise PointprimeError(
                "--height and --vegetation-heights need a model that labels a class named ground."
            )
        if options.vegetation_heights and classes:
            classes.check_vegetation_bands()
        return Predictor(self, device, options, spill_directory)

    @use_default_torch_state()
    def predict(self, xyz: ArrayLike, **arguments: Any) -> ndarray:
        """Return the (points,) class codes that the command `predict` would write."""
        return self.task.predict_codes(*self._open_arrays(xyz, arguments))

    @use_default_torch_state()
    def predict_proba(self, xyz: ArrayLike, **arguments: Any) -> ndarray:
        """Return (points, classes) float32 probabilities, in the order of `class_codes`.

        The rows of withheld, no-data and low-noise points are NaN.
        """
        return self.task.predict_probabilities(*self._open_arrays(xyz, arguments))

    @use_default_torch_state()
    def embed(self, xyz: ArrayLike, **arguments: Any) -> ndarray:
        """Return the backbone's (points, width) float32 features, as the command `embed` would.

        The rows of withheld, no-data and low-noise points are NaN.
        """
        return compute_scan_features(*self._open_arrays(xyz, arguments))

    @use_default_torch_state()
    def detect(self, xyz: ArrayLike, **arguments: Any) -> ndarray:
        """Return a structured array with the rows and columns of the box file of `predict`."""
        return self.task.detect_boxes(*self._open_arrays(xyz, arguments))

    def _open_arrays(self, xyz: ArrayLike, arguments: dict[str, Any]) -> tuple[Predictor, Scan]:
        device = str(arguments.pop("device", None) or "auto")
        given_options = {name: arguments.pop(name) for name in _ARRAY_OPTIONS if name in arguments}
        options = InferenceOptions.from_options(**given_options)
        predictor = self.make_predictor(device, options)
        fields = {name: values for name, values in arguments.items() if values is not None}
        file = ArrayFile(xyz, fields)
        required = [name for name in predictor.config.inputs.fields if name != NOT_LAST_RETURN]
        missing = [name for name in required if not find_field(name, file.fields)]
        if missing:
            keywords = dict.fromkeys("colour" if name in COLOURS else name for name in missing)
            raise PointprimeError(
                f"{self.path}: takes inputs besides xyz. Pass {'=, '.join(keywords)}= as well."
            )
        return predictor, Scan(file, options.read_options, predictor.default_read_options)
