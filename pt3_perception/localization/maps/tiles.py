"""Cutting a map into the tiles of its cache, in memory that does not grow with the map."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.localization.maps.tile_spill import (
    MAX_COORDINATE,
    TILE_SIZE,
    TileIndex,
    TileSpill,
    average_voxels,
    open_scratch_file,
    split_by_tile,
)

MAX_PREVIEW_POINTS = 500_000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _MapLimits:
    max_extent: float = 50_000.0
    """Distance (m) from the map's median along any axis, at which float32 steps are 4 mm."""
    max_outlier_fraction: float = 0.01
    """Of the voxels. Up to this many may lie beyond `max_extent`, and are dropped."""
    min_point_count: int = 100
    min_tile_point_count: int = 20
    """A tile with fewer is sparse. If most points are in such tiles, the unit is not the meter."""
    min_sparse_tile_count: int = 500
    """Tiles from which that test applies to the whole map."""
    max_chunk_tile_count: int = 200_000
    """Tiles in one chunk from which it applies at once, so that a large file is refused quickly."""


_LIMITS = _MapLimits()


def cut_tiles(chunks: Iterable[Array]) -> Iterator[tuple[str, Array]]:
    """Yield the cache's arrays by name, for a map that is given as (N, 3) float64 `chunks`.

    Besides one float32 array of points for each tile there are `names` and `bounds` (the tiles'
    names, and their (T, 2, 3) minima and maxima), `shown` (the preview points) and `origin`, to
    which all the others are relative.
    """
    with open_scratch_file() as file:
        spill = TileSpill(file)
        tiles, center = _select_tiles(spill, *_spill_chunks(chunks, spill))
        stride = sum(spill.row_counts[tile] for tile in tiles) // MAX_PREVIEW_POINTS + 1
        names, bounds, previews = [], [], [np.empty((0, 3), np.float32)]
        for tile in tiles:
            corner = (np.subtract(tile, center) * TILE_SIZE).astype(np.float32)
            points = average_voxels(spill.iterate_batches(tile)) + corner
            names.append("_".join(map(str, tile)))
            bounds.append((points.min(axis=0), points.max(axis=0)))
            if len(points) >= _LIMITS.min_tile_point_count:
                previews.append(points[stride - 1 :: stride].copy())
            yield names[-1], points
    yield "names", np.array(names)
    yield "bounds", np.array(bounds)
    yield "shown", np.concatenate(previews)
    yield "origin", center * TILE_SIZE


def _spill_chunks(chunks: Iterable[Array], spill: TileSpill) -> tuple[int, int]:
    """Return the number of points, and how many of them are beyond `MAX_COORDINATE`."""
    point_count = outlier_count = 0
    for chunk in chunks:
        points = chunk.compress((np.abs(chunk) < MAX_COORDINATE).all(axis=1), axis=0)
        point_count += len(chunk)
        outlier_count += len(chunk) - len(points)
        counts = []
        for tile, rows in split_by_tile(points):
            counts.append(len(rows))
            if len(counts) == _LIMITS.max_chunk_tile_count:
                _require_dense_tiles(np.array(counts))
            is_sparse = len(rows) < _LIMITS.min_tile_point_count
            spill.append(tile, rows if is_sparse else average_voxels([rows]))
    return point_count, outlier_count


def _require_dense_tiles(counts: Array) -> None:
    sparse_count = counts[counts < _LIMITS.min_tile_point_count].sum()
    if len(counts) > _LIMITS.min_sparse_tile_count and 2 * sparse_count > counts.sum():
        raise InputError(
            f"map has {counts.sum()} points in {len(counts)} tiles of {TILE_SIZE:g} m (minimum "
            f"{_LIMITS.min_tile_point_count} per tile); coordinates must be in meters"
        )


def _select_tiles(
    spill: TileSpill, point_count: int, outlier_count: int
) -> tuple[list[TileIndex], Array]:
    """The tiles that are not outliers, and the (3,) index of the median tile."""
    if point_count - outlier_count < _LIMITS.min_point_count:
        raise InputError(
            f"map has only {point_count - outlier_count} valid points (minimum "
            f"{_LIMITS.min_point_count}); coordinates must be in meters"
        )
    tiles = sorted(spill.row_counts)
    indices, counts = np.array(tiles), np.array([spill.row_counts[tile] for tile in tiles])
    _require_dense_tiles(counts)
    order = np.argsort(indices, axis=0)
    median_rows = (2 * counts[order].cumsum(axis=0) >= counts.sum()).argmax(axis=0)
    center = np.take_along_axis(indices, order, axis=0)[median_rows, range(3)]
    distances = np.abs(indices - center).max(axis=1) * TILE_SIZE
    is_near = distances <= _LIMITS.max_extent
    outlier_fraction = 1 - counts[is_near].sum() / (counts.sum() + outlier_count)
    if outlier_count := outlier_count + counts[~is_near].sum():
        problem = (
            f"{outlier_count:,} of the map's {point_count:,} points are over "
            f"{_LIMITS.max_extent / 1000:g} km from its median"
        )
        if outlier_fraction > _LIMITS.max_outlier_fraction:
            raise InputError(f"{problem}; coordinates must be in meters, in one frame")
        _log.warning("%s, and are ignored", problem)
    return [tile for tile, is_kept in zip(tiles, is_near, strict=True) if is_kept], center
