"""Sorting any number of points into cubic tiles, on disk."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from io import BytesIO
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.localization.registration.surfaces import FINE_VOXEL_SIZE
from pt3_perception.ops.downsampling import accumulate_voxels

TILE_SIZE = 48.0
"""Edge length (m), a multiple of `FINE_VOXEL_SIZE` so that no voxel spans two tiles."""
MAX_COORDINATE = TILE_SIZE * (2**20 - 1)
"""The magnitude (m) up to which a tile's index fits in its key. It exceeds the Earth's size."""
_BATCH_SIZE = 1_000_000  # rows

TileIndex = tuple[int, int, int]


def open_scratch_file() -> IO[bytes]:
    """An unnamed temporary file; in memory if no directory is writable, as in some containers."""
    try:
        return TemporaryFile()
    except OSError:
        return BytesIO()


def split_by_tile(points: Array) -> Iterator[tuple[TileIndex, Array]]:
    """Each tile's rows of the (N, C) `points` as float32, with x, y and z from its corner."""
    indices = np.floor(points[:, :3] / TILE_SIZE).astype(np.int64)
    keys = indices @ (1 << 42, 1 << 21, 1)
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=keys[order[:1]] - 1))
    for start, end in zip(starts, [*starts[1:], len(points)], strict=False):
        rows, tile = points.take(order[start:end], axis=0), indices[order[start]]
        rows[:, :3] -= tile * TILE_SIZE
        yield tuple(tile.tolist()), rows.astype(np.float32, copy=False)


class TileSpill:
    """Rows of `column_count` values, x, y and z first, appended to `file` and read back by tile."""

    def __init__(self, file: IO[bytes], column_count: int = 3) -> None:
        self._file, self._column_count = file, column_count
        self._segments: dict[TileIndex, list[tuple[int, int]]] = defaultdict(list)  # offset, size
        self.row_counts: dict[TileIndex, int] = defaultdict(int)

    def append(self, tile: TileIndex, rows: Array) -> None:
        """Store one result of `split_by_tile`."""
        self._segments[tile].append((self._file.seek(0, 2), rows.nbytes))
        self._file.write(rows.data)
        self.row_counts[tile] += len(rows)

    def iterate_batches(self, tile: TileIndex) -> Iterator[Array]:
        """The tile's rows, in batches whose size does not depend on their total."""
        buffer = bytearray()
        for offset, size in self._segments.get(tile, ()):
            self._file.seek(offset)
            buffer += self._file.read(size)
            if len(buffer) >= 4 * self._column_count * _BATCH_SIZE:
                yield np.frombuffer(buffer, np.float32).reshape(-1, self._column_count)
                buffer = bytearray()
        yield np.frombuffer(buffer, np.float32).reshape(-1, self._column_count)


def average_voxels(batches: Iterable[Array]) -> Array:
    """The mean row in each voxel of `FINE_VOXEL_SIZE`, over one or more (N, C) `batches`."""
    means, weights = None, np.empty(0, np.float32)
    for batch in batches:
        rows = batch if means is None else np.concatenate([means, batch])
        weights = np.concatenate([weights, np.ones(len(batch), np.float32)])
        means, weights, _ = accumulate_voxels(rows, FINE_VOXEL_SIZE, weights)
    assert means is not None
    return means
