"""`pt3`, as a user runs it."""

import json
from xml.etree import ElementTree as ET

import numpy as np
import pytest
from support import (
    BASE_FROM_FRONT,
    read_json_lines,
    read_messages,
    transform_scan,
    write_bag,
    write_robot_bag,
)

import pt3_perception as pt3
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    make_yaw_transform,
    transform_points,
)
from pt3_perception.io.clouds.cloud import Cloud, get_stamp_ns, make_header
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.config import read_config
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.trajectories import read_tum

SMALL_SENSOR_OPTIONS = "--sensor.beams", 32, "--sensor.columns", 1000


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_simulate_run_and_eval(run_pt3, tmp_path, segmenter):
    drive, out, map_path = tmp_path / "drive", tmp_path / "out", tmp_path / "map.pcd"
    assert (
        run_pt3("simulate", "--out", drive, "--scans", 15, "--seed", 7, *SMALL_SENSOR_OPTIONS)[0]
        == 0
    )
    status, output = run_pt3("run", drive / "drive.bag2", "--out", out)
    assert status == 0
    assert str(out / "report.html") in output

    scans, clouds = (
        list(pt3.read_scans(drive / "drive.bag2")),
        read_messages(out / "result", topics.POINTS),
    )
    assert [get_stamp_ns(cloud) for cloud in clouds] == [scan.stamp_ns for scan in scans]
    np.testing.assert_array_equal(
        Cloud.from_message(clouds[0]).points["label"][0], segmenter(scans[0]).ids
    )
    ground, obstacles = (
        read_messages(out / "result", t)[4].width for t in (topics.GROUND, topics.OBSTACLES)
    )
    assert ground + obstacles == len(scans[4])
    for topic in (topic for node in topics.TOPICS_BY_NODE.values() for topic in node):
        is_inapplicable = topic in (topics.MAP_PREVIEW, topics.FUSED_ODOMETRY)  # no map, no IMU
        assert is_inapplicable or read_messages(out / "result", topic), topic
    boxes = read_json_lines(out / "boxes.jsonl")[-1]["boxes"]
    assert boxes[0].keys() == {"class", "score", "center", "size", "yaw", "track", "velocity"}
    assert [d.id for d in read_messages(out / "result", topics.DETECTIONS)[-1].detections] == [
        str(b["track"]) for b in boxes
    ]
    assert read_messages(out / "result", topics.ODOMETRY)[-1].twist.twist.linear.x == pytest.approx(
        6, abs=0.5
    )

    truth = "--truth", drive / "poses.tum", drive / "boxes.jsonl"
    assert run_pt3("eval", out, *truth, "--out", tmp_path / "run.json")[0] == 0
    scores = json.loads((tmp_path / "run.json").read_text())
    assert scores["poses"]["compared"] == 15
    assert scores["poses"]["worst drift (m)"] < 0.1
    assert scores["car tracks"]["MOTA"] > 0.6
    assert "mIoU" in run_pt3("eval", drive / "index/simulated.jsonl")[1]
    assert run_pt3("map", drive / "drive.bag2", "--out", map_path)[0] == 0
    assert run_pt3("map", drive / "drive.bag2", "--out", map_path)[0] == 2
    assert (
        "15 with a pose"
        in run_pt3("run", drive / "drive.bag2", "--out", tmp_path / "again", "--map", map_path)[1]
    )


def test_commands_do_not_overwrite_output(run_pt3, tmp_path, frames):
    bag = write_bag(tmp_path / "bag", [frames[0].scan])
    for arguments in (("run", bag), ("demo", "--scans", 2), ("simulate", "--scans", 1)):
        out = tmp_path / arguments[0]
        assert run_pt3(*arguments, "--out", out)[0] == 0
        before = read_files(out)
        status, output = run_pt3(*arguments, "--out", out)
        assert (status, read_files(out)) == (2, before)
        assert "already holds" in output


def test_run_reports_invalid_scans_and_continues(run_pt3, tmp_path, frames, caplog):
    valid_scans = [frame.scan for frame in frames[:3]]
    cloud_without_z = Cloud.from_columns(
        {"x": valid_scans[0].xyz[:, 0], "y": valid_scans[0].xyz[:, 1]}
    ).to_message()
    invalid_inputs = [
        pt3.Scan(np.empty((0, 3))),
        (topics.INPUT, cloud_without_z),
        pt3.Scan(valid_scans[0].xyz * np.nan),
    ]
    bag, out = (
        write_bag(tmp_path / "bag", [valid_scans[0], *invalid_inputs, *valid_scans[1:]]),
        tmp_path / "out",
    )
    status, output = run_pt3("run", bag, "--out", out)
    assert status == 0
    assert "3 of 6 scans used, 3 with a pose" in output
    for cause in ("scan 1: the scan is empty", "no field z", "are valid"):
        assert cause in caplog.text
    is_missing = [line["boxes"] is None for line in read_json_lines(out / "boxes.jsonl")]
    assert is_missing == [0, 1, 1, 1, 0, 0]
    assert len(read_messages(out / "result", topics.DETECTIONS)) == 3
    levels = [
        message.status[0].level for message in read_messages(out / "result", topics.DIAGNOSTICS)
    ]
    assert levels == [0, 2, 2, 2, 0, 0]
    status, output = run_pt3(
        "run", write_bag(tmp_path / "invalid", invalid_inputs), "--out", tmp_path / "none"
    )
    assert status == 2
    assert "no scan" in output


def test_run_rejects_invalid_arguments_without_writing_output(run_pt3, tmp_path, frames):
    bag, out = write_bag(tmp_path / "bag", [frame.scan for frame in frames[:3]]), tmp_path / "out"
    (tmp_path / "notes.md").write_text("hello")
    for arguments, message in {
        (tmp_path / "absent",): "does not exist",
        (tmp_path / "notes.md",): "not a bag",
        (bag, "--topic", "/other"): "one of /points",
        (bag, "--map", tmp_path / "absent.pcd"): "absent.pcd does not exist",
        (bag, "--config", tmp_path / "absent.yaml"): "absent.yaml",
        (bag, "--nonsense"): "nonsense",
    }.items():
        status, output = run_pt3("run", *arguments, "--out", out)
        assert (status, out.exists()) == (2, False)
        assert message in output


def test_run_levels_inverted_sensor_with_static_tf(run_pt3, tmp_path, frames):
    flip = np.diag([1.0, -1, -1, 1])
    static_tf = {
        "transforms": [messages.make_transform_stamped(make_header(0, "base_link"), "lidar", flip)]
    }
    bag = write_bag(
        tmp_path / "bag", [(topics.TF_STATIC, static_tf), transform_scan(frames[0].scan, flip)]
    )
    assert run_pt3("run", bag, "--out", tmp_path / "out")[0] == 0
    (cloud,), (published, *_) = (
        read_messages(tmp_path / "out/result", t) for t in (topics.POINTS, topics.TF)
    )
    assert np.mean(Cloud.from_message(cloud).points["label"][0] == frames[0].labels) > 0.85
    assert [t.child_frame_id for t in published.transforms] == ["base_link", "odom"]


def test_register_prints_transform_and_draws_overlay(run_pt3, tmp_path, frames):
    write_pcd(tmp_path / "a.pcd", transform_points(make_yaw_transform(2), frames[10].scan.xyz))
    write_pcd(tmp_path / "b.pcd", frames[0].scan.xyz)
    svg_path = tmp_path / "overlay.svg"
    status, output = run_pt3("register", tmp_path / "a.pcd", tmp_path / "b.pcd", "--draw", svg_path)
    assert status == 0
    assert "of FLAT's matches agree" in output
    assert [len(path.get("d")) > 10_000 for path in ET.parse(svg_path).getroot()] == [True, True]
    expected = invert_transform(frames[0].pose) @ frames[10].pose @ make_yaw_transform(-2)
    np.testing.assert_allclose(np.loadtxt(output.splitlines()[:4]), expected, atol=0.1)


def test_run_merges_two_lidars_and_survives_loss_of_one(run_pt3, tmp_path, frames):
    bag, out = write_robot_bag(tmp_path / "bag", frames[:14], front_scan_count=8), tmp_path / "out"
    status, output = run_pt3("run", bag, "--out", out)
    assert status == 2
    assert "several cloud topics" in output
    assert "extra_points" in output
    (tmp_path / "two.yaml").write_text("/**:\n  extra_points: [/rear]\n")
    assert run_pt3("run", bag, "--out", out, "--config", tmp_path / "two.yaml")[0] == 0

    clouds = [Cloud.from_message(m) for m in read_messages(out / "result", topics.POINTS)]
    assert {cloud.frame for cloud in clouds} == {"front"}
    assert clouds[3].points.size == len(frames[3].scan)
    assert clouds[-1].stamp_ns == frames[13].scan.stamp_ns
    assert set(clouds[-1].points["lidar"][0]) == {1}
    is_front = frames[3].scan.xyz[:, 0] > 0
    truth = np.r_[frames[3].labels[is_front], frames[3].labels[~is_front]]
    assert np.mean(clouds[3].points["label"][0] == truth) > 0.8
    assert "the first LiDAR is left out" in (out / "summary.json").read_text()

    first, last = (
        frames[i].pose @ make_yaw_transform(0, (0, 0, -1.75)) @ BASE_FROM_FRONT for i in (0, 13)
    )
    poses = read_tum(out / "poses.tum")[1]
    assert (
        compute_pose_distance(
            invert_transform(poses[0]) @ poses[-1], invert_transform(first) @ last
        )[0]
        < 0.1
    )
    published = [
        t for message in read_messages(out / "result", topics.TF) for t in message.transforms
    ]
    links = [(t.header.frame_id, t.child_frame_id) for t in published]
    assert sorted(links) == [("map", "odom")] * len(clouds) + [("odom", "base_link")] * len(clouds)


def test_inspect_prints_properties_faults_and_valid_config(run_pt3, tmp_path, frames):
    scans = [transform_scan(frames[i].scan, np.diag([1.0, -1, -1, 1])) for i in (0, 1, 2, 3, 7, 5)]
    status, output = run_pt3("inspect", write_bag(tmp_path / "bag", scans))
    assert status == 0
    for fragment in (
        "32, by",
        "10.0 Hz",
        "height:         1.7",
        "upside down",
        "go backwards",
        "are missing",
    ):
        assert fragment in output
    (tmp_path / "sensor.yaml").write_text(output)
    assert read_config(tmp_path / "sensor.yaml").segmenter.up == pytest.approx((0, 0, -1), abs=0.05)


def test_inspect_identifies_real_drivers(run_pt3, shared_directory):
    for name, fragments in {
        "ouster_ros1_profile.mcap": ("Ouster", "`t`, in ns"),
        "hesai_pointcloud2.cdr": ("Hesai", "beams:          32", "in s on the stamp's clock"),
        "vlp16_autoware_fields.pcd": ("Autoware", "beams:          15", "not deskewed"),
    }.items():
        output = run_pt3("inspect", shared_directory / "data/files" / name)[1]
        assert all(fragment in output for fragment in fragments), output
