"""The input of a backbone: several clouds, concatenated without padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointprime.errors import PointprimeError


@dataclass(frozen=True)
class Batch:
    """The concatenated points of several clouds, in metres with z up."""

    xyz: Tensor  # (points, 3)
    sizes: tuple[int, ...]  # points per cloud
    inputs: Tensor  # (points, channels): the features of each point, besides its position
    targets: dict[str, Tensor] = field(default_factory=dict)  # what a loss needs, by name
    lengths: dict[str, tuple[int, ...]] = field(default_factory=dict)  # rows per cloud, by target
    sources: tuple[str, ...] = ()  # the clouds' files, for error messages

    @classmethod
    def from_points(
        cls,
        clouds: Sequence[ArrayLike],
        inputs: Sequence[ArrayLike] | None = None,
        **targets: Sequence[ArrayLike],
    ) -> Self:
        """Concatenate `clouds`, each of shape (N, 3), in metres.

        `inputs` has an (N, channels) array for each cloud, and each of `targets` an array with any
        number of rows. Float64 coordinates keep their precision, and others become float32.
        """
        tensors = [_convert_to_tensor(cloud) for cloud in clouds]
        if not tensors or any(tensor.ndim != 2 or tensor.shape[1] != 3 for tensor in tensors):
            shapes = [tuple(tensor.shape) for tensor in tensors[:5]]
            raise PointprimeError(f"A batch needs a list of (N, 3) arrays, not of {shapes}.")
        xyz = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        xyz = xyz if xyz.dtype == torch.float64 else xyz.float()
        if not xyz.sum().isfinite():
            raise PointprimeError(
                "A cloud has NaN or infinite coordinates. Leave those points out."
            )
        features = xyz.new_zeros(len(xyz), 0) if inputs is None else _concatenate_arrays(inputs)
        if features.ndim != 2 or len(features) != len(xyz):
            raise PointprimeError("`inputs` needs one (N, channels) array for each (N, 3) cloud.")
        lengths = {
            name: tuple(len(_convert_to_tensor(array)) for array in arrays)
            for name, arrays in targets.items()
        }
        target_tensors = {name: _concatenate_arrays(arrays) for name, arrays in targets.items()}
        return cls(xyz, tuple(map(len, tensors)), features.float(), target_tensors, lengths)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def cloud_indices(self) -> Tensor:
        """The (points,) index of each point's cloud."""
        indices = torch.from_numpy(np.repeat(np.arange(len(self)), self.sizes))
        return indices.to(self.xyz.device)

    def to(self, device: torch.device | str) -> Self:
        """Return a copy with all its tensors on `device`."""
        targets = {name: tensor.to(device) for name, tensor in self.targets.items()}
        return replace(
            self, xyz=self.xyz.to(device), inputs=self.inputs.to(device), targets=targets
        )

    def take(self, rows: Tensor, cloud_indices: Tensor | None = None) -> Self:
        """Return the points at the indices `rows`, which are grouped by cloud, without targets.

        `cloud_indices`, in ascending order, assigns each of those points to a new cloud.
        """
        if cloud_indices is None:
            cloud_indices = self.cloud_indices[rows]
        sizes = cloud_indices.bincount(minlength=len(self))
        xyz = self.xyz.index_select(0, rows)
        inputs = self.inputs.index_select(0, rows)
        return type(self)(xyz, tuple(sizes.tolist()), inputs, sources=self.sources)

    def with_labels(self, labels: Tensor) -> Self:
        """Return a copy whose only target is `labels`, the (points,) class indices."""
        return replace(self, targets={"labels": labels}, lengths={"labels": self.sizes})

    def select_clouds(self, indices: Sequence[int]) -> Self:
        """Return the clouds at `indices`, in that order, with their targets."""

        def select_rows(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat([parts[index] for index in indices])

        def select_counts(counts: Sequence[int]) -> tuple[int, ...]:
            return tuple(counts[index] for index in indices)

        return type(self)(
            select_rows(self.xyz.split(self.sizes)),
            select_counts(self.sizes),
            select_rows(self.inputs.split(self.sizes)),
            {name: select_rows(self.split_target(name)) for name in self.targets},
            {name: select_counts(row_counts) for name, row_counts in self.lengths.items()},
        )

    def split_halves(self) -> tuple[Self, Self]:
        """Return the first half of the clouds, and the second."""
        half = len(self) // 2
        return self.select_clouds(range(half)), self.select_clouds(range(half, len(self)))

    def split_target(self, target: str) -> Sequence[Tensor]:
        """Return each cloud's rows of the target with this name."""
        return self.targets[target].split(self.lengths[target])


def _convert_to_tensor(array: ArrayLike) -> Tensor:
    if isinstance(array, Tensor):
        return array
    # Torch refuses negative strides, and warns of read-only memory.
    return torch.from_numpy(np.require(array, None, ["C", "W"]))


def _concatenate_arrays(arrays: Sequence[ArrayLike]) -> Tensor:
    return torch.cat([_convert_to_tensor(array) for array in arrays])
