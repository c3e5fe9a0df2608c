"""A vehicle's real streams, fleets and run-time changes, with real rclpy over DDS."""

import json
import runpy
from dataclasses import asdict
from itertools import pairwise

import numpy as np
import pytest

pytest.importorskip("rclpy", reason="rclpy is not installed; it has no build for Python 3.15")

from rcl_interfaces.srv import GetParameters, SetParameters
from rclpy.parameter import Parameter
from ros_rig import make_fresh_cloud_message, open_rig
from scipy.spatial.distance import cdist
from support import REAR_POINTS, make_tf_link, write_robot_bag

import pt3_perception as pt3
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.io.clouds.cloud import Cloud, get_stamp_ns, make_header
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.recording import open_recording
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.tf_buffer import parse_pose
from pt3_perception.nodes.ros_messages import make_ros_message

AUTOWARE_LABELS = {"car": 1, "truck": 2, "cyclist": 6, "pedestrian": 7}
LIVOX = topics.Topic("/livox/lidar", "livox_ros_driver2/msg/CustomMsg")
ROSOUT = topics.Topic("/rosout", "rcl_interfaces/msg/Log", latched=True)


@pytest.fixture
def rig(tmp_path):
    with open_rig(tmp_path) as rig:
        yield rig


def wait_until_connected(rig, executable, publishers):
    rig.wait_until(lambda: all(publisher.get_subscription_count() for publisher in publishers))
    rig.wait_until(lambda: "ready" in rig.read_log(executable))
    rig.spin_for()


def get_pose(message):
    return parse_pose(message.pose.pose.position, message.pose.pose.orientation)


def to_ros_message(event):
    if event.topic == topics.INPUT:
        return make_ros_message(event.topic.message_type, event.message.read().to_message())
    values = asdict(
        event.message, dict_factory=lambda fields: {k: v for k, v in fields if k != "__msgtype__"}
    )
    return make_ros_message(event.topic.message_type, values)


def test_nodes_command_and_python_agree_on_two_lidars(rig, run_pt3, frames, tmp_path):
    """The bag has TF, wheel odometry and an IMU. The nodes get each scan's messages shuffled."""
    bag, out = write_robot_bag(tmp_path / "bag", frames[1:6]), tmp_path / "out"
    values = {"extra_points": ["/rear"], "body": [-3.0, -2.0, -1.0, 6.0, 2.0, 3.0]}
    values |= {"sync_timeout": 1.0, "input_timeout": 600.0}
    (config := tmp_path / "config.yaml").write_text(
        json.dumps({"/**": {"ros__parameters": values}})
    )
    rig.start_process("perception", "--params-file", str(config))
    assert run_pt3("run", bag, "--out", out, "--config", config)[0] == 0
    pipeline = pt3.Pipeline.load(config)
    python_results = [pipeline(*pair) for pair in pt3.read_recording(bag, config)]

    result_topics = topics.POINTS, topics.DETECTIONS, topics.POSE
    rig.subscribe(*result_topics, *topics.AUTOWARE_TOPICS)
    input_topics = topics.INPUT, REAR_POINTS, topics.TF, topics.TF_STATIC, topics.IMU
    publishers = {t: rig.create_publisher(t) for t in (*input_topics, topics.WHEEL_ODOMETRY)}
    with open_recording(bag, None, FrameSettings(extra_points=["/rear"])) as recording:
        static_event, _, *events = recording.events
    publishers[topics.TF_STATIC].publish(to_ros_message(static_event))
    wait_until_connected(rig, "perception", publishers.values())
    for count in range(1, 6):
        scan_events = events[5 * count - 5 : 5 * count]
        order = np.random.default_rng(count).permutation(5) if count > 1 else range(5)
        for event in (scan_events[index] for index in order):
            is_rear = event.topic == topics.INPUT and event.message.lidar_index
            publishers[REAR_POINTS if is_rear else event.topic].publish(to_ros_message(event))
            rig.spin_for(0.02 if count > 1 else 0.1)
        rig.wait_until(
            lambda count=count: all(len(rig.received_messages[t]) == count for t in result_topics)
        )

    live_results = zip(*(rig.received_messages[topic] for topic in result_topics), strict=True)
    contexts = (context for _, context in pt3.read_recording(bag, config))
    for python, stored, (cloud, detections, pose), context in zip(
        python_results, pt3.read_run(out), live_results, contexts, strict=True
    ):
        points = Cloud.from_message(cloud).points[0]
        assert set(points["lidar"]) == {0, 1}
        assert 0 < (points["label"] == 255).sum() < len(points) / 2
        for ids in (stored.labels.ids, points["label"]):
            np.testing.assert_array_equal(ids, python.labels.ids)
        np.testing.assert_array_equal(stored.labels.ground, python.labels.ground)
        assert [int(d.id) for d in detections.detections] == python.boxes.track.tolist()
        assert stored.boxes.names == python.boxes.names
        np.testing.assert_allclose(stored.boxes.center, python.boxes.center, atol=1e-3)
        for map_from_scan in (stored.fix.transform, get_pose(pose) @ context.base):
            np.testing.assert_allclose(map_from_scan, python.fix.transform, atol=1e-4)
    assert len(python_results[-1].boxes) > 0
    assert context.motion is not None
    assert context.imu is not None
    rig.wait_until(lambda: all(len(rig.received_messages[t]) == 5 for t in topics.AUTOWARE_TOPICS))
    last_messages = (rig.received_messages[topic][-1] for topic in topics.AUTOWARE_TOPICS)
    check_autoware_objects(*last_messages, python.boxes.transformed(python.fix.transform))


def check_autoware_objects(tracked, predicted, boxes):
    """Each message starts with `boxes`, which are in the map frame."""
    assert tracked.header.frame_id == predicted.header.frame_id == "map"
    for row, name in enumerate(boxes.names):
        tracked_object, kinematics = tracked.objects[row], tracked.objects[row].kinematics
        assert int.from_bytes(bytes(tracked_object.object_id.uuid), "big") == boxes.track[row]
        assert tracked_object.classification[0].label == AUTOWARE_LABELS[name]
        pose, linear = (
            kinematics.pose_with_covariance.pose,
            kinematics.twist_with_covariance.twist.linear,
        )
        matrix = parse_pose(pose.position, pose.orientation)
        np.testing.assert_allclose(matrix[:3, 3], boxes.center[row], atol=1e-3)
        velocity = matrix[:3, :3] @ (linear.x, linear.y, linear.z)
        np.testing.assert_allclose(velocity, boxes.velocity[row], atol=0.01)
        start = predicted.objects[row].kinematics.predicted_paths[0].path[0].position
        np.testing.assert_allclose((start.x, start.y, start.z), boxes.center[row], atol=1e-3)


def test_map_and_weights_change_at_run_time(rig, frames, tmp_path):
    points = np.concatenate([transform_points(f.pose, f.scan.xyz) for f in frames[::5]])
    new_from_old = make_yaw_transform(1.0, (100, 50, 0))
    write_pcd(tmp_path / "new.pcd", transform_points(new_from_old, points))
    (tmp_path / "bad.pcd").write_text("not a map")
    rig.start_process("localizer", wait_for_search=True, input_timeout=600.0)
    rig.subscribe(topics.POSE, topics.ODOMETRY, ROSOUT)
    publisher, poses = rig.create_publisher(topics.INPUT), rig.received_messages[topics.POSE]
    odometry = rig.received_messages[topics.ODOMETRY]
    wait_until_connected(rig, "localizer", [publisher])
    client = rig.node.create_client(SetParameters, "/localizer/set_parameters")
    rig.wait_until(client.service_is_ready)

    def process_scan():
        stamp_ns = (1 + len(odometry)) * 10**8
        publisher.publish(make_fresh_cloud_message(frames[3].scan, stamp_ns))
        rig.wait_until(lambda: odometry and get_stamp_ns(odometry[-1]) == stamp_ns)

    def set_parameter(name, value):
        """Returns the result, and the scans that were processed while it was pending."""
        request = SetParameters.Request(
            parameters=[Parameter(name, value=value).to_parameter_msg()]
        )
        future, start_count = client.call_async(request), len(odometry)
        while not future.done():
            process_scan()
        return future.result().results[0], len(odometry) - start_count

    process_scan()
    for name in ("map", "weights"):
        result, _ = set_parameter(name, str(tmp_path / "bad.pcd"))
        assert not result.successful
        assert "bad.pcd" in result.reason
    values = rig.call_service(GetParameters, "/localizer/get_parameters", names=["map"]).values
    assert values[0].string_value == ""
    process_scan()
    rig.wait_until(lambda: len(poses) == len(odometry))
    assert set_parameter("weights", "default")[0].successful

    result, scan_count = set_parameter("map", str(tmp_path / "new.pcd"))
    assert result.successful
    assert scan_count > 1
    expected_pose = new_from_old @ frames[3].pose
    while np.linalg.norm((invert_transform(expected_pose) @ get_pose(poses[-1]))[:3, 3]) > 0.1:
        assert len(odometry) < 1000
        process_scan()
    assert np.linalg.norm((get_pose(odometry[-1]) - get_pose(odometry[0]))[:3, 3]) < 0.05
    assert any("map is unchanged" in log.msg for log in rig.received_messages[ROSOUT])


def test_livox_scan_gives_boxes_in_odom_and_names_the_backend_fallback(rig, frames):
    """The detector runs alone, and another node's odometry lags each scan by one period."""
    prelude = (
        "from pt3_perception.runtime.pipeline import Pipeline\n"
        "from pt3_perception.ops.fallbacks import report_fallback\n"
        "Pipeline.warm_up = lambda _: report_fallback('Triton failed')\n"
    )
    rig.start_process("detector", prelude=prelude, output_frame="odom", input_timeout=600.0)
    rig.subscribe(topics.DETECTIONS, topics.DIAGNOSTICS, ROSOUT)
    publisher, tf_publisher = rig.create_publisher(LIVOX), rig.create_publisher(topics.TF)
    wait_until_connected(rig, "detector", [publisher, tf_publisher])
    detections, odom_from_world = (
        rig.received_messages[topics.DETECTIONS],
        make_yaw_transform(1, (9, 9, 0)),
    )
    for previous, frame in pairwise([frames[1], *frames[1:5]]):
        link = make_tf_link(
            previous.scan.stamp_ns, "odom", "lidar", odom_from_world @ previous.pose
        )
        tf_publisher.publish(make_ros_message(topics.TF.message_type, {"transforms": [link]}))
        rig.spin_for(0.1)
        points = [dict(zip("xyz", row, strict=True)) for row in frame.scan.xyz[::3].tolist()]
        values = {"header": make_header(frame.scan.stamp_ns, "lidar"), "points": points}
        publisher.publish(make_ros_message(LIVOX.message_type, values))
        rig.wait_until(lambda ns=frame.scan.stamp_ns: ns in map(get_stamp_ns, detections))
    assert detections[-1].header.frame_id == "odom"
    centers = [
        (d.bbox.center.position.x, d.bbox.center.position.y) for d in detections[-1].detections
    ]
    true_centers = transform_points(odom_from_world @ frame.pose, frame.boxes.center)[:, :2]
    assert np.median(cdist(centers, true_centers).min(axis=1)) < 0.3  # the lag is 0.6 m
    assert any(log.msg == "Triton failed" for log in rig.received_messages[ROSOUT])
    statuses = [message.status[0] for message in rig.received_messages[topics.DIAGNOSTICS]]
    assert any(s.level == b"\x01" and "Triton failed" in s.message for s in statuses)


def test_two_vehicles_survive_injected_faults(repository_root):
    run_soak = runpy.run_path(str(repository_root / "scripts/fleet_soak.py"))["run_soak"]
    for summary in run_soak(80, 0, "localizer").values():
        assert summary["faults"] >= 6
        # So few scans say nothing of memory, which the full soak measures.
        assert set(summary["failures"]) <= {"memory grows"}
