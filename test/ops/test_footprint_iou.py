"""Rotated IoU and non-maximum suppression, with Shapely as the oracle."""

import numpy as np
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st

from pt3_perception.ops.footprints import compute_footprint_iou, suppress_non_maxima


def make_polygon(x, y, length, width, yaw):
    axis_aligned = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return shapely.affinity.rotate(axis_aligned, yaw, use_radians=True)


def compute_shapely_iou(a, b):
    a, b = make_polygon(*a), make_polygon(*b)
    return a.intersection(b, grid_size=1e-9).area / a.union(b, grid_size=1e-9).area


COORDINATE, SIDE = st.integers(-12, 12).map(lambda n: n / 4), st.floats(0.3, 6)
FOOTPRINT = st.tuples(
    COORDINATE, COORDINATE, SIDE, SIDE, st.sampled_from([0, np.pi / 2]) | st.floats(-4, 4)
)


@given(st.lists(st.tuples(FOOTPRINT, FOOTPRINT), min_size=1))
def test_rotated_iou_matches_shapely(pairs):
    actual = compute_footprint_iou(*torch.tensor(pairs, dtype=torch.float64).unbind(1))
    np.testing.assert_allclose(actual, [compute_shapely_iou(a, b) for a, b in pairs], atol=1e-5)


@given(st.lists(FOOTPRINT, min_size=1, max_size=25))
def test_suppression_matches_greedy_shapely_reference(footprints):
    expected = []
    for index, footprint in enumerate(footprints):
        if all(compute_shapely_iou(footprints[other], footprint) <= 0.2137 for other in expected):
            expected.append(index)
    scores = -torch.arange(len(footprints))
    actual = suppress_non_maxima(torch.tensor(footprints).double(), scores, 0.2137, 99, 99)
    assert actual.tolist() == expected
