"""`export`: a backbone, as another toolbox's checkpoint."""

from pathlib import Path

from pointprime.models.exporting import export_backbone
from pointprime.models.loading import load_model
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.verb import define_verb
from pointprime.results import ExportResult


@define_verb
def export(run: PathLike, to: str, out: PathLike, *, overwrite: bool = False) -> ExportResult:
    """Write the backbone of `run` for votenet, mmdetection3d or spconv, for `torch.load`.

    The weights take that toolbox's inputs, in its order and on its scale. `overwrite` replaces an
    earlier export, and no other file.
    """
    return export_backbone(load_model(run), to, Path(out), overwrite)
