"""The interface of a backbone, and of the features that it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from pointprime.data.batch import Batch
from pointprime.data.inputs import Inputs
from pointprime.data.preprocessing import PreprocessingConfig
from pointprime.errors import PointprimeError
from pointprime.ops.rows import gather_rows
from pointprime.ops.sampling import sample_farthest_points
from pointprime.settings import Settings


@dataclass(frozen=True)
class Encoding(ABC):
    """A backbone's output: features at its sites, which are occupied voxels or sampled points.

    Heads and objectives work on the sites, which are fewer than the points. Sites are ordered by
    cloud.
    """

    batch: Batch
    site_features: Tensor  # (sites, width)
    site_points: Tensor  # (sites,) the index of the input point that represents each site

    @property
    @abstractmethod
    def features(self) -> Tensor:
        """(rows, width) features, one row for each row of `xyz`."""

    @property
    @abstractmethod
    def xyz(self) -> Tensor:
        """(rows, 3) positions of `features`, in the batch's coordinates."""

    @abstractmethod
    def to_points(self, values: Tensor) -> Tensor:
        """Propagate (sites, channels) `values` to (points, channels), in input order."""

    @property
    def point_features(self) -> Tensor:
        """(points, width) features, in input order."""
        return self.to_points(self.site_features)

    @property
    def site_counts(self) -> list[int]:
        """The number of sites in each non-empty cloud."""
        return [
            count
            for count in self.batch.cloud_indices[self.site_points].bincount().tolist()
            if count
        ]

    def sample_seeds(self, seed_count: int) -> tuple[Tensor, Tensor]:
        """Select `seed_count` sites of each non-empty cloud, by farthest point sampling.

        Returns:
            Their (clouds, seed_count, 3) positions, and (clouds * seed_count, width) features.
        """
        sizes = self.site_counts
        xyz = self.batch.xyz[self.site_points]
        local_xyz = torch.cat([cloud - cloud[0] for cloud in xyz.split(sizes)])
        indices = sample_farthest_points(local_xyz, sizes, seed_count)
        return xyz[indices], gather_rows(self.site_features, indices.flatten())


class Backbone(nn.Module, ABC):
    """A network that maps a batch to an `Encoding`.

    Attributes:
        width: The number of feature channels.
        input_weight_name: The name of the parameter whose last input rows multiply `Batch.inputs`.
    """

    width: int
    input_weight_name: str
    has_voxels: ClassVar[bool] = False
    needs_windows: ClassVar[bool] = False  # whether it has a fixed number of sites for each cloud
    gigabytes_per_point: ClassVar[float] = 0  # that training takes, with a margin

    @classmethod
    def from_config(cls, config: PreprocessingConfig, **options: Any) -> Self:
        """Build the backbone for the inputs of `config`. `options` are from `get_options`."""
        raise NotImplementedError

    def to_config(self, inputs: Inputs) -> tuple[PreprocessingConfig, dict[str, Any]]:
        """Return the arguments with which `from_config` builds a backbone like this one."""
        raise NotImplementedError

    @classmethod
    def get_options(cls, settings: Settings, inherited: dict[str, Any] | None) -> dict[str, Any]:
        """Return the options for `from_config`. `inherited` are those of the model of `--init`."""
        if settings.widths:
            raise PointprimeError("Bad setting: widths is for the backbone unet.")
        return {}

    @property
    def padded_weights(self) -> tuple[str, ...]:
        """The parameters that `load_pretrained` may fill with zeros."""
        return (self.input_weight_name,)

    def load_pretrained(self, source: "Backbone") -> None:
        """Copy all the weights of `source`. Inputs that it lacks start with no effect."""
        tensors = source.state_dict()
        initial = self.state_dict()
        for name in initial.keys() & self.padded_weights:
            weight = tensors.get(name, initial[name][..., :0, :])
            added_count = initial[name].shape[-2] - weight.shape[-2]
            tensors[name] = nn.functional.pad(weight, (0, 0, 0, added_count))
        self.load_state_dict(tensors)

    @abstractmethod
    def forward(self, batch: Batch) -> Encoding:
        """Return the features of `batch`."""

    def build_decoder(self) -> tuple[nn.Module, int]:
        """Build the layers that upsample an encoding for segmentation, and give their width."""
        return nn.Identity(), self.width
