"""Errors of the split into ground and obstacles, pooled over scans."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import Scores
from pt3_perception.evaluation.metrics.definitions import FALSE_GROUND, FALSE_OBSTACLES
from pt3_perception.io.results.scan_record import PointLabels

_MAX_RANGE = 40.0  # meters in x and y; the ground is hardly sampled beyond it


class GroundScorer:
    """Counts true ground that is called an obstacle, and true obstacles that are called ground."""

    def __init__(self) -> None:
        self.scan_counts: list[list[tuple[int, int]]] = []
        """For each scan and each of the two metrics: the wrong and the scored points."""
        self._has_predictions = False

    def add(self, predicted: PointLabels | None, truth: PointLabels, xyz: Array) -> None:
        """Add one scan of (N, 3) `xyz`. If `predicted` is None, every point is wrong."""
        if truth.ground is None or truth.obstacles is None:
            return
        wrong_masks = (predicted.obstacles, predicted.ground) if predicted else (None, None)
        self._has_predictions |= wrong_masks[0] is not None
        is_in_range = xyz[:, 0] ** 2 + xyz[:, 1] ** 2 <= _MAX_RANGE**2
        counts = []
        for true_mask, wrong_mask in zip((truth.ground, truth.obstacles), wrong_masks, strict=True):
            is_scored = true_mask & is_in_range
            is_wrong = is_scored if wrong_mask is None else is_scored & wrong_mask
            counts.append((int(np.count_nonzero(is_wrong)), int(np.count_nonzero(is_scored))))
        self.scan_counts.append(counts)

    def compute_scores(self) -> Scores:
        """Empty for a system that does not split its points."""
        totals = np.reshape(self.scan_counts, (-1, 2, 2)).sum(axis=0)
        row = {
            metric.key: 100 * wrong_count / count
            for metric, (wrong_count, count) in zip(
                (FALSE_OBSTACLES, FALSE_GROUND), totals.tolist(), strict=True
            )
            if count and self._has_predictions
        }
        return {FALSE_GROUND.table: row} if row else {}
