"""CLEAR's MOTA (Bernardin and Stiefelhagen, 2008) and IDF1 (Ristani et al., 2016)."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from pt3_perception.evaluation.metrics.box_classes import get_relations
from pt3_perception.evaluation.metrics.boxes import compute_center_distance, match_boxes
from pt3_perception.evaluation.metrics.definitions import IDF1, MOTA
from pt3_perception.io.datasets.boxed_area import BoxedArea
from pt3_perception.io.datasets.index import Box

_INFEASIBLE_COST = 1e6


class TrackScorer:
    """Accumulates one class's tracks. Targets and ignored detections are `match_boxes`' own."""

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name
        self._target_count = self._detection_count = self._match_count = self._switch_count = 0
        self._assignments: dict[Hashable, Hashable] = {}  # true track id -> last matched track id
        # (true track id, track id) -> scans in which they are within the match distance
        self._pair_counts: Counter[tuple[Hashable, Hashable]] = Counter()
        self.scan_counts = array("q")
        """For each scan: its errors in MOTA, and then its targets."""

    def add(self, detections: Sequence[Box], truth: Sequence[Box], area: BoxedArea) -> None:
        matches, targets = match_boxes(self._class_name, detections, truth, area)
        boxes = [box for box, _ in matches]
        max_distance = get_relations(self._class_name).match_distance
        previous_error_count = self._error_count
        self._target_count += len(targets)
        self._detection_count += len(boxes)
        costs = np.full((len(targets), len(boxes)), _INFEASIBLE_COST)
        for row, target in enumerate(targets):
            for column, box in enumerate(boxes):
                if (distance := compute_center_distance(target, box)) <= max_distance:
                    costs[row, column] = distance
                    self._pair_counts[target.track, box.track] += 1
        for row, column in np.argwhere(costs < _INFEASIBLE_COST):  # keep feasible assignments
            is_available = costs[row, column] < _INFEASIBLE_COST
            if is_available and self._assignments.get(targets[row].track) == boxes[column].track:
                costs[row], costs[:, column] = _INFEASIBLE_COST, _INFEASIBLE_COST
                self._match_count += 1
        for row, column in zip(*linear_sum_assignment(costs), strict=True):
            if costs[row, column] < _INFEASIBLE_COST:
                self._match_count += 1
                self._switch_count += targets[row].track in self._assignments
                self._assignments[targets[row].track] = boxes[column].track
        self.scan_counts.extend((self._error_count - previous_error_count, len(targets)))

    @property
    def _error_count(self) -> int:
        box_count = self._target_count + self._detection_count
        return box_count - 2 * self._match_count + self._switch_count

    def compute_scores(self) -> dict[str, float]:
        box_count = self._target_count + self._detection_count
        return {
            MOTA.key: 1 - self._error_count / self._target_count,
            IDF1.key: 2 * self._count_identity_matches() / box_count,
            "switches": self._switch_count,
        }

    def _count_identity_matches(self) -> float:
        """IDTP: the matches under the best one-to-one assignment of tracks to true tracks."""
        if not self._pair_counts:
            return 0
        rows, columns = (
            np.unique(list(map(repr, ids)), return_inverse=True)[1]
            for ids in zip(*self._pair_counts, strict=True)
        )
        # A full matching must exist, so each row gets a dummy column, and all weights an offset.
        weights = sparse.csr_array((np.array([*self._pair_counts.values()]) + 1, (rows, columns)))
        padded = sparse.hstack([weights, sparse.identity(weights.shape[0])], format="csr")
        assignment = min_weight_full_bipartite_matching(padded, maximize=True)
        return float(padded[assignment].sum() - weights.shape[0])
