"""Single steps of the trainer."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from trainers import make_trainer, take_step

import pointprime as pp
from pointprime.settings import Augmentation
from pointprime.storage.directory import open_output_directory
from pointprime.storage.manifest import OutputKind
from pointprime.training.checkpoint import Checkpoint, Checkpointer


class LinearLoss(torch.nn.Linear):
    def forward(self, batch):
        return {"loss": 0.1 * super().forward(batch.xyz).square().mean()}


def sample_points(rngs):
    return pp.Batch.from_points([rng.random((5, 3), "f4") for rng in rngs])


@pytest.mark.parametrize("kind", ["depthcontrast", "detect"])
def test_a_step_that_is_not_finite_changes_nothing_and_five_name_the_files(kind):
    input_value = 1

    def sample_batch(rngs):
        inputs = [torch.full((300, 1), input_value)]
        batch = pp.Batch.from_points(
            [torch.rand(300, 3)], inputs, boxes=[torch.ones(1, 7)], classes=[[0]]
        )
        return replace(batch, sources=("bad.laz",))

    if kind == "detect":
        module = pp.Detector(pp.PointNet2(inputs=1), [[1, 1, 1]])
    else:
        module = pp.DepthContrast(pp.SparseUNet(inputs=1), None, Augmentation(drop_inputs=0))
    trainer = make_trainer(module, sample_batch)
    assert not take_step(trainer, 0)["skipped_steps"]
    before = deepcopy([module.state_dict(), trainer.optimiser.state_dict()["state"]])
    input_value = torch.nan
    assert all(take_step(trainer, step)["skipped_steps"] for step in range(1, 5))
    with pytest.raises(pp.PointprimeError, match=r"5 steps in a row.*bad\.laz"):
        take_step(trainer, 5)
    after = [module.state_dict(), trainer.optimiser.state_dict()["state"]]
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_a_state_that_is_not_finite_is_never_saved(tmp_path):
    module = torch.nn.ParameterDict({"w": torch.tensor([1, torch.inf])})
    optimiser = torch.optim.SGD(module.parameters())
    with (
        open_output_directory(tmp_path, OutputKind.RUN) as directory,
        pytest.raises(pp.PointprimeError, match="'w' is not finite"),
    ):
        Checkpointer(directory, "", 60).save_checkpoint(Checkpoint(1, {}, ""), module, optimiser)
    assert not list(tmp_path.iterdir())


def test_accumulated_gradients_equal_those_of_the_whole_batch():
    whole = LinearLoss(3, 1)
    accumulated = deepcopy(whole)
    take_step(make_trainer(whole, sample_points, crops=6))
    take_step(make_trainer(accumulated, sample_points, crops=6, crops_at_once=2))
    torch.testing.assert_close(accumulated.weight.grad, whole.weight.grad)


def test_a_schedule_method_is_called_once_per_step_and_an_attribute_is_not():
    calls = []

    class Scheduled(LinearLoss):
        def schedule(self, step, step_count):
            calls.append((step, step_count))

    take_step(make_trainer(Scheduled(3, 1), sample_points, crops=2, crops_at_once=1), 4, 9)
    assert calls == [(4, 9)]
    module = LinearLoss(3, 1)
    module.schedule = "cosine"
    assert take_step(make_trainer(module, sample_points))["loss"] > 0
