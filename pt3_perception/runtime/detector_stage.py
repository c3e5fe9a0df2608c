"""The detector over a sequence of scans: tracked, predicted and unknown boxes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from pt3_perception.core.results import Boxes
from pt3_perception.core.scan_clock import ScanClock
from pt3_perception.core.settings.networks import TrackerSettings
from pt3_perception.core.settings.terrain import TerrainSettings
from pt3_perception.core.state import Stateful
from pt3_perception.ops.forward_pass import Uploads
from pt3_perception.perception.box_evidence import remove_covered_boxes, remove_static_detections
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.nuscenes_sweeps import SweepAccumulator
from pt3_perception.perception.tracker import Tracker
from pt3_perception.runtime.scan_job import ScanJob
from pt3_perception.terrain.analyzer import TerrainAnalyzer
from pt3_perception.terrain.clustering import find_unknown_boxes
from pt3_perception.terrain.leveling import LeveledScan

_FIRST_UNKNOWN_ID = 10**9  # so that all three kinds of box can share one message
_UNKNOWN_THRESHOLDS = np.array([-0.2])  # confirms the smallest cluster in its third scan


class DetectorStage(Stateful):
    state_attributes = ("tracker", "_sweeps", "_sweep_clock", "_terrain", "_unknown_tracker")

    def __init__(self, detector: Detector, settings: TrackerSettings) -> None:
        self.detector, self.tracker = detector, Tracker(settings)
        self._sweeps, self._sweep_clock = SweepAccumulator(), ScanClock()
        self._unknown_tracker = Tracker(settings, _FIRST_UNKNOWN_ID)
        self._terrain = TerrainAnalyzer(TerrainSettings())  # for when the segmenter gives none

    def submit(self, leveled: LeveledScan, uploads: Uploads) -> Callable[[ScanJob], None]:
        """Start the network. The returned function adds the results to a job; call it in order."""
        detector = self.detector
        # Merging sweeps needs the odometry, so such a detector cannot start yet.
        pending = None if detector.requires_sweeps else detector.submit(leveled, uploads)
        return partial(self._finish, detector, leveled, pending)

    def _finish(
        self,
        detector: Detector,
        leveled: LeveledScan,
        get_detections: Callable[[], Boxes] | None,
        job: ScanJob,
    ) -> None:
        assert job.odometry
        stamp_ns, pose, thresholds = leveled.scan.stamp_ns, job.odometry.pose, detector.thresholds
        if get_detections:
            detections = get_detections()
        else:
            interval = self._sweep_clock.advance(stamp_ns)
            interval = job.odometry.interval and interval
            detections = detector.detect(leveled, self._sweeps.merge(leveled, pose, interval))
        job.segmenter_finished.wait()
        if job.labels:
            detections = remove_static_detections(detections, leveled.scan, job.labels, thresholds)
        boxes, job.predicted_boxes = self.tracker.update(detections, stamp_ns, pose, thresholds)
        min_scores = detector.get_configured_thresholds(detector.settings)
        job.boxes = boxes[boxes.score >= min_scores[boxes.ids]]
        if job.terrain is None:
            job.terrain = self._terrain.update(leveled, job.context, job.tracked_pose)
        self._unknown_tracker.settings = self.tracker.settings
        clusters = remove_covered_boxes(find_unknown_boxes(leveled, job.terrain), job.boxes)
        job.unknown_boxes = self._unknown_tracker(clusters, stamp_ns, pose, _UNKNOWN_THRESHOLDS)
