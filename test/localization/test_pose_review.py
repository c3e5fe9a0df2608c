"""`PoseReviewer` in a hall whose ends have the same walls, and of which one end is mapped."""

from collections import deque
from io import BytesIO

import numpy as np
import pytest
from test_mapping import HALL, cast_scan, make_clutter, make_path

import pt3_perception as pt3
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.localization.mapping.keyframe_store import Keyframe, KeyframeStore
from pt3_perception.localization.mapping.pose_graph import make_covariance
from pt3_perception.localization.mapping.pose_review import PoseReviewer
from pt3_perception.localization.maps.tiled_map import TiledMap
from pt3_perception.localization.relocalization.map_index import MapIndex
from pt3_perception.ops.downsampling import voxel_downsample

HALF_TURN = make_yaw_transform(np.pi, (40, 0, 0))  # maps the hall's walls to themselves
WALLS = HALL[:5]
CLUTTER = [*make_clutter(33, (-8, 2), (46, 4), 14), *make_clutter(34, (-8, -6), (46, -4), 14)]


def review_poses(boxes, truth, localized_poses):
    """The reviewed pose of each keyframe that has one. Both dicts are by keyframe index."""
    mapped_poses = make_path([(-6, 0, 0), (12, 0, 0)], 1)
    clouds = [transform_points(p, cast_scan(boxes, p, 99 + i)) for i, p in enumerate(mapped_poses)]
    tiled_map = TiledMap.from_points(voxel_downsample(np.concatenate(clouds), 0.2))
    keyframes, covariance, up = KeyframeStore(BytesIO()), make_covariance(0.01, 0.001), np.eye(3)[2]
    for index, pose in enumerate(truth):
        offset = keyframes.file.append(voxel_downsample(cast_scan(boxes, pose, index), 0.25))
        path_length, localized_pose = abs(pose[0, 3] - truth[0, 0, 3]), localized_poses.get(index)
        arguments = covariance, 0.0, up, offset, offset, None, localized_pose, covariance
        keyframes.append(Keyframe(pose, 0, path_length, *arguments))
    map_index = MapIndex(tiled_map, pt3.Registrar.load().matcher)
    deque(PoseReviewer(keyframes, map_index, min_overlap=0.45).review_poses(), 0)
    return {i: k.localized_pose for i, k in enumerate(keyframes) if k.localized_pose is not None}


@pytest.mark.parametrize(("start_x", "end_x"), [(42, 10), (10, 42)])
def test_pose_in_a_similar_unmapped_area_is_discarded(start_x, end_x):
    truth = make_path([(start_x, 0, 0), (end_x, 0, 0)], 2)
    wrong_poses = {i: HALF_TURN @ pose for i, pose in enumerate(truth) if pose[0, 3] > 26}
    actual = review_poses(WALLS + CLUTTER, truth, wrong_poses)
    assert len(actual) >= 3
    np.testing.assert_allclose(list(actual.values()), truth[list(actual)], atol=0.1)


def test_identical_ends_are_ambiguous():
    turned = [np.sort(transform_points(HALF_TURN, box), axis=0) for box in CLUTTER[:14]]
    truth = make_path([(0, 0, 0), (41, 0, 0)], 4)
    localized_poses = {i: HALF_TURN @ p if p[0, 3] > 20 else p for i, p in enumerate(truth)}
    with pytest.raises(pt3.InputError, match="ambiguous: keyframe 0 may be at"):
        review_poses(WALLS + CLUTTER[:14] + turned, truth, localized_poses)
