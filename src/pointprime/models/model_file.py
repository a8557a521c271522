"""The format of `model.safetensors`: its metadata, its checksum and its migrations."""

import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from pointprime.errors import PointprimeError
from pointprime.pipeline.spec import FORMAT_VERSION

_METADATA_KEY = "pointprime"  # one key, as the order of several would differ from save to save
_ZERO_BLOCK_BYTES = 4096  # a disk block, which is what a failed copy leaves as zeros

Document = dict[str, Any]


def _migrate_from_version_1(document: Document) -> Document:
    """Version 1 did not record the files whose labels the model was trained on."""
    return document | {"format_version": 2, "training_fingerprints": []}


_MIGRATIONS: dict[int, Callable[[Document], Document]] = {1: _migrate_from_version_1}


class ModelFile(NamedTuple):
    document: Document  # the metadata, migrated to FORMAT_VERSION
    tensors: dict[str, Tensor]
    checksum_matches: bool | None  # None if the file's version has no checksum


def _compute_checksum(document: Document, tensors: dict[str, Tensor]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = hashlib.sha256(json.dumps([document, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def serialise_model(document: Document, tensors: dict[str, Tensor]) -> bytes:
    """Return the file's bytes, with a checksum over the metadata `document` and all `tensors`."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    document = document | {"checksum": _compute_checksum(document, tensors)}
    return safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(document)})


def make_damage_error(path: Path, evidence: object) -> PointprimeError:
    """Return the error for a file that is no intact model, with the first line of `evidence`."""
    reason = str(evidence).partition("\n")[0]
    return PointprimeError(
        f"{path}: is damaged, or is not a pointprime model ({reason}). "
        "Use an undamaged copy of the model."
    )


def read_model_file(path: Path) -> ModelFile:
    """Read a model file of any supported version. It runs no code from the file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            document = json.loads((file.metadata() or {})[_METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        saved_version = document["format_version"]
        if saved_version > FORMAT_VERSION:
            raise PointprimeError(
                f"{path}: has format version {saved_version}, and this pointprime reads up to "
                f"{FORMAT_VERSION}. Upgrade pointprime."
            )
        checksum_matches = None
        if saved_version > 1 or "checksum" in document:
            checksum_matches = document.pop("checksum") == _compute_checksum(document, tensors)
        for version in range(saved_version, FORMAT_VERSION):
            document = _MIGRATIONS[version](document)
    except (safetensors.SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise make_damage_error(path, error) from None
    return ModelFile(document, tensors, checksum_matches)


def find_tensor_mismatch(tensors: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """Describe the first tensor that does not fit the state dict `expected`, if there is one."""
    for name in [*expected, *tensors]:
        if name not in tensors:
            problem = "is missing"
        elif name not in expected:
            problem = "belongs to no layer"
        elif tensors[name].shape != expected[name].shape:
            problem = f"has shape {tuple(tensors[name].shape)}, not {tuple(expected[name].shape)}"
        elif not tensors[name].isfinite().all():
            problem = "is not finite"
        else:
            continue
        return f"the tensor '{name}' {problem}"
    return None


def find_zeroed_tensor(tensors: dict[str, Tensor], padded_names: Collection[str]) -> str | None:
    """Describe the first tensor with zeros that training cannot have produced, if there is one.

    It is the only test of content for a file without a checksum. The tensors in `padded_names`
    are exempt, as inputs that are added to a frozen backbone keep weights of zero.
    """
    for name, tensor in tensors.items():
        if name.endswith("running_var") and not tensor.any():
            return f"the tensor '{name}' is all zeros"
        is_weight = tensor.ndim > 1 and name not in padded_names
        if (
            is_weight
            and bytes(_ZERO_BLOCK_BYTES) in tensor.flatten().view(torch.uint8).numpy().tobytes()
        ):
            return f"the tensor '{name}' has a block of zeros"
    return None
