"""`demo`: the whole workflow, on simulated scans."""

import math
from pathlib import Path
from typing import Any

from pointprime.pipeline.arguments import PathLike
from pointprime.pipeline.demo_data import (
    PICTURE_FILE,
    write_demo_data,
    write_demo_picture,
)
from pointprime.pipeline.verb import define_verb
from pointprime.results import DemoResult, Scores
from pointprime.settings import Settings
from pointprime.storage.directory import open_output_directory
from pointprime.storage.manifest import OutputKind
from pointprime.tasks.registry import get_task
from pointprime.training.run_directory import REPORT_FILE
from pointprime.workflows.finetune import finetune
from pointprime.workflows.predict import predict
from pointprime.workflows.pretrain import pretrain


@define_verb
def demo(
    out: PathLike = "pointprime-demo",
    *,
    task: str = "segment",
    steps: int | None = None,
    device: str = "auto",
) -> DemoResult:
    """Simulate scans for `task` under `out`, pretrain, fine-tune, and predict on unseen scans."""
    settings = Settings.from_options(task=task, steps=steps)
    demo_task = get_task(settings.task)
    with open_output_directory(out, OutputKind.SAMPLE, overwrite=True) as directory:
        data = write_demo_data(directory, demo_task)
        steps = settings.steps or data.steps
        common: dict[str, Any] = {"device": device, "overwrite": True}
        prediction_paths = []

        def finetune_and_predict(name: str, init: Path | None, ratio: float, output: str) -> Scores:
            run = directory.path / name
            options: dict[str, Any] = (
                data.finetuning | {"task": task, "steps": math.ceil(ratio * steps)} | common
            )
            result = finetune(
                data.labelled, run, labels=data.labels, init=init, val=data.unseen, **options
            )
            files = predict(run, data.unseen, directory.path / output, **common)["files"]
            prediction_paths.append(Path(files[0]["output"]))
            return result["val"]

        start = directory.path / "pretrained"
        pretraining: dict[str, Any] = data.pretraining | {
            "steps": math.ceil(data.pretraining_ratio * steps)
        }
        pretrain(data.labelled + data.unlabelled, start, **pretraining | common)
        result: DemoResult = {
            "simulated": True,
            "val": finetune_and_predict("finetuned", start, data.finetuning_ratio, "predictions"),
            "run": str(directory.path / "finetuned"),
            "report": str(directory.path / "finetuned" / REPORT_FILE),
            "picture": str(directory.path / PICTURE_FILE),
        }
        if data.scratch_ratio:
            result["scratch"] = finetune_and_predict(
                "scratch", None, data.scratch_ratio, "scratch-predictions"
            )
        write_demo_picture(directory, data, prediction_paths)
    return result
