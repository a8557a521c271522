"""Keeping the head of a fine-tuned `--init` model, for the classes that it shares with the new."""

import logging

import torch

from pointprime.datasets.classes import Classes, fold_name
from pointprime.pipeline.simulation import copy_head_outputs
from pointprime.pipeline.spec import ModelBase
from pointprime.tasks.segmentation.ground import GroundHead
from pointprime.tasks.segmentation.network import GroundSegmenter, Segmenter

log = logging.getLogger(__name__)


def match_shared_classes(source: Classes, target: Classes) -> dict[int, int]:
    """Return the output index in `source` for each of `target` that has the same name."""
    source_indices = {
        fold_name(source.get_name(code)): index for index, code in enumerate(source.chosen_codes)
    }
    names = (fold_name(target.get_name(code)) for code in target.chosen_codes)
    return {
        index: source_indices[name] for index, name in enumerate(names) if name in source_indices
    }


def transfer_head(start: ModelBase, network: Segmenter, classes: Classes) -> None:
    """Copy what `start` has after its backbone into `network`, if they have a class in common."""
    source = start.network
    if not isinstance(source, Segmenter) or not start.spec.classes:
        return
    if source_indices := match_shared_classes(start.spec.classes, classes):
        copy_heads(source, network, source_indices)
        names = [classes.get_name(classes.codes[index]) for index in source_indices]
        log.info(f"The head of --init is kept for {', '.join(names)}.")


def copy_heads(source: Segmenter, network: Segmenter, source_indices: dict[int, int]) -> None:
    """Copy the layers after the backbone. `source_indices` are by the outputs of `network`."""
    network.decoder.load_state_dict(source.decoder.state_dict())
    copy_head_outputs(source.head, network.head, source_indices)
    if isinstance(source, GroundSegmenter) and isinstance(network, GroundSegmenter):
        _copy_ground_head(source.ground_head, network.ground_head, source_indices)


@torch.no_grad()
def _copy_ground_head(source: GroundHead, target: GroundHead, indices: dict[int, int]) -> None:
    """Inputs that `source` lacks come last, and start with no effect."""
    target.voxel_layer.load_state_dict(source.voxel_layer.state_dict())
    target.point_layer.weight.zero_()
    target.point_layer.weight[:, : source.point_layer.in_features] = source.point_layer.weight
    target.output_layer.weight[list(indices)] = source.output_layer.weight[list(indices.values())]
