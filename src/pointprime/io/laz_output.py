"""The base class of formats that cannot store labels, whose labelled copy is LAZ."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from numpy import ndarray

from pointprime.io.pointfile import PointFile

log = logging.getLogger(__name__)


class CopiedToLaz(PointFile):
    """A file whose labelled copy is a LAZ file with all its fields."""

    _name_pattern = re.compile(r"[ -~]{1,32}")
    _name_rule = "at most 32 ASCII characters"

    def get_output_path(self, relative: Path) -> Path:
        log.info(f"{self.path}: {self.format} cannot hold labels, so its copy is LAZ.")
        return relative.with_suffix(".laz")

    def write_copy(
        self, target: Path, columns: Mapping[str, ndarray], unchanged: ndarray | None = None
    ) -> None:
        from pointprime.io.laz_copy import write_laz_copy  # laspy is slow to import

        write_laz_copy(self, target, columns, unchanged)
