"""Mutated LAS and LAZ files are read and copied, or refused with a message that names them."""

import os
import random
import struct
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyproj
import pytest
from las_samples import (
    LasSample,
    make_descriptor,
    make_extra_bytes_vlr,
    make_records,
    make_vlr,
    write_copy,
)

from pointprime.datasets.opening import open_points
from pointprime.errors import PointprimeError

MEMORY_ALLOWANCE = 1 << 30
BOUNDARY_VALUES = (0, 1, 2, 7, 8, 31, 127, 128, 255, 2**15, 2**31 - 1, 2**31, 2**63, -1, -2)


def make_corpus():
    """The bytes of small valid files, with every kind of record that is parsed."""
    wkt = pyproj.CRS("EPSG:2263+5703").to_wkt("WKT1_GDAL").encode()
    geotiff_keys = struct.pack("<12H", 1, 1, 0, 2, 3072, 0, 1, 32767, 3076, 0, 1, 9002)
    vlrs = [
        make_extra_bytes_vlr(make_descriptor(b"gain", "u2", 31, 9, (0, 5), (0.5, 1))),
        make_extra_bytes_vlr(make_descriptor(b"raw", None, 2)),
        make_vlr(b"LASF_Projection", 34735, geotiff_keys),
    ]
    evlrs = [
        make_vlr(b"copc", 1000, bytes(32), is_extended=True),
        make_vlr(b"LASF_Projection", 2112, wkt, is_extended=True),
    ]
    samples = [
        LasSample(0, make_records(0, 12), 2),
        LasSample(4, make_records(4, 12, 5), 3, vlrs=vlrs, waveforms=b"samples"),
        LasSample(6, make_records(6, 12), evlrs=evlrs),
        LasSample(10, make_records(10, 12, 5), vlrs=vlrs, padding=b"\xdd\xcc"),
    ]
    chunk_sizes = [None, 5, 50_000, [4, 8]]
    return [
        replace(sample, chunk_size=size).to_bytes() for sample in samples for size in chunk_sizes
    ]


def mutate_bytes(original, generator):
    data = bytearray(original)
    (point_offset,) = struct.unpack_from("<I", data, 96)
    regions = [(0, len(data)), (94, 131), (227, point_offset + 120), (len(data) - 24, len(data))]
    for _ in range(generator.randint(1, 3)):
        offset = generator.randrange(*generator.choice(regions))
        size = generator.choice([1, 1, 2, 4, 8])
        value = generator.choice([generator.getrandbits(64), generator.choice(BOUNDARY_VALUES)])
        data[offset : offset + size] = (value % 256**size).to_bytes(size, "little")
    if generator.random() < 0.1:
        del data[generator.randrange(len(data)) :]
    return data


def check_file(path):
    """Return whether the file is accepted. If it is, its copy must hold the same points."""
    try:
        source = open_points(path)
        chunks = [chunk.xyz for chunk in source.read_chunks(source.fields)]
        codes = np.full(source.point_count, 2, np.uint8)
        columns = {source.choose_label_field("classification", [2]): codes}
        columns[source.get_unused_field_name("confidence")] = codes.astype(np.float32)
        copy = write_copy(path, columns)
    except PointprimeError as error:
        assert str(error).startswith(f"{path}: ")
        # reading() wraps any exception, so a bug in the parser would otherwise pass as a refusal.
        assert type(error.__cause__).__name__ in ("NoneType", "LazrsError", "PanicException"), error
        return False
    copied = list(open_points(copy).read_chunks(list(columns)))
    assert b"".join(chunk.xyz.tobytes() for chunk in copied) == b"".join(map(bytes, chunks))
    assert all((values == 2).all() for chunk in copied for values in chunk.fields.values())
    return True


def limit_memory():
    import resource

    limit = psutil.Process().memory_info().vms + MEMORY_ALLOWANCE
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def run_cases(directory, seeds):
    warnings.simplefilter("error", RuntimeWarning)
    corpus = make_corpus()
    path = directory / "mutated.laz"
    path.write_bytes(corpus[-1])
    assert check_file(path)  # also starts lazrs's threads, whose stacks count towards the limit
    limit_memory()
    accepted_count = 0
    for seed in seeds:
        generator = random.Random(seed)
        path.write_bytes(mutate_bytes(generator.choice(corpus), generator))
        accepted_count += check_file(path)
    assert 0.2 < accepted_count / len(seeds) < 0.8


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced on Linux only")
def test_mutated_files_are_copied_or_refused_under_a_memory_limit(tmp_path):
    # A new process, because a failed allocation in lazrs aborts, and its threads do not fork.
    command = [sys.executable, __file__, tmp_path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr[-2000:]


if __name__ == "__main__":
    run_cases(Path(sys.argv[1]), range(500))
