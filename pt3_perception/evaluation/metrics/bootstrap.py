"""Percentile bootstrap intervals, by resampling scans or groups of scans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from pt3_perception.core.arrays import Array

_SAMPLE_COUNT = 400
_MIN_PLACE_COUNT = 10  # with fewer groups, a percentile interval is much too narrow


def group_correlated_scans(places: Sequence[str]) -> Array:
    """Return the (scans,) group index of each scan, given its place.

    Scans of one place are alike, so a group is a place. With too few places it is a block of
    consecutive scans, whose length is the cube root of their count, as is usual for time series.
    """
    names, place_indices = np.unique(places, return_inverse=True)
    if len(names) >= _MIN_PLACE_COUNT:
        return np.asarray(place_indices)
    block_length = max(min(round(len(places) ** (1 / 3)), len(places) // _MIN_PLACE_COUNT), 1)
    return np.arange(len(places)) // block_length


def draw_scan_weights(group_indices: Array) -> Iterator[Array]:
    """Yield how often each scan occurs in each resampling of its groups. The seed is fixed."""
    rng, group_count = np.random.default_rng(0), int(group_indices.max()) + 1
    for _ in range(_SAMPLE_COUNT):
        drawn_groups = rng.integers(0, group_count, group_count)
        yield np.bincount(drawn_groups, minlength=group_count)[group_indices]


def compute_interval(values: Sequence[float] | Array) -> tuple[float, float]:
    """The central 95% of the `values` that are not NaN."""
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return low, high
