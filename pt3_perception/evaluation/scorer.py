"""Scores predictions against ground truth, scan by scan: for datasets, runs and recorded topics."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import UNLABELED, Scores
from pt3_perception.evaluation.metrics.box_summary import BoxScorer
from pt3_perception.evaluation.metrics.definitions import TRACKED
from pt3_perception.evaluation.metrics.ground import GroundScorer
from pt3_perception.evaluation.metrics.labels import LabelScorer, map_to_groups
from pt3_perception.evaluation.metrics.point_matching import match_points
from pt3_perception.evaluation.metrics.poses import (
    compute_absolute_errors,
    compute_drift,
    compute_pose_scores,
)
from pt3_perception.io.datasets.index import Box
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord

OutputType = Literal["labels", "boxes", "poses"]
_MAX_POINT_DISTANCE = 0.25  # meters between a true point and the predicted point that labels it


class ScanErrors(NamedTuple):
    measures: dict[str, float]
    """This scan's errors, by name. Greater is worse."""
    is_mislabeled: Array | None
    """A mask over the predicted points."""
    true_boxes: list[Box]
    """With their point counts."""


class Scorer:
    """Accumulates every metric. A missing prediction counts as an error."""

    def __init__(self, outputs: Collection[OutputType], box_classes: Sequence[str] = ()) -> None:
        """The system predicts `outputs`, and boxes of `box_classes` (if empty, of any class)."""
        self._outputs = outputs
        self.label_scorer: LabelScorer | None = None  # its classes come from the first truth
        self.box_scorer, self.ground_scorer = BoxScorer(box_classes), GroundScorer()
        self._pose_pairs: list[Array] = []  # each (2, 4, 4): estimated, true
        self._has_pose: list[bool] = []  # for each scan with a true pose

    def add(self, predicted: ScanRecord, truth: ScanRecord) -> ScanErrors:
        measures, is_mislabeled, true_boxes = dict[str, float](), None, list[Box]()
        if "labels" in self._outputs and truth.labels and truth.xyz is not None:
            measures["wrong labels (%)"], is_mislabeled = self._add_labels(
                predicted, truth.labels, truth.xyz
            )
        if "boxes" in self._outputs and truth.boxes is not None:
            xyz = predicted.xyz if truth.xyz is None else truth.xyz
            true_boxes = [box.with_point_count(xyz) for box in truth.boxes]
            measures["false or missed boxes"] = self.box_scorer.add(
                predicted.boxes or [], true_boxes, truth.boxed_area
            )
        if "poses" in self._outputs and truth.pose is not None:
            self._has_pose.append(predicted.pose is not None)
            if predicted.pose is not None:
                self._pose_pairs.append(np.array([predicted.pose, truth.pose]))
                endpoints = np.stack([self._pose_pairs[0], self._pose_pairs[-1]], axis=1)
                measures["drift (m)"] = float(compute_drift(*endpoints)[-1])
        return ScanErrors(measures, is_mislabeled, true_boxes)

    def _add_labels(
        self, predicted: ScanRecord, truth: PointLabels, true_xyz: Array
    ) -> tuple[float, Array | None]:
        """Returns the percentage of scored points that are mislabeled, and `is_mislabeled`."""
        scorer = self.label_scorer = self.label_scorer or LabelScorer(truth.class_names)
        if truth.class_names != scorer.groups:
            raise InputError(
                f"scans that are scored together need one label set, got the classes "
                f"{scorer.groups} and {truth.class_names}"
            )
        labels, indices = _transfer_labels(predicted, true_xyz)
        _require_common_class(labels.class_names, truth.class_names)
        self.ground_scorer.add(labels if predicted.labels else None, truth, true_xyz)
        is_wrong = scorer.add(labels, truth.ids, true_xyz)
        scored_count = int(np.count_nonzero(truth.ids != UNLABELED))
        is_mislabeled = None
        if predicted.xyz is not None:
            is_mislabeled = np.zeros(len(predicted.xyz), bool)
            is_mislabeled[indices[is_wrong & (indices >= 0)]] = True
        return 100 * int(is_wrong.sum()) / max(scored_count, 1), is_mislabeled

    def compute_position_errors(self) -> Array:
        """Meters, as in ATE, for each scan with a true pose; NaN if it has no estimate."""
        errors = np.full(len(self._has_pose), np.nan)
        if self._pose_pairs:
            errors[self._has_pose] = compute_absolute_errors(*np.swapaxes(self._pose_pairs, 0, 1))
        return errors

    def compute_scores(self) -> Scores:
        scores = self.label_scorer.compute_scores() if self.label_scorer else {}
        scores |= self.ground_scorer.compute_scores() | self.box_scorer.compute_scores()
        if self._has_pose:
            pairs = self._pose_pairs
            errors = compute_pose_scores(*np.swapaxes(pairs, 0, 1)) if pairs else {}
            scores[TRACKED.table] = errors | {TRACKED.key: 100 * len(pairs) / len(self._has_pose)}
        return scores


def _transfer_labels(predicted: ScanRecord, true_xyz: Array) -> tuple[PointLabels, Array]:
    """The predicted label of each true point, and the index of its predicted point, or -1."""
    labels, point_count = predicted.labels, len(true_xyz)
    if labels is None or predicted.xyz is None:
        return PointLabels(np.full(point_count, UNLABELED, np.uint8), ()), np.full(point_count, -1)
    if predicted.xyz is true_xyz:
        return labels, np.arange(point_count)
    indices = match_points(predicted.xyz, true_xyz, _MAX_POINT_DISTANCE)
    return labels.select(indices), indices


def _require_common_class(class_names: tuple[str, ...], groups: tuple[str, ...]) -> None:
    each_class = PointLabels(np.arange(len(class_names)), class_names)
    if class_names and (map_to_groups(each_class, groups) == len(groups)).all():
        raise InputError(
            f"the truth has none of the predicted point classes ({', '.join(class_names)}). "
            f"Its classes are: {', '.join(groups)}"
        )
