"""The training set-up of segmentation."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from pointprime.backbones.encoding import Backbone
from pointprime.data.crops import CropSampler
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.scan import ASPRS_NOISE_CODES, Scan
from pointprime.data.sources import list_class_sets
from pointprime.data.statistics import DataStatistics
from pointprime.data.stripe_mix import StripeMix
from pointprime.datasets.classes import Classes
from pointprime.datasets.dataset import Scheme
from pointprime.datasets.voxel_defaults import is_airborne
from pointprime.errors import PointprimeError
from pointprime.objectives.cross_entropy import compute_class_weights
from pointprime.pipeline.defaults import DefaultsPolicy
from pointprime.pipeline.spec import ModelSpec
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.tasks.segmentation.batches import (
    ClassSampler,
    SegmentationBatches,
    SelfTrainingBatches,
)
from pointprime.tasks.segmentation.class_discovery import divide_set_counts, find_classes
from pointprime.tasks.segmentation.few_labels.matching import match_by_definition
from pointprime.tasks.segmentation.few_labels.procedure import (
    has_few_labels,
    initialise_matched_head,
    prepare_few_labels,
)
from pointprime.tasks.segmentation.head_transfer import transfer_head
from pointprime.tasks.segmentation.network import Segmenter
from pointprime.tasks.segmentation.partial_labels import LabelTable
from pointprime.tasks.segmentation.self_training import SelfTraining

log = logging.getLogger(__name__)

STRIPE_MIX_PROBABILITY = 0.7
AIRBORNE_AUGMENTATION = {"slope": 0.35, "thin": 0.35}
NOISE_SHARE = 0.02  # of the points, that simulated noise counts as in the class weights
MAX_CLICKED_POINTS = 50_000
MAX_VOXEL_RATIO = 8  # between the voxel sizes that the labelled and the unlabelled data need


def _derive_augmentation(config: PreprocessingConfig, scheme: Scheme) -> dict[str, Any]:
    # Stripes of two crops have no common ground surface.
    can_mix = config.sampler.keeps_density and "ground" not in config.inputs.names
    augmentation = {"mix": STRIPE_MIX_PROBABILITY if can_mix else 0}
    return augmentation | AIRBORNE_AUGMENTATION if is_airborne(config.scale) else augmentation


def prepare_segmentation(
    request: TrainingRequest, build_network: Callable[[ModelSpec, Backbone], nn.Module]
) -> TrainingSetup:
    """Read the labels, and return a segmenter with its batches."""
    derived = request.derive_settings(DefaultsPolicy(derive_augmentation=_derive_augmentation))
    settings = derived.settings
    config = derived.spec.preparation
    if request.unlabelled:
        _check_similar_spacing(request.scans, request.unlabelled)
    sampler = request.make_sampler(derived, settings.label_field or "classification")
    code_counts = sampler.cache.count_codes()
    file_code_counts = sum(sampler.cache.file_code_counts, Counter())
    classes = find_classes(file_code_counts, request.scans, settings)
    stripe_mix = StripeMix(settings.augmentation, config.scale)
    _check_ground_input(request, classes)
    class_sets = list_class_sets(settings.sources)
    label_table = None
    if class_sets or settings.ground_tolerance:
        label_table = LabelTable(classes, class_sets, settings.ground_tolerance, config.scale)
    class_sampler = ClassSampler(code_counts, classes)
    batches = SegmentationBatches(
        sampler, class_sampler, classes, stripe_mix, settings.rare_crops, label_table
    )

    spec = derived.spec.model_copy(update={"task": settings.task, "classes": classes})
    model = request.build_model(spec, build_network)
    network = model.network
    assert isinstance(network, Segmenter)
    if request.start:
        transfer_head(request.start, network, classes)
    sampled_counts = _count_sampled_codes(sampler, classes)
    if label_table:
        network.partial_loss = label_table.build_loss(sampled_counts, settings.class_balance)
    totals = classes.count_class_points(divide_set_counts(sampled_counts, settings))
    class_counts = torch.tensor([totals[code] for code in classes.codes])
    network.class_weights.copy_(compute_class_weights(class_counts, settings.class_balance))
    network.lovasz_weight = settings.lovasz
    setup = TrainingSetup(settings, model, network, batches)
    if has_few_labels(request, classes.count_class_points(file_code_counts).total()):
        return prepare_few_labels(request, setup)
    if request.start and request.start.spec.simulation:
        matches = match_by_definition(request.start.spec.simulation, classes)
        initialise_matched_head(network, request.start, matches)
    if not request.unlabelled:
        return setup
    module = SelfTraining(network, stripe_mix, settings.self_training)
    unlabelled_sampler = request.make_sampler(derived, scans=request.unlabelled)
    return TrainingSetup(settings, model, module, SelfTrainingBatches(batches, unlabelled_sampler))


def _check_ground_input(request: TrainingRequest, classes: Classes) -> None:
    """Refuse the input `ground` without such a class. One that is only inherited is left out."""
    is_inherited = request.start and "ground" in request.start.spec.preparation.inputs.names
    is_requested = "ground" in (request.settings.inputs or ())
    if is_requested and not is_inherited and classes.ground_index is None:
        raise PointprimeError(
            "The input 'ground' needs a class of that name, as in --name 2=ground."
        )


def _count_sampled_codes(sampler: CropSampler, classes: Classes) -> Counter[int]:
    """Return the cached points of each code, scaled by how often their files are sampled."""
    scales = sampler.point_weights / sampler.point_weights.min()
    counts = Counter[int]()
    for file_counts, scale in zip(sampler.cache.cached_code_counts, scales.tolist()):
        counts.update({code: round(scale * count) for code, count in file_counts.items()})
    if classes.has_noise_outputs:
        counts.update(dict.fromkeys(ASPRS_NOISE_CODES, round(NOISE_SHARE * counts.total())))
    return counts


def _check_similar_spacing(scans: Sequence[Scan], unlabelled: Sequence[Scan]) -> None:
    """Refuse labelled data that is far sparser than `unlabelled`, like a list of clicks."""
    if sum(scan.file.estimated_point_count for scan in scans) > MAX_CLICKED_POINTS:
        return
    labelled_size = DataStatistics.from_scans(scans).estimate_voxel_size()
    unlabelled_size = DataStatistics.from_scans(unlabelled).estimate_voxel_size()
    if labelled_size > MAX_VOXEL_RATIO * unlabelled_size:
        raise scans[0].file.make_error(
            f"its points need voxels of {labelled_size:g} m, and those of --unlabelled "
            f"{unlabelled_size:g} m. DATA must be whole clouds like those, and a list of "
            "labelled points goes to --labels."
        )
