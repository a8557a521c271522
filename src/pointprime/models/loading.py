"""Loading and saving models."""

import os
from collections.abc import Sequence
from pathlib import Path

from pointprime.backbones.encoding import Backbone
from pointprime.backbones.registry import BACKBONES
from pointprime.data.inputs import Inputs
from pointprime.datasets.discovery import convert_to_path_text
from pointprime.distributed import run_on_main_process
from pointprime.errors import PointprimeError
from pointprime.models.model import Model
from pointprime.models.model_file import (
    find_tensor_mismatch,
    find_zeroed_tensor,
    make_damage_error,
    read_model_file,
    serialise_model,
)
from pointprime.pipeline.spec import ModelBase, ModelSpec, wrap_backbone
from pointprime.seeding import seed_torch
from pointprime.settings import Input
from pointprime.storage.directory import open_output_directory
from pointprime.storage.manifest import OutputKind
from pointprime.tasks.registry import get_task
from pointprime.torch_state import use_default_torch_state
from pointprime.training.checkpoint import check_finite
from pointprime.training.run_directory import CONFIG_FILE, MODEL_FILE

AIRBORNE_NAME = "airborne"
AIRBORNE_PATH = Path(__file__).with_name("airborne.safetensors")


def get_model_reference(run: str | os.PathLike[str]) -> str:
    """Return the name of the built-in model if `run` means that, or else its absolute path."""
    is_built_in = os.fspath(run) == AIRBORNE_NAME and not os.path.lexists(run)
    return AIRBORNE_NAME if is_built_in else str(Path(run).absolute())


@use_default_torch_state()
def load_model(run: str | os.PathLike[str]) -> Model:
    """Load the model of a run directory or a model file, on the CPU and ready to predict.

    `"airborne"` is the model that comes with the package, unless a path of that name exists.
    It runs no code from the file, and imports no module that the file names.

    Raises:
        PointprimeError: If the file is missing, damaged or of a later format version.
    """
    run = convert_to_path_text(run, "run")
    path = Path(run) / MODEL_FILE if Path(run).is_dir() else Path(run)
    if get_model_reference(run) == AIRBORNE_NAME:
        path = AIRBORNE_PATH
    if not path.is_file():
        raise PointprimeError(
            f"{path}: no such model. Name the directory of a finished run, or its {MODEL_FILE}. "
            f"The model that comes with pointprime is named {AIRBORNE_NAME}."
        )
    file = read_model_file(path)
    model = _build_saved_model(path, file.document)
    damage = find_tensor_mismatch(file.tensors, model.network.state_dict())
    if file.checksum_matches is False:
        damage = damage or "its checksum does not match its content"
    elif file.checksum_matches is None:
        padded_names = [f"backbone.{name}" for name in model.backbone.padded_weights]
        damage = damage or find_zeroed_tensor(file.tensors, padded_names)
    if damage:
        raise make_damage_error(path, damage)
    model.network.load_state_dict(file.tensors)
    return model


def _build_saved_model(path: Path, document: dict[str, object]) -> Model:
    try:
        spec = ModelSpec.model_validate(document)
    except ValueError as error:
        raise make_damage_error(path, error) from None
    try:
        build_network = get_task(spec.task).build_network if spec.task else wrap_backbone
    except PointprimeError:
        raise PointprimeError(
            f"{path}: is for the task '{spec.task}', which is not registered. Import the module "
            "that calls register_task for it first."
        ) from None
    try:
        with seed_torch(0):  # leaves the caller's random numbers as they were
            return Model(spec, build_network(spec, spec.build_backbone()).eval(), path)
    except (ValueError, RuntimeError, TypeError, AssertionError, KeyError) as error:
        raise make_damage_error(path, error) from None


def convert_to_bytes(model: ModelBase, path: Path) -> bytes:
    """Return the content of the model's file. `path` names that file in an error."""
    tensors = model.network.state_dict()
    check_finite(tensors, path)
    return serialise_model(model.spec.model_dump(mode="json"), tensors)


@use_default_torch_state()
def save_backbone(
    backbone: Backbone,
    out: str | os.PathLike[str],
    *,
    inputs: Sequence[Input] = (),
    overwrite: bool = False,
) -> Path:
    """Save a backbone from a custom training loop, for `--init`, `embed` and `export`.

    Args:
        backbone: A `SparseUNet` or a `PointNet2`, on any device.
        out: The directory in which to write `model.safetensors`.
        inputs: The names of the channels that it takes in `Batch.inputs`, in order. Intensity is
            taken to be between 0 and 1.
        overwrite: Whether to replace an earlier model that pointprime wrote there.

    Returns:
        The path of the model file.
    """
    name = next((name for name, cls in BACKBONES.items() if type(backbone) is cls), None)
    if name is None:
        class_names = " or ".join(cls.__name__ for cls in BACKBONES.values())
        raise PointprimeError(f"backbone must be a {class_names}, not {type(backbone).__name__}.")
    out = convert_to_path_text(out, "out")
    config, options = backbone.to_config(Inputs.from_options(names=inputs))
    spec = ModelSpec(backbone=name, backbone_options=options, preparation=config)
    with seed_torch(0):
        copy = spec.build_backbone()
    tensors = backbone.state_dict()
    check_finite(tensors, Path(out, MODEL_FILE))
    if mismatch := find_tensor_mismatch(tensors, copy.state_dict()):
        raise PointprimeError(
            f"The backbone cannot be saved with inputs={list(inputs)}: {mismatch}. Name each of "
            "its input channels, as in inputs=['intensity']."
        )
    copy.load_state_dict(tensors)
    with open_output_directory(out, OutputKind.RUN, overwrite) as directory:
        path = directory.path / MODEL_FILE

        def write_model() -> None:
            if (directory.path / CONFIG_FILE).exists():
                raise PointprimeError(f"{out}: holds a training run. Choose another directory.")
            if path.exists() and not overwrite:
                raise PointprimeError(f"{path}: exists. To replace it, pass overwrite=True.")
            content = convert_to_bytes(ModelBase(spec, wrap_backbone(spec, copy)), path)
            directory.write_bytes(Path(MODEL_FILE), content)

        run_on_main_process(write_model)
    return path
