"""`inspect`: describe files, and the settings that training would derive from them."""

from typing import Any

from pointprime.datasets.discovery import Data, find_files
from pointprime.pipeline.arguments import check_arguments
from pointprime.pipeline.inspection import inspect_files
from pointprime.results import InspectResult
from pointprime.settings import ReadOptions, Settings


@check_arguments
def inspect(data: Data, *, label_field: str | None = None, **read_options: Any) -> InspectResult:
    """Read every point of every file. Bounds are in the file's units, other lengths in metres."""
    options = ReadOptions.from_options(**read_options)
    settings = Settings.from_options(label_field=label_field)
    return inspect_files(find_files(data, label_file=options.label_file), options, settings)
