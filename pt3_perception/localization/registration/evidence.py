"""Kernels that measure a converged alignment: its fit, its errors, and what constrains it."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.localization.registration.gauss_newton import (
    INDEX_ROW,
    MIN_POLE_COSINE,
    VARIANCE_ROW,
)
from pt3_perception.localization.registration.surfels import (
    COUNT_COLUMN,
    LINE,
    PLANE,
    TYPE_COLUMN,
    SurfelGrid,
    Vector,
    find_nearest_voxel,
    fit_surfels,
    rotate_vector,
    transform_point,
)
from pt3_perception.ops.jit import inlined, kernel

NONE, WEAK, STRONG = range(3)
"""How a constraint resists a direction."""

# Compile-time constants of the kernels.
_CLUSTER_COUNT = 64
_INLIER_DISTANCE = 0.2  # voxels from a plane at which a point's score is 1/2
_MIN_RESPONSE = 0.1  # m along its normal, by which a direction must move a point
_MAX_POLE_RANGE = 20.0  # m
_MAX_ROW_STEP = 8  # voxels
# Voxels in a surfel: most of a plane's 9; and more, which takes relief or a well-sampled edge.
_DENSE_COUNT, _ROUGH_COUNT = 7, 11
_FACING_COSINE, _WEAK_COSINE, _GRAZING_COSINE = 0.6, 0.45, 0.3  # of the normal and the motion


@inlined
def _is_inlier(constraints: Array, rows: Array, i: int, voxel_size: float) -> bool:
    variance = constraints[VARIANCE_ROW, i]
    return bool(rows[6, i] ** 2 < (0.5 * _INLIER_DISTANCE * voxel_size) ** 2 + 4 * variance)


@kernel
def score_points(grid: SurfelGrid, points: Array, matches: Array, pose: Array) -> Array:
    """(N,) how well each point lies on the surfel of its match, in 0..1."""
    means, _, voxel_size, surfels = grid
    scores = np.zeros(len(points), np.float32)
    for i, voxel in enumerate(matches):
        if voxel >= 0:
            x, y, z = transform_point(pose, points, i)
            x, y, z = x - means[voxel, 0], y - means[voxel, 1], z - means[voxel, 2]
            squared = x * x + y * y + z * z
            along = (x * surfels[voxel, 0] + y * surfels[voxel, 1] + z * surfels[voxel, 2]) ** 2
            # Sampling alone displaces a point from a line or a lone voxel, so these count less.
            squared = along if surfels[voxel, TYPE_COLUMN] == PLANE else (squared - along) / 4
            scores[i] = 1 / (1 + (squared / (_INLIER_DISTANCE * voxel_size) ** 2) ** 2)
    return scores


@kernel
def accumulate_statistics(
    target: SurfelGrid, matches: Array, constraints: Array, rows: Array, cluster_size: float
) -> tuple[Array, Array]:
    """Two Hessians as (2, 6, 6), and the (64, 6) gradients of clusters of points.

    The first Hessian is the solver's. The second has unit weights for the inliers on well-sampled
    planes. Clusters are cubes of `cluster_size` (m), merged by a hash.
    """
    hessians, gradients = np.zeros((2, 6, 6)), np.zeros((_CLUSTER_COUNT, 6))
    count, scale = rows.shape[1], 1 / cluster_size
    weights, jacobian = np.empty((2, count), np.float32), np.empty((6, count), np.float32)
    for i in range(count):
        is_dense = target[3][matches[int(constraints[INDEX_ROW, i])], COUNT_COLUMN] >= _DENSE_COUNT
        is_trusted = is_dense and _is_inlier(constraints, rows, i, target[2])
        weights[0, i], weights[1, i] = rows[7, i], 1.0 if is_trusted else 0.01
        x, y = int(np.floor(constraints[0, i] * scale)), int(np.floor(constraints[1, i] * scale))
        cluster = (x + 11 * y + 29 * int(np.floor(constraints[2, i] * scale))) % _CLUSTER_COUNT
        for j in range(6):
            jacobian[j, i] = rows[j, i]
            gradients[cluster, j] += rows[7, i] * rows[6, i] * rows[j, i]
    for index in range(2):
        for j in range(6):
            for k in range(j + 1):
                total = np.float32(0)
                for i in range(count):
                    total += weights[index, i] * jacobian[j, i] * jacobian[k, i]
                hessians[index, j, k] = hessians[index, k, j] = total
    return hessians, gradients


@inlined
def _compute_displacement(pose: Array, constraints: Array, j: int, update: Array) -> Vector:
    x, y, z = rotate_vector(pose, constraints[0, j], constraints[1, j], constraints[2, j])
    a, b, c = update[3], update[4], update[5]
    return update[0] + b * z - c * y, update[1] + c * x - a * z, update[2] + a * y - b * x


@kernel
def _is_in_row(grid: SurfelGrid, voxel: int, u: float, v: float, w: float) -> bool:
    """Whether another mean lies on the line through that of `voxel` along the unit vector."""
    means, _, voxel_size, _ = grid
    for step in range(-_MAX_ROW_STEP, _MAX_ROW_STEP + 1):
        if abs(step) > 1:
            distance = step * voxel_size
            x, y = means[voxel, 0] + distance * u, means[voxel, 1] + distance * v
            other = find_nearest_voxel(grid, x, y, means[voxel, 2] + distance * w)
            if other >= 0:
                x, y = means[other, 0] - means[voxel, 0], means[other, 1] - means[voxel, 1]
                z = means[other, 2] - means[voxel, 2]
                along = x * u + y * v + z * w
                if abs(along) > voxel_size and x * x + y * y + z * z - along**2 < voxel_size**2:
                    return True
    return False


@kernel
def normalize_directions(pose: Array, constraints: Array, directions: Array) -> None:
    """Scale the (K, 6) `directions` in place, to move the constrained points by 1 m (RMS)."""
    for direction in directions:
        total, count = 1.0, 1
        for j in range(0, constraints.shape[1], 8):
            u, v, w = _compute_displacement(pose, constraints, j, direction)
            total, count = total + u * u + v * v + w * w, count + 1
        for axis in range(6):
            direction[axis] *= np.sqrt(count / total)


@kernel
def classify_support(
    source: SurfelGrid,
    source_indices: Array,
    target: SurfelGrid,
    matches: Array,
    pose: Array,
    constraints: Array,
    rows: Array,
    directions: Array,
    max_count: int,
) -> tuple[Array, Array]:
    """How each constraint resists each of the (K, 6) normalized `directions`.

    Sparse beams form false planes and poles, which move with the sensor. So the fewer voxels a
    plane has, the more directly it must face the motion to be STRONG, and a pole must also be one
    in `source`, where point `i` is voxel `source_indices[i]`. A row of poles along the motion is
    the sensor's columns on a wall, or else is ambiguous.

    Returns the (K, M) classes, and the (K,) STRONG counts. A row ends early at `max_count`.
    """
    classes = np.zeros((len(directions), rows.shape[1]), np.int8)
    strong_counts = np.zeros(len(directions), np.int64)
    for k, direction in enumerate(directions):
        for j in range(rows.shape[1]):
            response = 0.0
            for axis in range(6):
                response += rows[axis, j] * direction[axis]
            if abs(response) < _MIN_RESPONSE or not _is_inlier(constraints, rows, j, target[2]):
                continue
            u, v, w = _compute_displacement(pose, constraints, j, direction)
            scale = 1 / np.sqrt(u * u + v * v + w * w)
            cosine, i = abs(response) * scale, int(constraints[INDEX_ROW, j])
            surfel = target[3][matches[i]]
            if surfel[TYPE_COLUMN] == PLANE:
                if (surfel[COUNT_COLUMN] >= _DENSE_COUNT and cosine > _FACING_COSINE) or (
                    surfel[COUNT_COLUMN] >= _ROUGH_COUNT and cosine > _GRAZING_COSINE
                ):
                    classes[k, j] = STRONG
                elif cosine > _WEAK_COSINE:
                    classes[k, j] = WEAK
            elif cosine > _FACING_COSINE:
                x, y, z = rotate_vector(pose, 0.0, 0.0, 1.0)
                if abs(x * surfel[0] + y * surfel[1] + z * surfel[2]) <= MIN_POLE_COSINE:
                    classes[k, j] = STRONG  # a ring on the ground
                elif constraints[0, j] ** 2 + constraints[1, j] ** 2 < _MAX_POLE_RANGE**2:
                    fit_surfels(source, source_indices[i : i + 1])
                    surfel = source[3][source_indices[i]]
                    is_pole = surfel[TYPE_COLUMN] == LINE and abs(surfel[2]) > MIN_POLE_COSINE
                    if is_pole and not _is_in_row(
                        target, matches[i], u * scale, v * scale, w * scale
                    ):
                        classes[k, j] = STRONG
            strong_counts[k] += classes[k, j] == STRONG
            if strong_counts[k] == max_count:
                break
    return classes, strong_counts
