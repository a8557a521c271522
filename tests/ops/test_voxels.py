from itertools import product

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from pointprime.ops import reference
from pointprime.ops.voxels import voxelise_points

small = st.integers(-9, 9)
small_or_distant = small | small.map(lambda n: n + 10**9) | small.map(lambda n: n - 10**7)
cell_rows = st.tuples(st.integers(0, 1), small_or_distant, small_or_distant, small)
cell_lists = st.lists(cell_rows, max_size=150).map(sorted)  # of (cloud, x, y, z)


def build_voxels(rows, level_count, backend=None):
    cells = torch.tensor(rows, dtype=torch.int64).view(-1, 4)
    xyz = cells[:, 1:].double() + 0.5
    return cells, voxelise_points(xyz, cells[:, 0].contiguous(), (1, 1, 1), level_count, backend)


@given(cell_lists, st.integers(1, 7))
@example([], 7)
@example([(0, -1, -1, -1)], 7)
@example([(0, 0, 0, 0), (1, 0, 0, 1)], 3)
@example([(0, 10**9, 10**9, 0), (0, -(10**9), -(10**9), 0), (0, -(10**9), 1 - 10**9, 1)], 7)
def test_neighbour_tables_equal_dictionary_lookup_at_every_level(rows, level_count):
    point_cells, voxels = build_voxels(rows, level_count)
    cells = point_cells[voxels.first_points]
    assert torch.equal(cells[voxels.point_to_voxel], point_cells)
    for level, kernel_map in enumerate(voxels.neighbours):
        indices = {tuple(cell): index for index, cell in enumerate(cells.tolist())}
        assert len(indices) == len(cells)
        expected = [
            [indices.get((cloud, x + dx, y + dy, z + dz), -1) for cloud, x, y, z in indices]
            for dx, dy, dz in product((-1, 0, 1), repeat=3)
        ]
        assert kernel_map.plan.to_table().tolist() == expected
        if level < level_count - 1:
            cells = cells[voxels.down[level].plan.to_table().amax(0).long()]
            cells[:, 1:] >>= 1


@given(cell_lists)
def test_cpu_and_reference_backends_build_equal_tables(rows):
    _, actual = build_voxels(rows, 4)
    _, expected = build_voxels(rows, 4, reference)
    assert torch.equal(actual.point_to_voxel, expected.point_to_voxel)
    assert torch.equal(actual.first_points, expected.first_points)
    map_pairs = zip(
        actual.neighbours + actual.down, expected.neighbours + expected.down, strict=True
    )
    for actual_map, expected_map in map_pairs:
        assert torch.equal(actual_map.plan.to_table(), expected_map.plan.to_table())


def test_voxel_size_may_differ_between_axes():
    xyz = torch.tensor([[0.01, 0.01, 0.01], [0.01, 0.01, 0.14], [0.01, 0.14, 0.01]])
    voxels = voxelise_points(xyz, torch.zeros(3, dtype=torch.int64), (0.1, 0.1, 0.15), 1)
    assert voxels.point_to_voxel.tolist() == [0, 0, 1]
