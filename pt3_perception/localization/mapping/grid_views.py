"""What the terrain analysis finds around one viewpoint, as evidence for a map's occupancy grid."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pt3_perception.core.arrays import Array
from pt3_perception.core.context import Context
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.core.scan import Scan
from pt3_perception.core.settings.inputs import SensorSettings
from pt3_perception.core.terrain import FREE, OBSTACLE, OCCUPIED, Terrain
from pt3_perception.localization.maps.tiled_map import TiledMap
from pt3_perception.localization.registration.surfaces import FINE_VOXEL_SIZE
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.terrain.analyzer import TerrainAnalyzer
from pt3_perception.terrain.leveling import normalize_scan


@dataclass(frozen=True)
class _ViewConfig:
    max_range: float = 20.0
    """Horizontal range (m) of a scan's evidence. Farther, low obstacles pass between the beams."""
    obstacle_voxel_size: float = 0.7
    """In cells; less than 1, so that a wall has no gaps."""
    map_range: float = 12.0
    """Range (m) of a view of an existing map."""
    map_spacing: float = 5.0
    """Distance (m) between such views."""
    map_depth: float = 2.0
    """Points this far (m) below the viewpoint's ground are of the floor below."""
    map_sensor_height: float = 1.5
    map_point_radius: float = 0.08
    """Half the width (m) of an obstacle point of a map, which stands for a whole voxel."""


_CONFIG = _ViewConfig()
VIEW_RANGE = _CONFIG.max_range
_LEVEL_SETTINGS = SensorSettings(up=(0, 0, 1))


class GridView(NamedTuple):
    """All in the view's frame, which has z up and its origin on the ground."""

    obstacles: Array
    """(N, 3) points that a robot would hit."""
    drops: Array
    """(M, 3) centers of the cells at which it would fall."""
    free_bits: Array
    """`np.packbits` along the rows of a [y, x] mask of free cells."""
    view_from_cells: Array
    """4x4, from x and y in cells. It includes their size."""


def _analyze_points(analyzer: TerrainAnalyzer, xyz: Array, sensor_height: float) -> Terrain:
    scan, context = Scan(xyz, origin=(0, 0, sensor_height)), Context(height=sensor_height)
    return analyzer.analyze(normalize_scan(scan, _LEVEL_SETTINGS, context), context)


def _make_view(
    terrain: Terrain, xyz: Array, static_obstacles: Array, max_range: float, *, has_rays: bool
) -> GridView:
    """`terrain` is that of `xyz`, and `static_obstacles` replace its obstacle points.

    Without rays nothing shows that the space between two points of the ground is empty.
    """
    grid = terrain.grid
    view_from_cells = grid.scan_from_grid @ np.diag([grid.resolution, grid.resolution, 1, 1])
    cells_from_view = np.linalg.inv(view_from_cells)
    center_x, center_y = cells_from_view[:2, 3]
    y, x = np.ogrid[: grid.values.shape[0], : grid.values.shape[1]]
    is_near = (x - center_x) ** 2 + (y - center_y) ** 2 < (max_range / grid.resolution) ** 2
    has_points = rasterize_points(cells_from_view, xyz[terrain.ids == OBSTACLE], is_near.shape)
    y, x = np.nonzero(is_near & (grid.values == OCCUPIED) & ~ndimage.maximum_filter(has_points, 3))
    drops = transform_points(view_from_cells, np.column_stack([x + 0.5, y + 0.5, 0 * x]))
    obstacles = static_obstacles[np.hypot(*static_obstacles[:, :2].T) < max_range]
    is_free = is_near & (grid.values == FREE)
    if not has_rays:
        has_ground = rasterize_points(cells_from_view, xyz[terrain.ground], is_near.shape)
        is_free &= ndimage.maximum_filter(
            has_ground, 2 * round(FINE_VOXEL_SIZE / grid.resolution) + 1
        )
    return GridView(
        voxel_downsample(obstacles, _CONFIG.obstacle_voxel_size * grid.resolution),
        drops.astype(np.float32),
        np.packbits(is_free, axis=1),
        view_from_cells,
    )


def rasterize_points(cells_from_points: Array, points: Array, shape: tuple[int, ...]) -> Array:
    """The [y, x] mask of the cells that hold any of the (N, 3) `points`."""
    cells = np.floor(transform_points(cells_from_points, points)[:, 1::-1]).astype(int)
    mask = np.zeros(shape, bool)
    mask[tuple(cells[((cells >= 0) & (cells < shape)).all(axis=1)].T)] = True
    return mask


def view_scan(
    analyzer: TerrainAnalyzer, xyz: Array, sensor_height: float, is_moving: Array
) -> GridView | None:
    """The view of a deskewed, leveled scan's (N, 3) `xyz`; None if the analysis rejects it."""
    try:
        terrain = _analyze_points(analyzer, xyz, sensor_height)
    except InputError:
        return None
    return _make_view(
        terrain, xyz, xyz[(terrain.ids == OBSTACLE) & ~is_moving], _CONFIG.max_range, has_rays=True
    )


def view_map(
    analyzer: TerrainAnalyzer, tiled_map: TiledMap, start_positions: Iterable[Array]
) -> Iterator[tuple[Array, GridView]]:
    """Views of a map with z up, with their 4x4 poses in it.

    A map has no rays and may have several floors, so the viewpoints spread over the ground that is
    connected to `start_positions`, each a (3,) point on the ground.
    """
    origin, visited, queue = tiled_map.origin[:3, 3], set[tuple[float, ...]](), deque[Array]()
    cell_size = _CONFIG.map_spacing, _CONFIG.map_spacing, _CONFIG.map_depth
    offsets = np.array([(x, y, 0) for x in (-1, 1) for y in (-1, 1)]) * _CONFIG.map_point_radius

    def visit(positions: Array) -> None:
        """Queue the position of median height in each new cell."""
        cells = positions // cell_size
        for cell in sorted(set(map(tuple, cells.tolist())) - visited):
            members = positions[(cells == cell).all(axis=1)]
            visited.add(cell)
            queue.append(members[members[:, 2].argsort()[len(members) // 2]])

    visit(np.array(list(start_positions)).reshape(-1, 3) - origin)
    while queue:
        xyz = tiled_map.get_points_within(position := queue.popleft(), _CONFIG.map_range) - position
        xyz = xyz[xyz[:, 2] > -_CONFIG.map_depth].astype(np.float32)
        try:
            terrain = _analyze_points(analyzer, xyz, _CONFIG.map_sensor_height)
        except InputError:  # the map has too few points here
            continue
        obstacles = (xyz[terrain.ids == OBSTACLE, None] + offsets).reshape(-1, 3)
        pose = make_yaw_transform(0, origin + position)
        yield pose, _make_view(terrain, xyz, obstacles, _CONFIG.map_range - 1, has_rays=False)
        ground = xyz[terrain.ground & (terrain.grid.get_values(xyz) == FREE)]
        visit(ground[np.hypot(*ground[:, :2].T) < 1.5 * _CONFIG.map_spacing] + position)
