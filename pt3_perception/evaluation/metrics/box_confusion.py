"""The confusion matrix of box classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pt3_perception.core.results import Scores
from pt3_perception.evaluation.metrics.box_classes import get_relations
from pt3_perception.evaluation.metrics.boxes import MATCHING, compute_center_distance, is_target
from pt3_perception.evaluation.metrics.definitions import BOX_CONFUSION_TABLE, NO_CLASS
from pt3_perception.io.datasets.boxed_area import BoxedArea
from pt3_perception.io.datasets.index import Box


class BoxConfusion:
    """Matches boxes as AP does, but across classes, and counts each pair of class names."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()  # by (true, predicted) class

    def add(self, detections: Sequence[Box], truth: Sequence[Box], area: BoxedArea) -> None:
        unmatched = [box for box in truth if is_target(box, area)]
        ignored = [box for box in truth if not is_target(box, area)]
        for box in sorted(detections, key=lambda box: -box.score):
            candidates = [
                (distance, index)
                for index, target in enumerate(unmatched)
                if (distance := compute_center_distance(box, target))
                <= get_relations(target.name).match_distance
            ]
            if candidates:
                self._counts[unmatched.pop(min(candidates)[1]).name, box.name] += 1
            elif area.contains(box.center, MATCHING.max_range) and all(
                compute_center_distance(box, other) > MATCHING.ignore_distance for other in ignored
            ):
                self._counts[NO_CLASS, box.name] += 1
        self._counts.update((target.name, NO_CLASS) for target in unmatched)

    def compute_scores(self) -> Scores:
        rows, columns = (
            sorted({pair[axis] for pair in self._counts}, key=lambda n: (n == NO_CLASS, n))
            for axis in (0, 1)
        )
        return {
            BOX_CONFUSION_TABLE.format(row): {name: self._counts[row, name] for name in columns}
            for row in rows
        }
