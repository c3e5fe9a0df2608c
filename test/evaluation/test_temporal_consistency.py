"""The metrics that need no ground truth follow docs/evaluation.md."""

import numpy as np
import pytest

from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.evaluation.metrics.temporal_consistency import (
    FlickerMeter,
    TrackBreakCounter,
    count_skipped_scans,
)
from pt3_perception.evaluation.runs.summary import RunSummary
from pt3_perception.io.datasets.index import Box
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord


def test_flicker_compares_labels_in_odometry_frame():
    xyz, meter = np.column_stack([np.arange(100) + 0.1, np.full((100, 2), 0.1)]), FlickerMeter()
    labels = PointLabels(np.zeros(100, np.uint8), ("a", "b"))
    assert meter(ScanRecord(0, "", xyz, labels, odometry=np.eye(4))) is None
    labels = PointLabels((np.arange(100) < 7).astype(np.uint8), ("a", "b"))
    odom_from_scan = make_yaw_transform(1, (3, 0, 0))
    xyz = transform_points(invert_transform(odom_from_scan), xyz)
    assert meter(ScanRecord(1, "", xyz, labels, odometry=odom_from_scan)) == 0.07


def test_track_breaks_and_gaps_are_counted():
    def make_car(x, track_id, y=0):
        fields = {"center": (x, y, 0), "size": (4, 2, 2), "yaw": 0, "velocity": (10, 0, 0)}
        return Box.model_validate({"class": "car", "track": track_id, **fields})

    counter = TrackBreakCounter()
    boxes_by_scan = {
        0: [make_car(0, 1)],
        1: [],
        2: [make_car(2, 1)],
        8: [make_car(8, 2), make_car(8, 3, y=9)],
    }
    counts = [counter(ScanRecord(i * 10**8, boxes=boxes)) for i, boxes in boxes_by_scan.items()]
    assert counts == [(0, 0), (0, 0), (0, 1), (1, 0)]


def test_summary_counts_missing_scans():
    summary = RunSummary("bag", {})
    for scan_index in (0, 1, 2, 5, 6, 7):
        summary.add(ScanRecord(scan_index * 10**8))
    assert summary.to_dict()["checks"]["scans missing from the input"] == 2


def test_slow_pipeline_skips_scans():
    stamps = np.arange(1001) / 10
    assert count_skipped_scans(stamps, np.full(1001, 0.09)) == 0
    assert count_skipped_scans(stamps, np.full(1001, 0.25)) == pytest.approx(600, abs=2)
