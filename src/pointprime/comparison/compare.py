"""`compare`: training from scratch against pretraining, on the same labels."""

from collections.abc import Sequence
from typing import Any

from pointprime.comparison.draws import read_label_sources
from pointprime.comparison.history import merge_with_earlier_results
from pointprime.comparison.page import write_comparison_report
from pointprime.comparison.plan import open_comparison_data, prepare_comparison
from pointprime.comparison.results import ComparisonResult
from pointprime.comparison.run_cache import RunCache
from pointprime.comparison.study import (
    Methods,
    check_simulated_variants,
    define_study,
    run_study,
    train_variants,
)
from pointprime.comparison.tables import write_tables
from pointprime.datasets.discovery import Data, list_data_items
from pointprime.distributed import run_on_main_process
from pointprime.errors import PointprimeError
from pointprime.objectives.registry import load_objective
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.defaults import derive_settings
from pointprime.pipeline.verb import define_verb
from pointprime.recipes import merge_settings, overlay_settings
from pointprime.settings import Settings
from pointprime.storage.directory import open_output_directory
from pointprime.storage.manifest import OutputKind


@define_verb
def compare(
    *,
    unlabelled: Data | None = None,
    labelled: Data,
    val: Data,
    out: PathLike,
    labels: Data | None = None,
    methods: Methods | None = None,
    seeds: int | Sequence[int] | None = None,
    fractions: Sequence[float] | None = None,
    min_points: int = 0,
    equal_time: bool = False,
    runs_only: bool = False,
    pretrain_steps: int | None = None,
    pretrain_minutes: float | None = None,
    pretrain_recipe: str | None = None,
    device: str = "auto",
    devices: int = 1,
    recipe: str | None = None,
    config: PathLike | None = None,
    resume: bool = True,
    overwrite: bool = False,
    **options: Any,
) -> ComparisonResult:
    """Fine-tune from scratch and after each method, for each seed and fraction of the labels.

    Unless a length is given, it is doubled until training from scratch converges, or with `labels`
    it is each run's default. Runs in `out` are always reused or resumed, unless their code or their
    objective's settings have changed.

    Args:
        unlabelled: The files to pretrain and self-train on. By default `labelled`.
        labelled: The files to fine-tune on.
        val: The files to score on.
        out: The output directory.
        labels: Files of point or polygon labels for `labelled`. Each is one draw.
        methods: Variants such as `shapes+self-training` or `module:Class`, or objective classes.
        seeds: A count, or the seeds themselves. By default 3, or 1 with several `labels`.
        fractions: Of the labelled files, or of each class's `labels`, each above 0 and at most 1.
        min_points: Classes with fewer validation points are left out of the means.
        equal_time: Also train from scratch for as long as the slowest variant takes in all.
        runs_only: With `labels`, train only `methods`, and write no tables.
        pretrain_steps, pretrain_minutes, pretrain_recipe: If pretraining's differ.
        options: Settings of both stages. `objective` is for the methods that are not built in.

    Returns:
        The results that this call asks for. The tables in `out` also keep those of earlier calls.
    """
    if options.get("method"):
        options["method"] = load_objective(options["method"])
    finetuning = merge_settings(recipe, config, options)
    overrides = overlay_settings(options, {"steps": pretrain_steps, "minutes": pretrain_minutes})
    pretraining = merge_settings(pretrain_recipe or recipe, config, overrides)
    label_paths = list_data_items(labels or finetuning.get("labels") or [], "labels")
    for values in (finetuning, pretraining):  # a run's config.toml has these
        values.pop("labels", None)
        values.pop("labels_sha256", None)
    if runs_only and not label_paths:
        raise PointprimeError(
            "--runs-only needs --labels. Without it, every variant's length depends on scratch."
        )
    study = define_study(
        finetuning, pretraining, methods, seeds, fractions, min_points, equal_time, len(label_paths)
    )
    settings = Settings.from_options(**finetuning)
    sources = read_label_sources(label_paths, settings.task)
    data = {"labelled": labelled, "unlabelled": unlabelled or labelled, "val": val}

    with open_output_directory(out, OutputKind.RUN, overwrite) as directory:
        opened = open_comparison_data(data, sources, settings)
        scans = opened.scans
        study = check_simulated_variants(study, scans["unlabelled"], directory.path)
        plan_digest = prepare_comparison(directory, opened, study.settings)
        files = {role: [scan.path for scan in scans[role]] for role in scans}
        runs = RunCache(directory.path, files, study.settings, device, opened.draws, plan_digest)
        if opened.draws:  # scratch need not be the first run
            derived = derive_settings(settings, scans["labelled"])
            runs.set_shared_settings(derived.settings.model_dump(mode="json"))
        if runs_only:
            train_variants(study, runs)
            return ComparisonResult(out=str(out), task=settings.task, fractions=[])
        result = ComparisonResult(
            out=str(out), task=settings.task, fractions=run_study(study, runs)
        )

        def write_results() -> None:
            merged = merge_with_earlier_results(
                directory.path, result, runs, study.options.min_points
            )
            write_tables(directory, merged)
            write_comparison_report(directory, merged, scans["val"][0], device)

        run_on_main_process(write_results)
    return result
