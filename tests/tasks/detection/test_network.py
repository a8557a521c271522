from math import log, pi

import numpy as np
import pytest
import torch
from samples import DATA, needs_data

import pointprime as pp
from pointprime.datasets.opening import open_points
from pointprime.tasks.detection.network import Detections, decode_boxes
from pointprime.tasks.detection.tuned_loss import compute_tuned_losses
from pointprime.tasks.detection.vote_loss import (
    GroundTruth,
    Proposals,
    compute_vote_losses,
    compute_vote_targets,
)

SIZES = torch.tensor([[1.0, 1, 1], [2, 1, 0.5]])


def make_ground_truth(boxes, classes):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).view(-1, 7)
    return GroundTruth(torch.cat([boxes, torch.zeros(1, 7)])[None], torch.tensor([[*classes, -1]]))


@needs_data
def test_vote_targets_agree_with_those_that_votenet_precomputed():
    path = next(DATA.glob("sunrgbd/*/005051_pc.npz"))
    xyz = torch.from_numpy(np.load(path)["pc"][:, :3])
    boxes = open_points(path).read_dataset_boxes().values
    expected = torch.from_numpy(np.load(path.with_name("005051_votes.npz"))["point_votes"])
    (is_foreground,), (centres,) = compute_vote_targets(
        xyz[None], make_ground_truth(boxes, [0] * len(boxes))
    )
    offsets = (centres - xyz[:, None]) * is_foreground[:, None, None]
    actual = torch.cat([is_foreground[:, None], offsets.flatten(1)], 1)
    assert (expected[:, 1:4] != expected[:, 4:7]).any(1).sum() > 100  # some are in two boxes
    assert ((actual - expected).abs().amax(1) > 1e-4).sum() <= 10  # of 50,000: those on a face


def test_a_point_in_many_boxes_votes_for_the_first_second_and_last():
    boxes = [(x / 10, 0, 0, 2, 2, 2, 0) for x in range(1, 5)]
    _, centres = compute_vote_targets(
        torch.tensor([[[0.0, 0, 0], [-0.75, 0, 0]]]), make_ground_truth(boxes, [0] * 4)
    )
    torch.testing.assert_close(
        centres[0, :, :, 0], torch.tensor([[0.1, 0.2, 0.4], [0.1, 0.2, 0.1]])
    )


def make_zero_proposals(clusters):
    """Return proposals of two classes and twelve headings, with every output zero."""
    clusters = torch.tensor([clusters])
    zeros = [torch.zeros(1, clusters.shape[1], width) for width in (2, 12, 12, 2, 6, 2)]
    return Proposals(clusters, clusters, clusters, zeros[0], clusters, *zeros[1:])


def test_vote_losses_match_a_manual_calculation():
    """The clusters are an object, unused, background, and background on the padding's centre."""
    proposals = make_zero_proposals([[5.1, 0.1, 0], [5.45, 0, 0], [9, 0, 0], [0, 0, 0]])
    losses = compute_vote_losses(
        proposals, make_ground_truth([(5, 0, 0, 3, 1, 0.5, 7 * pi / 24)], [1]), SIZES
    )
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(
        {
            "vote": 10 * (0.2 + 0.45) / 2,
            "objectness": 5 * log(2) * (0.8 + 0.2 + 0.2) / 3,
            "centre": 10 * (0.02 + 0.02),
            "heading_bin": log(12),
            "heading": 10 * 0.5**2 / 2,  # half of a half bin short of bin 2
            "size_bin": log(2),
            "size": 10 * (0.5**2 / 2) / 3,
            "class": log(2),
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("yaw", [-3.1, -0.2, 0, 0.26, 2])
def test_outputs_that_have_no_loss_decode_to_the_true_box(yaw):
    box = (5.0, 1, 2, 3, 0.8, 0.6, yaw)
    proposals = make_zero_proposals([[5.0, 1, 2]])
    outputs = [output.requires_grad_() for output in proposals[5:-1]]
    optimiser = torch.optim.SGD(outputs, 0.1)
    for _ in range(40):
        optimiser.zero_grad()
        sum(
            compute_vote_losses(proposals, make_ground_truth([box], [1]), SIZES).values()
        ).backward()
        optimiser.step()
    torch.testing.assert_close(
        decode_boxes(proposals, SIZES)[0, 0], torch.tensor(box), atol=1e-3, rtol=0
    )


def test_sizes_are_never_negative():
    proposals = make_zero_proposals([[0.0, 0, 0]])
    proposals.size_residuals.fill_(-5)
    assert (decode_boxes(proposals, SIZES)[..., 3:6] > 0).all()


@pytest.mark.parametrize("backbone", [pp.PointNet2, pp.SparseUNet])
def test_no_box_an_empty_box_and_tiny_clouds_give_no_nan(backbone):
    detector = pp.Detector(backbone(), SIZES.tolist())
    boxes = [torch.zeros(0, 7), torch.tensor([[50.0, 0, 0, 1, 1, 1, 0]]), torch.zeros(0, 7)]
    classes = [torch.zeros(len(values), dtype=torch.int64) for values in boxes]
    batch = pp.Batch.from_points(
        [torch.randn(n, 3) for n in (300, 1, 0)], boxes=boxes, classes=classes
    )
    sum(detector(batch).values()).backward()
    assert all(p.grad.isfinite().all() for p in detector.parameters())
    detections = detector.eval().detect(batch)
    assert [len(cloud.boxes) for cloud in detections[1:]] == [0, 0]
    assert detections[0].boxes.isfinite().all()


def test_batch_norm_follows_votenets_schedule():
    detector = pp.Detector(pp.PointNet2(), SIZES.tolist())
    momenta = []
    for epoch in (0, 19, 20, 179):
        detector.schedule(epoch * 660, 180 * 660)
        momenta.append(detector.backbone.ups[0].norms[0].momentum)
    assert momenta == [0.5, 0.5, 0.25, 0.5**9]


def test_tuned_losses_match_a_manual_calculation():
    table = (0, 0, 0, 6, 2, 2, 0)
    chair = (1, 0, 0, 0.5, 1, 1, pi / 2)
    # Two seeds on the table, one on the chair under it and one on neither. All offsets are zero.
    seeds = [[-2.0, 0, 0], [-1, 0, 0], [1.4, 0, 0], [9, 0, 0]]
    logits = torch.tensor([0.0, 1]).expand(1, 4, 2)
    proposals = make_zero_proposals(seeds)._replace(
        auxiliary=torch.tensor([0, 1.0, 0, 0, 0]).expand(1, 4, 5), objectness=logits
    )
    losses = compute_tuned_losses(proposals, make_ground_truth([table, chair], [0, 1]), SIZES)
    assert losses["vote"] == pytest.approx(10 * (2 / 4 + 1 / 4 + 0.4 / 3) / (2 / 4 + 1 / 3))
    assert losses["axis"] == pytest.approx(4 * (1 + 1 + 5) / 3)
    # The chair's proposal is off by 0.4 of its width, so its target is (0.6 - 0.25) / 0.4.
    negative, positive = (-logits[0, 0].log_softmax(0) * torch.tensor([0.2, 0.8])).tolist()
    assert losses["objectness"] == pytest.approx(
        5 * (3.125 * negative + 0.875 * positive) / 4, rel=1e-4
    )
    assert losses["on_object"] == 0


def test_few_foreground_seeds_shift_weight_to_the_foreground_loss():
    proposals = make_zero_proposals([[1.0, 0, 0], *[[9.0, 0, 0]] * 19])._replace(
        auxiliary=torch.zeros(1, 20, 5)
    )
    losses = compute_tuned_losses(proposals, make_ground_truth([(0, 0, 0, 6, 2, 2, 0)], [0]), SIZES)
    assert losses["vote"] == pytest.approx(10 / 3)
    assert losses["on_object"] == pytest.approx(40 * 2 / 3 * np.log(2))


def test_fusing_averages_within_a_class_by_overlap_and_score():
    boxes = torch.tensor([[x, 0, 0, 3, 1, 1, 0] for x in (0, 1, 0.5, 9)], dtype=torch.float64)
    scores = torch.tensor([[0.8, 0], [0.4, 0], [0, 0.9], [0.5, 0]])
    fused = Detections(boxes, scores).fuse_boxes().boxes
    assert fused[:, 0].tolist() == pytest.approx([0.2, 0.5, 0.5, 9])
    torch.testing.assert_close(fused[:, 1:], boxes[:, 1:])
