"""Runs nodes in their own processes, and a probe node that communicates with them over DDS."""

import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor

from pt3_perception.core.scan import Scan
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros import topics
from pt3_perception.nodes.ros_messages import get_message_class, make_qos_profile, make_ros_message

TIMEOUT = 300  # seconds; the first start compiles the kernels


class RosRig:
    def __init__(self, directory, context):
        self.directory, self.processes = directory, {}
        self.received_messages = defaultdict(list)
        self.node = rclpy.create_node("probe", context=context)
        self.executor = SingleThreadedExecutor(context=context)
        self.executor.add_node(self.node)

    def start_process(self, executable, *ros_arguments, prelude="", **parameters):
        """`prelude` is Python source that the process runs first."""
        source = f"{prelude}\nfrom pt3_perception.nodes import main\nmain.{executable}()"
        command = [sys.executable, "-c", source]
        command += ["--ros-args", *ros_arguments]
        for name, value in parameters.items():
            command += ["-p", f"{name}:={value}"]
        with (self.directory / f"{executable}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory)
        self.processes[executable] = process
        return process

    def read_log(self, executable):
        return (self.directory / f"{executable}.log").read_text()

    def subscribe(self, *subscribed_topics):
        """Collect each topic's messages in `received_messages[topic]`."""
        for topic in subscribed_topics:
            self.node.create_subscription(
                get_message_class(topic.message_type),
                topic.name,
                self.received_messages[topic].append,
                make_qos_profile(topic._replace(depth=1000)),
            )

    def create_publisher(self, topic, profile=None):
        return self.node.create_publisher(
            get_message_class(topic.message_type), topic.name, profile or make_qos_profile(topic)
        )

    def wait_until(self, condition):
        """Spin until `condition()`. Fails, with the logs, on a timeout or a nonzero exit status."""
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            has_failed = any(process.poll() for process in self.processes.values())
            assert time.monotonic() < deadline and not has_failed, "\n".join(
                map(self.read_log, self.processes)
            )
            self.executor.spin_once(timeout_sec=0.05)

    def spin_for(self, seconds=1.0):
        """Gives the nodes time to complete discovery, which the probe cannot observe."""
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline)

    def call_service(self, service_type, name, **request):
        client = self.node.create_client(service_type, name)
        self.wait_until(client.service_is_ready)
        future = client.call_async(service_type.Request(**request))
        self.wait_until(future.done)
        return future.result()

    def stop_processes(self):
        """Send SIGINT, and return the exit statuses."""
        for process in self.processes.values():
            process.send_signal(signal.SIGINT)
        return [process.wait(30) for process in self.processes.values()]


def make_cloud_message(scan):
    return make_ros_message(topics.INPUT.message_type, Cloud.from_scan(scan).to_message())


def make_fresh_cloud_message(scan, stamp_ns=None):
    """`scan` with new noise, by default stamped now: a repeated cloud indicates a frozen driver."""
    stamp_ns = time.time_ns() if stamp_ns is None else stamp_ns
    noise = np.random.default_rng(stamp_ns).normal(0, 0.002, scan.xyz.shape).astype("f4")
    return make_cloud_message(Scan(scan.xyz + noise, scan.intensity, stamp_ns, scan.frame))


@contextmanager
def open_rig(directory):
    context = rclpy.Context()
    rclpy.init(context=context)
    rig = RosRig(directory, context)
    try:
        yield rig
    finally:
        try:
            rig.stop_processes()
        finally:
            for process in rig.processes.values():
                process.kill()
            rig.executor.shutdown()
            rig.node.destroy_node()
            rclpy.shutdown(context=context)
