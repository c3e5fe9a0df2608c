"""Reconciles boxes with other evidence: the point labels, and the detector's own boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.boxes import is_inside_box
from pt3_perception.core.results import Boxes, Labels
from pt3_perception.core.scan import Scan


@dataclass(frozen=True)
class _VetoRule:
    min_point_count: int = 8
    """With fewer obstacle points in a box, the labels say too little."""
    min_static_fraction: float = 0.9
    """Of a box's obstacle points: those whose class cannot move, and that do not."""
    min_confidence: float = 0.6
    """Their mean confidence. Labels of a scene that is out of distribution never reach it."""
    max_score: float = 0.8
    """A detection with a higher score is more reliable than the labels."""


_VETO = _VetoRule()
_COVER_MARGIN = 0.3  # m around a detected box, whose edges are not exact


def remove_static_detections(boxes: Boxes, scan: Scan, labels: Labels, thresholds: Array) -> Boxes:
    """Drop the `boxes` whose points are confidently of static classes. They remain obstacles.

    A box under its class's score in `thresholds` cannot start a track, and is not checked.
    """
    is_kept = (boxes.score > _VETO.max_score) | (boxes.score < thresholds[boxes.ids])
    if is_kept.all() or not labels.movable.any():
        return boxes
    rows, rotations = np.flatnonzero(labels.obstacles), boxes.rotation
    xyz = np.asfortranarray(scan.xyz.take(rows, axis=0))
    for i in np.flatnonzero(~is_kept):
        inside = rows[is_inside_box(xyz, boxes.center[i], rotations[i], boxes.size[i] / 2)]
        static = inside[~labels.movable[inside]]
        is_kept[i] = (
            len(inside) < _VETO.min_point_count
            or len(static) < _VETO.min_static_fraction * len(inside)
            or labels.confidence[static].mean() < _VETO.min_confidence
            or (labels.moving is not None and labels.moving[inside].any())
        )
    return boxes[is_kept]


def remove_covered_boxes(clusters: Boxes, detected: Boxes) -> Boxes:
    """Drop the `clusters` that a `detected` box explains: it holds their center and their size."""
    is_covered = np.zeros(len(clusters), bool)
    for center, rotation, size in zip(
        detected.center, detected.rotation, detected.size, strict=True
    ):
        is_inside = is_inside_box(clusters.center, center, rotation, size / 2 + _COVER_MARGIN)
        is_covered |= is_inside & (clusters.size[:, 0] < np.hypot(*size[:2]) + 4 * _COVER_MARGIN)
    return clusters[~is_covered]
