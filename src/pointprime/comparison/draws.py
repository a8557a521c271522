"""The files of `compare --labels`, each of which is one draw of labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pointprime.data.scan import Scan
from pointprime.datasets.labels.assignment import assign_labels
from pointprime.datasets.labels.source import LabelSource
from pointprime.errors import PointprimeError
from pointprime.pipeline.finetuning import read_label_source
from pointprime.settings import Settings
from pointprime.tasks.registry import get_task

DIGEST_LENGTH = 8  # hexadecimal digits in a run's name


class Draw(NamedTuple):
    """A label file, and the clouds on which it has a label."""

    source: LabelSource
    files: list[Path]


class Replicate(NamedTuple):
    """What the runs that are paired across variants have in common."""

    seed: int
    draw: Draw | None = None

    @property
    def run_suffix(self) -> str:
        """The end of its runs' names. It follows a label file's content, and not its name."""
        labels = f"-labels{self.draw.source.sha256[:DIGEST_LENGTH]}" if self.draw else ""
        return f"-seed{self.seed}{labels}"


def read_label_sources(paths: Sequence[str], task: str) -> list[LabelSource]:
    """Read the label files, which must all differ."""
    sources: dict[str, LabelSource] = {}
    for path in paths:
        source = read_label_source(get_task(task), Path(path).absolute())
        if source.sha256 in sources:
            raise PointprimeError(
                f"{path}: has the same content as {sources[source.sha256].path}, which would hide "
                "the spread between draws. Give each file of --labels once."
            )
        sources[source.sha256] = source
    return list(sources.values())


def locate_draw(source: LabelSource, scans: Sequence[Scan], settings: Settings) -> Draw:
    """Check the labels of `source` against `scans`, and find the files that they are on."""
    return Draw(source, [scan.path for scan in assign_labels(source, scans, settings).labelled])
