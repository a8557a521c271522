"""Selection of the reader for a file, by its name."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pointprime.errors import PointprimeError, import_optional
from pointprime.io.arrays import NpyFile, NpzFile
from pointprime.io.label_file import attach_label_file
from pointprime.io.pcd import PcdFile
from pointprime.io.ply import PlyFile
from pointprime.io.pointfile import PointFile, wrap_read_errors
from pointprime.io.text import TextFile


@dataclass(frozen=True)
class Format:
    """A reader, and the files that it reads.

    A format with `list_members` is a container: one file holds many clouds. The path of each is
    `CONTAINER/MEMBER`, and that is what `open_file` gets.
    """

    ending: str  # of the file's name, in lower case
    open_file: Callable[..., PointFile]  # takes the path; usually a subclass of `PointFile`
    accepts_columns: bool = False  # whether `open_file` also takes names for unnamed columns
    is_discoverable: bool = True  # False if most files with this ending are not point clouds
    accepts_path: Callable[[Path], bool] | None = None  # limits it to some files with this ending
    # Returns a container's member paths; if its second argument is True, only the labelled ones.
    list_members: Callable[[Path, bool], list[Path]] | None = None


def _open_las(path: Path) -> PointFile:
    from pointprime.io.las import LasFile  # laspy and pyproj are slow to import

    return LasFile(path)


def _open_e57(path: Path) -> PointFile:
    import_optional("pye57", "e57", f"{path}: reading it")
    from pointprime.io.e57 import E57File

    return E57File(path)


_TEXT_SUFFIXES = (".xyz", ".xyzrgb", ".pts", ".csv", ".tsv", ".txt", ".asc")
GENERAL_FORMATS = [
    Format(".las", _open_las),
    Format(".laz", _open_las),
    Format(".ply", PlyFile),
    Format(".pcd", PcdFile),
    Format(".e57", _open_e57),
    Format(".npy", NpyFile, accepts_columns=True),
    Format(".npz", NpzFile, accepts_columns=True),
    *(Format(suffix, TextFile, accepts_columns=True) for suffix in _TEXT_SUFFIXES),
]

# Point cloud formats that have no reader, with the program that converts each.
_UNSUPPORTED_FORMATS = {
    ".ptx": ("Leica PTX", "Convert it to E57 or LAZ, for example with CloudCompare"),
    ".ptg": ("Leica PTG", "Export it as E57 from Leica Cyclone"),
    ".lgs": ("Leica LGS", "Export it as E57 from Leica Cyclone"),
    ".lgsx": ("Leica LGSx", "Export it as E57 from Leica Cyclone"),
    ".zlas": ("Esri zLAS", "Convert it to LAS with ArcGIS or EzLAS"),
    ".lasd": ("Esri LAS dataset", "Name the LAS files that it lists"),
    ".rcp": ("Autodesk ReCap", "Export it as E57 from ReCap"),
    ".rcs": ("Autodesk ReCap", "Export it as E57 from ReCap"),
    ".fls": ("FARO scan", "Export it as E57 from FARO SCENE"),
    ".zfs": ("Z+F scan", "Export it as E57 from Z+F LaserControl"),
    ".rxp": ("RIEGL scan", "Export it as LAZ or E57 from RIEGL's software"),
    ".rdbx": ("RIEGL database", "Export it as LAZ or E57 from RIEGL's software"),
    ".tzf": ("Trimble scan", "Export it as LAZ or E57 from Trimble RealWorks"),
    ".bpf": ("BPF", "Convert it to LAZ, for example with PDAL"),
    ".drc": ("Draco", "Convert it to PLY with draco_decoder"),
    ".pcap": ("packet capture", "Convert it to LAZ or PCD with the sensor's software"),
    ".bag": ("ROS bag", "Export its clouds as PCD, for example with bag_to_pcd"),
    ".mcap": ("MCAP", "Export its clouds as PCD"),
}
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar")


def list_suffixes(formats: Sequence[Format]) -> list[str]:
    """Return the sorted suffixes by which files of `formats` are found in a directory."""
    endings = {item.ending for item in formats if item.is_discoverable}
    return sorted(ending for ending in endings if ending.startswith("."))


def get_unsupported_reason(path: Path, formats: Sequence[Format] = GENERAL_FORMATS) -> str | None:
    """Return the cause and the remedy if `path` is a point cloud in a format with no reader.

    The sentence does not include the path. Readable formats and other files give None.
    """
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_FORMATS:
        format_name, remedy = _UNSUPPORTED_FORMATS[suffix]
        return f"pointprime does not read {format_name} files. {remedy}."
    if suffix not in _COMPRESSION_SUFFIXES:
        return None
    inner_suffix = Path(path.stem).suffix.lower()
    if inner_suffix in _UNSUPPORTED_FORMATS or inner_suffix in list_suffixes(formats):
        return f"pointprime does not read {inner_suffix}{suffix} files. Decompress it first."
    return None


def get_container_path(path: Path) -> Path:
    """Return the file that holds the cloud: `path`, or the container of which it is a member."""
    return path.parent if os.path.isfile(path.parent) else path  # noqa: PTH113


def find_format(path: Path, formats: Sequence[Format] = GENERAL_FORMATS) -> Format | None:
    """Return the format of the file `path`: the first of those with the longest ending, or None."""
    name = path.name.lower()
    matches = (
        item
        for item in formats
        if name.endswith(item.ending) and (not item.accepts_path or item.accepts_path(path))
    )
    return max(matches, key=lambda item: len(item.ending), default=None)


def open_points(
    path: Path,
    columns: Sequence[str] | None = None,
    label_file: str | None = None,
    formats: Sequence[Format] = GENERAL_FORMATS,
) -> PointFile:
    """Read and check the header of a file in one of `formats`.

    `columns` names the columns of a file that has no names for them. `label_file` is the suffix,
    or the path, of a file with one class code for each point, which becomes the field
    `classification`. Without it, `NAME.labels` is used if it exists.
    """
    container = get_container_path(path)
    file_format = find_format(container, formats)
    is_member = container != path
    if not file_format or is_member != bool(file_format.list_members):
        remedy = f"Use {', '.join(list_suffixes(formats))}."
        reason = get_unsupported_reason(path, formats) or f"is of no known format. {remedy}"
        raise PointprimeError(f"{path}: {reason}")
    with wrap_read_errors(path):
        if not container.stat().st_size:
            raise PointprimeError(f"{path}: is empty (0 bytes). Copy or export it again.")
        arguments = (path, columns) if file_format.accepts_columns else (path,)
        return attach_label_file(file_format.open_file(*arguments), label_file)
