"""A short, seeded run of the mutation fuzzer."""

import runpy
import struct
import sys
from collections import Counter
from pathlib import Path

import lzf
import numpy as np
import pytest
from point_files import save_file

from pointprime.io.text import TextFile

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fuzzer needs POSIX timers")

TABLE = np.c_[np.random.default_rng(0).normal(size=(12, 3)).round(3), np.arange(12) % 3]
PCD_HEADER = (
    "FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH 12\nPOINTS 12\nDATA "
)
PLY_HEADER = (
    "ply\nformat {} 1.0\nelement vertex 12\nproperty float x\nproperty float y\nproperty float z\n"
    "property float label\nelement face 1\nproperty list uchar int vertex_indices\nend_header\n"
)


def format_rows(template):
    return "".join(template.format(*row, index=index) + "\n" for index, row in enumerate(TABLE))


def build_samples():
    """Return the content of each sample by file name, for each group of formats."""
    rows = format_rows("{} {} {} {:.0f}")
    binary = TABLE.astype("<f4").tobytes()
    compressed = lzf.compress(TABLE.astype("<f4").T.tobytes(), 1000)
    sizes = struct.pack("<II", len(compressed), len(binary))
    boxes = "x,y,z,length,width,height,yaw,class\n" + format_rows("{},{},{},4,2,1.5,0.5,car")
    return {
        "text": {
            "plain.csv": "x,y,z,class\n" + rows.replace(" ", ","),
            "european.csv": "Site 4\nX (ft);Y (ft);Z\n" + format_rows("{};{};{}").replace(".", ","),
            "quoted.csv": "id,x,y,z,note\n" + format_rows('#{index},{},{},{},"a,\nb"'),
            "bare.xyz": rows,
            "counted.pts": "12\n" + rows,
            "cloudcompare.txt": "//X Y Z Classification\n12\n" + rows,
        },
        "boxes": {
            "plain.boxes.csv": boxes,
            "european.boxes.csv": boxes.replace(",", ";")
            .replace(".", ",")
            .replace("w;", "w (gon);"),
            "quoted.boxes.csv": boxes.replace("car", '"street, light"'),
        },
        "pcd": {
            "text.pcd": PCD_HEADER + "ascii\n" + rows,
            "binary.pcd": f"{PCD_HEADER}binary\n".replace("rgb", "label").encode() + binary,
            "compressed.pcd": f"{PCD_HEADER}binary_compressed\n".encode() + sizes + compressed,
        },
        "ply": {
            "text.ply": PLY_HEADER.format("ascii") + rows + "3 0 1 2\n",
            "binary.ply": PLY_HEADER.format("binary_little_endian").encode()
            + binary
            + struct.pack("<B3i", 3, 0, 1, 2),
        },
    }


@pytest.fixture(scope="module")
def run_cases():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "fuzz.py"))["run_cases"]


def save_samples(directory, group):
    return [
        save_file(directory / name, content) for name, content in build_samples()[group].items()
    ]


@pytest.mark.parametrize("group", ["text", "boxes", "pcd", "ply"])
def test_mutated_files_are_copied_or_clearly_refused(group, run_cases, tmp_path):
    results = list(run_cases(save_samples(tmp_path, group), 0, range(150), timeout=10))
    assert [result for result in results if result.outcome == "failed"] == []
    outcomes = Counter(result.outcome for result in results)
    assert min(outcomes["read"], outcomes["refused"]) >= 10


def test_fuzzer_reports_an_exception_that_a_refusal_hides(run_cases, tmp_path, monkeypatch):
    monkeypatch.setattr(TextFile, "decode_chunks", lambda cloud, fields: [][0])
    results = run_cases(save_samples(tmp_path, "text"), 0, range(10), timeout=10)
    assert any("hides IndexError" in result.message for result in results)
