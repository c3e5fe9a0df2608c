"""Whether a figure is better or worse in run B than in run A, by a paired block bootstrap."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.evaluation.metrics import definitions
from pt3_perception.evaluation.metrics.bootstrap import (
    compute_interval,
    draw_scan_weights,
    group_correlated_scans,
)
from pt3_perception.evaluation.metrics.differences import MIN_GROUP_COUNT
from pt3_perception.evaluation.reporting.measures import Measure, find_measure
from pt3_perception.evaluation.scorer import Scorer

Outcome = Literal["better", "worse", "within noise", "the same", "not in A"]
_TIMING_NOISE = 0.25  # of the greater value; load on the machine moves timings by that much


class Resampler(NamedTuple):
    """Computes a figure, up to a constant, for each (scan_count,) array of weights."""

    scan_count: int
    compute: Callable[[Iterable[Array]], Sequence[float] | Array]


class Difference(NamedTuple):
    label: str
    measure: Measure
    a: float | None
    b: float | None
    interval: tuple[float, float] | None
    """Of `b - a`; None if the figure cannot be resampled."""
    outcome: Outcome


def _make_ratio_resampler(counts: Array, scale: float, power: float = 1) -> Resampler:
    """`counts` has a numerator and a denominator for each scan."""

    def compute(scan_weights: Iterable[Array]) -> Array:
        numerators, denominators = np.transpose([weights @ counts for weights in scan_weights])
        ratios = numerators / np.where(denominators, denominators, np.nan)
        return np.asarray(scale * ratios**power)

    return Resampler(len(counts), compute)


def make_score_resamplers(scorer: Scorer) -> dict[str, Resampler]:
    """By label. IDF1 and NDS have none: they are not sums over scans."""
    resamplers = {}
    if labels := scorer.label_scorer:

        def compute_mious(scan_weights: Iterable[Array]) -> list[float]:
            rows = labels.compute_weighted_ious(scan_weights)
            return [row.get(definitions.MIOU.key, np.nan) for row in rows]

        resamplers[definitions.MIOU.label] = Resampler(labels.scan_count, compute_mious)
    ground_counts = np.reshape(scorer.ground_scorer.scan_counts, (-1, 2, 2))
    for index, metric in enumerate((definitions.FALSE_OBSTACLES, definitions.FALSE_GROUND)):
        resamplers[metric.label] = _make_ratio_resampler(ground_counts[:, index], 100)
    for name, ap_scorer in scorer.box_scorer.ap_scorers.items():
        label = definitions.AP.bind_class(name).label
        resamplers[label] = Resampler(ap_scorer.scan_count, ap_scorer.compute_weighted_aps)
        counts = np.reshape(scorer.box_scorer.track_scorers[name].scan_counts, (-1, 2))
        counts = np.pad(counts, ((ap_scorer.scan_count - len(counts), 0), (0, 0)))
        resamplers[definitions.MOTA.bind_class(name).label] = _make_ratio_resampler(counts, -1)
    errors = scorer.compute_position_errors()
    resamplers[definitions.ATE.label] = _make_ratio_resampler(_to_counts(errors**2), 1, 0.5)
    has_pose = _to_counts(np.isfinite(errors))
    resamplers[definitions.TRACKED.label] = _make_ratio_resampler(has_pose, 100)
    return resamplers


def _to_counts(values: Array) -> Array:
    """The counts whose ratio is the mean of the `values` that are not NaN."""
    return np.column_stack([np.nan_to_num(values.astype(float)), ~np.isnan(values)])


def make_check_resamplers(scan_rows: Iterator[Mapping[str, Any]]) -> dict[str, Resampler]:
    """Of the figures that need no truth, from the lines of `scans.jsonl`."""
    keys = "label flicker (%)", "off the map (%)", "track breaks", "track gaps"
    rows = [[row["measures"].get(key, np.nan) for key in keys] for row in scan_rows]
    flicker, off_map, breaks, gaps = np.reshape(rows, (-1, len(keys))).T
    make_sum_resampler = partial(_make_ratio_resampler, scale=len(rows))
    return {
        "label flicker (%)": _make_ratio_resampler(_to_counts(flicker), 1),
        "map fit (%)": _make_ratio_resampler(_to_counts(off_map), -1),
        "track breaks": make_sum_resampler(_to_counts(np.nan_to_num(breaks))),
        "track gaps": make_sum_resampler(_to_counts(np.nan_to_num(gaps))),
    }


def compare_figures(
    figures: Sequence[Mapping[str, float]], resamplers: Sequence[Mapping[str, Resampler]]
) -> list[Difference]:
    """`figures` and `resamplers` hold those of A and of B, by label."""
    differences = []
    for label in {**figures[0], **figures[1]}:
        if match := find_measure(label):
            a, b = (values.get(label) for values in figures)
            interval = None
            if a is not None and b is not None and a != b:
                interval = _compute_paired_interval(*(each.get(label) for each in resamplers))
            outcome = _judge_difference(match[0], a, b, interval)
            differences.append(Difference(label, match[0], a, b, interval, outcome))
    return differences


def _compute_paired_interval(
    a: Resampler | None, b: Resampler | None
) -> tuple[float, float] | None:
    if a is None or b is None or not a.scan_count == b.scan_count >= MIN_GROUP_COUNT:
        return None
    groups = group_correlated_scans([""] * a.scan_count)
    # The seed is fixed, so both get the same weights.
    before, after = (each.compute(draw_scan_weights(groups)) for each in (a, b))
    changes = np.subtract(after, before)
    return None if np.isnan(changes).all() else compute_interval(changes)


def _judge_difference(
    measure: Measure, a: float | None, b: float | None, interval: tuple[float, float] | None
) -> Outcome:
    if a is None or b is None:
        return "not in A" if a is None else "worse"
    if a == b:
        return "the same"
    floor = max(measure.noise_floor, _TIMING_NOISE * max(a, b) if measure.is_timing else 0)
    if abs(b - a) <= floor or (interval and interval[0] <= 0 <= interval[1]):
        return "within noise"
    return "better" if (b > a) == measure.higher_is_better else "worse"
