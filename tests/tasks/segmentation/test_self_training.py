import shutil

import laspy
import pytest
import torch
from samples import QUICK

import pointprime as pp
from pointprime.data.codes import UNLABELLED
from pointprime.data.stripe_mix import StripeMix
from pointprime.datasets.simulated.room import write_rooms
from pointprime.settings import Augmentation, SelfTrainingSettings
from pointprime.tasks.segmentation.self_training import SelfTraining


class IdentitySegmenter(pp.Segmenter):
    """Returns a batch's inputs as its probabilities."""

    def __init__(self):
        super().__init__(pp.SparseUNet(widths=(16, 16)), 2)

    def compute_probabilities(self, batch):
        return batch.inputs

    def compute_log_probabilities(self, batch):
        return batch.inputs.log()


def make_module(**settings):
    stripe_mix = StripeMix(Augmentation(mix=1), 0.1)
    return SelfTraining(IdentitySegmenter(), stripe_mix, SelfTrainingSettings(**settings))


def make_batch(labelled, unlabelled):
    """Return two clouds with these probabilities of class 0, which is the first one's label."""
    clouds = (labelled, unlabelled)
    return pp.Batch.from_points(
        [20 * torch.rand(len(cloud), 3) for cloud in clouds],
        [torch.stack([cloud, 1 - cloud], 1) for cloud in clouds],
        labels=[torch.full(labelled.shape, 0), torch.full(unlabelled.shape, UNLABELLED)],
        is_labelled=[torch.tensor([True]), torch.tensor([False])],
    )


def test_a_rare_class_of_low_confidence_keeps_the_same_fraction_of_its_pseudo_labels():
    common = torch.linspace(0.7, 0.9, 900)
    rare = 1 - torch.linspace(0.505, 0.7, 100)
    _, weights = make_module(keep=0.5).generate_pseudo_labels(make_batch(common, rare))
    for is_kept in (weights > 0).split([900, 100]):
        assert is_kept.float().mean() == pytest.approx(0.5, abs=0.06)
        assert is_kept[-1] and not is_kept[0]


def test_pseudo_labels_follow_their_points_through_stripe_mixing():
    labelled = torch.rand(300) * 0.9 + 0.05
    unlabelled = torch.rand(500) * 0.9 + 0.05
    module = make_module(keep=1, temperature=1, weight=2)
    batch = make_batch(labelled, unlabelled)
    module.schedule(4, 10)
    assert "teacher" not in module(batch)
    module.schedule(5, 10)
    losses = module(batch)
    entropy = torch.special.entr(unlabelled) + torch.special.entr(1 - unlabelled)
    torch.testing.assert_close(losses["teacher"], 2 * entropy.mean())
    torch.testing.assert_close(losses["cross_entropy"], -labelled.log().mean())


def test_the_teacher_starts_as_the_student_and_is_updated_once_a_step():
    module = make_module(start=0, momentum=0.75)
    batch = make_batch(torch.rand(9), torch.rand(9))
    for step, bias in enumerate([8.0, 4.0]):
        module.student.head.bias.data.fill_(bias)
        module.schedule(step, 2)
        for _ in range(2):  # micro-batches
            module(batch)
    assert module.teacher.module.head.bias.tolist() == [7, 7]


def test_the_labels_of_unlabelled_files_are_never_read(tiles, tmp_path):
    labelled, other, _ = sorted(tiles.iterdir())
    blank = laspy.read(other)
    blank.classification[:] = 0
    blank.write(tmp_path / "blank.laz")

    def compute_model_digest(name, unlabelled):
        run = pp.finetune(labelled, tmp_path / name, unlabelled=unlabelled, **QUICK)["run"]
        return pp.load_model(run).sha256

    digest = compute_model_digest("with_labels", other)
    assert digest == compute_model_digest("without_labels", tmp_path / "blank.laz")
    assert digest != compute_model_digest("supervised", None)


def test_a_frozen_backbone_is_unchanged(pretrained, tiles, tmp_path):
    pp.finetune(tiles, tmp_path, init=pretrained, freeze=True, unlabelled=tiles, **QUICK)
    before, after = (pp.load_model(run).backbone.state_dict() for run in (pretrained, tmp_path))
    torch.testing.assert_close(before, after, atol=0, rtol=0)


def test_pointnet_self_trains_and_detection_refuses_to(tiles, tmp_path):
    options = QUICK | {"unlabelled": tiles, "steps": 2, "crops": 1}
    assert (
        pp.finetune(tiles, tmp_path / "a", backbone="pointnet2", **options)["last"]["teacher"] > 0
    )
    rooms = write_rooms(tmp_path / "rooms", range(1), rays=700)
    with pytest.raises(pp.PointprimeError, match="--unlabelled is for segmentation"):
        pp.finetune(rooms, tmp_path / "b", task="detect", **options)


def test_validation_files_are_not_self_trained_on(tiles, tmp_path):
    labelled, val, _ = sorted(tiles.iterdir())
    copy = shutil.copy(val, tmp_path / "copy.laz")
    with pytest.raises(pp.PointprimeError, match="both training and validation"):
        pp.finetune(labelled, tmp_path / "run", unlabelled=copy, val=val)
