"""What one scan shows of the ground at each bearing and range."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.terrain.drops import END, LOWER_END, START
from pt3_perception.terrain.polar_grid import RING_COUNT, SECTOR_COUNT
from pt3_perception.terrain.profiles import (
    BELOW,
    LEVEL,
    OBSTACLE_RANGE,
    ON_GROUND,
    RANGE,
    RING,
    Limits,
    Profiles,
    Z,
    estimate_slope,
)

NO_DATA, OCCLUDED, MISSING, BLIND, BETWEEN_BEAMS, MEASURED = range(6)
"""The visibility of the ground. `MISSING`: rays passed, but some that should hit it did not return.
`BLIND`: nearer than the lowest beam. The last two are free, unless an obstacle is marked."""


class _FreeSpaceConfig(NamedTuple):
    max_measured_gap: float = 0.6
    """Meters between two ground returns, up to which the ground between them counts as measured."""
    max_gap: float = 5.0
    """Meters. A longer gap between two beams could hide too large an obstacle."""
    beam_spacing_ratio: float = 1.75
    """A gap in elevation of this many times the median at its range lacks a beam."""
    max_beam_spacing: float = 0.2
    """Difference in slope, which exceeds that between any sensor's beams."""
    min_hidden_descent: float = 0.08
    """Meters by which a descent across a gap exceeds the slopes on both sides, to be undecided."""
    slope_length: float = 0.7


_FREE = _FreeSpaceConfig()
_RINGS_PER_BAND, _SPACING_BIN_COUNT, _MIN_SPACING = 4, 48, 0.001  # bins of a sixth of an octave


@inlined
def _compute_beam_spacing(entries: Array, near: int, far: int, eye_z: float) -> float:
    far_slope = (entries[far, Z] - eye_z) / entries[far, RANGE]
    return float(far_slope - (entries[near, Z] - eye_z) / entries[near, RANGE])


@kernel
def _estimate_max_beam_spacings(profiles: Profiles, eye_z: float) -> Array:
    """Per band of rings, the largest gap in slope that the sensor's beam pattern explains."""
    histograms = np.zeros((RING_COUNT // _RINGS_PER_BAND, _SPACING_BIN_COUNT), np.int32)
    for sector in range(0, SECTOR_COUNT, 4):
        entries = profiles.entries[sector]
        for index in range(1, profiles.counts[sector]):
            if entries[index - 1, LEVEL] == ON_GROUND and entries[index, LEVEL] == ON_GROUND:
                spacing = max(_compute_beam_spacing(entries, index - 1, index, eye_z), _MIN_SPACING)
                bin_index = min(int(6 * np.log2(spacing / _MIN_SPACING)), _SPACING_BIN_COUNT - 1)
                histograms[int(entries[index - 1, RING]) // _RINGS_PER_BAND, bin_index] += 1
    spacings, median = np.empty(len(histograms)), _MIN_SPACING
    for band in range(len(histograms)):
        remaining = histograms[band].sum() / 2
        for bin_index in range(_SPACING_BIN_COUNT):
            if remaining > 0:
                median = _MIN_SPACING * 2 ** ((bin_index + 0.5) / 6)
            remaining -= histograms[band, bin_index]
        spacings[band] = min(_FREE.beam_spacing_ratio * median, _FREE.max_beam_spacing)
    return spacings


@inlined
def _classify_gap(entries: Array, count: int, index: int, spacings: Array, limits: Limits) -> int:
    """The visibility of the ground between entry `index` and the one before it."""
    near = index - 1
    if entries[near, OBSTACLE_RANGE] < np.inf or entries[near, LEVEL] != ON_GROUND:
        return OCCLUDED
    distance = entries[index, RANGE] - entries[near, RANGE]
    depth = entries[near, Z] - entries[index, Z]
    if entries[index, LEVEL] == BELOW:
        return NO_DATA
    if depth > limits.obstacle_height:
        descent = 0.0
        for start, stop in ((near, -1), (index, count)):
            slope = estimate_slope(entries, start, stop, _FREE.slope_length)
            descent = max(descent, -slope * distance) if slope < 0 else descent
        if depth > descent + _FREE.min_hidden_descent:
            return NO_DATA
    if distance < _FREE.max_measured_gap:
        return MEASURED
    max_spacing = spacings[int(entries[near, RING]) // _RINGS_PER_BAND]
    is_next_beam = _compute_beam_spacing(entries, near, index, limits.eye_z) < max_spacing
    return BETWEEN_BEAMS if is_next_beam and distance < _FREE.max_gap else MISSING


@inlined
def _fill_range(row: Array, start: float, end: float, resolution: float, value: int) -> None:
    last = float(len(row))
    for index in range(int(min(start / resolution, last)), int(min(end / resolution, last))):
        row[np.uint64(index)] = value


@kernel
def compute_visibility(
    profiles: Profiles,
    drops: Array,
    is_blocked: Array,
    limits: Limits,
    resolution: float,
    bin_count: int,
) -> Array:
    """(sectors, bin_count) uint8 visibility, in range bins of `resolution` m.

    `is_blocked` is a (sectors,) mask. Nothing is free there, nor below the edge of a drop.
    """
    visibility = np.zeros((SECTOR_COUNT, bin_count), np.uint8)
    spacings = _estimate_max_beam_spacings(profiles, limits.eye_z)
    for sector in range(SECTOR_COUNT):
        entries, count, row = profiles.entries[sector], profiles.counts[sector], visibility[sector]
        if is_blocked[sector] or not count:
            continue
        start = 0.0
        for index in range(count):
            end = min(entries[index, RANGE], entries[index, OBSTACLE_RANGE])
            value = _classify_gap(entries, count, index, spacings, limits) if index else BLIND
            _fill_range(row, start, end, resolution, value)
            start = end
            if entries[index, LEVEL] == ON_GROUND and entries[index, OBSTACLE_RANGE] == np.inf:
                _fill_range(row, end, end + resolution, resolution, MEASURED)
                start = end + resolution
        if entries[count - 1, OBSTACLE_RANGE] < np.inf:
            _fill_range(row, start, np.inf, resolution, OCCLUDED)
        for drop in drops[sector]:
            _fill_range(row, drop[START], max(drop[END], drop[LOWER_END]), resolution, NO_DATA)
    return visibility
