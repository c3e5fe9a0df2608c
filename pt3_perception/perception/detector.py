"""3D object detection: a box for each road user."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from torch import Tensor

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.results import Boxes
from pt3_perception.core.scan import ScanLike, to_scan
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.networks import DetectorSettings
from pt3_perception.models.inference import ScanNetwork
from pt3_perception.models.inputs.nuscenes import SweepMeanVoxelizer
from pt3_perception.models.largekernel3d import box_coding, center_head
from pt3_perception.models.weights.metadata import DetectorMetadata
from pt3_perception.ops.forward_pass import Uploads
from pt3_perception.ops.reference import Backend
from pt3_perception.perception.nuscenes_sweeps import convert_to_sweep, get_sweep_from_scan
from pt3_perception.terrain.ground import interpolate_ground_height
from pt3_perception.terrain.leveling import LeveledScan, normalize_scan

_log = logging.getLogger(__name__)
# Of the score threshold. Weaker cells still vote on a box's position, or keep a track alive.
_CANDIDATE_SCORE_FRACTION = 0.5
_EGO_BOX_MARGIN = 0.2  # m


class Detector(ScanNetwork[DetectorMetadata]):
    """LargeKernel3D. Stateless between calls; `Pipeline` adds tracking."""

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__(settings, DetectorMetadata)
        self.settings, self._has_warned = settings, False
        self._cell_size = self.metadata.input.cell[0] * cast("int", self.model.stride)
        self._second_stage = None
        if settings.second_stage != "off":
            from pt3_perception.perception.second_stage import SecondStage

            self._second_stage = SecondStage(settings, self.metadata.classes)
        self.capture_graphs(self.candidate_threshold)

    @classmethod
    def load(cls, weights: str | Path = "default", **settings: object) -> Detector:
        """Keywords are the `detector` settings, such as `device` and `min_score`."""
        return cls(parse_settings(DetectorSettings, {"weights": weights, **settings}))

    @property
    def requires_sweeps(self) -> bool:
        """Whether the weights were trained on ten merged sweeps."""
        return isinstance(self.metadata.input, SweepMeanVoxelizer)

    def get_configured_thresholds(self, settings: DetectorSettings) -> Array:
        """(classes,) the `min_score` setting, or 0 for a class that it does not cover."""
        min_score, classes = settings.min_score, self.metadata.classes
        if not isinstance(min_score, dict):
            return np.full(len(classes), min_score or 0.0)
        for name in min_score.keys() - set(classes):
            raise InputError(f"min_score names {name!r}, but the classes are {', '.join(classes)}")
        return np.array([min_score.get(name, 0.0) for name in classes])

    @property
    def thresholds(self) -> Array:
        """(classes,) minimum score: the `min_score` setting, or else that of the weights."""
        metadata, configured = self.metadata, self.get_configured_thresholds(self.settings)
        defaults = [metadata.class_scores.get(n, metadata.min_score) for n in metadata.classes]
        return np.where(configured > 0, configured, defaults)

    @property
    def candidate_threshold(self) -> float:
        """The score above which a cell's box is decoded."""
        fraction = 1 if self.requires_sweeps else _CANDIDATE_SCORE_FRACTION
        return float(self.thresholds.min()) * fraction

    def __call__(self, scan: ScanLike) -> Boxes:
        scan = to_scan(scan)
        if self.requires_sweeps and scan.time is None and not self._has_warned:
            _log.warning(
                "these weights have low recall on one sweep: `Pipeline` merges ten for them"
            )
            self._has_warned = True
        boxes = self.detect(normalize_scan(scan, self.settings))
        return boxes[boxes.score >= self.thresholds[boxes.ids]]

    def detect(self, leveled: LeveledScan, sweeps: Array | None = None) -> Boxes:
        """Boxes in the scan's frame, including those below `thresholds`, for the tracker."""
        return self.submit(leveled, sweeps=sweeps)()

    def get_input(self, leveled: LeveledScan) -> Array:
        """The (N, 5) points of one scan as the weights expect them."""
        leveled = leveled.with_heights(self.metadata.heights)
        return convert_to_sweep(leveled) if self.requires_sweeps else leveled.points

    def submit(
        self, leveled: LeveledScan, uploads: Uploads | None = None, sweeps: Array | None = None
    ) -> Callable[[], Boxes]:
        """Start `detect`, asynchronously on a GPU. The returned function waits for the boxes."""
        leveled.require_ground()
        points = self.get_input(leveled) if sweeps is None else sweeps
        get_outputs = self.submit_points(points, self.candidate_threshold, uploads)
        return lambda: self._build_boxes(leveled, get_outputs())

    def _build_boxes(self, leveled: LeveledScan, outputs: list[Array]) -> Boxes:
        voxel_count, *detections = outputs
        if self.requires_sweeps and not voxel_count.item():
            raise InputError("no point is within the 54 m range of these weights")
        rows = np.concatenate([np.empty((0, 11 if self.requires_sweeps else 9)), *detections])
        if self.requires_sweeps:
            boxes = replace(self._parse_rows(rows), velocity=np.pad(rows[:, 7:9], ((0, 0), (0, 1))))
            output_from_scan = get_sweep_from_scan(leveled)
        else:
            height_field = leveled.with_heights(self.metadata.heights).height_field
            rows[:, 2] += interpolate_ground_height(height_field, rows.astype(np.float32))
            boxes, output_from_scan = self._parse_rows(rows), leveled.leveled_from_scan
        boxes = boxes[~_is_ego_box(boxes)]
        if self._second_stage:
            leveled_from_output = leveled.leveled_from_scan @ invert_transform(output_from_scan)
            boxes = self._second_stage(boxes.transformed(leveled_from_output), leveled)
            output_from_scan = leveled.leveled_from_scan
        return boxes.transformed(invert_transform(output_from_scan))

    def _parse_rows(self, rows: Array) -> Boxes:
        center, size, scores, ids = rows[:, :3], rows[:, 3:6], rows[:, -2], rows[:, -1].astype(int)
        covariance = _estimate_covariance(size, scores)
        return Boxes(
            center, size, rows[:, 6], scores, ids, self.metadata.classes, covariance=covariance
        )

    def forward(self, points: Tensor, threshold: Tensor, ops: Backend) -> list[Tensor]:
        """The (1,) voxel count, then each task's rows of box, optional velocity, score, class."""
        selected = self.metadata.input.select_points(points, ops)
        if not len(selected):
            return [points.new_zeros(1)]
        voxels = self.metadata.input(selected, ops)
        cells, tasks = self.model(voxels.features, voxels.sites)
        centers = box_coding.compute_cell_centers(cells, voxels, self._cell_size)
        voxel_count = points.new_zeros(1) + ops.get_row_count(voxels.features)
        if self.requires_sweeps:
            corners = centers - self._cell_size / 2
            return [
                voxel_count,
                *center_head.decode_detections(tasks, corners, self._cell_size, threshold, ops),
            ]
        return [voxel_count, box_coding.decode_by_voting(tasks[0], centers, threshold, ops)]


def _is_ego_box(boxes: Boxes) -> Array:
    """(N,) mask of the leveled `boxes` whose footprint contains the sensor: the robot's body."""
    offsets = np.einsum("ni,nij->nj", boxes.center[:, :2], boxes.rotation[:, :2, :2])
    return np.asarray((np.abs(offsets) < boxes.size[:, :2] / 2 + _EGO_BOX_MARGIN).all(axis=1))


def _estimate_covariance(size: Array, scores: Array) -> Array:
    """(N, 6, 6) heuristic: position error grows with length and falls with the score.

    Short boxes are nearly square, so their yaw is poorly defined.
    """
    std_scale = 1 + 4 * (1 - scores)
    xy_std, z_std = (0.04 + 0.015 * size[:, 0]) * std_scale, 0.06 * std_scale
    tilt_std, yaw_std = np.full(len(size), 0.03), 0.025 * std_scale + 0.6 * np.exp(-size[:, 0])
    stds = np.column_stack([xy_std, xy_std, z_std, tilt_std, tilt_std, yaw_std])
    return np.asarray(stds[:, None] ** 2 * np.eye(6))
