"""Kernels on a hashed voxel grid: nearest voxels, surfel fitting and occupancy."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.downsampling import VoxelHashTable, find_voxel_row
from pt3_perception.ops.jit import inlined, kernel

SurfelGrid = tuple[Array, VoxelHashTable, float, Array]
"""Voxel means, their hash table, the voxel size (m), and (N, 6) surfels, fitted on first use."""
Vector = tuple[float, float, float]
TYPE_COLUMN, VARIANCE_COLUMN, COUNT_COLUMN, COLUMN_COUNT = 3, 4, 5, 6
"""A surfel's columns after its unit vector: a plane's normal, or a line's axis. The variance
(m²) is that of the distance from the plane or line, and the count is of the fitted voxels."""
UNFITTED, INVALID, PLANE, LINE = range(4)
"""Surfel types. A LINE is a pole, or one beam's trace on a surface whose normal is unknown."""

# Compile-time constants of the kernels.
_MAX_LINE_VARIANCE = 0.045  # perpendicular to the line, in squared voxel sizes
_PLANE_VARIANCE, _LINE_VARIANCE = 0.02**2, 0.06**2  # noise floors, m²


@inlined
def find_nearest_voxel(grid: SurfelGrid, x: float, y: float, z: float) -> int:
    """Index of the nearest mean among the eight voxels around a point, or -1."""
    means, table, voxel_size, _ = grid
    scale = 1 / voxel_size
    u, v = int(np.floor(x * scale - 0.5)), int(np.floor(y * scale - 0.5))
    w = int(np.floor(z * scale - 0.5))
    nearest, min_squared = -1, np.inf
    for corner in range(8):
        i = find_voxel_row(table, u + (corner & 1), v + (corner >> 1 & 1), w + (corner >> 2))
        if i >= 0:
            squared = (means[i, 0] - x) ** 2 + (means[i, 1] - y) ** 2 + (means[i, 2] - z) ** 2
            if squared < min_squared:
                nearest, min_squared = i, squared
    return nearest


@inlined
def rotate_vector(pose: Array, x: float, y: float, z: float) -> Vector:
    """Apply the rotation of `pose`, but not its translation."""
    return (
        pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z,
        pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z,
        pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z,
    )


@inlined
def transform_point(pose: Array, points: Array, i: int) -> Vector:
    """Row `i` of `points`, transformed by the 4x4 `pose`."""
    x, y, z = rotate_vector(pose, points[i, 0], points[i, 1], points[i, 2])
    return x + pose[0, 3], y + pose[1, 3], z + pose[2, 3]


@kernel
def find_nearest_voxels(grid: SurfelGrid, points: Array, pose: Array) -> Array:
    """(N,) index of the nearest voxel to each of `points` transformed by `pose`, or -1."""
    voxel_indices = np.empty(len(points), np.int64)
    for i in range(len(points)):
        x, y, z = transform_point(pose, points, i)
        voxel_indices[i] = find_nearest_voxel(grid, x, y, z)
    return voxel_indices


@kernel
def count_hits_per_pose(grid: SurfelGrid, points: Array, poses: Array) -> Array:
    """For each of the (K, 4, 4) `poses`, the number of transformed `points` in occupied voxels."""
    _, table, voxel_size, _ = grid
    hit_counts, scale = np.zeros(len(poses), np.int64), 1 / voxel_size
    for k in range(len(poses)):
        pose = poses[k]
        for i in range(len(points)):
            x, y, z = transform_point(pose, points, i)
            u, v, w = int(np.floor(x * scale)), int(np.floor(y * scale)), int(np.floor(z * scale))
            hit_counts[k] += find_voxel_row(table, u, v, w) >= 0
    return hit_counts


@kernel
def fit_surfels(grid: SurfelGrid, voxel_indices: Array) -> None:
    """Fit the missing surfels of `voxel_indices` in place, by PCA of each 3x3x3 neighborhood."""
    means, table, voxel_size, surfels = grid
    neighbors = np.empty(27, np.int64)
    for i in voxel_indices:
        if i < 0 or surfels[i, TYPE_COLUMN] != UNFITTED:
            continue
        x, y, z = means[i, 0], means[i, 1], means[i, 2]
        u, v = int(np.floor(x / voxel_size)), int(np.floor(y / voxel_size))
        w, n = int(np.floor(z / voxel_size)), 0
        for du in range(-1, 2):
            for dv in range(-1, 2):
                for dw in range(-1, 2):
                    neighbors[n] = find_voxel_row(table, u + du, v + dv, w + dw)
                    n += neighbors[n] >= 0
        sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
        for k in range(n):
            j = neighbors[k]
            a, b, c = means[j, 0] - x, means[j, 1] - y, means[j, 2] - z
            sx, sy, sz = sx + a, sy + b, sz + c
            xx, yy, zz = xx + a * a, yy + b * b, zz + c * c
            xy, xz, yz = xy + a * b, xz + a * c, yz + b * c
        surfel_type = INVALID
        if n >= 3:
            diagonal = (xx - sx * sx / n) / n, (yy - sy * sy / n) / n, (zz - sz * sz / n) / n
            off_diagonal = (yz - sy * sz / n) / n, (xz - sx * sz / n) / n, (xy - sx * sy / n) / n
            smallest, middle, largest = _compute_eigenvalues(diagonal, off_diagonal)
            if middle > _MAX_LINE_VARIANCE * voxel_size**2:
                surfel_type, eigenvalue = PLANE, smallest
                variance = smallest * n / max(n - 3, 0.5) + _PLANE_VARIANCE * (1 + 20 / n**2)
            else:
                surfel_type, eigenvalue, variance = LINE, largest, middle + _LINE_VARIANCE
            vector = _compute_eigenvector(diagonal, off_diagonal, eigenvalue)
            surfels[i, 0], surfels[i, 1], surfels[i, 2] = vector
            surfels[i, VARIANCE_COLUMN], surfels[i, COUNT_COLUMN] = variance, n
        surfels[i, TYPE_COLUMN] = surfel_type


@inlined
def _compute_eigenvalues(diagonal: Vector, off_diagonal: Vector) -> Vector:
    """Ascending eigenvalues of a symmetric 3x3 matrix. `off_diagonal` is its yz, xz and xy."""
    mean = (diagonal[0] + diagonal[1] + diagonal[2]) / 3
    a, b, c, (f, e, d) = diagonal[0] - mean, diagonal[1] - mean, diagonal[2] - mean, off_diagonal
    scale = np.sqrt((a * a + b * b + c * c + 2 * (d * d + e * e + f * f)) / 6) + 1e-12
    determinant = a * (b * c - f * f) - d * (d * c - e * f) + e * (d * f - e * b)
    angle = np.arccos(min(max(determinant / (2 * scale**3), -1.0), 1.0)) / 3
    largest = mean + 2 * scale * np.cos(angle)
    smallest = mean + 2 * scale * np.cos(angle + 2 * np.pi / 3)
    return max(smallest, 0.0), 3 * mean - largest - smallest, largest


@inlined
def _compute_eigenvector(diagonal: Vector, off_diagonal: Vector, value: float) -> Vector:
    """Unit eigenvector of the eigenvalue `value`: the longest column of adj(A - value * I)."""
    a, b, c, (f, e, d) = diagonal[0] - value, diagonal[1] - value, diagonal[2] - value, off_diagonal
    xx, yy, zz = b * c - f * f, a * c - e * e, a * b - d * d
    xy, xz, yz = e * f - d * c, d * f - e * b, d * e - a * f
    x, y, z = (xx, xy, xz) if xx >= max(yy, zz) else (xy, yy, yz) if yy >= zz else (xz, yz, zz)
    length = np.sqrt(x * x + y * y + z * z) + 1e-30
    return x / length, y / length, z / length
