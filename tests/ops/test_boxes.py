from math import pi

import pytest
import shapely
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shapely import affinity

from pointprime.ops.boxes import (
    apply_nms,
    compute_box_iou,
    count_points_inside,
    find_overlaps,
    is_inside_box,
    transform_boxes,
)

coordinates = st.integers(-4, 4).map(lambda n: n / 2) | st.floats(-2, 2)
sizes = st.integers(1, 4).map(float) | st.floats(0.01, 5)
yaws = st.integers(-4, 4).map(lambda n: n * pi / 4) | st.floats(-7, 7)
boxes = st.tuples(coordinates, coordinates, coordinates, sizes, sizes, sizes, yaws)


def stack_boxes(*rows):
    return torch.tensor(rows, dtype=torch.float64).view(-1, 7)


def make_polygon(box):
    x, y, _, length, width, _, yaw = box
    rectangle = shapely.box(-length / 2, -width / 2, length / 2, width / 2)
    return affinity.translate(affinity.rotate(rectangle, yaw, use_radians=True), x, y)


def compute_shapely_iou(a, b):
    area = shapely.intersection(make_polygon(a), make_polygon(b), grid_size=1e-11).area
    z_overlap = min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2)
    intersection = area * max(z_overlap, 0)
    return intersection / (a[3] * a[4] * a[5] + b[3] * b[4] * b[5] - intersection)


@settings(max_examples=400)
@given(boxes, boxes)
@example((0, 0, 0, 2, 2, 2, 0), (2, 0, 0, 2, 2, 2, 0))  # touching
@example((0, 0, 0, 2, 2, 2, 0), (1, 0, 0, 2, 2, 2, pi))  # sharing two edges
@example((0, 0, 0, 4, 4, 4, 1), (0, 0.5, 0, 1, 1, 1, 2))  # nested
@example((0, 0.5, 0, 1, 1, 1, 2), (0, 0, 0, 4, 4, 4, 1))
def test_iou_agrees_with_shapely(a, b):
    actual = compute_box_iou(stack_boxes(a), stack_boxes(b)).item()
    assert actual == pytest.approx(compute_shapely_iou(a, b), abs=1e-6)


@settings(max_examples=200)
@given(boxes, st.sampled_from([0, pi, 2 * pi]), st.sampled_from([0, 6e6]))
def test_iou_with_itself_is_one_for_equivalent_yaws_and_map_coordinates(box, rotation, shift):
    shifted = stack_boxes(box) + stack_boxes((shift, shift, 0, 0, 0, 0, 0))
    rotated = shifted + stack_boxes((0, 0, 0, 0, 0, 0, rotation))
    assert compute_box_iou(shifted, rotated).item() == pytest.approx(1)


@given(st.lists(boxes, max_size=8), st.lists(boxes, max_size=8))
def test_sparse_overlaps_equal_dense_iou_matrix(a, b):
    a = stack_boxes(*a)
    b = stack_boxes(*b)
    i, j, ious = find_overlaps(a, b)
    matrix = torch.zeros(len(a), len(b), dtype=torch.float64).index_put((i, j), ious)
    torch.testing.assert_close(matrix, compute_box_iou(a[:, None], b))


def test_suppressed_box_does_not_suppress_others():
    candidates = stack_boxes(*[(x, 0, 0, 2, 1, 1, 0) for x in (1, 0, 2, 0)])
    scores = torch.tensor([0.8, 0.9, 0.7, 0.1])
    classes = torch.tensor([0, 0, 0, 1])
    assert apply_nms(candidates, scores, classes, 0.25).tolist() == [1, 2, 3]


@given(st.lists(boxes, max_size=4), yaws, st.sampled_from([1, -1]))
def test_transformed_boxes_contain_their_transformed_points(rows, angle, mirror):
    original = stack_boxes(*rows)
    xyz = 2 * torch.randn(500, 3, dtype=torch.float64)
    cos = torch.tensor(angle).double().cos()
    sin = torch.tensor(angle).double().sin()
    matrix = torch.tensor([[cos * mirror, sin * mirror, 0], [-sin, cos, 0], [0, 0, 0.3]]) * 1.7
    expected = is_inside_box(xyz[:, None], original)
    transformed_xyz = (xyz @ matrix)[:, None]
    assert torch.equal(is_inside_box(transformed_xyz, transform_boxes(original, matrix)), expected)
    assert is_inside_box(transformed_xyz, transform_boxes(original, matrix, aligned=True))[
        expected
    ].all()
    assert torch.equal(count_points_inside(xyz, original), expected.sum(0))
