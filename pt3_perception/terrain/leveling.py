"""Scan normalization: any sensor's points and intensity, as the networks were trained on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.body import locate_body_boxes
from pt3_perception.core.context import NO_CONTEXT, Context
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_leveling_transform, make_yaw_transform, transform_points
from pt3_perception.core.scan import MAX_POINTS, Scan
from pt3_perception.core.settings.inputs import SensorSettings
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.terrain import ground
from pt3_perception.terrain.leveling_plane import choose_plane
from pt3_perception.terrain.plane import Plane, find_plane, make_level_plane
from pt3_perception.terrain.point_features import (
    select_valid_points,
    set_features,
    transform_in_place,
)
from pt3_perception.terrain.polar_grid import PolarPoints, bin_points, interpolate_polar
from pt3_perception.terrain.seed import choose_seed, find_nearest_flat_returns
from pt3_perception.terrain.surface import GroundSurface, Seed, estimate_surface

_DEFAULT_SETTINGS = SensorSettings()
Heights = Literal["surface", "height_field"]
"""The ground model of a network's input: the surface, or the height field of format 1 weights."""


class ScanGround(NamedTuple):
    """The intermediate results of `normalize_scan` that the terrain analysis continues from."""

    polar: PolarPoints
    surface: GroundSurface
    heights: Array
    """(N,) contiguous heights (m) of the points above `surface`."""
    seed: Seed
    mounting_warning: str
    """How TF contradicts the measured ground, which was used in its place; otherwise empty."""


@dataclass(frozen=True, eq=False)
class LeveledScan:
    """A scan's valid points with z up, the sensor above the origin and the ground at z = 0."""

    points: Array
    """(N, 5) float32: x, y, z, height above the local ground, and intensity in 0..1."""
    point_indices: Array
    """(N,) index of each point in `scan`."""
    leveled_from_scan: Array
    """4x4 transform."""
    height_field: Array
    """The local ground, for `ground.interpolate_ground_height`."""
    scan: Scan
    is_normalized: bool
    """False if the `normalize` setting is off, so that the points are in the scan's frame."""
    ground: ScanGround
    ground_problem: str = ""
    """Why the ground is unknown; empty if it is known. If set, the frame is still rigid, with z
    along the configured up direction, but heights are meaningless."""

    def require_ground(self) -> LeveledScan:
        """Return `self`, or raise `InputError` with `ground_problem`."""
        if self.ground_problem:
            raise InputError(self.ground_problem)
        return self

    def with_heights(self, heights: Heights) -> LeveledScan:
        """The scan whose `points` and `height_field` follow that ground model; computed once."""
        if heights == "surface":
            return self
        if self not in _HEIGHT_FIELD_SCANS:
            points, field = self.points.copy(), ground.estimate_height_field(self.points)
            points[:, HEIGHT_COLUMN] = points[:, 2] - ground.interpolate_ground_height(
                field, points
            )
            _HEIGHT_FIELD_SCANS[self] = replace(self, points=points, height_field=field)
        return _HEIGHT_FIELD_SCANS[self]

    def with_seed(self, seed: Seed) -> LeveledScan:
        """The scan with the heights of a surface that is grown from `seed`."""
        polar, points = self.ground.polar, self.points.copy()
        surface = estimate_surface(polar, seed, self.sensor_height)
        heights = points[:, 2] - interpolate_polar(surface.z, polar.rings, polar.sectors)
        points[:, HEIGHT_COLUMN] = heights
        scan_ground = self.ground._replace(surface=surface, heights=heights, seed=seed)
        return replace(self, points=points, height_field=surface.z, ground=scan_ground)

    def expand_to_scan(self, values: Array, fill_value: float) -> Array:
        """Expand the (N,) `values` of `points` to all rows of `scan`, with `fill_value`."""
        if len(values) == len(self.scan):
            return np.ascontiguousarray(values)
        scan_values = np.full(len(self.scan), fill_value, values.dtype)
        scan_values[self.point_indices] = values
        return scan_values

    @property
    def sensor_height(self) -> float:
        return float(transform_points(self.leveled_from_scan, self.scan.origin)[2])


_HEIGHT_FIELD_SCANS: WeakKeyDictionary[LeveledScan, LeveledScan] = WeakKeyDictionary()


def normalize_scan(
    scan: Scan,
    settings: SensorSettings = _DEFAULT_SETTINGS,
    context: Context = NO_CONTEXT,
    find_ground: Callable[[Array], Plane | None] = find_plane,
) -> LeveledScan:
    """Estimate the ground and the intensity scale, and correct for both.

    `settings` override `context`, and both override the estimate. A scan that is upside down,
    shows no ground or contradicts TF has a `ground_problem`; registration can still use it.

    Raises:
        InputError: no stage can use the scan: it is empty, covered, too large or not in meters.
    """
    if len(scan) > MAX_POINTS:
        raise InputError(f"the scan has {len(scan):,} points; the limit is {MAX_POINTS:,}")
    if not len(scan):
        raise InputError("the scan is empty: check the driver and any filter before this node")
    leveled_from_scan = np.eye(4)
    if settings.normalize:
        up = np.array(settings.up or (np.eye(4) if context.base is None else context.base)[2, :3])
        rotation = make_leveling_transform(up / np.linalg.norm(up))
        leveled_from_scan = rotation @ make_yaw_transform(0, -scan.origin)
    body = locate_body_boxes(settings, context.base, context.frames)
    points, point_indices = select_valid_points(scan, leveled_from_scan, body)
    height = context.height if settings.sensor_height is None else settings.sensor_height
    configured = None if height is None else make_level_plane(height)
    measured, dominant, problem, warning = find_ground(points), make_level_plane(0), "", ""
    if settings.normalize:
        plane, problem, warning = choose_plane(points, measured, settings, context.height)
        correction = make_leveling_transform(plane.normal)
        correction[2, 3] = plane.offset
        leveled_from_scan = correction @ leveled_from_scan
        transform_in_place(points, correction)
        configured = configured and configured.transform(correction)
    else:
        dominant = measured or configured or dominant
    polar = bin_points(points)
    seed = choose_seed(find_nearest_flat_returns(polar), dominant, configured)
    surface = estimate_surface(polar, seed, transform_points(leveled_from_scan, scan.origin)[2])
    ground_z = interpolate_polar(surface.z, polar.rings, polar.sectors)
    heights = set_features(points, ground_z, scan.intensity, point_indices, settings)
    return LeveledScan(
        points,
        point_indices,
        leveled_from_scan,
        surface.z,
        scan,
        settings.normalize,
        ScanGround(polar, surface, heights, seed, warning),
        problem,
    )
