"""`finetune`: learn from labels."""

import json
from pathlib import Path
from typing import Any

from pointprime.datasets.discovery import Data
from pointprime.distributed import is_main_process
from pointprime.models.loading import convert_to_bytes, get_model_reference
from pointprime.models.start import load_start
from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.finetuning import FinetuningData, open_finetuning_files, prepare_finetuning
from pointprime.pipeline.predictor import Predictor
from pointprime.pipeline.training_run import resolve_requested_settings, summarise_run, train_model
from pointprime.pipeline.verb import define_verb
from pointprime.report.page import write_run_report
from pointprime.results import TrainingResult
from pointprime.tasks.registry import get_task
from pointprime.training.device import choose_device
from pointprime.training.run_directory import SCORES_FILE
from pointprime.training.run_writer import open_run


@define_verb
def finetune(
    data: Data,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    init: PathLike | None = None,
    unlabelled: Data | None = None,
    val: Data | None = None,
    device: str = "auto",
    devices: int = 1,
    recipe: str | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> TrainingResult:
    """Train on the labelled clouds `data`, into the run directory `out`.

    With `labels`, a file of labelled points or polygons, the clouds' stored labels are not used.
    It starts from the backbone of the run `init`, or else from scratch. It self-trains on
    `unlabelled`, and scores `val` once, at the end. `options` are settings, such as `task`,
    `steps` or `freeze`.
    """
    torch_device = choose_device(device)
    options["init"] = None if init is None else get_model_reference(init)
    options["labels"] = None if labels is None else str(Path(labels).absolute())
    with open_run(out, resume, overwrite) as writer:
        settings = resolve_requested_settings(writer, recipe, config, options)
        task = get_task(settings.task)
        start, settings = load_start(settings, writer.run)
        all_data = FinetuningData(data, unlabelled or [], val or [])
        request, validation = open_finetuning_files(task, settings, all_data, start, writer)
        setup = prepare_finetuning(task, request, validation)
        digest = task.get_source_digest(self_trains=bool(request.unlabelled))
        settings = train_model(writer, request, setup, torch_device, task.list_label_files, digest)
        if is_main_process():
            writer.save_model(convert_to_bytes(setup.model, writer.run.model_path))
        scores = None
        if validation:
            predictor = Predictor(setup.model, device, spill_directory=writer.directory.path)
            scores = task.evaluate_scans(predictor, validation)
        if is_main_process():
            if scores:
                writer.directory.write_bytes(SCORES_FILE, json.dumps(scores, indent=1).encode())
            shown_scan = (validation or request.scans)[0]
            write_run_report(writer, setup.model, settings, shown_scan, device, scores)
        result = summarise_run(writer.run, settings)
    if scores:
        result["val"] = scores
    return result
