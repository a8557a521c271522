"""Losses on L2-normalised embeddings. Each is a mean over the rows of all distributed ranks.

`a` and `b` are (rows, channels) embeddings of two views, and `a[i]`, `b[i]` is a positive pair.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pointprime.ops import ranks


def compute_info_nce(a: Tensor, b: Tensor, temperature: float) -> Tensor:
    """Return the symmetric InfoNCE loss. The other view's remaining rows are the negatives."""
    gathered, local_rows = ranks.joined(torch.cat([a, b], 1))
    all_a, all_b = gathered.tensor_split(2, 1)
    logits = torch.cat([(a / temperature) @ all_b.T, (b / temperature) @ all_a.T])
    targets = torch.arange(local_rows.start, local_rows.stop, device=a.device).repeat(2)
    return ranks.mean(cross_entropy(logits, targets, reduction="none"))


def compute_queue_nce(
    queries: Tensor, keys: Tensor, queue: Tensor, excluded: Tensor, temperature: float
) -> Tensor:
    """Return the InfoNCE loss with a queue of negatives, as in MoCo.

    Args:
        queries: (rows, channels).
        keys: (rows, channels) the positive of each query.
        queue: (queue length, channels) negatives.
        excluded: (rows, queue length) True where an entry must not be a negative of that query.
        temperature: The softmax temperature.
    """
    negative_scores = (queries @ queue.T).masked_fill(excluded, -torch.inf)
    positive_scores = (queries * keys).sum(1, keepdim=True)
    logits = torch.cat([positive_scores, negative_scores], 1) / temperature
    return ranks.mean(-logits.log_softmax(1)[:, 0])


@torch.no_grad()
def run_sinkhorn(
    scores: Tensor, inverse_temperature: float = 20, iteration_count: int = 3
) -> Tensor:
    """Turn (rows, clusters) `scores` into balanced soft assignments, by Sinkhorn-Knopp.

    Each row adds up to one, and over all ranks' rows, every cluster is used about equally.
    """
    scores, local_rows = ranks.joined(scores)
    if not len(scores):
        return scores
    assignments = ((scores - scores.amax(0)) * inverse_temperature).exp()
    for _ in range(iteration_count):
        assignments /= assignments.sum(0)
        assignments /= assignments.sum(1, keepdim=True)
    return assignments[local_rows]


def compute_swav_loss(a: Tensor, b: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
    """Return SwAV's swapped prediction loss, for (clusters, channels) `prototypes`.

    It is the cross-entropy of each view's prediction with the other view's balanced assignment.
    """
    scores_a = a @ prototypes.T
    scores_b = b @ prototypes.T
    log_probabilities = (torch.cat([scores_a, scores_b]) / temperature).log_softmax(1)
    targets = torch.cat([run_sinkhorn(scores_b), run_sinkhorn(scores_a)])
    return ranks.mean(-(targets * log_probabilities).sum(1))
