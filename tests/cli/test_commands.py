import json
import subprocess
import sys
import tomllib
from unittest.mock import Mock

import pytest
from samples import site, write_las
from simple_streets import write_streets
from typer.testing import CliRunner

import pointprime as pp
from pointprime.cli.commands import app
from pointprime.cli.options import join_data_values
from pointprime.datasets.simulated.room import write_rooms
from pointprime.datasets.simulated.sensor import SpinningSensor
from pointprime.pipeline.demo_data import NOTICE
from pointprime.tasks.segmentation import demo as segmentation_demo
from pointprime.workflows import demo


def run_command(*argv, status=0):
    joined = join_data_values(list(map(str, argv)))
    result = CliRunner().invoke(app, joined, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_the_demo_ends_with_a_picture_and_says_that_it_is_simulated(task, tmp_path):
    result = run_command("demo", "--task", task, "--out", tmp_path, "--steps", 2)
    assert "simulated" in result.stdout
    assert ("From scratch" in result.stdout) == (task == "segment")
    assert (tmp_path / "truth-and-prediction.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_refuses_a_directory_with_other_files(tiles):
    assert "is not empty" in run_command("demo", "--out", tiles, status=2).stderr


def test_a_second_demo_replaces_its_scans_and_keeps_an_edited_one(tmp_path, monkeypatch):
    def simulate_with_beams(beams):
        monkeypatch.setattr(segmentation_demo, "SENSOR", SpinningSensor(beams, column_count=90))
        assert "stop before training" in run_command("demo", "--out", tmp_path, status=2).stderr

    error = pp.PointprimeError("stop before training")
    monkeypatch.setattr(demo, "pretrain", Mock(side_effect=error))
    (tmp_path / "README.txt").write_text(NOTICE)  # as version 0.1.0 left it, with no manifest
    (scan,) = write_streets(tmp_path / "streets" / "sequences" / "00", range(1), beams=2, columns=9)
    simulate_with_beams(3)
    scan.write_bytes(b"mine")
    simulate_with_beams(4)
    assert [path.read_bytes() for path in tmp_path.rglob("*edited*")] == [b"mine"]


def test_json_is_all_that_is_on_standard_output(trained, tiles):
    (file,) = json.loads(run_command("inspect", tiles / "tile0.laz", "--json").stdout)["files"]
    xyz, codes = site(0)
    assert file["points"] == file["valid_points"] == len(xyz)
    assert file["min"] == pytest.approx(xyz.min(0), abs=1e-6)
    assert file["classes"][1] == {"code": 2, "name": "ground", "points": (codes == 2).sum()}
    scores = json.loads(run_command("evaluate", trained, tiles, "--json").stdout)
    assert scores["classes"][0].keys() == {
        "name",
        "code",
        "points",
        "iou",
        "precision",
        "recall",
        "f1",
    }


def test_options_become_settings(tiles, tmp_path):
    options = "--recipe debug --steps 2 --merge 3,5=4 --ignore 1,7 --inputs none --name 4=[b]ush"
    options += " --set learning_rate=0.002 --set augmentation.flip=false --set widths=[16,32]"
    result = run_command(
        "finetune",
        tiles / "tile0.laz",
        "--out",
        tmp_path,
        *options.split(),
        "--val",
        tiles / "tile1.laz",
    )
    saved = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (saved["steps"], saved["crop_points"], saved["learning_rate"]) == (2, 2000, 0.002)
    assert (saved["merge"], saved["ignore"], saved["inputs"]) == ({"3": 4, "5": 4}, [1, 7], [])
    assert saved["augmentation"]["flip"] is False
    assert saved["widths"] == [16, 32]
    assert "[b]ush" in result.stdout


def test_a_shell_glob_after_val_is_all_validation_data(tiles, tmp_path):
    first, *rest = sorted(tiles.iterdir())
    run_command("finetune", first, "--val", *rest, "--out", tmp_path, "--recipe", "debug")
    assert (tmp_path / "files.txt").read_text().split() == [str(first)]


@pytest.mark.parametrize(
    "argv, expected",
    [
        ("a b --val c d", {"data": ["a", "b"], "val": ["c", "d"]}),
        ("--val c a", {"data": ["a"], "val": ["c"]}),
        ("--val=c a", {"data": ["a"], "val": ["c"]}),
        ("--val c d --steps 1 a b", {"data": ["a", "b"], "val": ["c", "d"]}),
        ("--val c -- a b", {"data": ["a", "b"], "val": ["c"]}),
        ("a --val c --val d e", {"data": ["a"], "val": ["c", "d", "e"]}),
        ("--unlabelled u --val c a", {"data": ["a"], "val": ["c"], "unlabelled": ["u"]}),
        ("--val c --val d", {"data": [], "val": ["c", "d"]}),
    ],
)
def test_data_options_take_the_paths_that_follow_them(argv, expected, monkeypatch):
    monkeypatch.setattr(pp, "finetune", lambda **arguments: arguments, raising=False)
    arguments = json.loads(run_command("finetune", "--out", "run", "--json", *argv.split()).stdout)
    assert {name: arguments[name] for name in expected} == expected


@pytest.mark.parametrize(
    "argv",
    [
        "finetune --val d a.laz b.laz c.laz",
        "finetune --unlabelled d a.laz b.laz",
        "finetune --val c d --unlabelled u a",
        "pretrain --probe d a.laz b.laz",
    ],
)
def test_ambiguous_data_is_refused_with_the_remedy(argv):
    assert (
        "Put DATA before the options" in run_command(*argv.split(), "--out", "run", status=2).stderr
    )


@pytest.mark.parametrize(
    "option, message",
    [
        ("data=1", "unknown setting 'data'"),
        ("out=elsewhere", "unknown setting 'out'"),
        ("overwrite=true", "unknown setting 'overwrite'"),
        ("seed.x=1", "seed: Input should be a valid integer"),
        ("=1", "unknown setting ''"),
    ],
)
def test_set_takes_only_settings(option, message, tiles, tmp_path):
    argv = ["finetune", tiles, "--out", tmp_path, "--seed", 1, "--set", option]
    assert message in run_command(*argv, status=2).stderr


def test_control_characters_in_names_are_escaped(tmp_path):
    name = "a\x1b]0;title\x07\x9b2J\r\n\u202eb"
    escaped = r"a\x1b]0;title\x07\x9b2J\r\n\u202eb"
    train = write_las(tmp_path / "train" / f"{name}.laz", *site(0, 12, 200))
    train.with_suffix(".ptx").touch()
    val = write_las(tmp_path / "val.laz", *site(1, 12, 200))
    small = ["--steps=1", "--set=crops=1", "--set=crop_points=500", f"--name=2={name}"]
    results = [
        run_command("inspect", train.parent),
        run_command("inspect", tmp_path / name, status=2),
        run_command("finetune", train, "--val", val, "--out", tmp_path / "run", *small),
        run_command("predict", tmp_path / "run", train, "--out", tmp_path / name),
        run_command("predict", tmp_path / "run", train, "--out", val / name, status=2),
    ]
    for result in results:
        assert escaped in result.output
        assert not set(result.output) & set("\x1b\x07\x9b\r\u202e")


def test_each_verb_prints_a_summary(trained, tiles, tmp_path):
    markup_path = write_las(tmp_path / "[red]:smile:.laz", site(0)[0])
    assert markup_path.name in run_command("inspect", markup_path).stdout
    assert "mIoU" in run_command("evaluate", trained, tiles).stdout
    assert "3 files" in run_command("predict", trained, tiles, "--out", tmp_path / "out").stdout
    assert "Skipped 3" in run_command("predict", trained, tiles, "--out", tmp_path / "out").stdout
    assert (
        ".features.npy"
        in run_command("embed", trained, markup_path, "--out", tmp_path / "out").stdout
    )


def test_a_mistake_is_one_message_and_status_2(tmp_path):
    command = [sys.executable, "-m", "pointprime", "inspect", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert str(tmp_path) in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the size limit is Linux's")
def test_a_full_disk_is_a_message_and_leaves_no_output(trained, tiles, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        result = run_command("predict", trained, tiles, "--out", tmp_path, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(tmp_path) in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("argv", [["--help"], ["finetune", "--help"], ["predict", "--typo"]])
def test_help_and_typos_do_not_import_torch(argv):
    command = [sys.executable, "-X", "importtime", "-m", "pointprime", *argv]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Usage" in result.stdout + result.stderr
    assert " torch" not in result.stderr


@pytest.mark.parametrize("run_name", ["trained", "detector"])
def test_predict_imports_no_plotting_or_statistics_library(run_name, tmp_path, request):
    run = request.getfixturevalue(run_name)
    command = [sys.executable, "-X", "importtime", "-m", "pointprime", "predict", run]
    command += [write_las(tmp_path / "small.laz", *site(0, 12, 200)), "--out", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "torch" in modules
    assert modules.isdisjoint({"matplotlib", "plotly", "jinja2", "scipy.stats", "scipy.spatial"})


@pytest.fixture
def detector(tmp_path):
    rooms = write_rooms(tmp_path / "rooms", range(1), rays=700)
    return pp.finetune(rooms, tmp_path / "detector", task="detect", steps=1, crops=1)["run"]
