"""Which of the keyframes' points belong in a map: those on nothing that moves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.boxes import is_inside_box
from pt3_perception.core.poses import invert_transform, transform_points
from pt3_perception.core.results import UNLABELED, Result
from pt3_perception.localization.mapping.keyframe_store import (
    CONFIDENCE_COLUMN,
    LABEL_COLUMN,
    MOVABLE_COLUMN,
    KeyframeStore,
)
from pt3_perception.localization.registration.surfaces import FINE_VOXEL_SIZE
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.ops.visibility import FREE, OCCUPIED, VisibilityImage


@dataclass(frozen=True)
class _DynamicRemovalConfig:
    min_speed: float = 1.0
    """Speed (m/s) above which the points in a tracked box are removed."""
    box_margin: tuple[float, float, float] = (0.5, 0.3, 0.1)
    """Margin (m) on each side of such a box, along its axes."""
    box_lift: float = 0.2
    """Offset (m) of the box along its z axis, which keeps the ground under it."""
    min_height: float = 0.15
    """Height (m) above the ground from which points get the visibility test."""
    neighbor_offsets: tuple[int, ...] = (-11, -7, -4, -2, -1, 1, 2, 4, 7, 11)
    """Relative indices of the keyframes whose free space a point is tested against."""


_CONFIG = _DynamicRemovalConfig()


def find_moving_points(xyz: Array, result: Result) -> Array:
    """(N,) mask of the scan's `xyz` that move, are in a box that moves, or are on a person."""
    is_moving, labels, boxes = np.zeros(len(xyz), bool), result.labels, result.boxes
    if labels is not None and labels.moving is not None:
        is_moving |= labels.moving
    if labels is not None and not labels.warning and "person" in labels.class_names:
        is_moving |= labels.ids == labels.class_names.index("person")
    if boxes is not None and boxes.velocity is not None and result.over_ground:
        moving = boxes[np.linalg.norm(boxes.velocity, axis=1) > _CONFIG.min_speed]
        for center, size, rotation in zip(moving.center, moving.size, moving.rotation, strict=True):
            lifted_center = center + _CONFIG.box_lift * rotation[:, 2]
            is_moving |= is_inside_box(xyz, lifted_center, rotation, size / 2 + _CONFIG.box_margin)
    return is_moving


def downsample_with_labels(points: Array, point_indices: Array, result: Result) -> Array:
    """A keyframe's static points, from (N, 4) `points` and their indices in the scan."""
    labels = result.labels
    class_count = len(labels.class_names) if labels else 0
    rows = np.zeros((len(points), 5 + class_count), np.float32)
    rows[:, :4] = points
    if labels:
        ids, rows[:, 4] = labels.ids[point_indices], labels.movable[point_indices]
        (labeled,) = np.nonzero(ids != UNLABELED)
        rows[labeled, 5 + ids[labeled].astype(int)] = labels.confidence[point_indices[labeled]]
    means = voxel_downsample(rows, FINE_VOXEL_SIZE)
    static = np.empty((len(means), 7), np.float32)
    static[:, :4], static[:, MOVABLE_COLUMN] = means[:, :4], means[:, 4] > 0.5
    static[:, LABEL_COLUMN], static[:, CONFIDENCE_COLUMN] = select_labels(means[:, 5:])
    return static


def select_labels(scores: Array) -> tuple[Array, Array]:
    """The best class and its score in each row of (N, K) `scores`; `UNLABELED` if all are 0."""
    best_scores = scores.max(axis=1, initial=0)
    ids = scores.argmax(axis=1) if scores.shape[1] else 0
    return np.where(best_scores > 0, ids, UNLABELED), best_scores


class FreeSpaceFilter:
    """Tests a keyframe's points against the rays of its neighbors, at the 4x4 `poses`."""

    def __init__(self, keyframes: KeyframeStore, poses: Mapping[int, Array]) -> None:
        self._keyframes, self._poses = keyframes, poses
        self._get_image = lru_cache(2 * max(_CONFIG.neighbor_offsets) + 2)(self._render_image)

    def _render_image(self, index: int) -> VisibilityImage:
        points = self._keyframes.read_scan(index)
        return VisibilityImage(points, self._keyframes[index].sensor_height)

    def find_dynamic_points(self, index: int, xyz: Array, is_movable: Array | None = None) -> Array:
        """(N,) mask of the (N, 3) `xyz`, in a keyframe's frame, that other rays pass through.

        The points in the mask `is_movable` need less evidence.
        """
        keyframes, (free_counts, hit_counts) = self._keyframes, np.zeros((2, len(xyz)), int)
        for other in (index + offset for offset in _CONFIG.neighbor_offsets):
            if 0 <= other < len(keyframes) and keyframes[other].segment == keyframes[index].segment:
                to_other = invert_transform(self._poses[other]) @ self._poses[index]
                other_xyz = transform_points(to_other.astype(np.float32), xyz)
                occupancy = self._get_image(other).classify_points(other_xyz)
                free_counts += occupancy == FREE
                hit_counts += occupancy == OCCUPIED
        is_dynamic = (free_counts >= 2) & (free_counts > hit_counts)
        if is_movable is not None:
            is_dynamic |= is_movable & (4 * free_counts > hit_counts)
        return np.asarray(is_dynamic)

    def filter_static_points(self, index: int) -> Array:
        """A keyframe's static points, without those above the ground that are dynamic after all."""
        points = self._keyframes.read_static_points(index)
        (rows,) = np.nonzero(points[:, HEIGHT_COLUMN] > _CONFIG.min_height)
        is_dynamic = self.find_dynamic_points(
            index, points[rows, :3], points[rows, MOVABLE_COLUMN] > 0
        )
        return np.asarray(np.delete(points, rows[is_dynamic], axis=0))
