"""Builders and readers that several test modules share."""

import json
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np

import pt3_perception as pt3
from pt3_perception.core.poses import (
    invert_transform,
    make_yaw_transform,
    to_rotation_vector,
    transform_points,
)
from pt3_perception.io.bags.reader import decode_record, open_bag
from pt3_perception.io.bags.writer import BagWriter
from pt3_perception.io.clouds.cloud import Cloud, make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.localization.maps.map_files import find_map_files, read_map_chunks


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def transform_scan(scan, pose):
    return pt3.Scan(transform_points(pose, scan.xyz), scan.intensity, scan.stamp_ns, scan.frame)


def write_bag(path, entries, period_ns=10**8):
    """Write `entries`, each a scan or (topic, message dictionary), `period_ns` apart."""
    with closing(BagWriter(path)) as bag:
        for index, entry in enumerate(entries):
            if isinstance(entry, pt3.Scan):
                entry = topics.INPUT, Cloud.from_scan(entry).to_message()
            bag.write(entry[0], 10**18 + index * period_ns, entry[1])
    return path


def read_messages(path, topic):
    with open_bag(path) as bag:
        return list(map(decode_record, bag.read_records([topic.name])))


def make_corridor_scan(stamp_ns=0, seed=0):
    """Return a floor between two long, featureless walls: degenerate along x."""
    rng = np.random.default_rng(seed)
    xyz = rng.uniform((-60, -4, -1.7), (60, 4, 2), (60_000, 3))
    xyz[:20_000, 2] = -1.7
    xyz[20_000:, 1] = rng.choice([-4, 4], 40_000)
    return pt3.Scan(xyz + rng.normal(0, 0.01, xyz.shape), stamp_ns=stamp_ns)


def read_map(path):
    return np.concatenate(list(read_map_chunks(find_map_files(path))))


BASE_FROM_FRONT = make_yaw_transform(0.3, (1, 0, 1.75))
BASE_FROM_REAR = make_yaw_transform(3.0, (-1, 0, 1.75))
REAR_POINTS = topics.INPUT._replace(name="/rear")


def make_tf_link(stamp_ns, parent, child, pose):
    return messages.make_transform_stamped(make_header(stamp_ns, parent), child, pose)


def write_robot_bag(path, frames, front_scan_count=None):
    """Write two half-view LiDARs, static TF, wheel odometry, an IMU and a stale `map` to `odom`.

    The front LiDAR stops after `front_scan_count` scans, if that is given.
    """
    base_from_roof, base_from_imu = make_yaw_transform(0, (0, 0, 1.75)), make_yaw_transform(1.0)
    mounts = {"front": BASE_FROM_FRONT, "rear": BASE_FROM_REAR, "imu": base_from_imu}
    static_links = [make_tf_link(0, "base_link", child, pose) for child, pose in mounts.items()]
    entries = [(topics.TF_STATIC, {"transforms": static_links})]
    for index, (previous, frame) in enumerate(pairwise([frames[0], *frames])):
        stamp_ns = frame.scan.stamp_ns
        world_from_base = frame.pose @ invert_transform(base_from_roof)
        odom_from_base = make_yaw_transform(0.5, (7, 7, 0)) @ world_from_base
        angular_velocity = (
            base_from_imu[:3, :3].T
            @ to_rotation_vector(invert_transform(previous.pose) @ frame.pose)
            * 10
        )
        dynamic_links = [
            make_tf_link(stamp_ns, "map", "odom", make_yaw_transform(2, (500, 0, 0))),
            make_tf_link(stamp_ns, "odom", "base_link", odom_from_base),
        ]
        odometry = {
            "header": make_header(stamp_ns, "odom"),
            "child_frame_id": "base_link",
            "pose": {"pose": messages.make_pose(odom_from_base)},
        }
        entries += [
            (topics.TF, {"transforms": dynamic_links}),
            (topics.WHEEL_ODOMETRY, odometry),
            (
                topics.IMU,
                {
                    "header": make_header(stamp_ns, "imu"),
                    "angular_velocity": messages.make_vector(angular_velocity),
                },
            ),
        ]
        is_ahead = frame.scan.xyz[:, 0] > 0
        for topic, name, rows, intensity_scale in (
            (REAR_POINTS, "rear", ~is_ahead, 255),
            (topics.INPUT, "front", is_ahead, 1),
        ):
            if name == "rear" or index < (front_scan_count or len(frames)):
                xyz = transform_points(
                    invert_transform(mounts[name]) @ base_from_roof, frame.scan.xyz[rows]
                ).astype("f4")
                scan = pt3.Scan(xyz, frame.scan.intensity[rows] * intensity_scale, stamp_ns, name)
                entries.append((topic, Cloud.from_scan(scan).to_message()))
    return write_bag(path, entries, period_ns=2 * 10**7)


BASE_FROM_LIDAR = make_yaw_transform(0.4, (1, 0, 1.7))


def write_ideal_outputs(bag, namespace, frame, delay_ns, rows=slice(None)):
    """Write ground truth as outputs: the cloud's `rows`, boxes in base_link, and base odometry."""
    scan, stamp_ns = frame.scan, frame.scan.stamp_ns
    cloud = Cloud.from_scan(pt3.Scan(scan.xyz[rows], stamp_ns=stamp_ns)).with_fields(
        label=frame.labels[rows]
    )
    boxes = replace(frame.boxes, covariance=np.zeros((len(frame.boxes), 6, 6))).transformed(
        BASE_FROM_LIDAR
    )
    pose = {"pose": messages.make_pose(frame.pose @ invert_transform(BASE_FROM_LIDAR))}
    for topic, values in {
        topics.POINTS: cloud.to_message(),
        topics.DETECTIONS: messages.make_detections(make_header(stamp_ns, "base_link"), boxes),
        topics.ODOMETRY: {
            "header": make_header(stamp_ns, "map"),
            "child_frame_id": "base_link",
            "pose": pose,
        },
    }.items():
        bag.write(
            topic._replace(name=f"{namespace}/{topic.name.split('/')[2]}"),
            stamp_ns + delay_ns,
            values,
        )
