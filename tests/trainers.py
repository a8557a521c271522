"""A `Trainer` outside a run directory."""

import torch

from pointprime.settings import ResolvedSettings
from pointprime.training.config import TrainerConfig
from pointprime.training.trainer import Trainer

CPU = torch.device("cpu")


def make_config(**options):
    derived = {"backbone": "unet", "voxel_size": 0.1, "inputs": (), "crops": 1, "crop_points": 1}
    return TrainerConfig.from_settings(ResolvedSettings(**derived | options), CPU, None)


def make_trainer(module, source, **options):
    return Trainer(module, source, make_config(**options), CPU)


def take_step(trainer, step=0, step_count=9):
    """Return the metrics of the step."""
    with trainer.open_batches([step]) as batches:
        return trainer.train_step(step, step_count, batches)
