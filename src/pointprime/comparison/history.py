"""The results of all calls of `compare` on one directory, merged into one set of tables."""

import re
from pathlib import Path

from pydantic import BaseModel

from pointprime.comparison.results import ComparisonResult, FractionResult
from pointprime.comparison.run_cache import RunCache, get_run_prefix
from pointprime.comparison.significance import Failure, Outcome, Trial, compare_variants
from pointprime.comparison.tables import RESULTS_JSON
from pointprime.comparison.variants import LONGER_SCRATCH, SCRATCH


class _VariantEntry(BaseModel):
    name: str
    steps: int = 0
    runs: list[Path] = []
    error: str | None = None  # of a failed variant, which has no steps and no runs


class _LengthEntry(BaseModel):
    steps: int


class _FractionEntry(BaseModel):
    fraction: float
    steps: int
    ladder: list[_LengthEntry]
    arms: list[_VariantEntry]


class _RunIndex(BaseModel):
    """The keys of a result that say which runs belong in its tables. Every version wrote them."""

    fractions: list[_FractionEntry]


def merge_with_earlier_results(
    directory: Path, result: ComparisonResult, runs: RunCache, min_points: int
) -> ComparisonResult:
    """Return `result` with the fractions, methods and seeds of the earlier calls added.

    Every score is read again from the runs that are still current, and nothing is trained.
    """
    path = directory / RESULTS_JSON
    earlier = _RunIndex.model_validate_json(path.read_bytes()).fractions if path.exists() else []
    entries = {entry.fraction: entry for entry in earlier}
    for entry in _RunIndex.model_validate(result).fractions:
        previous = entries.get(entry.fraction, entry)
        # Variants that were trained for another length are not comparable with this scratch.
        previous_variants = previous.arms if runs.draws or previous.steps == entry.steps else []
        variants = {variant.name: variant for variant in [*previous_variants, *entry.arms]}
        entry.arms = sorted(variants.values(), key=lambda variant: variant.name == LONGER_SCRATCH)
        entries[entry.fraction] = entry
    rebuilt = (_rebuild_result(entries[fraction], runs, min_points) for fraction in sorted(entries))
    return {**result, "fractions": list(filter(None, rebuilt))}


def _rebuild_result(
    entry: _FractionEntry, runs: RunCache, min_points: int
) -> FractionResult | None:
    """Return one fraction's results over all replicates, or None if its scratch runs are gone."""
    first_exponent = 0 if runs.draws else -1
    sweep = [
        runs.find_trials(get_run_prefix(SCRATCH, entry.fraction, 2.0**exponent), length.steps)
        for exponent, length in enumerate(entry.ladder, first_exponent)
    ]
    sweep_keys = set.intersection(*({trial.replicate_key for trial in trials} for trials in sweep))
    sweep = [[trial for trial in trials if trial.replicate_key in sweep_keys] for trials in sweep]
    scratch_keys = {trial.replicate_key for trial in _find_variant_trials(entry.arms[0], runs)}
    if not (sweep_keys and scratch_keys):
        return None
    outcomes: dict[str, Outcome] = {}
    for variant in entry.arms:
        if variant.error is not None:
            outcomes[variant.name] = Failure(variant.error)
            continue
        trials = _find_variant_trials(variant, runs)
        paired_trials = [trial for trial in trials if trial.replicate_key in scratch_keys]
        if paired_trials:
            outcomes[variant.name] = paired_trials
    return compare_variants(entry.fraction, outcomes, sweep, min_points)


def _find_variant_trials(variant: _VariantEntry, runs: RunCache) -> list[Trial]:
    prefix = re.sub(r"-seed\d+(-labels\w+)?$", "", variant.runs[0].name)
    return runs.find_trials(prefix, variant.steps)
