"""When the procedure for few labels applies, and its training set-up."""

import logging
from collections import Counter
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize, one_hot

from pointprime.data.codes import count_codes
from pointprime.data.crops import CropSampler
from pointprime.datasets.classes import Classes
from pointprime.datasets.simulated.crops import SimulatedCropSampler
from pointprime.datasets.simulated.sources import Simulation
from pointprime.distributed import get_world_size
from pointprime.objectives.cross_entropy import compute_class_weights
from pointprime.pipeline.defaults import Derived
from pointprime.pipeline.simulation import copy_head_outputs
from pointprime.pipeline.spec import ModelBase
from pointprime.pipeline.training_setup import TrainingRequest, TrainingSetup
from pointprime.tasks.segmentation.batches import SegmentationBatches, SelfTrainingBatches
from pointprime.tasks.segmentation.few_labels.batches import DistillationBatches, PropagatedBatches
from pointprime.tasks.segmentation.few_labels.corrected_head import CorrectedHead
from pointprime.tasks.segmentation.few_labels.descriptors import PointDescriber
from pointprime.tasks.segmentation.few_labels.distillation import Distillation
from pointprime.tasks.segmentation.few_labels.features import FeatureSample, sample_features
from pointprime.tasks.segmentation.few_labels.matching import (
    ClassMatches,
    match_by_affinity,
    match_by_definition,
    select_main_matches,
    shares_class_codes,
)
from pointprime.tasks.segmentation.few_labels.prior_probe import PriorProbe
from pointprime.tasks.segmentation.head_transfer import copy_heads
from pointprime.tasks.segmentation.imitation import Imitation, can_teach
from pointprime.tasks.segmentation.network import Segmenter
from pointprime.tasks.segmentation.self_training import SelfTraining

log = logging.getLogger(__name__)

MAX_LABEL_COUNT = 200_000
MAX_LABELLED_SHARE = 0.1  # of the points of the labelled files
LEARNING_RATE = 1e-3  # the default for a pretrained backbone that is not frozen
MAX_DEFAULT_STEPS = 1000  # from an initial model
# From a segmenter, the defaults train only its head:
MAX_CORRECTION_STEPS = 600
CORRECTION_CROPS = 2  # of one step, on each device
HEAD_LEARNING_RATE = 0.01
MIN_MATCHED_CLASSES = 2
ABSENT_CLASS_BIAS = -10
COUNTED_CROPS = 64  # from which the classes' frequencies after propagation are estimated


def has_few_labels(request: TrainingRequest, label_count: int) -> bool:
    """Return the setting `few_labels.enabled`, or else whether `label_count` points are few."""
    if request.settings.few_labels.enabled is not None:
        return request.settings.few_labels.enabled
    point_count = sum(scan.file.estimated_point_count for scan in request.scans)
    return label_count <= min(MAX_LABEL_COUNT, MAX_LABELLED_SHARE * point_count)


def initialise_matched_head(network: Segmenter, start: ModelBase, matches: ClassMatches) -> None:
    """Copy the simulated head of `start` into that of `network`, if any class is matched."""
    assert start.spec.simulation
    if matches:
        indices = select_main_matches(start.spec.simulation, matches)
        copy_head_outputs(start.simulated_head, network.head, indices)


def prepare_few_labels(request: TrainingRequest, setup: TrainingSetup) -> TrainingSetup:
    """Adapt `setup`, whose module is a `Segmenter` on `SegmentationBatches`, to few labels."""
    changes: dict[str, object] = {
        "few_labels": setup.settings.few_labels.model_dump() | {"enabled": True}
    }
    is_rate_given = "learning_rate" in request.settings.model_fields_set
    if request.start and not (is_rate_given or setup.settings.freeze):
        changes["learning_rate"] = LEARNING_RATE
    setup = replace(
        setup,
        settings=setup.settings.replace(**changes),
        max_default_steps=MAX_DEFAULT_STEPS if request.start else None,
    )
    assert isinstance(setup.batches, SegmentationBatches)
    if request.start and request.start.spec.simulation:
        backbone = setup.model.backbone.eval()
        sample = sample_features(
            lambda batch: backbone(batch).point_features, setup.batches, setup.settings.seed, 2
        )
        matches = _match_classes(request.start, setup.batches.classes, sample)
        if len(set(matches.values())) >= MIN_MATCHED_CLASSES:
            return _prepare_distillation(request, setup, sample, matches)
        log.info("The classes do not match the simulated ones, so the simulated head is not used.")
    elif request.start and can_teach(request.start, setup.model.spec.preparation):
        return _prepare_correction(request, setup) or _prepare_propagation(request, setup)
    return _prepare_propagation(request, setup)


def _prepare_correction(request: TrainingRequest, setup: TrainingSetup) -> TrainingSetup | None:
    """Correct the initial segmenter by the labels, and train on its predictions.

    Returns None if its classes are not those of the labels.
    """
    network, batches = setup.module, setup.batches
    assert request.start and isinstance(network, Segmenter)
    assert isinstance(batches, SegmentationBatches)
    describer = PointDescriber(request.start)
    sample = sample_features(describer, batches, setup.settings.seed, view_count=1)
    if len(sample.labels.unique()) < MIN_MATCHED_CLASSES:
        return None
    head = CorrectedHead(describer, batches.classes, sample)
    if len(set(head.matches.values())) < MIN_MATCHED_CLASSES:
        return None
    log.info("Few points are labelled, so they correct the initial model, which labels the rest.")
    spec = setup.model.spec
    if bounds := head.vegetation_heights:
        log.info(
            "Medium vegetation starts at {:g} m, and high vegetation at {:g} m.".format(*bounds)
        )
        classes = batches.classes.model_copy(update={"vegetation_heights": bounds})
        spec = spec.model_copy(update={"classes": classes})
    requested = request.settings.model_fields_set
    defaults = {"freeze": True, "crops": CORRECTION_CROPS * get_world_size()}
    settings = setup.settings.replace(
        **{name: value for name, value in defaults.items() if name not in requested}
    )
    if settings.freeze and "learning_rate" not in requested:
        settings = settings.replace(learning_rate=HEAD_LEARNING_RATE)
    network.backbone.requires_grad_(not settings.freeze)
    network.class_weights.fill_(1)
    assert isinstance(request.start.network, Segmenter)
    main_matches = {index: source for source, index in reversed(head.matches.items())}
    copy_heads(request.start.network, network, main_matches)
    return replace(
        setup,
        settings=settings,
        model=replace(setup.model, spec=spec),
        module=Imitation(network, nn.Sequential(describer, head), batches.stripe_mix),
        batches=DistillationBatches(
            replace(batches, one_class_probability=1),
            _make_unlabelled_sampler(request, setup),
            None,
            settings.crops,
        ),
        max_default_steps=MAX_CORRECTION_STEPS,
    )


def _make_unlabelled_sampler(request: TrainingRequest, setup: TrainingSetup) -> CropSampler:
    """Return a sampler of all files, as nearly every point of the labelled ones is unlabelled."""
    scans = {scan.path.absolute(): scan for scan in [*request.scans, *request.unlabelled]}
    derived = Derived(setup.settings, setup.model.spec)
    return request.make_sampler(derived, scans=list(scans.values()))


def _prepare_propagation(request: TrainingRequest, setup: TrainingSetup) -> TrainingSetup:
    """Train on geometrically propagated labels, and self-train with a mean teacher."""
    network = setup.module
    assert isinstance(network, Segmenter) and isinstance(setup.batches, SegmentationBatches)
    batches = PropagatedBatches(**vars(setup.batches))
    rngs = np.random.default_rng(setup.settings.seed).spawn(COUNTED_CROPS)
    counts = sum((count_codes(batches.sample_labelled_crop(rng).codes) for rng in rngs), Counter())
    totals = batches.classes.count_class_points(counts)
    # A class that these crops miss is weighted like the rarest that they have.
    class_counts = torch.tensor([totals[code] for code in batches.classes.codes])
    class_counts = class_counts.clamp(min=min(totals.values(), default=1))
    network.class_weights.copy_(compute_class_weights(class_counts, setup.settings.class_balance))
    log.info("Few points are labelled, so their labels are propagated over nearby surfaces.")
    if not (request.start or request.unlabelled):
        return replace(setup, batches=batches)
    settings = setup.settings.self_training.model_copy(
        update={"keep": setup.settings.few_labels.keep}
    )
    return replace(
        setup,
        module=SelfTraining(network, batches.stripe_mix, settings),
        batches=SelfTrainingBatches(batches, _make_unlabelled_sampler(request, setup)),
    )


@torch.no_grad()
def _match_classes(start: ModelBase, classes: Classes, sample: FeatureSample) -> ClassMatches:
    """Return the matches of the classes that have labels in `sample`."""
    simulation = start.spec.simulation
    assert simulation
    labelled_classes = set(sample.labels.tolist())
    matches = match_by_definition(simulation, classes)
    matches = {index: match for index, match in matches.items() if match in labelled_classes}
    if shares_class_codes(simulation, classes):
        return matches
    probabilities = start.simulated_head(sample.features).softmax(1)
    membership = normalize(one_hot(sample.labels, len(classes.codes)).float(), p=1, dim=0)
    return match_by_affinity(matches, (probabilities.T @ membership).numpy())


def _prepare_distillation(
    request: TrainingRequest, setup: TrainingSetup, sample: FeatureSample, matches: ClassMatches
) -> TrainingSetup:
    """Self-train with the initial model as the teacher, beside propagated and simulated labels."""
    start = request.start
    network = setup.module
    batches = setup.batches
    assert start and start.spec.simulation
    assert isinstance(network, Segmenter) and isinstance(batches, SegmentationBatches)
    simulation = start.spec.simulation
    config = setup.model.spec.preparation
    settings = setup.settings.replace(
        self_training=setup.settings.self_training.model_dump() | {"start": 0}
    )
    class_count = len(batches.classes.codes)
    head = deepcopy(start.simulated_head).requires_grad_(False).eval()
    probe = PriorProbe(head, matches, sample, class_count)
    initialise_matched_head(network, start, matches)
    with torch.no_grad():
        network.head.bias[sample.labels.bincount(minlength=class_count) == 0] = ABSENT_CLASS_BIAS

    frequencies = torch.zeros(class_count)
    for index, match in matches.items():
        frequencies[match] += simulation.classes[index].frequency
    simulated_sampler = None
    if settings.few_labels.simulated and not config.inputs.fields:
        simulated_sampler = SimulatedCropSampler(
            simulation.source,
            {simulation.classes[index].code: match for index, match in matches.items()},
            config,
            settings.crop_points,
            settings.rare_crops,
        )
    _log_matches(simulation, batches.classes, matches, set(sample.labels.tolist()))
    log.info(
        "Few points are labelled, so the initial model and a probe on those labels generate "
        f"pseudo-labels. {'A quarter of the' if simulated_sampler else 'No'} crops are simulated."
    )
    backbone = deepcopy(network.backbone)
    keep = settings.few_labels.keep
    return replace(
        setup,
        settings=settings,
        module=Distillation(network, backbone, probe, frequencies, batches.stripe_mix, keep),
        batches=DistillationBatches(
            replace(batches, one_class_probability=1),
            _make_unlabelled_sampler(request, setup),
            simulated_sampler,
            settings.crops,
        ),
    )


def _log_matches(
    simulation: Simulation, classes: Classes, matches: ClassMatches, labelled_classes: set[int]
) -> None:
    descriptions = []
    for class_index in sorted(labelled_classes):
        name = classes.get_name(classes.codes[class_index])
        parts = [simulation.class_names[key] for key in matches if matches[key] == class_index]
        descriptions.append(name if parts == [name] else f"{name} ({' + '.join(parts) or 'none'})")
    log.info(f"Classes, with their simulated ones where these differ: {', '.join(descriptions)}.")
