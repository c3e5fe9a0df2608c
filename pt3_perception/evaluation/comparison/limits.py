"""Checks the changes between two runs, and their scores against the truth, against limits."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from pt3_perception.core.results import format_number
from pt3_perception.evaluation.comparison.changes import (
    LABELS,
    POSE_ANGLE,
    POSE_DISTANCE,
    UNMATCHED_BOXES,
    Change,
    ChangeTotals,
    LimitName,
    Output,
)
from pt3_perception.evaluation.metrics import definitions
from pt3_perception.evaluation.metrics.definitions import Metric, Unit

_DEFAULT_LIMITS: dict[LimitName, float] = {
    "labels": 1.0,
    "obstacles": 1.0,
    "boxes": 5.0,
    "pose": 0.1,
    "angle": 1.0,
    "answers": 0.0,
    "other": 1.0,
}
_DEFAULT_SCORE_LOSS, _DEFAULT_ERROR_INCREASE = 1.0, 0.05
_LIMIT_SOURCES: dict[LimitName, LimitName] = {"obstacles": "labels", "angle": "pose"}
"""Unless it is given, each of these limits scales with the other."""
_PRIMARY_CHANGES = {c.limit: c for c in (LABELS, UNMATCHED_BOXES, POSE_DISTANCE, POSE_ANGLE)}
"""A limit that is given has not been checked unless this change was measured."""
_OUTPUTS_BY_METRIC_KEY: dict[str, Output] = {
    definitions.MIOU.key: "labels",
    definitions.FALSE_GROUND.key: "obstacles",
    definitions.FALSE_OBSTACLES.key: "obstacles",
    definitions.AP.key: "boxes",
    definitions.TRACKED.key: "poses",
}


class Limits(NamedTuple):
    """The limits that the user gave. The others have their defaults."""

    changes: dict[LimitName, float]
    max_score_loss: float | None = None
    """Against the truth: percentage points of any headline metric but ATE."""
    max_error_increase: float | None = None
    """Against the truth: meters of ATE."""

    def get_limit(self, change: Change, scored_outputs: Collection[Output]) -> float:
        """The limit of `change`, or infinity. No default applies to the `scored_outputs`."""
        name = change.limit
        if name in self.changes:
            limit = self.changes[name]
        elif name is None or (scored_outputs and change.output in (None, *scored_outputs)):
            limit = math.inf
        elif (source := _LIMIT_SOURCES.get(name)) in self.changes:
            limit = self.changes[source] * _DEFAULT_LIMITS[name] / _DEFAULT_LIMITS[source]
        else:
            limit = _DEFAULT_LIMITS[name]
        return math.inf if limit >= 100 and name not in ("pose", "angle") else limit


def find_scored_outputs(metrics: Collection[Metric]) -> set[Output]:
    return {_OUTPUTS_BY_METRIC_KEY[m.key] for m in metrics if m.key in _OUTPUTS_BY_METRIC_KEY}


def find_exceeded_limits(
    totals: ChangeTotals, limits: Limits, scored_outputs: Collection[Output]
) -> list[str]:
    """A message for each change past its limit, and for each limit that could not be checked."""
    values = totals.compute_values()
    messages = [
        f"{change.key}: {format_number(value)}, past the limit of {limit:g} (--{change.limit})"
        for change, value in values.items()
        if value > (limit := limits.get_limit(change, scored_outputs))
    ]
    unmeasured = totals.unmeasured.copy()
    for name in limits.changes:
        primary_change = _PRIMARY_CHANGES.get(name)
        if not any(c == primary_change if primary_change else c.limit == name for c in values):
            change = primary_change or Change(name, "other", name)
            unmeasured.setdefault(change, "no scan has that output in both runs")
    reasons = {
        change.limit: reason
        for change, reason in reversed(unmeasured.items())
        if limits.get_limit(change, scored_outputs) < math.inf
    }
    return messages + [f"--{name} could not be checked: {why}" for name, why in reasons.items()]


def find_regressions(
    before: dict[Metric, float], after: dict[Metric, float], limits: Limits
) -> list[str]:
    """A message for each metric that `after` lacks, or that is worse by more than its limit."""
    messages = []
    for option, given_limit, default_limit, is_in_meters in (
        ("--points-lost", limits.max_score_loss, _DEFAULT_SCORE_LOSS, False),
        ("--metres-lost", limits.max_error_increase, _DEFAULT_ERROR_INCREASE, True),
    ):
        metrics = [metric for metric in before if (metric.unit is Unit.METERS) == is_in_meters]
        if given_limit is not None and not metrics:
            messages.append(f"{option} could not be checked: --truth gives A no such score")
        limit = default_limit if given_limit is None else given_limit
        for metric in metrics:
            old_text = format_number(before[metric])
            if metric not in after:
                messages.append(f"{metric.label} was {old_text}, and B has none")
            elif not metric.compute_loss(before[metric], after[metric]) <= limit:  # also if NaN
                new_text = format_number(after[metric])
                messages.append(f"{metric.label} went from {old_text} to {new_text}")
    return messages
