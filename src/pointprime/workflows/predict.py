"""`predict`: write a copy of each file with its labels, or its boxes beside it."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pointprime.datasets.discovery import Data, find_files
from pointprime.datasets.submission import SUBMISSION_FILE, check_submission, write_submission
from pointprime.distributed import is_main_process
from pointprime.models.loading import load_model
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.outputs import OutputWriter
from pointprime.pipeline.verb import define_verb
from pointprime.results import OutputResult
from pointprime.settings import InferenceOptions
from pointprime.storage.directory import open_output_directory
from pointprime.storage.manifest import OutputKind


@define_verb
def predict(
    run: PathLike,
    data: Data,
    out: PathLike,
    *,
    keep_classes: Sequence[int] | None = None,
    merge: Mapping[int, int] | None = None,
    confidence: bool = False,
    height: bool = False,
    vegetation_heights: tuple[float, float] | None = None,
    min_score: float | None = None,
    votes: int | None = None,
    submission: bool = False,
    label_field: str | None = None,
    device: str = "auto",
    devices: int = 1,
    tile_points: int | None = None,
    overwrite: bool = False,
    **read_options: Any,
) -> OutputResult:
    """Apply the model `run` to every file of `data`, and write the results under `out`.

    Up-to-date outputs are skipped. Errors in bad files are raised after the others are written.
    Adjacent files are predicted as one survey. Points that have one of `keep_classes` in the input
    keep it, and `merge` maps predicted codes to others.
    `height` adds each point's height above the predicted ground, and `vegetation_heights` gives
    the two heights in metres that divide vegetation into codes 3, 4 and 5.
    `submission` also packs SemanticKITTI's test sequences into `submission.zip`.
    """
    output_options: dict[str, Any] = {
        "confidence": confidence,
        "min_score": min_score,
        "label_field": label_field,
        "votes": votes,
    }
    later_options: dict[str, Any] = {
        "height": height,
        "vegetation_heights": vegetation_heights,
        "keep_classes": keep_classes,
        "merge": merge,
    }
    options = InferenceOptions.from_arguments(
        read_options, tile_points=tile_points, **output_options, **later_options
    )
    # Options that 0.1.0 lacked count only if they are set, so that its outputs stay current.
    output_options |= options.model_dump(include=set(later_options), exclude_defaults=True)
    model = load_model(run)
    predictor = model.make_predictor(device, options, Path(out))
    plan_output = partial(model.task.plan_output, predictor)
    with open_output_directory(out, OutputKind.PREDICTION, overwrite) as directory:
        if submission:
            check_submission(
                model.spec.classes if model.task.labels_points else None,
                find_files(data, "predict"),
            )
            directory.check_writable(SUBMISSION_FILE)
        writer = OutputWriter(directory, predictor, model.path, output_options)
        result = writer.write_outputs(data, plan_output, model.task.labels_points)
        if submission:
            result["submission"] = str(directory.path / SUBMISSION_FILE)
            if is_main_process():
                write_submission(directory, list(map(dict, result["files"])))
    return result
