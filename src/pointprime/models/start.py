"""The model that a run starts from."""

from pointprime.errors import PointprimeError
from pointprime.models.loading import load_model
from pointprime.models.model import Model
from pointprime.pipeline.training_run import inherit_read_options
from pointprime.settings import Settings
from pointprime.training.run_directory import RunDirectory


def load_start(settings: Settings, run: RunDirectory) -> tuple[Model | None, Settings]:
    """Return the model that the setting `init` names, and `settings` with its digest and units."""
    if not settings.init:
        return None, settings.replace(init_sha256=None)
    start = load_model(settings.init)
    if start.path.resolve() == run.model_path.resolve():
        raise PointprimeError(
            f"{run.path}: is the --init run too, which would be lost. Choose another --out."
        )
    return start, inherit_read_options(settings, start.spec).replace(init_sha256=start.sha256)
