"""The result of `compare`, which is also the content of `results.json`. Scores are in percent."""

from typing import Literal, NotRequired, TypedDict


class Statistic(TypedDict):
    """A score over several seeds."""

    mean: float
    deviation: float | None  # the sample standard deviation, or None for one seed


class ClassStatistic(Statistic):
    """One class's score."""

    name: str


class LengthStatistic(Statistic):
    """The score of training from scratch for `steps`."""

    steps: int


class Gain(TypedDict):
    """A variant's mean difference from a baseline, paired by seed."""

    gain: float
    margin: float | None  # half the width of the confidence interval, or None for one seed
    verdict: str


class EqualTimeGain(Gain):
    """The gain over training from scratch for `steps`, as long as the slowest variant takes."""

    steps: int


class ScoredVariant(Statistic):
    """A variant whose runs have finished. Its lists, but `classes`, have one item per replicate."""

    name: str
    failed: Literal[False]
    scores: list[float]
    seeds: list[int]
    steps: int
    minutes: float  # of fine-tuning, per seed
    pretraining_minutes: float
    runs: list[str]
    classes: list[ClassStatistic]
    labels: NotRequired[list[str]]  # the files of `--labels`
    labels_sha256: NotRequired[list[str]]
    # The `Gain` over scratch, which every variant has but scratch itself.
    gain: NotRequired[float]
    margin: NotRequired[float | None]
    verdict: NotRequired[str]
    equal_time: NotRequired[EqualTimeGain]


class FailedVariant(TypedDict):
    """A variant whose pretraining collapsed."""

    name: str
    failed: Literal[True]
    verdict: str
    error: str


class FractionResult(TypedDict):
    """The results with one `fraction` of the labelled files, or of the rows of label files."""

    fraction: float
    steps: int
    settled: bool  # whether training from scratch has converged
    ladder: list[LengthStatistic]  # scratch, with the length doubled each time
    arms: list[ScoredVariant | FailedVariant]  # the variants, scratch first


class ComparisonResult(TypedDict):
    """The results at each fraction, in ascending order."""

    out: str
    task: str
    fractions: list[FractionResult]


def has_label_files(result: FractionResult) -> bool:
    """Return whether the labels came from `--labels`."""
    return "labels" in result["arms"][0]


def get_scored_variants(result: FractionResult) -> list[ScoredVariant]:
    """Return the variants that did not fail, scratch first."""
    return [variant for variant in result["arms"] if variant["failed"] is False]
