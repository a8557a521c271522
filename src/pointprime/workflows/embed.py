"""`embed`: write every point's features, and a copy of the file coloured by them."""

from functools import partial
from pathlib import Path
from typing import Any

from pointprime.datasets.discovery import Data
from pointprime.models.loading import load_model
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.embedding import plan_embedding
from pointprime.pipeline.outputs import OutputWriter
from pointprime.pipeline.verb import define_verb
from pointprime.report.pca_colours import PcaColours
from pointprime.results import OutputResult
from pointprime.settings import InferenceOptions
from pointprime.storage.directory import open_output_directory
from pointprime.storage.manifest import OutputKind


@define_verb
def embed(
    run: PathLike,
    data: Data,
    out: PathLike,
    *,
    device: str = "auto",
    devices: int = 1,
    tile_points: int | None = None,
    overwrite: bool = False,
    **read_options: Any,
) -> OutputResult:
    """For each file of `data`, write `NAME.features.npy` and a coloured copy under `out`."""
    options = InferenceOptions.from_arguments(read_options, tile_points=tile_points)
    model = load_model(run)
    predictor = model.make_predictor(device, options, Path(out))
    plan_output = partial(plan_embedding, predictor, PcaColours().colour_features)
    with open_output_directory(out, OutputKind.PREDICTION, overwrite) as directory:
        writer = OutputWriter(directory, predictor, model.path, {"verb": "embed"})
        return writer.write_outputs(data, plan_output)
