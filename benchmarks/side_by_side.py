"""Time several engines in turn, each in a new process, so that they share no allocator state."""

import pkgutil
import re
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from environments import call_in_subprocess

WARMUP_STEPS = 4


class Engine(NamedTuple):
    """One implementation of the step that is timed."""

    prepare_name: str  # `module:function`; the function returns the step function
    arguments: tuple  # of that function
    python: str = sys.executable  # not a Path, whose pickle differs between Python versions


class Measurement(NamedTuple):
    """The cost of one engine."""

    step_seconds: float
    peak_megabytes: float  # of the whole process
    added_megabytes: float  # by which the steps raised that peak


def read_peak_megabytes():
    """Return this process's peak resident memory. `ru_maxrss` would include its parent's."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024


def measure_engine(engine, inputs):
    """Run one step on each of `inputs`, after a warm-up, and return the `Measurement`."""
    run_step = pkgutil.resolve_name(engine.prepare_name)(*engine.arguments)
    initial_megabytes = read_peak_megabytes()
    for item in inputs[:WARMUP_STEPS]:
        run_step(item)
    start = time.perf_counter()
    for item in inputs:
        run_step(item)
    step_seconds = (time.perf_counter() - start) / len(inputs)
    peak_megabytes = read_peak_megabytes()
    return Measurement(step_seconds, peak_megabytes, peak_megabytes - initial_megabytes)


def compare_engines(engines, inputs, round_count):
    """Return each engine's median `Measurement` over `round_count` rounds, by name.

    Args:
        engines: `Engine`s by name. The first has an extra, untimed run that fills the kernel cache.
        inputs: The picklable input of each step.
        round_count: How many times each engine is measured.
    """

    def measure_in_subprocess(engine):
        return call_in_subprocess(
            engine.python,
            "side_by_side:measure_engine",
            engine,
            inputs,
            thread_count=torch.get_num_threads(),
        )

    measure_in_subprocess(next(iter(engines.values())))
    measurements = {name: [] for name in engines}
    for _ in range(round_count):
        for name, engine in engines.items():
            measurements[name].append(measure_in_subprocess(engine))
    return {
        name: Measurement(*map(statistics.median, zip(*rounds)))
        for name, rounds in measurements.items()
    }
