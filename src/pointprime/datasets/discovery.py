"""File discovery: from what the user names as DATA to the point cloud files that it means."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pointprime.datasets.dataset import LABELLED_SPLITS, Split
from pointprime.datasets.registry import DATASETS, FORMATS, find_split_files
from pointprime.errors import PointprimeError
from pointprime.io.formats import (
    find_format,
    get_container_path,
    get_unsupported_reason,
    list_suffixes,
)
from pointprime.io.label_file import get_label_path
from pointprime.io.table import is_point_table
from pointprime.storage.lookup import OutputLookup
from pointprime.storage.manifest import OutputKind

log = logging.getLogger(__name__)

Data = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# The endings, in any case, of files that accompany a cloud and have a suffix that clouds have too.
_SIDECAR_ENDINGS = (".features.npy", ".confidence.npy", ".boxes.csv")
_TABLE_SUFFIXES = (".txt", ".csv", ".tsv")  # notes and indexes have these too
_LABEL_TABLE_NAME = re.compile(r"(?<![a-z])(labels?|clicks|picking.list)(?![a-z])", re.IGNORECASE)
_MAX_LABEL_TABLE_BYTES = 1 << 20


def convert_to_path_text(value: object, name: str) -> str:
    """Return the argument `name` as a string, or raise if its `value` is not a path."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str):
        raise PointprimeError(f"{name} must be a path, not {type(value).__name__}.")
    if not text or "\0" in text:
        raise PointprimeError(f"{name} is {text!r}, which is not a path.")
    return text


def list_data_items(data: object, name: str = "data") -> list[str]:
    """Return the argument `name` as a list of strings, or raise if it is not one or more paths."""
    items = []
    try:
        for item in [data] if isinstance(data, str | os.PathLike) else data:  # type: ignore[attr-defined]
            items.append(os.fspath(item))
    except TypeError:
        raise PointprimeError(
            f"{name} must be a path, a glob, an @list or a sequence of those, but this "
            f"{type(data).__name__} is none. Save points to a file first, as numpy.save does."
        ) from None
    return [convert_to_path_text(item, name) for item in items]


def find_files(
    data: Data,
    split: Split = "all",
    label_file: str | None = None,
    label_sources: Sequence[Path] = (),
) -> list[Path]:
    """Return each cloud once, in a fixed order. A known dataset's root gives its official `split`.

    In directories and globs, sidecars, the label files that `label_file` describes, and the
    outputs of pointprime are left out. A file that is named explicitly is always included, unless
    it is among `label_sources`, the files of `--labels`.
    """
    search = _FileSearch(split, label_file)
    excluded = set(map(os.path.realpath, label_sources))
    files: dict[str, Path] = {}
    for item in list_data_items(data):
        search.skipped_output_count = 0
        found = list(search.expand_item(item, ()))
        if not found and search.skipped_output_count:
            raise PointprimeError(
                f"{item}: has only files that pointprime wrote, which are not taken as inputs. "
                "To use them, name them or their output directory."
            )
        if not found:
            suffixes = ", ".join(list_suffixes(FORMATS))
            raise PointprimeError(f"{item}: has no point cloud files ({suffixes}).")
        for path in found:
            files.setdefault(os.path.realpath(path), path)
    if files and files.keys() <= excluded:
        raise PointprimeError(
            f"{next(iter(files.values()))}: is both DATA and --labels. DATA must be the clouds "
            "that the labels belong to."
        )
    if not files:
        raise PointprimeError("No data was given. Name a file, a directory, a glob or an @list.")
    return [path for real_path, path in files.items() if real_path not in excluded]


def find_list_files(data: Data) -> list[Path]:
    """Return the @lists among `data`, and those that they name in turn."""
    found: list[Path] = []
    pending = [(item, Path()) for item in list_data_items(data)]
    while pending:
        item, base = pending.pop()
        if _is_list(item, base):
            path = _join_path(base, item[1:])
            if path.resolve() not in found:
                found.append(path.resolve())
                pending += [(entry, path.parent) for _, entry in _read_list(path)]
    return found


def find_common_directory(data: Data, files: Sequence[Path]) -> str:
    """Return the deepest directory that holds `files` and the directories named in `data`."""
    named = [path for path in _list_named_paths(data) if os.path.isdir(path)]  # noqa: PTH112
    directories = {*named, *(file.parent for file in files)}
    return os.path.commonpath(list(map(os.path.abspath, directories)))


def find_official_validation(data: Data) -> list[Path]:
    """Return the validation files of any dataset roots among `data`."""
    roots = filter(os.path.isdir, _list_named_paths(data))
    return [path for root in roots for path in find_split_files(root, "val")[1]]


def _list_named_paths(data: Data) -> list[Path]:
    return [_join_path(Path(), item) for item in list_data_items(data)]


def _join_path(base: Path, text: str) -> Path:
    # Path.expanduser raises for a name such as "~old.laz".
    return base / os.path.expanduser(text)  # noqa: PTH111


def _is_list(item: str, base: Path) -> bool:
    return item.startswith("@") and not os.path.lexists(base / item)


def _read_list(path: Path) -> list[tuple[int, str]]:
    """Return the line number and text of each entry of an @list."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise PointprimeError(f"{path}: cannot be read as a list of paths: {error}") from None
    entries = (line.strip().strip('"').replace("\\", "/") for line in lines)
    return [
        (line_number, entry)
        for line_number, entry in enumerate(entries, 1)
        if entry and not entry.startswith("#")
    ]


def _walk_directory(directory: Path, ancestors: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield the files below `directory`, except hidden ones such as the '._' files of macOS."""
    real_path = os.path.realpath(directory)
    try:
        paths = sorted(directory.iterdir())
    except OSError as error:
        log.warning(f"{directory}: skipped, as it cannot be listed: {error.strerror}.")
        return
    ancestors = (*ancestors, real_path)
    for path in (path for path in paths if not path.name.startswith(".")):
        if not os.path.isdir(path):  # noqa: PTH112
            yield path
        elif not any(Path(name).is_relative_to(os.path.realpath(path)) for name in ancestors):
            yield from _walk_directory(path, ancestors)


def _is_container_member(path: Path) -> bool:
    container = get_container_path(path)
    file_format = find_format(container, FORMATS)
    return container != path and bool(file_format and file_format.list_members)


def _is_table_of_points(path: Path) -> bool:
    try:
        return not path.is_file() or is_point_table(path)
    except OSError:
        return True  # it is reported as a bad file when it is opened


def _drop_label_tables(paths: list[Path]) -> list[Path]:
    """Leave out small tables with names such as labels.csv, if the clouds have another format."""
    if all(path.suffix.lower() in _TABLE_SUFFIXES for path in paths):
        return paths
    clouds = []
    for path in paths:
        is_named = path.suffix.lower() in _TABLE_SUFFIXES and _LABEL_TABLE_NAME.search(path.stem)
        if is_named and path.is_file() and path.stat().st_size < _MAX_LABEL_TABLE_BYTES:
            log.info(f"{path}: skipped, as a list of labels. If it is a cloud, name it as DATA.")
        else:
            clouds.append(path)
    return clouds


class _FileSearch:
    """The expansion of data items into files, for one call of `find_files`."""

    def __init__(self, split: Split, label_file: str | None) -> None:
        self.skipped_output_count = 0
        self._split = split
        self._label_file = label_file
        self._outputs = OutputLookup()
        endings = (ending for dataset in DATASETS.values() for ending in dataset.sidecar_endings)
        self._sidecar_endings = (*_SIDECAR_ENDINGS, *endings)

    def expand_item(self, item: str, lists: tuple[Path, ...]) -> Iterator[Path]:
        """`lists` are the @lists that led to `item`, which is relative to the last of them."""
        base = lists[-1].parent if lists else Path()
        path = _join_path(base, item)
        if os.path.isdir(path):  # noqa: PTH112
            yield from self._expand_directory(path)
        elif (members := self._list_members(path)) is not None:
            yield from members
        elif os.path.lexists(path) or _is_container_member(path):
            yield path
        elif _is_list(item, base):
            yield from self._expand_list(_join_path(base, item[1:]), lists)
        else:
            yield from self._expand_glob(path, has_literal_brackets=bool(lists))

    def _expand_directory(self, directory: Path) -> list[Path]:
        dataset, official_files = find_split_files(directory, self._split)
        if dataset and not official_files:
            split = "train" if self._split == "pretrain" else self._split
            raise PointprimeError(
                f"{directory}: is {dataset}, but has no scans of its '{split}' split. "
                "To use others, name their directories or files."
            )
        return official_files or self._select_clouds(_walk_directory(directory), directory)

    def _expand_list(self, path: Path, lists: tuple[Path, ...]) -> Iterator[Path]:
        if path.resolve() in map(Path.resolve, lists):
            raise PointprimeError(f"{path}: lists itself.")
        for line_number, entry in _read_list(path):
            try:
                yield from self.expand_item(entry, (*lists, path))
            except PointprimeError as error:
                raise PointprimeError(f"{path}, line {line_number}: {error}") from None

    def _expand_glob(self, path: Path, has_literal_brackets: bool) -> Iterator[Path]:
        """The directories that exist under their literal names are no part of the pattern."""
        root = next(filter(os.path.isdir, path.parents), Path(path.anchor))
        pattern = str(path.relative_to(root))
        if has_literal_brackets:
            pattern = pattern.replace("[", "[[]")
        matches = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
        if not matches:
            raise PointprimeError(f"{path}: no such file or directory.")
        candidates: list[Path] = []
        for match in (root / name for name in matches):
            if (members := self._list_members(match)) is not None:
                yield from members
            else:
                candidates += _walk_directory(match) if match.is_dir() else [match]
        yield from self._select_clouds(dict.fromkeys(candidates), root)

    def _select_clouds(self, paths: Iterable[Path], root: Path) -> list[Path]:
        """Return the input clouds among `paths`, which were found below the directory `root`."""
        candidates = self._drop_label_files(list(filter(self._has_cloud_name, paths)))
        candidates = _drop_label_tables(candidates)
        outputs = {}
        for path in candidates:
            output = self._outputs.find_output(path)
            if output and output.kind is OutputKind.RUN and not output.is_edited:
                continue
            if path.suffix.lower() in _TABLE_SUFFIXES and not _is_table_of_points(path):
                log.warning(f"{path}: skipped, as it is no table of points.")
                continue
            outputs[path] = output

        # Outputs count only if their own directory is named, and they are not mixed with inputs.
        real_root = Path(os.path.realpath(root))
        has_inputs = None in outputs.values()
        clouds = [
            path
            for path, output in outputs.items()
            if output is None
            or output.is_edited
            or (not has_inputs and real_root.is_relative_to(output.directory))
        ]
        if skipped_count := len(outputs) - len(clouds):
            self.skipped_output_count += skipped_count
            log.info(f"{root}: skipped {skipped_count:,} files that pointprime wrote.")
        return clouds

    def _drop_label_files(self, paths: list[Path]) -> list[Path]:
        if not self._label_file:
            return paths
        label_paths = {os.path.realpath(get_label_path(path, self._label_file)) for path in paths}
        return [path for path in paths if os.path.realpath(path) not in label_paths]

    def _has_cloud_name(self, path: Path) -> bool:
        """Return whether a reader takes `path`. A cloud in a format without one is reported."""
        file_format = find_format(path, FORMATS)
        if not file_format:
            if reason := get_unsupported_reason(path, FORMATS):
                log.warning(f"{path}: skipped. {reason}")
            return False
        is_cloud = file_format.is_discoverable and not file_format.list_members
        return is_cloud and not path.name.lower().endswith(self._sidecar_endings)

    def _list_members(self, path: Path) -> list[Path] | None:
        """Return the clouds in the container `path`, or None if it is not a container."""
        file_format = find_format(path, FORMATS)
        if file_format and file_format.list_members and os.path.lexists(path):
            return file_format.list_members(path, self._split in LABELLED_SPLITS)
        return None
