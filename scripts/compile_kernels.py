"""Fill Numba's cache, so that parallel test workers do not each compile the CPU kernels."""

import torch

import pointprime as pp
from pointprime.ops.precision import fastest_type, products_in

for dtype in {torch.float32, fastest_type(torch.device("cpu"))}:
    for backbone in (pp.SparseUNet(), pp.PointNet2()):
        batch = pp.Batch.from_points([torch.rand(2000, 3) * 4])
        with products_in(dtype):
            backbone(batch).point_features.square().sum().backward()
