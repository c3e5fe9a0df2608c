"""Average precision with matching by center distance, box errors, and recall by range."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import wrap_angle
from pt3_perception.evaluation.metrics.bootstrap import compute_interval, draw_scan_weights
from pt3_perception.evaluation.metrics.box_classes import get_relations
from pt3_perception.evaluation.metrics.definitions import AP
from pt3_perception.io.datasets.boxed_area import BoxedArea
from pt3_perception.io.datasets.index import Box


@dataclass(frozen=True)
class MatchingRule:
    """Which true boxes are targets, and which detections match them. Distances are in x and y."""

    max_range: float = 40.0
    """Meters from the sensor to a target. Farther objects have few points."""
    min_point_count: int = 10
    """Points in a target. A true box with fewer is hardly observed, and is ignored."""
    ignore_distance: float = 2.0
    """Meters from an ignored true box within which an unmatched detection is not counted."""


MATCHING = MatchingRule()
_RANGE_BIN_EDGES = (0.0, 20.0, 40.0, 55.0, 70.0)  # meters
_CURVE_THRESHOLDS = np.arange(1, 21) / 20


def is_target(box: Box, area: BoxedArea, max_range: float = MATCHING.max_range) -> bool:
    return box.points >= MATCHING.min_point_count and area.contains(box.center, max_range)


def compute_center_distance(a: Box, b: Box) -> float:
    """Meters between the centers in x and y."""
    return math.hypot(a.center[0] - b.center[0], a.center[1] - b.center[1])


def match_boxes(
    class_name: str,
    detections: Iterable[Box],
    truth: Sequence[Box],
    area: BoxedArea,
    max_range: float = MATCHING.max_range,
) -> tuple[list[tuple[Box, Box | None]], list[Box]]:
    """Match one class's detections greedily, by descending score.

    Returns each counted detection with its target (None for a false positive), and all targets.
    """

    def has_class(box: Box) -> bool:
        return class_name in (box.name, get_relations(box.name).alias)

    targets, ignored_boxes = [], []
    for box in truth:
        if has_class(box) and is_target(box, area, max_range):
            targets.append(box)
        elif has_class(box) or box.name in get_relations(class_name).look_alikes:
            ignored_boxes.append(box)
    unmatched, matches = targets.copy(), list[tuple[Box, Box | None]]()
    for box in sorted(filter(has_class, detections), key=lambda box: -box.score):
        distances = [compute_center_distance(box, target) for target in unmatched]
        if distances and min(distances) <= get_relations(class_name).match_distance:
            matches.append((box, unmatched.pop(distances.index(min(distances)))))
        elif area.contains(box.center, max_range) and all(
            compute_center_distance(box, ignored) > MATCHING.ignore_distance
            for ignored in ignored_boxes
        ):
            matches.append((box, None))
    return matches, targets


def compute_precision_envelope(true_positives: Array, weights: Array) -> Array:
    """The maximum precision at or after each detection, in order of descending score.

    Each detection counts `weights` times, of which `true_positives` are correct.
    """
    precision = true_positives.cumsum() / weights.cumsum().clip(1)
    return np.asarray(np.maximum.accumulate(precision[::-1])[::-1])


class AveragePrecisionScorer:
    """Accumulates the matches of one class over scans."""

    def __init__(self, class_name: str, empty_scan_count: int = 0) -> None:
        """`empty_scan_count` scans preceded the first with this class, and are resampled too."""
        self._class_name = class_name
        self._target_counts = array("q", [0] * empty_scan_count)  # per scan
        self._detections = array("d")  # rows of (score, is a true positive, scan index)
        self._errors = array("d")  # rows of (center, size, axis) errors, per true positive
        self._range_counts = np.zeros((len(_RANGE_BIN_EDGES) - 1, 2), int)  # (matched, targets)

    def add(self, detections: Sequence[Box], truth: Sequence[Box], area: BoxedArea) -> int:
        """Add one scan, labeled in `area`. Returns its count of false positives and negatives."""
        matches, targets = match_boxes(self._class_name, detections, truth, area)
        error_count = len(targets)
        for box, target in matches:
            self._detections.extend((box.score, target is not None, len(self._target_counts)))
            error_count += 1 if target is None else -1
            if target is not None:
                self._errors.extend(_compute_box_errors(box, target))
        self._target_counts.append(len(targets))

        max_range = _RANGE_BIN_EDGES[-1]
        matches, targets = match_boxes(self._class_name, detections, truth, area, max_range)
        matched_ids = {id(target) for _, target in matches}
        for box in targets:
            range_bin = bisect_left(_RANGE_BIN_EDGES[1:], math.hypot(*box.center[:2]))
            self._range_counts[range_bin] += id(box) in matched_ids, 1
        return error_count

    @property
    def scan_count(self) -> int:
        return len(self._target_counts)

    @property
    def target_count(self) -> int:
        return sum(self._target_counts)

    @property
    def average_precision(self) -> float:
        return self.compute_weighted_aps([np.ones(len(self._target_counts))])[0]

    def compute_weighted_aps(self, scan_weights: Iterable[Array]) -> list[float]:
        """The AP for each (scans,) array of `scan_weights`; NaN if it selects no target."""
        rows = np.reshape(self._detections, (-1, 3))
        _, is_matched, scan_indices = rows[np.argsort(-rows[:, 0], kind="stable")].T.astype(int)
        aps = []
        for weights in scan_weights:
            true_positives = weights[scan_indices] * is_matched
            target_count = weights @ np.asarray(self._target_counts)
            envelope = compute_precision_envelope(true_positives, weights[scan_indices])
            aps.append(float(envelope @ true_positives / target_count) if target_count else np.nan)
        return aps

    def compute_scores(self) -> dict[str, float]:
        """AP with its 95% bootstrap interval over scans, counts, and the matches' median errors."""
        scan_weights = draw_scan_weights(np.arange(len(self._target_counts)))
        low, high = compute_interval(self.compute_weighted_aps(scan_weights))
        errors = np.reshape(self._errors, (-1, 3))
        scores = {
            AP.key: self.average_precision,
            "from": low,
            "to": high,
            "targets": self.target_count,
            "found": len(errors),
            "false": len(self._detections) // 3 - len(errors),
        }
        if len(errors):
            keys = "centre error (m)", "size error (%)", "axis error (degrees)"
            scores |= dict(zip(keys, np.median(errors, axis=0).tolist(), strict=True))
        return scores

    def compute_curves(self) -> dict[str, dict[str, float]]:
        """Precision and recall by score threshold, and the threshold with the greatest F1."""
        rows = np.reshape(self._detections, (-1, 3))
        scores, is_matched, _ = rows[np.argsort(-rows[:, 0], kind="stable")].T
        if not is_matched.any():
            return {}
        true_positives, counts = is_matched.cumsum(), np.arange(1, len(rows) + 1)
        precision, recall = true_positives / counts, true_positives / self.target_count
        is_last_of_tie = np.append(scores[1:] < scores[:-1], values=True)
        f1 = 2 * true_positives / (counts + self.target_count) * is_last_of_tie
        best = int(f1.argmax())
        # Any threshold down to the next score keeps the same boxes: the middle has most margin.
        threshold = scores[best : best + 2].mean()
        last_indices = {
            f"{value:.2f}": int(np.count_nonzero(scores >= value)) - 1
            for value in _CURVE_THRESHOLDS
            if scores[-1] - _CURVE_THRESHOLDS[0] < value <= scores[0]
        }
        return {
            "best threshold": {
                "threshold": float(threshold),
                "F1": float(f1[best]),
                "precision": float(precision[best]),
                "recall": float(recall[best]),
            },
            "precision by threshold": {k: float(precision[i]) for k, i in last_indices.items()},
            "recall by threshold": {k: float(recall[i]) for k, i in last_indices.items()},
        }

    def compute_recall_by_range(self) -> dict[str, float]:
        return {
            f"{low:g} to {high:g} m ({target_count})": matched_count / target_count
            for (low, high), (matched_count, target_count) in zip(
                pairwise(_RANGE_BIN_EDGES), self._range_counts.tolist(), strict=True
            )
            if target_count
        }


def _compute_box_errors(box: Box, target: Box) -> tuple[float, float, float]:
    """Center distance (m), mean relative size error (%), and yaw error modulo 180 (degrees)."""
    size_error = sum(abs(a / b - 1) for a, b in zip(box.size, target.size, strict=True)) / 3
    axis_error = math.degrees(abs(wrap_angle(2 * (box.yaw - target.yaw)))) / 2
    return compute_center_distance(box, target), 100 * size_error, axis_error
