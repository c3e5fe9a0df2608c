"""The terrain's ROS messages: an OccupancyGrid and a LaserScan."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.terrain import OccupancyGrid, Terrain
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import messages, topics
from pt3_perception.runtime.pose_outputs import Publish
from pt3_perception.terrain.planar_views import align_grid, compute_ranges, is_upright

FramePose = tuple[str, Array]
"""A TF frame's name, and the 4x4 transform from the scan's frame to it."""


def publish_terrain(
    publish: Publish, terrain: Terrain, stamp_ns: int, base: FramePose, odom: FramePose | None
) -> messages.DiagnosticStatus | None:
    """Publish the grid and the scan. Returns a warning with `terrain.problems`, if there are any.

    The grid is in `odom` where possible, since Nav2 applies the latest TF to it, not its stamp's.
    """
    grid, problems = terrain.grid, terrain.problems
    grid_frame = odom if odom and is_upright(grid, odom[1]) else base
    publish(topics.OCCUPANCY_GRID, lambda: make_occupancy_grid(grid, stamp_ns, grid_frame))
    if is_upright(grid, base[1]):
        publish(topics.LASER_SCAN, lambda: make_laser_scan(grid, stamp_ns, base))
    return messages.DiagnosticStatus(messages.WARN, "; ".join(problems)) if problems else None


def make_occupancy_grid(
    grid: OccupancyGrid, stamp_ns: int, frame: FramePose
) -> messages.MessageDict:
    """In an upright `frame` the grid is aligned with its axes: Nav2 ignores the orientation."""
    (name, frame_from_scan), values = frame, grid.values
    header, origin = make_header(stamp_ns, name), frame_from_scan @ grid.scan_from_grid
    if is_upright(grid, frame_from_scan):
        values, position = align_grid(grid, frame_from_scan)
        origin = make_yaw_transform(0, position)
    metadata = {
        "map_load_time": header["stamp"],
        "resolution": grid.resolution,
        "width": values.shape[1],
        "height": values.shape[0],
        "origin": messages.make_pose(origin),
    }
    return {"header": header, "info": metadata, "data": values.reshape(-1)}


def make_laser_scan(grid: OccupancyGrid, stamp_ns: int, frame: FramePose) -> messages.MessageDict:
    """A full circle around the origin of the upright `frame`, all at one instant."""
    ranges, max_range = compute_ranges(grid, frame[1])
    increment = 2 * np.pi / len(ranges)
    return {
        "header": make_header(stamp_ns, frame[0]),
        "angle_min": -np.pi,
        "angle_max": np.pi - increment,
        "angle_increment": increment,
        "range_max": max_range,
        "ranges": ranges,
    }
