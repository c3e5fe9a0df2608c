"""The point-in-box test."""

import numpy as np
import pytest
from scipy.stats import special_ortho_group

from pt3_perception.core.boxes import is_inside_box


@pytest.mark.parametrize("dimension_count", [2, 3])
@pytest.mark.parametrize("seed", range(5))
def test_mask_matches_coordinates_in_box_frame(dimension_count, seed):
    rng = np.random.default_rng(seed)
    rotation = special_ortho_group.rvs(dimension_count, random_state=seed)
    center, half_size = rng.uniform(-50, 50, dimension_count), rng.uniform(0.2, 6, dimension_count)
    normalized = rng.uniform(-1.5, 1.5, (2000, dimension_count))
    points = center + (normalized * half_size) @ rotation.T
    expected = (np.abs(normalized) <= 1).all(axis=1)
    np.testing.assert_array_equal(is_inside_box(points, center, rotation, half_size), expected)


def test_bounds_are_inclusive_and_nan_is_outside():
    points = np.array([[2, 1, -0.5], [2.001, 0, 0], [np.nan, 0, 0], [0, np.nan, 0]])
    box = np.zeros(3), np.eye(3), np.array([2, 1, 0.5])
    assert is_inside_box(points, *box).tolist() == [True, False, False, False]
    assert is_inside_box(points[:0], *box).shape == (0,)
