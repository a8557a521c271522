"""The correspondence between simulated classes and the user's."""

import re

import scipy
from numpy import ndarray

from pointprime.datasets.classes import Classes
from pointprime.datasets.simulated.sources import Simulation

# From the index of a simulated class to that of the user's class. Several may share one.
ClassMatches = dict[int, int]

MIN_AFFINITY = 0.2
# A simulated class is a part of a user's class, as sidewalk is of ground, if it has:
MIN_PART_AFFINITY = 0.1
MIN_PART_EXCLUSIVITY = 0.6  # the share of its affinity that goes to that class


def shares_class_codes(simulation: Simulation, classes: Classes) -> bool:
    """Return whether the user's codes follow the same scheme as the simulated ones."""
    return classes.scheme == simulation.source.scheme


def _normalise_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()).removesuffix("s")


def match_by_definition(simulation: Simulation, classes: Classes) -> ClassMatches:
    """Match by code if the schemes are the same, or else by name. It needs no label."""
    if shares_class_codes(simulation, classes):
        codes = [classes.get_point_class(item.code) for item in simulation.classes]
    else:
        code_by_name = {_normalise_name(classes.get_name(code)): code for code in classes.codes}
        codes = [code_by_name.get(_normalise_name(name)) for name in simulation.class_names]
    return {
        index: classes.codes.index(code)
        for index, code in enumerate(codes)
        if code is not None and code in classes.codes
    }


def match_by_affinity(matches: ClassMatches, affinities: ndarray) -> ClassMatches:
    """Return `matches`, extended by optimal assignment and then by the parts of classes.

    `affinities` is (simulated classes, user's classes): the simulated head's mean probabilities
    at the labelled points of each of the user's classes.
    """
    remaining = affinities * (affinities >= MIN_AFFINITY)
    remaining[list(matches)] = 0
    remaining[:, list(matches.values())] = 0
    pairs = zip(*scipy.optimize.linear_sum_assignment(remaining, maximize=True))
    matches = matches | {int(row): int(column) for row, column in pairs if remaining[row, column]}
    for index, row in enumerate(affinities):
        is_part = row.max() >= max(MIN_PART_AFFINITY, MIN_PART_EXCLUSIVITY * row.sum())
        if index not in matches and is_part:
            matches[index] = int(row.argmax())
    return matches


def select_main_matches(simulation: Simulation, matches: ClassMatches) -> dict[int, int]:
    """Return, by the index of the user's class, its most frequent simulated class."""
    simulated_classes = simulation.classes
    indices = sorted(matches, key=lambda index: simulated_classes[index].frequency)
    return {matches[index]: index for index in indices}
