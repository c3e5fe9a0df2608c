"""Semantic segmentation: a class for every point, and the ground and obstacle masks."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pt3_perception.core.arrays import Array
from pt3_perception.core.results import UNLABELED, Labels
from pt3_perception.core.scan import ScanLike, to_scan
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.networks import SegmenterSettings
from pt3_perception.models.inference import ScanNetwork
from pt3_perception.models.inputs.nuscenes import FirstPointVoxelizer
from pt3_perception.models.ptv3.network import PTv3
from pt3_perception.models.rangevit.range_image import RangeProjection
from pt3_perception.models.weights.file import is_checkpoint
from pt3_perception.models.weights.metadata import SegmenterMetadata
from pt3_perception.ops.forward_pass import Uploads
from pt3_perception.ops.reference import Backend
from pt3_perception.perception.nuscenes_sweeps import convert_to_sweep
from pt3_perception.perception.out_of_distribution import (
    NO_OPEN_GROUND_REASON,
    get_out_of_distribution_reason,
)
from pt3_perception.terrain.analyzer import TerrainAnalyzer
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan

_log = logging.getLogger(__name__)
_WIRING_WARNING = (
    "%s is assumed to be wired as the released checkpoint is. If you trained it with Pointcept "
    "v1.5.2 or later its labels will be wrong: set `wiring`"
)
_OUT_OF_DISTRIBUTION_WARNING = (
    "the scan is unlike the streets that these weights were trained on: {}. Confidence is capped "
    "at {}; fine-tune on such scans (docs/training.md)"
)
_OUT_OF_DISTRIBUTION_MAX_CONFIDENCE = 0.4
_MIN_GROUND_FRACTION = 0.04  # of the points; a scan with less ground is out of distribution
_SAMPLE_STRIDE = 7  # a prime, so that the sample covers every beam


class Predictions(NamedTuple):
    """The network's output for the valid points of one scan."""

    voxel_indices: Array
    """(N,) each point's row in the other fields."""
    class_ids: Array
    confidence: Array
    probabilities: Array
    """(voxels, classes)."""

    def get_point_classes(self) -> tuple[Array, Array]:
        """Each point's class id and confidence."""
        return self.class_ids.take(self.voxel_indices), self.confidence.take(self.voxel_indices)


class Segmenter(ScanNetwork[SegmenterMetadata]):
    """Point Transformer V3, or the network that `weights` holds. Stateless between calls."""

    def __init__(self, settings: SegmenterSettings) -> None:
        super().__init__(settings, SegmenterMetadata, settings.encoder)
        self.settings, self._logged_warnings = settings, set[str]()
        if is_checkpoint(settings.weights) and isinstance(self.model, PTv3):
            if settings.wiring is None:
                _log.warning(_WIRING_WARNING, settings.weights)
            self.model.rewire(settings.wiring or "v1.5.1")
        is_ground = np.isin(self.metadata.classes, self.metadata.ground)
        self._is_ground_class = is_ground.astype(np.float32)
        self.is_movable_class = np.isin(self.metadata.classes, self.metadata.movable)
        # RangeViT finds neighbors on the host, which a CUDA graph cannot capture.
        if not isinstance(self.metadata.input, RangeProjection):
            self.capture_graphs()

    @classmethod
    def load(cls, weights: str | Path = "default", **settings: object) -> Segmenter:
        """Keywords are the `segmenter` settings, such as `device` and `backend`."""
        return cls(parse_settings(SegmenterSettings, {"weights": weights, **settings}))

    def __call__(self, scan: ScanLike) -> Labels:
        labels = self.label(normalize_scan(to_scan(scan), self.settings))
        if labels.warning and labels.warning not in self._logged_warnings:
            self._logged_warnings.add(labels.warning)
            _log.warning("%s", labels.warning)
        return labels

    def get_input(self, leveled: LeveledScan) -> Array:
        """The (N, 5) points as the weights expect them."""
        leveled = leveled.with_heights(self.metadata.heights)
        is_nuscenes = isinstance(self.metadata.input, FirstPointVoxelizer)
        return convert_to_sweep(leveled) if is_nuscenes else leveled.points

    def compute_logits(self, leveled: LeveledScan) -> tuple[Tensor, Tensor]:
        """(voxels, classes) logits, and the (N,) voxel index of each valid point."""
        points = torch.from_numpy(self.get_input(leveled)).to(self.device)
        return self._compute_logits(points, self.backend)

    def _compute_logits(self, points: Tensor, ops: Backend) -> tuple[Tensor, Tensor]:
        voxels = self.metadata.input(points, ops)
        return self.model(voxels.features, voxels.sites).float(), voxels.rows

    def forward(self, points: Tensor, threshold: Tensor, ops: Backend) -> list[Tensor]:  # noqa: ARG002
        """The fields of `Predictions`."""
        logits, voxel_indices = self._compute_logits(points, ops)
        return [voxel_indices, *ops.select_top_class(logits, self.metadata.temperature)]

    def label(self, leveled: LeveledScan) -> Labels:
        """Labels for a scan that is already normalized."""
        predictions = self.submit(leveled)()
        terrain = TerrainAnalyzer(self.settings).analyze(
            leveled, ground_probabilities=self.get_ground_probabilities(predictions)
        )
        return self.build_labels(leveled, *predictions.get_point_classes(), terrain.ground)

    def submit(
        self, leveled: LeveledScan, uploads: Uploads | None = None
    ) -> Callable[[], Predictions]:
        """Start the network, asynchronously on a GPU. The returned function waits for it."""
        get_outputs = self.submit_points(self.get_input(leveled.require_ground()), uploads=uploads)
        return lambda: Predictions(*get_outputs())

    def get_ground_probabilities(self, predictions: Predictions) -> Array | None:
        """(N,) each valid point's total probability of the ground classes; None if it has none."""
        if not self.metadata.ground:
            return None
        by_voxel = predictions.probabilities @ self._is_ground_class
        return np.asarray(by_voxel.take(predictions.voxel_indices))

    def build_labels(
        self, leveled: LeveledScan, class_ids: Array, confidence: Array, is_ground: Array
    ) -> Labels:
        """`class_ids` and `confidence` cover the valid points, and `is_ground` the scan's rows."""
        reason = warning = ""
        if leveled.is_normalized and not self.metadata.indoors:
            reason = get_out_of_distribution_reason(leveled.points)
            ground_fraction = self._is_ground_class.take(class_ids[::_SAMPLE_STRIDE]).mean()
            if not reason and self.metadata.ground and ground_fraction < _MIN_GROUND_FRACTION:
                reason = NO_OPEN_GROUND_REASON
        if reason:
            max_confidence = _OUT_OF_DISTRIBUTION_MAX_CONFIDENCE
            confidence = np.minimum(confidence, max_confidence)
            warning = _OUT_OF_DISTRIBUTION_WARNING.format(reason, max_confidence)
        return Labels(
            leveled.expand_to_scan(class_ids, UNLABELED),
            leveled.expand_to_scan(confidence, 0),
            self.metadata.classes,
            is_ground,
            leveled.expand_to_scan(self.is_movable_class.take(class_ids), 0),
            warning,
        )
