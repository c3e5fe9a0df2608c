"""A soak test over real DDS: two namespaced vehicles with two LiDARs each, and injected faults.

It fails on a wrong pose, on a fault that /diagnostics does not report, and on memory growth. Each
vehicle sends its next scan when the last has been answered, so a slow machine drops none.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor

from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    make_yaw_transform,
    transform_points,
)
from pt3_perception.core.scan import Scan
from pt3_perception.io.clouds.cloud import Cloud, get_stamp_ns, make_header
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.tf_buffer import TransformBuffer, parse_pose
from pt3_perception.nodes.ros_messages import get_message_class, make_qos_profile, make_ros_message
from pt3_perception.simulation.drive import simulate_scans
from pt3_perception.simulation.sensor import Sensor
from pt3_perception.simulation.street import Street

START_NS, PERIOD_NS = 10**18, 10**8
ROUTE_INDICES = np.cumsum([0, *range(1, 15), *range(14, 0, -1)])
"""Of a drive's frames, 4 cm apart: the vehicle accelerates and brakes at 4 m/s², up to 5.6 m/s."""
ROUTE_LENGTH = len(ROUTE_INDICES)
INPUT_TIMEOUT, RESPONSE_TIMEOUT, STARTUP_TIMEOUT, MAX_JITTER = 1.0, 30.0, 300.0, 0.02  # seconds
MAX_POSE_ERROR = (0.5, 3.0)  # meters, degrees
MIN_TRACKED_FRACTION, MAX_MEMORY_GROWTH = 0.8, 0.05
BASE_FROM_ROOF = make_yaw_transform(0, (0, 0, 1.75))
MOUNTINGS = {
    "front": make_yaw_transform(0.3, (0.2, 0, 1.75)),
    "rear": make_yaw_transform(3.0, (-0.2, 0, 1.75)),
}
EXPECTED_REPORTS = {
    "reordered": "the previous one's",
    "future stamp": "after the previous one's",
    "rear dropout": "rear is left out",
    "front dropout": "the first LiDAR is left out",
    "silence": "no scans arrive",
    "frozen": "the driver is frozen",
}
"""For each fault, text that the localizer's status must then contain."""
Wait = tuple[Callable[[], object], float]
"""A condition, and the seconds after which the vehicle continues without it."""


class Vehicle:
    """One node process and its sensors. `drive` is a coroutine that yields what it waits for.

    With `shares_tf`, it uses `frame_prefix` on the global TF topics, and has wheel odometry.
    """

    def __init__(
        self, node: Any, name: str, route: list[Any], command: list[str], *, shares_tf: bool
    ) -> None:
        self.name, self._node, self._route, self._shares_tf = name, node, route, shares_tf
        self._prefix, tf_namespace = (f"{name}/", "") if shares_tf else ("", f"/{name}")
        tf_arguments = ["-r", "/tf:=tf", "-r", "/tf_static:=tf_static"]
        self._command = [*command, "-r", f"__ns:=/{name}", "-r", "points:=front"]
        self._command += ["-p", f"frame_prefix:={name}"] if shares_tf else tf_arguments
        self._publishers = {
            key: node.create_publisher(
                get_message_class(topic.message_type), topic_name, make_qos_profile(topic)
            )
            for key, topic, topic_name in (
                *((lidar, topics.INPUT, f"/{name}/{lidar}") for lidar in MOUNTINGS),
                ("odom", topics.WHEEL_ODOMETRY, f"/{name}/odom"),
                ("static", topics.TF_STATIC, f"{tf_namespace}/tf_static"),
            )
        }
        for topic, topic_name, callback in (
            (topics.POSE, f"/{name}{topics.POSE.name}", self._on_pose),
            (topics.ODOMETRY, f"/{name}{topics.ODOMETRY.name}", self._on_odometry),
            (topics.STATE, f"/{name}{topics.STATE.name}", self._on_state),
            (topics.TF, f"{tf_namespace}/tf", self._on_tf),
            (topics.DIAGNOSTICS._replace(depth=100), "/diagnostics", self._on_diagnostics),
        ):
            message_class = get_message_class(topic.message_type)
            node.create_subscription(message_class, topic_name, callback, make_qos_profile(topic))
        self._tf, self._state, self._answered_ns = TransformBuffer(), "", 0
        self._unchecked_ns = 0
        self._reports: list[str] = []
        self._last_messages: dict[str, Any] = {}
        self._errors: dict[str, list[tuple[float, float]]] = {"pose": [], "TF": []}
        self.waits_ms: list[float] = []
        self.megabytes: list[float] = []
        self.fault_count, self.sent_count, self.failures = 0, 0, list[str]()
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def _get_frame(self, stamp_ns: int) -> Any:
        """The route is driven forward and backward."""
        index = (stamp_ns - START_NS) // PERIOD_NS % (2 * ROUTE_LENGTH - 2)
        return self._route[min(index, 2 * ROUTE_LENGTH - 2 - index)]

    def _get_true_pose(self, stamp_ns: int) -> Any:
        return self._get_frame(stamp_ns).pose @ invert_transform(BASE_FROM_ROOF)

    def _on_pose(self, message: Any) -> None:
        pose = parse_pose(message.pose.pose.position, message.pose.pose.orientation)
        assert pose is not None
        self._check_pose("pose", get_stamp_ns(message), pose)

    def _check_pose(self, source: str, stamp_ns: int, map_from_base: Any) -> None:
        error = compute_pose_distance(map_from_base, self._get_true_pose(stamp_ns))
        self._errors[source].append(error)
        if np.greater(error, MAX_POSE_ERROR).any():
            scan_index = (stamp_ns - START_NS) // PERIOD_NS
            self.failures.append(f"wrong {source} at scan {scan_index}: {np.round(error, 2)}")

    def _on_tf(self, message: Any) -> None:
        """Look up `map` to the base at each scan's stamp, as a tf2 listener would."""
        odom_frame, base_frame = f"{self._prefix}odom", f"{self._prefix}base_link"
        for stamped in message.transforms:
            self._tf.add_message(stamped, static=False)
            if stamped.child_frame_id == odom_frame:
                self._unchecked_ns = get_stamp_ns(stamped) - PERIOD_NS  # it is post-dated
        if (pose := self._tf.lookup("map", base_frame, self._unchecked_ns, 0)) is not None:
            self._check_pose("TF", self._unchecked_ns, pose)
            self._unchecked_ns = 0

    def _on_odometry(self, message: Any) -> None:
        self._answered_ns = get_stamp_ns(message)

    def _on_state(self, message: Any) -> None:
        self._state = message.data

    def _on_diagnostics(self, message: Any) -> None:
        for status in (s for s in message.status if s.name == f"/{self.name}/localizer"):
            self._reports = [*self._reports[-99:], status.message]
            values = {pair.key: pair.value for pair in status.values}
            if status.message == "tracking":
                self.waits_ms.append(float(values["input wait (ms)"]))

    def _publish(self, key: str, topic: topics.Topic, values: dict[str, Any]) -> None:
        self._last_messages[key] = make_ros_message(topic.message_type, values)
        self._publishers[key].publish(self._last_messages[key])

    def _send_scan(
        self,
        rng: np.random.Generator,
        stamp_ns: int,
        lidars: tuple[str, ...] = tuple(MOUNTINGS),
        stamp_error_ns: int = 0,
    ) -> Iterator[Wait]:
        """Publish the wheels and `lidars` in a random order, with random delays."""
        scan, keys = self._get_frame(stamp_ns).scan, [*lidars, *["odom"] * self._shares_tf]
        for key in rng.permutation(keys).tolist():
            if key == "odom":
                odometry = {
                    "header": make_header(stamp_ns, f"{self._prefix}wheel_origin"),
                    "child_frame_id": f"{self._prefix}base_link",
                    "pose": {"pose": messages.make_pose(self._get_true_pose(stamp_ns))},
                }
                self._publish(key, topics.WHEEL_ODOMETRY, odometry)
            else:
                rows = (scan.xyz[:, 0] > 0) == (key == "front")
                lidar_from_roof = invert_transform(MOUNTINGS[key]) @ BASE_FROM_ROOF
                xyz = transform_points(lidar_from_roof, scan.xyz[rows])
                xyz = (xyz + rng.normal(0, 0.003, xyz.shape)).astype(np.float32)
                cloud = Scan(
                    xyz, scan.intensity[rows], stamp_ns + stamp_error_ns, self._prefix + key
                )
                self._publish(key, topics.INPUT, Cloud.from_scan(cloud).to_message())
            yield lambda: False, rng.uniform(0, MAX_JITTER / len(keys))

    def _wait_for_answer(self, stamp_ns: int) -> Iterator[Wait]:
        yield lambda: self._answered_ns >= stamp_ns, RESPONSE_TIMEOUT
        if self._answered_ns < stamp_ns:
            raise TimeoutError(
                f"{self.name}: no odometry for stamp_ns={stamp_ns}: {self._reports[-3:]}"
            )

    def _wait_for_node(self) -> Iterator[Wait]:
        """A ready node reports that no scans arrive."""
        links = [
            messages.make_transform_stamped(
                make_header(0, f"{self._prefix}base_link"), self._prefix + lidar, pose
            )
            for lidar, pose in MOUNTINGS.items()
        ]
        self._publish("static", topics.TF_STATIC, {"transforms": links})
        self._reports = []
        yield lambda: "no scans arrive" in "".join(self._reports), STARTUP_TIMEOUT

    def _inject_fault(self, rng: np.random.Generator, fault: str, stamp_ns: int) -> Iterator[Wait]:
        """Send one or two scans from `stamp_ns` with `fault`, and check the node's reaction."""
        self._reports, next_ns = [], stamp_ns + PERIOD_NS
        if fault == "killed":
            self.process.kill()
            self.process.wait()
            yield lambda: False, 0.2  # for its last messages
            self._tf = TransformBuffer()  # the new process has a new odom frame
            self.process, self.megabytes = (
                subprocess.Popen(self._command, stderr=subprocess.DEVNULL),
                [],
            )
            yield from self._wait_for_node()
        elif fault == "reordered":
            yield from self._send_scan(rng, next_ns)
            yield from self._wait_for_answer(next_ns)
            yield from self._send_scan(rng, stamp_ns)
        elif fault == "future stamp":
            yield from self._send_scan(rng, stamp_ns, stamp_error_ns=3600 * 10**9)
            yield from self._send_scan(rng, next_ns)
        elif fault.endswith("dropout"):
            lidars = tuple(lidar for lidar in MOUNTINGS if not fault.startswith(lidar))
            for ns in (stamp_ns, next_ns):
                yield from self._send_scan(rng, ns, lidars)
                yield from self._wait_for_answer(ns)
        deadline = time.monotonic() + RESPONSE_TIMEOUT
        must_lose_pose = fault in ("silence", "frozen", "killed")

        def is_reported() -> bool:
            has_text = EXPECTED_REPORTS.get(fault, "no scans arrive") in "".join(self._reports)
            return has_text and not (must_lose_pose and self._state == "tracking")

        while not is_reported() and time.monotonic() < deadline:
            for lidar in MOUNTINGS if fault == "frozen" else ():
                self._publishers[lidar].publish(self._last_messages[lidar])
            yield is_reported, PERIOD_NS / 1e9
        self.fault_count += 1
        if not is_reported():
            self.failures.append(
                f"{fault} at stamp_ns={stamp_ns} is unreported: {self._reports[-3:]}"
            )

    def drive(
        self, rng: np.random.Generator, scan_count: int, *, is_killed: bool
    ) -> Iterator[Wait]:
        """Send `scan_count` scans. Every fault occurs at least once."""
        fault_count = max(scan_count // 50, len(EXPECTED_REPORTS))
        spacing = scan_count // (fault_count + 2)
        names = rng.permutation(np.resize(list(EXPECTED_REPORTS), fault_count)).tolist()
        faults = {
            spacing * (position + 1) + int(rng.integers(spacing // 3)): name
            for position, name in enumerate(["killed"] * is_killed + names)
        }
        yield from self._wait_for_node()
        scan_index = 0
        while scan_index < scan_count:
            stamp_ns = START_NS + scan_index * PERIOD_NS
            if fault := faults.get(scan_index):
                yield from self._inject_fault(rng, fault, stamp_ns)
                scan_index += 2
                continue
            yield from self._send_scan(rng, stamp_ns)
            yield from self._wait_for_answer(stamp_ns)
            page_count = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
            self.megabytes.append(page_count * os.sysconf("SC_PAGE_SIZE") / 1e6)
            scan_index, self.sent_count = scan_index + 1, self.sent_count + 1

    def summarize(self) -> dict[str, Any]:
        """The measurements, and under `failures` each criterion that they miss."""
        tenths_mb = [round(np.median(part)) for part in np.array_split(self.megabytes, 10)]
        errors = np.array([*self._errors["pose"], *self._errors["TF"]]).reshape(-1, 2)
        pose_count = min(map(len, self._errors.values()))
        criteria = {
            "too few poses": pose_count >= MIN_TRACKED_FRACTION * self.sent_count,
            "memory grows": tenths_mb[-1] <= (1 + MAX_MEMORY_GROWTH) * tenths_mb[1],
        }
        return {
            "scans without a fault": self.sent_count,
            "poses": pose_count,
            "worst error (m, degrees)": errors.max(axis=0, initial=0).round(3).tolist(),
            "faults": self.fault_count,
            "input wait, median and p99 (ms)": np.percentile(
                self.waits_ms or [0], [50, 99]
            ).tolist(),
            "memory by tenth (MB)": tenths_mb,
            "failures": [
                *self.failures,
                *(text for text, is_met in criteria.items() if not is_met),
            ],
        }


def run_coroutines(executor: SingleThreadedExecutor, coroutines: list[Iterator[Wait]]) -> None:
    """Spin `executor`, and resume each coroutine when its wait ends, until all have returned."""
    waits: dict[Iterator[Wait], tuple[Callable[[], object], float]]
    waits = dict.fromkeys(coroutines, (lambda: True, 0.0))
    while waits:
        for coroutine, (condition, deadline) in list(waits.items()):
            if condition() or time.monotonic() >= deadline:
                if wait := next(coroutine, None):
                    waits[coroutine] = wait[0], time.monotonic() + wait[1]
                else:
                    del waits[coroutine]
        next_deadline = min((deadline for _, deadline in waits.values()), default=0)
        executor.spin_once(timeout_sec=float(np.clip(next_deadline - time.monotonic(), 0, 0.05)))


def run_soak(scan_count: int, seed: int, executable: str) -> dict[str, dict[str, Any]]:
    """Drive each vehicle for `scan_count` scans, and return its summary by name."""
    sensor = Sensor(beams=16, columns=500, lowest=-18, highest=4)
    world = Street(7, 10.0, 0.4)
    route = list(simulate_scans(world, sensor, 0.4, ROUTE_INDICES.tolist(), 7))
    with ExitStack() as stack:
        map_path = Path(stack.enter_context(TemporaryDirectory())) / "map.pcd"
        write_pcd(map_path, np.concatenate([transform_points(f.pose, f.scan.xyz) for f in route]))
        command = [sys.executable, "-m", "pt3_perception.nodes.main", executable, "--ros-args"]
        for parameter in (f"map:={map_path}", "extra_points:=[rear]", "wait_for_search:=true"):
            command += ["-p", parameter]
        command += ["-p", f"input_timeout:={INPUT_TIMEOUT}"]
        rclpy.init(args=[], context=(context := rclpy.Context()))
        stack.callback(rclpy.try_shutdown, context=context)
        node = rclpy.create_node("fleet_soak", context=context)
        (executor := SingleThreadedExecutor(context=context)).add_node(node)
        vehicles: list[Vehicle] = []
        for name in ("first", "second"):
            vehicles.append(vehicle := Vehicle(node, name, route, command, shares_tf=not vehicles))
            stack.callback(lambda vehicle=vehicle: vehicle.process.wait())  # type: ignore[misc]
            stack.callback(lambda vehicle=vehicle: vehicle.process.send_signal(signal.SIGINT))  # type: ignore[misc]
        coroutines = [
            vehicle.drive(np.random.default_rng([seed, index]), scan_count, is_killed=index == 0)
            for index, vehicle in enumerate(vehicles)
        ]
        run_coroutines(executor, coroutines)
        return {vehicle.name: vehicle.summarize() for vehicle in vehicles}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=3000, help="for each vehicle; at least 80")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--executable", choices=("perception", "localizer"), default="perception")
    options = parser.parse_args()
    # The nodes publish TF, which must not reach a robot.
    os.environ["ROS_DOMAIN_ID"] = str(1 + os.getpid() % 100)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    summaries = run_soak(options.scans, options.seed, options.executable)
    for name, summary in summaries.items():
        print(f"{name}:", *(f"  {key}: {value}" for key, value in summary.items()), sep="\n")
    sys.exit(any(summary["failures"] for summary in summaries.values()))
