"""The base of every simulated world: a centerline, static solids and road users.

Positions are Frenet coordinates in meters: `station` is the arc length along the centerline, and
`lateral` the offset to its left.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.core.results import Boxes
from pt3_perception.simulation import objects
from pt3_perception.simulation.solids import BOX, YAW, Solid, make_solid

ROUTE_MARGIN = 100.0
"""Meters of scenery before the start of the route and after its end."""
_SLAB_LENGTH = 4.0


@dataclass(frozen=True)
class Actor:
    """A road user that moves parallel to the centerline at `speed` m/s, from `station` at t = 0."""

    geometry: objects.RoadUser
    station: float
    lateral: float
    speed: float = 0.0
    yaw: float = 0.0
    """Radians, relative to the centerline."""
    z_offset: float = 0.0


class Instance(NamedTuple):
    """A road user at one instant."""

    track: int
    geometry: objects.RoadUser
    pose: Array
    """4x4, body to world."""
    speed: float = 0.0


def make_boxes(instances: Sequence[Instance], class_names: tuple[str, ...]) -> Boxes:
    """The boxes of `instances`, in the world frame."""
    centers = [
        transform_points(instance.pose, np.array([0, 0, instance.geometry.size[2] / 2]))
        for instance in instances
    ]
    return Boxes(
        center=np.reshape(centers, (-1, 3)),
        size=np.reshape([instance.geometry.size for instance in instances], (-1, 3)),
        yaw=np.array(
            [np.arctan2(instance.pose[1, 0], instance.pose[0, 0]) for instance in instances]
        ),
        score=np.ones(len(instances)),
        ids=np.array([class_names.index(instance.geometry.name) for instance in instances], int),
        class_names=class_names,
        track=np.array([instance.track for instance in instances]),
        velocity=np.reshape(
            [instance.pose[:3, 0] * abs(instance.speed) for instance in instances], (-1, 3)
        ),
    )


def transform_solids(parts: list[Solid], pose: Array) -> Array:
    """Return `parts` as an array of solids, transformed by a 4x4 `pose` without roll or pitch."""
    rows = np.array(parts)
    rows[:, 1:4] = transform_points(pose, rows[:, 1:4])
    rows[:, YAW] += np.arctan2(pose[1, 0], pose[0, 0])
    return rows


class World:
    """A world that is deterministic in `seed`. Its centerline is straight by default."""

    sensor_offset = 0.0
    """The lateral offset (m) of the sensor's route."""

    def __init__(self, seed: int, length: float) -> None:
        self._rng = np.random.default_rng(seed)
        self._stations = np.arange(-2 * ROUTE_MARGIN, length + 2 * ROUTE_MARGIN)
        self._loop_length: float | None = None
        self.actors: list[Actor] = []
        self._static_groups: list[Array] = []
        self._set_heading(np.zeros(len(self._stations)))

    def _set_heading(self, heading: Array) -> None:
        """Rebuild the centerline from its `heading` (rad) at each of `_stations`, 1 m apart."""
        self._heading = heading
        self._centerline = np.cumsum([np.cos(heading), np.sin(heading)], axis=1)

    @cached_property
    def static_solids(self) -> Array:
        """All static solids in the world frame. Cached: solids added after first use are missed."""
        return np.concatenate(self._static_groups)

    def compute_pose(
        self, station: float, lateral: float, yaw: float = 0.0, z_offset: float = 0.0
    ) -> Array:
        """Return the 4x4 world pose at a Frenet position; `yaw` is relative to the centerline."""
        station = station % self._loop_length if self._loop_length else station
        x, y, heading = (
            float(np.interp(station, self._stations, v)) for v in (*self._centerline, self._heading)
        )
        offset = make_yaw_transform(yaw, (0, lateral, z_offset))
        return make_yaw_transform(heading, (x, y, 0)) @ offset

    def locate_actors(self, time: float) -> list[tuple[int, Actor, Array]]:
        """Return the track id, actor and 4x4 pose of each road user in the world at `time` s."""
        advanced = (
            (track, actor, actor.station + actor.speed * time)
            for track, actor in enumerate(self.actors)
        )
        return [
            (track, actor, self.compute_pose(station, actor.lateral, actor.yaw, actor.z_offset))
            for track, actor, station in advanced
            if self._loop_length or self._stations[0] < station < self._stations[-1]
        ]

    def add_solids(
        self, parts: list[Solid], station: float, lateral: float, yaw: float = 0.0
    ) -> None:
        """Add `parts` as static solids at a Frenet position."""
        self._static_groups.append(
            transform_solids(parts, self.compute_pose(station, lateral, yaw))
        )

    def _add_strip(
        self,
        label: str,
        start: float,
        end: float,
        lateral: float,
        width: float,
        top: float,
        reflectivity: float,
        step: float = _SLAB_LENGTH,
    ) -> None:
        """Add ground slabs about `step` m long from station `start` to `end`, up to z = `top`."""
        count = max(1, round((end - start) / step))
        length = (end - start) / count
        size = (length + 0.1 + abs(lateral) * 0.05, width, 1.0)
        grass_depth = 0.06 if label == "terrain" else 0.0
        slab = make_solid(BOX, label, (0, 0, top - 0.5), size, reflectivity, depth=grass_depth)
        for index in range(count):
            self.add_solids([slab], start + (index + 0.5) * length, lateral)

    def _sample_stations(self, start: float, end: float, per_meter: float) -> Array:
        """Sample stations in [`start`, `end`) from a Poisson process."""
        return self._rng.uniform(start, end, self._rng.poisson((end - start) * per_meter))
