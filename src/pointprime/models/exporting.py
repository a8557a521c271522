"""Writing a model's backbone as the checkpoint file of another toolbox."""

import io
import secrets
from pathlib import Path

import torch

from pointprime.backbones.export import check_toolbox, is_export, make_checkpoint
from pointprime.errors import PointprimeError
from pointprime.io.atomic import write_atomically
from pointprime.models.model import Model
from pointprime.results import ExportResult


def export_backbone(model: Model, toolbox: str, target: Path, overwrite: bool) -> ExportResult:
    """Write the checkpoint to `target`. This rescales the first layer of `model` in place."""
    check_toolbox(toolbox, model.spec.backbone, model.path)
    _check_target(target, model, overwrite)
    checkpoint, requirements = make_checkpoint(model.backbone, model.spec.preparation, toolbox)
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    with write_atomically(target, key=secrets.token_hex()) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
    tensor_count = len(next(iter(checkpoint.values())))
    return {"out": str(target), "format": toolbox, "tensors": tensor_count, "needs": requirements}


def _check_target(target: Path, model: Model, overwrite: bool) -> None:
    if not target.exists():
        return
    if target.samefile(model.path):
        raise PointprimeError(f"{target}: is the model itself. Choose another --out.")
    if not is_export(target):
        raise PointprimeError(
            f"{target}: exists, and is not an export of pointprime, so it is never overwritten. "
            "Move it away, or choose another --out."
        )
    if not overwrite:
        raise PointprimeError(f"{target}: exists. Choose another --out, or pass --overwrite.")
