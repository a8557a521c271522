"""Whether a file anywhere on disk is an output of pointprime."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pointprime.storage.manifest import Manifest, OutputKind
from pointprime.storage.recognition import is_run_file


class OutputFile(NamedTuple):
    """A file that pointprime wrote."""

    directory: Path  # the output directory that holds it, without symbolic links
    kind: OutputKind
    is_edited: bool


class OutputLookup:
    """Consults the manifests of the directories above a file. Each is loaded once."""

    def __init__(self) -> None:
        self._manifests: dict[Path, list[Manifest]] = {}

    def find_output(self, path: Path) -> OutputFile | None:
        """Return where pointprime wrote the file that `path` names or links to, if it did."""
        path = Path(os.path.realpath(path))
        edited = None
        for manifest in self._get_manifests(path.parent):
            target = path.relative_to(manifest.directory)
            if entries := manifest.entries.get(target.as_posix()):
                with suppress(OSError):  # the reader reports an unreadable file
                    if matches := manifest.find_entries(target):
                        return OutputFile(manifest.directory, matches[-1].kind, is_edited=False)
                edited = OutputFile(manifest.directory, entries[-1].kind, is_edited=True)
        if not edited and is_run_file(path):
            return OutputFile(path.parent, OutputKind.RUN, is_edited=False)
        return edited

    def _get_manifests(self, directory: Path) -> list[Manifest]:
        """Return the manifests of `directory` and its ancestors that have entries."""
        if directory not in self._manifests:
            is_root = directory.parent == directory
            manifests = [] if is_root else self._get_manifests(directory.parent)
            with suppress(PermissionError):
                manifest = Manifest(directory)
                if manifest.entries:
                    manifests = [manifest, *manifests]
            self._manifests[directory] = manifests
        return self._manifests[directory]
