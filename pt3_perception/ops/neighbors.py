"""Exact k-nearest-neighbor search within a radius, on a hashed grid."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.downsampling import VoxelHashTable, accumulate_voxels, find_voxel_row
from pt3_perception.ops.jit import inlined, kernel


def find_nearest_neighbors(queries: Array, supports: Array, count: int, radius: float) -> Array:
    """(Q, `count`) int32 rows of `supports` within `radius` of each query, nearest first.

    Missing neighbors are -1. Only the first three columns of either array are read.
    """
    queries, supports = (np.ascontiguousarray(p[:, :3], np.float32) for p in (queries, supports))
    support_table, query_table = (accumulate_voxels(p, radius)[2] for p in (supports, queries))
    inverse_size = np.float32(1 / radius)
    return _search_grid(
        queries,
        _sort_by_voxel(queries, query_table, inverse_size),
        supports,
        _sort_by_voxel(supports, support_table, inverse_size),
        support_table,
        count,
        np.float32(radius),
        inverse_size,
    )


@inlined
def _compute_voxel(points: Array, i: int, inverse_size: np.float32) -> tuple[int, int, int]:
    return (
        int(np.floor(points[i, 0] * inverse_size)),
        int(np.floor(points[i, 1] * inverse_size)),
        int(np.floor(points[i, 2] * inverse_size)),
    )


@kernel
def _sort_by_voxel(
    points: Array, table: VoxelHashTable, inverse_size: np.float32
) -> tuple[Array, Array]:
    """Counting sort: the rows of `points` grouped by voxel, and each group's start among them."""
    starts, voxel_rows = np.zeros(len(table[1]) + 2, np.int64), np.empty(len(points), np.int64)
    for i in range(len(points)):
        x, y, z = _compute_voxel(points, i, inverse_size)
        voxel_rows[i] = find_voxel_row(table, x, y, z)
        starts[voxel_rows[i] + 2] += 1
    for voxel in range(2, len(starts)):
        starts[voxel] += starts[voxel - 1]
    order = np.empty(len(points), np.int32)
    for i in range(len(points)):
        order[starts[voxel_rows[i] + 1]] = i
        starts[voxel_rows[i] + 1] += 1
    return order, starts[:-1]


@kernel
def _search_grid(
    queries: Array,
    query_groups: tuple[Array, Array],
    supports: Array,
    support_groups: tuple[Array, Array],
    table: VoxelHashTable,
    count: int,
    radius: np.float32,
    inverse_size: np.float32,
) -> Array:
    """The queries of one voxel share the candidates of its 27 surrounding voxels."""
    (query_order, query_starts), (support_order, support_starts) = query_groups, support_groups
    neighbors = np.full((len(queries), count), -1, np.int32)
    candidates, rows = np.empty(len(supports), np.int32), np.empty(len(supports) + 1, np.int32)
    xyz, squared = np.empty((3, len(supports)), np.float32), np.empty(len(rows), np.float32)
    for group in range(len(query_starts) - 1):
        x, y, z = _compute_voxel(queries, query_order[query_starts[group]], inverse_size)
        candidate_count = 0
        for k in range(27):
            voxel = find_voxel_row(table, x + k // 9 - 1, y + k // 3 % 3 - 1, z + k % 3 - 1)
            if voxel >= 0:
                for j in support_order[support_starts[voxel] : support_starts[voxel + 1]]:
                    candidates[candidate_count] = j
                    for axis in range(3):
                        xyz[axis, candidate_count] = supports[j, axis]
                    candidate_count += 1
        for i in query_order[query_starts[group] : query_starts[group + 1]]:
            a, b, c, inside_count = queries[i, 0], queries[i, 1], queries[i, 2], 0
            for j in range(candidate_count):  # branchless compaction
                distance = (xyz[0, j] - a) ** 2 + (xyz[1, j] - b) ** 2 + (xyz[2, j] - c) ** 2
                squared[inside_count], rows[inside_count] = distance, candidates[j]
                inside_count += distance < radius * radius
            if count == 1 and inside_count:
                neighbors[i, 0] = rows[squared[:inside_count].argmin()]
                continue
            for j in range(inside_count):  # counting the nearer ones vectorizes; sorting does not
                rank, distance = 0, squared[j]
                for k in range(inside_count):
                    rank += (squared[k] < distance) | ((squared[k] == distance) & (k < j))
                if rank < count:
                    neighbors[i, rank] = rows[j]
    return neighbors
