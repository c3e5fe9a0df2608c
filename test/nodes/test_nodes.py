"""The nodes, with real rclpy over DDS."""

import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy", reason="rclpy is not installed; it has no build for Python 3.15")

from lifecycle_msgs.msg import State, Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import DescribeParameters, SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from ros_rig import make_cloud_message, make_fresh_cloud_message, open_rig
from std_srvs.srv import Trigger
from support import read_map, read_messages, transform_scan, write_bag, write_robot_bag

import pt3_perception as pt3
from pt3_perception.core.poses import compute_pose_distance, make_yaw_transform, transform_points
from pt3_perception.io.clouds.cloud import Cloud, get_stamp_ns, make_header
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.tf_buffer import TransformBuffer, parse_pose
from pt3_perception.nodes.ros_messages import make_ros_message

PER_SCAN_TOPICS = (
    topics.POINTS,
    topics.DETECTIONS,
    topics.VELOCITIES,
    topics.TF,
    topics.POSE,
    topics.ODOMETRY,
)


@pytest.fixture
def rig(tmp_path):
    with open_rig(tmp_path) as rig:
        yield rig


@pytest.fixture(params=["three processes, simulated", "one process, real"])
def executables_and_bag(request, tmp_path, frames):
    """The executables, and a bag."""
    if "real" in request.param:
        scans = pt3.read_scans(request.getfixturevalue("real_data_directory") / "drive.bag2")
        return ["perception"], write_bag(tmp_path / "bag", islice(scans, 40))
    scans = [frame.scan for frame in frames]
    return list(topics.TOPICS_BY_NODE), write_bag(tmp_path / "bag", scans)


def connect_cloud_publisher(rig, subscriber_count, profile=None, topic=topics.INPUT):
    """Return a publisher, once every process is ready and has subscribed."""
    publisher = rig.create_publisher(topic, profile)
    rig.wait_until(lambda: publisher.get_subscription_count() == subscriber_count)
    rig.wait_until(lambda: all("ready" in rig.read_log(name) for name in rig.processes))
    rig.spin_for()
    return publisher


def get_statuses(rig):
    diagnostics = rig.received_messages[topics.DIAGNOSTICS]
    return [status for message in diagnostics for status in message.status]


def count_nodes_with_error(rig, text):
    errors = [status for status in get_statuses(rig) if status.level == b"\x02"]
    return len({status.name for status in errors if text in status.message})


def is_active(rig, node_name):
    response = rig.call_service(GetState, f"/{node_name}/get_state")
    return response.current_state.id == State.PRIMARY_STATE_ACTIVE


def test_nodes_publish_the_same_messages_as_replay(rig, executables_and_bag, run_pt3, tmp_path):
    executables, bag = executables_and_bag
    assert run_pt3("run", bag, "--out", tmp_path / "out")[0] == 0
    for name in executables:
        rig.start_process(name, input_timeout=600.0)
    rig.subscribe(
        *PER_SCAN_TOPICS, topics.MARKERS, topics.CLASSES, topics.STATE, topics.PATH, topics.MAP
    )
    publisher = connect_cloud_publisher(rig, len(executables))
    for count, scan in enumerate(pt3.read_scans(bag), 1):
        publisher.publish(make_cloud_message(scan))
        rig.wait_until(
            lambda count=count: all(
                len(rig.received_messages[topic]) == count for topic in PER_SCAN_TOPICS
            )
        )

    def pair_messages(topic):
        for live, offline in zip(
            rig.received_messages[topic], read_messages(tmp_path / "out/result", topic), strict=True
        ):
            assert topic == topics.TF or get_stamp_ns(live) == get_stamp_ns(offline)
            yield live, offline

    for live, offline in pair_messages(topics.POINTS):
        assert live.header.frame_id == offline.header.frame_id
        np.testing.assert_array_equal(
            *(Cloud.from_message(m).points["label"] for m in (live, offline))
        )
    assert (
        rig.received_messages[topics.DETECTIONS][-1].detections[0].results[0].pose.covariance[0] > 0
    )
    for live, offline in pair_messages(topics.DETECTIONS):
        for actual, expected in zip(live.detections, offline.detections, strict=True):
            assert (actual.id, actual.results[0].hypothesis.class_id) == (
                expected.id,
                expected.results[0].hypothesis.class_id,
            )
            np.testing.assert_allclose(
                *(
                    parse_pose(d.bbox.center.position, d.bbox.center.orientation)
                    for d in (actual, expected)
                ),
                atol=1e-4,
            )
            assert actual.bbox.size.x == pytest.approx(expected.bbox.size.x, abs=1e-4)
    for live, offline in pair_messages(topics.VELOCITIES):
        np.testing.assert_allclose(
            *([t.linear.x for t in m.twist] for m in (live, offline)), atol=0.05
        )
    for live, offline in pair_messages(topics.TF):
        assert [t.header.frame_id for t in live.transforms] == ["odom", "map"]
        for transform_pair in zip(live.transforms, offline.transforms, strict=True):
            np.testing.assert_allclose(
                *(
                    parse_pose(t.transform.translation, t.transform.rotation)
                    for t in transform_pair
                ),
                atol=1e-6,
            )
    assert rig.received_messages[topics.CLASSES][0].class_map[0].class_name == "road"
    assert rig.received_messages[topics.STATE][-1].data == "tracking"
    assert len(rig.received_messages[topics.PATH][-1].poses) > 3
    assert rig.received_messages[topics.MAP][-1].width > 1000
    assert len(rig.received_messages[topics.MARKERS][-1].markers) > 2
    assert rig.stop_processes() == [0] * len(executables)
    assert not any("Traceback" in rig.read_log(name) for name in executables)
    shutil.rmtree(tmp_path / "out")


def test_nodes_report_invalid_clouds_and_continue(rig, frames):
    rig.start_process("perception")
    rig.subscribe(*PER_SCAN_TOPICS, topics.DIAGNOSTICS)
    publisher, scan = connect_cloud_publisher(rig, 1), frames[0].scan
    without_z, truncated = make_cloud_message(scan), make_cloud_message(scan)
    without_z.fields[2].name, truncated.data = "w", truncated.data[:100]
    messages_by_error = {
        "empty": make_cloud_message(pt3.Scan(np.empty((0, 3)))),
        "are valid": make_cloud_message(pt3.Scan(scan.xyz * np.nan)),
        "no field z": without_z,
        "holds only 100 bytes": truncated,
    }
    for error, message in messages_by_error.items():
        publisher.publish(message)
        rig.wait_until(lambda error=error: count_nodes_with_error(rig, error) == 3)
    assert not any(rig.received_messages[topic] for topic in PER_SCAN_TOPICS)
    assert "empty" in rig.read_log("perception")

    xyz = scan.xyz.copy()
    xyz[::10] = np.nan
    publisher.publish(make_cloud_message(pt3.Scan(xyz, scan.intensity)))
    rig.wait_until(lambda: all(rig.received_messages[topic] for topic in PER_SCAN_TOPICS))
    labels = Cloud.from_message(rig.received_messages[topics.POINTS][0]).points["label"][0]
    np.testing.assert_array_equal(labels == 255, np.isnan(xyz[:, 0]))
    assert len(read_map(Path(rig.call_service(Trigger, "/localizer/save_map").message))) > 3000

    # A bag that loops, a frame change and a driver restart. The second stamp confirms each jump.
    for index, (seconds, frame) in enumerate(((9, "a"), (1, "a"), (70, "b"), (3, "b"))):
        if index == 2:
            rig.node.destroy_publisher(publisher)
            publisher = connect_cloud_publisher(rig, 1)
        stamps_ns = seconds * 10**9, seconds * 10**9 + 10**8
        for stamp_ns in stamps_ns:
            publisher.publish(make_fresh_cloud_message(pt3.Scan(scan.xyz, frame=frame), stamp_ns))
        detections = rig.received_messages[topics.DETECTIONS]
        rig.wait_until(lambda: get_stamp_ns(detections[-1]) == stamps_ns[1])  # noqa: B023
    assert "Traceback" not in rig.read_log("perception")


def test_node_warns_without_publisher_and_receives_best_effort_clouds(rig, frames):
    rig.start_process("detector")
    rig.subscribe(topics.DETECTIONS)
    rig.wait_until(lambda: "nothing publishes /points" in rig.read_log("detector"))
    publisher = connect_cloud_publisher(rig, 1, qos_profile_sensor_data)
    small_cloud = make_cloud_message(pt3.Scan(frames[0].scan.xyz[::7]))
    rig.wait_until(
        lambda: publisher.publish(small_cloud) or rig.received_messages[topics.DETECTIONS]
    )


def test_overloaded_nodes_drop_scans_and_exit_cleanly_on_sigint(rig, frames):
    rig.start_process("perception")
    rig.subscribe(topics.DIAGNOSTICS)
    publisher, diagnostics = (
        connect_cloud_publisher(rig, 1),
        rig.received_messages[topics.DIAGNOSTICS],
    )
    diagnostics.clear()
    rig.wait_until(
        lambda: publisher.publish(make_fresh_cloud_message(frames[0].scan)) or len(diagnostics) > 15
    )
    values = {pair.key: pair.value for pair in get_statuses(rig)[-1].values}
    assert int(values["dropped scans"]) > 0
    assert rig.stop_processes() == [0]
    assert "Traceback" not in rig.read_log("perception")


def test_localizer_relocalizes_and_defers_to_late_external_odometry(rig, frames, tmp_path):
    write_pcd(
        tmp_path / "prior.pcd",
        np.concatenate([transform_points(f.pose, f.scan.xyz) for f in frames[::5]]),
    )
    rig.start_process("localizer", map=tmp_path / "prior.pcd", wait_for_search=True)
    rig.subscribe(topics.TF, topics.POSE, topics.ODOMETRY)
    base_from_lidar = make_yaw_transform(2.0, (1, 0, 1.7))
    tf_publisher = rig.create_publisher(topics.TF)
    static_message = {
        "transforms": [
            messages.make_transform_stamped(make_header(0, "base_link"), "lidar", base_from_lidar)
        ]
    }
    rig.create_publisher(topics.TF_STATIC).publish(
        make_ros_message(topics.TF.message_type, static_message)
    )
    publisher = connect_cloud_publisher(rig, 1)
    for count, frame in enumerate(frames[6:9], 1):
        stamp_ns, has_external_odometry = frame.scan.stamp_ns, count == 3
        if has_external_odometry:
            wheel_transform = messages.make_transform_stamped(
                make_header(stamp_ns, "odom"), "base_link", make_yaw_transform(1, (9, 9, 0))
            )
            tf_publisher.publish(
                make_ros_message(topics.TF.message_type, {"transforms": [wheel_transform]})
            )
            assert rig.call_service(Trigger, "/localizer/relocalize").success
            rig.spin_for(0.5)
        publisher.publish(make_cloud_message(transform_scan(frame.scan, make_yaw_transform(-2.0))))
        rig.wait_until(lambda count=count: len(rig.received_messages[topics.POSE]) == count)
        rig.spin_for(0.3)
        tf_buffer = TransformBuffer()
        for stamped in (
            t
            for message in rig.received_messages[topics.TF][-1 - has_external_odometry :]
            for t in message.transforms
        ):
            tf_buffer.add_message(stamped, static=False)
        assert len(rig.received_messages[topics.TF][-1].transforms) == 2 - has_external_odometry
        map_from_base = tf_buffer.lookup("map", "base_link", stamp_ns, 0.2)
        expected_pose = frame.pose @ make_yaw_transform(2.0)
        assert compute_pose_distance(map_from_base @ base_from_lidar, expected_pose)[0] < 0.1
    frame_ids = [message.header.frame_id for message in rig.received_messages[topics.ODOMETRY]]
    assert frame_ids == ["odom", "odom", "odom_lidar"]
    assert not rig.call_service(Trigger, "/localizer/save_map").success


def test_player_omits_recorded_map_transforms(rig, frames, tmp_path):
    bag = write_robot_bag(tmp_path / "bag", frames[:6])
    extra_parameters = {"extra_points": "[/rear]"}
    rig.subscribe(*PER_SCAN_TOPICS, topics.WHEEL_ODOMETRY, topics.IMU)
    player = rig.start_process("player", bag=bag, rate=0.2, **extra_parameters)
    rig.start_process("perception", use_sim_time=True, **extra_parameters)
    last_ns = frames[5].scan.stamp_ns
    rig.wait_until(
        lambda: (
            player.poll() == 0 and last_ns in map(get_stamp_ns, rig.received_messages[topics.POSE])
        )
    )
    assert rig.received_messages[topics.WHEEL_ODOMETRY] and rig.received_messages[topics.IMU]
    last_cloud = Cloud.from_message(rig.received_messages[topics.POINTS][-1])
    assert set(last_cloud.points["lidar"][0]) == {0, 1}
    transforms = [t for message in rig.received_messages[topics.TF] for t in message.transforms]
    assert {(t.header.frame_id, t.child_frame_id) for t in transforms} == {
        ("map", "odom"),
        ("odom", "base_link"),
    }
    assert max(abs(t.transform.translation.x) for t in transforms) < 400
    position = rig.received_messages[topics.POSE][-1].pose.pose.position
    assert np.hypot(position.x, position.y) == pytest.approx(2, abs=0.3)


def test_nodes_list_cloud_topics_or_select_the_only_one(rig, frames):
    rig.start_process("perception", "-r", "__ns:=/robot")
    front, rear = (topics.INPUT._replace(name=name) for name in ("/front", "/rear"))
    publisher, rear_publisher = rig.create_publisher(front), rig.create_publisher(rear)
    rig.wait_until(lambda: "one of /front, /rear" in rig.read_log("perception"))
    rig.node.destroy_publisher(rear_publisher)
    output_topics = [
        topic._replace(name=f"/robot{topic.name}") for topic in (topics.POINTS, topics.LEGEND)
    ]
    rig.subscribe(*output_topics, topics.DIAGNOSTICS)
    rig.wait_until(publisher.get_subscription_count)
    xyz = frames[0].scan.xyz[::4]
    for index in (n for n in range(60) if n % 5 in (0, 1, 3)):
        publisher.publish(make_fresh_cloud_message(pt3.Scan(xyz), (1 + index) * 10**8))
        rig.spin_for(0.05)
    rig.wait_until(
        lambda: (
            all(rig.received_messages[topic] for topic in output_topics)
            and "lost in transport" in rig.read_log("perception")
        )
    )
    assert rig.received_messages[output_topics[1]][0].markers[0].text == "road"
    statuses = [status for status in get_statuses(rig) if status.name == "/robot/localizer"]
    expected_keys = {
        "rate (Hz)",
        "latency (ms)",
        "localizer (ms)",
        "dropped scans",
        "device",
        "state",
    }
    assert any(expected_keys <= {value.key for value in status.values} for status in statuses)

    rig.node.create_timer(0.1, lambda: publisher.publish(make_fresh_cloud_message(frames[0].scan)))
    command = sys.executable, "-m", "pt3_perception", "inspect", "/front", "--scans", "3"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        rig.wait_until(lambda: process.poll() is not None)
        assert "beams:          32" in process.stdout.read()


def test_lifecycle_transitions_and_dynamic_parameters(rig, frames):
    rig.start_process("perception", "-p", "detector:autostart:=false")
    rig.subscribe(topics.DETECTIONS, topics.POSE)
    publisher = connect_cloud_publisher(rig, 1)

    def process_scan(index):
        count = len(rig.received_messages[topics.POSE])
        publisher.publish(make_cloud_message(frames[index].scan))
        rig.wait_until(lambda: len(rig.received_messages[topics.POSE]) > count)

    def set_parameter(name, value):
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return rig.call_service(
            SetParameters, "/detector/set_parameters", parameters=parameters
        ).results[0]

    assert is_active(rig, "segmenter")
    for transition in (Transition(id=Transition.TRANSITION_ACTIVATE), Transition(label="activate")):
        assert not rig.call_service(
            ChangeState, "/segmenter/change_state", transition=transition
        ).success
    assert is_active(rig, "segmenter")
    assert "Traceback" not in rig.read_log("perception")
    process_scan(0)
    for transition_id in (Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_ACTIVATE):
        assert rig.call_service(
            ChangeState, "/detector/change_state", transition=Transition(id=transition_id)
        ).success
    assert set_parameter("start_score", 0.6).successful
    process_scan(1)
    rig.wait_until(lambda: rig.received_messages[topics.DETECTIONS])
    stamps_ns = list(map(get_stamp_ns, rig.received_messages[topics.DETECTIONS]))
    assert stamps_ns == [frames[1].scan.stamp_ns]
    assert rig.received_messages[topics.DETECTIONS][0].detections
    assert not any(
        set_parameter(*pair).successful
        for pair in (("min_score", 2.0), ("up", "x"), ("weights", "x"))
    )
    assert set_parameter("min_score", 1).successful
    for index in range(2, 12):
        process_scan(index)
    rig.wait_until(lambda: not rig.received_messages[topics.DETECTIONS][-1].detections)
    (descriptor,) = rig.call_service(
        DescribeParameters, "/detector/describe_parameters", names=["min_score"]
    ).descriptors
    assert descriptor.description and descriptor.floating_point_range[0].to_value == 1


def test_initial_pose_on_the_preview_resolves_an_ambiguous_map(rig, frames, tmp_path):
    points = np.concatenate([transform_points(f.pose, f.scan.xyz) for f in frames[::5]])
    offset = (0, 400, 0)
    write_pcd(tmp_path / "duplicated.pcd", np.vstack([points, points + offset]))
    rig.start_process("localizer", map=tmp_path / "duplicated.pcd")
    rig.subscribe(topics.POSE, topics.MAP_PREVIEW, topics.MAP, topics.ODOMETRY)
    initial_pose_publisher = rig.create_publisher(topics.POSE._replace(name="/initialpose"))
    publisher = connect_cloud_publisher(rig, 1)
    rig.node.create_timer(0.2, lambda: publisher.publish(make_fresh_cloud_message(frames[3].scan)))
    rig.wait_until(
        lambda: (
            "fits 2 places" in rig.read_log("localizer")
            and rig.received_messages[topics.MAP_PREVIEW]
        )
    )
    assert not rig.received_messages[topics.POSE]
    map_cloud, preview = (
        Cloud.from_message(rig.received_messages[topic][0])
        for topic in (topics.MAP, topics.MAP_PREVIEW)
    )
    assert preview.frame == "odom"
    assert (map_cloud.stamp_ns, preview.stamp_ns) == (0, 0)
    expected_pose = make_yaw_transform(0, offset) @ frames[3].pose
    initial_pose = (
        make_yaw_transform(
            0, (preview.scan.xyz[0] - map_cloud.scan.xyz[0] + (3, -2, 0)) * (1, 1, 0)
        )
        @ expected_pose
    )
    initial_pose_publisher.publish(
        make_ros_message(
            topics.POSE.message_type,
            {"header": make_header(0, "odom"), "pose": {"pose": messages.make_pose(initial_pose)}},
        )
    )
    rig.wait_until(
        lambda: (
            rig.received_messages[topics.POSE]
            and not rig.received_messages[topics.MAP_PREVIEW][-1].width
        )
    )
    actual_pose = rig.received_messages[topics.POSE][0].pose.pose
    assert (
        compute_pose_distance(
            parse_pose(actual_pose.position, actual_pose.orientation), expected_pose
        )[0]
        < 0.1
    )


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("localizer", {"map": "absent.pcd"}, "absent.pcd does not exist"),
        ("detector", {"min_scor": 0.5}, "did you mean min_score"),
        ("perception", {"min_score": 7}, "less than or equal to 1"),
        ("player", {"bag": "absent"}, "absent does not exist"),
    ],
)
def test_invalid_parameter_exits_with_an_error_message(rig, name, parameters, message):
    assert rig.start_process(name, **parameters).wait(120) == 2
    assert message in rig.read_log(name)
    assert "Traceback" not in rig.read_log(name)
