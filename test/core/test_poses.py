"""Rigid transforms."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from pt3_perception.core.poses import scale_motion


@given(st.tuples(*[st.floats(-1.5, 1.5)] * 3), st.floats(0, 2))
def test_scaled_rotation_matches_scipy(rotation_vector, fraction):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec(rotation_vector).as_matrix()
    expected = Rotation.from_rotvec(np.multiply(rotation_vector, fraction)).as_matrix()
    np.testing.assert_allclose(scale_motion(pose, fraction)[:3, :3], expected, atol=1e-9)
