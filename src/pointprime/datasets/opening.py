"""Opening a path in any format, those of the known datasets included."""

from collections.abc import Sequence
from pathlib import Path

from pointprime.data.scan import Scan
from pointprime.datasets.registry import FORMATS
from pointprime.errors import ColumnCountError
from pointprime.io import formats
from pointprime.io.pointfile import PointFile
from pointprime.settings import ReadOptions


def open_points(
    path: Path, columns: Sequence[str] | None = None, label_file: str | None = None
) -> PointFile:
    """Read and check the header of `path`. The parameters are those of `formats.open_points`."""
    return formats.open_points(path, columns, label_file, FORMATS)


def open_scan(
    path: Path,
    options: ReadOptions | None = None,
    defaults: ReadOptions | None = None,
    unlabelled_code: int = 0,
) -> Scan:
    """Read and check the header of `path`.

    `options` are those of this call, and `defaults` those that a model was trained with. The
    model's column names apply only to files that have that many columns.
    """
    options = options or ReadOptions()
    defaults = defaults or ReadOptions()
    try:
        file = open_points(path, options.columns or defaults.columns, options.label_file)
    except ColumnCountError:
        if options.columns:
            raise
        file = open_points(path, None, options.label_file)
    return Scan(file, options, defaults, unlabelled_code)
