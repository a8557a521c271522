"""How the U-Net on the CPU scales with the number of threads, in float32, on one scan a step.

python benchmarks/threads.py SEMANTICKITTI_ROOT
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from unet import batches, prepare_step

ROUNDS = 3


def time_steps(run_step, inputs, thread_count):
    """Return the mean seconds of a step, after one step that starts the threads."""
    torch.set_num_threads(thread_count)
    run_step(inputs[0])
    start = time.perf_counter()
    for clouds in inputs:
        run_step(clouds)
    return (time.perf_counter() - start) / len(inputs)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    options = parser.parse_args(arguments)
    inputs = batches(options.root, cropped=False)
    max_point_count = max(len(xyz) for (xyz,) in inputs)
    for job, training in [("prediction", False), ("training step", True)]:
        run_step = prepare_step(training, max_point_count, torch.float32)
        rounds = [
            [time_steps(run_step, inputs, count) for count in options.threads]
            for _ in range(ROUNDS)
        ]
        medians = [statistics.median(seconds) for seconds in zip(*rounds)]
        for count, median in zip(options.threads, medians):
            speedup = medians[0] / median
            print(f"{job:14} {count:2} threads {1e3 * median:6.1f} ms {speedup:4.1f}x", flush=True)


if __name__ == "__main__":
    main()
