"""Accumulation of scans into the multi-sweep input of the nuScenes detector."""

import numpy as np
from scipy.spatial import KDTree

from pt3_perception.perception.nuscenes_sweeps import SweepAccumulator, convert_to_sweep
from pt3_perception.terrain.leveling import normalize_scan


def test_merged_sweeps_are_aligned_to_the_newest_and_store_their_age(frames):
    sweeps = SweepAccumulator()
    for frame in frames[:8]:
        leveled = normalize_scan(frame.scan)
        merged = sweeps.merge(leveled, frame.pose, 0.1)
    np.testing.assert_allclose(np.unique(merged[:, 4]), [0, 0.1, 0.2, 0.3, 0.4], atol=1e-6)
    newest = convert_to_sweep(leveled)
    oldest = merged[(merged[:, 4] > 0.35) & (merged[:, 2] > -1.2)]
    np.testing.assert_array_equal(merged[: len(newest)], newest)
    assert np.median(KDTree(newest[:, :3]).query(oldest[:, :3])[0]) < 0.15
    assert len(sweeps.merge(leveled, frame.pose, None)) == len(newest)
