"""The backbones, by the name that the setting `backbone` takes."""

from pointprime.backbones.encoding import Backbone
from pointprime.backbones.pointnet2 import PointNet2
from pointprime.backbones.unet import SparseUNet
from pointprime.settings import BackboneName

DEFAULT_BACKBONE: BackboneName = "unet"
BACKBONES: dict[BackboneName, type[Backbone]] = {"unet": SparseUNet, "pointnet2": PointNet2}
