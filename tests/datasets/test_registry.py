"""A dataset that is defined outside the package, and what the registry may import."""

import json
import subprocess
import sys

import numpy as np
import pytest
from samples import BUILDING, GROUND, QUICK, labels_of, site

import pointprime as pp
from pointprime.datasets.dataset import Dataset, Scheme, select_split
from pointprime.datasets.discovery import find_files
from pointprime.datasets.opening import open_points, open_scan
from pointprime.datasets.registry import DATASETS, FORMATS, SCHEMES, register_dataset
from pointprime.io.formats import Format
from pointprime.io.laz_output import CopiedToLaz
from pointprime.io.pointfile import Chunk


class ToyFile(CopiedToLaz):
    """A JSON list of [x, y, z, code] rows."""

    format = "toy"
    fields = ("classification",)
    label_scheme = "toy"

    def __init__(self, path):
        super().__init__(path)
        self._rows = np.array(self._read_rows())
        self.point_count = len(self._rows)

    def _read_rows(self):
        return json.loads(self.path.read_text())

    def decode_chunks(self, fields):
        yield Chunk(self._rows[:, :3], dict.fromkeys(fields, self._rows[:, 3]))


class ToyMember(ToyFile):
    """One entry of a JSON object of such lists."""

    def _read_rows(self):
        return json.loads(self.path.parent.read_text())[self.path.name]


def list_toy_members(container, labelled_only):
    return [container / name for name in json.loads(container.read_text())]


class Toy(Dataset):
    name = "toy"
    title = "Toy"
    scheme = Scheme({10: "lawn", 20: "house", 30: "rest"}, merge={31: 30}, voxel_size=(0.4,) * 3)
    formats = (
        Format(".toy", ToyFile),
        Format(".toys", ToyMember, list_members=list_toy_members),
        Format(".bin", ToyFile, accepts_path=lambda path: path.parent.name == "learn"),
    )
    sidecar_endings = (".preview.npy",)

    def find_files(self, root, split):
        splits = {"learn": "train", "check": "val"}
        paths = sorted(root.glob("*/*.toy"))
        return select_split({path: splits[path.parent.name] for path in paths}, split)


@pytest.fixture
def toy_root(tmp_path):
    for seed, name in enumerate(["learn/a.toy", "learn/b.toy", "check/c.toy"]):
        xyz, codes = site(seed, 12, 150)
        toy_codes = np.select([codes == GROUND, codes == BUILDING], [10, 20], 31)
        path = tmp_path / "toy" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(np.c_[xyz, toy_codes].tolist()))
    original_formats = list(FORMATS)
    register_dataset(Toy())
    yield tmp_path / "toy"
    FORMATS[:] = original_formats
    del DATASETS["toy"], SCHEMES["toy"]


def test_a_registered_dataset_is_inspected_trained_on_and_evaluated(toy_root, tmp_path):
    summary = pp.inspect(toy_root)
    assert [file["format"] for file in summary["files"]] == ["toy"] * 3
    assert [entry["name"] for entry in summary["files"][0]["classes"]] == ["lawn", "house", "rest"]
    assert summary["settings"]["voxel_size"] == 0.4
    assert [path.name for path in find_files(toy_root, "train")] == ["a.toy", "b.toy"]

    result = pp.finetune(toy_root, tmp_path / "run", **QUICK)
    assert result["settings"]["voxel_size"] == 0.4
    scores = pp.evaluate(tmp_path / "run", toy_root)
    assert scores == result["val"]
    assert scores["points"] == open_points(toy_root / "check" / "c.toy").point_count
    assert [entry["name"] for entry in scores["classes"]] == ["lawn", "house", "rest"]

    (file,) = pp.predict(tmp_path / "run", toy_root, tmp_path / "out")["files"]
    assert set(labels_of(file["output"])) <= {10, 20, 30}


def test_a_dataset_adds_containers_and_sidecars(toy_root, tmp_path):
    container = tmp_path / "drive.toys"
    container.write_text(json.dumps({"first": [[1, 2, 3, 10]], "second": [[1, 2, 3, 20]] * 2}))
    members = find_files(container)
    assert members == find_files(f"{tmp_path}/*.toys") == find_files(members)
    assert [open_scan(path).file.point_count for path in members] == [1, 2]
    np.save(toy_root / "check" / "c.preview.npy", np.ones((5, 3)))
    assert [path.name for path in find_files(toy_root / "check")] == ["c.toy"]


def test_a_dataset_takes_a_shared_suffix_only_within_its_layout(toy_root, kitti):
    path = (toy_root / "learn" / "a.toy").rename(toy_root / "learn" / "a.bin")
    assert open_points(path).format == "toy"
    assert open_points(find_files(kitti)[0]).format == "KITTI scan"


def test_only_external_datasets_can_be_replaced(toy_root):
    format_count = len(FORMATS)
    register_dataset(Toy())
    assert len(FORMATS) == format_count
    dataset = Toy()
    dataset.name = "waymo"
    with pytest.raises(pp.PointprimeError, match="'waymo' is built in"):
        register_dataset(dataset)


def test_inspect_imports_no_library_that_its_files_do_not_need(kitti):
    code = "import sys, pointprime; pointprime.inspect(sys.argv[1]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, kitti], text=True)
    modules = set(output.split())
    assert "pointprime.datasets.waymo" in modules
    assert not modules & {"torch", "laspy", "pyproj", "pyarrow", "pye57", "scipy.io"}
