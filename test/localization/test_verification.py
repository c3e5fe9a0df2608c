"""The thresholds for accepting a pose, as docs/localization.md tabulates them."""

from types import SimpleNamespace

import numpy as np
import pytest

from pt3_perception.localization.registration.verification import (
    DEGENERATE_REASON,
    REGISTRATION,
    RELOCALIZATION,
    TRACKING,
    verify_pose,
)


def get_rejection_reason(thresholds, overlap, conflict=0.0, count=4000, weakest=1.0, degenerate=0):
    measures = SimpleNamespace(
        overlap=overlap,
        matched_count=count,
        weakest_overlap=weakest,
        compute_conflict=lambda _: pytest.fail("computed") if conflict is None else conflict,
    )
    alignment = SimpleNamespace(degenerate_directions=np.eye(6)[:degenerate])
    return verify_pose(
        alignment, measures, thresholds, 0.05 if thresholds is REGISTRATION else 0.45
    )


@pytest.mark.parametrize(
    ("thresholds", "count", "min_overlap"),
    [
        (TRACKING, 100, 0.45),
        (RELOCALIZATION, 4000, 0.54),
        (RELOCALIZATION, 200, 0.73),
        (REGISTRATION, 200, 0.05),
    ],
)
def test_required_overlap_depends_on_caller_and_evidence(thresholds, count, min_overlap):
    assert not get_rejection_reason(thresholds, min_overlap + 0.001, count=count)
    assert "overlap" in get_rejection_reason(thresholds, min_overlap - 0.001, count=count)


@pytest.mark.parametrize(
    ("thresholds", "overlap", "max_conflict"),
    [
        (TRACKING, 0.69, 0.45),
        (RELOCALIZATION, 0.56, 0.21),
        (RELOCALIZATION, 0.94, 0.4),
        (REGISTRATION, 0.25, 0.13),
    ],
)
def test_conflict_limit_depends_on_caller_and_overlap(thresholds, overlap, max_conflict):
    assert not get_rejection_reason(thresholds, overlap, max_conflict - 0.001)
    assert "conflict" in get_rejection_reason(thresholds, overlap, max_conflict + 0.001)


def test_tracking_skips_conflict_at_high_overlap():
    assert not get_rejection_reason(TRACKING, 0.7, conflict=None)


def test_only_tracking_allows_degeneracy():
    assert not get_rejection_reason(TRACKING, 0.9, degenerate=1)
    for thresholds in (RELOCALIZATION, REGISTRATION):
        assert get_rejection_reason(thresholds, 0.9, degenerate=1) == DEGENERATE_REASON


def test_new_pose_needs_overlap_in_every_direction_and_enough_points():
    assert "one direction" in get_rejection_reason(RELOCALIZATION, 0.9, weakest=0.48)
    assert "only 199 points" in get_rejection_reason(REGISTRATION, 0.9, count=199)
