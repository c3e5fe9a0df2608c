"""The rule for accepting a pose, with the thresholds of tracking, relocalization and `Registrar`.

`FitMeasures` defines the evidence. `ambiguity` decides between several poses that pass.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from pt3_perception.localization.registration.fit_measures import FitMeasures
from pt3_perception.localization.registration.icp import Alignment

DEGENERATE_REASON = "the scene does not constrain the pose in every direction, as in a corridor"


@dataclass(frozen=True)
class AcceptanceThresholds:
    """One caller's parameters for `verify_pose`."""

    sample_count: int
    """Points that are measured."""
    min_matched_count: int
    """Points of structure that must lie on the target."""
    max_conflict: float
    """At the required overlap."""
    conflict_slope: float = 0.0
    """Added per unit of further overlap."""
    overlap_margin: float = 0.0
    """Added to `min_overlap`: a new pose needs more than one that the odometry predicts."""
    small_sample_margin: float = 0.0
    """Added too, divided by the matched points: a small patch fits many places."""
    weakest_overlap_offset: float | None = None
    """The weakest overlap must reach the required overlap plus this."""
    allows_degeneracy: bool = False
    ghost_overlap: float = math.inf
    """Overlap from which the conflict does not count. A map that has nearly all of the scan may
    also have the ghost points of passing traffic."""


TRACKING = AcceptanceThresholds(
    sample_count=600,
    min_matched_count=20,
    max_conflict=0.45,
    allows_degeneracy=True,
    ghost_overlap=0.7,
)
RELOCALIZATION = AcceptanceThresholds(
    sample_count=6000,
    min_matched_count=100,
    max_conflict=0.2,
    conflict_slope=0.5,
    overlap_margin=0.08,
    small_sample_margin=40.0,
    weakest_overlap_offset=-0.05,
    ghost_overlap=0.95,
)
REGISTRATION = AcceptanceThresholds(
    sample_count=6000,
    min_matched_count=200,
    max_conflict=0.1,
    conflict_slope=0.15,
    weakest_overlap_offset=0.07,
)
_MAX_REQUIRED_OVERLAP = 0.9
_CONTRADICTING_CONFLICT = 0.6


def verify_pose(
    alignment: Alignment,
    measures: FitMeasures,
    thresholds: AcceptanceThresholds,
    min_overlap: float,
    reverse: FitMeasures | None = None,
) -> str:
    """Return the reason for rejecting `alignment.pose`, or an empty string if it is accepted.

    `reverse` measures the inverse pose, if the target has free space too.
    """
    overlap, matched_count = measures.overlap, measures.matched_count
    margin = thresholds.overlap_margin + thresholds.small_sample_margin / max(matched_count, 1)
    min_overlap = max(min_overlap, min(min_overlap + margin, _MAX_REQUIRED_OVERLAP))
    if overlap < min_overlap:
        return f"overlap with the target is {overlap:.0%} (minimum {min_overlap:.0%})"
    if overlap < thresholds.ghost_overlap:
        max_conflict = thresholds.max_conflict + thresholds.conflict_slope * (overlap - min_overlap)
        if (conflict := measures.compute_conflict(reverse)) > max_conflict:
            return (
                f"conflict is {conflict:.0%} (maximum {max_conflict:.0%}): "
                "the scan's rays pass through the target's points"
            )
    if len(alignment.degenerate_directions) and not thresholds.allows_degeneracy:
        return DEGENERATE_REASON
    if matched_count < thresholds.min_matched_count:
        return (
            f"only {matched_count} points of structure lie on the target "
            f"(minimum {thresholds.min_matched_count})"
        )
    if thresholds.weakest_overlap_offset is not None:
        limit = min_overlap + thresholds.weakest_overlap_offset
        if (weakest := min(m.weakest_overlap for m in (measures, reverse) if m)) < limit:
            return (
                f"overlap of the surfaces that face one direction is {weakest:.0%} "
                f"(minimum {limit:.0%})"
            )
    return ""


def is_contradicted(measures: FitMeasures) -> bool:
    """Whether the scan shows that the pose is wrong. An occluded scan only fails to confirm it."""
    has_evidence = len(measures.occupancy.free_points) > 3 * TRACKING.min_matched_count
    return has_evidence and measures.compute_conflict() > _CONTRADICTING_CONFLICT
