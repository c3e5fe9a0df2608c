"""Differences between two sequences of tracked boxes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from pt3_perception.core.poses import wrap_angle
from pt3_perception.evaluation.comparison.changes import UNMATCHED_BOXES, Change, ChangeTotals
from pt3_perception.io.datasets.index import Box
from pt3_perception.report.frames import BoxMatches


@dataclass(frozen=True)
class _Tolerances:
    """Each is well above the noise between devices, and below what a planner would notice."""

    match_distance: float = 1.0
    """Meters in x and y between the centers of two boxes of one object."""
    length: float = 0.3
    """Meters, of each coordinate of the center and of each side."""
    yaw: float = math.radians(10)
    speed: float = 0.5
    """m/s, of the difference of the velocities."""
    score: float = 0.1


_TOLERANCES = _Tolerances()


class BoxComparison:
    """Counts the boxes with no counterpart, and the pairs that differ, track identity included."""

    def __init__(self, totals: ChangeTotals, key_prefix: str = "") -> None:
        self._totals = totals
        self._unmatched = UNMATCHED_BOXES._replace(key=key_prefix + UNMATCHED_BOXES.key)
        self._changed = Change(f"{key_prefix}matched boxes that changed (%)", "boxes", "boxes")
        # The last counterpart of each track of A, and of each track of B.
        self._counterparts: tuple[dict[Hashable, Hashable], ...] = ({}, {})

    def add(self, a: Sequence[Box], b: Sequence[Box]) -> BoxMatches:
        """Add one scan. Returns which boxes of `b`, and of `a`, have a counterpart."""
        pairs = _match_boxes(a, b)
        unmatched_count = len(a) + len(b) - 2 * len(pairs)
        changed_count = sum(self._update_identities(*pair) | _is_changed(*pair) for pair in pairs)
        self._totals.add_count(self._unmatched, unmatched_count, len(a) + len(b))
        self._totals.add_count(self._changed, changed_count, len(pairs))
        ids_a, ids_b = ({id(pair[side]) for pair in pairs} for side in (0, 1))
        return BoxMatches([id(box) in ids_b for box in b], [id(box) in ids_a for box in a])

    def _update_identities(self, a: Box, b: Box) -> bool:
        """Record the two tracks as one object. Returns whether that is a change for either."""
        is_switch = (a.track is None) != (b.track is None)
        for counterparts, box, other in zip(self._counterparts, (a, b), (b, a), strict=True):
            is_switch |= counterparts.get(box.track, other.track) != other.track
            counterparts[box.track] = other.track
        return is_switch


def _match_boxes(a: Sequence[Box], b: Sequence[Box]) -> list[tuple[Box, Box]]:
    """Of the maximum matchings of near boxes with equal classes, the one of least distance."""
    if not (a and b):
        return []
    distances = cdist([box.center[:2] for box in a], [box.center[:2] for box in b])
    is_same_class = np.array([[x.name == y.name for y in b] for x in a])
    is_match = is_same_class & (distances <= _TOLERANCES.match_distance)
    costs = np.where(is_match, distances, _TOLERANCES.match_distance * (len(a) + len(b)))
    return [
        (a[row], b[column])
        for row, column in zip(*linear_sum_assignment(costs), strict=True)
        if is_match[row, column]
    ]


def _is_changed(a: Box, b: Box) -> bool:
    return bool(
        np.abs(np.subtract(a.center + a.size, b.center + b.size)).max() > _TOLERANCES.length
        or abs(wrap_angle(a.yaw - b.yaw)) > _TOLERANCES.yaw
        or math.dist(a.velocity or (0, 0, 0), b.velocity or (0, 0, 0)) > _TOLERANCES.speed
        or abs(a.score - b.score) > _TOLERANCES.score
    )
