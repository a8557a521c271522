"""The manual's examples run, its links resolve, and it lists every setting."""

import importlib
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import laspy
import numpy as np
import pytest
import torch
from samples import QUICK, sample_label_rows, write_label_table, write_las
from typer.testing import CliRunner

import pointprime as pp
from pointprime.cli import app, join_data_values
from pointprime.data.views import augmented
from pointprime.datasets.opening import open_scan
from pointprime.datasets.registry import DATASETS, FORMATS, SCHEMES
from pointprime.datasets.simulated.room import write_rooms
from pointprime.objectives import registry as objective_registry
from pointprime.ops import ranks
from pointprime.settings import Augmentation, Settings
from pointprime.tasks import registry as task_registry
from pointprime.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def list_examples(page):
    """Return (language, file name, code) for each Python block and each `pointprime` command.

    A Python block whose opening fence has a file name is a module that later examples import.
    """
    examples = []
    blocks = re.findall(r"```(\w+) ?(\S*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for language, file_name, code in blocks:
        if language == "python":
            examples.append((language, file_name, code))
        elif language == "sh":
            lines = code.replace("\\\n", "").splitlines()
            examples += [(language, "", line) for line in lines if line.startswith("pointprime ")]
    return examples


def run_command(command):
    """Run `command` with small batches, a small U-Net, one seed and one device."""
    arguments = shlex.split(command, comments=True)[1:]
    if arguments[0] in ("pretrain", "finetune", "compare"):
        arguments += ["--set=crops=2", "--set=crop_points=800"]
        if not {"pointnet2", "detect", "airborne", "clicks.csv"} & set(arguments):
            arguments.append("--set=widths=[8,8]")
    if arguments[0] == "compare":
        arguments.append("--seeds=1")
    if "--devices" in arguments:
        arguments.append("--devices=1")
    result = CliRunner().invoke(app, join_data_values(arguments), catch_exceptions=False)
    assert result.exit_code == 0, (command, result.output)
    if arguments[0] == "suggest":  # the user's part
        path = Path(arguments[arguments.index("--out") + 1])
        header, *lines = path.read_text().splitlines()
        path.write_text("\n".join([header, *(line + "26"[i % 2] for i, line in enumerate(lines))]))


@pytest.fixture
def example_directory(airborne_tiles, kitti, tmp_path, monkeypatch):
    """A working directory with every path that the examples use. All runs take two steps."""
    training_tile, _, validation_tile = sorted(airborne_tiles.iterdir())
    for tile, directories in [
        (
            training_tile,
            ["tiles", "all-tiles", "labelled", "aerial/train", "survey/survey-train", "checked"],
        ),
        (validation_tile, ["held-out", "aerial/val", "survey/survey-val"]),
    ]:
        for directory in directories:
            (tmp_path / directory).mkdir(parents=True)
            shutil.copy(tile, tmp_path / directory / "tile.laz")
    scans = sorted(kitti.rglob("*.bin"))
    for name, scan in zip(["few", "unlabelled", "val"], scans):
        (tmp_path / f"street-{name}.txt").write_text(str(scan))
    xyz, codes = next(open_scan(scans[0]).read_labels("classification"))
    for seed in range(3):
        write_label_table(tmp_path / f"street-{seed}.csv", sample_label_rows(xyz, codes, seed=seed))
    las = laspy.read(training_tile)
    for seed, name in enumerate(["labels.csv", "more-labels.csv"]):
        rows = sample_label_rows(las.xyz, np.array(las.classification), seed=seed)
        write_label_table(tmp_path / name, rows)
    shutil.copytree(kitti, tmp_path / "kitti")

    rooms = write_rooms(tmp_path / "rooms", range(2), rays=700)
    for directory, room in zip(["labelled-rooms", "held-out-rooms"], rooms):
        (tmp_path / directory).mkdir()
        for path in room.parent.glob(f"{room.stem}.*"):
            shutil.copy(path, tmp_path / directory)
    rng = np.random.default_rng(0)
    write_las(tmp_path / "room.laz", 4 * rng.random((2000, 3)))
    xyz = laspy.read(training_tile).xyz[:1000]
    rows = np.column_stack([np.arange(len(xyz)), xyz, rng.random(len(xyz))])
    np.savetxt(tmp_path / "points.txt", rows, "%.3f")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("pointprime.pipeline.training_run.compute_step_count", lambda *_: 2)
    monkeypatch.setattr(Trainer, "estimate_steps_within", lambda *_: 2)
    yield tmp_path
    for module_path in tmp_path.glob("*.py"):
        sys.modules.pop(module_path.stem, None)


@pytest.fixture
def restored_registries(monkeypatch):
    """What an example registers is not visible to other tests."""
    for module, name in [(objective_registry, "_objectives"), (task_registry, "_tasks")]:
        monkeypatch.setattr(module, name, getattr(module, name).copy())
    monkeypatch.setattr("pointprime.subprocesses._registrations", [])
    original_formats = list(FORMATS)
    with patch.dict(DATASETS), patch.dict(SCHEMES):  # in place, as other modules import them
        yield
    FORMATS[:] = original_formats


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert [name for name in Settings().to_flat_dict() if f"`{name}`" not in page] == []


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.is_file()
        assert not anchor or anchor in list_anchors(path)


@pytest.mark.usefixtures("restored_registries")
@pytest.mark.parametrize("page", list(filter(list_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, example_directory):
    namespace = {}
    for language, file_name, code in list_examples(page):
        if file_name:
            (example_directory / file_name).write_text(code)
            importlib.invalidate_caches()
        elif language == "python":
            exec(code, namespace)
        else:
            run_command(code)


class ReleasedHeights(torch.nn.Module):
    """The example objective in the manual of version 0.1.0."""

    def __init__(self, backbone, settings=None, augmentation=Augmentation()):  # noqa: B008
        super().__init__()
        self.backbone = backbone
        self.augmentation = augmentation
        self.head = torch.nn.Linear(backbone.width, 1)

    def forward(self, batch):
        encoding = self.backbone(augmented(batch, self.augmentation))
        errors = self.head(encoding.site_features)[:, 0] - batch.xyz[encoding.site_points, 2]
        return {"height": ranks.mean(errors.abs())}


@pytest.mark.usefixtures("restored_registries")
@pytest.mark.parametrize("backbone", ["unet", "pointnet2"])
def test_released_example_objective_trains(backbone, tiles, tmp_path):
    result = pp.pretrain(tiles, tmp_path, method=ReleasedHeights, backbone=backbone, **QUICK)
    assert result["last"]["height"] > 0
