"""`pt3 bench --of nodes`: the nodes' latency and overhead over real DDS; and a soak test."""

from __future__ import annotations

import os
import signal
import struct
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor

from pt3_perception.core.errors import InputError
from pt3_perception.core.scan import Scan
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros import topics
from pt3_perception.nodes.ros_messages import get_message_class, make_qos_profile, make_ros_message
from pt3_perception.runtime.scan_job import SHARED_STEPS

Row = dict[str, float]
_RESULT_TOPICS = {
    "segmenter": topics.POINTS,
    "detector": topics.DETECTIONS,
    "localizer": topics.ODOMETRY,
}
_STARTUP_TIMEOUT = 300.0  # seconds; the first start compiles the kernels
_TIMED_SCAN_COUNT = 100
_SCAN_PERIOD_NS = 10**8
# The nodes publish TF, which must not reach a robot.
_ISOLATED_ENVIRONMENT = {
    "ROS_DOMAIN_ID": str(1 + os.getpid() % 100),
    "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
} | ({"ROS_LOCALHOST_ONLY": "1"} if os.environ.get("ROS_DISTRO") == "humble" else {})
_NAMESPACE = "/pt3_bench"
_ROS_ARGUMENTS = ("-r", f"__ns:={_NAMESPACE}", "-r", "/tf:=tf", "-p", "find_points:=false")


class _Probe:
    """Publishes clouds to the nodes in `process`, and collects their latencies and diagnostics."""

    def __init__(self, node: Any, process: subprocess.Popen[bytes], stages: Sequence[str]) -> None:
        self.process, self.stages, self._node = process, stages, node
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        self._publisher: Any = None
        self.recreate_publisher()
        self.clear_measurements()
        for stage in stages:
            topic, callback = _RESULT_TOPICS[stage], partial(self._on_result, stage)
            message_class = get_message_class(topic.message_type)
            node.create_subscription(message_class, _NAMESPACE + topic.name, callback, 10, raw=True)
        message_class = get_message_class(topics.DIAGNOSTICS.message_type)
        node.create_subscription(message_class, "/diagnostics", self._on_diagnostics, 50)
        self.wait_until(lambda: node.count_publishers("/diagnostics") >= len(stages))
        self.spin_until(monotonic() + 1)

    def clear_measurements(self) -> None:
        self._publish_times: dict[int, float] = {}
        self.latencies_ms: dict[str, list[float]] = defaultdict(list)
        self.diagnostics: dict[str, list[dict[str, str]]] = defaultdict(list)

    def recreate_publisher(self) -> None:
        """To the nodes, this is a restart of the LiDAR driver."""
        if self._publisher is not None:
            self._node.destroy_publisher(self._publisher)
        self._publisher = self._node.create_publisher(
            get_message_class(topics.INPUT.message_type), "points", make_qos_profile(topics.INPUT)
        )
        self.wait_until(self._publisher.get_subscription_count)
        self.spin_until(monotonic() + 0.3)

    def _on_result(self, stage: str, data: bytes) -> None:
        seconds, nanoseconds = struct.unpack_from("<iI", data, 4)  # the stamp follows CDR's header
        if publish_time := self._publish_times.get(seconds * 10**9 + nanoseconds):
            self.latencies_ms[stage].append(1e3 * (monotonic() - publish_time))

    def _on_diagnostics(self, message: Any) -> None:
        for status in message.status:
            stage = status.name.rpartition("/")[2]
            self.diagnostics[stage].append({pair.key: pair.value for pair in status.values})

    def publish_cloud(self, message: Any, stamp_ns: int) -> None:
        message.header.stamp.sec, message.header.stamp.nanosec = divmod(stamp_ns, 10**9)
        self._publish_times[stamp_ns] = monotonic()
        self._publisher.publish(message)

    def spin_until(self, deadline: float) -> None:
        while (remaining_seconds := deadline - monotonic()) > 0:
            self._executor.spin_once(timeout_sec=remaining_seconds)

    def wait_until(
        self, condition: Callable[[], object], timeout: float = _STARTUP_TIMEOUT
    ) -> None:
        deadline = monotonic() + timeout
        while not condition():
            if (returncode := self.process.poll()) is not None:
                raise InputError(f"node process exited with returncode={returncode}")
            if monotonic() > deadline:
                raise InputError(f"no response from the nodes within timeout={timeout} s")
            self._executor.spin_once(timeout_sec=0.1)

    def read_resident_megabytes(self) -> float:
        page_count = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(page_count) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def _start_nodes(executable: str) -> Iterator[_Probe]:
    os.environ.update(_ISOLATED_ENVIRONMENT)
    rclpy.init(args=[], context=(context := rclpy.Context()))
    command = sys.executable, "-m", "pt3_perception.nodes.main", executable, "--ros-args"
    stages = [executable] if executable in _RESULT_TOPICS else list(_RESULT_TOPICS)
    with subprocess.Popen([*command, *_ROS_ARGUMENTS], stderr=subprocess.DEVNULL) as process:
        try:
            node = rclpy.create_node("probe", context=context, namespace=_NAMESPACE)
            yield _Probe(node, process, stages)
        finally:
            process.kill()
            rclpy.try_shutdown(context=context)


def _make_cloud_cycle(scans: Sequence[Scan]) -> list[Any]:
    """`scans` as messages, forward and then backward, so that they repeat with no pose jump."""
    message_type = topics.INPUT.message_type
    forward = [make_ros_message(message_type, Cloud.from_scan(scan).to_message()) for scan in scans]
    return forward + forward[-2:0:-1]


def _publish_at_rate(probe: _Probe, messages: list[Any], rate: float, first_index: int = 0) -> None:
    probe.clear_measurements()
    start_time = monotonic()
    for offset in range(_TIMED_SCAN_COUNT):
        probe.spin_until(start_time + offset / rate)
        index = first_index + offset
        probe.publish_cloud(messages[index % len(messages)], (1 + index) * _SCAN_PERIOD_NS)
    probe.spin_until(monotonic() + 1)


def measure_latencies(scans: Sequence[Scan]) -> Iterator[tuple[str, Row]]:
    """Rows for each node alone at 10 Hz, all three at 10 and 40 Hz, and the exit after SIGINT."""
    messages = _make_cloud_cycle(scans)
    for stage in _RESULT_TOPICS:
        with _start_nodes(stage) as probe:
            _publish_at_rate(probe, messages, 10)
        reports = [values for values in probe.diagnostics[stage] if "latency (ms)" in values]
        keys = [f"{name} (ms)" for name in (*SHARED_STEPS, stage)]
        library_ms = [sum(float(values.get(key, 0)) for key in keys) for values in reports]
        overhead_ms = np.subtract([float(values["latency (ms)"]) for values in reports], library_ms)
        row = {
            "library (ms)": float(np.median(library_ms)),
            "added by the node (ms)": float(np.median(overhead_ms)),
            "publisher to subscriber (ms)": float(np.median(probe.latencies_ms[stage])),
        }
        yield f"{stage} alone", row
    with _start_nodes("perception") as probe:
        for rate_index, rate in enumerate((10, 40)):
            _publish_at_rate(probe, messages, rate, rate_index * _TIMED_SCAN_COUNT)
            for stage, latencies_ms in probe.latencies_ms.items():
                median_ms, max_ms = np.percentile(latencies_ms, [50, 100]).tolist()
                row = {
                    "results (%)": 100 * len(latencies_ms) / _TIMED_SCAN_COUNT,
                    "latency (ms)": median_ms,
                    "worst (ms)": max_ms,
                }
                yield f"all three at {rate} Hz: {stage}", row
        probe.publish_cloud(messages[0], 1)
        start_time = monotonic()
        probe.process.send_signal(signal.SIGINT)
        exit_status = probe.process.wait()
        yield "Ctrl-C", {"seconds": monotonic() - start_time, "status": exit_status}


def run_soak_test(scans: Sequence[Scan], scan_count: int) -> Iterator[tuple[str, Row]]:
    """Measure memory growth. All three nodes must respond to every scan, or InputError is raised.

    Every 100th scan has a `fault_id` that cycles from 0 to 19: 1 and 11 restart the stamps, as a
    looping bag does, and 2 restarts the driver. From 3 up, by `fault_id % 3`, the scan has a zero
    stamp, a stamp that goes backward, or truncated data. The frame changes every 2,000 scans.
    """
    messages, megabytes, stamp_ns = _make_cloud_cycle(scans), [], 0
    (truncated_message,) = _make_cloud_cycle(scans[:1])
    truncated_message.data = truncated_message.data[:99]
    with _start_nodes("perception") as probe:
        for index in range(scan_count):
            message = messages[index % len(messages)]
            message.header.frame_id = f"lidar{index // 2000}"
            fault_id = index // 100 % 20 if index % 100 == 99 else 0
            stamp_ns = _SCAN_PERIOD_NS + (0 if fault_id in (1, 11) else stamp_ns)
            cloud_and_stamp = message, stamp_ns
            if fault_id == 2:
                probe.recreate_publisher()
            elif fault_id > 2:
                cloud_and_stamp = (
                    (message, 0),
                    (message, max(stamp_ns - 3 * _SCAN_PERIOD_NS, 0)),
                    (truncated_message, stamp_ns),
                )[fault_id % 3]
            probe.clear_measurements()
            probe.publish_cloud(*cloud_and_stamp)
            probe.wait_until(lambda: len(probe.diagnostics) == len(probe.stages), timeout=30)
            megabytes.append(probe.read_resident_megabytes())
    early_mb, late_mb = (float(np.median(tenth)) for tenth in np.array_split(megabytes, 10)[1::8])
    row = {"scans answered": scan_count, "second tenth (MB)": early_mb, "last tenth (MB)": late_mb}
    yield "soak", row
