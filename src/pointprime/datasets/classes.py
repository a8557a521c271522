"""The mapping between the class codes in files and the indices of a network's outputs."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from numpy import ndarray

from pointprime.data.codes import UNLABELLED, choose_unlabelled_code
from pointprime.datasets.asprs import ASPRS_LOW_NOISE, ASPRS_UNCLASSIFIED, ASPRS_VEGETATION
from pointprime.datasets.dataset import Scheme
from pointprime.datasets.palette import SPARE_COLOURS
from pointprime.datasets.registry import SCHEMES
from pointprime.errors import PointprimeError
from pointprime.settings import Settings, StrictModel


class Classes(StrictModel):
    """A model's classes, and the rules that map a file's raw codes to them."""

    codes: tuple[int, ...]  # of the network's outputs, in order
    field: str  # the label field of the training files
    scheme: str | None  # the name of the standard that the codes follow
    names: dict[int, str]  # by code
    merge: dict[int, int]  # from a raw code to the code of its class
    ignore: tuple[int, ...]  # codes that are left out of the loss and the metrics
    unlabelled: int  # the code of points without a label
    closed: bool = False  # whether labels outside `codes` are excluded on purpose, as by --classes
    background: int | None = None  # the last of `codes`, for all the classes that are not chosen
    vegetation_heights: tuple[float, float] | None = None  # metres: these decide codes 3, 4 and 5
    ground_tolerance: float = 0  # metres from the predicted ground, within which all is ground
    has_noise_outputs: bool = False  # whether codes 7 and 18 were learned from simulated noise

    @classmethod
    def from_codes(
        cls, raw_codes: Iterable[int], schemes: set[str | None], settings: Settings
    ) -> Self:
        """Return the classes for files with `raw_codes`, whose `label_scheme` are `schemes`."""
        field = settings.label_field or "classification"
        raw_codes = sorted(raw_codes)
        unlabelled = choose_unlabelled_code(raw_codes, settings.unlabelled_code)
        scheme_name = _choose_scheme(schemes) if field.lower() == "classification" else None
        if scheme_name and not _follows_scheme(raw_codes, SCHEMES[scheme_name], settings):
            scheme_name = None  # the files have a dataset's format, but other codes
        scheme = SCHEMES[scheme_name] if scheme_name else Scheme({}, is_fixed=False)
        merge = {raw: settings.merge.get(code, code) for raw, code in scheme.merge.items()}
        rules = cls(
            codes=(),
            field=field,
            scheme=scheme_name,
            names=scheme.names | settings.names,
            merge=merge | settings.merge,
            ignore=(*scheme.ignored, *settings.ignore),
            unlabelled=unlabelled,
        )
        is_fixed = scheme.is_fixed and not settings.labels
        mapped_codes = map(rules.get_point_class, scheme.names if is_fixed else raw_codes)
        codes = [code for code in mapped_codes if code is not None]
        return rules._select_codes(codes if is_fixed else sorted(codes), settings.classes)

    @classmethod
    def from_box_labels(
        cls, labels: set[str], schemes: set[str | None], settings: Settings
    ) -> Self:
        """Return the classes for boxes with `labels`, each a class name or a code as text.

        Names that have no code get the codes after the highest one, in alphabetical order.
        """
        raw_codes = sorted({code for code in map(parse_code, labels) if code is not None})
        rules = cls.from_codes(raw_codes, schemes, settings.replace(classes=None))
        scheme = SCHEMES.get(rules.scheme or "")
        if scheme and scheme.is_fixed:
            merged_codes = [
                rules._merge_box_code(code) for code in scheme.names if code not in scheme.stuff
            ]
            object_codes = [code for code in merged_codes if code is not None]
            rules = rules._select_codes(object_codes, settings.classes)
            return rules.model_copy(update={"closed": True})
        # Of several spellings of one name, the first in sorted order is kept.
        spellings = {
            fold_name(label): label
            for label in sorted(labels, reverse=True)
            if rules.get_box_class(label) == label
        }
        first_code = max([0, *raw_codes, *rules.names]) + 1
        added_names = dict(enumerate(map(spellings.get, sorted(spellings)), first_code))
        rules = rules.model_copy(update={"names": rules.names | added_names})
        codes = (code for code in map(rules.get_box_class, labels) if isinstance(code, int))
        return rules._select_codes(sorted(codes), settings.classes)

    def _select_codes(self, codes: list[int], chosen: tuple[str, ...] | None) -> Self:
        """Return a copy whose outputs are `codes`, or those of them that `chosen` names."""
        labels_by_code = {self.get_box_class(label): label for label in chosen or ()}
        if unknown := [label for code, label in labels_by_code.items() if code not in codes]:
            names = ", ".join(dict.fromkeys(map(self.get_name, codes)))
            raise PointprimeError(f"--classes names '{unknown[0]}', but the data has {names}.")
        kept = tuple(dict.fromkeys(code for code in codes if code in labels_by_code or not chosen))
        return self.model_copy(update={"codes": kept, "closed": self.closed or bool(chosen)})

    def with_background(self, raw_codes: Iterable[int]) -> Self:
        """Add an output for those of `raw_codes` that `--classes` leaves out, if there are any.

        Without it, a segmenter would have to give each of those points one of the chosen classes.
        """
        if not any(map(self.is_other, raw_codes)):
            return self
        is_available = self.scheme == "asprs" and ASPRS_UNCLASSIFIED not in self.codes
        code = ASPRS_UNCLASSIFIED if is_available else self.unlabelled
        names = self.names | {code: "other"}
        return self.model_copy(
            update={"codes": (*self.codes, code), "background": code, "names": names}
        )

    def with_merged_codes(self, merge: Mapping[int, int]) -> Self:
        """Return these classes after `merge` has mapped their codes, and any other raw codes."""
        background = (
            None if self.background is None else merge.get(self.background, self.background)
        )
        merged = dict.fromkeys(merge.get(code, code) for code in self.chosen_codes)
        codes = [code for code in merged if code not in (background, self.unlabelled)]
        composed = {raw: merge.get(code, code) for raw, code in self.merge.items()}
        return self.model_copy(
            update={
                "codes": tuple(codes if background is None else [*codes, background]),
                "merge": {**merge, **composed},
                "background": background,
            }
        )

    @property
    def chosen_codes(self) -> tuple[int, ...]:
        """The codes of all outputs except `background`."""
        return self.codes if self.background is None else self.codes[:-1]

    @property
    def low_noise_code(self) -> int:
        """The code that is written for a point that is found to lie below the terrain."""
        is_available = self.scheme == "asprs" and ASPRS_LOW_NOISE not in self.codes
        return ASPRS_LOW_NOISE if is_available or self.has_noise_outputs else self.unlabelled

    @property
    def ground_index(self) -> int | None:
        """The index of the output that is named ground, if there is one."""
        names = [fold_name(self.get_name(code)) for code in self.codes]
        return names.index("ground") if "ground" in names else None

    def check_vegetation_bands(self) -> None:
        """Refuse classes in which heights cannot decide the vegetation's code."""
        if self.ground_index is None or not set(ASPRS_VEGETATION) <= set(self.codes):
            raise PointprimeError(
                "Vegetation heights need a model with a class named ground, and the codes 3, 4 and "
                f"5. Its codes are {', '.join(map(str, self.codes))}."
            )

    def is_other(self, code: float) -> bool:
        """Return whether the raw `code` is of a class that `--classes` leaves out."""
        merged = self._merge_code(code)
        return self.closed and merged is not None and merged not in self.chosen_codes

    def _merge_code(self, code: float) -> int | None:
        """Apply `merge`. Return None for a point that is unlabelled or ignored."""
        if math.isnan(code):
            return None
        merged = self.merge.get(int(code), int(code))
        is_foreign_marker = merged < 0 and bool(self.codes) and merged not in self.codes
        is_unlabelled = merged == self.unlabelled or is_foreign_marker
        return None if is_unlabelled or code in self.ignore or merged in self.ignore else merged

    def _merge_box_code(self, code: int) -> int | None:
        """Apply `merge`. Return None for a box that is ignored, or of an excluded class."""
        merged = self.merge.get(code, code)
        is_ignored = code in self.ignore or merged in self.ignore
        return None if is_ignored or (self.closed and merged not in self.codes) else merged

    def get_point_class(self, code: float) -> int | None:
        """Return the class code for a raw `code`, or None if it is unlabelled or ignored."""
        return self.background if self.is_other(code) else self._merge_code(code)

    def get_box_class(self, label: str) -> int | str | None:
        """Return the class code for a box's name or raw code, or None if the box is left out.

        An unknown name is returned unchanged, unless the classes are `closed`.
        """
        key = fold_name(label)
        matches = (code for code, name in self.names.items() if fold_name(name) == key)
        code = next(matches, parse_code(label))
        if code is None:
            return None if self.closed else label
        return self._merge_box_code(code)

    def get_name(self, code: int) -> str:
        """Return the name of the class with `code`, or "class N" if it has none."""
        return self.names.get(code, f"class {code}")

    def get_colours(self, codes: Iterable[int] | None = None) -> dict[str, str]:
        """Return a CSS colour by name for the classes of `codes`, or else for all that are known.

        A class has its scheme's colour, or else one that depends on its code alone.
        """
        customary = SCHEMES[self.scheme].colours if self.scheme in SCHEMES else {}
        return {
            self.get_name(code): customary.get(code, SPARE_COLOURS[code % len(SPARE_COLOURS)])
            for code in ([*self.names, *self.codes] if codes is None else codes)
        }

    def describe_code(self, code: int) -> str:
        """Return the class name for a raw `code`, or else "unlabelled" or "ignored"."""
        merged = self.get_point_class(code)
        if merged is None:
            return "unlabelled" if code == self.unlabelled else "ignored"
        return self.get_name(merged)

    def get_class_indices(self, codes: ndarray) -> ndarray:
        """Return the (points,) int64 output index for each raw code, or `UNLABELLED`."""
        index_by_code: dict[int | None, int] = {
            code: index for index, code in enumerate(self.codes)
        }
        distinct_codes = np.unique(codes)
        merged_codes = map(self.get_point_class, distinct_codes.tolist())
        indices = [index_by_code.get(code, UNLABELLED) for code in merged_codes]
        return np.array(indices, np.int64)[distinct_codes.searchsorted(codes)]

    def count_class_points(self, counts: Mapping[int, int]) -> Counter[int]:
        """Return the number of points by class code, from their `counts` by raw code."""
        totals: Counter[int] = Counter()
        for code, count in counts.items():
            if (merged := self.get_point_class(code)) is not None:
                totals[merged] += count
        return totals


def _follows_scheme(raw_codes: list[int], scheme: Scheme, settings: Settings) -> bool:
    """The file of `--labels` may add named classes, whose codes follow those of `scheme`."""
    last_code = max([*scheme.names, *scheme.merge, *scheme.ignored], default=0)
    added_codes = {code for code in settings.names if settings.labels and code > last_code}
    return scheme.covers_codes(set(raw_codes) - added_codes)


def _choose_scheme(names: set[str | None]) -> str | None:
    """Prefer a dataset's scheme to that of LAS, which may be only the format of its points."""
    return max(filter(None, names), key=lambda name: (SCHEMES[name].is_fixed, name), default=None)


def fold_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def parse_code(label: str) -> int | None:
    """Return the integer in a label such as "7" or "7.0", or None if it is a name."""
    match = re.fullmatch(r"(-?[0-9]{1,18})([.,]0*)?", label)
    return int(match[1]) if match else None
