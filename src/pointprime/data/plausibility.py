"""Checks that a cloud is on the scale of the data that a model was trained on."""

import logging
from collections.abc import Iterable, Iterator

from pointprime.data.cloud import Cloud, count_occupied_cells
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.data.radiometry import compute_intensity_statistics
from pointprime.data.scan import Scan
from pointprime.data.statistics import MIN_POINTS, compute_density, compute_relief, select_patch

log = logging.getLogger(__name__)

COARSE_VOXELS = 16  # even the sparsest real scan has several points in a cube of this side
MIN_VOXELS_PER_CUBE = 1.5
MIN_OCCUPIED_VOXELS = 28  # more than a 3 x 3 x 3 kernel covers
MIN_REFUSED_POINTS = 2000  # in prediction. A smaller file is often an excerpt or a single object.
MAX_RATIO = 4  # between a file's density or intensity and the training data's
MAX_RELIEF_RATIO = 2.5  # feet for metres gives 3.3


def check_units(scan: Scan, cloud: Cloud, voxel_size: float) -> None:
    """Refuse a file without stated units whose point spacing is absurd for `voxel_size` metres."""
    if not scan.conventions.units_assumed or len(cloud) < MIN_POINTS:
        return
    voxel_count = count_occupied_cells(cloud.xyz, voxel_size)
    cube_size = COARSE_VOXELS * voxel_size
    if voxel_count < MIN_OCCUPIED_VOXELS:
        finding = f"all its points would lie in {voxel_count} voxels"
    elif voxel_count < MIN_VOXELS_PER_CUBE * count_occupied_cells(cloud.xyz, cube_size):
        finding = f"its points would be over {COARSE_VOXELS} voxels apart"
    else:
        return
    raise scan.file.make_error(
        f"states no units, and if its unit is the {scan.conventions.horizontal.name}, {finding} "
        f"at the model's voxel size of {voxel_size:g} m. Give its units, as in --units mm."
    )


def check_first_chunk(scan: Scan, clouds: Iterable[Cloud], voxel_size: float) -> Iterator[Cloud]:
    """Yield `clouds`, after `check_units` on the first, so that a refusal is quick."""
    for index, cloud in enumerate(clouds):
        if index == 0 and len(cloud) >= MIN_REFUSED_POINTS:
            check_units(scan, cloud, voxel_size)
        yield cloud


def warn_of_differences(scan: Scan, cloud: Cloud, config: PreprocessingConfig) -> None:
    """Log a warning for each way in which `cloud` is very unlike the training data."""
    patch = select_patch(cloud)
    if config.sampler.keeps_density and config.density:
        density = compute_density(patch.xyz, config.scale)
        lowest, highest = config.density_range or (config.density,) * 2
        if not lowest / MAX_RATIO < density < highest * MAX_RATIO:
            log.warning(
                f"{scan.path}: has a density of {density:.3g} points per square metre, and the "
                f"model was trained on {config.density:.3g}. Check its units, or train on "
                "data like it."
            )
    if config.relief and scan.conventions.vertical_units_assumed:
        relief = compute_relief(patch.xyz, config.scale)
        if relief > MAX_RELIEF_RATIO * config.relief:
            log.warning(
                f"{scan.path}: states no vertical units, and its objects are {relief:.3g} m tall "
                f"where the model's were {config.relief:.3g} m. If z is in feet, pass "
                "--vertical-units ft."
            )
    inputs = config.inputs
    if "intensity" in inputs.names:
        values = patch.values[:, inputs.fields.index("intensity")]
        mean, deviation = compute_intensity_statistics(values)
        is_shifted = abs(mean - inputs.intensity_mean) > 2 * inputs.intensity_deviation
        if is_shifted or not 1 / MAX_RATIO < deviation / inputs.intensity_deviation < MAX_RATIO:
            log.warning(
                f"{scan.path}: its intensity is {mean:.3g} ± {deviation:.3g}, and the model was "
                f"trained on {inputs.intensity_mean:.3g} ± {inputs.intensity_deviation:.3g}. "
                "Rescale it, or use a model without intensity."
            )
