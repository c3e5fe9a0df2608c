"""Boxes around free-standing obstacles of any class, such as a forklift, a pallet or an animal."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.ndimage import label

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.results import Boxes
from pt3_perception.core.terrain import OBSTACLE, OVERHANG, Terrain
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.jit import kernel
from pt3_perception.terrain.blockage import COVER_RANGE
from pt3_perception.terrain.leveling import LeveledScan

UNKNOWN_CLASS = "unknown"


class _ClusterConfig(NamedTuple):
    """Lengths are in meters."""

    cell_size: float = 0.25
    """Each return fills 2x2 cells, so gaps of about 0.6 m separate two obstacles."""
    max_range: float = 30.0
    min_height: float = 0.12
    """Lower returns, such as a curb's, do not connect obstacles."""
    max_connecting_height: float = 2.0
    """Nor do higher ones: ceilings and branches."""
    max_length: float = 6.0
    max_height: float = 3.5
    """Longer or taller is a structure: a wall, a rack, a tree or a pole."""
    max_clearance: float = 1.0
    """Height of the lowest return, plus the beam spacing; above it an obstacle hangs."""
    beam_spacing: float = 0.036
    """Radians, of a 16-beam sensor. A wider vertical gap ends an obstacle."""
    min_point_count: int = 5
    half_score_point_count: int = 10
    min_size: float = 0.2
    position_std: float = 0.15
    yaw_std: float = 0.5
    """Radians. The yaw is that of the tightest rectangle, not a heading."""


_CLUSTER = _ClusterConfig()
_CELL_COUNT = int(2 * _CLUSTER.max_range / _CLUSTER.cell_size) + 2
_LAYER_HEIGHT, _LAYER_COUNT = 0.1, 64
_YAWS = np.radians(np.arange(0, 90, 7.5))
_COS, _SIN = np.cos(_YAWS), np.sin(_YAWS)


def find_unknown_boxes(leveled: LeveledScan, terrain: Terrain) -> Boxes:
    """Untracked `UNKNOWN_CLASS` boxes around `terrain`'s obstacles, in the scan's frame.

    They include the road users that a detector also finds. The score grows with the point count.
    """
    samples, cells, is_occupied = _select_samples(
        leveled.points, leveled.point_indices, terrain.ids, terrain.height, leveled.sensor_height
    )
    cluster_grid, cluster_count = label(is_occupied)
    rows = _fit_boxes(samples, cluster_grid.reshape(-1)[cells], cluster_count)
    variances = np.repeat([_CLUSTER.position_std, _CLUSTER.yaw_std], 3) ** 2
    boxes = Boxes(
        center=rows[:, :3],
        size=rows[:, 3:6],
        yaw=rows[:, 6],
        score=rows[:, 7] / (rows[:, 7] + _CLUSTER.half_score_point_count),
        ids=np.zeros(len(rows), int),
        class_names=(UNKNOWN_CLASS,),
        covariance=np.tile(np.diag(variances), (len(rows), 1, 1)),
    )
    return boxes.transformed(invert_transform(leveled.leveled_from_scan))


@kernel
def _select_samples(
    points: Array, point_indices: Array, ids: Array, heights: Array, sensor_z: float
) -> tuple[Array, Array, Array]:
    """The obstacles' (M, 4) x, y, z and height; their flat cell indices; and the occupied cells."""
    samples, cells = np.empty((len(points), 4), np.float32), np.empty(len(points), np.uint32)
    is_occupied, count = np.zeros((_CELL_COUNT, _CELL_COUNT), np.bool_), 0
    for i in range(len(points)):
        point_id, height = ids[point_indices[i]], heights[point_indices[i]]
        if point_id not in (OBSTACLE, OVERHANG) or height < _CLUSTER.min_height:
            continue
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        is_cover = x * x + y * y + (z - sensor_z) ** 2 < COVER_RANGE**2
        if max(abs(x), abs(y)) < _CLUSTER.max_range and not is_cover:
            u = int((x + _CLUSTER.max_range) / _CLUSTER.cell_size)
            v = int((y + _CLUSTER.max_range) / _CLUSTER.cell_size)
            samples[count, 0], samples[count, 1], samples[count, 2] = x, y, z
            samples[count, HEIGHT_COLUMN], cells[count] = height, u * _CELL_COUNT + v
            count += 1
            if point_id == OBSTACLE and height < _CLUSTER.max_connecting_height:
                is_occupied[u, v] = is_occupied[u, v + 1] = True
                is_occupied[u + 1, v] = is_occupied[u + 1, v + 1] = True
    return samples[:count], cells[:count], is_occupied


@kernel
def _fit_boxes(samples: Array, cluster_ids: Array, cluster_count: int) -> Array:
    """(K, 8) center, size, yaw and point count of each cluster that is a free-standing object."""
    layers = np.zeros((cluster_count + 1, _LAYER_COUNT), np.float32)  # each one's highest return
    # Per cluster and yaw: the maxima of u, -u, v and -v.
    extents = np.full((cluster_count + 1, 4, len(_YAWS)), -np.inf)
    counts, ground_z_sums = np.zeros(cluster_count + 1), np.zeros(cluster_count + 1)
    for i in range(len(samples)):
        cluster, x, y, height = cluster_ids[i], samples[i, 0], samples[i, 1], samples[i, 3]
        layer = min(int(height / _LAYER_HEIGHT), _LAYER_COUNT - 1)
        layers[cluster, layer] = max(layers[cluster, layer], height)
        is_short = extents[cluster, 0, 0] + extents[cluster, 1, 0] < 2 * _CLUSTER.max_length
        if cluster and is_short and height < _CLUSTER.max_connecting_height:
            counts[cluster] += 1
            ground_z_sums[cluster] += samples[i, 2] - height
            for k in range(len(_YAWS)):
                u, v = _COS[k] * x + _SIN[k] * y, _COS[k] * y - _SIN[k] * x
                extents[cluster, 0, k] = max(extents[cluster, 0, k], u)
                extents[cluster, 1, k] = max(extents[cluster, 1, k], -u)
                extents[cluster, 2, k] = max(extents[cluster, 2, k], v)
                extents[cluster, 3, k] = max(extents[cluster, 3, k], -v)
    rows, count = np.empty((cluster_count, 8)), 0
    for cluster in range(1, cluster_count + 1):
        if counts[cluster] < _CLUSTER.min_point_count:
            continue
        # The least perimeter: two visible sides fit a diagonal rectangle of the same area.
        best, min_perimeter, extent = 0, np.inf, extents[cluster]
        for k in range(len(_YAWS)):
            perimeter = extent[0, k] + extent[1, k] + extent[2, k] + extent[3, k]
            best, min_perimeter = (
                (k, perimeter) if perimeter < min_perimeter else (best, min_perimeter)
            )
        length, width = extent[0, best] + extent[1, best], extent[2, best] + extent[3, best]
        u, v = (extent[0, best] - extent[1, best]) / 2, (extent[2, best] - extent[3, best]) / 2
        spacing, top = _CLUSTER.beam_spacing * np.hypot(u, v), 0.0
        for height in layers[cluster]:
            max_gap = spacing + (2 * _LAYER_HEIGHT if top else _CLUSTER.max_clearance)
            is_low = top > 0 and height < _CLUSTER.max_connecting_height
            top = max(top, height) if is_low or height - top < max_gap else top
        if max(length, width) <= _CLUSTER.max_length and 0 < top <= _CLUSTER.max_height:
            row, cos, sin = rows[count], _COS[best], _SIN[best]
            row[0], row[1] = cos * u - sin * v, sin * u + cos * v
            row[2], row[5] = ground_z_sums[cluster] / counts[cluster] + top / 2, top
            row[3] = max(length, width, _CLUSTER.min_size)
            row[4] = max(min(length, width), _CLUSTER.min_size)
            row[6], row[7] = _YAWS[best] - np.pi / 2 * (width > length), counts[cluster]
            count += 1
    return rows[:count]
