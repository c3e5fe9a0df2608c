"""The ground surface of one scan, grown outward from the robot's position, ring by ring.

A cell's lowest returns become ground if they continue the ground before them in their sector, if
the returns behind them confirm a change of slope or level, or if they continue the ground in the
adjacent sector. All other cells take their height from the nearest ground.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.terrain.ground_rules import (
    GROWTH,
    HORIZON,
    IS_OCCLUDED,
    LAST_RANGE,
    LAST_SLOPE,
    LAST_Z,
    NEAREST_DISTANCE,
    NEAREST_SLOPE,
    NEAREST_Z,
    Candidate,
    confirm_candidate,
    summarize_cell,
)
from pt3_perception.terrain.plane import Plane
from pt3_perception.terrain.polar_grid import (
    RING_CENTERS,
    RING_COUNT,
    RING_EDGES,
    SECTOR_ANGLE,
    SECTOR_COUNT,
    SECTOR_DIRECTIONS,
    PolarPoints,
)


class GroundSurface(NamedTuple):
    """(rings, sectors) float32 grids, in the leveled frame."""

    z: Array
    """The ground's z (m) at each cell's center."""
    support_range: Array
    """Mean horizontal range (m) of the cell's ground returns; 0 if `z` is interpolated."""
    support_z: Array
    """Their mean z (m); undefined where `support_range` is 0."""
    support_distance: Array
    """Distance (m) to the nearest cell with ground returns."""


def get_eye_z(sensor_z: float, seed_z: float) -> float:
    """The z of the rays' origin. A cloud whose origin is on the ground is in a vehicle's frame."""
    return sensor_z if sensor_z > seed_z + 0.1 else seed_z + 2.0


class Seed(NamedTuple):
    """Where the surface starts, in the leveled frame."""

    normal: Array
    offset: float
    """Of the `Plane` under the robot."""
    z: float
    slopes: Array
    """That plane's z under the sensor, and its (sectors,) slopes away from it."""
    starts: Array
    """(2, sectors) z and slope of the plane that each sector's first ground is expected on."""


def make_seed(plane: Plane) -> Seed:
    z = float(-plane.offset / plane.normal[2])
    slopes = -plane.normal[:2] / plane.normal[2] @ SECTOR_DIRECTIONS
    return Seed(plane.normal, plane.offset, z, slopes, np.array([np.full_like(slopes, z), slopes]))


def estimate_surface(polar: PolarPoints, seed: Seed, sensor_z: float) -> GroundSurface:
    """Grow the surface from `seed`; `sensor_z` is in the leveled frame too."""
    state = np.zeros((SECTOR_COUNT, 8), np.float32)
    state[:, LAST_Z] = state[:, NEAREST_Z] = seed.starts[0]
    state[:, LAST_SLOPE] = state[:, NEAREST_SLOPE] = seed.starts[1]
    state[:, HORIZON] = -1e3
    # A higher viewpoint rejects fewer returns. That allows for merged LiDARs, and for a cloud in
    # the vehicle's frame, whose origin is not the sensor.
    view_z = max(sensor_z, seed.z + 1.5) + 0.5
    eye_z = get_eye_z(sensor_z, seed.z)
    surface = _grow_surface(polar.cell_starts, polar.samples, state, float(view_z), float(eye_z))
    _blend_with_farther_ground(surface.z, surface.support_distance)
    return surface


@inlined
def _shrink_slope(slope: float) -> float:
    return slope - min(max(slope, -GROWTH.slope_noise), GROWTH.slope_noise)


@inlined
def _add_ground(
    state: Array, sector: int, ring: int, r: float, z: float, slope: float, view_z: float
) -> None:
    slope = min(max(slope, -GROWTH.max_slope), GROWTH.max_slope)
    state[sector, LAST_RANGE], state[sector, LAST_Z], state[sector, LAST_SLOPE] = r, z, slope
    state[sector, HORIZON] = max(state[sector, HORIZON], (z - view_z) / r)
    state[sector, NEAREST_Z] = z + slope * (RING_CENTERS[ring] - min(r, RING_EDGES[-1]))
    max_slope = GROWTH.max_extrapolated_slope
    state[sector, NEAREST_SLOPE] = min(max(_shrink_slope(slope), -max_slope), max_slope)
    state[sector, NEAREST_DISTANCE] = state[sector, IS_OCCLUDED] = 0


@kernel
def _grow_surface(
    cell_starts: Array, samples: Array, state: Array, view_z: float, eye_z: float
) -> GroundSurface:
    """The surface, extrapolated from nearer ground."""
    shape = (RING_COUNT, SECTOR_COUNT)
    heights, distances = np.empty(shape, np.float32), np.empty(shape, np.float32)
    support, support_z = np.zeros(shape, np.float32), np.empty(shape, np.float32)
    candidates = np.empty((SECTOR_COUNT, 3), np.float32)  # range, z and slope; range 0 if none
    for ring in range(RING_COUNT):
        step = RING_CENTERS[ring] - (RING_CENTERS[ring - 1] if ring else np.float32(0))
        decay = np.float32(np.exp(-step / GROWTH.slope_decay_length))
        for sector in range(SECTOR_COUNT):
            state[sector, NEAREST_Z] += state[sector, NEAREST_SLOPE] * step
            state[sector, NEAREST_SLOPE] *= decay
            state[sector, NEAREST_DISTANCE] += step
            candidates[sector, 0], cell = 0, np.uint64(ring * SECTOR_COUNT + sector)
            if cell_starts[cell] == cell_starts[cell + np.uint64(1)]:
                continue
            min_z = view_z + state[sector, HORIZON] * RING_EDGES[ring + 1]
            r, z, is_vertical = summarize_cell(
                cell_starts, samples, ring, sector, min_z - GROWTH.reflection_margin
            )
            if r == 0:
                continue
            distance, slope = r - state[sector, LAST_RANGE], float(state[sector, LAST_SLOPE])
            rise, expected_rise = z - state[sector, LAST_Z], _shrink_slope(slope) * distance
            nearest_distance = state[sector, NEAREST_DISTANCE]
            nearest_rise = z - state[sector, NEAREST_Z]
            tolerance = GROWTH.min_tolerance + GROWTH.tolerance_per_distance * nearest_distance
            tolerance = min(tolerance, GROWTH.max_tolerance)
            is_occluded = state[sector, IS_OCCLUDED] > 0
            if is_vertical or nearest_rise > GROWTH.max_step + GROWTH.hidden_slope * distance:
                is_low = nearest_rise < GROWTH.overhang_height
                state[sector, IS_OCCLUDED] += is_low and r > GROWTH.body_range
            if is_vertical:  # the foot of a structure bounds the ground from above
                max_descent = tolerance + 2 * GROWTH.hidden_slope * nearest_distance
                if -max_descent < nearest_rise < 0:
                    state[sector, NEAREST_Z], state[sector, NEAREST_SLOPE] = z, 0
                continue
            # The slope may continue or level off. Behind an occlusion it is not extrapolated.
            expected_rise *= min(1.0, max(4 * nearest_distance, 1.0) / max(distance, 0.01))
            is_ground = min(expected_rise, 0) - tolerance < rise < max(expected_rise, 0) + tolerance
            next_slope = slope + (rise - slope * distance) / (distance + GROWTH.slope_length)
            if not is_ground:
                if min(rise, nearest_rise) > GROWTH.max_step + GROWTH.max_slope * distance:
                    continue
                candidate = Candidate(ring, sector, r, z, tolerance, is_occluded)
                is_ground, may_join, next_slope = confirm_candidate(
                    cell_starts, samples, state[sector], candidate, (view_z, eye_z)
                )
                if may_join and not is_ground:
                    candidates[sector, 0], candidates[sector, 1] = r, z
                    candidates[sector, 2] = next_slope
            if is_ground:
                _add_ground(state, sector, ring, r, z, next_slope, view_z)
                support[ring, sector] = r
        _spread_across_sectors(state, candidates, support, ring, step, view_z)
        for sector in range(SECTOR_COUNT):
            heights[ring, sector] = state[sector, NEAREST_Z]
            distances[ring, sector] = state[sector, NEAREST_DISTANCE]
            support_z[ring, sector] = state[sector, LAST_Z]
    return GroundSurface(heights, support, support_z, distances)


@kernel
def _spread_across_sectors(
    state: Array, candidates: Array, support: Array, ring: int, step: float, view_z: float
) -> None:
    """Accept the `candidates` that continue adjacent ground, and update the nearest ground."""
    arc = np.float32(RING_CENTERS[ring] * SECTOR_ANGLE)
    cost, max_distance = np.float32(GROWTH.lateral_cost * arc), max(1.0, 2.1 * step)
    for direction in (1, -1):
        previous = np.uint64(-direction & (SECTOR_COUNT - 1))
        for index in range(SECTOR_COUNT + SECTOR_COUNT // 8):  # overlaps, to cross the seam
            sector = np.uint64(index * direction & (SECTOR_COUNT - 1))
            distance = state[previous, NEAREST_DISTANCE]
            if candidates[sector, 0] > 0 and distance < max_distance:
                r, z, slope = candidates[sector, 0], candidates[sector, 1], candidates[sector, 2]
                tolerance = min(0.04 + 0.15 * (distance + arc), GROWTH.max_tolerance)
                if abs(z - state[previous, NEAREST_Z]) < tolerance:
                    _add_ground(state, int(sector), ring, r, z, slope, view_z)
                    support[ring, sector], candidates[sector, 0] = r, 0
            if distance + cost < state[sector, NEAREST_DISTANCE]:
                state[sector, NEAREST_DISTANCE] = distance + cost
                state[sector, NEAREST_Z] = state[previous, NEAREST_Z]
                state[sector, NEAREST_SLOPE] = state[previous, NEAREST_SLOPE]
            previous = sector


@kernel
def _blend_with_farther_ground(heights: Array, distances: Array) -> None:
    """Interpolate the unsupported cells between nearer and farther ground, and smooth them."""
    # Padded by one sector on each side, so that the loops vectorize.
    far_z = np.zeros(SECTOR_COUNT + 2, np.float32)
    far_distances = np.full(SECTOR_COUNT + 2, 1e4, np.float32)
    next_z, next_distances, blended = far_z.copy(), far_distances.copy(), far_z.copy()
    for ring in range(RING_COUNT - 1, -1, -1):
        step = RING_EDGES[ring + 1] - RING_EDGES[ring]
        cost = np.float32(GROWTH.lateral_cost * SECTOR_ANGLE) * RING_CENTERS[ring]
        for sector in range(SECTOR_COUNT):
            z, distance = far_z[sector + 1], far_distances[sector + 1]
            left, right = far_distances[sector] + cost, far_distances[sector + 2] + cost
            z, distance = (far_z[sector], left) if left < distance else (z, distance)
            z, distance = (far_z[sector + 2], right) if right < distance else (z, distance)
            near_z, near_distance = heights[ring, sector], distances[ring, sector]
            distance += step
            weight = near_distance * near_distance
            blended[sector + 1] = near_z + (z - near_z) * weight / (weight + distance * distance)
            distance = distance if near_distance > 0 else np.float32(0)
            next_z[sector + 1] = z if near_distance > 0 else near_z
            next_distances[sector + 1] = distance
            distances[ring, sector] = distance if distance < near_distance else near_distance
        for row in (next_z, next_distances, blended):
            row[0], row[-1] = row[-2], row[1]
        for sector in range(SECTOR_COUNT):
            z, weight = blended[sector + 1], distances[ring, sector]
            weight = weight / (np.float32(3) * weight + np.float32(3))
            heights[ring, sector] = z + weight * (blended[sector] + blended[sector + 2] - z - z)
        far_z, next_z, far_distances, next_distances = next_z, far_z, next_distances, far_distances
