import json
import subprocess
import sys

import pytest
from objective_source import write_objective_module
from typer.testing import CliRunner

import pointprime as pp
from pointprime.cli import app

COMPARE = "compare --labelled a --val b"


@pytest.mark.parametrize(
    "command, is_added",
    [
        ("pretrain a --method mine:Class", True),
        ("pretrain a --set method=mine:Class", True),
        ("pretrain a --config mine.toml", True),
        (f"{COMPARE} --methods shapes,mine:Class+frozen", True),
        ("pretrain a", False),
        ("pretrain a --config mine.toml --method shapes", False),
        ("finetune a --config mine.toml", False),
        (f"{COMPARE} --methods shapes", False),
    ],
)
def test_the_current_directory_is_searched_last_and_only_for_a_users_objective(
    command, is_added, tmp_path, monkeypatch
):
    original_path = list(sys.path)
    verb, *argv = command.split()
    (tmp_path / "mine.toml").write_text('method = "mine:Class"')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(original_path))
    monkeypatch.setitem(vars(pp), verb, lambda **arguments: {})
    assert CliRunner().invoke(app, [verb, *argv, "--out", "run", "--json"]).exit_code == 0
    assert sys.path == ([*original_path, str(tmp_path)] if is_added else original_path)


def test_workers_find_a_module_in_the_current_directory(tiles, tmp_path):
    write_objective_module(tmp_path)
    options = "--method height_objective:Height --set objective.weight=4 --set widths=[16,32]"
    options += " --steps 1 --set crops=2 --set crop_points=500 --devices 2 --device cpu --json"
    # As for the console script, -P keeps the current directory off sys.path.
    command = [sys.executable, "-P", "-m", "pointprime", "pretrain", tiles, "--out", "run"]
    process = subprocess.run([*command, *options.split()], cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    result = json.loads(process.stdout)
    assert result["settings"]["objective"] == {"weight": 4}
    assert result["settings"]["widths"] == [16, 32]
    assert result["last"]["height"] > 0
