"""Merges a group of clouds into one scan, and looks up its context."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import Context
from pt3_perception.core.errors import InputError
from pt3_perception.core.lidars import LidarRows
from pt3_perception.core.poses import transform_points
from pt3_perception.core.settings.pipeline import PipelineSettings
from pt3_perception.core.state import Stateful
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros.frames import SensorFrames
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.runtime.inputs.cloud_group import CloudGroup, get_end_ns, get_lidar_name
from pt3_perception.runtime.inputs.sensor_frame import is_fixed_frame, restore_sensor_frame

OUTPUT_TF_TOLERANCE = 0.02
"""Seconds by which TF may lag a scan for `output_frame`: at 10 m/s, boxes move by 0.2 m."""
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ScanInput:
    """What the pipeline gets for one scan: `cloud.scan` and `context`."""

    cloud: Cloud
    context: Context
    sensor_frames: SensorFrames
    end_ns: int
    """The time of the last point."""
    warnings: tuple[str, ...]


class ScanBuilder(Stateful):
    """Call `build` in order of the scans. Its results do not depend on the pipeline's."""

    state_attributes = ("_previous_ns", "_merged_frame", "_untimed_indices")

    def __init__(self, motion_buffer: MotionBuffer) -> None:
        self._motion_buffer = motion_buffer
        self._previous_ns: int | None = None
        self._merged_frame: str | None = None
        self._untimed_indices: list[int] = []  # the LiDARs whose unusable point times were logged

    def build(self, group: CloudGroup, settings: PipelineSettings) -> ScanInput:
        """Raises InputError if `group` has no usable cloud."""
        buffer, frames = self._motion_buffer, settings.frames
        clouds, reasons = {}, dict(group.missing_reasons)
        for received in group.clouds:
            assert received.cloud is not None
            index = received.lidar_index
            try:
                clouds[index] = restore_sensor_frame(received.cloud, buffer.tf, settings, index)
            except InputError as error:
                reasons[index] = str(error)
        if not clouds:
            raise InputError(reasons[group.clouds[0].lidar_index] if group.clouds else group.error)
        if frames.extra_points:
            cloud, lidars = self._merge_clouds(clouds, reasons, settings)
        else:
            cloud = clouds[0]
            lidars = (LidarRows(0, cloud.points.size, _get_sensor_pose(cloud)),)
        sensor_frames = SensorFrames(buffer.tf, frames, cloud.frame, cloud.stamp_ns)
        named_frames = self._lookup_named_frames(sensor_frames, settings)
        footprint_from_scan, height = sensor_frames.footprint_from_sensor, None
        if footprint_from_scan is not None:
            height = float(transform_points(footprint_from_scan, cloud.scan.origin)[2])
        context = Context(
            sensor_frames.leveled_base_from_sensor,
            height,
            frames=named_frames,
            lidars=lidars,
            has_verified_stamp=True,
        )
        stamps_ns = self._previous_ns, cloud.stamp_ns, get_end_ns(cloud)
        context = buffer.fill_context(context, cloud.frame, sensor_frames.odom_frame, *stamps_ns)
        self._previous_ns = cloud.stamp_ns
        warnings = [
            *dict.fromkeys(received.warning for received in group.clouds if received.warning),
            *describe_missing_lidars(reasons, settings),
            *(
                f"the `body` box in {name} is not applied: TF has no transform from {cloud.frame}"
                for name in settings.body_frames
                if named_frames[name] is None
            ),
        ]
        if is_fixed_frame(cloud.frame, frames):
            warnings.append(
                f"the clouds are in {cloud.frame}, in which TF has no robot, so the sensor is "
                "taken to be at its origin"
            )
        return ScanInput(cloud, context, sensor_frames, stamps_ns[2], tuple(warnings))

    def _lookup_named_frames(
        self, sensor_frames: SensorFrames, settings: PipelineSettings
    ) -> dict[str, Array | None]:
        """`Context.frames`. It lacks an `output_frame` that is the localizer's to define."""
        transforms = {
            name: sensor_frames.lookup_from_sensor(sensor_frames.resolve_frame(name))
            for name in settings.body_frames
        }
        if name := settings.frames.output_frame:
            tf, frame = self._motion_buffer.tf, sensor_frames.resolve_frame(name)
            is_own_frame = frame == sensor_frames.map_frame or (
                frame == sensor_frames.odom_frame and not sensor_frames.has_external_odom
            )
            if not is_own_frame or tf.is_connected(frame, sensor_frames.sensor_frame):
                lookup = frame, sensor_frames.sensor_frame, sensor_frames.stamp_ns
                transforms[name] = tf.lookup(*lookup, OUTPUT_TF_TOLERANCE)
        return transforms

    def _merge_clouds(
        self, clouds: dict[int, Cloud], reasons: dict[int, str], settings: PipelineSettings
    ) -> tuple[Cloud, tuple[LidarRows, ...]]:
        """Merge `clouds`, by LiDAR index, at the first one's stamp. Adds to `reasons`."""
        buffer, frames, first = self._motion_buffer, settings.frames, next(iter(clouds.values()))
        # While the first LiDAR sends nothing its frame stays in use, to keep odometry continuous.
        frame = first.frame if 0 in clouds or not self._merged_frame else self._merged_frame
        odom_frame = SensorFrames(buffer.tf, frames, frame, first.stamp_ns).odom_frame
        tables, lidars, row_count = [], [], 0
        for index in range(1 + len(frames.extra_points)):
            cloud, pose = clouds.get(index), None
            if cloud:
                tolerance = frames.transform_tolerance
                if (
                    pose := buffer.tf.lookup(frame, cloud.frame, cloud.stamp_ns, tolerance)
                ) is None:
                    reasons[index] = f"TF has no transform from its frame {cloud.frame} to {frame}"
            if cloud is None or pose is None:
                lidars.append(LidarRows(row_count, row_count))
                continue
            if time_offset := (cloud.stamp_ns - first.stamp_ns) / 1e9:
                motion = buffer.lookup_motion(frame, odom_frame, first.stamp_ns, cloud.stamp_ns)
                if motion is not None:
                    pose, time_offset = motion @ pose, 0.0
            if (problem := cloud.scan.time_problem) and index not in self._untimed_indices:
                self._untimed_indices.append(index)
                _logger.warning("the LiDAR in %s is not deskewed: %s", cloud.frame, problem)
            tables.append(table := _extract_columns(cloud, pose.astype(np.float32), index))
            start, row_count = row_count, row_count + len(table["x"])
            lidars.append(LidarRows(start, row_count, pose @ _get_sensor_pose(cloud), time_offset))
        if not tables:
            raise InputError(reasons[next(iter(clouds))])
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        if not columns["time"].any():
            del columns["time"]
        self._merged_frame = frame
        points = Cloud.from_columns(columns).points
        sensor_pose = first.sensor_pose if first.frame == frame else None
        return Cloud(points, first.stamp_ns, frame, sensor_pose), tuple(lidars)


def describe_missing_lidars(reasons: Mapping[int, str], settings: PipelineSettings) -> list[str]:
    return [
        f"{get_lidar_name(index, settings.frames)} is left out: {reason}"
        for index, reason in sorted(reasons.items())
    ]


def _get_sensor_pose(cloud: Cloud) -> Array:
    return np.eye(4) if cloud.sensor_pose is None else cloud.sensor_pose


def _extract_columns(cloud: Cloud, target_from_cloud: Array, lidar_index: int) -> dict[str, Array]:
    """Return the merged cloud's fields for the valid points of `cloud`."""
    scan, rows = cloud.scan, np.flatnonzero(cloud.scan.valid)
    intensity, time = (
        np.zeros(len(rows), "f4") if values is None else np.nan_to_num(values[rows].astype("f4"))
        for values in (scan.intensity, scan.time)
    )
    # Intensity scales differ by sensor: normalize the typical value to 1. With none, use 1.
    typical_intensity = np.sqrt(intensity.clip(0)).mean() ** 2 if intensity.any() else 0
    xyz = transform_points(target_from_cloud, scan.xyz.take(rows, axis=0)).astype(np.float32)
    return {
        **dict(zip("xyz", xyz.T, strict=True)),
        "intensity": intensity / typical_intensity if typical_intensity else intensity + 1,
        "time": time,
        "lidar": np.full(len(rows), lidar_index, np.uint8),
    }
