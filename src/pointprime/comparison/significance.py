"""The statistics of a comparison: means over seeds, paired confidence intervals and verdicts."""

import math
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy.stats import ttest_rel

from pointprime.comparison.results import (
    ClassStatistic,
    EqualTimeGain,
    FailedVariant,
    FractionResult,
    Gain,
    LengthStatistic,
    ScoredVariant,
    Statistic,
)
from pointprime.comparison.variants import LONGER_SCRATCH, SCRATCH
from pointprime.errors import PointprimeError
from pointprime.results import Scores
from pointprime.tasks.registry import get_task

CONVERGENCE_TOLERANCE = 1  # the most percentage points that a doubled length may add to scratch
MIN_CONVERGED_STEPS = 500  # a shorter run may be flat because it has not begun to learn
CONFIDENCE_LEVEL = 0.95


class Trial(NamedTuple):
    """The result of one fine-tuning run."""

    directory: Path
    settings: dict[str, Any]  # as in its config.toml
    scores: Scores
    seconds: float
    pretraining_seconds: float

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def labels_sha256(self) -> str | None:
        return self.settings.get("labels_sha256")

    @property
    def replicate_key(self) -> tuple[int, str | None]:
        """Equal for the trials of different variants that are a pair."""
        return self.seed, self.labels_sha256

    @property
    def steps(self) -> int:
        return self.settings["steps"]

    @property
    def total_seconds(self) -> float:
        return self.seconds + self.pretraining_seconds


class Failure(NamedTuple):
    """The outcome of a variant whose pretraining collapsed."""

    message: str


Outcome = list[Trial] | Failure  # of one variant, with a trial for each replicate


def get_class_scores(trial: Trial, min_points: int) -> dict[tuple[int | None, str], float]:
    """Return the score of each class with at least `min_points` points, by its code and name."""
    class_scores = get_task(trial.settings["task"]).get_class_scores(trial.scores)
    counted = {score.key: score.value for score in class_scores if score.point_count >= min_points}
    if not counted:
        raise PointprimeError(f"No class has {min_points:,} validation points. Lower --min-points.")
    return counted


def compute_mean_score(trial: Trial, min_points: int) -> float:
    """Return the mean over the classes with at least `min_points` validation points."""
    return fmean(get_class_scores(trial, min_points).values())


def compute_gain(scores: list[float], baseline_scores: list[float], has_converged: bool) -> Gain:
    """Return the mean difference of paired scores, with Student's confidence interval.

    Runs of one replicate share their labels and crops, which makes them a pair. `has_converged` is
    whether the baseline has.
    """
    differences = [score - baseline for score, baseline in zip(scores, baseline_scores)]
    mean = fmean(differences)
    if len(differences) < 2:
        return Gain(gain=mean, margin=None, verdict="one seed cannot tell")
    if math.isclose(min(differences), max(differences)):
        margin = 0.0  # without variance, SciPy warns and returns NaN
    else:
        interval = ttest_rel(scores, baseline_scores).confidence_interval(CONFIDENCE_LEVEL)
        margin = float(interval.high - interval.low) / 2
    if abs(mean) <= margin:
        verdict = "no measurable gain"
    elif mean < 0:
        verdict = "worse than scratch"
    else:
        verdict = "a gain" if has_converged else "ahead, but scratch may catch up"
    return Gain(gain=mean, margin=margin, verdict=verdict)


def compare_variants(
    fraction: float, outcomes: dict[str, Outcome], length_sweep: list[list[Trial]], min_points: int
) -> FractionResult:
    """Compare every variant with scratch, and with the longer scratch if there is one.

    Args:
        fraction: Of the labelled files.
        outcomes: By the variant's name, scratch first.
        length_sweep: The trials from scratch at each length, in ascending order.
        min_points: Classes with fewer validation points are left out.
    """
    lengths = [_summarise_length(trials, min_points) for trials in length_sweep]
    is_flat = (
        len(lengths) > 1 and lengths[-1]["mean"] <= lengths[-2]["mean"] + CONVERGENCE_TOLERANCE
    )
    has_converged = is_flat and lengths[-1]["steps"] >= MIN_CONVERGED_STEPS
    variants = [_summarise_outcome(name, outcome, min_points) for name, outcome in outcomes.items()]
    scored = {variant["name"]: variant for variant in variants if variant["failed"] is False}
    scratch = scored.pop(SCRATCH.name)
    for variant in scored.values():
        gain = compute_gain(*_pair_scores(variant, scratch), has_converged)
        variant["gain"] = gain["gain"]
        variant["margin"] = gain["margin"]
        variant["verdict"] = gain["verdict"]
    longer = scored.pop(LONGER_SCRATCH, None)
    for variant in scored.values():
        if longer and _index_scores(variant).keys() & _index_scores(longer).keys():
            gain = compute_gain(*_pair_scores(variant, longer), has_converged=True)
            variant["equal_time"] = EqualTimeGain(steps=longer["steps"], **gain)
    return FractionResult(
        fraction=fraction,
        steps=scratch["steps"],
        settled=has_converged,
        ladder=lengths,
        arms=variants,
    )


def _pair_scores(
    variant: ScoredVariant, baseline: ScoredVariant
) -> tuple[list[float], list[float]]:
    """Return the scores of both, for the replicates that both have."""
    scores = _index_scores(variant)
    baseline_scores = _index_scores(baseline)
    keys = [key for key in scores if key in baseline_scores]
    return [scores[key] for key in keys], [baseline_scores[key] for key in keys]


def _index_scores(variant: ScoredVariant) -> dict[tuple[int, str | None], float]:
    keys = zip_longest(variant["seeds"], variant.get("labels_sha256", ()))
    return dict(zip(keys, variant["scores"]))


def _summarise_values(values: list[float]) -> Statistic:
    return Statistic(mean=fmean(values), deviation=stdev(values) if len(values) > 1 else None)


def _summarise_length(trials: list[Trial], min_points: int) -> LengthStatistic:
    scores = [compute_mean_score(trial, min_points) for trial in trials]
    return LengthStatistic(steps=trials[0].steps, **_summarise_values(scores))


def _summarise_outcome(
    name: str, outcome: Outcome, min_points: int
) -> ScoredVariant | FailedVariant:
    if isinstance(outcome, Failure):
        verdict = "pretraining collapsed"
        return FailedVariant(name=name, failed=True, verdict=verdict, error=outcome.message)
    scores_by_trial = [get_class_scores(trial, min_points) for trial in outcome]
    means = [fmean(scores.values()) for scores in scores_by_trial]
    classes = []
    for key in scores_by_trial[0]:
        values = [scores[key] for scores in scores_by_trial if key in scores]
        classes.append(ClassStatistic(name=key[1], **_summarise_values(values)))
    variant = ScoredVariant(
        name=name,
        failed=False,
        **_summarise_values(means),
        scores=means,
        seeds=[trial.seed for trial in outcome],
        steps=outcome[0].steps,
        minutes=fmean(trial.seconds for trial in outcome) / 60,
        pretraining_minutes=fmean(trial.pretraining_seconds for trial in outcome) / 60,
        runs=[str(trial.directory) for trial in outcome],
        classes=classes,
    )
    if outcome[0].labels_sha256:
        variant["labels"] = [trial.settings["labels"] for trial in outcome]
        variant["labels_sha256"] = [trial.settings["labels_sha256"] for trial in outcome]
    return variant
