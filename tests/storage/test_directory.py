"""The lock, the manifest and the digest cache of an output directory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pointprime.errors import PointprimeError
from pointprime.storage import digests
from pointprime.storage.directory import open_output_directory
from pointprime.storage.lock import lock_directory
from pointprime.storage.manifest import FileStatus, OutputKind

TARGET = Path("tile.laz")
HOLD_LOCK = """
import sys, pathlib
from pointprime.storage.lock import lock_directory
with lock_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def write_file(path, content, overwrite=False, target=TARGET):
    with open_output_directory(path, OutputKind.PREDICTION, overwrite) as directory:
        directory.write_bytes(target, content)


def read_visible_files(path):
    return {file.name: file.read_bytes() for file in path.glob("[!.]*")}


def edit_keeping_size_and_time(path, content):
    status = path.stat()
    assert len(content) == status.st_size
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_second_thread_is_refused_under_any_name(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with lock_directory(tmp_path / "out"), ThreadPoolExecutor(1) as executor:
        for name in ("out", "link"):
            with pytest.raises(PointprimeError, match="locked by another pointprime job"):
                executor.submit(write_file, tmp_path / name, b"second").result()
    write_file(tmp_path / "out", b"later")
    assert read_visible_files(tmp_path / "out") == {"tile.laz": b"later"}


def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"locked"
        with pytest.raises(PointprimeError, match="locked by another"):
            write_file(tmp_path, b"second")
        holder.kill()
    write_file(tmp_path, b"later")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".pointprime-0.jsonl", "tile.laz"]


def test_a_job_that_writes_nothing_leaves_no_directory(tmp_path):
    with open_output_directory(tmp_path / "a" / "b", OutputKind.RUN):
        assert (tmp_path / "a" / "b").is_dir()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_foreign_file_is_never_replaced_or_deleted(overwrite, tmp_path):
    (tmp_path / TARGET).write_bytes(b"mine")
    with pytest.raises(PointprimeError, match="pointprime did not write it"):
        write_file(tmp_path, b"output", overwrite)
    write_file(tmp_path, b"mine", overwrite)  # equal content does not make it an output
    with open_output_directory(tmp_path, OutputKind.RUN, overwrite) as directory:
        directory.remove_file(TARGET)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"tile.laz": b"mine"}


def test_an_edit_is_found_by_content_and_kept_under_another_name(tmp_path):
    write_file(tmp_path, b"first")
    edit_keeping_size_and_time(tmp_path / TARGET, b"edit1")
    with pytest.raises(PointprimeError, match="has been edited"):
        write_file(tmp_path, b"other")
    write_file(tmp_path, b"other", overwrite=True)
    edit_keeping_size_and_time(tmp_path / TARGET, b"edit2")
    write_file(tmp_path, b"third", overwrite=True)
    expected = {"tile.laz": b"third", "tile.edited.laz": b"edit1", "tile.edited-2.laz": b"edit2"}
    assert read_visible_files(tmp_path) == expected


def test_a_touched_output_is_still_an_output(tmp_path):
    write_file(tmp_path, b"first")
    os.utime(tmp_path / TARGET, (0, 0))
    write_file(tmp_path, b"second")
    assert read_visible_files(tmp_path) == {"tile.laz": b"second"}


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    with (
        open_output_directory(tmp_path, OutputKind.PREDICTION, overwrite=True) as directory,
        pytest.raises(PointprimeError, match="did not write it"),
        directory.write_file(TARGET) as temporary_path,
    ):
        temporary_path.write_bytes(b"output")
        (tmp_path / TARGET).write_bytes(b"mine")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"tile.laz": b"mine"}


def test_an_input_is_protected_under_every_name(tmp_path):
    write_file(tmp_path / "out", b"first")
    (tmp_path / "hard-link.laz").hardlink_to(tmp_path / "out" / TARGET)
    with open_output_directory(tmp_path / "out", OutputKind.RUN, overwrite=True) as directory:
        directory.protect_inputs([tmp_path / "hard-link.laz"])
        directory.remove_file(TARGET)
        with pytest.raises(PointprimeError, match="is an input"):
            directory.write_bytes(TARGET, b"second")
    assert read_visible_files(tmp_path / "out") == {"tile.laz": b"first"}


def test_damaged_manifest_lines_are_ignored(tmp_path):
    (tmp_path / ".pointprime-0.jsonl").write_bytes(b'7\n[]\n{}\n\xff\n{"target": "tile.laz", "ki')
    write_file(tmp_path, b"first")
    with open_output_directory(tmp_path, OutputKind.RUN) as directory:
        assert directory.get_status(TARGET) is FileStatus.WRITTEN


def test_a_digest_is_cached_across_processes_only_while_the_file_is_unchanged(
    tmp_path, monkeypatch
):
    source = tmp_path / "input.laz"
    source.write_bytes(b"before")
    read_paths = []
    compute_digest = digests.compute_digest
    monkeypatch.setattr(
        digests, "compute_digest", lambda path: read_paths.append(path) or compute_digest(path)
    )

    def get_digest_in_new_process():
        monkeypatch.setattr(digests, "_cached_digests", {})
        with open_output_directory(tmp_path / "out", OutputKind.RUN) as directory:
            directory.write_bytes(TARGET, b"output")
            return directory.get_digest(source)

    monkeypatch.setattr(digests, "MIN_AGE_SECONDS", 1000)
    first = get_digest_in_new_process()
    monkeypatch.setattr(digests, "MIN_AGE_SECONDS", 0)
    assert get_digest_in_new_process() == get_digest_in_new_process() == first
    assert read_paths == [source] * 2  # it was too new to cache the first time
    stamp = digests.get_stamp(source)
    while digests.get_stamp(source) == stamp:  # until the file system's clock has advanced
        edit_keeping_size_and_time(source, b"after!")
    assert get_digest_in_new_process() == compute_digest(source) != first
