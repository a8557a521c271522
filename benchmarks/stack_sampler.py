"""A sampling profiler that attributes the main thread's time to a few categories."""

import re
import signal
import time
from collections import Counter
from contextlib import contextmanager

SAMPLE_INTERVAL = 0.005  # seconds
# A sample belongs to the first category whose pattern matches the path of any of its frames.
CATEGORY_PATTERNS = {
    "imports": re.compile(r"importlib\._bootstrap|/numba/"),
    "network": re.compile(
        r"pointprime/(backbones|objectives|training/muon)"
        r"|pointprime/tasks/\w+/(network|self_training|lovasz|\w+_loss)"
        r"|torch/(autograd|optim|nn/utils)"
    ),
    "library": re.compile(
        r"/(laspy|lazrs|plyfile|pypcd4|pye57|pyarrow|zipfile|safetensors|PIL/Png)"
        r"|numpy/lib/_?(npyio|format)"
    ),
}


def list_stack_locations(frame):
    """Return `path:line` for `frame` and each of its callers, innermost first."""
    locations = []
    while frame:
        locations.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return locations


def categorise_stack(locations):
    """Return the category of a stack, or `other` if no pattern matches."""
    text = "\n".join(locations)
    matches = (name for name, pattern in CATEGORY_PATTERNS.items() if pattern.search(text))
    return next(matches, "other")


@contextmanager
def profile_block():
    """Yield two counters of seconds: by category and, within `other`, by line of pointprime."""
    seconds_by_category = Counter()
    seconds_by_line = Counter()
    previous_time = time.perf_counter()

    def record_sample(signal_number, frame):
        # A signal handler waits for compiled code to return, so this frame took all the time.
        nonlocal previous_time
        elapsed = time.perf_counter() - previous_time
        locations = list_stack_locations(frame)
        category = categorise_stack(locations)
        seconds_by_category[category] += elapsed
        if category == "other":
            innermost = next((location for location in locations if "pointprime/" in location), "")
            seconds_by_line[innermost.rpartition("pointprime/")[2]] += elapsed
        previous_time = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, SAMPLE_INTERVAL)

    signal.signal(signal.SIGALRM, record_sample)
    signal.setitimer(signal.ITIMER_REAL, SAMPLE_INTERVAL)
    try:
        yield seconds_by_category, seconds_by_line
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
