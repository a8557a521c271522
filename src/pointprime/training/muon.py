"""Muon (Jordan et al. 2024) for convolution kernels, and AdamW for the other parameters.

`torch.optim.Muon` takes only matrices, and runs the Newton-Schulz iteration on each whole matrix
in bfloat16, which many CPUs lack. A flattened kernel has far more rows than columns, so here the
iteration runs on its small Gram matrix, in float32.
"""

import math
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOMENTUM = 0.9
ADAM_UPDATE_RMS = 0.2  # updates are scaled to this, so that one learning rate serves both methods
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_ITERATIONS = 4
DAMPING = 1e-4  # times the mean eigenvalue: weaker directions are rounding noise
# Kernels share a batch if their rows and columns round up to the same multiples of these, which
# bounds the padding. The default U-Net is one batch.
BUCKET_ROWS = 8192
BUCKET_COLUMNS = 128


def compute_whitening(gram: Tensor, identity: Tensor) -> Tensor:
    """Return matrices W such that the singular values of X @ W are all near one.

    `gram` is (batch, columns, columns) and holds each X.T @ X. `identity` holds identity matrices
    of that shape, with zeros on the diagonal wherever a column of X is padding.
    """
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    trace = (gram * identity).sum((1, 2), keepdim=True)
    mean_eigenvalue = trace / identity.sum((1, 2), keepdim=True)
    gram = gram.addcmul(identity, DAMPING * mean_eigenvalue + 1e-18)
    norm = torch.linalg.matrix_norm(gram, keepdim=True)
    gram = gram / norm
    whitening = identity * norm.rsqrt()
    linear_term = linear * identity
    for remaining in reversed(range(NEWTON_SCHULZ_ITERATIONS)):
        factor = linear_term.add(gram, alpha=cubic).baddbmm_(gram, gram, alpha=quintic)
        whitening = whitening.bmm(factor)
        if remaining:
            gram = factor.bmm(gram).bmm(factor)
    return whitening


def _get_matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return shape[:-1].numel(), shape[-1]


def _compute_update_scale(shape: torch.Size) -> float:
    """Return the factor that gives a whitened update of this shape an RMS of ADAM_UPDATE_RMS."""
    return ADAM_UPDATE_RMS * math.sqrt(max(_get_matrix_shape(shape)))


def update_separately(
    weights: list[Tensor], updates: list[Tensor], learning_rate: float, decay_factor: float
) -> None:
    """Multiply each weight by `decay_factor`, and subtract its whitened update.

    No kernel is copied or padded, which is fastest on the CPU.
    """
    by_width = defaultdict(list)
    for weight, update in zip(weights, updates):
        by_width[weight.shape[-1]].append((weight, update.flatten(0, -2)))
    for width, pairs in by_width.items():
        gram = torch.stack([update.T @ update for _, update in pairs])
        identity = torch.eye(width, device=gram.device).expand_as(gram)
        for (weight, update), whitening in zip(pairs, compute_whitening(gram, identity)):
            step_size = learning_rate * _compute_update_scale(weight.shape)
            weight.view_as(update).addmm_(update, whitening, beta=decay_factor, alpha=-step_size)


class _BatchLayout(NamedTuple):
    """The positions of several kernels in one zero-padded tensor."""

    shape: tuple[int, int, int]  # kernels, rows, columns
    indices: Tensor  # the flat index of every element of every kernel
    identity: Tensor  # (kernels, columns, columns), zero in the padding
    scales: Tensor  # (kernels, 1, 1)


@lru_cache(maxsize=16)
def _build_batch_layout(shapes: tuple[torch.Size, ...], device: torch.device) -> _BatchLayout:
    row_counts, column_counts = zip(*map(_get_matrix_shape, shapes))
    batch_shape = len(shapes), max(row_counts), max(column_counts)
    is_row = torch.arange(max(row_counts)) < torch.tensor(row_counts)[:, None]
    is_column = torch.arange(max(column_counts)) < torch.tensor(column_counts)[:, None]
    indices = (is_row[:, :, None] & is_column[:, None]).flatten().nonzero().flatten()
    identity = is_column.float().diag_embed()
    scales = torch.tensor([_compute_update_scale(shape) for shape in shapes]).view(-1, 1, 1)
    return _BatchLayout(batch_shape, indices.to(device), identity.to(device), scales.to(device))


def update_in_batches(
    weights: list[Tensor], updates: list[Tensor], learning_rate: float, decay_factor: float
) -> None:
    """Give the result of `update_separately` with a few batched products, for a GPU.

    The number of launches does not grow with the number of kernels, and none synchronises.
    """
    buckets = defaultdict(list)
    for weight, update in zip(weights, updates):
        rows, columns = _get_matrix_shape(weight.shape)
        key = math.ceil(rows / BUCKET_ROWS), math.ceil(columns / BUCKET_COLUMNS)
        buckets[key].append((weight, update))
    torch._foreach_mul_(weights, decay_factor)
    for pairs in buckets.values():
        shapes = tuple(weight.shape for weight, _ in pairs)
        layout = _build_batch_layout(shapes, weights[0].device)
        flat_updates = torch.cat([update.flatten() for _, update in pairs])
        padded = flat_updates.new_zeros(layout.shape)
        padded.view(-1).index_copy_(0, layout.indices, flat_updates)
        whitening = compute_whitening(padded.mT.bmm(padded), layout.identity)
        whitened = padded.bmm(whitening * layout.scales).take(layout.indices)
        flat_weights = [weight.view(-1) for weight, _ in pairs]
        flat_steps = whitened.split([shape.numel() for shape in shapes])
        torch._foreach_add_(flat_weights, flat_steps, alpha=-learning_rate)


class Muon(torch.optim.AdamW):
    """AdamW, except that parameter groups with `whitened` set are updated by Muon.

    Their parameters have the shape (..., output channels), and `step` consumes their gradients.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            if group.get("whitened"):
                self._step_whitened_group(group)
        super().step()

    def _step_whitened_group(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        for weight in weights:
            if not self.state[weight]:  # AdamW's load_state_dict requires a `step` entry
                self.state[weight].update(momentum=torch.zeros_like(weight), step=torch.tensor(0.0))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        updates = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, updates, 1 - MOMENTUM)
        torch._foreach_lerp_(updates, momenta, MOMENTUM)  # Nesterov momentum
        apply_updates = update_separately if weights[0].is_cpu else update_in_batches
        apply_updates(weights, updates, group["lr"], 1 - group["lr"] * group["weight_decay"])
        for weight in weights:
            weight.grad = None  # so that AdamW skips it
