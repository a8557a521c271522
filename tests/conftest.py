import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from samples import QUICK, simulate_village, site, write_las
from simple_streets import write_streets

import pointprime as pp

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def kitti(tmp_path_factory):
    """A simulated dataset in SemanticKITTI's layout: three scans to train on, one to validate."""
    root = tmp_path_factory.mktemp("kitti")
    write_streets(root / "sequences" / "00", range(3), beams=24, columns=300)
    write_streets(root / "sequences" / "08", range(3, 4), beams=24, columns=300)
    return root


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    """A directory of three labelled LAZ files."""
    directory = tmp_path_factory.mktemp("tiles")
    for seed in range(3):
        write_las(directory / f"tile{seed}.laz", *site(seed))
    return directory


@pytest.fixture(scope="session")
def airborne_tiles(tmp_path_factory):
    """A directory of three labelled LAZ files of simulated airborne LiDAR."""
    directory = tmp_path_factory.mktemp("airborne")
    for seed in range(3):
        write_las(directory / f"tile{seed}.laz", *simulate_village(seed))
    return directory


@pytest.fixture(scope="session")
def pretrained(tiles, tmp_path_factory):
    return pp.pretrain(tiles, tmp_path_factory.mktemp("pretrained"), **QUICK)["run"]


@pytest.fixture(scope="session")
def trained(tiles, tmp_path_factory):
    """A run that has learned the tiles' four classes, with heights as inputs."""
    out = tmp_path_factory.mktemp("trained")
    return pp.finetune(tiles, out, steps=150, crop_points=2500, voxel_size=0.2)["run"]


@pytest.fixture(scope="session")
def simulated_start(kitti, tmp_path_factory):
    """The result of a pretraining run whose model has a simulated head."""
    return pp.pretrain(kitti, tmp_path_factory.mktemp("simulated"), **QUICK)


@pytest.fixture(scope="session")
def clicked(kitti, tmp_path_factory):
    """The training scans of `kitti`, with every hundredth point labelled."""
    root = tmp_path_factory.mktemp("clicked")
    shutil.copytree(kitti / "sequences" / "00", root / "sequences" / "00")
    for path in root.rglob("*.label"):
        labels = np.fromfile(path, "<u4")
        (labels * (np.arange(len(labels)) % 100 == 0)).tofile(path)
    return root
