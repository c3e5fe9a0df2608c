"""The measures of how two runs differ, and their totals."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import compute_pose_distance

Output = Literal["labels", "obstacles", "boxes", "poses", "other"]
LimitName = Literal["labels", "obstacles", "boxes", "pose", "angle", "answers", "other"]
"""Each is an option of `pt3 compare`."""


class Change(NamedTuple):
    """One measure, which is 0 for equal runs."""

    key: str
    """Its name in the scores, with its unit."""
    output: Output | None
    """The truth that can tell whether the change is for the better; None for any truth."""
    limit: LimitName | None
    """None if it is only reported."""


LABELS = Change("labels changed (%)", "labels", "labels")
OBSTACLES = Change("obstacle points changed (%)", "obstacles", "obstacles")
UNMATCHED_BOXES = Change("boxes in only one run (%)", "boxes", "boxes")
POSE_DISTANCE = Change("greatest gap between poses (m)", "poses", "pose")
POSE_ANGLE = Change("greatest angle between poses (degrees)", "poses", "angle")
ANSWERS = Change("scans answered by only one run (%)", None, "answers")


def compute_pose_change(a: Array, b: Array) -> tuple[float, float]:
    """Meters and degrees between two 4x4 poses; exactly 0 for equal ones, so a limit may be 0."""
    return (0.0, 0.0) if np.array_equal(a, b) else compute_pose_distance(a, b)


class ChangeTotals:
    """Accumulates each `Change` as a percentage of a count, or as a maximum."""

    def __init__(self) -> None:
        self._counts: dict[Change, tuple[int, int]] = {}  # changed items, all items
        self._maxima: dict[Change, float] = {}
        self.unmeasured: dict[Change, str] = {}
        """The changes that could not be measured on some scan, with the reason."""

    def add_count(self, change: Change, changed_count: int, count: int) -> None:
        previous = self._counts.get(change, (0, 0))
        self._counts[change] = previous[0] + int(changed_count), previous[1] + int(count)

    def add_maximum(self, change: Change, value: float) -> None:
        """A `value` of NaN counts as infinite."""
        value = float(value) if value >= 0 else float("inf")
        self._maxima[change] = max(self._maxima.get(change, 0.0), value)

    def compute_values(self) -> dict[Change, float]:
        return {
            change: 100 * changed_count / max(count, 1)
            for change, (changed_count, count) in self._counts.items()
        } | self._maxima
