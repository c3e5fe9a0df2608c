"""Ray casting against solids, accelerated by azimuth sectors."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.simulation.solids import BOX, CYLINDER, PITCH, YAW, Triple, compute_extents

_SECTOR_COUNT = 720
_SLOPE_TOLERANCE = 1e-6


def cast_rays(solids: Array, directions: Array, max_range: float, seed: int) -> tuple[Array, Array]:
    """Cast (N, 3) unit `directions` from the origin at `solids`.

    Returns:
        (N,) ranges (`max_range` for a miss), and the row of the solid hit (-1 for a miss).
    """
    ranges, hits, _ = cast_rays_with_incidence(solids, directions, max_range, seed)
    return ranges, hits


def cast_rays_with_incidence(
    solids: Array, directions: Array, max_range: float, seed: int
) -> tuple[Array, Array, Array]:
    """As `cast_rays`, plus the cosine between each ray and the surface normal, or 0 with no hit."""
    extents = compute_extents(solids)
    distances, radii = np.hypot(*solids[:, 1:3].T), np.hypot(*extents[:, :2].T)
    heights = solids[:, 3] + [-extents[:, 2], extents[:, 2]]
    slopes = np.vstack([heights / (distances - radii).clip(1e-9), heights / (distances + radii)])
    slope_bounds = np.column_stack(
        [slopes.min(axis=0) - _SLOPE_TOLERANCE, slopes.max(axis=0) + _SLOPE_TOLERANCE]
    )
    angles = solids[:, [YAW, PITCH]]
    rotations = np.ascontiguousarray(np.hstack([np.cos(angles), np.sin(angles)]))
    sectors = _bin_by_sector(solids, distances, radii, max_range)
    return _trace_rays(solids, rotations, slope_bounds, sectors, directions, max_range, seed)


@kernel
def _trace_rays(
    solids: Array,
    rotations: Array,
    slope_bounds: Array,
    sectors: tuple[Array, Array, Array],
    directions: Array,
    max_range: float,
    seed: int,
) -> tuple[Array, Array, Array]:
    """A ray skips the solids whose (min, max) `slope_bounds` exclude its rise over run."""
    np.random.seed(seed)  # noqa: NPY002 (this seeds Numba's own generator)
    members, counts, min_ranges = sectors
    ranges, hits = np.full(len(directions), max_range), np.full(len(directions), -1)
    incidence = np.zeros(len(directions))
    for ray in range(len(directions)):
        dx, dy, dz = directions[ray, 0], directions[ray, 1], directions[ray, 2]
        sector = int(np.floor(np.arctan2(dy, dx) / (2 * np.pi) * _SECTOR_COUNT)) % _SECTOR_COUNT
        slope = dz / np.sqrt(dx * dx + dy * dy)
        for member in range(counts[sector]):
            row = members[sector, member]
            if min_ranges[row] > ranges[ray]:
                break
            if slope < slope_bounds[row, 0] or slope > slope_bounds[row, 1]:
                continue
            shape, transparency = solids[row, 0], solids[row, 10]
            depth, bevel = solids[row, 11], solids[row, 13]
            half_size = solids[row, 4], solids[row, 5], solids[row, 6]
            rotation = rotations[row, 0], rotations[row, 1], rotations[row, 2], rotations[row, 3]
            origin = -solids[row, 1], -solids[row, 2], -solids[row, 3]
            start = _to_unit_frame(origin, rotation, half_size)
            step = _to_unit_frame((dx, dy, dz), rotation, half_size)
            enter, leave, face_axis = _intersect_unit_shape(shape, bevel, start, step)
            if 0 < enter < min(leave, ranges[ray]):
                if transparency and np.random.random() < transparency:  # noqa: NPY002
                    continue
                distance = enter + np.random.exponential(depth) if depth else enter  # noqa: NPY002
                if distance < min(leave, ranges[ray]):
                    ranges[ray], hits[ray] = distance, row
                    incidence[ray] = _compute_incidence(
                        shape, face_axis, half_size, start, step, enter
                    )
    return ranges, hits, incidence


@inlined
def _to_unit_frame(
    vector: Triple, rotation: tuple[float, float, float, float], half_size: Triple
) -> Triple:
    """Undo a solid's `rotation` (cosines, then sines, of yaw and pitch) and its scale."""
    (x, y, z), (cos_yaw, cos_pitch, sin_yaw, sin_pitch) = vector, rotation
    x, y = cos_yaw * x + sin_yaw * y, cos_yaw * y - sin_yaw * x
    if sin_pitch:
        x, z = cos_pitch * x - sin_pitch * z, sin_pitch * x + cos_pitch * z
    return x / half_size[0], y / half_size[1], z / half_size[2]


@kernel
def _compute_incidence(
    shape: float, face_axis: int, half_size: Triple, start: Triple, step: Triple, enter: float
) -> float:
    """Cosine between a ray, given in the unit frame, and the normal where it enters."""
    if face_axis >= 0:
        return abs(step[face_axis]) * half_size[face_axis]
    dot, squared_norm = 0.0, 0.0
    for axis in range(2 if shape == CYLINDER else 3):
        position = start[axis] + enter * step[axis]
        dot, squared_norm = (
            dot + position * step[axis],
            squared_norm + (position / half_size[axis]) ** 2,
        )
    return float(abs(dot) / np.sqrt(squared_norm))


@kernel
def _bin_by_sector(
    solids: Array, distances: Array, radii: Array, max_range: float
) -> tuple[Array, Array, Array]:
    """The solids that overlap each azimuth sector, nearest first, and their minimum ranges."""
    members = np.empty((_SECTOR_COUNT, len(solids)), np.int32)
    counts = np.zeros(_SECTOR_COUNT, np.int64)
    min_ranges = distances - radii
    for row in np.argsort(min_ranges):
        if min_ranges[row] > max_range:
            break
        first, count = 0, _SECTOR_COUNT
        if min_ranges[row] > 0:
            half_angle = np.arcsin(radii[row] / distances[row]) / (2 * np.pi) * _SECTOR_COUNT
            center = np.arctan2(solids[row, 2], solids[row, 1]) / (2 * np.pi) * _SECTOR_COUNT
            first, count = int(np.floor(center - half_angle)), int(2 * half_angle) + 2
        for sector in range(first, first + count):
            members[sector % _SECTOR_COUNT, counts[sector % _SECTOR_COUNT]] = row
            counts[sector % _SECTOR_COUNT] += 1
    return members, counts, min_ranges


@kernel
def _intersect_unit_shape(
    shape: float, bevel: float, start: Triple, step: Triple
) -> tuple[float, float, int]:
    """Return a ray's entry and exit ranges, and the entry face's axis (-1 if curved)."""
    round_axes = 0 if shape == BOX and not bevel else 2 if shape == CYLINDER else 3
    enter, leave, face_axis = -np.inf, np.inf, -1
    if round_axes:
        a, b, c = 0.0, 0.0, bevel - 3 if shape == BOX else -1.0
        for axis in range(round_axes):
            a, b, c = a + step[axis] ** 2, b + start[axis] * step[axis], c + start[axis] ** 2
        if b * b <= a * c:
            return 0.0, 0.0, -1
        root = np.sqrt(b * b - a * c)
        enter, leave = (-b - root) / a, (root - b) / a
    for axis in range(0 if shape == BOX else round_axes, 3):
        low_face, high_face = (-1 - start[axis]) / step[axis], (1 - start[axis]) / step[axis]
        if min(low_face, high_face) > enter:
            enter, face_axis = min(low_face, high_face), axis
        leave = min(leave, max(low_face, high_face))
    return enter, leave, face_axis
