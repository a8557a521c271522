"""The setting `sources`: what the codes of each producer's files mean, and their share of crops.

A code that stands for several classes is read as a set code, which no file can hold as a class.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy import ndarray

from pointprime.errors import PointprimeError
from pointprime.settings import Source

FIRST_SET_CODE = 2**52


def find_source(sources: Sequence[Source], path: Path) -> Source | None:
    """Return the first of `sources` that has a pattern for the end of `path`."""
    absolute = path.absolute()
    return next((source for source in sources if any(map(absolute.match, source.files))), None)


def list_class_sets(sources: Sequence[Source]) -> dict[int, tuple[int, ...]]:
    """Return the class codes of every set of two or more, by its set code."""
    targets = (target for source in sources for target in (source.codes or {}).values())
    class_sets = sorted({target for target in targets if len(target) > 1})
    return dict(enumerate(class_sets, FIRST_SET_CODE))


def make_code_map(sources: Sequence[Source], path: Path) -> dict[int, int] | None:
    """Return the class code or set code for each raw code of a file, or None to keep its codes."""
    source = find_source(sources, path)
    if source is None or source.codes is None:
        return None
    set_codes = {members: code for code, members in list_class_sets(sources).items()}
    return {raw: set_codes.get(target, target[0]) for raw, target in source.codes.items()}


def remove_set_codes(code_map: Mapping[int, int]) -> dict[int, int]:
    """Return the entries of `code_map` that give one class, which alone can be scored."""
    return {raw: code for raw, code in code_map.items() if code < FIRST_SET_CODE}


def map_codes(codes: ndarray, code_map: Mapping[int, int]) -> ndarray:
    """Return the float64 `codes` after `code_map`, with NaN for those that it lacks."""
    mapped = np.full(len(codes), np.nan)
    for raw, code in code_map.items():
        mapped[codes == raw] = code
    return mapped


def compute_point_weights(
    sources: Sequence[Source], paths: Sequence[Path], point_counts: ndarray
) -> ndarray:
    """Return the (files,) weight of a point of each file, in drawing the centres of crops.

    Raises:
        PointprimeError: If there are `sources`, and a file belongs to none.
    """
    file_sources = [find_source(sources, path) for path in paths]
    if sources and None in file_sources:
        raise PointprimeError(
            f"{paths[file_sources.index(None)]}: matches no pattern of the setting sources. Add "
            "one for it. A last source with files = ['*'] takes all other files as they are."
        )
    if not any(source.weight for source in sources):
        return np.ones(len(paths), np.int64)
    totals = Counter[int]()
    for source, point_count in zip(file_sources, point_counts.tolist()):
        totals[id(source)] += point_count
    return np.array(
        [(source.weight or 1) / max(totals[id(source)], 1) for source in file_sources if source]
    )
