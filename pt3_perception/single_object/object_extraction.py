"""Extraction of single objects from a leveled scan, by their boxes or by clustering.

A leveled box is (7,): x, y, height of the center above the ground, length, width, height, and yaw.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import BOX_CLASSES, resolve_box_class
from pt3_perception.core.poses import make_yaw_transform, transform_points
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.ops.shape_voxelization import Shape, voxelize_partial_view
from pt3_perception.terrain.ground import interpolate_ground_height
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan


@dataclass(frozen=True)
class _ClusteringConfig:
    cell_size: float = 0.25
    """Size (m) of the occupancy grid's cells."""
    max_range: float = 45.0
    """Half the grid's extent (m)."""
    point_heights: tuple[float, float] = (0.1, 5.0)
    """Heights (m) above the ground of the points that a cluster includes."""
    connecting_heights: tuple[float, float] = (0.2, 2.0)
    """Heights (m) of the points that connect cells, which excludes curbs and tree crowns."""
    max_diagonal: float = 5.5
    """Of a cluster's footprint (m)."""
    min_point_count: int = 16


_CLUSTERING = _ClusteringConfig()


def transform_boxes_to_leveled(boxes: Array, leveled: LeveledScan) -> Array:
    """(N, 7) leveled boxes from (N, 7) `boxes` in the scan's frame. Only the centers change."""
    boxes = boxes.astype(np.float32).reshape(-1, 7)
    boxes[:, :3] = transform_points(leveled.leveled_from_scan, boxes[:, :3])
    boxes[:, 2] -= interpolate_ground_height(leveled.height_field, boxes)
    return boxes


@inlined
def compute_footprint_excess(
    dx: float, dy: float, cos: float, sin: float, half_length: float, half_width: float
) -> float:
    """For kernels: meters by which an offset from a box's center is outside its footprint.

    It is negative inside. `cos` and `sin` are those of the box's yaw.
    """
    return max(abs(cos * dx + sin * dy) - half_length, abs(cos * dy - sin * dx) - half_width)


@kernel
def is_in_footprint(points: Array, box: Array, margin: float) -> Array:
    """(N,) mask of the `points` within `margin` (m) of the footprint of the (7,) `box`.

    It runs once per box on a whole scan, where `core.boxes.is_inside_box` takes 3 times as long.
    """
    cos, sin = np.cos(box[6]), np.sin(box[6])
    is_inside = np.empty(len(points), np.bool_)
    for i in range(len(points)):
        x, y = points[i, 0] - box[0], points[i, 1] - box[1]
        is_inside[i] = compute_footprint_excess(x, y, cos, sin, box[3] / 2, box[4] / 2) < margin
    return is_inside


def is_object_point(points: Array, box: Array, margin: float = 0.05) -> Array:
    """(N,) mask of the leveled `points` within `margin` (m) of a leveled `box`, without ground."""
    bottom, top = max(box[2] - box[5] / 2, 0) + 0.2 - margin, box[2] + box[5] / 2 + margin
    is_inside = is_in_footprint(points, box, margin)
    heights = points[indices := np.flatnonzero(is_inside), HEIGHT_COLUMN]
    is_inside[indices] = (heights > bottom) & (heights < top)
    return is_inside


def extract_shapes(sample: DatasetSample, resolution: int) -> Iterator[tuple[str, Shape]]:
    """Class name and voxel shape of each annotated road user with enough of one side observed."""
    leveled = normalize_scan(sample.read_scan())
    for annotation in sample.boxes or []:
        (box,) = transform_boxes_to_leveled(annotation.values, leveled)
        class_name = resolve_box_class(annotation.name, BOX_CLASSES)
        xyz = leveled.points[is_object_point(leveled.points, box)][:, [0, 1, HEIGHT_COLUMN]]
        local_xyz = (xyz - (*box[:2], 0)) @ make_yaw_transform(box[6])[:3, :3]
        if class_name in BOX_CLASSES and (
            shape := voxelize_partial_view(local_xyz, box[3:6], resolution)
        ):
            yield class_name, shape


def extract_clusters(points: Array) -> Iterator[Array]:
    """The indices into the leveled `points` of each small, free-standing connected component."""
    config, heights = _CLUSTERING, points[:, HEIGHT_COLUMN]
    is_selected = (np.abs(points[:, :2]) < config.max_range).all(axis=1)
    is_selected &= (heights > config.point_heights[0]) & (heights < config.point_heights[1])
    indices, heights = np.flatnonzero(is_selected), heights[is_selected]
    cells = tuple(((points[indices, :2] + config.max_range) / config.cell_size).astype(int).T)
    connects = (heights > config.connecting_heights[0]) & (heights < config.connecting_heights[1])
    grid = np.zeros((int(2 * config.max_range / config.cell_size) + 1,) * 2, bool)
    grid[cells[0][connects], cells[1][connects]] = True
    cluster_ids = ndimage.label(ndimage.binary_dilation(grid, np.ones((3, 3))))[0][cells]
    for cluster_id, (members,) in ndimage.value_indices(cluster_ids).items():
        xyz = points[indices[members]][:, [0, 1, HEIGHT_COLUMN]]
        minimum, maximum = xyz.min(axis=0), xyz.max(axis=0)
        is_on_ground = minimum[2] < 0.7 and maximum[2] > 0.5
        is_small = np.hypot(*(maximum - minimum)[:2]) < config.max_diagonal
        is_object = is_on_ground and is_small and len(xyz) >= config.min_point_count
        if cluster_id and is_object and np.hypot(*minimum[:2]) > 3:  # not the ego vehicle
            yield indices[members]
