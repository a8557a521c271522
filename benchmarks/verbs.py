"""Time every verb on simulated inputs, as a command and as a Python function.

python benchmarks/verbs.py [--only REGEX] [--directory DIR] [--lines]

Each job is timed once, in a new process. The command's time includes starting Python, and the
function's excludes imports and compilation. `Outside` is the fraction of the function's time that
is spent in neither the network nor a file format's library. The longest jobs, and those for AVX2,
are timed only as functions.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from stack_sampler import profile_block

FORMATS = "laz", "las", "ply", "pcd", "e57", "npy", "npz", "csv"
METHODS = "shapes", "volumes", "depthcontrast", "byol"
# A name in braces is an input from simulated_inputs.py, or one of these runs.
RUNS = {
    "flown": "finetune {tile.laz} --steps 40",
    "street": "finetune {scan} --steps 40",
    "indoor": "finetune {dense} --steps 40",
    "thin": "finetune {sparse.laz} --steps 40",
    "boxes": "finetune {rooms} --task detect --steps 100",
}
JOBS = [
    *(f"inspect {{{name}}}" for name in ("tiny.laz", "many", "tile.laz", "huge.laz")),
    *(f"pretrain {{tile.laz}} --steps 150 --method {method}" for method in METHODS),
    "pretrain {rooms} --steps 60 --backbone pointnet2",
    *(f"finetune {{{name}}} --steps 150" for name in ("many", "dense", "sparse.laz", "huge.laz")),
    "finetune {tile.laz} --steps 150 --unlabelled {sparse.laz}",
    "finetune {rooms} --steps 100 --task detect",
    *(f"predict {{flown}} {{{name}}}" for name in ("tiny.laz", "many", "huge.laz")),
    *(f"predict {{flown}} {{tile.{suffix}}}" for suffix in FORMATS),
    "predict {street} {scan}",
    "predict {indoor} {dense}",
    "predict {thin} {sparse.laz}",
    "predict {boxes} {rooms}",
    "predict {boxes} {dense}",
    *(f"evaluate {{flown}} {{{name}}}" for name in ("many", "tile.laz", "huge.laz")),
    "evaluate {boxes} {rooms}",
    *(f"embed {{flown}} {{{name}}}" for name in ("tiny.laz", "tile.laz", "huge.laz")),
    "compare --labelled {tile.laz} --val {tiny.laz} --methods shapes --seeds 1 --steps 60",
    "export {flown} --to spconv",
    "demo --steps 100",
    "cold: predict {street} {scan}",
    "avx2: predict {flown} {tile.laz}",
    "avx2: finetune {sparse.laz} --steps 150",
]
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


class ProcessResult(NamedTuple):
    """The cost and the standard output of one process."""

    seconds: float
    peak_gigabytes: float
    output: bytes


def run_python(arguments, environment=None):
    """Run Python with `arguments`, and return the `ProcessResult`. Exit if it fails."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as error_file:
        child = subprocess.Popen(
            [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=error_file, env=environment
        )
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            error_file.seek(0)
            sys.exit(f"{shlex.join(arguments)} failed:\n{error_file.read()}")
    return ProcessResult(time.perf_counter() - start, usage.ru_maxrss / 2**20, output)


def expand_command(command, directory):
    """Return the arguments of `command`, with each `{name}` created in `directory` if missing."""

    def ensure_input(match):
        # Inputs are created in subprocesses, as a child's peak memory includes its parent's.
        name = match[1]
        path = directory / name
        if name in RUNS and not (path / "report.html").exists():
            arguments = expand_command(RUNS[name], directory)
            run_python(["-m", "pointprime", *arguments, "--out", str(path), "--overwrite"])
        elif not path.exists():
            run_python([str(Path(__file__).with_name("simulated_inputs.py")), str(path)])
        return str(path)

    return [re.sub(r"\{(.+)\}", ensure_input, argument) for argument in command.split()]


def profile_function(arguments):
    """Call the function behind the command line `arguments`, and print its profile as JSON."""
    import pointprime
    from pointprime.cli import main as run_command_line

    verb = arguments[0]
    function = getattr(pointprime, verb)

    def call_with_profiler(**keywords):
        with profile_block() as (seconds_by_category, seconds_by_line):
            result = function(**keywords)
        print(json.dumps([seconds_by_category, seconds_by_line.most_common(8)]), flush=True)
        return result

    setattr(pointprime, verb, call_with_profiler)
    sys.argv[1:] = arguments
    run_command_line()


def measure_job(job, directory):
    """Return the job's Markdown table row, and the lines that cost the most `Outside` time."""
    mode, _, command = job.rpartition(": ")
    arguments = expand_command(command, directory)
    writes_output = arguments[0] not in ("inspect", "evaluate")

    def run_job(*entry_point):
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            output_options = ["--out", f"{scratch}/out"] if writes_output else []
            overrides = {"cold": {"NUMBA_CACHE_DIR": scratch}, "avx2": AVX2_ENVIRONMENT}
            environment = os.environ | overrides.get(mode, {})
            return run_python([*entry_point, *arguments, *output_options], environment)

    function_only = re.search("many|huge|avx2", job)
    command_seconds = "" if function_only else f"{run_job('-m', 'pointprime').seconds:.1f}"
    result = run_job(__file__, "--python")
    seconds_by_category, slowest_lines = json.loads(result.output.splitlines()[0])
    function_seconds = sum(seconds_by_category.values()) - seconds_by_category.get("imports", 0)
    outside_fraction = seconds_by_category.get("other", 0) / max(function_seconds, 1e-9)
    name = re.sub("[{}]", "", job)
    row = (
        f"| `{name}` | {command_seconds} | {function_seconds:.1f} | {result.peak_gigabytes:.1f} "
        f"| {outside_fraction:.0%} |"
    )
    return row, slowest_lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the jobs that match this pattern")
    parser.add_argument("--directory", type=Path, help="keep the inputs here, to reuse them")
    parser.add_argument("--lines", action="store_true", help="show the slowest `Outside` lines")
    options = parser.parse_args()
    print("| Job | Command, s | Function, s | Peak, GB | Outside |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, arguments in [
        ("import torch", ["-c", "import torch"]),
        ("--help", ["-m", "pointprime", "--help"]),
    ]:
        result = run_python(arguments)
        print(f"| `{name}` | {result.seconds:.1f} | | {result.peak_gigabytes:.1f} | |")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        for job in JOBS:
            if not re.search(options.only, job):
                continue
            row, slowest_lines = measure_job(job, directory)
            print(row, flush=True)
            if options.lines:
                for line, seconds in slowest_lines:
                    print(f"    {seconds:6.2f} {line}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--python"]:
        profile_function(sys.argv[2:])
    else:
        main()
