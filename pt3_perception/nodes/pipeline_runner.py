"""Runs one `Pipeline` for one node, or for all three, under the scheduler's `LIVE` policy."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from threading import Lock
from time import monotonic, monotonic_ns, sleep
from typing import Any

import torch
from rcl_interfaces.msg import SetParametersResult
from rclpy.node import Node

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.inputs import NodeSettings
from pt3_perception.core.settings.pipeline import (
    RELOADED_SETTINGS,
    PipelineSettings,
    get_node_fields,
    parse_node_parameters,
)
from pt3_perception.io.ros import messages, topics
from pt3_perception.io.ros.messages import ERROR, WARN, DiagnosticStatus
from pt3_perception.nodes import parameters
from pt3_perception.nodes.cloud_subscriber import CloudSubscriber
from pt3_perception.nodes.lifecycle import ActivationCallback
from pt3_perception.nodes.localizer_services import LocalizerServices
from pt3_perception.nodes.log_bridge import forward_library_log
from pt3_perception.nodes.motion_subscriber import MotionSubscriber
from pt3_perception.nodes.publishers import NodePublishers
from pt3_perception.nodes.slow_services import set_parameters_in_background
from pt3_perception.nodes.status_reporter import StatusReporter
from pt3_perception.runtime.box_outputs import LiveGraph
from pt3_perception.runtime.inputs.cloud_group import CloudGroup
from pt3_perception.runtime.inputs.layer import InputLayer
from pt3_perception.runtime.inputs.live_inputs import LiveInputs
from pt3_perception.runtime.inputs.scan_builder import describe_missing_lidars
from pt3_perception.runtime.outputs import PipelineOutputs
from pt3_perception.runtime.pipeline import Pipeline
from pt3_perception.runtime.scan_outcome import ScanOutcome, combine_statuses
from pt3_perception.runtime.scheduler import LIVE, Scheduler

_MOUNTING_TIMEOUT = 2.0
"""Seconds that the first scan waits for its frame on /tf_static, if that has a publisher."""
_SILENCE_REPORT_PERIOD = 1.0
"""Seconds between the reports of a lasting silence."""


class PipelineRunner:
    """`nodes` maps stage names to lifecycle nodes. The first one owns the subscriptions."""

    def __init__(self, nodes: dict[str, Node]) -> None:
        self._parameter_values: dict[str, dict[str, object]] = {}
        node_settings: dict[str, NodeSettings] = {}
        for stage, node in nodes.items():
            values, node_settings[stage] = parameters.read_node_parameters(node, stage)
            self._parameter_values[stage] = values
        if "localizer" in nodes:
            self._parameter_values["localizer"].setdefault("wait_for_search", False)
        settings = parse_node_parameters(self._parameter_values)
        # The cores are divided among this process's two threads, or among three separate nodes.
        default_thread_count = len(os.sched_getaffinity(0)) // (2 if len(nodes) > 1 else 3) or 1
        thread_count = max(stage_settings.threads for stage_settings in node_settings.values())
        torch.set_num_threads(thread_count or default_thread_count)
        input_stage, input_node = next(iter(nodes.items()))
        self._publishers = {stage: NodePublishers(node, stage) for stage, node in nodes.items()}
        self._motion_subscriber = MotionSubscriber(input_node, subscribes_to_motion=True)
        self._nodes, self._logger = nodes, input_node.get_logger()
        forward_library_log(input_node)

        self._logger.info("loading")
        self._pipeline, self._pipeline_lock = Pipeline(settings), Lock()
        self._pipeline.warm_up()
        self._pipeline.active_stages = frozenset()
        motion_buffer = self._motion_subscriber.motion_buffer
        motion_buffer.uses_tf_odometry = "localizer" in nodes
        graph = LiveGraph(motion_buffer.tf, self._has_subscribers)
        self._outputs = PipelineOutputs(self._pipeline, motion_buffer, self._publish, graph)
        self._motion_subscriber.on_motion = self._outputs.fused_odometry.publish_until
        self._outputs.publish_latched(input_node.get_clock().now().nanoseconds)
        self._outputs.invalidate_pose()
        if (localizer := self._pipeline.localizer) and (pose_outputs := self._outputs.pose_outputs):
            self._services = LocalizerServices(
                nodes["localizer"], localizer, pose_outputs, self._pipeline_lock
            )
        self._scheduler, self._point_times_description = Scheduler(LIVE), ""
        self._reporter = StatusReporter(
            input_node, self._publishers, self._outputs, self._get_diagnostic_values
        )
        self._inputs, self._dropped_count = LiveInputs(self._create_input_layer), 0
        self._next_silence_report_time, self._has_received_scan = 0.0, False
        self._cloud_subscriber = CloudSubscriber(
            input_node,
            node_settings[input_stage],
            settings.frames.extra_points,
            self._inputs.put_cloud,
        )
        for stage, node in nodes.items():
            parameters.declare_parameters(node, get_node_fields(stage) | NodeSettings.model_fields)
            node.add_on_set_parameters_callback(partial(self._on_set_parameters, stage))
            set_parameters_in_background(node)
            node.add_managed_entity(ActivationCallback(partial(self._set_stage_active, stage)))
            if node_settings[stage].autostart:
                node.trigger_configure()
                node.trigger_activate()
            # This is last, because clients take a /diagnostics publisher to mean "ready".
            self._publishers[stage].advertise(topics.DIAGNOSTICS)
            node.get_logger().info(f"ready: {self._pipeline.descriptions[stage]}")

    def _create_input_layer(self) -> InputLayer:
        settings, motion_buffer = self._pipeline.settings, self._motion_subscriber.motion_buffer
        return InputLayer(settings, motion_buffer, is_live=True)

    def _set_stage_active(self, stage: str, *, is_active: bool) -> None:
        with self._pipeline_lock:
            stages = self._pipeline.active_stages
            self._pipeline.active_stages = stages | {stage} if is_active else stages - {stage}
            if stage == "localizer" and not is_active:
                self._outputs.fused_odometry.stop()
                self._outputs.invalidate_pose()

    def _on_set_parameters(self, stage: str, changed_parameters: list[Any]) -> Any:
        """Runs on one worker thread. Scans use the old map or weights until the new have loaded."""
        old_values, logger = self._parameter_values[stage], self._nodes[stage].get_logger()
        new_values = parameters.to_setting_values(
            changed_parameters, get_node_fields(stage), old_values
        )
        try:
            values = self._parameter_values | {stage: old_values | new_values}
            self._apply_settings(stage, parse_node_parameters(values), set(new_values))
        except Exception as error:  # noqa: BLE001 (whatever a file causes, it must change nothing)
            reason = str(error) if isinstance(error, InputError) else repr(error)
            logger.error(f"{', '.join(new_values)} is unchanged: {reason}")
            return SetParametersResult(successful=False, reason=reason)
        self._parameter_values = values
        return SetParametersResult(successful=True)

    def _apply_settings(self, stage: str, settings: PipelineSettings, names: set[str]) -> None:
        pipeline, node, outputs = self._pipeline, self._nodes[stage], self._outputs
        loaded = pipeline.load_stage(stage, settings) if names & RELOADED_SETTINGS else None
        with self._pipeline_lock:
            if loaded is None:
                pipeline.update_settings(settings)
            else:
                pipeline.replace_stage(stage, loaded, settings)
                if "map" in names and outputs.pose_outputs:
                    outputs.invalidate_pose()
                    outputs.pose_outputs.reset_map()
                outputs.publish_latched(node.get_clock().now().nanoseconds)
                node.get_logger().info(f"reloaded: {pipeline.descriptions[stage]}")
            self._inputs.layer.settings = settings

    def _publish(
        self, topic: topics.Topic, make_message: Callable[[], messages.MessageDict]
    ) -> None:
        def make_tf_message() -> messages.MessageDict:
            self._motion_subscriber.ignore_transforms(message := make_message())
            return message

        for publishers in self._publishers.values():
            if publishers.has_topic(topic):
                publishers.publish(topic, make_tf_message if topic == topics.TF else make_message)

    def _has_subscribers(self, topic: topics.Topic) -> bool:
        return any(publishers.has_subscribers(topic) for publishers in self._publishers.values())

    def run(self) -> None:
        """Process the latest scan, repeatedly, until KeyboardInterrupt."""
        while True:
            if not (stages := sorted(self._pipeline.active_stages)):
                self._inputs.discard_clouds()
                continue
            with self._reporter.report_exceptions(stages):
                groups = self._inputs.take_groups()
                if groups or self._inputs.is_timed_out:  # an idle worker leaves the lock free
                    with self._pipeline_lock:
                        self._process_groups(groups)

    def _process_groups(self, groups: list[CloudGroup]) -> None:
        """Run the latest usable scan, and report the faults of the others."""
        stages = sorted(self._pipeline.active_stages)
        latest = next((group for group in reversed(groups) if group.clouds), None)
        for group in groups if stages else ():
            if group is latest or not group.clouds:
                self._submit_scan(group)
                continue
            self._dropped_count += 1
            if warnings := describe_missing_lidars(group.missing_reasons, self._pipeline.settings):
                self._reporter.report(stages, DiagnosticStatus(WARN, "; ".join(warnings)))
        if groups:
            self._next_silence_report_time = 0 if latest else monotonic() + _SILENCE_REPORT_PERIOD
        if self._inputs.is_timed_out:
            self._outputs.invalidate_pose()
            if monotonic() >= self._next_silence_report_time:
                self._next_silence_report_time = monotonic() + _SILENCE_REPORT_PERIOD
                level = WARN if self._cloud_subscriber.is_waiting_for_clock else ERROR
                message = self._cloud_subscriber.diagnose_missing_input()
                self._reporter.report(stages, DiagnosticStatus(level, message))

    def _submit_scan(self, group: CloudGroup) -> None:
        if group.clouds and (cloud := group.clouds[0].cloud) and not self._has_received_scan:
            self._has_received_scan = True
            self._wait_for_mounting(cloud.frame)
        outcome = self._outputs.begin(group)
        for stage, status in outcome.statuses.items():
            self._reporter.report([stage], status)
        if outcome.job is None or outcome.cloud is None:
            return
        if outcome.job.odometry:
            self._log_point_times(outcome.cloud.times.description)
        run_stage = partial(self._run_stage, outcome)
        self._scheduler.submit(outcome.job, run_stage, scan_period=self._inputs.layer.period)

    def _wait_for_mounting(self, frame: str) -> None:
        """Without it, the first scan's TF would give the sensor a second parent."""
        node, tf = next(iter(self._nodes.values())), self._motion_subscriber.motion_buffer.tf
        deadline = monotonic() + _MOUNTING_TIMEOUT
        if node.count_publishers(node.resolve_topic_name(topics.TF_STATIC.name)):
            while frame not in tf.get_frames() and monotonic() < deadline:
                sleep(0.01)

    def _log_point_times(self, description: str) -> None:
        if description != self._point_times_description:
            self._point_times_description = description
            self._logger.info(f"per-point time: {description}", throttle_duration_sec=10)

    def _run_stage(self, outcome: ScanOutcome, stage: str) -> None:
        with self._reporter.report_exceptions([stage]):
            self._outputs.run_stage(outcome, stage)
            latency = {"latency (ms)": f"{(monotonic_ns() - outcome.group.arrival_ns) / 1e6:.1f}"}
            warning = self._cloud_subscriber.diagnose_message_loss()
            loss_status = DiagnosticStatus(WARN, warning) if warning else None
            self._publishers[stage].count_scan()
            self._reporter.report(
                [stage],
                combine_statuses(outcome.statuses[stage], loss_status),
                lambda: latency | outcome.duration_values | outcome.cloud_values,
            )

    def _get_diagnostic_values(self, stage: str) -> dict[str, object]:
        pose_outputs, is_localizer = self._outputs.pose_outputs, stage == "localizer"
        dropped_count = self._dropped_count + self._inputs.overflow_count
        dropped_count += 0 if is_localizer else self._scheduler.dropped_count  # in the background
        return {
            "topic": self._cloud_subscriber.topic,
            "dropped scans": dropped_count,
            "device": getattr(self._pipeline, stage).device,
            **({"state": pose_outputs.state} if is_localizer and pose_outputs else {}),
        }
