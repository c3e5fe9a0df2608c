"""Turns the LiDARs' messages into one group of validated, synchronized clouds for each scan."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pt3_perception.core.settings.pipeline import PipelineSettings
from pt3_perception.io.clouds.lazy_cloud import LazyCloud
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.bag_events import Event
from pt3_perception.io.ros.frame_names import is_world_frame
from pt3_perception.io.ros.frames import SensorFrames
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.runtime.inputs.cloud_group import CloudGroup, get_end_ns, get_lidar_name
from pt3_perception.runtime.inputs.received_cloud import ReceivedCloud
from pt3_perception.runtime.inputs.stamp_validator import StampValidator
from pt3_perception.runtime.inputs.sweep_assembler import SweepAssembler
from pt3_perception.runtime.inputs.synchronizer import CloudSynchronizer, Pairing


@dataclass(frozen=True)
class _TimeoutRule:
    period_count: float = 3.0
    """The default `input_timeout`, in scan periods."""
    initial_timeout: float = 3.0
    """Seconds: the default until two clouds have given the period."""
    max_age_ns: int = 3600 * 10**9
    """A stamp that is older than this is on another clock, so the scan's age is unknown."""
    tf_lead_ns: int = 500_000_000
    """After a backward clock jump, transforms this far past the scan are from before the jump."""
    max_link_aging: float = 0.5
    """Seconds by which one scan ages TF's links. A longer interval may be a pause in playback."""


_RULE = _TimeoutRule()


class InputLayer:
    """Call `add_cloud` and `poll` from one thread, with times on one monotonic clock.

    `is_live` is false for a recording, where it costs nothing to look ahead.
    """

    def __init__(
        self,
        settings: PipelineSettings,
        motion_buffer: MotionBuffer,
        *,
        is_live: bool = False,
    ) -> None:
        self.settings, self._motion_buffer = settings, motion_buffer
        frames = settings.frames
        lidar_count = 1 + len(frames.extra_points)
        self._validators = [
            StampValidator(
                allows_identical_clouds=frames.allow_identical_clouds, has_lookahead=not is_live
            )
            for _ in range(lidar_count)
        ]
        self._assemblers = [SweepAssembler() for _ in range(lidar_count)]
        self._synchronizer = CloudSynchronizer(
            lidar_count, round(frames.sync_timeout * 1e9), self._is_motion_ready
        )
        self._now_ns = 0
        self._fresh_ns: dict[int, int] = {}  # by LiDAR, the arrival of its last usable cloud
        self._first_trigger_ns: int | None = None
        self._last_trigger_ns: int | None = None  # the arrival of the last usable scan
        self._last_stamp_ns, self._was_failing = 0, False

    @property
    def is_waiting(self) -> bool:
        """Whether a scan waits for other messages, so that `poll` should be called again soon."""
        return self._synchronizer.is_waiting

    @property
    def period(self) -> float:
        """The seconds between scans; infinite until it has been measured."""
        return self._synchronizer.period_ns / 1e9 if self._synchronizer.has_period else math.inf

    @property
    def timeout(self) -> float:
        """The setting `input_timeout`, or its default (s)."""
        default = _RULE.period_count * self.period
        default = default if math.isfinite(default) else _RULE.initial_timeout
        return self.settings.frames.input_timeout or default

    def get_silence(self, now_ns: int | None = None) -> float | None:
        """Seconds from the last usable cloud to `now_ns`, or to the last poll. None without one."""
        now_ns = self._now_ns if now_ns is None else now_ns
        return (now_ns - max(self._fresh_ns.values())) / 1e9 if self._fresh_ns else None

    def iterate_groups(self, events: Iterable[Event]) -> Iterator[CloudGroup]:
        """Yield a recording's scans. Each must be built before the iteration continues."""
        now_ns, last_time_ns = 0, None
        for time_ns, topic, message in events:
            now_ns += 0 if last_time_ns is None else max(time_ns - last_time_ns, 0)
            last_time_ns = time_ns
            if topic == topics.INPUT:
                yield from self.add_cloud(message, now_ns)
            else:
                self._motion_buffer.add_message(topic, message)
                yield from self.poll(now_ns)
        yield from self.poll(now_ns, is_final=True)

    def add_cloud(self, lazy_cloud: LazyCloud, arrival_ns: int) -> Iterator[CloudGroup]:
        """Decode `lazy_cloud`, and yield the scans that are overdue or that it completes."""
        yield from self.poll(arrival_ns)
        received = ReceivedCloud.decode(lazy_cloud, arrival_ns)
        if lazy_cloud.receive_ns is None:  # a file has no driver and no transport to check
            clouds, header = [received] if received.cloud else [], received.header
            yield CloudGroup(clouds, {}, received.error, header and header[0], header)
            return
        self._assemble(self._validators[received.lidar_index].add_cloud(received))
        yield from self.poll(arrival_ns)

    def poll(self, now_ns: int, *, is_final: bool = False) -> Iterator[CloudGroup]:
        """Yield the scans that are complete or overdue at `now_ns`; with `is_final`, all."""
        self._now_ns, hold_time_ns = now_ns, math.inf if is_final else now_ns
        for validator, assembler in zip(self._validators, self._assemblers, strict=True):
            self._assemble(validator.poll(hold_time_ns))
            self._synchronize(assembler.poll(hold_time_ns))
        is_starting = any(step.is_starting for step in self._validators) or any(
            step.is_starting for step in self._assemblers
        )
        if not is_starting or self._synchronizer.is_full:
            for pairing in self._synchronizer.poll(now_ns, is_final=is_final):
                yield self._make_group(pairing)

    def _assemble(self, clouds: Iterable[ReceivedCloud]) -> None:
        for received in clouds:
            self._synchronize(self._assemblers[received.lidar_index].add_cloud(received))

    def _synchronize(self, clouds: Iterable[ReceivedCloud]) -> None:
        for received in clouds:
            self._synchronizer.add_cloud(received)
            if received.cloud:
                self._fresh_ns[received.lidar_index] = received.arrival_ns

    def _is_motion_ready(self, clouds: Sequence[ReceivedCloud]) -> bool:
        """Whether the IMU, the wheels and TF have each reached the clouds' time, or are silent."""
        buffer, settings = self._motion_buffer, self.settings
        if not clouds or not (first := clouds[0].cloud):
            return True
        sensor_frames = SensorFrames(buffer.tf, settings.frames, first.frame, first.stamp_ns)
        frames = [
            sensor_frames.resolve_frame(name)
            for name in (settings.frames.base_frame, *settings.body_frames)
        ]
        if is_world_frame(first.frame, settings.frames):  # its sensor's pose is needed
            frames += buffer.tf.get_children(first.frame)
        if buffer.uses_tf_odometry:
            output_frame = sensor_frames.resolve_frame(settings.frames.output_frame)
            frames += [sensor_frames.odom_frame, output_frame]
        return all(
            buffer.covers(get_end_ns(cloud))
            and all(buffer.tf.covers(name, cloud.frame, cloud.stamp_ns) for name in frames)
            for cloud in (received.cloud for received in clouds)
            if cloud
        )

    def _make_group(self, pairing: Pairing) -> CloudGroup:
        trigger, clouds, reasons = pairing
        previous_ns = self._last_trigger_ns
        interval = 0.0 if previous_ns is None else (trigger.arrival_ns - previous_ns) / 1e9
        was_failing, self._was_failing = self._was_failing, not clouds
        if not clouds:
            return CloudGroup(
                [],
                reasons,
                trigger.error,
                None if previous_ns is None else trigger.stamp_ns,
                trigger.header,
                keeps_pose=trigger.is_stamp_error and interval <= self.timeout,
                arrival_ns=trigger.arrival_ns,
            )
        self._last_trigger_ns = trigger.arrival_ns
        if self._first_trigger_ns is None:
            self._first_trigger_ns = trigger.arrival_ns
        tf, frames = self._motion_buffer.tf, self.settings.frames
        if trigger.is_backward_jump:
            tf.discard_after(trigger.stamp_ns + _RULE.tf_lead_ns)
        aging = min(max(interval, 0), _RULE.max_link_aging)
        tf.expire_links(aging, lambda parent: is_world_frame(parent, frames))
        errors = self._describe_age(clouds[0]), *map(self._describe_outage, reasons)
        # Consecutive stamps mean that the scans were delayed, which `_describe_age` reports.
        stamp_interval = abs(clouds[0].stamp_ns - self._last_stamp_ns) / 1e9
        silence = 0.0 if was_failing else min(interval, stamp_interval)
        self._last_stamp_ns = clouds[0].stamp_ns
        return CloudGroup(
            clouds,
            reasons,
            "; ".join(filter(None, errors)),
            clouds[0].stamp_ns,
            arrival_ns=trigger.arrival_ns,
            wait=max(self._now_ns - trigger.arrival_ns, 0) / 1e9,
            preceding_silence=silence if silence > self.timeout else 0.0,
        )

    def _describe_outage(self, lidar_index: int) -> str:
        """An error if this LiDAR, which a scan lacks, has timed out."""
        frames = self.settings.frames
        own_timeout = _RULE.period_count * self._synchronizer.get_period_ns(lidar_index) / 1e9
        timeout = frames.input_timeout or max(self.timeout, own_timeout)
        fresh_ns = self._fresh_ns.get(lidar_index, self._first_trigger_ns or 0)
        if self._now_ns - fresh_ns <= timeout * 1e9:
            return ""
        name = get_lidar_name(lidar_index, frames)
        return f"{name} has sent no usable cloud within input_timeout ({timeout:.1f} s)"

    def _describe_age(self, received: ReceivedCloud) -> str:
        """An error if the scan is too old to drive on. A stamp may be a period before its end."""
        age_ns = (received.receive_ns or 0) - received.stamp_ns
        limit_ns = self.timeout * 1e9 + self._synchronizer.period_ns
        if not limit_ns < age_ns < _RULE.max_age_ns:
            return ""
        return (
            f"the scan is {age_ns / 1e9:.1f} s old on arrival, more than input_timeout "
            f"({self.timeout:.1f} s): check the driver's latency and its clock"
        )


def iterate_cloud_groups(
    events: Iterable[Event], settings: PipelineSettings, motion_buffer: MotionBuffer
) -> Iterator[CloudGroup]:
    """Yield a recording's scans, and add its motion messages to `motion_buffer`."""
    return InputLayer(settings, motion_buffer).iterate_groups(events)
