"""The primitives of `pointprime.ops.reference` on a GPU: Triton kernels, and torch for the rest.

A row count is never a compile-time value, so a new batch never compiles a kernel again.
"""

from pointprime.ops.gpu.checked import (
    ball_query,
    conv_backward,
    conv_forward,
    norm_relu_backward,
    norm_relu_forward,
    sample_farthest_points,
    supports_device,
)
from pointprime.ops.gpu.plans import build_identity_plan, build_plan
from pointprime.ops.gpu.tables import coarsen_levels, compute_voxel_keys, refine_neighbours
from pointprime.ops.reference import (
    compute_voxel_cells,
    find_three_nearest,
    find_unique_keys,
    gather_rows,
    max_pool_backward,
    max_pool_forward,
    scatter_sum,
    subtract_centres,
)
