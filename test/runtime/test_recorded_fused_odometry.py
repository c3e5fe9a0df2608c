"""The fused odometry that `pt3 run` records, against a simulated trajectory."""

import json

import numpy as np
import pytest
from odometry_scenes import (
    START_NS,
    Rig,
    compute_fused_errors,
    drive_along_x,
    make_robot_messages,
    swing_by_hand,
)
from support import read_messages, write_bag

from pt3_perception.io.clouds.cloud import get_stamp_ns
from pt3_perception.io.ros import topics

VEHICLE = Rig(drive_along_x(lambda t: 6 * t - t**2, 0.2), is_spinning=True)


@pytest.fixture
def record_run(run_pt3, tmp_path):
    """A function from a bag's entries to a function that reads a topic of the run's result."""

    def record(entries):
        config, out = tmp_path / "config.yaml", tmp_path / "out"
        config.write_text(json.dumps({"segmenter": False, "detector": False}))
        bag = write_bag(tmp_path / "bag", entries, period_ns=4 * 10**6)
        assert run_pt3("run", bag, "--out", out, "--config", config)[0] == 0
        return lambda topic: read_messages(out / "result", topic)

    return record


@pytest.mark.parametrize(
    ("rig", "inputs", "period_ms"),
    [
        (Rig(swing_by_hand, is_spinning=True), {}, 5),
        (VEHICLE, {"has_wheels": True, "has_accelerometer": False}, 5),
        (VEHICLE, {"has_wheels": True, "has_imu": False}, 20),
    ],
    ids=["imu", "gyro_and_wheels", "wheels"],
)
def test_fused_odometry_is_accurate_and_smooth_between_scans(record_run, rig, inputs, period_ms):
    read_topic = record_run(make_robot_messages(rig, 16, **inputs))
    fused = read_topic(topics.FUSED_ODOMETRY)
    stamps_ms = [(get_stamp_ns(message) - START_NS) // 10**6 for message in fused]
    assert stamps_ms == list(range(stamps_ms[0], 1600, period_ms))
    assert stamps_ms[0] < 200
    assert {(m.header.frame_id, m.child_frame_id) for m in fused} == {("odom", "base_link")}
    settled = fused[len(fused) // 3 :]  # after gravity is known
    errors, velocity_errors = compute_fused_errors(rig, settled, read_topic(topics.ODOMETRY)[8])
    assert np.linalg.norm(errors, axis=1).max() < 0.05
    assert np.linalg.norm(np.diff(errors, axis=0), axis=1).max() < 3e-4 * period_ms + 1e-3
    assert np.linalg.norm(velocity_errors, axis=1).max() < 0.25

    links = [link for message in read_topic(topics.TF) for link in message.transforms]
    links = [link for link in links if link.child_frame_id == "base_link"][2:]
    assert list(map(get_stamp_ns, links)) == list(map(get_stamp_ns, fused))
    assert links[-1].transform.translation.x == fused[-1].pose.pose.position.x


def test_fused_odometry_ignores_reset_of_wheels(record_run):
    entries = make_robot_messages(VEHICLE, 8, has_imu=False, has_wheels=True)
    for _, message in [entry for entry in entries if entry[0] == topics.WHEEL_ODOMETRY][23:]:
        message["pose"]["pose"]["position"]["x"] -= 40
    read_topic = record_run(entries)
    fused, reference = read_topic(topics.FUSED_ODOMETRY), read_topic(topics.ODOMETRY)[3]
    assert np.abs(compute_fused_errors(VEHICLE, fused, reference)[0]).max() < 0.05


def test_fused_odometry_stops_at_max_uncertainty_without_scans(record_run):
    rig = Rig(drive_along_x(lambda t: t))
    entries = make_robot_messages(rig, 26, has_accelerometer=False)
    scan_rows = [row for row, (topic, _) in enumerate(entries) if topic == topics.INPUT]
    entries = [entry for row, entry in enumerate(entries) if row not in scan_rows[4:-1]]
    fused = record_run(entries)(topics.FUSED_ODOMETRY)
    stds = np.sqrt([message.pose.covariance[0] for message in fused])
    assert 1.9 < stds[-1] < 2.01
    assert (np.diff(stds[-200:]) > 0).all()
    assert get_stamp_ns(fused[-1]) - START_NS < 2 * 10**9
