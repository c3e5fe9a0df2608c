"""A 2D map for Nav2: views are fused into free, occupied and unknown cells, as a PGM and a YAML."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from pt3_perception.core.arrays import Array
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.localization.mapping.grid_views import VIEW_RANGE, GridView, rasterize_points

_OCCUPIED_SHADE, _UNKNOWN_SHADE, _FREE_SHADE = 0, 205, 254
_FREE_THRESHOLD = 0.196
"""map_server calls a pixel free if 1 - shade / 255 is less. Its saver's 0.25 would include 205."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _GridConfig:
    max_cell_count: int = 2**27
    """The cell size is doubled until the grid has at most this many."""
    scan_hit_weight: float = 3.0
    """A cell is occupied unless scans saw it free more than this many times as often."""
    map_hit_weight: float = 1.0
    """The same for views of a map, which miss no low obstacle, but do see onto higher levels."""
    floor_height: float = 1.8
    """Two viewpoints are on different floors if one is this much (m) above the other's slope."""
    max_slope: float = 0.25
    floor_radius: float = 4.0
    """Horizontal distance (m) within which that is tested."""


_CONFIG = _GridConfig()


def select_first_floor(positions: Array) -> Array:
    """(N,) mask of the (N, 3) viewpoints, in order of time, that are on no other floor.

    Near a position where floors overlap, only the level that was visited first is kept.
    """
    tree, is_earlier, is_later = KDTree(positions[:, :2]), *np.zeros((2, len(positions)), bool)
    for index, position in enumerate(positions):
        others = np.array(tree.query_ball_point(position[:2], _CONFIG.floor_radius))
        offsets = positions[others] - position
        limits = _CONFIG.floor_height + _CONFIG.max_slope * np.hypot(*offsets[:, :2].T)
        others = others[(np.abs(offsets[:, 2]) > limits) & (others < index) & ~is_later[others]]
        is_earlier[others], is_later[index] = True, len(others) > 0
    if not is_earlier.any():
        return ~is_later
    first_floor = positions[is_earlier]
    distances, nearest = KDTree(first_floor[:, :2]).query(positions[:, :2])
    is_level = np.abs(positions[:, 2] - first_floor[nearest, 2]) < _CONFIG.floor_height
    return np.asarray(~is_later & (is_level | (distances > 2 * VIEW_RANGE)))


def write_occupancy_grid(
    yaml_path: Path,
    poses: Sequence[Array],
    get_view: Callable[[int], GridView],
    scan_view_count: int,
    resolution: float,
) -> None:
    """Fuse the views that have the 4x4 `poses` in the map, in order of time, into both files.

    The first `scan_view_count` are of scans, and override the others, which are of an older map.
    """
    if not poses:
        raise InputError("no scan shows the ground, so there is no occupancy grid")
    positions = np.array([pose[:3, 3] for pose in poses])
    is_used = select_first_floor(positions)
    is_used[:scan_view_count] = select_first_floor(positions[:scan_view_count])
    if not is_used.all():
        _log.warning("where floors overlap, the occupancy grid has only the first that was visited")
    margin = VIEW_RANGE + 2
    corner = np.floor(positions[is_used, :2].min(axis=0) - margin)
    size = positions[is_used, :2].max(axis=0) + margin - corner
    while np.prod(size / resolution) > _CONFIG.max_cell_count:
        resolution *= 2
    shades = np.full(np.ceil(size[::-1] / resolution).astype(int), _UNKNOWN_SHADE, np.uint8)
    cells_from_map = np.diag([1 / resolution, 1 / resolution, 1, 1])
    cells_from_map[:2, 3] = -corner / resolution
    indices = np.flatnonzero(is_used)
    for layer_indices, hit_weight in (
        (indices[indices >= scan_view_count], _CONFIG.map_hit_weight),
        (indices[indices < scan_view_count], _CONFIG.scan_hit_weight),
    ):
        hit_counts, free_counts = np.zeros((2, *shades.shape), np.uint8)
        for index in layer_indices.tolist():
            pose, radius = cells_from_map @ poses[index], int(VIEW_RANGE / resolution)
            _add_view(hit_counts, free_counts, pose, get_view(index), radius)
        for row, hits, frees in zip(shades, hit_counts, free_counts, strict=True):
            row[frees > 0] = _FREE_SHADE
            row[(hits > 0) & (hits * hit_weight >= frees)] = _OCCUPIED_SHADE
    _write_files(yaml_path, shades, corner, resolution)


def _add_view(
    hit_counts: Array, free_counts: Array, cells_from_view: Array, view: GridView, radius: int
) -> None:
    """Count the view once in each [y, x] cell within `radius` cells of it."""
    start = np.maximum(cells_from_view[:2, 3].astype(int) - radius, 0)
    window = np.s_[start[1] : start[1] + 2 * radius, start[0] : start[0] + 2 * radius]
    hits, frees = hit_counts[window], free_counts[window]
    window_from_view = make_yaw_transform(0, (*-start, 0)) @ cells_from_view
    is_hit = rasterize_points(window_from_view, np.vstack([view.obstacles, view.drops]), hits.shape)
    # SciPy maps the output's [y, x] indices to the input's, with cell centers at integers.
    inverse = np.linalg.inv((window_from_view @ view.view_from_cells)[np.ix_([1, 0, 3], [1, 0, 3])])
    offset = inverse[:2] @ (0.5, 0.5, 1) - 0.5
    free_cells = np.unpackbits(view.free_bits, axis=1)
    is_free = ndimage.affine_transform(free_cells, inverse[:2, :2], offset, hits.shape, order=0)
    is_full = np.maximum(hits, frees) == np.iinfo(hits.dtype).max
    hits[is_full] -= hits[is_full] // 2  # halving both keeps their ratio
    frees[is_full] -= frees[is_full] // 2
    hits += is_hit
    frees += is_free & ~is_hit


def _write_files(yaml_path: Path, shades: Array, corner: Array, resolution: float) -> None:
    """`shades` is [y, x], with cell (0, 0) at the (2,) `corner` of the map's lowest x and y."""
    with write_atomically(image_path := yaml_path.with_suffix(".pgm")) as file:
        Image.fromarray(shades[::-1]).save(file, "PPM")
    with write_atomically(yaml_path) as file:
        lines = (
            f"image: {json.dumps(image_path.name, ensure_ascii=False)}",
            "mode: trinary",
            f"resolution: {resolution:g}",
            f"origin: [{corner[0]:.1f}, {corner[1]:.1f}, 0.0]",
            "negate: 0",
            "occupied_thresh: 0.65",
            f"free_thresh: {_FREE_THRESHOLD}\n",
        )
        file.write("\n".join(lines).encode(errors="surrogateescape"))
