"""`predict` and `embed` never overwrite a user's file."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from samples import QUICK, labels_of, site, write_las

import pointprime as pp
from pointprime.io.las import LasFile


@pytest.fixture
def data(tmp_path):
    for name, count in [("north/tile.laz", 300), ("south/tile.laz", 400)]:
        write_las(tmp_path / "data" / name, site(0, 8, 100)[0][:count])
    return tmp_path / "data"


def predict_skipped(*arguments, **options):
    return [file["skipped"] for file in pp.predict(*arguments, **options)["files"]]


def test_equal_names_keep_their_directories(trained, data, tmp_path):
    pp.predict(trained, [data / "north", data / "south"], tmp_path / "out")
    assert len(labels_of(tmp_path / "out" / "north" / "tile.laz")) == 300
    assert len(labels_of(tmp_path / "out" / "south" / "tile.laz")) == 400


def test_equal_names_do_not_collide_across_calls(trained, data, tmp_path):
    for _ in range(2):
        for name in ("north", "south"):
            pp.predict(trained, data / name, tmp_path / "out")
    assert sorted(len(labels_of(path)) for path in (tmp_path / "out").glob("*.laz")) == [300, 400]


def test_two_formats_of_one_name_do_not_collide(trained, data, tmp_path):
    np.ones((7, 5), np.float32).tofile(data / "north" / "tile.pcd.bin")
    (data / "north" / "tile.laz").rename(data / "north" / "tile.pcd.laz")
    pp.predict(trained, data / "north", tmp_path / "out")
    assert sorted(len(labels_of(path)) for path in (tmp_path / "out").glob("*.laz")) == [7, 300]


def test_inputs_are_never_overwritten(trained, data, tmp_path):
    before = (data / "north" / "tile.laz").read_bytes()
    (tmp_path / "link").symlink_to(data)
    for out in (data, tmp_path / "link"):
        with pytest.raises(pp.PointprimeError, match="is an input"):
            pp.predict(trained, data, out, overwrite=True)
    assert (data / "north" / "tile.laz").read_bytes() == before


def test_true_labels_beside_a_scan_are_never_overwritten(trained, tmp_path):
    np.ones((7, 4), np.float32).tofile(tmp_path / "scan.bin")
    np.ones(7, np.uint32).tofile(tmp_path / "scan.label")
    with pytest.raises(pp.PointprimeError, match=r"scan.label: is an input"):
        pp.predict(trained, tmp_path, tmp_path, overwrite=True)


def test_an_edited_output_is_not_replaced_without_overwrite(trained, data, tmp_path):
    output = Path(pp.predict(trained, data, tmp_path / "out")["files"][0]["output"])
    output.write_bytes(b"corrected")
    with pytest.raises(pp.PointprimeError, match="has been edited"):
        pp.predict(trained, data, tmp_path / "out")
    assert output.read_bytes() == b"corrected"
    assert predict_skipped(trained, data, tmp_path / "out", overwrite=True) == [False, False]
    assert output.with_name("tile.edited.laz").read_bytes() == b"corrected"
    assert len(labels_of(output)) == 300


def test_a_foreign_file_blocks_only_its_output_and_is_kept(trained, data, tmp_path):
    foreign = write_las(tmp_path / "out" / "north" / "tile.laz", site(0, 8, 100)[0][:9])
    with pytest.raises(pp.PointprimeError, match=r"(?s)did not write it.*The other 1 files"):
        pp.predict(trained, data, tmp_path / "out", overwrite=True)
    assert len(labels_of(foreign)) == 9


def test_a_rerun_skips_only_what_is_the_same(trained, tiles, data, tmp_path):
    out = data / "labelled"  # its files must not become inputs
    assert predict_skipped(trained, data, out) == [False, False]
    assert predict_skipped(trained, data, out) == [True, True]
    south = data / "south" / "tile.laz"
    os.utime(south, (0, 0))
    assert predict_skipped(trained, data, out) == [True, True]
    write_las(south, site(0, 8, 100)[0][1:401])
    os.utime(south, (0, 0))
    assert predict_skipped(trained, data, out) == [True, False]
    assert predict_skipped(trained, data, out, confidence=True) == [False, False]
    pp.finetune(tiles, tmp_path / "other", **QUICK)
    assert predict_skipped(tmp_path / "other", data, out, confidence=True) == [False, False]


def test_bad_files_do_not_stop_the_others(trained, data, tmp_path):
    (data / "a.laz").write_bytes(b"LASF")
    (data / "b.csv").write_text("x,y,z\n1,2,3\n4,five,6\n")
    with pytest.raises(pp.PointprimeError, match=r"(?s)a.laz.*b.csv.*The other 2 files"):
        pp.predict(trained, data, tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == ["north", "south"]


def test_an_interrupted_write_leaves_no_file(trained, data, tmp_path, monkeypatch):
    def write_and_interrupt(_, target, *arguments, **options):
        target.write_bytes(b"LASF")
        raise KeyboardInterrupt

    monkeypatch.setattr(LasFile, "write_copy", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pp.predict(trained, data, tmp_path / "out")
    assert not any(path.is_file() for path in (tmp_path / "out").rglob("*"))


def test_moved_inputs_and_outputs_are_still_skipped(trained, data, tmp_path):
    pp.predict(trained, data, tmp_path / "out")
    for name in ("data", "out"):
        shutil.copytree(tmp_path / name, tmp_path / "moved" / name, copy_function=shutil.copy)
    moved = tmp_path / "moved"
    assert predict_skipped(trained, moved / "data", moved / "out") == [True, True]


def test_outputs_below_the_data_change_no_score(trained, tmp_path):
    write_las(tmp_path / "tile.laz", *site(7, 8, 100))
    expected = pp.evaluate(trained, tmp_path)
    pp.predict(trained, tmp_path, tmp_path / "out")
    pp.embed(trained, tmp_path, tmp_path)
    assert pp.evaluate(trained, tmp_path) == expected
    assert pp.evaluate(trained, tmp_path / "out")["accuracy"] == 100


def test_a_prediction_beside_its_scan_is_not_taken_for_true_labels(trained, kitti, tmp_path):
    shutil.copy(kitti / "sequences" / "08" / "velodyne" / "000003.bin", tmp_path)
    assert predict_skipped(trained, tmp_path, tmp_path) == [False]
    assert predict_skipped(trained, tmp_path, tmp_path) == [True]
    for call in (
        lambda: pp.evaluate(trained, tmp_path),
        lambda: pp.finetune(tmp_path, tmp_path / "run"),
    ):
        with pytest.raises(pp.PointprimeError, match=r"000003.label, are a prediction"):
            call()


def test_a_broken_link_or_a_long_name_affects_only_that_file(trained, data, tmp_path):
    long_name = "n" * 246 + ".laz"
    shutil.copy(data / "north" / "tile.laz", data / long_name)
    (data / "dangling.laz").symlink_to(tmp_path / "nothing")
    with pytest.raises(pp.PointprimeError, match=r"(?s)dangling.laz.*The other 3 files"):
        pp.predict(trained, data, tmp_path / "out")
    assert len(labels_of(tmp_path / "out" / long_name)) == 300
    with pytest.raises(pp.PointprimeError, match=r"(?s)name too long.*The other 2 files"):
        pp.embed(trained, data, tmp_path / "out")
