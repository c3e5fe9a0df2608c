"""Offline self-training: trained networks fill in the labels and boxes that a scan lacks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import MOVABLE_CLASSES, POINT_CLASS_BY_BOX_CLASS
from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.segmenter import Segmenter
from pt3_perception.single_object.object_extraction import (
    is_object_point,
    transform_boxes_to_leveled,
)
from pt3_perception.terrain.leveling import Heights, LeveledScan
from pt3_perception.training.data.samples import (
    Sample,
    annotate_scan,
    apply_linear_map,
    is_near_any_box,
    level_scan,
    to_bitmask,
)


@dataclass(frozen=True)
class _Acceptance:
    view_count: int = 6
    """Rotated, mirrored and scaled copies over which class probabilities are averaged."""
    temperature_factor: float = 0.83
    """On the teacher's calibrated temperature: a mean over views is underconfident."""
    coverage: float = 0.93
    """A point's label is the fewest classes whose probabilities sum to this."""
    excluded_weight: float = 0.05
    """The factor on the probability of a class that the boxes rule out."""
    min_box_score: float = 0.7
    min_agreement: float = 0.7
    """The fraction of a box's points whose label must be the box's class."""


_ACCEPTANCE = _Acceptance()


@dataclass(frozen=True)
class Teachers:
    """Reads a training scan and adds pseudo-labels and boxes. Either weights may be None."""

    classes: tuple[str, ...]
    label_weights: str | None = None
    box_weights: str | None = None
    device: str = "cpu"
    heights: Heights = "surface"
    """Those that the student takes. Each teacher gets its own."""

    def __reduce__(self) -> tuple[type[Teachers], tuple[object, ...]]:
        """A worker process loads its own networks, on the CPU."""
        return Teachers, (self.classes, self.label_weights, self.box_weights, "cpu", self.heights)

    @cached_property
    def segmenter(self) -> Segmenter | None:
        if not self.label_weights:
            return None
        segmenter = Segmenter.load(self.label_weights, device=self.device)
        if segmenter.metadata.classes != self.classes:
            raise InputError(f"the label teacher's classes must be {', '.join(self.classes)}")
        return segmenter

    @cached_property
    def detector(self) -> Detector | None:
        if not self.box_weights:
            return None
        return Detector.load(self.box_weights, device=self.device, second_stage="off")

    def label_scan(self, entry: DatasetSample, leveled: LeveledScan) -> Sample:
        sample = annotate_scan(entry, leveled.with_heights(self.heights), self.classes)
        if self.segmenter and entry.labels is None:
            sample.class_bitmask[:] = self._predict_labels(self.segmenter, sample, leveled)
        return sample

    def read_sample(self, entry: DatasetSample) -> Sample:
        leveled = level_scan(entry)
        sample = self.label_scan(entry, leveled)
        if self.detector and sample.unboxed.any():
            sample = self._add_boxes(self.detector, sample, leveled)
        return sample

    def _predict_labels(self, segmenter: Segmenter, sample: Sample, leveled: LeveledScan) -> Array:
        """Return (N,) class bitmasks. A point in an annotated box keeps that box's class."""
        probabilities = np.zeros((len(sample.points), len(self.classes)), np.float32)
        temperature = segmenter.metadata.temperature * _ACCEPTANCE.temperature_factor
        for view in range(_ACCEPTANCE.view_count):
            points = leveled.points.copy()
            scale = np.diag([1, (-1) ** view, 1]) * (0.95 + 0.1 * view / _ACCEPTANCE.view_count)
            apply_linear_map(
                points, (make_yaw_transform(view * 2.4)[:3, :3] @ scale).astype(np.float32)
            )
            with segmenter.inference_context():
                logits, rows = segmenter.compute_logits(replace(leveled, points=points))
                scaled = logits.float() / temperature
                probabilities += scaled.softmax(dim=1)[rows].cpu().numpy()
        known = sample.class_bitmask.astype(np.int64)
        is_excluded = known[:, None] >> np.arange(len(self.classes)) & 1 == 0
        probabilities[is_excluded & (known[:, None] > 0)] *= _ACCEPTANCE.excluded_weight
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        order = np.argsort(-probabilities, axis=1)
        ranked = np.take_along_axis(probabilities, order, axis=1)
        is_needed = ranked.cumsum(axis=1) - ranked < _ACCEPTANCE.coverage
        is_exact = (known > 0) & (known & (known - 1) == 0)
        return np.where(is_exact, known, (is_needed * (1 << order)).sum(axis=1))

    def _add_boxes(self, detector: Detector, sample: Sample, leveled: LeveledScan) -> Sample:
        """Add the confident detections that the point labels agree with."""
        detections, leveled = detector.detect(leveled), leveled.with_heights(self.heights)
        detections = detections[detections.score > _ACCEPTANCE.min_box_score]
        boxes, names, unboxed = list(sample.boxes), list(sample.box_names), sample.unboxed.copy()
        is_free = ~is_near_any_box(sample)
        for box, name in zip(
            transform_boxes_to_leveled(detections.values, leveled), detections.names, strict=True
        ):
            is_inside = is_object_point(sample.points, box)
            bitmask = to_bitmask(
                self.classes, POINT_CLASS_BY_BOX_CLASS.get(name, MOVABLE_CLASSES[0])
            )
            agrees = is_inside & (sample.class_bitmask == bitmask) & unboxed & is_free
            if agrees.sum() > _ACCEPTANCE.min_agreement * is_inside.sum() + 3:
                boxes.append(box)
                names.append(name)
                unboxed &= ~is_inside
        all_boxes = np.reshape(boxes, (-1, 7)).astype(np.float32)
        return replace(sample, boxes=all_boxes, box_names=names, unboxed=unboxed)
