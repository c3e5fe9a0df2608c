"""A map that is loaded tile by tile from a cache. It has no preferred axis and needs no ground."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.state import StateDict
from pt3_perception.core.user_directories import find_cache_directory
from pt3_perception.localization.maps import map_files, tiles
from pt3_perception.localization.maps.array_cache import ArrayCache
from pt3_perception.localization.maps.georeference import Georeference
from pt3_perception.localization.registration.surfaces import SurfelMap

CACHE_FORMAT_VERSION = 2
_SUBMAP_SPACING = 15.0
"""Grid spacing (m) of submaps, and the distance from its center at which one is replaced."""
_SUBMAP_RANGE = 60.0
"""Range (m) around the sensor that a submap always covers."""
_CACHED_TILE_COUNT = 96
_CACHED_SUBMAP_COUNT = 8


class TiledMap:
    """The arrays of `tiles.cut_tiles`. Thread-safe.

    All coordinates are relative to the 4x4 `origin`, a translation, so that float32 keeps
    millimeters at UTM coordinates. `tile_bounds` is (T, 2, 3): each tile's minimum and maximum.
    `key` changes whenever the map's files do, and `index_path` is where its index is cached.
    """

    def __init__(
        self,
        cache: ArrayCache,
        georeference: Georeference | None = None,
        index_path: Path | None = None,
    ) -> None:
        self.georeference, self.key = georeference, cache.key
        self._cache, self.index_path = cache, index_path
        self.origin = make_yaw_transform(0, cache.read("origin"))
        self._tile_names, self.tile_bounds = _read_tile_list(cache)
        self._get_tile = lru_cache(_CACHED_TILE_COUNT)(cache.read)
        self.get_surfel_map = lru_cache(_CACHED_SUBMAP_COUNT)(self._build_surfel_map)

    @classmethod
    def from_points(cls, points: Array) -> TiledMap:
        """Tile (N, 3) `points` in memory."""
        return cls(ArrayCache(None, "", lambda: tiles.cut_tiles([points])))

    @classmethod
    def from_files(cls, path: Path) -> TiledMap:
        """Load a cloud file or a directory, through a cache that is keyed by the files' status."""
        files = map_files.find_map_files(path)
        key = _compute_key(files)

        def cut_tiles() -> Iterator[tuple[str, Array]]:
            if _compute_key(files) != key:
                raise InputError(f"the map {path} changed while its corrupt cache was in use")
            return tiles.cut_tiles(map_files.read_map_chunks(files))

        path_hash = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
        directory = find_cache_directory()
        cache_path = directory / f"maps/{path_hash}.npz" if directory else None
        cache = ArrayCache(cache_path, key, cut_tiles)
        georeference = map_files.read_georeference(path, files)
        return cls(cache, georeference, cache_path.with_suffix(".index") if cache_path else None)

    def get_preview_points(self) -> Array:
        """(N, 3) subsample of the whole map, for display."""
        return self._cache.read("shown")

    def get_points_within(self, center: Array, radius: float) -> Array:
        """(N, 3) points within `radius` (m) of the (3,) `center`; at any z if `center` is (2,)."""
        center, axes = np.asarray(center, np.float32), slice(len(center))
        minima, maxima = self.tile_bounds[:, 0, axes], self.tile_bounds[:, 1, axes]
        is_near = np.linalg.norm(center.clip(minima, maxima) - center, axis=1) < radius
        chunks = [np.empty((0, 3), np.float32)]
        for name in self._tile_names[is_near].tolist():
            points = self._get_tile(name)
            offsets = points[:, axes] - center
            is_inside = np.einsum("ij,ij->i", offsets, offsets) < radius**2
            chunks.append(points.compress(is_inside, axis=0))
        return np.concatenate(chunks)

    def _build_surfel_map(self, center: tuple[float, ...], voxel_size: float) -> SurfelMap:
        radius = _SUBMAP_RANGE + _SUBMAP_SPACING
        return SurfelMap(self.get_points_within(np.array(center), radius), voxel_size)


class Submap:
    """The surfel map of the part of `tiled_map` around a moving sensor."""

    def __init__(self, tiled_map: TiledMap, voxel_size: float) -> None:
        self.tiled_map, self._voxel_size, self._center = tiled_map, voxel_size, np.full(3, np.inf)

    def move_to(self, pose: Array) -> SurfelMap:
        """Recenter if the 4x4 `pose` is too far from the center, and return the surfel map."""
        if np.linalg.norm(pose[:3, 3] - self._center) > _SUBMAP_SPACING:
            self._center = np.round(pose[:3, 3] / _SUBMAP_SPACING) * _SUBMAP_SPACING
            self._surfel_map = self.tiled_map.get_surfel_map(tuple(self._center), self._voxel_size)
        return self._surfel_map

    def state_dict(self) -> StateDict:
        return {"voxel_size": self._voxel_size, "center": self._center}

    @classmethod
    def from_state_dict(cls, state: StateDict, tiled_map: TiledMap) -> Submap:
        submap = cls(tiled_map, state["voxel_size"])
        if np.isfinite(state["center"]).all():
            submap.move_to(make_yaw_transform(0, state["center"]))
        return submap


def _compute_key(files: list[Path]) -> str:
    stats = [(f.name, (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files]
    return f"{CACHE_FORMAT_VERSION} {hashlib.sha256(repr(stats).encode()).hexdigest()}"


def _read_tile_list(cache: ArrayCache) -> tuple[Array, Array]:
    """The (T,) names and (T, 2, 3) bounds of the tiles, which format 1 does not store."""
    if not cache.key.startswith("1 "):
        return cache.read("names"), cache.read("bounds")
    names = [name for name in cache.names if re.fullmatch(r"-?\d+_-?\d+", name)]
    return np.array(names), np.array([(p.min(0), p.max(0)) for p in map(cache.read, names)])
