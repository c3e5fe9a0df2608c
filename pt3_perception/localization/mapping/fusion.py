"""Merging keyframes into one labeled point per voxel, a tile at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import UNLABELED
from pt3_perception.localization.mapping.dynamic_points import select_labels
from pt3_perception.localization.maps.tile_spill import (
    TILE_SIZE,
    TileSpill,
    average_voxels,
    split_by_tile,
)
from pt3_perception.localization.maps.tiled_map import TiledMap
from pt3_perception.localization.registration.surfaces import FINE_VOXEL_SIZE


def fuse_points(
    chunks: Iterable[Array], class_count: int, existing_map: TiledMap | None = None
) -> Iterator[Array]:
    """Yield (M, 4) float64 chunks: each voxel's mean, and the label with the most confidence.

    Args:
        chunks: (N, 5) float64 arrays of x, y, z, label and confidence.
        class_count: The number of labels, besides `UNLABELED`.
        existing_map: Voxels that this map already occupies are left out.
    """
    with TemporaryFile() as file:
        spill = TileSpill(file, column_count=5)
        for chunk in chunks:
            for tile, rows in split_by_tile(chunk):
                spill.append(tile, rows)
        for tile in sorted(spill.row_counts):
            batches = spill.iterate_batches(tile)
            means = average_voxels(_expand_labels(batch, class_count) for batch in batches)
            corner = np.multiply(tile, TILE_SIZE)
            if existing_map:
                means = means[~_is_occupied(existing_map, corner, means[:, :3])]
            yield np.column_stack([means[:, :3] + corner, select_labels(means[:, 3:])[0]])


def _expand_labels(rows: Array, class_count: int) -> Array:
    """x, y, z and a column for each class, which is zero but for the label's confidence."""
    expanded = np.zeros((len(rows), 3 + class_count), np.float32)
    (labeled,) = np.nonzero(rows[:, 3] != UNLABELED)
    expanded[:, :3] = rows[:, :3]
    expanded[labeled, 3 + rows[labeled, 3].astype(int)] = rows[labeled, 4]
    return expanded


def _is_occupied(tiled_map: TiledMap, corner: Array, points: Array) -> Array:
    """(N,) mask of a tile's `points`, given from its `corner`, whose voxel is in `tiled_map`."""
    local_corner = corner - tiled_map.origin[:3, 3]
    existing = tiled_map.get_points_within(local_corner + TILE_SIZE / 2, TILE_SIZE) - local_corner
    keys = [np.floor(p / FINE_VOXEL_SIZE) @ (2.0**24, 2.0**12, 1) for p in (points, existing)]
    return np.isin(keys[0], keys[1])
