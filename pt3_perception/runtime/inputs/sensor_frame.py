"""Finds the LiDAR of a cloud that is published in another frame, such as `odom` or `base_link`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.inputs import FrameSettings
from pt3_perception.core.settings.pipeline import PipelineSettings
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros.frame_names import is_lidar_frame, is_world_frame, matches_frame
from pt3_perception.io.ros.tf_buffer import TransformBuffer

_MAX_HOUSING_SIZE = 0.2
"""Meters within which several frames, such as a LiDAR's mount and its optics, are one sensor."""


def is_fixed_frame(frame: str, settings: FrameSettings) -> bool:
    """Whether a cloud in `frame` is in the world, and not in a frame that moves with its sensor."""
    return is_world_frame(frame, settings) and not is_lidar_frame(frame)


def restore_sensor_frame(
    cloud: Cloud, tf: TransformBuffer, pipeline_settings: PipelineSettings, lidar_index: int = 0
) -> Cloud:
    """Transform a cloud in a world frame to its sensor's; give one in the base's its sensor's pose.

    A cloud is unchanged if TF knows no sensor.

    Raises:
        InputError: TF does not give that sensor's pose at the cloud's stamp.
    """
    settings = pipeline_settings.frames
    sensor_frame = "" if lidar_index else settings.sensor_frame
    is_in_world = is_fixed_frame(cloud.frame, settings)
    is_in_base = any(matches_frame(cloud.frame, n) for n in (settings.base_frame, "base_footprint"))
    # A configured `sensor_height` is that of the cloud's frame, so the origin must stay there.
    has_height = any(stage.sensor_height is not None for stage in pipeline_settings.stages)
    if not sensor_frame and is_in_world:
        sensor_frame = _find_lidar_frame(cloud, tf, settings)
        sensor_frame = sensor_frame or _find_robot_frame(cloud.frame, tf, settings)
    elif not sensor_frame and is_in_base and not has_height and not is_lidar_frame(cloud.frame):
        sensor_frame = _find_lidar_frame(cloud, tf, settings)
    if not sensor_frame or sensor_frame == cloud.frame:
        return cloud
    frames = (sensor_frame, cloud.frame) if is_in_world else (cloud.frame, sensor_frame)
    if (pose := tf.lookup(*frames, cloud.stamp_ns, settings.transform_tolerance)) is None:
        raise InputError(
            f"the cloud is in {cloud.frame}, and TF has no transform from there to the sensor's "
            f"frame {sensor_frame} at its stamp: check TF, or set sensor_frame"
        )
    return cloud.transform(pose, sensor_frame) if is_in_world else replace(cloud, sensor_pose=pose)


def _list_descendants(tf: TransformBuffer, frame: str) -> list[str]:
    """`frame` and its subtree, with parents before their children."""
    frames = [frame]
    for parent in frames:
        frames += tf.get_children(parent)
    return frames


def _find_lidar_frame(cloud: Cloud, tf: TransformBuffer, settings: FrameSettings) -> str:
    """The deepest frame named like a LiDAR, if all of those are at one position; else empty."""
    frames = _list_descendants(tf, tf.get_chain_to_root(cloud.frame)[-1])
    lidar_frames = [f for f in frames if is_lidar_frame(f) and not is_world_frame(f, settings)]
    poses = (
        tf.lookup(lidar_frames[-1], frame, cloud.stamp_ns, settings.transform_tolerance)
        for frame in lidar_frames
    )
    is_unique = all(
        pose is not None and np.linalg.norm(pose[:3, 3]) < _MAX_HOUSING_SIZE for pose in poses
    )
    return lidar_frames[-1] if lidar_frames and is_unique else ""


def _find_robot_frame(world_frame: str, tf: TransformBuffer, settings: FrameSettings) -> str:
    """The only base in the tree of `world_frame`, or else the only frame on a world frame."""
    frames = _list_descendants(tf, tf.get_chain_to_root(world_frame)[-1])
    if (base_frame := settings.add_prefix(settings.base_frame)) in frames:
        return base_frame
    bases = [f for f in frames if matches_frame(f, settings.base_frame) and not is_lidar_frame(f)]
    roots = [
        child
        for frame in frames
        if is_world_frame(frame, settings)
        for child in tf.get_children(frame)
        if not is_world_frame(child, settings) and not tf.is_static(child)
    ]
    return next((names[0] for names in (bases, roots) if len(names) == 1), "")
