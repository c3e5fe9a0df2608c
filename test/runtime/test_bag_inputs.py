"""A bag's TF and motion topics, `body`, `output_frame`, and Python's access to a run."""

import json
import logging

import numpy as np
import pytest
from support import BASE_FROM_FRONT, make_tf_link, read_messages, write_bag, write_robot_bag

import pt3_perception as pt3
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.core.settings.inputs import FrameSettings, SensorSettings
from pt3_perception.io.clouds.cloud import Cloud, get_stamp_ns, make_header
from pt3_perception.io.recording import open_recording
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.input_topics import MotionTopics
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.io.ros.tf_buffer import parse_pose
from pt3_perception.terrain.leveling import normalize_scan

MOUNTING = make_yaw_transform(0.4, (1, 0, 1.7))


def make_scan(index, frame="lidar"):
    xyz = np.random.default_rng(index).uniform(-20, 20, (300, 3))
    return pt3.Scan(xyz, stamp_ns=(1 + index) * 10**8, frame=frame)


def make_tf_entry(topic_name, stamp_ns, parent, child, pose):
    topic = topics.TF_STATIC if topic_name.endswith("static") else topics.TF
    links = [make_tf_link(stamp_ns, parent, child, pose)]
    return topic._replace(name=topic_name), {"transforms": links}


def make_odometry_entry(topic_name, stamp_ns, frame, x):
    pose = {"pose": messages.make_pose(make_yaw_transform(0, (x, 0, 0)))}
    values = {"header": make_header(stamp_ns, frame), "child_frame_id": "lidar", "pose": pose}
    return topics.WHEEL_ODOMETRY._replace(name=topic_name), values


def make_cloud_entry(topic_name, scan):
    return topics.INPUT._replace(name=topic_name), Cloud.from_scan(scan).to_message()


def test_static_tf_of_the_own_namespace_applies_even_if_recorded_late(tmp_path):
    entries = [make_cloud_entry(f"/{name}/points", make_scan(0)) for name in "ab"]
    entries += [make_cloud_entry("/b/points", make_scan(index)) for index in range(1, 9)]
    entries += [
        make_tf_entry("/b/tf_static", 0, "base_link", "lidar", MOUNTING),
        make_tf_entry("/a/tf_static", 0, "base_link", "lidar", np.eye(4)),
    ]
    pairs = list(pt3.read_recording(write_bag(tmp_path / "bag", entries), topic="/b/points"))
    np.testing.assert_allclose([context.base for _, context in pairs], [MOUNTING] * 9, atol=1e-9)


@pytest.mark.parametrize(
    ("names", "requested", "expected"),
    [
        (["/ekf/odometry", "/wheel/odometry"], MotionTopics(), "/wheel/odometry"),
        (["/a/odom", "/b/odom"], MotionTopics(), "/b/odom"),
        (["/a/odom"], MotionTopics(), None),
        (["/ground_truth/odom"], MotionTopics(), None),
        (["/reference"], MotionTopics(truth={"/reference"}), None),
        (["/odom", "/other"], MotionTopics(odom="other"), "/other"),
        (["/odom"], MotionTopics(odom="none"), None),
    ],
)
def test_odometry_topic_is_selected_and_logged(tmp_path, caplog, names, requested, expected):
    entries = [make_cloud_entry(f"/{name}/points", make_scan(0)) for name in "ab"]
    bag = write_bag(
        tmp_path / "bag", entries + [make_odometry_entry(n, 1, "odom", 0) for n in names]
    )
    with (
        caplog.at_level(logging.INFO, "pt3_perception"),
        open_recording(bag, "/b/points", motion_topics=requested) as recording,
    ):
        assert recording.motion_topics == ((expected,) if expected else ())
    assert f"wheel odometry: {expected or 'none'}" in caplog.text or requested.truth


@pytest.mark.parametrize(
    ("requested", "message"),
    [
        (MotionTopics(imu="/absent"), "no messages for --imu on /absent"),
        (MotionTopics(odom="/odom", truth={"/odom"}), "ground truth"),
    ],
)
def test_invalid_motion_topic_is_rejected(tmp_path, requested, message):
    bag = write_bag(tmp_path / "bag", [make_scan(0), make_odometry_entry("/odom", 1, "odom", 0)])
    with (
        pytest.raises(pt3.InputError, match=message),
        open_recording(bag, None, FrameSettings(), requested),
    ):
        pass


@pytest.mark.parametrize(
    ("requested", "has_motion"),
    [
        (MotionTopics(), True),
        (MotionTopics(truth={"/odom"}), False),
        (MotionTopics(odom="none"), False),
    ],
)
def test_truth_does_not_return_as_tf(tmp_path, requested, has_motion):
    entries, buffer = [], MotionBuffer()
    for index, scan in enumerate(map(make_scan, range(2))):
        pose = make_yaw_transform(0, (index, 0, 0))
        entries += [make_tf_entry("/tf", scan.stamp_ns, "odom", "lidar", pose), scan]
        entries.append(make_odometry_entry("/odom", scan.stamp_ns, "odom", index))
    with open_recording(write_bag(tmp_path / "bag", entries), motion_topics=requested) as recording:
        assert len(list(recording.iterate_clouds(buffer))) == 2
    assert (buffer.lookup_motion("lidar", "odom", 10**8, 2 * 10**8) is not None) == has_motion


def test_settings_that_need_topics_are_rejected_for_files(tmp_path):
    np.save(tmp_path / "0.npy", make_scan(0).xyz)
    with pytest.raises(pt3.InputError, match="extra_points requires a bag"):
        next(pt3.read_recording(tmp_path, {"/**": {"extra_points": ["/rear"]}}))


def test_body_box_follows_its_frame(tmp_path, frames):
    trailer = np.random.default_rng(0).uniform((-8, -1.2, 0.5), (-1, 1.2, 3), (500, 3))
    entries, point_counts = [make_tf_entry("/tf_static", 0, "base_link", "lidar", MOUNTING)], []
    for degrees, frame in zip((0, 35, 70), frames[1:], strict=False):
        hitch, stamp_ns = make_yaw_transform(np.radians(degrees), (-1, 0, 0)), frame.scan.stamp_ns
        scene = frame.scan.xyz[np.linalg.norm(frame.scan.xyz, axis=1) > 12]
        xyz = np.vstack([scene, transform_points(invert_transform(MOUNTING) @ hitch, trailer)])
        entries += [
            pt3.Scan(xyz, stamp_ns=stamp_ns),
            make_tf_entry("/tf", stamp_ns, "base_link", "trailer", hitch),
        ]
        point_counts.append(len(scene))
    body = [[-1, -1, 0, 3, 1, 2], {"frame": "trailer", "box": [-8.1, -1.3, 0, -0.9, 1.3, 3.1]}]
    bag = write_bag(tmp_path / "bag", entries, period_ns=5 * 10**7)
    pairs = pt3.read_recording(bag, {"/**": {"body": body}})
    settings = SensorSettings(body=body)
    assert [len(normalize_scan(scan, settings, c).points) for scan, c in pairs] == point_counts


@pytest.mark.parametrize(
    "body",
    [
        [{"box": [0, 0, 0, 1, 2, 3], "frame": "mast"}],
        [{"min": [0, 0, 0], "max": [1, 2, 3], "frame": "/mast"}],
        ["{box: [0, 0, 0, 1, 2, 3], frame: mast}"],
        '[{"box": [0, 0, 0, 1, 2, 3], "frame": "mast"}]',
    ],
)
def test_body_forms_are_equivalent(body):
    (box,) = SensorSettings(body=body).body_boxes
    assert (box.box, box.frame) == ((0, 0, 0, 1, 2, 3), "mast")


@pytest.mark.parametrize("output_frame", ["base_link", "odom", "map"])
def test_boxes_are_in_the_output_frame(run_pt3, tmp_path, frames, output_frame):
    """The result bag's own TF leads from the scan's frame to the boxes, which Python also gives."""
    bag, out = write_robot_bag(tmp_path / "bag", frames[:3]), tmp_path / "out"
    config = {"/**": {"extra_points": ["/rear"]}, "segmenter": False}
    scan_pipeline = pt3.Pipeline.load(config)
    config["/**"]["output_frame"] = output_frame
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert run_pt3("run", bag, "--out", out, "--config", tmp_path / "config.yaml")[0] == 0
    buffer, pipeline = MotionBuffer(), pt3.Pipeline.load(config)
    for topic in (topics.TF_STATIC, topics.TF):
        for message in read_messages(out / "result", topic):
            buffer.add_message(topic, message)
    np.testing.assert_allclose(
        buffer.tf.lookup("base_link", "front", 0, 0), BASE_FROM_FRONT, atol=1e-9
    )
    for pair in pt3.read_recording(bag, config):
        scan_boxes, python_boxes = scan_pipeline(*pair).boxes, pipeline(*pair).boxes
    message, stored = (
        read_messages(out / "result", topics.DETECTIONS)[-1],
        list(pt3.read_run(out))[-1],
    )
    assert message.header.frame_id == stored.boxes_frame == output_frame
    assert len(scan_boxes) > 0
    expected = scan_boxes.transformed(
        buffer.tf.lookup(output_frame, "front", get_stamp_ns(message), 0)
    )
    centers = [
        parse_pose(d.bbox.center.position, d.bbox.center.orientation)[:3, 3]
        for d in message.detections
    ]
    for actual in (centers, python_boxes.center, stored.boxes.center):
        np.testing.assert_allclose(actual, expected.center, atol=0.1)
    np.testing.assert_allclose(stored.boxes.velocity, python_boxes.velocity, atol=0.01)


def test_boxes_in_an_unknown_frame_are_withheld(frames):
    result = pt3.Pipeline.load({"/**": {"output_frame": "map"}, "localizer": False})(frames[0].scan)
    assert result.boxes is None
    assert "output_frame map" in result.problems["detector"]


def test_record_time_continues_across_clock_jumps(run_pt3, tmp_path, frames):
    starts_ns = [2 * 10**18, 10**9, 2 * 10**18, 10**9]
    stamps_ns = [start_ns + index * 10**8 for start_ns in starts_ns for index in range(2)]
    scans = [
        pt3.Scan(f.scan.xyz[::7], stamp_ns=ns) for f, ns in zip(frames, stamps_ns, strict=False)
    ]
    bag, out = write_bag(tmp_path / "bag", scans), tmp_path / "out"
    (tmp_path / "config.yaml").write_text("{detector: false, localizer: false}")
    assert run_pt3("run", bag, "--out", out, "--config", tmp_path / "config.yaml")[0] == 0
    assert list(map(get_stamp_ns, read_messages(out / "result", topics.POINTS))) == stamps_ns
    record_times_ns = list(map(get_stamp_ns, read_messages(out / "result", topics.DIAGNOSTICS)))
    assert np.diff(record_times_ns).tolist() == [10**8] * 7


def test_frozen_and_future_scans_do_not_corrupt_a_run(run_pt3, tmp_path, frames):
    stamps_ns = [10**18 + index * 10**8 for index in range(12)]
    scans = [
        pt3.Scan(f.scan.xyz[::3], stamp_ns=ns) for f, ns in zip(frames, stamps_ns[:6], strict=False)
    ]
    scans[3] = pt3.Scan(scans[3].xyz, stamp_ns=2 * 10**18)
    bag, out = write_bag(tmp_path / "bag", scans + scans[-1:] * 6), tmp_path / "out"
    (tmp_path / "config.yaml").write_text("{segmenter: false, detector: false}")
    assert (
        "5 of 12 scans used"
        in run_pt3("run", bag, "--out", out, "--config", tmp_path / "config.yaml")[1]
    )
    states = [result.fix and result.fix.state for result in pt3.read_run(out)]
    assert states == ["tracking"] * 3 + [None] + ["tracking"] * 2 + [None] * 6
    assert [message.data for message in read_messages(out / "result", topics.STATE)] == [
        "tracking",
        "lost",
    ]
    diagnostics = read_messages(out / "result", topics.DIAGNOSTICS)
    assert list(map(get_stamp_ns, diagnostics)) == stamps_ns
    assert "frozen" in diagnostics[-1].status[0].message
