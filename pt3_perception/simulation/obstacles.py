"""Voxel shapes, such as generated ones, as obstacles beside the sensor's route."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from pt3_perception.core.classes import BOX_CLASSES, POINT_CLASS_BY_BOX_CLASS
from pt3_perception.ops.shape_voxelization import Shape
from pt3_perception.simulation.objects import RoadUser
from pt3_perception.simulation.solids import BOX, make_solid
from pt3_perception.simulation.world import Actor, World

_MAX_RESOLUTION = 32
"""Voxels along each axis, which bounds the number of solids in a shape."""


@dataclass(frozen=True)
class _Layout:
    first_station: float = 12.0
    """Meters from the start of the route to the first obstacle."""
    spacing: float = 10.0
    """Meters between consecutive obstacles."""
    clearance: float = 1.5
    """Lateral meters between the obstacles and the route, and kept free of actors behind them."""


_LAYOUT = _Layout()


def _convert_shape(shape: Shape) -> RoadUser:
    """Convert `shape` to one box for each run of occupied voxels along y, standing on z = 0."""
    grid = shape.coarsened(_MAX_RESOLUTION).grid
    voxel_size, voxel_indices = shape.size / len(grid), np.argwhere(grid)
    low, high = voxel_indices.min(axis=0), voxel_indices.max(axis=0) + 1
    origin = np.array([*(low + high)[:2] / 2, low[2]])
    edges = np.diff(grid.transpose(0, 2, 1).astype(np.int8), prepend=0, append=0)
    label = POINT_CLASS_BY_BOX_CLASS.get(
        shape.name, "vegetation" if shape.name == "tree" else "other"
    )
    parts = []
    for (x, z, start), (_, _, end) in zip(
        np.argwhere(edges > 0), np.argwhere(edges < 0), strict=True
    ):
        u, v, w = (np.array([x + 0.5, (start + end) / 2, z + 0.5]) - origin) * voxel_size
        parts.append(
            make_solid(
                BOX, label, (u, v, w), (voxel_size, (end - start) * voxel_size, voxel_size), 0.3
            )
        )
    length, width, height = (high - low) * voxel_size
    return RoadUser(shape.name, (length, width, height), parts)


def add_roadside_obstacles(world: World, shapes: Sequence[Shape], length: float) -> None:
    """Repeat `shapes` along the right of the route, and remove the actors in that strip."""
    geometries, station = list(map(_convert_shape, shapes)), _LAYOUT.first_station
    inner_edge = world.sensor_offset - _LAYOUT.clearance
    outer_edge = inner_edge - max(geometry.size[1] for geometry in geometries) - _LAYOUT.clearance
    world.actors = [actor for actor in world.actors if not outer_edge < actor.lateral < inner_edge]
    for index, geometry in enumerate(cycle(geometries)):
        if station > length + _LAYOUT.first_station and index >= len(geometries):
            return
        center, lateral = station + geometry.size[0] / 2, inner_edge - geometry.size[1] / 2
        if geometry.name in BOX_CLASSES:
            world.actors.append(Actor(geometry, center, lateral))
        else:
            world.add_solids(geometry.parts, center, lateral)
        station += geometry.size[0] + _LAYOUT.spacing
