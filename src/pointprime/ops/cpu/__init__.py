"""The primitives of `pointprime.ops.reference`, as tuned Numba kernels for float32 on the CPU."""

from pointprime.ops.cpu.conv import conv_backward, conv_forward
from pointprime.ops.cpu.neighbours import ball_query, find_three_nearest
from pointprime.ops.cpu.norm import norm_relu_backward, norm_relu_forward
from pointprime.ops.cpu.pairs import build_identity_plan, build_plan
from pointprime.ops.cpu.pooling import max_pool_backward, max_pool_forward, subtract_centres
from pointprime.ops.cpu.rows import gather_rows, scatter_sum
from pointprime.ops.cpu.sampling import sample_farthest_points
from pointprime.ops.cpu.voxels import (
    coarsen_levels,
    compute_voxel_cells,
    compute_voxel_keys,
    find_unique_keys,
    refine_neighbours,
)
