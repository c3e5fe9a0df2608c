"""Intersection over union per class and range, and calibration error, pooled over scans."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import POINT_CLASS_ALIASES
from pt3_perception.core.results import UNLABELED, Scores
from pt3_perception.evaluation.metrics.definitions import MIOU, NO_CLASS, POINT_CONFUSION_TABLE
from pt3_perception.io.results.scan_record import PointLabels

_CONFIDENCE_BIN_COUNT = 15
_RANGE_BIN_EDGES = (0, 10, 20, 40, np.inf)  # meters


def map_to_groups(labels: PointLabels, groups: tuple[str, ...]) -> Array:
    """Each point's index in `groups`, such as `vegetation|terrain`, or `len(groups)` if none.

    Names match in any letter case.
    """
    indices = {
        name: index for index, group in enumerate(groups) for name in group.lower().split("|")
    }
    lookup_table = np.full(UNLABELED + 1, len(groups), np.uint8)
    for class_id, names in enumerate(labels.class_names):
        name = names.lower().partition("|")[0]
        alias_index = indices.get(POINT_CLASS_ALIASES.get(name, ""), len(groups))
        lookup_table[class_id] = indices.get(name, alias_index)
    return np.asarray(lookup_table[labels.ids])


class LabelScorer:
    """Accumulates a confusion matrix per range bin. `groups` are the classes of the truth."""

    def __init__(self, groups: tuple[str, ...]) -> None:
        self.groups = groups
        # [range bin, true group, predicted group]; the last column is for no group
        shape = len(_RANGE_BIN_EDGES) - 1, len(groups), len(groups) + 1
        self._confusion = np.zeros(shape, np.int64)
        self._overconfidence = np.zeros(_CONFIDENCE_BIN_COUNT)  # sums of confidence - is_correct
        self._confidence_count = 0
        self._scan_counts: list[Array] = []  # each as `_count_outcomes` returns

    def add(self, labels: PointLabels, true_ids: Array, xyz: Array) -> Array:
        """Add one scan, and return the (N,) mask of its mislabeled points.

        `true_ids` index `groups`, and are `UNLABELED` for points that are not scored.
        """
        predicted_ids, is_scored = map_to_groups(labels, self.groups), true_ids != UNLABELED
        indices, group_count = np.flatnonzero(is_scored), len(self.groups)
        expected, predicted = true_ids[indices].astype(int), predicted_ids[indices]
        squared_ranges = np.einsum("ij,ij->i", xyz, xyz)[indices]
        range_bins = sum(squared_ranges >= edge**2 for edge in _RANGE_BIN_EDGES[1:-1])
        flat_indices = (range_bins * group_count + expected) * (group_count + 1) + predicted
        counts = np.bincount(flat_indices, minlength=self._confusion.size)
        confusion = counts.reshape(self._confusion.shape)
        self._confusion += confusion
        self._scan_counts.append(_count_outcomes(confusion.sum(axis=0)))
        if labels.confidence is not None:
            confidence, bin_count = np.nan_to_num(labels.confidence[indices]), _CONFIDENCE_BIN_COUNT
            bins = (confidence * bin_count).astype(int).clip(0, bin_count - 1)
            is_correct = expected == predicted
            self._overconfidence += np.bincount(bins, confidence - is_correct, bin_count)
            self._confidence_count += len(indices)
        return np.asarray(is_scored & (true_ids != predicted_ids))

    @property
    def scan_count(self) -> int:
        return len(self._scan_counts)

    def _compute_ious(self, counts: Array) -> dict[str, float]:
        ious = {
            group: float(100 * intersection / union)
            for group, (intersection, union, true_count) in zip(self.groups, counts, strict=True)
            if true_count
        }
        return {MIOU.key: float(np.mean(list(ious.values()))), **ious} if ious else {}

    def compute_weighted_ious(self, scan_weights: Iterable[Array]) -> list[dict[str, float]]:
        """`compute_overall_ious` for each (scans,) array of `scan_weights`."""
        counts = np.array(self._scan_counts)
        return [self._compute_ious(np.tensordot(weights, counts, 1)) for weights in scan_weights]

    def compute_overall_ious(self) -> dict[str, float]:
        """mIoU, then the IoU of each group that occurs in the truth; in percent, at all ranges."""
        return self._compute_ious(_count_outcomes(self._confusion.sum(axis=0)))

    def compute_scores(self) -> Scores:
        scores = {MIOU.table: self.compute_overall_ious()}
        if self._confidence_count:
            error = np.abs(self._overconfidence).sum() / self._confidence_count
            scores[MIOU.table]["calibration error"] = float(error)
        for (low, high), confusion in zip(pairwise(_RANGE_BIN_EDGES), self._confusion, strict=True):
            range_name = f"{low} to {high} m" if high < np.inf else f"beyond {low} m"
            scores[f"labels, {range_name}"] = self._compute_ious(_count_outcomes(confusion))
        for group, counts in zip(self.groups, self._confusion.sum(axis=0).tolist(), strict=True):
            if sum(counts):
                row = dict(zip((*self.groups, NO_CLASS), counts, strict=True))
                scores[POINT_CONFUSION_TABLE.format(group)] = row
        return {table: row for table, row in scores.items() if row}


def _count_outcomes(confusion: Array) -> Array:
    """(groups, 3) points in the intersection, the union and the truth."""
    intersection, true_counts = confusion.diagonal(), confusion.sum(axis=1)
    union = true_counts + confusion.sum(axis=0)[:-1] - intersection
    return np.column_stack([intersection, union, true_counts])
