"""A seeded mutation fuzzer for the file readers and writers.

    python scripts/fuzz.py SAMPLE_DIRECTORY --seconds 120 --seed 0 --failures failures/

Each case mutates one sample, reads it, writes a copy and reads that back. A case passes if the
copy has the same points, or if the file is refused with a `PointprimeError` that names it.
A case is determined by the samples, the seed and its index. Needs a POSIX system.
"""

import argparse
import logging
import random
import re
import resource
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointprime.datasets.opening import open_points
from pointprime.datasets.registry import FORMATS
from pointprime.errors import PointprimeError
from pointprime.io.boxes import is_box_file, read_boxes, write_boxes
from pointprime.io.formats import find_format
from pointprime.io.pointfile import PointFile
from pointprime.io.table import is_point_table
from pointprime.io.text import TextFile

# Other libraries parse these, so their exceptions are the expected cause of a refusal.
LIBRARY_SUFFIXES = (".npy", ".npz", ".e57", ".laz")
TOKENS = [
    *b"0 -1 1 8 255 65536 4294967295 99999999999999999999 1e308 1e-320 nan inf -inf".split(),
    *b'" "" # // , ; | . - _ ( ) [ (ft) (deg) x y z class rgb F U list double'.split(),
    *(b"", b" ", b"\t", b"\n", b"\r", b"\r\n", b"\0", b"\x1a", b"\x0c", b"\xff", b"\xef\xbb\xbf"),
    *(text.encode() for text in ("\xa0", "\u2028", "\u0663", "\xb2", "\u2212")),
]
HEADER_SIZE = 400  # bytes; half of all mutations are within these


class CaseTimeout(KeyboardInterrupt):
    """Derives from KeyboardInterrupt, which the readers do not convert into a refusal."""


class CaseResult(NamedTuple):
    index: int
    sample: Path
    data: bytes
    outcome: str  # "read", "refused" or "failed"
    message: str


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    """Apply one random edit to the bytes, words or lines of `data`."""
    start = rng.randint(0, rng.choice([min(HEADER_SIZE, len(data)), len(data)]))
    end = start + rng.choice([1, 1, 2, 8, 64])
    match rng.randrange(8):
        case 0:
            return data[:start] + rng.randbytes(end - start) + data[end:]
        case 1:
            return data[:start] + data[end:]
        case 2:
            return data[:start]
        case 3:
            return data[:start] + rng.choice(TOKENS) * rng.choice([1, 1, 1, 3, 5000]) + data[start:]
        case 4 | 5:
            word = re.compile(rb"[\w.-]+").search(data, start)
            start, end = word.span() if word else (start, end)
            return data[:start] + rng.choice(TOKENS) + data[end:]
        case 6:
            return data.replace(data[start : start + 1] or b"\n", rng.choice(TOKENS))
        case _:
            lines = data.splitlines(keepends=True) or [b""]
            line = lines[rng.randrange(min(len(lines), 15))]
            if rng.random() < 0.5:
                lines.remove(line)
            if rng.random() < 0.7:
                lines.insert(rng.randint(0, min(len(lines), 15)), line)
            return b"".join(lines)


def read_points(cloud: PointFile, fields: Iterable[str] = ()) -> np.ndarray:
    """Return the coordinates and `fields` of all points, as (points, 3 + fields)."""
    fields = list(fields)
    blocks = [
        np.column_stack([chunk.xyz, *chunk.fields.values()]) for chunk in cloud.read_chunks(fields)
    ]
    return np.concatenate([np.empty((0, 3 + len(fields))), *blocks])


def check_cloud(path: Path, output_directory: Path) -> None:
    """Read a cloud, write a labelled copy, and compare the two."""
    file_format = find_format(path, FORMATS)
    is_text = file_format is not None and file_format.open_file is TextFile
    is_discovered = not is_text or is_point_table(path)
    cloud = open_points(path)
    assert is_discovered, "the file opens, but is_point_table is False"
    with np.errstate(invalid="ignore"):  # binary data may hold signalling NaNs
        xyz = read_points(cloud, cloud.fields)[:, :3]
    codes = (np.arange(cloud.point_count) % 5 + 1).astype(np.uint8)
    field = cloud.choose_label_field("classification", [1, 5])
    columns = {field: codes, cloud.get_unused_field_name("confidence"): codes / np.float32(8)}
    target = output_directory / cloud.get_output_path(Path(path.name))
    cloud.write_copy(target, columns)
    if target.suffix != path.suffix or path.suffix in (".las", ".laz"):
        return
    try:
        copy = open_points(target)
        has_names = field in copy.fields
        copied = read_points(copy, [field] if has_names else [])
    except PointprimeError as error:
        # Adding columns to a table without a header can make it ambiguous.
        assert "--columns" in str(error), f"the copy is refused: {error}"
        return
    np.testing.assert_array_equal(copied, np.c_[xyz, codes] if has_names else xyz)


def check_boxes(path: Path, output_directory: Path) -> None:
    """Read a box file, write a copy, and compare the two."""
    boxes = read_boxes(path)
    write_boxes(output_directory / path.name, boxes)
    try:
        copy = read_boxes(output_directory / path.name)
    except PointprimeError as error:
        raise AssertionError(f"the copy is refused: {error}") from None
    np.testing.assert_allclose(copy.values, boxes.values, atol=1e-4)
    assert copy.labels == boxes.labels


@contextmanager
def limit_time(seconds: float) -> Iterator[None]:
    """Raise `CaseTimeout` in the block once it has used `seconds` of CPU time."""

    def raise_timeout(*_: object) -> None:
        raise CaseTimeout(f"the case took over {seconds} s")

    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


def run_case(path: Path, output_directory: Path, timeout: float) -> tuple[str, str]:
    """Return the outcome for the file at `path`, and the error message if there is one."""
    try:
        with limit_time(timeout), warnings.catch_warnings(action="error"):
            (check_boxes if is_box_file(path) else check_cloud)(path, output_directory)
    except PointprimeError as error:
        expected_causes = Exception if path.suffix in LIBRARY_SUFFIXES else EOFError
        cause = error.__cause__
        if isinstance(cause, MemoryError) or (cause and not isinstance(cause, expected_causes)):
            return "failed", f"a refusal hides {cause!r}"
        return "refused" if path.name in str(error) else "failed", str(error)
    except (Exception, CaseTimeout) as error:
        return "failed", repr(error)
    return "read", ""


def run_cases(
    samples: list[Path], seed: int, indices: Iterable[int], timeout: float
) -> Iterator[CaseResult]:
    """Yield the result of each case in `indices`. `timeout` is in CPU seconds per case."""
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "output")
        output_directory.mkdir()
        for index in indices:
            rng = random.Random(f"{seed}-{index}")
            sample = rng.choice(samples)
            data = sample.read_bytes()
            for _ in range(rng.choice([1, 1, 2, 4])):
                data = mutate_bytes(data, rng)
            path = Path(directory, sample.name)
            path.write_bytes(data)
            yield CaseResult(index, sample, data, *run_case(path, output_directory, timeout))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("samples", type=Path, help="a directory of small, valid files")
    parser.add_argument("--seconds", type=float, default=60, help="CPU time for all cases")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=5, help="CPU seconds per case")
    parser.add_argument("--memory", type=int, default=1024, help="memory cap in MiB")
    parser.add_argument("--failures", type=Path, help="a directory for the files of failed cases")
    options = parser.parse_args()
    samples = sorted(path for path in options.samples.iterdir() if find_format(path, FORMATS))
    if not samples:
        parser.error(f"{options.samples} has no point cloud or box files")
    resource.setrlimit(resource.RLIMIT_DATA, (options.memory << 20, options.memory << 20))
    logging.disable(logging.WARNING)

    deadline = time.process_time() + options.seconds
    indices = takewhile(lambda _: time.process_time() < deadline, count())
    outcomes = Counter[str]()
    for result in run_cases(samples, options.seed, indices, options.timeout):
        outcomes[result.outcome] += 1
        if result.outcome != "failed":
            continue
        name = f"{options.seed}-{result.index}-{result.sample.name}"
        sys.stdout.write(f"{name}: {result.message[:300]!a}\n")
        if options.failures:
            options.failures.mkdir(parents=True, exist_ok=True)
            (options.failures / name).write_bytes(result.data)
    sys.stdout.write(f"{outcomes.total():,} cases: {dict(outcomes)}\n")
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
