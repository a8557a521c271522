from pathlib import Path

import pytest

from pointprime.datasets.discovery import find_files, find_official_validation
from pointprime.errors import PointprimeError
from pointprime.storage.directory import open_output_directory
from pointprime.storage.manifest import OutputKind


def find_names(*arguments):
    return [path.name for path in find_files(*arguments)]


def test_directories_globs_and_lists(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("a.LAZ", "deep/b.ply", "._a.LAZ", "photo.jpg", "a.features.npy"):
        (tmp_path / name).touch()
    (tmp_path / "notes.txt").write_text("Flown in May.\n")
    (tmp_path / "deep" / "list").write_bytes(b'\xef\xbb\xbf# tiles\r\n\r\n"..\\a.LAZ"\r\n*.ply\r\n')
    assert find_names(tmp_path) == find_names(f"@{tmp_path}/deep/list") == ["a.LAZ", "b.ply"]
    assert find_names([f"{tmp_path}/**/*.ply", tmp_path / "deep"]) == ["b.ply"]


def test_a_dataset_root_gives_its_official_split(kitti):
    assert find_names(kitti, "train") == ["000000.bin", "000001.bin", "000002.bin"]
    assert find_files(kitti, "val") == find_official_validation(kitti)
    assert find_names(kitti, "val") == ["000003.bin"]


def test_nothing_found_is_an_error(tmp_path):
    with pytest.raises(PointprimeError, match="has no point cloud files"):
        find_files(tmp_path)
    (tmp_path / "list").write_text("\nlost.laz\n")
    with pytest.raises(PointprimeError, match=r"line 2: .*lost.laz: no such file"):
        find_files(f"@{tmp_path}/list")


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("1 2 3\n")


def write_outputs(path, *names, kind=OutputKind.PREDICTION):
    with open_output_directory(path, kind) as directory:
        for name in names:
            directory.write_bytes(Path(name), b"4 5 6\n")


def test_outputs_are_found_only_by_their_names_or_their_directory(tmp_path):
    create_files(tmp_path, "input.laz")
    out = tmp_path / "deep" / "out"
    write_outputs(out, "a.laz", "north/b.laz")
    write_outputs(tmp_path / "run", "probe.npz", "files.txt", kind=OutputKind.RUN)
    (tmp_path / "link.laz").symlink_to(out / "a.laz")
    (tmp_path / "list").write_text(".")
    for data in (tmp_path, f"{tmp_path}/**/*", f"{tmp_path}/*", f"@{tmp_path}/list"):
        assert find_names(data) == ["input.laz"]
    assert find_names(out) == find_names(f"{out}/**/*.laz") == ["a.laz", "b.laz"]
    assert find_names(out / "north") == ["b.laz"]
    assert find_names([out / "a.laz", tmp_path / "run" / "probe.npz"]) == ["a.laz", "probe.npz"]
    with pytest.raises(PointprimeError, match="has only files that pointprime wrote"):
        find_files(tmp_path / "deep")
    with pytest.raises(PointprimeError, match="has no point cloud files"):
        find_files(tmp_path / "run")


def test_an_edited_output_counts_as_an_input(tmp_path):
    write_outputs(tmp_path / "out", "a.laz", "b.laz")
    (tmp_path / "out" / "b.laz").write_bytes(b"7 8 9\n")
    assert find_names(tmp_path) == ["b.laz"]
    assert find_names(tmp_path / "out") == ["a.laz", "b.laz"]


def test_outputs_beside_their_inputs_are_left_out(tmp_path):
    create_files(tmp_path, "a.laz")
    write_outputs(tmp_path, "a.features.laz")
    assert find_names(tmp_path) == find_names(f"{tmp_path}/*.laz") == ["a.laz"]


def test_sidecars_in_any_case_and_label_files_are_no_clouds(tmp_path):
    create_files(tmp_path, "Room.PLY", "Room.Boxes.CSV", "Room.Features.NPY", "Room_codes.npy")
    assert find_names(tmp_path, "all", "_codes.npy") == ["Room.PLY"]
    assert find_names(tmp_path, "all", str(tmp_path / "Room_codes.npy")) == ["Room.PLY"]


def test_clouds_of_unsupported_formats_are_reported(tmp_path, caplog):
    create_files(tmp_path, "a.laz", "b.PTX", "c.las.gz", "d.zlas", "photo.jpg")
    assert find_names(tmp_path) == ["a.laz"]
    reported = [Path(message.partition(": skipped. ")[0]).name for message in caplog.messages]
    assert reported == ["b.PTX", "c.las.gz", "d.zlas"]


def test_brackets_in_a_list_and_in_existing_directories_are_literal(tmp_path):
    create_files(tmp_path, "site[1]/right.laz", "site[1]/tile2.laz", "site1/wrong.laz")
    listing = tmp_path / "site[1]" / "list.txt"
    listing.write_text("r*.laz\n")
    assert find_names(f"@{listing}") == find_names(f"{tmp_path}/site[1]/r*.laz") == ["right.laz"]
    for missing in ("wrong.laz", "tile[2].laz"):
        listing.write_text(missing)
        with pytest.raises(PointprimeError, match="no such file"):
            find_files(f"@{listing}")


def test_broken_links_are_listed_and_cycles_are_not_followed(tmp_path):
    create_files(tmp_path, "a/one.laz", "b/two.laz")
    (tmp_path / "a" / "to-b").symlink_to(tmp_path / "b")
    (tmp_path / "b" / "to-a").symlink_to(tmp_path / "a")
    (tmp_path / "dangling.txt").symlink_to(tmp_path / "nothing")
    (tmp_path / "loop.laz").symlink_to(tmp_path / "loop.laz")
    assert find_names(tmp_path) == ["one.laz", "two.laz", "dangling.txt", "loop.laz"]
