"""Fusion of synthetic class probabilities: 0 is road, 1 building, 2 vegetation and 3 vehicle."""

import numpy as np
import pytest

from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.perception.label_fusion import LabelFusion
from pt3_perception.perception.segmenter import Predictions

IS_MOVABLE = np.array([False, False, False, True])


def fuse(fusion, xyz, class_ids, confidence, pose=None):
    """Add a scan of world points, seen from `pose`, and return its classes and confidence."""
    pose = np.eye(4) if pose is None else pose
    local = transform_points(invert_transform(pose), np.array(xyz, float))
    points = np.column_stack([local, local[:, 2], np.zeros(len(local))]).astype(np.float32)
    probabilities = np.full((len(points), 4), (1 - confidence) / 3, np.float32)
    probabilities[np.arange(len(points)), class_ids] = confidence
    predictions = Predictions(np.arange(len(points), dtype=np.int32), None, None, probabilities)
    return fusion.update(points, predictions, pose, 0.1)


def test_noisy_labels_of_a_wall_converge_while_the_sensor_moves():
    fusion, rng = LabelFusion(IS_MOVABLE), np.random.default_rng(0)
    wall = np.mgrid[0.2:20:0.4, 5:6, 0.6:4:0.4].reshape(3, -1).T
    for step in range(15):
        noisy_ids = np.where(rng.random(len(wall)) < 0.25, 2, 1)
        pose = make_yaw_transform(0.1 * step, (step, 0, 0))
        ids, confidence = fuse(fusion, wall, noisy_ids, 0.7, pose)
        if step == 0:
            np.testing.assert_array_equal(ids, noisy_ids)
            np.testing.assert_allclose(confidence, 0.7, atol=1e-6)
    assert np.mean(ids == 1) > 0.95


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1)])
def test_arriving_or_leaving_object_is_labeled_at_once(before, after):
    fusion = LabelFusion(IS_MOVABLE)
    for _ in range(30):
        fuse(fusion, [(5.1, 1, 1)], before, 0.95)
    assert fuse(fusion, [(5.1, 1, 1)], after, 0.9)[0] == after


def test_wheel_and_road_in_one_voxel_stay_apart():
    fusion = LabelFusion(IS_MOVABLE)
    for _ in range(30):
        fuse(fusion, [(5.1, 1, 0.3)], 3, 0.9)
    assert fuse(fusion, [(5.1, 1, 0.05)], 0, 0.5)[0] == 0


def test_more_voxels_than_slots_never_mix_places():
    fusion, rng = LabelFusion(IS_MOVABLE), np.random.default_rng(0)
    for step in range(5):
        xyz = rng.uniform((100 * step, 0, 1), (100 * step + 99, 99, 20), (150_000, 3))
        assert (fuse(fusion, xyz, step % 3, 0.4)[0] == step % 3).all()
