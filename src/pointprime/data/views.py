"""Random views of a batch. They draw from torch's generator, and stay on the batch's device."""

from dataclasses import replace
from math import radians
from typing import NamedTuple

import torch
from torch import Tensor

from pointprime.data.batch import Batch
from pointprime.ops.precision import disable_autocast
from pointprime.settings import Augmentation

MAX_SHIFT = 128  # metres: the coarsest stride of a U-Net with voxels of 2 m
_FLIPPED_AXES: dict[object, list[int]] = {"x": [0], "y": [1]}


def sample_transforms(count: int, augmentation: Augmentation) -> Tensor:
    """Return (count, 3, 3) matrices for row vectors: a flip, a rotation about z and a scaling."""
    max_degrees = 180 if augmentation.rotation is None else augmentation.rotation
    limits = torch.tensor([[radians(max_degrees)], [augmentation.scale]])
    angles, scale_changes = (2 * torch.rand(2, count) - 1) * limits
    rotations = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], 1)
    matrices = torch.eye(3).repeat(count, 1, 1)
    matrices[:, :2, :2] = rotations.view(-1, 2, 2)
    if augmentation.flip is not False:
        axes = _FLIPPED_AXES.get(augmentation.flip, [0, 1])
        matrices[:, axes] *= 2 * torch.randint(2, (count, len(axes), 1)) - 1
    return matrices * (1 + scale_changes[:, None, None])


def augmented(batch: Batch, augmentation: Augmentation) -> Batch:
    """Return `batch` with each cloud randomly flipped, rotated, scaled and translated.

    The translation, of up to `MAX_SHIFT` metres, randomises its alignment with the voxel grid.
    """
    matrices = sample_transforms(len(batch), augmentation).to(batch.xyz)
    shifts = (MAX_SHIFT * torch.rand(len(batch), 3)).to(batch.xyz)
    with disable_autocast(batch.xyz):
        clouds = list(map(torch.addmm, shifts, batch.xyz.split(batch.sizes), matrices))
    return replace(batch, xyz=torch.cat(clouds))


class Views(NamedTuple):
    """Two augmented views of each cloud of a batch."""

    batch: Batch  # the first view of every cloud, then the second
    sources: Tensor  # (points,): the row of each point in the original batch


def sample_two_views(batch: Batch, augmentation: Augmentation) -> Views:
    """Return two random cuboids of each cloud, each with a cutout and separately augmented.

    The two views of a cloud share at least one point.
    """
    rows_by_view: list[list[Tensor]] = [[], []]
    start = 0
    for xyz in batch.xyz.split(batch.sizes):
        axes = xyz.T.contiguous()
        anchor_index = int(torch.randint(max(len(xyz), 1), ()))
        for view_rows in rows_by_view:
            view_rows.append(start + _sample_cuboid(axes, anchor_index, augmentation))
        start += len(xyz)
    rows = rows_by_view[0] + rows_by_view[1]
    sources = torch.cat(rows)
    views = replace(batch.take(sources), sizes=tuple(map(len, rows)))
    for inputs in views.inputs.split(views.sizes):
        if torch.rand(()) < augmentation.drop_inputs:
            inputs.zero_()
    return Views(augmented(views, augmentation), sources)


def _sample_cuboid(axes: Tensor, anchor_index: int, augmentation: Augmentation) -> Tensor:
    """Return the indices of the points in a cuboid around the anchor, less a random cutout.

    `axes` is (3, points). The cuboid is not limited in z, as scenes are wide and low.
    """
    if not axes.shape[1]:
        return axes.new_zeros(0, dtype=torch.int64)
    low = axes.amin(1, keepdim=True)
    high = axes.amax(1, keepdim=True)
    sides = (high - low)[:2] * torch.empty(2, 1).uniform_(augmentation.cuboid, 1).to(axes)
    anchor = axes[:2, anchor_index, None]
    corner = (anchor - sides * torch.rand(2, 1).to(axes)).clamp(low[:2], high[:2] - sides)
    in_cuboid = (axes[:2] >= corner) & (axes[:2] <= corner + sides)
    cutout_centre = axes[:, int(torch.randint(axes.shape[1], ())), None]
    in_cutout = (axes - cutout_centre).abs() < (high - low) * (augmentation.drop / 2)
    is_kept = in_cuboid[0] & in_cuboid[1] & ~(in_cutout[0] & in_cutout[1] & in_cutout[2])
    is_kept[anchor_index] = True
    return is_kept.nonzero()[:, 0]
