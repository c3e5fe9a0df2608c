"""Voxel grid downsampling of NumPy points, with a hash table that also serves neighbor search."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel

VoxelHashTable = tuple[Array, Array]
"""Open addressing: the int32 slots, each a voxel's row or -1, and the int64 key of each row."""
UNIFORM_WEIGHTS = np.empty(0, np.float32)
"""The `weights` that give every point a weight of 1."""


def voxel_downsample(points: Array, voxel_size: float) -> Array:
    """The float32 mean of the (N, C) `points` in each voxel. The first columns are x, y, z."""
    return accumulate_voxels(points, voxel_size)[0]


def accumulate_voxels(
    points: Array, voxel_size: float, weights: Array = UNIFORM_WEIGHTS
) -> tuple[Array, Array, VoxelHashTable]:
    """Each voxel's weighted mean and total weight, and the table for `find_voxel_row`."""
    return _accumulate_voxels(
        np.ascontiguousarray(points, np.float32), np.float32(1 / voxel_size), weights
    )


def pack_key(x: int, y: int, z: int) -> int:
    """The key of a voxel. Packing is linear, so a packed offset can be added to a key."""
    return (x << 42) + (y << 21) + z


_pack_key = inlined(pack_key)


@inlined
def _find_slot(table: VoxelHashTable, key: int) -> np.uint64:
    """The slot that holds `key`, or the first empty one, by linear probing."""
    slots, keys = table
    slot_mask = np.uint64(len(slots) - 1)
    slot = (np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(36)) & slot_mask
    while slots[slot] >= 0 and keys[np.uint64(slots[slot])] != key:
        slot = (slot + np.uint64(1)) & slot_mask
    return slot


@inlined
def find_voxel_row(table: VoxelHashTable, x: int, y: int, z: int) -> int:
    """The row of the voxel with integer coordinates `x`, `y`, `z`, or -1 if it is empty."""
    row: int = table[0][_find_slot(table, _pack_key(x, y, z))]
    return row


@inlined
def find_or_add_voxel_row(table: VoxelHashTable, x: int, y: int, z: int, row_count: int) -> int:
    """As `find_voxel_row`, but an empty voxel gets row `row_count`, which `table` must have."""
    slots, keys = table
    key = _pack_key(x, y, z)
    slot = _find_slot(table, key)
    if slots[slot] < 0:
        slots[slot], keys[row_count] = row_count, key
    row: int = slots[slot]
    return row


@kernel
def build_voxel_table(keys: Array, row_count: int) -> VoxelHashTable:
    """The table of the first `row_count` of `keys`, with room for the rest."""
    slots = np.full(2 << int(np.log2(2 * len(keys) + 1)), -1, np.int32)
    for row in range(row_count):
        slots[_find_slot((slots, keys), keys[row])] = row
    return slots, keys


@kernel
def _accumulate_voxels(
    points: Array, inverse_voxel_size: np.float32, weights: Array
) -> tuple[Array, Array, VoxelHashTable]:
    slots = np.full(2 << int(np.log2(1.3 * len(points) + 1)), -1, np.int32)
    keys, total_weights = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
    means, count, previous_key, row = np.empty_like(points), 0, 0, np.uint64(0)
    for i in range(len(points)):
        x = int(np.floor(points[i, 0] * inverse_voxel_size))
        y = int(np.floor(points[i, 1] * inverse_voxel_size))
        key = _pack_key(x, y, int(np.floor(points[i, 2] * inverse_voxel_size)))
        if key != previous_key or not i:  # consecutive points often share a voxel
            slot, previous_key = _find_slot((slots, keys), key), key
            if slots[slot] < 0:
                slots[slot], keys[count], total_weights[count] = count, key, 0
                for c in range(points.shape[1]):
                    means[count, c] = 0
                count += 1
            row = np.uint64(slots[slot])
        weight = weights[i] if len(weights) else np.float32(1)
        total_weights[row] += weight
        fraction = weight / total_weights[row]
        for c in range(points.shape[1]):
            means[row, c] += fraction * (points[i, c] - means[row, c])
    return means[:count].copy(), total_weights[:count].copy(), (slots, keys[:count].copy())
