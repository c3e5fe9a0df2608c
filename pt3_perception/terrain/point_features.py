"""The (N, 5) network input: a scan's valid points, their height and their intensity."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.scan import Scan
from pt3_perception.core.settings.inputs import SensorSettings
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN, INTENSITY_COLUMN, NO_INTENSITY
from pt3_perception.ops.jit import inlined, kernel

MIN_POINTS = 100

# Compile-time constants of the kernels, in meters.
_BLOCKED_RANGE = 1.0  # a covered sensor has no returns beyond it
_MAX_MEDIAN_RANGE = 200.0  # more indicates other units, or a frame that is not on the robot
_MAX_RANGE = 1e4


def select_valid_points(scan: Scan, pose: Array, body: tuple[Array, Array]) -> tuple[Array, Array]:
    """The valid points, transformed by `pose` and with unset features, and their rows in `scan`.

    `body` is the result of `locate_body_boxes`. Raises `InputError` if no stage can use them.
    """
    points, indices, unblocked_count, distant_count = _select_points(scan.xyz, pose, *body)
    if len(points) < MIN_POINTS:
        raise InputError(
            f"only {len(points)} of the scan's {len(scan)} points are valid (finite, not zero, "
            f"outside `body` and within 10 km of its origin); at least {MIN_POINTS} are needed, "
            "in meters"
        )
    if unblocked_count < MIN_POINTS:
        raise InputError(
            f"only {unblocked_count} returns are beyond {_BLOCKED_RANGE:g} m (minimum "
            f"{MIN_POINTS}): check that the sensor is not covered"
        )
    if distant_count > len(points) / 2:
        median_range = np.median(np.linalg.norm(points[:, :3], axis=1))
        raise InputError(
            f"the median range is {median_range:,.0f} (maximum {_MAX_MEDIAN_RANGE:g}). Points must "
            "be in meters, not millimeters or centimeters, and in a frame on the robot"
        )
    return points, indices


@kernel
def _select_points(
    xyz: Array, pose: Array, box_from_scan: Array, bounds: Array
) -> tuple[Array, Array, int, int]:
    """Also returns how many points are beyond `_BLOCKED_RANGE`, and `_MAX_MEDIAN_RANGE`."""
    source, is_valid = xyz.reshape(-1), np.ones(len(xyz), np.bool_)
    for box in range(len(bounds)):
        matrix = _flatten_transform(box_from_scan[box])
        min_u, min_v, min_w, max_u, max_v, max_w = bounds[box]
        for i in range(len(xyz)):
            u, v, w = _transform_point(matrix, source[3 * i], source[3 * i + 1], source[3 * i + 2])
            is_inside = (min_u < u) & (u < max_u) & (min_v < v) & (v < max_v)
            is_valid[i] &= not (is_inside & (min_w < w) & (w < max_w))
    points, matrix = np.empty((len(xyz), 5), np.float32), _flatten_transform(pose)
    target, count, unblocked_count, distant_count = points.reshape(-1), 0, 0, 0
    for i in range(len(xyz)):  # writes all five columns, so that it vectorizes
        u, v, w = source[3 * i], source[3 * i + 1], source[3 * i + 2]
        x, y, z = _transform_point(matrix, u, v, w)
        target[5 * i], target[5 * i + 1], target[5 * i + 2] = x, y, z
        target[5 * i + 3] = target[5 * i + 4] = 0
        squared_range = x * x + y * y + z * z
        is_kept = is_valid[i] & ((u != 0) | (v != 0) | (w != 0)) & (squared_range < _MAX_RANGE**2)
        is_valid[i], count = is_kept, count + is_kept
        unblocked_count += is_kept & (squared_range > _BLOCKED_RANGE**2)
        distant_count += is_kept & (squared_range > _MAX_MEDIAN_RANGE**2)
    indices, row = np.arange(len(xyz)), np.uint64(0)
    for i in range(len(xyz) if count < len(xyz) else 0):
        indices[row] = i
        for axis in range(3):
            points[row, axis] = points[i, axis]
        row += np.uint64(is_valid[i])
    return points[:count], indices[:count], unblocked_count, distant_count


@kernel
def transform_in_place(points: Array, pose: Array) -> None:
    """Apply the 4x4 `pose` to the contiguous (N, 5) `points`."""
    matrix, values = _flatten_transform(pose), points.reshape(-1)
    for i in range(len(points)):
        values[5 * i], values[5 * i + 1], values[5 * i + 2] = _transform_point(
            matrix, values[5 * i], values[5 * i + 1], values[5 * i + 2]
        )


def set_features(
    points: Array,
    ground_z: Array,
    intensity: Array | None,
    indices: Array,
    settings: SensorSettings,
) -> Array:
    """Write the height over `ground_z`, and the scan's `intensity` at the rows `indices`.

    Returns the (N,) heights, in the memory of `ground_z`.
    """
    compressed = np.empty(0, np.float32)
    if intensity is not None and settings.use_intensity:
        intensity = intensity.astype(np.float32, copy=False)
        intensity = intensity if len(indices) == len(intensity) else intensity[indices]
        compressed = _compress_intensity(intensity, settings.normalize)
    _write_features(points, ground_z, compressed)
    return ground_z


@kernel
def _compress_intensity(intensity: Array, is_rescaled: bool) -> Array:  # noqa: FBT001
    """Map `intensity` to 0..1, with invalid values at 0; empty if it is constant, as simulators'.

    The scale, which maps to 0.5, is the squared mean square root: robust to retroreflectors.
    """
    first = np.float32(0)
    for value in intensity:
        if 0 <= value < np.inf:
            first = value
            break
    total, count, different_count, zero = 0.0, 0, 0, np.float32(0)
    for i in range(len(intensity)):
        is_valid = (intensity[i] >= zero) & (intensity[i] < np.float32(np.inf))
        total += np.sqrt(intensity[i] if is_valid else zero)
        count += is_valid
        different_count += is_valid & (intensity[i] != first)
    scale = np.float32((total / max(count, 1)) ** 2 if is_rescaled else 1)
    compressed = np.empty(len(intensity) if different_count else 0, np.float32)
    for i in range(len(compressed)):
        value = intensity[i]
        is_valid = (value > zero) & (value < np.float32(np.inf))
        compressed[i] = value / (value + scale) if is_valid else zero
    return compressed


@kernel
def _write_features(points: Array, ground_z: Array, intensity: Array) -> None:
    values, has_intensity = points.reshape(-1), len(intensity) > 0
    for i in range(len(points)):
        values[5 * i + HEIGHT_COLUMN] = ground_z[i] = values[5 * i + 2] - ground_z[i]
        values[5 * i + INTENSITY_COLUMN] = intensity[i] if has_intensity else NO_INTENSITY


@inlined
def _flatten_transform(pose: Array) -> tuple[float, ...]:
    """The top three rows of `pose` as a tuple, which stays in registers."""
    a, b, c = pose[0], pose[1], pose[2]
    return a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3], c[0], c[1], c[2], c[3]


@inlined
def _transform_point(
    matrix: tuple[float, ...], x: float, y: float, z: float
) -> tuple[float, float, float]:
    return (
        matrix[0] * x + matrix[1] * y + matrix[2] * z + matrix[3],
        matrix[4] * x + matrix[5] * y + matrix[6] * z + matrix[7],
        matrix[8] * x + matrix[9] * y + matrix[10] * z + matrix[11],
    )
