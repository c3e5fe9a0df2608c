"""Negative obstacles: docks, quays, descending stairs and holes.

A drop hides the ground behind its edge. Returns from below show it, unless they continue a slope
that a robot could drive. Without any return, it shows as ground that ends where even a steep
downhill road would be in view. Ground that resumes at the same level was only dark or wet.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.terrain.polar_grid import SECTOR_BEARINGS, SECTOR_COUNT
from pt3_perception.terrain.profiles import (
    ABOVE,
    LEVEL,
    OBSTACLE_RANGE,
    ON_GROUND,
    RANGE,
    Limits,
    Profiles,
    Z,
    estimate_slope,
)


class _DropConfig(NamedTuple):
    """Lengths are in meters, and slopes are rise over run."""

    depth_margin: float = 0.01
    """Added to `obstacle_height`, for noise."""
    min_floor_depth: float = 0.25
    """The ground behind a shallower drop, such as a curb, is still ground."""
    mound_length: float = 10.0
    mound_slope: float = 0.04
    """So is ground that continues the level before a mound, such as a flower bed, this gently."""
    min_slope: float = 0.083
    """Mean slope across the hidden gap. Up to 1 in 12, it may hide a wheelchair ramp."""
    deep_depth: float = 0.76
    min_deep_slope: float = 0.06
    min_deep_view_slope: float = 0.1
    """A drop deeper than one run of such a ramp needs less, where the line of sight is this steep:
    a ramp would be in view there, and would have to lie wholly between two beams."""
    max_ramp_slope: float = 0.3
    slope_length: float = 0.7
    """Minimum baseline of a slope."""
    ramp_fraction: float = 0.5
    """Of the depth, that the slope behind a gap explains on a ramp. It may already level off."""
    ray_slope_margin: float = 0.008
    """A ramp in view is at least this much less steep than the rays that hit it."""
    mirror_distance: float = 0.5
    """Returns below the ground this close to an obstacle may be its reflection in a puddle."""
    min_width: float = 0.3
    """Radial extent of the marked edge."""
    min_void_slope: float = 0.2
    """Line of sight to the last ground: any road that is less steep would be in view behind it."""
    void_range_ratio: float = 1.5
    """Ground must be absent to this multiple of the last one's range, and present elsewhere."""
    min_reference_sector_count: int = 16
    reference_window: int = 96
    """Sectors on each side in which returns must show that the sensor covers the missing ground."""
    min_sector_count: int = 3
    neighbor_tolerance: float = 0.25
    """Fraction of its range within which a drop continues in the adjacent sector."""


_DROP = _DropConfig()
_MAX_DROP_COUNT = 4  # per sector
START, END, LOWER_END, EDGE_Z = range(4)
"""A drop's columns: the ranges (m) between which its edge lies, the range at which the upper level
resumes (inf if never), and that level's z. `END` is 0 in an unused row."""


def find_drops(
    profiles: Profiles,
    limits: Limits,
    seed_slopes: Array,
    sensor_axis: Array | None,
    is_blocked: Array,
) -> Array:
    """(sectors, drops, 4) float32. `sensor_axis` is the LiDAR's own z axis in the leveled frame.

    It is None if the field of view is unknown; then missing ground is never taken for a drop.
    Nor is it where the (sectors,) mask `is_blocked` is set. `seed_slopes` are `Seed.slopes`.
    """
    drops, ends = _find_lower_returns(profiles, limits, seed_slopes)
    if sensor_axis is not None:
        ends[2, is_blocked] = False
        _add_voids(drops, ends, limits.eye_z, sensor_axis)
    return _close_gaps(_remove_narrow_drops(drops))


@inlined
def _is_drop(
    entries: Array, count: int, index: int, gap: tuple[float, float, float], eye_z: float
) -> bool:
    """Whether entry `index`, behind a `gap`, is below a drop.

    `gap` is its depth, its length, and the slope of the line of sight to the ground before it.
    """
    depth, distance, view_slope = gap
    is_deep = depth > _DROP.deep_depth and view_slope > _DROP.min_deep_view_slope
    if depth < (_DROP.min_deep_slope if is_deep else _DROP.min_slope) * distance:
        return False
    if entries[index, LEVEL] != ON_GROUND:
        for near in range(index, min(index + 2, count)):
            if entries[near, OBSTACLE_RANGE] < entries[index, RANGE] + _DROP.mirror_distance:
                return False
    slope = estimate_slope(entries, index, count, _DROP.slope_length)
    if np.isnan(slope):
        return depth > _DROP.max_ramp_slope * distance
    ray_slope = (entries[index, Z] - eye_z) / entries[index, RANGE]
    return not _is_ramp(slope, ray_slope, depth, distance)


@inlined
def _is_ramp(slope: float, ray_slope: float, depth: float, distance: float) -> bool:
    """Whether returns at `depth`, along `slope`, continue a descent across `distance`.

    One beam along a wall descends too, but exactly as steeply as its rays: `ray_slope`.
    """
    is_drivable = slope >= max(-_DROP.max_ramp_slope, ray_slope + _DROP.ray_slope_margin)
    return is_drivable and -slope * distance >= _DROP.ramp_fraction * depth


@kernel
def is_ramp_behind(entries: Array, count: int, r: float, limits: Limits) -> bool:
    """Whether a sector's `entries` show a ramp that descends from about range `r`."""
    index = 0
    while index < count and entries[index, RANGE] < r:
        index += 1
    if index == count or entries[index, LEVEL] == ABOVE:
        return False
    far_r, far_z = entries[index, RANGE], entries[index, Z]
    near_r = entries[index - 1, RANGE] if index else 0.0
    near_z = entries[index - 1, Z] if index else limits.seed_z
    slope = estimate_slope(entries, index, count, _DROP.slope_length)
    is_ramp = _is_ramp(slope, (far_z - limits.eye_z) / far_r, near_z - far_z, far_r - near_r)
    return is_ramp and slope < -_DROP.min_deep_slope


@inlined
def _find_floor_z(entries: Array, last: int, last_z: float, r: float, min_rise: float) -> float:
    """The level that the ground at range `r` may have without a drop.

    That is `last_z`, of entry `last`, unless that entry is on a mound of over `min_rise`.
    """
    floor_z = last_z
    for index in range(last):
        near_r, z = entries[index, RANGE], entries[index, Z]
        is_near = entries[last, RANGE] - near_r < _DROP.mound_length
        if is_near and entries[index, LEVEL] == ON_GROUND and z < last_z - min_rise:
            floor_z = min(floor_z, z - _DROP.mound_slope * (r - near_r))
    return floor_z


@kernel
def _find_lower_returns(
    profiles: Profiles, limits: Limits, seed_slopes: Array
) -> tuple[Array, Array]:
    """The drops, and per sector: the last ground's range and z, whether it ends in a void, and the
    slope of the highest ray.
    """
    drops = np.zeros((SECTOR_COUNT, _MAX_DROP_COUNT, 4), np.float32)
    ends = np.zeros((4, SECTOR_COUNT))
    min_depth = limits.obstacle_height + _DROP.depth_margin
    for sector in range(SECTOR_COUNT):
        entries, count = profiles.entries[sector], profiles.counts[sector]
        last, last_r, last_z, drop_count = -1, 0.0, limits.seed_z, 0
        floor_z = last_z
        is_occluded, is_below_edge, max_slope, obstacle_range = False, False, -1e3, np.inf
        for index in range(count):
            r, z, level = entries[index, RANGE], entries[index, Z], entries[index, LEVEL]
            max_slope = max(max_slope, (z - limits.eye_z) / r)
            if is_below_edge:
                if level != ON_GROUND or floor_z - z > min_depth / 2:
                    continue
                drops[sector, drop_count - 1, LOWER_END], is_below_edge = r, False
            if last_z - z > min_depth and level != ABOVE and not is_occluded:
                slope = (
                    estimate_slope(entries, last, -1, _DROP.slope_length)
                    if last >= 0
                    else seed_slopes[sector]
                )
                slope = (last_z - limits.seed_z) / last_r if np.isnan(slope) else slope
                descent = min(-slope, _DROP.max_ramp_slope) if slope < 0 else 0.0
                depth = last_z - z - descent * (r - last_r)
                gap = depth, r - last_r, (limits.eye_z - last_z) / last_r if last >= 0 else 0.0
                is_drop = depth > min_depth and _is_drop(entries, count, index, gap, limits.eye_z)
                if is_drop and drop_count < _MAX_DROP_COUNT:
                    # The edge is before the point at which this return's ray crosses the level.
                    end = r * max(limits.eye_z - last_z, 0.0) / max(limits.eye_z - z, 0.01)
                    start = last_r if last >= 0 else max(end - _DROP.min_width, 0.0)
                    floor_z = _find_floor_z(entries, last, last_z, r, min_depth)
                    floor_depth = min(depth, floor_z - z)
                    is_below_edge = floor_depth > _DROP.min_floor_depth or level != ON_GROUND
                    drop = drops[sector, drop_count]
                    drop[START], drop[END] = start, max(end, start + _DROP.min_width)
                    drop[LOWER_END], drop[EDGE_Z] = np.inf if is_below_edge else start, last_z
                    drop_count += 1
                    if is_below_edge:
                        continue
                elif last_z - z < _DROP.max_ramp_slope * (r - last_r):
                    level = ON_GROUND  # a return on a ramp, which the surface could not confirm
            if level == ON_GROUND:
                last, last_r, last_z, is_occluded = index, r, z, False
            is_occluded |= entries[index, OBSTACLE_RANGE] < np.inf
            obstacle_range = min(obstacle_range, entries[index, OBSTACLE_RANGE])
        is_void = last >= 0 and not is_below_edge and drop_count < _MAX_DROP_COUNT
        slope = estimate_slope(entries, last, -1, _DROP.slope_length)
        min_slope = _DROP.min_void_slope - slope if slope < 0 else _DROP.min_void_slope
        is_void &= limits.eye_z - last_z > min_slope * last_r
        is_void &= obstacle_range > _DROP.void_range_ratio * last_r + _DROP.mirror_distance
        ends[0, sector], ends[1, sector] = last_r, last_z
        ends[2, sector], ends[3, sector] = is_void, max_slope
    return drops, ends


def _add_voids(drops: Array, ends: Array, eye_z: float, sensor_axis: Array) -> None:
    """Add a drop where the ground ends although the sensor has rays toward more of it."""
    last_ranges, last_z, is_void, max_slopes = ends
    if not is_void.any():
        return
    horizontal = sensor_axis[0] * np.cos(SECTOR_BEARINGS) + sensor_axis[1] * np.sin(SECTOR_BEARINGS)

    def compute_elevation_sines(slopes: Array) -> Array:
        return np.asarray((horizontal + sensor_axis[2] * slopes) / np.hypot(1, slopes))

    missing_ranges = _DROP.void_range_ratio * last_ranges.clip(0.1)
    reference_range = np.sort(last_ranges)[-_DROP.min_reference_sector_count]
    is_void = (is_void > 0) & (missing_ranges < reference_range)
    # Signed, so that "higher" is away from the ground for a sensor that is upside down too.
    sign, window = np.copysign(1, sensor_axis[2]), _DROP.reference_window
    highest = np.where(last_ranges > 0, sign * compute_elevation_sines(max_slopes), -1)
    missing = sign * compute_elevation_sines((last_z - eye_z) / missing_ranges)
    for origin in (-(window // 2), window // 2 - 1):
        is_void &= missing < maximum_filter1d(highest, window, mode="wrap", origin=origin)
    sectors = np.flatnonzero(is_void)
    starts, rows = last_ranges[sectors], np.count_nonzero(drops[sectors, :, END], axis=1)
    columns = starts, starts + _DROP.min_width, np.full(len(sectors), np.inf), last_z[sectors]
    drops[sectors, rows] = np.column_stack(columns)


@kernel
def _count_adjacent_sectors(drops: Array, sector: int, drop: Array, min_lower_length: float) -> int:
    """The sectors, up to 5, over which `drop` continues with that much range below its edge."""
    margin, count = _DROP.neighbor_tolerance * drop[END], 1
    for side in (-1, 1):
        for offset in (side, 2 * side):
            is_continued = False
            for other in drops[(sector + offset) & (SECTOR_COUNT - 1)]:
                is_near = max(drop[START] - margin, 0) < other[END]
                is_near &= other[START] < drop[END] + margin
                is_continued |= is_near and other[LOWER_END] - other[START] >= min_lower_length
            if not is_continued:
                break
            count += 1
    return count


@kernel
def _remove_narrow_drops(drops: Array) -> Array:
    """Keep the drops, and the floors below them, that are wider than a stray reflection."""
    kept = np.zeros_like(drops)
    for sector in range(SECTOR_COUNT):
        for row in range(_MAX_DROP_COUNT):
            if drops[sector, row, END] == 0:
                break
            drop = drops[sector, row]
            if _count_adjacent_sectors(drops, sector, drop, 0.0) >= _DROP.min_sector_count:
                for column in range(4):
                    kept[sector, row, column] = drop[column]
                width = _count_adjacent_sectors(drops, sector, drop, _DROP.min_width)
                if width < _DROP.min_sector_count:
                    kept[sector, row, LOWER_END] = drop[START]
    return kept


def _close_gaps(drops: Array) -> Array:
    """Continue an edge across a single sector in which it was undecided, so that it has no gap."""
    has_drop = drops[:, 0, END] > 0
    if has_drop.any():
        sectors = np.flatnonzero(~has_drop & np.roll(has_drop, 1) & np.roll(has_drop, -1))
        left, right = drops[sectors - 1, 0], drops[(sectors + 1) % SECTOR_COUNT, 0]
        is_one_edge = (
            np.abs(left[:, START] - right[:, START]) < _DROP.neighbor_tolerance * left[:, END]
        )
        drops[sectors[is_one_edge], 0] = left[is_one_edge]
    return drops
