"""The rules by which a cell's lowest returns are judged to be ground."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.terrain.polar_grid import (
    RING_CENTERS,
    RING_COUNT,
    RING_EDGES,
    SECTOR_COUNT,
)


class _GrowthConfig(NamedTuple):
    """Lengths are in meters, and slopes are rise over run."""

    layer_thickness: float = 0.08
    """Returns within this height of a cell's lowest are averaged."""
    min_structure_height: float = 0.16
    """A return from this height above a cell's lowest makes the cell a vertical structure."""
    structure_height: float = 0.4
    structure_height_per_range: float = 0.045
    """Up to this height, which exceeds the beam spacing of a 16-beam sensor; above is overhang."""
    min_tolerance: float = 0.06
    tolerance_per_distance: float = 0.02
    max_tolerance: float = 0.12
    """Deviation from the predicted height that needs no confirmation: less than an obstacle."""
    max_step: float = 0.2
    """A curb."""
    hidden_slope: float = 0.05
    max_hidden_rise: float = 0.6
    """Assumed at most for ground that is out of view; the rise is less than a car's hood."""
    max_beam_spacing: float = 0.036
    """Radians: the first return on a ramp in view is at most one beam spacing above its foot."""
    max_blind_slope: float = 0.13
    """The same for a sector's first return: the mean slope from the robot to it."""
    min_beam_spacing: float = 0.002
    """Radians: returns closer in elevation may be one beam's, on two different objects."""
    max_slope: float = 0.3
    """Steeper than any ramp, and less steep than stairs."""
    slope_noise: float = 0.015
    """Subtracted from a slope before it is extrapolated."""
    slope_length: float = 1.5
    """Distance over which the slope is averaged."""
    max_extrapolated_slope: float = 0.1
    slope_decay_length: float = 3.0
    """Distance over which a slope decays where it is extrapolated."""
    min_run: float = 1.0
    """Length of the straight profile that confirms a change of slope or level."""
    run_per_range: float = 0.5
    """The confirming return is at most this fraction of the range farther, or `2 * min_run`."""
    dense_range: float = 15.0
    """Beyond it, a cell is wider than the spacing of any sensor's returns along a beam."""
    overhang_height: float = 2.0
    body_range: float = 2.0
    """Higher returns, and nearer ones, which may be the robot's own, do not occlude the ground."""
    reflection_margin: float = 0.2
    """A return whose ray passes this far under nearer ground is a reflection."""
    lateral_cost: float = 2.0
    """Weight of distance across sectors, so that a narrow ramp is interpolated along its length."""


GROWTH = _GrowthConfig()
_NO_RUN, _BROKEN_RUN, _STRAIGHT_RUN = range(3)
# Columns of a sector's state: its last ground, the steepest line of sight over its ground, whether
# an object has followed that ground, and the height, slope and distance of the nearest ground.
LAST_RANGE, LAST_Z, LAST_SLOPE, HORIZON, IS_OCCLUDED, NEAREST_Z, NEAREST_SLOPE, NEAREST_DISTANCE = (
    range(8)
)


class Candidate(NamedTuple):
    """The lowest layer of a flat cell, which deviates from the predicted ground."""

    ring: int
    sector: int
    r: float
    z: float
    tolerance: float
    is_occluded: bool
    """Whether an object is between it and its sector's last ground."""


@inlined
def summarize_cell(
    cell_starts: Array, samples: Array, ring: int, sector: int, min_z: float
) -> tuple[float, float, bool]:
    """Range and z of the lowest layer above `min_z` (range 0 if none), and if it is vertical."""
    cell = np.uint64(ring * SECTOR_COUNT + sector)
    start, end, lowest = cell_starts[cell], cell_starts[cell + np.uint64(1)], np.float32(1e9)
    for row in range(start, end):
        z = samples[np.uint64(row), 1]
        lowest = z if (z < lowest) & (z > min_z) else lowest
    top = GROWTH.structure_height + GROWTH.structure_height_per_range * RING_CENTERS[ring]
    range_sum, height_sum, count, is_vertical = np.float32(0), np.float32(0), np.float32(0), False
    for row in range(start, end):
        height = samples[np.uint64(row), 1] - lowest
        weight = np.float32((height >= 0) & (height < np.float32(GROWTH.layer_thickness)))
        range_sum += weight * samples[np.uint64(row), 0]
        height_sum, count = height_sum + weight * height, count + weight
        is_vertical |= (height > np.float32(GROWTH.min_structure_height)) & (height < top)
    scale = 1 / max(float(count), 1.0)
    return float(range_sum) * scale, float(lowest) + float(height_sum) * scale, is_vertical


@kernel
def _follow_run(
    cell_starts: Array, samples: Array, ring: int, sector: int, r: float, z: float, view_z: float
) -> tuple[int, float, float]:
    """The profile behind the return at (`r`, `z`): its type, and last range and z."""
    max_range = r + max(2 * GROWTH.min_run, GROWTH.run_per_range * r)
    min_slope, max_slope = -GROWTH.max_slope, GROWTH.max_slope
    for next_ring in range(ring + 1, RING_COUNT):
        cell = next_ring * SECTOR_COUNT + sector
        if cell_starts[cell] == cell_starts[cell + 1]:
            continue
        min_z = view_z + (z - view_z) / r * RING_EDGES[next_ring + 1] - GROWTH.reflection_margin
        next_r, next_z, is_vertical = summarize_cell(cell_starts, samples, next_ring, sector, min_z)
        length, rise = max(next_r - r, 0.01), next_z - z
        if next_r == 0 or rise > 1 + GROWTH.max_slope * length:  # a reflection or an overhang
            continue
        slope = rise / length
        if next_r > max_range or (is_vertical and rise > -GROWTH.min_tolerance):
            return _NO_RUN, next_r, next_z
        if length >= GROWTH.min_run:
            return _STRAIGHT_RUN if min_slope <= slope <= max_slope else _BROKEN_RUN, next_r, next_z
        min_slope = max(min_slope, (rise - GROWTH.min_tolerance) / length)
        max_slope = min(max_slope, (rise + GROWTH.min_tolerance) / length)
        if min_slope > max_slope:
            return _BROKEN_RUN, next_r, next_z
    return _NO_RUN, r, z


@kernel
def _is_wide(cell_starts: Array, samples: Array, ring: int, sector: int, z: float) -> bool:
    """Whether both adjacent sectors have a flat layer near height `z`, which foliage rarely has."""
    for side in (-1, 1):
        neighbor, has_returns, has_layer = (sector + side) & (SECTOR_COUNT - 1), False, False
        for near_ring in range(max(ring - 1, 0), min(ring + 2, RING_COUNT)):
            r, near_z, is_vertical = summarize_cell(
                cell_starts, samples, near_ring, neighbor, z - 1
            )
            has_returns |= r > 0 and near_z < z + GROWTH.overhang_height
            has_layer |= r > 0 and not is_vertical and abs(near_z - z) < GROWTH.max_tolerance
        if not has_layer and (has_returns or RING_CENTERS[ring] > GROWTH.dense_range):
            return False
    return True


@kernel
def confirm_candidate(
    cell_starts: Array,
    samples: Array,
    state: Array,
    candidate: Candidate,
    viewpoints: tuple[float, float],
) -> tuple[bool, bool, float]:
    """Judge a `candidate` by the returns behind it; `state` is its sector's.

    `viewpoints` are the z of the origin for rejecting reflections, and of the rays' true origin.

    Returns:
        Whether it is ground, whether it may still continue the ground beside it, and its slope.
    """
    (ring, sector, r, z, tolerance, is_occluded), (view_z, eye_z) = candidate, viewpoints
    last_r, last_z, nearest_rise = state[LAST_RANGE], state[LAST_Z], z - state[NEAREST_Z]
    run, run_r, run_z = _follow_run(cell_starts, samples, ring, sector, r, z, view_z)
    rise, slope = z - last_z, (run_z - z) / max(run_r - r, 0.01)
    is_bump = min(rise, z - run_z) > GROWTH.max_tolerance
    may_join = not is_bump and (run == _STRAIGHT_RUN or not is_occluded)
    if run != _STRAIGHT_RUN or (run_z - eye_z) / run_r - (z - eye_z) / r <= GROWTH.min_beam_spacing:
        return False, may_join, 0.0
    # A ramp: the run, extended backward, meets the ground within the gap.
    run_rise = slope * (r - last_r)
    max_slope = GROWTH.max_beam_spacing if last_r else GROWTH.max_blind_slope
    is_ramp = min(run_rise, 0) - tolerance < rise < max(run_rise, 0) + tolerance
    is_ramp &= rise < GROWTH.max_tolerance + max_slope * r and not is_occluded
    # A step: a curb, or any lower floor.
    hidden_distance = state[NEAREST_DISTANCE] - (RING_EDGES[ring + 1] - RING_EDGES[ring])
    max_step = GROWTH.max_step + GROWTH.hidden_slope * hidden_distance
    is_step = abs(run_z - z) < max(0.5 * abs(nearest_rise), tolerance)
    is_step &= nearest_rise < min(max_step, GROWTH.max_hidden_rise)
    is_reflection = rise < -GROWTH.max_hidden_rise and (z - eye_z) * last_r <= (last_z - eye_z) * r
    is_ground = (is_ramp or is_step) and not is_reflection
    return is_ground and _is_wide(cell_starts, samples, ring, sector, z), may_join, slope
