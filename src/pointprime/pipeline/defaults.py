"""The settings that the user did not give, derived from the data or from the initial model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pointprime.backbones.registry import BACKBONES, DEFAULT_BACKBONE
from pointprime.data.inputs import VOXEL_INPUTS, Inputs
from pointprime.data.plausibility import MAX_RATIO, check_units
from pointprime.data.preprocessing import PreprocessingConfig, Window
from pointprime.data.samplers import CELL_RADII, RADIUS_VOXELS, WINDOW_POINTS
from pointprime.data.scan import Scan
from pointprime.data.statistics import MIN_POINTS, DataStatistics
from pointprime.datasets.dataset import Scheme
from pointprime.datasets.voxel_defaults import (
    VOLUME_VOXELS,
    WIDE_CROP_FACTOR,
    derive_crop_points,
    derive_voxel_size,
    get_common_scheme,
    get_default_inputs,
    uses_wide_crops,
)
from pointprime.distributed import get_world_size
from pointprime.errors import PointprimeError
from pointprime.pipeline.spec import ModelSpec
from pointprime.settings import (
    ROOM_RADIUS,
    Augmentation,
    BackboneName,
    ResolvedSettings,
    Settings,
)

log = logging.getLogger(__name__)

MAX_ASSUMED_VOXEL_SIZE = 5  # metres. Data that needs more, and states no units, is refused.
CROPS_PER_DEVICE = 6
TWO_VIEW_CROPS_PER_DEVICE = 3
WINDOWS_PER_DEVICE = 2
MAX_ROOM_VOXEL_SIZE = 0.05  # metres
UNITS_PER_RADIUS = 2  # half a radius stands for a voxel in a window
BASE_AUGMENTATION = {"rotation": 180, "flip": True, "slope": 0, "thin": 1, "mix": 0}


def _keep_base_augmentation(config: PreprocessingConfig, scheme: Scheme) -> dict[str, Any]:
    return {}


@dataclass(frozen=True)
class DefaultsPolicy:
    """How a task or an objective departs from the common defaults."""

    backbone: BackboneName = DEFAULT_BACKBONE
    needs_windows: bool = False  # whatever the backbone
    view_count: int = 1  # of each crop
    derive_augmentation: Callable[[PreprocessingConfig, Scheme], dict[str, Any]] = (
        _keep_base_augmentation
    )


class Derived(NamedTuple):
    """The result of `derive_settings`."""

    settings: ResolvedSettings
    spec: ModelSpec  # without a task


def get_requested_inputs(settings: Settings, start: ModelSpec | None) -> Inputs:
    """Return the inputs of the model `start`, followed by any others that `settings` asks for."""
    inherited = start.preparation.inputs if start else Inputs()
    names = tuple(dict.fromkeys((*inherited.names, *(settings.inputs or ()))))
    return inherited.model_copy(update={"names": names})


def derive_settings(
    settings: Settings,
    scans: Sequence[Scan],
    start: ModelSpec | None = None,
    policy: DefaultsPolicy | None = None,
) -> Derived:
    """Complete `settings`, for training on `scans` from the model `start` or from scratch."""
    policy = policy or DefaultsPolicy()
    if start and settings.backbone not in (None, start.backbone):
        raise PointprimeError(
            f"--backbone is {settings.backbone}, but --init has a {start.backbone}."
        )
    backbone = start.backbone if start else settings.backbone or policy.backbone
    backbone_options = BACKBONES[backbone].get_options(
        settings, start.backbone_options if start else None
    )
    statistics = DataStatistics.from_scans(scans, get_requested_inputs(settings, start).fields)
    scheme = get_common_scheme(scans)
    needs_windows = policy.needs_windows or BACKBONES[backbone].needs_windows
    config = _derive_config(settings, statistics, scheme, start, needs_windows)
    for name in VOXEL_INPUTS:
        if name in config.inputs.names and not BACKBONES[backbone].has_voxels:
            raise PointprimeError(f"The input '{name}' is within a voxel, and {backbone} has none.")

    augmentation = BASE_AUGMENTATION | policy.derive_augmentation(config, scheme)
    augmentation |= settings.augmentation.model_dump(exclude_none=True)
    votes = Augmentation.from_options(
        rotation=augmentation["rotation"], flip=augmentation["flip"], scale=0
    )
    config = config.model_copy(update={"vote_augmentation": votes})

    crop_count, crop_points, unit = _derive_crops(settings, statistics, config, policy.view_count)
    volume_size = settings.volumes.size or round(VOLUME_VOXELS * unit, 6)
    derived = {
        "backbone": backbone,
        "voxel_size": config.scale if len(set(config.voxel_size)) == 1 else config.voxel_size,
        "radius": config.window and config.window.radius,
        "inputs": config.inputs.names,
        "crops": settings.crops or crop_count * get_world_size(),
        "crop_points": crop_points,
        "augmentation": augmentation,
        # Pretraining and segmentation turn these on, where they apply.
        "simulation": settings.simulation.model_dump() | {"share": 0},
        "few_labels": settings.few_labels.model_dump() | {"enabled": False},
        "shapes": settings.shapes.model_dump() | {"unit": settings.shapes.unit or unit},
        "volumes": settings.volumes.model_dump() | {"size": volume_size},
    }
    spec = ModelSpec(backbone=backbone, backbone_options=backbone_options, preparation=config)
    return Derived(ResolvedSettings.from_options(**settings.model_dump() | derived), spec)


def _derive_crops(
    settings: Settings, statistics: DataStatistics, config: PreprocessingConfig, view_count: int
) -> tuple[int, int, float]:
    """Return the crops per device, the points per crop, and the objectives' length unit."""
    if config.window:
        return WINDOWS_PER_DEVICE, config.window.points, config.window.radius / UNITS_PER_RADIUS
    is_wide = view_count == 1 and uses_wide_crops(config.scale)
    crop_count = CROPS_PER_DEVICE if view_count == 1 else TWO_VIEW_CROPS_PER_DEVICE
    if is_wide:
        crop_count //= WIDE_CROP_FACTOR
    crop_points = settings.crop_points or derive_crop_points(statistics, config.scale, is_wide)
    return crop_count, crop_points, config.scale


def _derive_config(
    settings: Settings,
    statistics: DataStatistics,
    scheme: Scheme,
    start: ModelSpec | None,
    needs_windows: bool,
) -> PreprocessingConfig:
    inherited = start.preparation if start else None
    size = settings.voxel_size or (inherited or scheme).voxel_size
    size = size or _derive_plausible_voxel_size(statistics)
    voxel_size = size if isinstance(size, tuple) else (size, size, size)
    scale = max(voxel_size[:2])
    for scan, patch in zip(statistics.scans, statistics.patches):
        check_units(scan, patch.cloud, scale)

    window = None
    if needs_windows:
        radius = settings.radius or _derive_radius(scale, inherited)
        window = Window(
            radius=radius,
            points=settings.crop_points or scheme.sample_points or WINDOW_POINTS,
            max_whole_cells=statistics.derive_max_whole_cells(CELL_RADII * radius),
        )

    density = statistics.compute_typical_density(scale)
    if inherited and inherited.density and not settings.voxel_size:
        lowest, highest = inherited.density_range or (inherited.density,) * 2
        if not lowest / MAX_RATIO < density < highest * MAX_RATIO:
            log.warning(
                f"The data has a density of {density:.3g} points per square metre, and --init was "
                f"trained on {inherited.density:.3g}. Its voxel size is kept; alone, the data "
                f"would get --voxel-size {derive_voxel_size(statistics, scheme):g}."
            )
    densities = statistics.compute_densities(scale)
    return PreprocessingConfig(
        voxel_size=voxel_size,
        inputs=_derive_inputs(settings, statistics, start, scale, window),
        density=density,
        window=window,
        density_range=(min(densities), max(densities)),
        relief=statistics.compute_relief(scale),
        is_airborne_only=settings.airborne_only,
        distinct_share=statistics.distinct_share,
        read_options=settings.read_options.model_copy(update={"label_file": None}),
    )


def _derive_radius(voxel_size: float, inherited: PreprocessingConfig | None) -> float:
    if inherited and inherited.window:
        return inherited.window.radius
    if voxel_size <= MAX_ROOM_VOXEL_SIZE:
        return ROOM_RADIUS
    return round(RADIUS_VOXELS * voxel_size, 6)


def _derive_inputs(
    settings: Settings,
    statistics: DataStatistics,
    start: ModelSpec | None,
    voxel_size: float,
    window: Window | None,
) -> Inputs:
    if settings.inputs is None and not start:
        if not window:
            return Inputs(names=get_default_inputs(voxel_size))
        # A scene that is larger than a room has no single floor.
        return Inputs(names=("height",) if window.radius > ROOM_RADIUS else ("floor",))
    inputs = get_requested_inputs(settings, start)
    is_inherited = start and "intensity" in start.preparation.inputs.names
    if "intensity" in inputs.names and not is_inherited:
        mean, deviation = statistics.compute_intensity_statistics()
        return Inputs(names=inputs.names, intensity_mean=mean, intensity_deviation=deviation)
    return inputs


def _derive_plausible_voxel_size(statistics: DataStatistics) -> float:
    """Refuse data whose point spacing is not that of a scan in metres."""
    size = statistics.estimate_voxel_size()
    pairs = zip(statistics.scans, statistics.patches)
    scan, patch = max(pairs, key=lambda pair: len(pair[1].cloud))
    if len(patch.cloud) < MIN_POINTS:
        raise scan.file.make_error(
            f"has {len(patch.cloud):,} distinct points, too few to derive a voxel size from. DATA "
            "must be whole clouds, and a list of labelled points goes to --labels. If it is a "
            "whole cloud, give --voxel-size."
        )
    if size >= MAX_ASSUMED_VOXEL_SIZE and scan.conventions.units_assumed:
        raise scan.file.make_error(
            f"states no units, and in metres its points would be about {size:g} m apart or more. "
            "DATA must be whole clouds, and a list of labelled points goes to --labels. Give a "
            "cloud's units, as in --units mm, or confirm --units m."
        )
    return size
