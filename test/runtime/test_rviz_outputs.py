"""RViz can place the map and the markers, whenever they arrive relative to TF."""

import numpy as np
import pytest
from support import read_messages, write_bag, write_robot_bag

from pt3_perception.io.bags.reader import decode_record, open_bag
from pt3_perception.io.clouds.cloud import get_stamp_ns
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.io.ros.tf_buffer import parse_pose


def read_transforms(bag_path, motion_buffer):
    with open_bag(bag_path) as bag:
        for topic in (topics.TF_STATIC, topics.TF):
            for record in bag.read_records([topic.name]):
                motion_buffer.add_message(topic, decode_record(record))


@pytest.mark.parametrize(
    ("has_wheel_odometry", "config", "expected_frame"),
    [
        (False, "segmenter: false", "odom"),
        (True, "segmenter: false", "odom"),
        (False, "{segmenter: false, localizer: false}", "lidar"),
    ],
)
def test_markers_match_detections_without_tf_at_their_stamp(
    run_pt3, tmp_path, frames, has_wheel_odometry, config, expected_frame
):
    bag, result, motion_buffer = tmp_path / "bag", tmp_path / "out/result", MotionBuffer()
    if has_wheel_odometry:
        write_robot_bag(bag, frames[:6])
    else:
        write_bag(bag, [frame.scan for frame in frames[:6]])
    (tmp_path / "config.yaml").write_text(config)
    options = "--topic", topics.INPUT.name, "--config", tmp_path / "config.yaml"
    assert run_pt3("run", bag, "--out", result.parent, *options)[0] == 0
    read_transforms(bag if has_wheel_odometry else result, motion_buffer)
    detections = read_messages(result, topics.DETECTIONS)[-1]
    markers = read_messages(result, topics.MARKERS)[-1].markers[1:]
    assert all(marker.frame_locked for marker in markers)
    assert {marker.header.frame_id for marker in markers} == {expected_frame}
    scan_frame, stamp_ns = detections.header.frame_id, get_stamp_ns(detections)
    marker_from_scan = motion_buffer.tf.lookup(expected_frame, scan_frame, stamp_ns, 0)
    cubes = [marker for marker in markers if marker.ns == "boxes"]
    assert cubes
    for cube, detection in zip(cubes, detections.detections, strict=True):
        actual, in_scan = (
            parse_pose(pose.position, pose.orientation)
            for pose in (cube.pose, detection.bbox.center)
        )
        np.testing.assert_allclose(actual, marker_from_scan @ in_scan, atol=1e-4)


def test_latched_map_has_stamp_zero(run_pt3, tmp_path, frames):
    bag = write_bag(tmp_path / "bag", [frame.scan for frame in frames[1:4]])
    assert run_pt3("run", bag, "--out", tmp_path / "out")[0] == 0
    assert {
        get_stamp_ns(cloud) for cloud in read_messages(tmp_path / "out/result", topics.MAP)
    } == {0}
