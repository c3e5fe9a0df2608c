"""The change in a score between two networks on the same scans, with a paired bootstrap."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import Scores
from pt3_perception.evaluation.metrics.bootstrap import (
    compute_interval,
    draw_scan_weights,
    group_correlated_scans,
)
from pt3_perception.evaluation.metrics.boxes import AveragePrecisionScorer
from pt3_perception.evaluation.metrics.definitions import AP, MIOU
from pt3_perception.evaluation.metrics.labels import LabelScorer

MIN_GROUP_COUNT = 5
"""With fewer groups of scans, all favor one of two equal networks more than 1 time in 16."""


def compare_ious(baseline: LabelScorer, scorer: LabelScorer, places: Sequence[str]) -> Scores:
    """A table for mIoU and for each class's IoU. `places` has each scan's place."""
    groups = group_correlated_scans(places)
    weights = [np.ones(len(places)), *draw_scan_weights(groups)]
    before, after = (each.compute_weighted_ious(weights) for each in (baseline, scorer))
    return {
        f"change in {key if key == MIOU.key else f'{key} IoU'}": _summarize_change(
            [ious.get(key, np.nan) for ious in before],
            [ious.get(key, np.nan) for ious in after],
            groups,
        )
        for key in after[0]
    }


def compare_aps(
    baseline: Mapping[str, AveragePrecisionScorer],
    scorers: Mapping[str, AveragePrecisionScorer],
    places: Sequence[str],
) -> Scores:
    """A table for each class with targets. Its AP is 0 for a detector that lacks the class."""
    groups, scores = group_correlated_scans(places), Scores()
    weights = [np.ones(len(places)), *draw_scan_weights(groups)]
    for name, scorer in sorted({**baseline, **scorers}.items()):
        if scorer.target_count:
            before, after = (
                each[name].compute_weighted_aps(weights) if name in each else [0.0] * len(weights)
                for each in (baseline, scorers)
            )
            scores[f"change in {AP.bind_class(name).label}"] = _summarize_change(
                before, after, groups
            )
    return scores


def _summarize_change(before: list[float], after: list[float], groups: Array) -> dict[str, float]:
    """`before` and `after` hold a score on all scans, and then on each resampling of `groups`."""
    changes, group_count = np.subtract(after, before), int(groups.max()) + 1
    row = {"baseline": before[0], "new": after[0], "change": float(changes[0])}
    if group_count >= MIN_GROUP_COUNT:
        row["from"], row["to"] = compute_interval(changes[1:])
    return row | {"groups of scans": group_count}
