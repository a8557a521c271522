"""The pretraining objectives, by the name that the setting `method` takes."""

import pkgutil

from torch import nn

from pointprime.backbones.encoding import Backbone
from pointprime.errors import PointprimeError
from pointprime.objectives.options import bind_objective_options
from pointprime.objectives.scenes import Byol, DepthContrast
from pointprime.objectives.shapes import Shapes
from pointprime.objectives.volumes import Volumes
from pointprime.settings import Settings
from pointprime.subprocesses import repeat_on_all_ranks

Objective = type[nn.Module]

BUILT_IN_OBJECTIVES: dict[str, Objective] = {
    "shapes": Shapes,
    "volumes": Volumes,
    "depthcontrast": DepthContrast,
    "byol": Byol,
}
_objectives = dict(BUILT_IN_OBJECTIVES)


@repeat_on_all_ranks
def register_objective(objective: Objective, name: str | None = None) -> str:
    """Make a class available as `method=name`, and return the name.

    Args:
        objective: A `torch.nn.Module` whose constructor takes the backbone first, and whose
            `forward` takes a `Batch` and returns a dictionary of named scalar losses.
        name: By default `module:Class`.
    """
    if not (isinstance(objective, type) and issubclass(objective, nn.Module)):
        raise PointprimeError(
            f"method must be a name, or a subclass of torch.nn.Module, not {objective!r:.80}."
        )
    for built_in_name, built_in in BUILT_IN_OBJECTIVES.items():
        if name is None and objective is built_in:
            return built_in_name
        if name == built_in_name:
            raise PointprimeError(f"The method '{name}' is built in. Choose another name.")
    name = name or f"{objective.__module__}:{objective.__name__}"
    _objectives[name] = objective
    return name


def is_loadable_objective(name: str) -> bool:
    """Return whether `name` is registered, or has the form `module:Class`."""
    return name in _objectives or ":" in name


def load_objective(method: str | Objective) -> str:
    """Register the objective that a user gives as a class or as `module:Class`. Return its name.

    This may import a module, so it must be called only with a name that the user gave, and never
    with one from a run directory.
    """
    if not isinstance(method, str):
        return register_objective(method)
    if ":" in method and method not in _objectives:
        try:
            objective = pkgutil.resolve_name(method)
        except (ImportError, AttributeError, ValueError, SyntaxError) as error:
            raise PointprimeError(
                f"method = '{method}' cannot be imported ({error}). Give it as module:Class, with "
                "the module in the current directory or on PYTHONPATH."
            ) from None
        register_objective(objective, method)
    get_objective(method)
    return method


def get_objective(name: str) -> Objective:
    """Return a registered objective. It imports nothing."""
    if name in _objectives:
        return _objectives[name]
    if ":" in name:
        raise PointprimeError(f"The run's method is not loaded. Pass --method {name} again.")
    raise PointprimeError(
        f"Bad setting: method = '{name}'. Use one of {', '.join(_objectives)}, or module:Class."
    )


def get_view_count(name: str) -> int:
    """Return how many views of each crop the objective passes through the backbone."""
    return getattr(get_objective(name), "view_count", 1)


def build_objective(backbone: Backbone, settings: Settings) -> nn.Module:
    """Construct the objective `settings.method` around `backbone`."""
    objective_class = get_objective(settings.method)
    objective = objective_class(backbone, **bind_objective_options(objective_class, settings))
    if backbone not in objective.modules():
        raise PointprimeError(
            f"{settings.method} does not contain the backbone that it is given, so that would be "
            "saved untrained. Assign it in the constructor, as in self.backbone = backbone."
        )
    return objective
