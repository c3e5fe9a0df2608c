"""nuScenes' mAP and detection score (Caesar et al., CVPR 2020)."""

from __future__ import annotations

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import wrap_angle
from pt3_perception.evaluation.metrics.box_classes import get_relations
from pt3_perception.evaluation.metrics.boxes import compute_center_distance
from pt3_perception.evaluation.metrics.definitions import NDS
from pt3_perception.io.datasets.boxed_area import BoxedArea
from pt3_perception.io.datasets.index import Box


@dataclass(frozen=True)
class _Protocol:
    """The devkit's `detection_cvpr_2019` configuration."""

    match_distances: tuple[float, ...] = (0.5, 1.0, 2.0, 4.0)
    """Meters between centers. AP is the mean over these thresholds."""
    error_distance: float = 2.0
    """Meters. The true-positive errors come from the matches at this threshold."""
    first_recall_index: int = 11
    """Into `_RECALLS`. Recalls up to 10% are noisy, and are left out."""
    min_precision: float = 0.1
    """Subtracted from each precision, for the same reason."""


_PROTOCOL = _Protocol()
CLASS_RANGES = {  # meters
    **dict.fromkeys(("car", "truck", "bus", "trailer", "construction_vehicle"), 50),
    **dict.fromkeys(("pedestrian", "motorcycle", "bicycle"), 40),
    **dict.fromkeys(("traffic_cone", "barrier"), 30),
}
_RECALLS = np.linspace(0, 1, 101)
_ERROR_KEYS = ("mATE", "mASE", "mAOE", "mAVE", "mAAE")
_APPLICABLE_ERROR_COUNTS = {"traffic_cone": 2, "barrier": 3}  # the first so many of _ERROR_KEYS
_MIN_MOVING_SPEED = 0.2  # m/s


def _get_class_name(box: Box) -> str:
    return get_relations(box.name).nuscenes_alias or box.name


def _infer_attribute(box: Box) -> str:
    """`box.attribute` if it is set; otherwise the default for the box's class and speed."""
    name = _get_class_name(box)
    is_moving = math.hypot(*(box.velocity or ())[:2]) > _MIN_MOVING_SPEED
    if name == "pedestrian":
        default = "pedestrian.moving" if is_moving else "pedestrian.standing"
    elif name in ("bicycle", "motorcycle"):
        has_rider = is_moving or box.name == "cyclist"
        default = "cycle.with_rider" if has_rider else "cycle.without_rider"
    else:
        default = "vehicle.moving" if is_moving else "vehicle.parked"
    return box.attribute or default


def _compute_errors(box: Box, target: Box) -> list[float]:
    """Translation, scale, orientation, velocity and attribute errors; NaN where truth is absent."""
    intersection = math.prod(map(min, box.size, target.size))
    symmetry_order = 2 if target.name == "barrier" else 1  # a barrier has no front
    return [
        compute_center_distance(box, target),
        1 - intersection / (math.prod(box.size) + math.prod(target.size) - intersection),
        abs(float(wrap_angle(symmetry_order * (box.yaw - target.yaw)))) / symmetry_order,
        math.dist((box.velocity or (0, 0))[:2], target.velocity[:2]) if target.velocity else np.nan,
        float(_infer_attribute(box) != target.attribute) if target.attribute else np.nan,
    ]


def _group_by_class(boxes: Iterable[Box], area: BoxedArea) -> dict[str, list[Box]]:
    """For each nuScenes class, its `boxes` that are within its range and in `area`."""
    groups: dict[str, list[Box]] = {name: [] for name in CLASS_RANGES}
    for box in boxes:
        name = _get_class_name(box)
        if name in groups and area.contains(box.center, CLASS_RANGES[name]):
            groups[name].append(box)
    return groups


class NuScenesScorer:
    """Accumulates the matches of all ten classes over scans."""

    _ROW_LENGTH = 1 + len(_PROTOCOL.match_distances) + len(_ERROR_KEYS)

    def __init__(self) -> None:
        self._target_counts: Counter[str] = Counter()
        # A row per detection: its score, whether it matched at each distance, and its errors.
        self._rows: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, detections: Sequence[Box], truth: Sequence[Box], area: BoxedArea) -> None:
        targets = _group_by_class((box for box in truth if box.points), area)
        for name, boxes in _group_by_class(detections, area).items():
            self._target_counts[name] += len(targets[name])
            rows = [[box.score, *[0] * (self._ROW_LENGTH - 1)] for box in boxes]
            order = sorted(range(len(boxes)), key=lambda i: (boxes[i].score, i), reverse=True)
            for column, max_distance in enumerate(_PROTOCOL.match_distances, 1):
                unmatched = targets[name].copy()
                for i in order:
                    distances = [compute_center_distance(boxes[i], target) for target in unmatched]
                    if distances and min(distances) < max_distance:
                        target, rows[i][column] = unmatched.pop(distances.index(min(distances))), 1
                        if max_distance == _PROTOCOL.error_distance:
                            rows[i][-len(_ERROR_KEYS) :] = _compute_errors(boxes[i], target)
            self._rows[name].extend(value for row in rows for value in row)

    def _score_class(self, name: str) -> Array:
        """The class's AP, then its five errors; NaN for those that do not apply to it."""
        rows = np.reshape(self._rows[name], (-1, self._ROW_LENGTH))
        rows = rows[np.argsort(rows[:, 0], kind="stable")[::-1]]
        aps, errors = np.zeros(len(_PROTOCOL.match_distances)), np.ones(len(_ERROR_KEYS))
        sampled_recalls = _RECALLS[_PROTOCOL.first_recall_index :]
        for column, max_distance in enumerate(_PROTOCOL.match_distances):
            if not (is_matched := rows[:, 1 + column] > 0).any():
                continue
            recall = is_matched.cumsum() / self._target_counts[name]
            precision = is_matched.cumsum() / np.arange(1, len(rows) + 1)
            sampled_precisions = np.interp(sampled_recalls, recall, precision, right=0)
            aps[column] = (sampled_precisions - _PROTOCOL.min_precision).clip(0).mean()
            thresholds = np.trim_zeros(np.interp(sampled_recalls, recall, rows[:, 0], right=0), "b")
            if max_distance == _PROTOCOL.error_distance and len(thresholds):
                errors[:] = [
                    _compute_mean_error(match_errors, rows[is_matched, 0], thresholds)
                    for match_errors in rows[is_matched, -len(_ERROR_KEYS) :].T
                ]
        errors[_APPLICABLE_ERROR_COUNTS.get(name, len(_ERROR_KEYS)) :] = np.nan
        return np.array([aps.mean() / (1 - _PROTOCOL.min_precision), *errors])

    def compute_scores(self, *, all_classes: bool) -> dict[str, float]:
        """Means over `all_classes`, as in the benchmark, or else over those in the truth."""
        if not self._target_counts.total():
            return {}
        names = [name for name in CLASS_RANGES if all_classes or self._target_counts[name]]
        class_scores = np.ma.masked_invalid([self._score_class(name) for name in names])
        mean_ap, *errors = class_scores.mean(axis=0).filled(1).tolist()
        return {
            "mAP": mean_ap,
            NDS.key: (5 * mean_ap + sum(max(1 - error, 0) for error in errors)) / 10,
            **dict(zip(_ERROR_KEYS, errors, strict=True)),
            "classes": len(names),
        }


def _compute_mean_error(errors: Array, scores: Array, thresholds: Array) -> float:
    """The cumulative mean of `errors` by descending `scores`, averaged over score `thresholds`."""
    is_known = ~np.isnan(errors)
    if not is_known.any():
        return 1.0
    cumulative_means = np.nancumsum(errors) / is_known.cumsum().clip(1)
    return float(np.interp(thresholds, scores[::-1], cumulative_means[::-1]).mean())
