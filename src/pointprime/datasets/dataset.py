"""The interface of a known dataset: its layout, file formats, classes, splits and benchmark."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from zipfile import ZipFile

from pointprime.io.formats import Format

# What the files are for. "pretrain" is the training split with its unlabelled files, and "predict"
# is the validation and test splits.
Split = Literal["pretrain", "train", "val", "predict", "all"]
LABELLED_SPLITS = ("train", "val")  # only files that have labels are of use in these

_OFFICIAL_SPLITS = {
    "pretrain": ("train",),
    "predict": ("val", "test"),
    "all": ("train", "val", "test"),
}


@dataclass(frozen=True)
class Scheme:
    """A standard for class codes, with the metric and the training defaults that belong to it."""

    names: dict[int, str]  # by code, in the order of the dataset's result tables
    merge: dict[int, int] = field(default_factory=dict)  # from a raw code to a code in `names`
    ignored: tuple[int, ...] = ()  # raw codes that are left out of the loss and the metrics
    colours: dict[int, str] = field(default_factory=dict)  # the customary ones, by code
    is_fixed: bool = True  # whether a model has exactly these classes, whichever its files have
    stuff: tuple[int, ...] = ()  # classes that have no boxes
    instance_gap: float | None = None  # metres: parts of one instance id this far apart are split
    has_official_metric: bool = False  # whether the dataset defines its own mean IoU
    absent_iou: float | None = None  # percent, in that mean, for an empty union. None omits it.
    voxel_size: tuple[float, float, float] | None = None  # metres
    rotation: float | None = None  # degrees: the largest rotation in a detector's augmentation
    flip: bool | str = True  # the axes that it mirrors: both, neither, "x" or "y"
    sample_points: int | None = None  # the number of points that PointNet++ samples from a scene

    def covers_codes(self, codes: Iterable[int]) -> bool:
        """Return whether a file with these raw `codes` can be following this scheme."""
        return not self.is_fixed or set(codes) <= {0, *self.names, *self.merge, *self.ignored}


class SubmissionFormat(ABC):
    """The zip archive that a dataset's test server takes."""

    @abstractmethod
    def includes_scan(self, scan: Path) -> bool:
        """Return whether the prediction for `scan` belongs in the archive."""

    @abstractmethod
    def check_scans(self, scans: Sequence[Path]) -> None:
        """Raise a `PointprimeError` if no archive can be made from predictions for `scans`."""

    @abstractmethod
    def write_entries(self, archive: ZipFile, predictions: Mapping[Path, Path]) -> None:
        """Fill `archive`. `predictions` maps each included scan to its output file."""


class Dataset(ABC):
    """A dataset that is recognised by its directory layout. Pass one to `register_dataset`.

    A reader in `formats` gives a file the dataset's classes by setting its `label_scheme` to
    `name`.
    """

    name: str  # the identifier that models store
    title: str  # for messages
    scheme: Scheme
    formats: Sequence[Format] = ()
    sidecar_endings: Sequence[str] = ()  # lower case: of files that could be taken for clouds
    submission: SubmissionFormat | None = None

    @abstractmethod
    def find_files(self, root: Path, split: Split) -> list[Path] | None:
        """Return the files of `split` in a fixed order, or None if `root` has another layout.

        It is called for every directory that a user names, so it must be quick to return None.
        """

    def select_community_subset(self, paths: Sequence[Path], fraction: float) -> list[Path] | None:
        """Return the published subset of `paths` for `fraction`, in its published order.

        Return None if the dataset has no published subsets, or `paths` are not its files.
        """
        return None


def select_split(official_splits: Mapping[Path, str], split: Split) -> list[Path] | None:
    """Return the files of `split`, or None if `official_splits` is empty.

    `official_splits` maps each file to "train", "val" or "test".
    """
    if not official_splits:
        return None
    selected = _OFFICIAL_SPLITS.get(split, (split,))
    return [path for path, name in official_splits.items() if name in selected]


def parse_integer_ranges(text: str) -> set[int]:
    """Parse integers and inclusive ranges, such as "7 10-15"."""
    ranges = (word.split("-") for word in text.split())
    return {number for bounds in ranges for number in range(int(bounds[0]), int(bounds[-1]) + 1)}


def parse_class_names(text: str, first_code: int = 1) -> dict[int, str]:
    """Return the comma-separated names in `text` by consecutive codes."""
    return dict(enumerate((name.strip() for name in text.split(",")), first_code))


def parse_class_groups(
    groups: Mapping[str, Sequence[int]],
) -> tuple[dict[int, str], dict[int, int]]:
    """Return a scheme's `names` and `merge`, from the raw codes of each class name.

    The first raw code of a class is the one that predictions have.
    """
    names = {codes[0]: name for name, codes in groups.items()}
    merge = {other: first for first, *others in groups.values() for other in others}
    return names, merge
