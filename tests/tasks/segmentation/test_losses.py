import pytest
import torch

from pointprime.data.codes import UNLABELLED
from pointprime.objectives.cross_entropy import (
    compute_class_weights,
    compute_weighted_cross_entropy,
)
from pointprime.tasks.segmentation.lovasz import SAMPLE_SIZE, compute_lovasz_loss, sample_indices


def test_the_loss_is_the_weighted_mean_over_labelled_points():
    log_probabilities = torch.randn(5, 3).log_softmax(1)
    labels = [0, 2, UNLABELLED, 2, 1]
    weights = compute_class_weights(torch.tensor([27, 8, 216]))
    assert weights.tolist() == pytest.approx([2, 3, 1])
    labelled = [
        (row, label) for row, label in zip(log_probabilities, labels) if label != UNLABELLED
    ]
    total_weight = sum(weights[label] for _, label in labelled)
    expected = -sum(weights[label] * row[label] for row, label in labelled) / total_weight
    torch.testing.assert_close(
        compute_weighted_cross_entropy(log_probabilities, torch.tensor(labels), weights), expected
    )


def test_no_labels_give_zero_with_a_gradient():
    log_probabilities = torch.randn(4, 3, requires_grad=True)
    loss = compute_weighted_cross_entropy(
        log_probabilities, torch.full((4,), UNLABELLED), torch.ones(3)
    )
    loss.backward()
    assert loss == 0
    assert not log_probabilities.grad.any()


def test_lovasz_is_the_jaccard_loss_averaged_over_every_threshold_of_error():
    probabilities = torch.randn(30, 4).softmax(1)
    labels = torch.randint(3, (30,))
    expected = []
    for label in range(3):
        truth = labels == label
        errors = (truth.float() - probabilities[:, label]).abs()
        is_wrong = errors > torch.linspace(0, 1, 5000)[:, None]
        expected.append(1 - ((truth & ~is_wrong).sum(1) / (truth | is_wrong).sum(1)).mean())
    torch.testing.assert_close(
        compute_lovasz_loss(probabilities, labels), sum(expected) / 3, atol=1e-3, rtol=0
    )
    assert compute_lovasz_loss(probabilities[:0], labels[:0]) == 0


def test_points_are_sampled_in_proportion_to_their_weights():
    counts = sample_indices(torch.tensor([0.0, 3, 0, 1, 0])).bincount(minlength=5)
    assert counts.tolist() == pytest.approx(
        [0, 0.75 * SAMPLE_SIZE, 0, 0.25 * SAMPLE_SIZE, 0], abs=1
    )
    assert not counts[::2].any()
    assert len(sample_indices(torch.zeros(5))) == len(sample_indices(torch.zeros(0))) == 0
