"""The ways of training that are compared with training from scratch."""

from importlib.util import find_spec
from typing import Any, NamedTuple, Self

from pointprime.errors import PointprimeError, import_optional
from pointprime.objectives.registry import (
    BUILT_IN_OBJECTIVES,
    is_loadable_objective,
    load_objective,
)
from pointprime.settings import Settings
from pointprime.tasks.registry import get_task

MODIFIERS = ("simulated", "self-training", "frozen", "third")
LONGER_SCRATCH = "longer scratch"  # the baseline that trains as long as the slowest variant
SIMULATED_METHOD = "shapes"  # the only one that simulated scenes can be added to


class Variant(NamedTuple):
    """A pretraining method, or None for random weights, and how the network is fine-tuned."""

    method: str | None = None
    is_simulated: bool = False  # whether labels of simulated scenes supervise pretraining
    self_trains: bool = False
    is_frozen: bool = False  # whether only the head is trained
    is_third_length: bool = False  # whether it is fine-tuned for a third of the steps
    baseline_name: str = "scratch"  # its name, if it has no method and no modifier

    @classmethod
    def from_name(cls, name: str, task: str) -> Self:
        """Parse an item of `methods`, such as `shapes+frozen`, and import its objective."""
        if name == FOREST.name:
            _check_forest_is_available(task)
        if name in (SCRATCH.name, FOREST.name):
            return cls(baseline_name=name)
        parts = name.split("+")
        methods = [part for part in parts if part not in MODIFIERS]
        if len(methods) > 1 or not all(map(is_loadable_objective, methods)):
            raise PointprimeError(
                f"--methods has '{name}'. Use one of {', '.join(BUILT_IN_OBJECTIVES)}, "
                f"module:Class, or any of {', '.join(MODIFIERS)}, or join them as in "
                "shapes+self-training. The baseline forest stands alone."
            )
        if "self-training" in parts and not get_task(task).supports_self_training:
            raise PointprimeError(
                f"--methods has '{name}', but the task '{task}' cannot self-train."
            )
        if "simulated" in parts and methods not in ([], [SIMULATED_METHOD]):
            raise PointprimeError(
                f"--methods has '{name}', but simulated goes alone or with {SIMULATED_METHOD}."
            )
        return cls(
            load_objective(methods[0]) if methods else None,
            is_simulated="simulated" in parts,
            self_trains="self-training" in parts,
            is_frozen="frozen" in parts,
            is_third_length="third" in parts,
        )

    @property
    def name(self) -> str:
        """The method and the modifiers, joined by '+'."""
        flags = (self.is_simulated, self.self_trains, self.is_frozen, self.is_third_length)
        parts = [self.method] if self.method else []
        parts += [modifier for modifier, is_set in zip(MODIFIERS, flags) if is_set]
        return "+".join(parts) or self.baseline_name

    @property
    def pretraining_name(self) -> str | None:
        """The name that the variants with the same pretraining share, or None without any."""
        pretraining = Variant(self.method, self.is_simulated)
        return None if pretraining == SCRATCH else pretraining.name

    def get_pretraining_settings(self) -> dict[str, Any]:
        """Return its objective, and its share of simulated crops unless that is to be derived."""
        if not self.is_simulated:
            return {"method": self.method, "simulation": {"share": 0}}
        if not self.method:
            return {"method": SIMULATED_METHOD, "simulation": {"share": 1}}
        return {"method": self.method}


SCRATCH = Variant()
FOREST = Variant(baseline_name="forest")


def _check_forest_is_available(task: str) -> None:
    if task != "segment":
        raise PointprimeError(f"--methods has 'forest', which cannot do the task '{task}'.")
    import_optional("sklearn", "probe", "The baseline 'forest'")


def get_default_variants(settings: Settings, is_method_given: bool, has_labels: bool) -> list[str]:
    """Return the given method, or else the variants that suit the kind of labels.

    `has_labels` is whether they come from `--labels`. Simulated variants may not suit the data.
    """
    if is_method_given:
        return [settings.method]
    simulated = f"{SIMULATED_METHOD}+simulated"
    self_trained = ["self-training", f"{settings.method}+self-training"]
    if has_labels:
        baselines = [FOREST.name] if find_spec("sklearn") else []
        return [*baselines, *self_trained, f"{simulated}+self-training"]
    can_self_train = get_task(settings.task).supports_self_training
    return [*BUILT_IN_OBJECTIVES, simulated, *(self_trained if can_self_train else ())]
