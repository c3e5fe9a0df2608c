"""Result types of the segmenter, detector and pipeline."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.pose_results import Fix
from pt3_perception.core.poses import make_block_rotation, transform_points
from pt3_perception.core.terrain import Terrain

UNLABELED = 255
"""The class id of an invalid or unlabeled point."""
Scores = dict[str, dict[str, float]]
"""Metric values, by row title and then by metric name."""


def format_number(value: float) -> str:
    """Format with 3 significant digits; an int, or a magnitude from 100, with no decimals."""
    return f"{value:.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:#.3g}"


@dataclass(frozen=True, eq=False)
class Labels:
    """One class per input point, in input order. Invalid points have id 255 and confidence 0."""

    ids: Array
    """(N,) indices into `class_names`."""
    confidence: Array
    """(N,) values from 0 to 1."""
    class_names: tuple[str, ...]
    ground: Array
    """(N,) mask of the points that a robot can drive on: the terrain's ground."""
    movable: Array
    """(N,) mask of points whose class can move."""
    warning: str = ""
    """Why the labels are unreliable, if the scene is out of distribution; otherwise empty."""
    moving: Array | None = None
    """(N,) mask of points on something that moves over the ground. None for a single scan."""

    @property
    def obstacles(self) -> Array:
        """(N,) mask of the valid points that are not ground, of any class."""
        return np.asarray((self.ids != UNLABELED) & ~self.ground)


@dataclass(frozen=True, eq=False)
class Boxes:
    """N oriented boxes in the scan's frame."""

    center: Array
    """(N, 3) geometric centers (m)."""
    size: Array
    """(N, 3) length, width and height (m)."""
    yaw: Array
    """(N,) heading (rad) about +z."""
    score: Array
    ids: Array
    """(N,) indices into `class_names`."""
    class_names: tuple[str, ...]
    track: Array | None = None
    """(N,) track ids; None before tracking."""
    velocity: Array | None = None
    """(N, 3) m/s along the scan's axes."""
    covariance: Array | None = None
    """(N, 6, 6) over position and then rotation, about the scan's axes."""
    up: Array = field(default_factory=lambda: np.array([0.0, 0.0, 1.0]))
    """The boxes' height axis in the scan's frame: +z unless the sensor is tilted."""
    velocity_covariance: Array | None = None
    """(N, 3, 3) along the scan's axes; None before tracking."""
    yaw_rate: Array | None = None
    """(N,) rad/s at which the direction of motion turns about `up`; None before tracking."""

    def __len__(self) -> int:
        return len(self.center)

    def __getitem__(self, rows: Array) -> Boxes:
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "up"}
        selected = {name: v[rows] for name, v in values.items() if isinstance(v, np.ndarray)}
        return replace(self, **selected)  # type: ignore[arg-type]

    @property
    def names(self) -> list[str]:
        """The class name of each box."""
        return [self.class_names[i] for i in self.ids]

    @property
    def values(self) -> Array:
        """(N, 7): center, size and yaw."""
        return np.column_stack([self.center, self.size, self.yaw])

    @property
    def rotation(self) -> Array:
        """(N, 3, 3) matrices whose columns are each box's length, width and height axes."""
        lateral = np.column_stack([-np.sin(self.yaw), np.cos(self.yaw), np.zeros(len(self))])
        x, y, z = self.up
        cross_with_up = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])  # `np.cross` is far slower
        forward = lateral @ cross_with_up * np.copysign(1, z)
        forward /= np.linalg.norm(forward, axis=1, keepdims=True)
        rotation = np.empty((len(self), 3, 3))
        rotation[..., 0], rotation[..., 1] = forward, -forward @ cross_with_up
        rotation[..., 2] = self.up
        return rotation

    def transformed(self, pose: Array) -> Boxes:
        """Return the boxes in another frame, given the 4x4 `pose` from theirs to that one."""
        rotation, block_rotation = pose[:3, :3], make_block_rotation(pose[:3, :3])
        forward = self.rotation[:, :, 0] @ rotation.T
        return replace(
            self,
            center=transform_points(pose, self.center),
            yaw=np.arctan2(forward[:, 1], forward[:, 0]),
            velocity=None if self.velocity is None else self.velocity @ rotation.T,
            covariance=None
            if self.covariance is None
            else block_rotation @ self.covariance @ block_rotation.T,
            up=rotation @ self.up,
            velocity_covariance=None
            if self.velocity_covariance is None
            else rotation @ self.velocity_covariance @ rotation.T,
        )


@dataclass(frozen=True, eq=False)
class Result:
    """The pipeline's output for one scan. A disabled or failed stage's field is None."""

    labels: Labels | None
    boxes: Boxes | None
    fix: Fix | None
    over_ground: bool = True
    """False if the ego-motion is unknown, so that velocities are relative to the sensor."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Processing time (s), by stage."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why each failed stage could not use the scan, by stage. Under `terrain`: a fault of the
    sensor or its mounting, despite which the results are correct."""
    terrain: Terrain | None = None
    """From the segmenter's stage, or else the detector's."""
    unknown_boxes: Boxes | None = None
    """Tracked free-standing obstacles that are in none of `boxes`. None if `boxes` is."""
    predicted_boxes: Boxes | None = None
    """Confirmed tracks that this scan misses, at their predicted positions. None if `boxes` is."""
