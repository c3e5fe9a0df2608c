"""Writing what `Mapper` has computed: the map file and the occupancy grid."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.localization.mapping.dynamic_points import FreeSpaceFilter
from pt3_perception.localization.mapping.fusion import fuse_points
from pt3_perception.localization.mapping.grid_views import GridView, view_map
from pt3_perception.localization.mapping.mapper import Mapper
from pt3_perception.localization.mapping.occupancy_grid import write_occupancy_grid
from pt3_perception.localization.maps.map_files import read_map_chunks
from pt3_perception.localization.maps.map_format import MapMetadata, read_metadata, write_map
from pt3_perception.localization.maps.tiled_map import TiledMap
from pt3_perception.terrain.analyzer import TerrainAnalyzer

_MAX_POINT_RANGE = 300.0  # m from a keyframe
_MAX_GRID_TILT = 10.0  # degrees
_MAX_HEIGHT_DEVIATION = 0.7
"""From the sensor's median height (m). Beyond it, a scan has taken another level for its ground."""


class ExistingMap(NamedTuple):
    """The map that `--extend` names."""

    files: list[Path]
    tiled_map: TiledMap


def save_map(
    path: Path, mapper: Mapper, class_names: tuple[str, ...], existing: ExistingMap | None
) -> int:
    """Write the points of `existing`, and then the new ones. Returns their number."""
    chunks = fuse_points(
        mapper.iterate_static_points(), len(class_names), existing.tiled_map if existing else None
    )
    georeference = mapper.georeference
    max_coordinate = max(np.abs(pose[:3, 3]).max() for pose in mapper.poses.values())
    if existing:
        stored_names = (m.class_names for file in existing.files if (m := read_metadata(file)))
        class_names = tuple(dict.fromkeys(chain(class_names, *stored_names)))
        georeference = existing.tiled_map.georeference or georeference
        corners = existing.tiled_map.tile_bounds.reshape(-1, 3) + existing.tiled_map.origin[:3, 3]
        max_coordinate = max(max_coordinate, np.abs(corners).max())
        chunks = chain(_read_without_outliers(existing.files, class_names, corners), chunks)
    metadata = MapMetadata(class_names, georeference)
    return write_map(path, chunks, metadata, max_coordinate + _MAX_POINT_RANGE)


def _read_without_outliers(
    files: list[Path], class_names: tuple[str, ...], corners: Array
) -> Iterator[Array]:
    """The chunks of `files`, within the bounds of the (N, 3) `corners` of their voxel means."""
    minimum, maximum = corners.min(axis=0) - 1, corners.max(axis=0) + 1
    for chunk in read_map_chunks(files, class_names):
        yield chunk[((chunk[:, :3] > minimum) & (chunk[:, :3] < maximum)).all(axis=1)]


def save_occupancy_grid(
    path: Path, mapper: Mapper, analyzer: TerrainAnalyzer, existing: ExistingMap | None
) -> None:
    """Write the grid of the keyframes' views and, around them, of `existing`."""
    if (tilt := np.degrees(np.arccos(min(mapper.up[2], 1)))) > _MAX_GRID_TILT:
        raise InputError(
            f"the extended map's z axis is {tilt:.0f} degrees from up (maximum "
            f"{_MAX_GRID_TILT:g}), so it has no occupancy grid; the other outputs are complete"
        )
    keyframes, free_space_filter = mapper.keyframes, FreeSpaceFilter(mapper.keyframes, mapper.poses)
    indices = [index for index in mapper.poses if keyframes[index].view_offset is not None]
    heights = np.array([keyframes[index].sensor_height for index in indices])
    is_typical = np.abs(heights - np.median(heights if indices else 0)) < _MAX_HEIGHT_DEVIATION
    indices = list(compress(indices, is_typical))
    poses = [mapper.poses[index] for index in indices]
    offsets = [keyframes[index].view_offset or 0 for index in indices]
    if existing:
        for pose, view in view_map(analyzer, existing.tiled_map, [pose[:3, 3] for pose in poses]):
            poses.append(pose)
            offsets.append(keyframes.file.append(*view))

    def get_view(row: int) -> GridView:
        view = GridView(*keyframes.file.read(offsets[row], len(GridView._fields)))
        if row >= len(indices):
            return view
        is_dynamic = free_space_filter.find_dynamic_points(indices[row], view.obstacles)
        return view._replace(obstacles=view.obstacles[~is_dynamic])

    write_occupancy_grid(path, poses, get_view, len(indices), analyzer.settings.grid_resolution)
