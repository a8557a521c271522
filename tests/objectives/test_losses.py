"""Each loss against its formula, written out in loops."""

from math import exp, log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from pointprime.objectives.losses import compute_info_nce, compute_swav_loss, run_sinkhorn


def make_unit_vectors(*row_counts):
    return [normalize(torch.randn(count, 5, dtype=torch.float64)) for count in row_counts]


def compute_log_softmax(scores, temperature):
    total = sum(exp(score / temperature) for score in scores)
    return [score / temperature - log(total) for score in scores]


def run_reference_sinkhorn(scores):
    assignments = [[exp(score / 0.05) for score in row] for row in scores]
    for _ in range(3):
        column_sums = [sum(column) for column in zip(*assignments)]
        assignments = [
            [value / total for value, total in zip(row, column_sums)] for row in assignments
        ]
        assignments = [[value / sum(row) for value in row] for row in assignments]
    return assignments


@given(st.integers(1, 7), st.floats(0.05, 1))
def test_info_nce_equals_its_formula(row_count, temperature):
    a, b = make_unit_vectors(row_count, row_count)
    terms = [
        -compute_log_softmax([float(queries[i] @ key) for key in keys], temperature)[i]
        for queries, keys in [(a, b), (b, a)]
        for i in range(row_count)
    ]
    assert compute_info_nce(a, b, temperature) == pytest.approx(sum(terms) / len(terms))


@given(st.integers(1, 7), st.integers(1, 4))
def test_swapped_assignment_loss_equals_its_formula(row_count, cluster_count):
    a, b, prototypes = make_unit_vectors(row_count, row_count, cluster_count)
    scores_a = (a @ prototypes.T).tolist()
    scores_b = (b @ prototypes.T).tolist()
    terms = [
        -sum(q * log_p for q, log_p in zip(target, compute_log_softmax(row, 0.1)))
        for scores, other_scores in [(scores_a, scores_b), (scores_b, scores_a)]
        for row, target in zip(scores, run_reference_sinkhorn(other_scores))
    ]
    assert compute_swav_loss(a, b, prototypes, 0.1) == pytest.approx(sum(terms) / len(terms))


def test_sinkhorn_balances_rows_that_all_prefer_one_cluster():
    scores = 0.1 * torch.rand(200, 4) + torch.tensor([0.8, 0, 0, 0])
    cluster_fractions = run_sinkhorn(scores).mean(0)
    torch.testing.assert_close(cluster_fractions, torch.full((4,), 0.25), atol=0.02, rtol=0)


def test_empty_input_gives_a_differentiable_zero():
    a, b = torch.zeros(2, 0, 5, requires_grad=True)
    prototypes = torch.randn(3, 5, requires_grad=True)
    loss = compute_info_nce(a, b, 0.1) + compute_swav_loss(a, b, prototypes, 0.1)
    loss.backward()
    assert loss == 0
    assert not prototypes.grad.any()
