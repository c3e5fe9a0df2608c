"""The terrain stage: ground, obstacles, drops, blockage and the grid, from geometry alone."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import NO_CONTEXT, Context
from pt3_perception.core.poses import invert_transform, transform_points
from pt3_perception.core.scan import ScanLike, to_scan
from pt3_perception.core.scan_clock import ScanClock
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.terrain import TerrainSettings
from pt3_perception.core.state import Stateful
from pt3_perception.core.terrain import INVALID, OccupancyGrid, Terrain
from pt3_perception.terrain.blockage import BlockageMonitor, describe_blockage
from pt3_perception.terrain.drops import EDGE_Z, END, START, find_drops
from pt3_perception.terrain.free_space import compute_visibility
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan
from pt3_perception.terrain.mounting import MountingFilter
from pt3_perception.terrain.obstacle_cells import Observation
from pt3_perception.terrain.occupancy import OccupancyFilter, get_range_bin_count
from pt3_perception.terrain.points import (
    add_labeled_obstacles,
    classify_points,
    find_max_ground_z,
    locate_obstacles,
)
from pt3_perception.terrain.polar_grid import SECTOR_BEARINGS
from pt3_perception.terrain.profiles import Limits, build_profiles
from pt3_perception.terrain.surface import get_eye_z

_MIN_PROFILE_RANGE = 40.0  # m: the floor below a drop comes into view far behind its edge
_SLOPE_SAMPLE_COUNT = 1000


class TerrainAnalyzer(Stateful):
    """Calling it is stateless. `update` also uses the earlier scans."""

    state_attributes = ("_clock", "_frame", "_max_ray_slope", "_mounting", "_blockage", "_grid")

    def __init__(self, settings: TerrainSettings) -> None:
        self.settings = settings
        self.reset()

    @classmethod
    def load(cls, **settings: object) -> TerrainAnalyzer:
        """Keywords are the sensor's and the terrain's settings, such as `obstacle_height`."""
        return cls(parse_settings(TerrainSettings, settings))

    def reset(self) -> None:
        """Forget the earlier scans."""
        self._clock, self._frame, self._max_ray_slope = ScanClock(), "", -np.inf
        self._mounting, self._blockage = MountingFilter(), BlockageMonitor()
        resolution = self.settings.grid_resolution
        self._grid = OccupancyFilter(2 * round(self.settings.grid_range / resolution), resolution)

    def __call__(self, scan: ScanLike, context: Context = NO_CONTEXT) -> Terrain:
        """The terrain of one scan. Raises `InputError` if its ground is unknown."""
        return self.analyze(normalize_scan(to_scan(scan), self.settings, context), context)

    def analyze(
        self,
        leveled: LeveledScan,
        context: Context = NO_CONTEXT,
        ground_probabilities: Array | None = None,
    ) -> Terrain:
        """`update` with no earlier scans, and no change of state."""
        return TerrainAnalyzer(self.settings).update(leveled, context, None, ground_probabilities)

    def update(
        self,
        leveled: LeveledScan,
        context: Context,
        odom_from_scan: Array | None,
        ground_probabilities: Array | None = None,
    ) -> Terrain:
        """The terrain of the next scan. Raises `InputError` if its ground is unknown.

        Args:
            leveled: the scan, with the surface's heights.
            context: as given to `normalize_scan`.
            odom_from_scan: its 4x4 pose. With None, the grid shows this scan alone.
            ground_probabilities: a network's, for each of `leveled.points`. They only turn ground
                points into obstacles, and the grid does not depend on them.
        """
        scan = leveled.require_ground().scan
        if scan.frame != self._frame:
            self.reset()
        self._frame, interval = scan.frame, self._clock.advance(scan.stamp_ns)
        if interval is None:
            self._grid.reset()
        if any(lidar.is_missing for lidar in context.lidars):
            self._grid.forget_free_space()
        leveled = self._mounting.update(leveled)
        blocked_sectors, is_blocked = self._blockage.update(leveled, context)
        observation = self._observe(leveled, context, is_blocked)
        scan_from_leveled = invert_transform(leveled.leveled_from_scan)
        scan_from_sensor = scan_from_leveled.copy()  # the leveled origin can change floors
        scan_from_sensor[:3, 3] = scan.origin
        pose = None if odom_from_scan is None else odom_from_scan @ scan_from_sensor
        values, leveled_from_grid = self._grid.update(observation, pose, interval or 0.0)
        ids = observation.ids
        if ground_probabilities is not None:
            add_labeled_obstacles(ids, leveled.points, observation.columns, ground_probabilities)
        problems = [leveled.ground.mounting_warning]
        if blocked_sectors:
            problems.append(describe_blockage(blocked_sectors, len(context.lidars)))
        return Terrain(
            leveled.expand_to_scan(ids, INVALID),
            leveled.expand_to_scan(observation.heights, np.nan),
            transform_points(scan_from_leveled, _locate_edges(observation.drops)),
            OccupancyGrid(values, self._grid.resolution, scan_from_leveled @ leveled_from_grid),
            blocked_sectors,
            tuple(filter(None, problems)),
        )

    def _observe(self, leveled: LeveledScan, context: Context, is_blocked: Array) -> Observation:
        points, settings = leveled.points, self.settings
        polar, surface, heights, seed, *_ = leveled.ground
        seed_z, sensor_z = seed.z, leveled.sensor_height
        limits = Limits(
            float(settings.obstacle_height),
            float(settings.max_obstacle_height),
            max(_MIN_PROFILE_RANGE, 1.5 * settings.grid_range),
            seed_z,
            get_eye_z(sensor_z, seed_z),
        )
        obstacle_ranges, columns = locate_obstacles(points, heights, polar.cells, limits)
        profiles = build_profiles(polar, surface, obstacle_ranges, limits)
        has_known_view = len(context.lidars) < 2 and limits.eye_z == sensor_z
        sensor_axis = leveled.leveled_from_scan[:3, 2] if has_known_view else None
        drops = find_drops(profiles, limits, seed.slopes, sensor_axis, is_blocked)
        max_ground_z = find_max_ground_z(profiles, surface, drops, limits)
        ids = classify_points(points, heights, polar.cells, columns, max_ground_z, limits)
        bin_count = get_range_bin_count(self._grid.cell_count)
        visibility = compute_visibility(
            profiles, drops, is_blocked, limits, self._grid.resolution, bin_count
        )
        r, z = polar.samples[:: len(points) // _SLOPE_SAMPLE_COUNT | 1].T
        slope = float(np.max((z - limits.eye_z) / np.maximum(r, 1)))
        self._max_ray_slope = max(self._max_ray_slope, slope)
        return Observation(
            points,
            heights,
            ids,
            columns,
            drops,
            visibility,
            profiles,
            surface.z,
            self._max_ray_slope,
            limits,
        )


def _locate_edges(drops: Array) -> Array:
    """(M, 3) leveled positions of the near edges of `drops`."""
    sectors, rows = np.nonzero(drops[:, :, END])
    ranges, bearings = drops[sectors, rows, START], SECTOR_BEARINGS[sectors]
    z = drops[sectors, rows, EDGE_Z]
    return np.column_stack([ranges * np.cos(bearings), ranges * np.sin(bearings), z])
