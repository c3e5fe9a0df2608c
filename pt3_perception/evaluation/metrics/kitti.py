"""KITTI's average precision: matching by IoU, sampled at 40 recall positions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.evaluation.metrics.box_classes import get_relations
from pt3_perception.evaluation.metrics.boxes import compute_precision_envelope
from pt3_perception.io.datasets.boxed_area import CAMERA_VIEW
from pt3_perception.io.datasets.index import Box

IOU_THRESHOLDS = {"car": 0.7, "pedestrian": 0.5, "cyclist": 0.5}
_MIN_PIXEL_HEIGHTS = {"easy": 40, "moderate": 25, "hard": 25}  # by difficulty
_FOCAL_LENGTH = 721.5  # pixels; a scan has no image, so a box's height in it is estimated
_RECALL_POSITION_COUNT = 40
_IOU_TYPES = ("3D", "bird's-eye")


def compute_box_ious(detections: Sequence[Box], truth: Sequence[Box]) -> Array:
    """(2, detections, truth) intersection over union: in 3D, then in bird's-eye view."""
    if not (detections and truth):
        return np.zeros((2, len(detections), len(truth)))
    import torch  # imported late, so that scoring other datasets does not load it

    from pt3_perception.ops.footprints import compute_footprint_iou

    pairs = np.reshape([(a.values, b.values) for a, b in product(detections, truth)], (-1, 2, 7))
    a, b = pairs.astype(float).transpose(1, 0, 2)  # x, y, z, length, width, height, yaw
    footprints = (torch.tensor(boxes.take([0, 1, 3, 4, 6], axis=1)) for boxes in (a, b))
    bev_iou = compute_footprint_iou(*footprints).numpy()
    overlap_area = bev_iou * (a[:, 3] * a[:, 4] + b[:, 3] * b[:, 4]) / (1 + bev_iou)
    overlap_height = (a[:, 5] + b[:, 5]) / 2 - np.abs(a[:, 2] - b[:, 2])
    intersection = overlap_area * overlap_height.clip(0, np.minimum(a[:, 5], b[:, 5]))
    volume_iou = intersection / (a[:, 3:6].prod(axis=1) + b[:, 3:6].prod(axis=1) - intersection)
    return np.stack([volume_iou, bev_iou]).reshape(2, len(detections), len(truth))


class KittiScorer:
    """Accumulates the matches of one class, for each IoU type and difficulty."""

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name
        # (IoU type, difficulty) -> (score, is a true positive) per counted detection
        self._detections: dict[tuple[str, str], list[tuple[float, bool]]] = defaultdict(list)
        self._target_counts: dict[str, int] = defaultdict(int)

    def add(self, detections: Sequence[Box], truth: Sequence[Box]) -> None:
        name = self._class_name
        detections = sorted((b for b in detections if b.name == name), key=lambda b: -b.score)
        truth = [b for b in truth if b.name in (name, get_relations(name).kitti_neighbor)]
        difficulties, iou_tables = list(_MIN_PIXEL_HEIGHTS), compute_box_ious(detections, truth)
        for rank, difficulty in enumerate(difficulties):
            is_target = [b.name == name and b.difficulty in difficulties[: rank + 1] for b in truth]
            self._target_counts[difficulty] += sum(is_target)
            for iou_type, iou_table in zip(_IOU_TYPES, iou_tables.copy(), strict=True):
                counted = self._detections[iou_type, difficulty]
                for box, ious in zip(detections, iou_table, strict=True):
                    if len(ious) and ious[best_index := ious.argmax()] > IOU_THRESHOLDS[name]:
                        iou_table[:, best_index] = 0
                        counted += [(box.score, True)] * is_target[best_index]
                    elif _is_in_image(box, _MIN_PIXEL_HEIGHTS[difficulty]):
                        counted.append((box.score, False))

    def compute_scores(self) -> dict[str, float]:
        scores, positions = {}, np.arange(1, _RECALL_POSITION_COUNT + 1)
        for iou_type, difficulty in product(_IOU_TYPES, _MIN_PIXEL_HEIGHTS):
            if target_count := self._target_counts[difficulty]:
                ranked = sorted(self._detections[iou_type, difficulty], key=lambda row: -row[0])
                is_matched = np.array([row[1] for row in ranked], bool)
                envelope = compute_precision_envelope(is_matched, np.ones(len(ranked)))[is_matched]
                match_counts = -(-positions * target_count // len(positions))  # rounded up
                precisions = envelope[match_counts[match_counts <= len(envelope)] - 1]
                key = f"{iou_type} {difficulty} ({target_count})"
                scores[key] = float(precisions.sum() / len(positions))
        return scores


def _is_in_image(box: Box, min_pixel_height: int) -> bool:
    return (
        CAMERA_VIEW.contains(box.center)
        and _FOCAL_LENGTH * box.size[2] > min_pixel_height * box.center[0]
    )
