"""The segmenter over a sequence of scans: fused labels, moving points and the terrain."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pt3_perception.core.poses import invert_transform
from pt3_perception.core.scan_clock import ScanClock
from pt3_perception.core.state import Stateful
from pt3_perception.ops.forward_pass import Uploads
from pt3_perception.perception.label_fusion import LabelFusion
from pt3_perception.perception.moving_points import MovingPointDetector
from pt3_perception.perception.segmenter import Predictions, Segmenter
from pt3_perception.runtime.scan_job import ScanJob
from pt3_perception.terrain.analyzer import TerrainAnalyzer
from pt3_perception.terrain.leveling import LeveledScan


class SegmenterStage(Stateful):
    """With no odometry, each scan is labeled alone and nothing is `moving`."""

    state_attributes = ("_clock", "_fusion", "_motion", "_terrain")

    def __init__(self, segmenter: Segmenter) -> None:
        self.segmenter, self._clock = segmenter, ScanClock()
        self._fusion, self._motion = LabelFusion(segmenter.is_movable_class), MovingPointDetector()
        self._terrain = TerrainAnalyzer(segmenter.settings)
        # An object of no known class, such as a forklift, may move too.
        is_other = [name == "other" for name in segmenter.metadata.classes]
        self._can_move = segmenter.is_movable_class | is_other

    def submit(self, leveled: LeveledScan, uploads: Uploads) -> Callable[[ScanJob], None]:
        """Start the network. The returned function adds the results to a job; call it in order."""
        return partial(self._finish, leveled, self.segmenter.submit(leveled, uploads))

    def _finish(
        self, leveled: LeveledScan, get_predictions: Callable[[], Predictions], job: ScanJob
    ) -> None:
        assert job.odometry
        segmenter, predictions = self.segmenter, get_predictions()
        pose = job.odometry.pose @ invert_transform(leveled.leveled_from_scan)
        interval = self._clock.advance(leveled.scan.stamp_ns) or 0.0
        if not interval or job.tracked_pose is None:
            self._fusion.reset()
            self._motion.reset()
        if segmenter.settings.fuse_labels:
            class_ids, confidence = self._fusion.update(leveled.points, predictions, pose, interval)
        else:
            class_ids, confidence = predictions.get_point_classes()
        self._terrain.settings = segmenter.settings
        job.terrain = self._terrain.update(
            leveled, job.context, job.tracked_pose, segmenter.get_ground_probabilities(predictions)
        )
        labels = segmenter.build_labels(leveled, class_ids, confidence, job.terrain.ground)
        is_moving = self._motion.update(leveled, self._can_move.take(class_ids), pose, interval)
        job.labels = replace(labels, moving=leveled.expand_to_scan(is_moving, 0))
