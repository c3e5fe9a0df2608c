"""Differences between the labels, obstacles, boxes and poses of two runs, scan by scan."""

from __future__ import annotations

from collections import Counter

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import UNLABELED
from pt3_perception.evaluation.comparison.boxes import BoxComparison
from pt3_perception.evaluation.comparison.changes import (
    ANSWERS,
    LABELS,
    OBSTACLES,
    POSE_ANGLE,
    POSE_DISTANCE,
    Change,
    ChangeTotals,
    compute_pose_change,
)
from pt3_perception.evaluation.metrics.labels import map_to_groups
from pt3_perception.evaluation.metrics.point_matching import match_points
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord
from pt3_perception.report.frames import BoxMatches, ReferenceOverlay

SAME_POINT_DISTANCE = 0.02
"""Meters between two copies of one input point, of which one may have been transformed."""
_MIN_COMMON_FRACTION = 0.5  # of the smaller cloud; with fewer, the clouds are of other LiDARs
_UNSHARED_POINTS = Change("points in only one run (%)", None, None)
_PROBLEMS = Change("scans with problems in only one run (%)", None, None)


class ScanComparison:
    """Adds the differences between the records of runs A and B to `totals`."""

    def __init__(self, totals: ChangeTotals) -> None:
        self._totals, self._box_comparison = totals, BoxComparison(totals)
        self._class_changes: Counter[str] = Counter()  # "road to sidewalk" -> points
        self._point_count = 0
        self.has_compared_masks = False

    def add_unpaired(self, scan_count: int) -> None:
        """Add scans that only one run has, as when a second LiDAR bridges a gap of the first."""
        self._totals.add_count(ANSWERS, scan_count, scan_count)

    def add(self, a: ScanRecord, b: ScanRecord) -> tuple[dict[str, float], ReferenceOverlay]:
        """Add one scan. Returns its measures, and what a report draws of `a` over `b`."""
        answers = [(x.is_labeled, x.boxes is None, x.pose is None, x.state) for x in (a, b)]
        measures: dict[str, float] = {"answered by only one run": int(answers[0] != answers[1])}
        self._totals.add_count(ANSWERS, answers[0] != answers[1], 1)
        self._totals.add_count(_PROBLEMS, bool(a.problems) != bool(b.problems), 1)
        is_changed, matches = None, BoxMatches()
        if a.labels and b.labels and a.xyz is not None and b.xyz is not None:
            is_changed = self._add_points(a.xyz, a.labels, b.xyz, b.labels, measures)
        elif a.is_labeled and b.is_labeled:
            self._add_checksums(a.label_checksum, b.label_checksum)
        if a.boxes is not None and b.boxes is not None:
            matches = self._box_comparison.add(a.boxes, b.boxes)
            measures["boxes in only one run"] = sum(side.count(False) for side in matches)
        if a.pose is not None and b.pose is not None:
            distance, angle = compute_pose_change(a.pose, b.pose)
            measures["gap between poses (m)"] = distance
            self._totals.add_maximum(POSE_DISTANCE, distance)
            self._totals.add_maximum(POSE_ANGLE, angle)
        return measures, ReferenceOverlay(is_changed, a.boxes or [], matches)

    def _add_checksums(self, a: int | None, b: int | None) -> None:
        """Without clouds, labels can only be shown to be identical."""
        for change in (LABELS, OBSTACLES):
            if a is not None and a == b:
                self._totals.add_count(change, 0, 1)
            else:
                self._totals.unmeasured[change] = (
                    "the labels may differ, and a run has no clouds. "
                    "Run without --no-clouds, or give --labels 100"
                )

    def _add_points(
        self, a_xyz: Array, a: PointLabels, b_xyz: Array, b: PointLabels, measures: dict[str, float]
    ) -> Array | None:
        """Compare the points that both clouds have. Returns the mask of B's with another class."""
        a_indices = match_points(a_xyz, b_xyz, SAME_POINT_DISTANCE)
        b_indices = np.flatnonzero(a_indices >= 0)
        counts = [int(np.count_nonzero(labels.ids != UNLABELED)) for labels in (a, b)]
        if len(b_indices) < _MIN_COMMON_FRACTION * min(counts):
            reason = "the runs' clouds of a scan have few points in common"
            self._totals.unmeasured |= dict.fromkeys((LABELS, OBSTACLES), reason)
            return None
        a, b = a.select(a_indices[b_indices]), b.select(b_indices)
        common_count = sum(int(np.count_nonzero(labels.ids != UNLABELED)) for labels in (a, b))
        self._totals.add_count(_UNSHARED_POINTS, max(sum(counts) - common_count, 0), sum(counts))
        is_changed = np.zeros(len(b_xyz), bool)
        measures[LABELS.key], is_changed[b_indices] = self._add_classes(a, b)
        if a.obstacles is not None and b.obstacles is not None:
            differs = (a.obstacles != b.obstacles) | (a.ground != b.ground)
            changed_count, count = int(differs.sum()), int((differs | a.obstacles).sum())
            self._totals.add_count(OBSTACLES, changed_count, count)
            measures[OBSTACLES.key] = 100 * changed_count / max(count, 1)
            self.has_compared_masks = True
        return is_changed

    def _add_classes(self, a: PointLabels, b: PointLabels) -> tuple[float, Array]:
        """Returns the percentage of labeled points whose class changed, and their mask."""
        is_labeled = (a.ids != UNLABELED) | (b.ids != UNLABELED)
        before, after = (map_to_groups(labels, a.class_names) for labels in (a, b))
        is_changed = is_labeled & ((before != after) | (after == len(a.class_names)))
        pair_counts = np.bincount(before[is_changed].astype(int) * 256 + b.ids[is_changed])
        old_names, new_names = ((*labels.class_names, *["none"] * 256) for labels in (a, b))
        for pair in np.flatnonzero(pair_counts).tolist():
            key = f"{old_names[pair // 256]} to {new_names[pair % 256]}"
            self._class_changes[key] += int(pair_counts[pair])
        changed_count, count = int(is_changed.sum()), int(is_labeled.sum())
        self._totals.add_count(LABELS, changed_count, count)
        self._point_count += count
        return 100 * changed_count / max(count, 1), is_changed

    def compute_class_changes(self) -> dict[str, float]:
        """The most frequent changes of class, in percent of the points."""
        most_common = self._class_changes.most_common(6)
        return {key: 100 * count / self._point_count for key, count in most_common}
