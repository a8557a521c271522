"""The known datasets, and the class schemes and file formats that they add."""

from pathlib import Path

from pointprime.datasets.asprs import ASPRS_SCHEME
from pointprime.datasets.dataset import Dataset, Scheme, Split
from pointprime.datasets.nuscenes import NuScenes
from pointprime.datasets.scannet import ScanNet
from pointprime.datasets.semantickitti import SemanticKitti
from pointprime.datasets.sunrgbd import SunRgbd
from pointprime.datasets.waymo import Waymo
from pointprime.errors import PointprimeError
from pointprime.io.formats import GENERAL_FORMATS, Format
from pointprime.subprocesses import repeat_on_all_ranks

# These are read-only outside `register_dataset`.
DATASETS: dict[str, Dataset] = {}
SCHEMES: dict[str, Scheme] = {"asprs": ASPRS_SCHEME}
FORMATS: list[Format] = list(GENERAL_FORMATS)  # in order of precedence

_BUILT_IN_DATASETS = (SemanticKitti(), ScanNet(), SunRgbd(), Waymo(), NuScenes())
_BUILT_IN_NAMES = {*SCHEMES, *(dataset.name for dataset in _BUILT_IN_DATASETS)}


@repeat_on_all_ranks
def register_dataset(dataset: Dataset) -> None:
    """Make every command in this process recognise the layout and the files of `dataset`.

    Its formats take precedence over earlier ones with the same ending. It replaces an earlier
    dataset of the same name, unless that is built in.
    """
    if dataset.name in _BUILT_IN_NAMES:
        raise PointprimeError(f"The dataset '{dataset.name}' is built in. Choose another name.")
    _add_dataset(dataset)


def _add_dataset(dataset: Dataset) -> None:
    replaced_formats = DATASETS[dataset.name].formats if dataset.name in DATASETS else ()
    FORMATS[:] = [*dataset.formats, *(item for item in FORMATS if item not in replaced_formats)]
    DATASETS[dataset.name] = dataset
    SCHEMES[dataset.name] = dataset.scheme


def find_split_files(root: Path, split: Split) -> tuple[str | None, list[Path]]:
    """Return the dataset's title and the files of `split`, or (None, []) for an unknown layout."""
    for dataset in DATASETS.values():
        files = dataset.find_files(root, split)
        if files is not None:
            return dataset.title, files
    return None, []


for _dataset in _BUILT_IN_DATASETS:
    _add_dataset(_dataset)
