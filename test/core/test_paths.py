import numpy as np

import pt3_perception as pt3
from pt3_perception.core.paths import predict_paths


def test_path_of_a_turning_car_is_closer_than_constant_velocity():
    def get_center(time):  # 8 m/s on a circle of 20 m
        return np.array([20 * np.sin(0.4 * time), 20 - 20 * np.cos(0.4 * time), 0])

    tracker, size, ids = pt3.Tracker.load(), np.array([[4.2, 1.8, 1.5]]), np.zeros(1, int)
    for step in range(31):
        yaw, center = np.array([0.04 * step]), get_center(step / 10)[None]
        boxes = tracker(pt3.Boxes(center, size, yaw, np.ones(1), ids, ("car",)), step * 10**8)
    (centers,), (yaws,) = predict_paths(boxes, 0.5, 4)
    np.testing.assert_allclose([boxes.yaw_rate[0], yaws[0]], [0.4, 1.2], atol=0.03)
    np.testing.assert_array_equal(centers[0], boxes.center[0])
    straight_error = np.linalg.norm(boxes.center[0] + 2 * boxes.velocity[0] - get_center(5))
    assert np.linalg.norm(centers[-1] - get_center(5)) < 0.5 * straight_error
