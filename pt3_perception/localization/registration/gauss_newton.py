"""The kernels of point-to-surfel ICP: matching, and robust least squares in six dimensions.

An update is a translation and then a rotation vector about the source's origin, in target axes.
"""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.localization.registration.surfels import (
    LINE,
    PLANE,
    TYPE_COLUMN,
    VARIANCE_COLUMN,
    SurfelGrid,
    find_nearest_voxel,
    fit_surfels,
    rotate_vector,
    transform_point,
)
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.ops.rotations import rotate_columns

POINT_ROW, NORMAL_ROW, OFFSET_ROW, VARIANCE_ROW, WEIGHT_ROW, INDEX_ROW = 0, 3, 6, 7, 8, 9
"""Rows of the (10, M) float32 point-to-plane constraints: the source point, the target's normal,
the plane's distance from the initial position, its variance (m²), a weight, and the point's index.
"""

# Compile-time constants of the kernels.
_MAX_GROUND_HEIGHT = 0.2  # m
MIN_POLE_COSINE = 0.85  # a line across the beams, which fan out along the source's z, is a pole
_MAX_POLE_RANGE = 30.0  # m; beyond it, one firing's trace on a wall looks like a pole
_RING_VARIANCE = 0.04**2  # m²
_MAX_CONE_SINE = 0.2  # of the angle between a ray and a plane; see `_build_constraints`
_CONE_VARIANCE_SCALE = 30.0
_REMATCH_DISTANCE = 0.12  # voxels that a point may move before it is matched again
_FINAL_KERNEL_SCALE = 0.1  # voxels


@inlined
def _append_constraint(
    constraints: Array,
    count: int,
    points: Array,
    i: int,
    normal: tuple[float, float, float],
    anchor: tuple[float, float, float],
    variance: float,
    weight: float,
) -> int:
    for axis in range(3):
        constraints[POINT_ROW + axis, count] = points[i, axis]
        constraints[NORMAL_ROW + axis, count] = normal[axis]
    offset = normal[0] * anchor[0] + normal[1] * anchor[1] + normal[2] * anchor[2]
    constraints[OFFSET_ROW, count], constraints[VARIANCE_ROW, count] = offset, variance
    constraints[WEIGHT_ROW, count], constraints[INDEX_ROW, count] = weight / variance, i
    return count + 1


@kernel
def _build_constraints(
    grid: SurfelGrid,
    points: Array,
    sensor_height: float,
    matches: Array,
    pose: Array,
    constraints: Array,
) -> int:
    """Fill `constraints`, with offsets from the position of `pose`, and return their number."""
    means, _, _, surfels = grid
    up, count = (pose[0, 2], pose[1, 2], pose[2, 2]), 0
    for i, voxel in enumerate(matches):
        if voxel < 0:
            continue
        a, b = np.float64(surfels[voxel, 0]), np.float64(surfels[voxel, 1])
        c, variance = np.float64(surfels[voxel, 2]), np.float64(surfels[voxel, VARIANCE_COLUMN])
        x, y = means[voxel, 0] - pose[0, 3], means[voxel, 1] - pose[1, 3]
        anchor, cosine = (x, y, means[voxel, 2] - pose[2, 3]), a * up[0] + b * up[1] + c * up[2]
        height = points[i, HEIGHT_COLUMN]
        if surfels[voxel, TYPE_COLUMN] == PLANE:
            # One beam's returns from foliage lie on its cone. That looks like a plane which
            # contains the ray, and it moves with the sensor.
            x, y, z = rotate_vector(pose, points[i, 0], points[i, 1], points[i, 2] - sensor_height)
            squared_sine = (a * x + b * y + c * z) ** 2 / (x * x + y * y + z * z + 1e-9)
            may_be_cone = height > _MAX_GROUND_HEIGHT and squared_sine < _MAX_CONE_SINE**2
            weight = 1 / (1 + _CONE_VARIANCE_SCALE * cosine * cosine * may_be_cone)
            count = _append_constraint(
                constraints, count, points, i, (a, b, c), anchor, variance, weight
            )
        elif surfels[voxel, TYPE_COLUMN] != LINE:
            continue
        elif abs(cosine) <= MIN_POLE_COSINE:
            if height <= _MAX_GROUND_HEIGHT:  # a ring on the ground, whose normal is thus known
                count = _append_constraint(
                    constraints, count, points, i, up, anchor, _RING_VARIANCE, 1.0
                )
        elif points[i, 0] ** 2 + points[i, 1] ** 2 < _MAX_POLE_RANGE**2:
            u, v = b * pose[2, 0] - c * pose[1, 0], c * pose[0, 0] - a * pose[2, 0]
            w = a * pose[1, 0] - b * pose[0, 0]
            scale = 1 / np.sqrt(u * u + v * v + w * w)
            u, v, w = u * scale, v * scale, w * scale
            for normal in ((u, v, w), (b * w - c * v, c * u - a * w, a * v - b * u)):
                count = _append_constraint(
                    constraints, count, points, i, normal, anchor, variance, 1.0
                )
    return count


@kernel
def _linearize(
    constraints: Array, count: int, pose: Array, origin: Array, kernel_scale: float, rows: Array
) -> None:
    """Fill the (8, M) `rows`: the Jacobian, the residual (m) and its Geman-McClure weight."""
    f = np.float32
    xx, xy, xz, tx = f(pose[0, 0]), f(pose[0, 1]), f(pose[0, 2]), f(pose[0, 3] - origin[0])
    yx, yy, yz, ty = f(pose[1, 0]), f(pose[1, 1]), f(pose[1, 2]), f(pose[1, 3] - origin[1])
    zx, zy, zz, tz = f(pose[2, 0]), f(pose[2, 1]), f(pose[2, 2]), f(pose[2, 3] - origin[2])
    squared_scale = f(kernel_scale**2)
    for i in range(count):
        u, v, w = constraints[0, i], constraints[1, i], constraints[2, i]
        a, b, c = constraints[3, i], constraints[4, i], constraints[5, i]
        x, y, z = xx * u + xy * v + xz * w, yx * u + yy * v + yz * w, zx * u + zy * v + zz * w
        residual = a * (x + tx) + b * (y + ty) + c * (z + tz) - constraints[OFFSET_ROW, i]
        width = squared_scale + f(4) * constraints[VARIANCE_ROW, i]
        attenuation = width / (width + residual * residual)
        rows[0, i], rows[1, i], rows[2, i] = a, b, c
        rows[3, i], rows[4, i], rows[5, i] = y * c - z * b, z * a - x * c, x * b - y * a
        rows[6, i], rows[7, i] = residual, constraints[WEIGHT_ROW, i] * attenuation * attenuation


@kernel
def _accumulate_normal_equations(rows: Array, count: int, system: Array) -> None:
    """Fill the (6, 7) `system`: the Hessian, and the gradient as the last column."""
    weights = rows[7]
    for j in range(6):
        for k in range(j, 7):
            first, second, total = rows[j], rows[k], np.float32(0)
            for i in range(count):
                total += weights[i] * first[i] * second[i]
            system[j, k] = total
            if k < 6:
                system[k, j] = total


@inlined
def _solve_in_place(system: Array) -> None:
    """Gauss-Jordan elimination of a positive definite (6, 7) `system`, into its last column."""
    for j in range(6):
        scale = 1 / system[j, j]
        for k in range(7):
            system[j, k] *= scale
        for row in range(6):
            factor = system[row, j] * (row != j)
            for k in range(7):
                system[row, k] -= factor * system[j, k]


@kernel
def refine_pose(
    grid: SurfelGrid,
    points: Array,
    sensor_height: float,
    initial_guess: Array,
    kernel_scale: float,
    damping: Array,
    lever_arm: float,
    convergence_step: float,
    max_iterations: int,
) -> tuple[Array, Array, Array, Array]:
    """Iterate matching and Gauss-Newton steps, while the robust kernel anneals.

    Args:
        grid: The target.
        points: (N, 4) float32, as `DownsampledScan.icp_points`.
        sensor_height: The sensor's z (m) in their frame.
        initial_guess: 4x4, from `points` to the target.
        kernel_scale: The initial width (m) of the robust kernel.
        damping: 6x6, added to the Hessian. A large term holds a direction at its initial value.
        lever_arm: The range (m) at which a rotation is compared with a translation.
        convergence_step: The step (voxels) below which the iteration may stop.
        max_iterations: At least 1.

    Returns:
        The pose, each point's voxel or -1, the (10, M) constraints, and their (8, M) linearization.
    """
    voxel_size, pose, origin = grid[2], initial_guess.copy(), np.empty(3)
    matches, matched_positions = np.empty(len(points), np.int64), np.empty((len(points), 3))
    constraints = np.empty((10, 2 * len(points)), np.float32)
    rows, system = np.empty((8, 2 * len(points)), np.float32), np.empty((6, 7))
    final_scale, max_motion = _FINAL_KERNEL_SCALE * voxel_size, _REMATCH_DISTANCE * voxel_size
    motion_since_matching, count, kernel_scale = np.inf, 0, max(kernel_scale, final_scale)
    for iteration in range(max_iterations):
        if motion_since_matching > max_motion / 2:
            for i in range(len(points)):
                x, y, z = transform_point(pose, points, i)
                u, v, w = matched_positions[i, 0], matched_positions[i, 1], matched_positions[i, 2]
                if not iteration or (x - u) ** 2 + (y - v) ** 2 + (z - w) ** 2 > max_motion**2:
                    matched_positions[i, 0], matched_positions[i, 1] = x, y
                    matched_positions[i, 2], matches[i] = z, find_nearest_voxel(grid, x, y, z)
            fit_surfels(grid, matches)
            count = _build_constraints(grid, points, sensor_height, matches, pose, constraints)
            origin[0], origin[1], origin[2] = pose[0, 3], pose[1, 3], pose[2, 3]
            motion_since_matching = 0.0
        _linearize(constraints, count, pose, origin, kernel_scale, rows)
        _accumulate_normal_equations(rows, count, system)
        for j in range(6):
            for k in range(6):
                system[j, k] += damping[j, k]
            system[j, j] *= 1 + 1e-5  # float32 sums may be slightly indefinite
        _solve_in_place(system)
        rotate_columns(pose, -system[3, 6], -system[4, 6], -system[5, 6], 3)
        squared_step = 0.0
        for axis in range(3):
            pose[axis, 3] -= system[axis, 6]
            squared_step += system[axis, 6] ** 2 + (lever_arm * system[3 + axis, 6]) ** 2
        step = np.sqrt(squared_step)
        if step < convergence_step * voxel_size and kernel_scale < 1.1 * final_scale:
            break
        motion_since_matching += step
        kernel_scale = max(final_scale, min(kernel_scale, 3 * step))
    _linearize(constraints, count, pose, origin, final_scale, rows)
    # Copies, since a slice is contiguous only for some counts, and each layout is compiled anew.
    return pose, matches, constraints[:, :count].copy(), rows[:, :count].copy()
