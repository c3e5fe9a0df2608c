"""A LiDAR, an IMU and wheels on one continuous trajectory through a scene of boxes."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

import pt3_perception as pt3
from pt3_perception.core.context import ImuSamples
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.settings.localization import LocalizerSettings
from pt3_perception.io.clouds.cloud import Cloud, get_stamp_ns, make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.tf_buffer import parse_pose
from pt3_perception.localization.odometry.lidar_odometry import LidarOdometry
from pt3_perception.terrain.leveling import normalize_scan

START_NS, PERIOD, GRAVITY = 1_700_000_000 * 10**9, 0.1, 9.81
FLOOR = [((-500, -500, -1), (500, 500, 0))]
"""A box is its minimum and maximum corner."""
TUNNEL_WALLS = [
    ((0, -4.3, 0), (900, -4, 5)),
    ((0, 4, 0), (900, 4.3, 5)),
    ((0, -4, 5), (900, 4, 5.3)),
]


def make_buildings(min_x, max_x, seed=0):
    rng, boxes = np.random.default_rng(seed), []
    for x in np.arange(min_x, max_x, 7):
        for side in (-1, 1):
            center = np.array([x + rng.uniform(-1, 1), side * rng.uniform(7, 13), 0])
            size = rng.uniform((1, 1, 2), (2.5, 2.5, 8))
            boxes.append((center - size * (1, 1, 0), center + size))
    return boxes


YARD = FLOOR + make_buildings(-21, 30)
TUNNEL = FLOOR + make_buildings(-35, -3) + TUNNEL_WALLS


def make_poses(positions, euler_angles):
    """(N, 4, 4) from (N, 3) positions and (N, 3) yaw, pitch and roll in radians."""
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3] = Rotation.from_euler("ZYX", euler_angles).as_matrix()
    poses[:, :3, 3] = positions
    return poses


def swing_by_hand(t):
    """Walks at 1.5 m/s, and turns at up to 170 degrees a second."""
    positions = np.column_stack([1.5 * t, 0.6 * np.sin(2 * t), 1.5 + 0.1 * np.sin(9 * t)])
    angles = np.column_stack([0.75 * np.sin(4 * t), 0.2 * np.sin(5 * t), 0.15 * np.sin(3 * t)])
    return make_poses(positions, angles)


def drive_along_x(compute_x, yaw_amplitude=0.0):
    def compute_poses(t):
        zero = np.zeros_like(t)
        angles = np.column_stack([yaw_amplitude * np.sin(3 * t), zero, zero])
        return make_poses(np.column_stack([compute_x(t), zero, zero + 1.5]), angles)

    return compute_poses


def cast_rays(origins, directions, boxes):
    """The range along each of the (N, 3) rays, by the slab method; inf for a miss."""
    ranges, inverse = np.full(len(directions), np.inf), 1 / (directions.T + 1e-12)
    origins = np.ascontiguousarray(origins.T)
    for corners in np.array(boxes, float):
        first, second = (corners[:, :, None] - origins) * inverse
        near, far = np.minimum(first, second).max(axis=0), np.maximum(first, second).min(axis=0)
        ranges = np.where((near > 0) & (near < far), np.minimum(near, ranges), ranges)
    return ranges


@dataclass
class Rig:
    compute_poses: object
    """(N,) seconds to (N, 4, 4) poses of the LiDAR."""
    boxes: object = field(default_factory=lambda: YARD)
    """A list, or a function of the time that returns one."""
    is_spinning: bool = False
    max_range: float = 30.0
    elevations: tuple = (-22, 22)
    imu_position: tuple = (0.3, -0.1, -0.4)
    gyro_bias: tuple = (0.01, -0.02, 0.015)
    accelerometer_bias: tuple = (0.1, -0.15, 0.08)

    def get_pose(self, time):
        return self.compute_poses(np.array([float(time)]))[0]

    def simulate_scan(self, index):
        """24 beams by 300 columns. A spinning sensor takes `PERIOD` for them, from its stamp."""
        fractions, elevations = np.arange(300) / 300, np.radians(np.linspace(*self.elevations, 24))
        azimuth, elevation = (a.ravel() for a in np.meshgrid(2 * np.pi * fractions, elevations))
        cosine = np.cos(elevation)
        rays = np.column_stack(
            [cosine * np.cos(azimuth), cosine * np.sin(azimuth), np.sin(elevation)]
        )
        offsets = fractions * PERIOD * self.is_spinning
        poses = np.tile(self.compute_poses(index * PERIOD + offsets), (24, 1, 1))
        boxes = self.boxes(index * PERIOD) if callable(self.boxes) else self.boxes
        ranges = cast_rays(poses[:, :3, 3], np.einsum("nij,nj->ni", poses[:, :3, :3], rays), boxes)
        ranges += np.random.default_rng(index).normal(0, 0.015, len(ranges))
        is_hit = ranges < self.max_range
        times = np.tile(offsets, 24)[is_hit].astype("f4") if self.is_spinning else None
        xyz = (rays[is_hit] * ranges[is_hit, None]).astype("f4")
        return pt3.Scan(xyz, None, START_NS + index * 10**8, time=times)

    def simulate_imu(self, times):
        """(N, 3) rates and (N, 3) accelerations, with bias and with noise that the time seeds."""
        step = 1e-3
        before, now, after = (self.compute_poses(times + offset) for offset in (-step, 0, step))
        rotations = before[:, :3, :3].transpose(0, 2, 1) @ after[:, :3, :3]
        rates = Rotation.from_matrix(rotations).as_rotvec() / (2 * step)
        acceleration = ((before - 2 * now + after) @ (*self.imu_position, 1))[:, :3] / step**2
        force = np.einsum("nji,nj->ni", now[:, :3, :3], acceleration + np.array([0, 0, GRAVITY]))
        seeds = np.round(times * 1e4).astype(int) + 10**6
        noise = np.array([np.random.default_rng(seed).normal(size=6) for seed in seeds])
        return (
            rates + self.gyro_bias + 0.005 * noise[:, :3],
            force + self.accelerometer_bias + 0.05 * noise[:, 3:],
        )

    def make_imu_samples(self, index, rate_scale=1.0, acceleration_scale=1.0):
        """200 Hz samples around scan `index`. An `acceleration_scale` of 0 gives a gyroscope."""
        offsets = np.arange(-24, 22) / 200
        rates, force = self.simulate_imu(index * PERIOD + offsets)
        force = force * acceleration_scale if acceleration_scale else None
        return ImuSamples(offsets, rates * rate_scale, force, self.imu_position)

    def make_wheel_motion(self, index, scale=1.0):
        previous, current = self.compute_poses(np.array([index - 1, index]) * PERIOD)
        motion = invert_transform(previous) @ current
        motion[:3, 3] *= scale
        return motion


def run_odometry(rig, indices, make_context=lambda _: pt3.Context(), odometry=None):
    """The results, and each position's error (m) once the first pose is aligned with the truth."""
    odometry, results = odometry or LidarOdometry(LocalizerSettings()), []
    for index in indices:
        scan, context = rig.simulate_scan(index), make_context(index)
        results.append(
            odometry(normalize_scan(scan, odometry.settings, context), scan.stamp_ns, context)
        )
    expected = rig.compute_poses(np.array(indices) * PERIOD)
    actual = expected[0] @ invert_transform(results[0].pose) @ [result.pose for result in results]
    return results, np.linalg.norm((actual - expected)[:, :3, 3], axis=1)


def make_imu_message(rig, time, frame="imu"):
    """A `sensor_msgs/Imu` as a dictionary. The IMU's axes are the LiDAR's."""
    rates, forces = rig.simulate_imu(np.array([time]))
    return {
        "header": make_header(START_NS + round(time * 1e9), frame),
        "angular_velocity": messages.make_vector(rates[0]),
        "linear_acceleration": messages.make_vector(forces[0]),
    }


def make_wheel_message(pose, time, frame="lidar"):
    """A `nav_msgs/Odometry` as a dictionary."""
    return {
        "header": make_header(START_NS + round(time * 1e9), "wheel_odom"),
        "child_frame_id": frame,
        "pose": {"pose": messages.make_pose(pose)},
    }


BASE_FROM_LIDAR = make_poses([(0.5, 0, 1.5)], [(0.4, 0, 0)])[0]


def make_robot_messages(rig, scan_count, *, has_imu=True, has_wheels=False, has_accelerometer=True):
    """(topic, dictionary) in order of arrival: static TF, a 200 Hz IMU, 50 Hz wheels and scans."""
    header, lidar_from_base = make_header(0, "base_link"), invert_transform(BASE_FROM_LIDAR)
    base_from_imu = BASE_FROM_LIDAR @ make_poses([rig.imu_position], [(0, 0, 0)])[0]
    links = [
        messages.make_transform_stamped(header, frame, pose)
        for frame, pose in (("lidar", BASE_FROM_LIDAR), ("imu", base_from_imu))
    ]
    entries = [(topics.TF_STATIC, {"transforms": links})]
    for tick in range(-4, 20 * scan_count + 1):
        time = tick / 200
        if has_imu:
            covariance = {"linear_acceleration_covariance": [has_accelerometer - 1.0] + [0.0] * 8}
            entries.append((topics.IMU, make_imu_message(rig, time) | covariance))
        if has_wheels and tick % 4 == 0:
            pose = rig.get_pose(time) @ lidar_from_base
            entries.append((topics.WHEEL_ODOMETRY, make_wheel_message(pose, time, "base_link")))
        if tick > 0 and tick % 20 == 0:
            scan = rig.simulate_scan(tick // 20 - 1)
            entries.append((topics.INPUT, Cloud.from_scan(scan).to_message()))
    return entries


def compute_fused_errors(rig, fused_messages, scan_message):
    """(N, 3) errors of position (m) and of velocity (m/s) of the base's `nav_msgs/Odometry`.

    The odometry frame is aligned with the truth at `scan_message`, which is of that type too.
    """

    def parse_message(message):
        time = (get_stamp_ns(message) - START_NS) / 1e9
        poses = rig.compute_poses(time + np.array([0, 1e-4])) @ invert_transform(BASE_FROM_LIDAR)
        return parse_pose(message.pose.pose.position, message.pose.pose.orientation), *poses

    actual, expected, _ = parse_message(scan_message)
    world_from_odom, errors = expected @ invert_transform(actual), []
    for message in fused_messages:
        actual, expected, following = parse_message(message)
        velocity = [getattr(message.twist.twist.linear, axis) for axis in "xyz"]
        expected_velocity = (invert_transform(expected) @ following)[:3, 3] / 1e-4
        errors.append([(world_from_odom @ actual - expected)[:3, 3], velocity - expected_velocity])
    return np.array(errors).swapaxes(0, 1)
