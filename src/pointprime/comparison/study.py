"""The design of a comparison: its variants, seeds and fractions, and the length of its runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pointprime.comparison.draws import Replicate
from pointprime.comparison.results import FractionResult
from pointprime.comparison.run_cache import RunCache, RunSettings
from pointprime.comparison.significance import (
    CONVERGENCE_TOLERANCE,
    Failure,
    Outcome,
    Trial,
    compare_variants,
    compute_mean_score,
)
from pointprime.comparison.variants import (
    LONGER_SCRATCH,
    SCRATCH,
    SIMULATED_METHOD,
    Variant,
    get_default_variants,
)
from pointprime.data.scan import Scan
from pointprime.errors import Collapsed, PointprimeError
from pointprime.objectives.registry import BUILT_IN_OBJECTIVES, Objective, load_objective
from pointprime.pipeline.simulation import derive_simulation
from pointprime.pipeline.training_setup import TrainingRequest
from pointprime.settings import DURATION_SETTINGS, MAX_SEED_COUNT, ComparisonOptions, Settings

DEFAULT_SEED_COUNT = 3  # unless several label files are the replicates
MAX_LENGTH = 8  # times the default step count
EQUAL_TIME_RESOLUTION = 0.25  # the longer scratch's extra length is rounded up to this

Methods = str | Objective | Sequence[str | Objective]


@dataclass(frozen=True)
class Study:
    """What one call of `compare` asks for."""

    variants: list[Variant]
    options: ComparisonOptions
    settings: RunSettings
    has_default_variants: bool

    @property
    def has_fixed_length(self) -> bool:
        """Whether the user has set the length of fine-tuning."""
        return not self.settings.finetuning.keys().isdisjoint(DURATION_SETTINGS)


def define_study(
    finetuning: dict[str, Any],
    pretraining: dict[str, Any],
    methods: Methods | None,
    seeds: int | Sequence[int] | None,
    fractions: Sequence[float] | None,
    min_points: int,
    equal_time: bool,
    draw_count: int = 0,
) -> Study:
    """Validate the arguments of `compare`. The two dictionaries are each stage's settings."""
    settings = Settings.from_options(**finetuning)
    if settings.init:
        raise PointprimeError("A comparison pretrains its own backbones, so takes no init.")
    if seeds is None:
        seeds = 1 if draw_count > 1 else DEFAULT_SEED_COUNT
    if isinstance(seeds, int):  # one more than the limit is enough to be refused
        seeds = range(settings.seed, settings.seed + min(seeds, MAX_SEED_COUNT + 1))
    names = _get_variant_names(methods)
    options = ComparisonOptions.from_options(
        methods=names or get_default_variants(settings, "method" in finetuning, draw_count > 0),
        seeds=seeds,
        fractions=[settings.fraction] if fractions is None else fractions,
        min_points=min_points,
        equal_time=equal_time,
    )
    variants = [Variant.from_name(name, settings.task) for name in options.methods]
    objective_settings = Settings.from_options(**pretraining).objective
    objectives = {
        variant.method: objective_settings
        for variant in variants
        if variant.method and variant.method not in BUILT_IN_OBJECTIVES
    }
    if objective_settings and not objectives:
        raise PointprimeError(
            f"Bad setting: objective.{next(iter(objective_settings))} is for an objective of your "
            "own, and --methods has none. Add it as module:Class, or remove the setting."
        )
    run_settings = RunSettings(
        _omit_objective(finetuning), _omit_objective(pretraining), objectives
    )
    return Study(variants, options, run_settings, has_default_variants=not names)


def check_simulated_variants(study: Study, scans: list[Scan], spill_directory: Path) -> Study:
    """If pretraining on `scans` would simulate nothing, drop or refuse the simulated variants."""
    simulated = [variant for variant in study.variants if variant.is_simulated]
    if not simulated:
        return study
    settings = Settings.from_options(**study.settings.pretraining | {"method": SIMULATED_METHOD})
    request = TrainingRequest(settings, scans, [], None, spill_directory)
    if derive_simulation(request, request.derive_settings()).spec.simulation:
        return study
    if not study.has_default_variants:
        raise PointprimeError(
            f"--methods has '{simulated[0].name}', but simulation.share is 0 for this data and "
            "these settings. Simulation needs street scans in the sensor's frame, the backbone "
            "unet, and no input from a field. Remove that variant."
        )
    return replace(study, variants=[item for item in study.variants if not item.is_simulated])


def _get_variant_names(methods: Methods | None) -> list[str]:
    """Classes among `methods` are registered, and replaced by their names."""
    if methods is None:
        return []
    if isinstance(methods, str):
        return methods.split(",")
    if isinstance(methods, type):
        methods = [methods]
    return [method if isinstance(method, str) else load_objective(method) for method in methods]


def _omit_objective(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "objective"}


def run_study(study: Study, runs: RunCache) -> list[FractionResult]:
    """Train every run that `runs` lacks, and return the results by ascending fraction."""
    # The largest fraction comes first, as the shared settings are derived from it.
    fractions = sorted(set(study.options.fractions), reverse=True)
    compare_at_fraction = _compare_on_draws if runs.draws else _compare_at_fraction
    return [compare_at_fraction(study, runs, fraction) for fraction in fractions][::-1]


def train_variants(study: Study, runs: RunCache) -> None:
    """Train the runs of the named variants on label files, and scratch only if it is needed."""
    for fraction in study.options.fractions:
        variants = [SCRATCH, *study.variants] if study.options.equal_time else study.variants
        _train_on_draws(study, runs, fraction, variants)


def _compare_on_draws(study: Study, runs: RunCache, fraction: float) -> FractionResult:
    outcomes = _train_on_draws(study, runs, fraction, [SCRATCH, *study.variants])
    scratch = outcomes[SCRATCH.name]
    assert not isinstance(scratch, Failure)
    return compare_variants(fraction, outcomes, [scratch], study.options.min_points)


def _train_on_draws(
    study: Study, runs: RunCache, fraction: float, variants: list[Variant]
) -> dict[str, Outcome]:
    """Each run has the length that the user has given, or else the default for its own start."""
    replicates = [Replicate(seed, draw) for seed in study.options.seeds for draw in runs.draws]

    def get_trial(variant: Variant, replicate: Replicate) -> Trial:
        if not variant.is_third_length:
            return runs.get_trial(variant, fraction, replicate)
        full_steps = get_trial(variant._replace(is_third_length=False), replicate).steps
        return runs.get_trial(variant, fraction, replicate, steps=max(1, round(full_steps / 3)))

    outcomes: dict[str, Outcome] = {}
    for variant in variants:
        try:
            outcomes[variant.name] = [get_trial(variant, replicate) for replicate in replicates]
        except Collapsed as error:
            outcomes[variant.name] = Failure(str(error))
    if study.options.equal_time:
        longer_scratch = Variant(baseline_name=LONGER_SCRATCH)
        trials = []
        for index, replicate in enumerate(replicates):
            scratch = get_trial(SCRATCH, replicate)
            steps = round(scratch.steps * _compute_time_ratio(outcomes, index))
            trials.append(runs.get_trial(longer_scratch, fraction, replicate, steps=steps))
        outcomes[LONGER_SCRATCH] = trials
    return outcomes


def _compare_at_fraction(study: Study, runs: RunCache, fraction: float) -> FractionResult:
    """Lengths are multiples of the base step count. Half a length shows if scratch converged."""
    options = study.options
    base_steps = runs.get_base_steps(fraction, options.seeds[0])

    def get_trials(variant: Variant, length: float) -> list[Trial]:
        steps = max(1, round(length * base_steps / (3 if variant.is_third_length else 1)))
        return [
            runs.get_trial(variant, fraction, Replicate(seed), length, steps)
            for seed in options.seeds
        ]

    def get_scratch_score(length: float) -> float:
        trials = get_trials(SCRATCH, length)
        return fmean(compute_mean_score(trial, options.min_points) for trial in trials)

    lengths = [0.5, 1.0]
    while not study.has_fixed_length and lengths[-1] < MAX_LENGTH:
        if get_scratch_score(lengths[-1]) <= get_scratch_score(lengths[-2]) + CONVERGENCE_TOLERANCE:
            break
        lengths.append(2 * lengths[-1])
    length_sweep = [get_trials(SCRATCH, length) for length in lengths]
    length = lengths[-1]
    if not study.has_fixed_length and get_scratch_score(lengths[-2]) > get_scratch_score(length):
        length = lengths[-2]

    outcomes: dict[str, Outcome] = {SCRATCH.name: get_trials(SCRATCH, length)}
    for variant in study.variants:
        try:
            outcomes[variant.name] = get_trials(variant, length)
        except Collapsed as error:
            outcomes[variant.name] = Failure(str(error))
    if options.equal_time:
        outcomes[LONGER_SCRATCH] = get_trials(SCRATCH, length * _compute_time_ratio(outcomes))
    return compare_variants(fraction, outcomes, length_sweep, options.min_points)


def _compute_time_ratio(outcomes: dict[str, Outcome], replicate_index: int = 0) -> float:
    """Return one replicate's time in the slowest variant, over that of scratch."""
    seconds = {
        name: outcome[replicate_index].total_seconds
        for name, outcome in outcomes.items()
        if not isinstance(outcome, Failure)
    }
    ratio = max(seconds.values()) / seconds[SCRATCH.name]
    return math.ceil(ratio / EQUAL_TIME_RESOLUTION) * EQUAL_TIME_RESOLUTION
