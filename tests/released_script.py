"""Run with version 0.1.0, to write the files for test_released.py into the current directory."""

import signal
from contextlib import suppress

import torch
from pointprime.training.loop import Trainer

import pointprime as pp
from pointprime.errors import Stopped
from pointprime.ops import backend

backend.cpu = backend.reference  # compiling the Numba kernels would take a minute
assert "released" in pp.__file__
SMALL = {"steps": 2, "crops": 1, "crop_points": 500}

pp.compare(
    labelled="train.laz", val="val.laz", out="comparison", methods="shapes", seeds=1, **SMALL
)
segmenter = "comparison/runs/scratch-100pct-length1-seed0"
pp.predict(segmenter, "val.laz", "predictions")
pp.export(segmenter, "spconv", "export.pth")
pp.finetune("rooms", "detector", task="detect", **SMALL | {"steps": 1})

features = {}
for run in (segmenter, "detector"):
    model = pp.load_model(run)
    xyz = 3 * torch.rand(300, 3)
    inputs = torch.rand(300, model.description.preparation.inputs.width)
    with torch.no_grad():
        features[run] = xyz, inputs, model.backbone(pp.Batch.from_points([xyz], [inputs])).features
torch.save(features, "features.pt")

take_step = Trainer.step


def take_step_and_stop(trainer, step, steps):
    signal.raise_signal(signal.SIGTERM)
    return take_step(trainer, step, steps)


Trainer.step = take_step_and_stop
with suppress(Stopped):
    pp.finetune("train.laz", "unfinished", unlabelled="train.laz", **SMALL | {"steps": 3})
