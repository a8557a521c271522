"""Jobs that tests run on several ranks, whose processes must be able to import them."""

import time
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize
from trainers import make_trainer, take_step

import pointprime as pp
from pointprime.data.views import Views
from pointprime.datasets.simulated.room import simulate_room
from pointprime.distributed import all_gather_object, barrier, get_rank, get_world_size
from pointprime.objectives.losses import compute_info_nce, compute_swav_loss
from pointprime.pipeline.verb import define_verb
from pointprime.settings import SceneSettings


class PairLosses(nn.Module):
    """Both losses of `volumes`, on fixed pairs. An unlabelled cloud has no pairs."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 8)
        self.prototypes = nn.Parameter(torch.randn(5, 8))

    def forward(self, batch):
        xyz = batch.xyz[batch.targets["labels"] > 0][::9]
        first = normalize(self.layer(xyz))
        second = normalize(self.layer(xyz.sin()))
        clustering = compute_swav_loss(first, second, normalize(self.prototypes), 0.1)
        return {"contrast": compute_info_nce(first, second, 0.1), "clustering": clustering}


def make_room_batch(seeds, unlabelled_seeds):
    """Return simulated rooms. Those of `unlabelled_seeds` have no labels and no boxes."""
    clouds = []
    labels = []
    boxes = []
    for seed in seeds:
        point_count = 900 + 450 * seed
        points, room_boxes = simulate_room(seed, point_count)
        is_labelled = seed not in unlabelled_seeds
        clouds.append(points.xyz.astype(np.float32)[:point_count])
        labels.append(np.full(point_count, seed + 1 if is_labelled else -1))
        boxes.append(room_boxes.values[: 9 if is_labelled else 0])
    classes = [np.zeros(len(values), int) for values in boxes]
    return pp.Batch.from_points(clouds, labels=labels, boxes=boxes, classes=classes)


def make_identical_views(batch, augmentation):
    return Views(pp.Batch.from_points(2 * batch.xyz.split(batch.sizes)), None)


def compute_loss_and_gradient(module, batch):
    """Batch norm uses its running statistics, which are the same on every rank."""
    trainer = make_trainer(module, lambda _: batch, crops=2, optimiser="adamw")
    module.eval()
    with patch("pointprime.objectives.scenes.sample_two_views", make_identical_views):
        loss = take_step(trainer).get("loss")
    return loss, torch.cat([parameter.grad.flatten() for parameter in trainer.parameters])


@define_verb
def compute_gradients(devices):
    """Return the loss and gradient of two sharded rooms, by module and by unlabelled rooms."""
    results = {}
    seeds = [0, 1][get_rank() :: get_world_size()]
    for unlabelled_seeds in ((), (1,), (0, 1)):
        torch.manual_seed(0)
        modules = {
            "pairs": PairLosses(),
            "segment": pp.Segmenter(pp.SparseUNet(0.2, widths=(16, 16)), 3),
            "detect": pp.Detector(pp.PointNet2(), [[1, 1, 1]]),
            "byol": pp.Byol(pp.SparseUNet(0.2, widths=(16, 16))),
            "queue": pp.DepthContrast(pp.SparseUNet(0.2, widths=(16, 16)), SceneSettings(queue=4)),
        }
        modules["segment"].lovasz_weight = 0  # each rank computes that loss on a separate sample
        for name, module in modules.items():
            batch = make_room_batch(seeds, unlabelled_seeds)
            results[name, *unlabelled_seeds] = compute_loss_and_gradient(module, batch)
    results["keys",] = 0, all_gather_object(modules["queue"].queue)[-1]
    return results


@define_verb
def train_with_nan_on_rank_1(devices):
    """Return each rank's loss, and whether its weights changed."""
    module = pp.Segmenter(pp.SparseUNet(0.2, inputs=1, widths=(16, 16)), 3)
    inputs = [torch.full((9, 1), torch.nan if get_rank() else 1)]
    batch = pp.Batch.from_points([torch.rand(9, 3)], inputs, labels=[[0] * 9])
    loss, _ = compute_loss_and_gradient(module, batch)
    return all_gather_object((loss, bool(module.head.bias.any())))


@define_verb
def raise_error_on_rank_1(devices):
    if get_rank():
        raise pp.PointprimeError("tile9.laz: is damaged.")
    barrier()


@define_verb
def crash_while_rank_0_is_busy(device, devices):
    """Rank 0 makes no collective call, as when it has many files left."""
    if get_rank():
        raise ZeroDivisionError(f"with the backend {torch.distributed.get_backend()}")
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        time.sleep(0.05)


@define_verb
def run_inference_verbs(run, tiles, directory, devices):
    return (
        pp.evaluate(run, tiles, device="cpu"),
        pp.evaluate(run, tiles / "tile0.laz", device="cpu"),
        *(pp.predict(run, tiles, directory / "out", device="cpu")["files"] for _ in range(2)),
        pp.embed(run, tiles, directory / "features", device="cpu")["files"],
    )


@define_verb
def learn_from_few_labels(scans, clicked, directory, device, devices):
    options = {"steps": 2, "crops": 2, "crop_points": 800, "device": device}
    start = pp.pretrain(scans, directory / "start", **options)
    return start, pp.finetune(clicked, directory / "run", init=start["run"], **options)
