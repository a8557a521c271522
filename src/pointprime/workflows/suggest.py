"""`suggest`: choose the points to label next."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pointprime.datasets.discovery import Data, find_files
from pointprime.datasets.labels.source import LabelSource
from pointprime.errors import PointprimeError
from pointprime.models.loading import load_model
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.inputs import make_scan_opener, open_scans
from pointprime.pipeline.training_run import inherit_read_options
from pointprime.pipeline.verb import define_verb
from pointprime.report.labelling import check_outputs, write_suggestions
from pointprime.results import SuggestionResult
from pointprime.settings import InferenceOptions, Settings
from pointprime.tasks.segmentation.few_labels.suggestion import suggest_points


@define_verb
def suggest(
    run: PathLike,
    data: Data,
    out: PathLike,
    *,
    count: int | None = None,
    labels: PathLike | None = None,
    names: Mapping[int, str] | None = None,
    seed: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    **read_options: Any,
) -> SuggestionResult:
    """Write the `count` most informative points of `data` to the CSV `out`, with empty classes.

    They are chosen by the features and predictions of the model `run`, given the file `labels`.
    A page to label them in goes beside `out`, and offers the classes `names` too. `overwrite`
    replaces earlier suggestions, but never any that have a class filled in.
    """
    options = InferenceOptions.from_arguments(read_options, count=count)
    table_path = Path(out)
    check_outputs(table_path, overwrite)
    model = load_model(run)
    settings = Settings.from_options(**dict(options.read_options), names=names, seed=seed)
    settings = inherit_read_options(settings, model.spec)
    predictor = model.make_predictor(device, options)
    source = None if labels is None else LabelSource.from_path(Path(labels))
    paths = find_files(data, "pretrain", None, [table_path, *(source.paths if source else ())])
    scans = open_scans(paths, make_scan_opener(settings), predictor.config.inputs.fields)
    directory = table_path.absolute().parent
    suggestions = suggest_points(predictor, scans, source, options.count, settings, directory)
    if not suggestions.points:
        raise PointprimeError(f"{labels}: labels every point already, so none is left to suggest.")
    has_polygons = source and any(label.polygon is not None for label in source.labels)
    check_outputs(table_path, overwrite)
    voxel_size = predictor.config.scale
    return write_suggestions(suggestions, scans, voxel_size, table_path, not has_polygons)
