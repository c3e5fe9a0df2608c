"""The detector's second stage: the classifier rescores and relabels each box from its points."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import BACKGROUND
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import Boxes
from pt3_perception.core.settings.networks import DetectorSettings
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.single_object.object_extraction import is_object_point
from pt3_perception.single_object.object_networks import Classifier
from pt3_perception.terrain.ground import interpolate_ground_height
from pt3_perception.terrain.leveling import LeveledScan


@dataclass(frozen=True)
class _RescoringConfig:
    box_margin: float = 0.1
    """Margin (m) around a box within which its points are taken."""
    min_point_count: int = 10
    """A box with fewer points is left unchanged."""
    logit_weight: float = 0.5
    """Weight of the classifier's log-odds; the detector's have weight 1."""
    relabel_probability: float = 0.9
    """Probability above which the classifier's class replaces the detector's."""


_CONFIG = _RescoringConfig()


class SecondStage:
    """Loads the classifier `settings.second_stage`, which must know all of `classes`."""

    def __init__(self, settings: DetectorSettings, classes: tuple[str, ...]) -> None:
        device_settings = settings.model_dump(include={"device", "backend", "precision"})
        self._classifier = Classifier.load(settings.second_stage, **device_settings)
        classifier_classes = self._classifier.metadata.classes
        if not {*classes, BACKGROUND} <= set(classifier_classes):
            raise InputError(
                f"second_stage requires the classes {', '.join(classes)} and {BACKGROUND}; "
                f"{settings.second_stage} has {', '.join(classifier_classes)}"
            )
        self._class_indices = list(map(classifier_classes.index, classes))

    def _classify_boxes(self, boxes: Boxes, leveled: LeveledScan) -> tuple[Array, Array]:
        """The (M,) indices of the boxes with enough points, and (M, classes) probabilities."""
        leveled = leveled.with_heights(self._classifier.metadata.heights)
        values = boxes.values.astype(np.float32)
        values[:, 2] -= interpolate_ground_height(leveled.height_field, values)
        points = leveled.points[leveled.points[:, HEIGHT_COLUMN] > 0.1]
        clouds = [points[is_object_point(points, box, _CONFIG.box_margin), :3] for box in values]
        indices = np.flatnonzero([len(xyz) >= _CONFIG.min_point_count for xyz in clouds])
        probabilities = self._classifier.predict_probabilities([clouds[i] for i in indices])
        return indices, probabilities[:, self._class_indices]

    def __call__(self, boxes: Boxes, leveled: LeveledScan) -> Boxes:
        """`boxes` are in the frame of `leveled.points`."""
        indices, probabilities = self._classify_boxes(boxes, leveled)
        ids, scores = boxes.ids.copy(), boxes.score.copy()
        is_confident = probabilities.max(axis=1) > _CONFIG.relabel_probability
        ids[indices] = np.where(is_confident, probabilities.argmax(axis=1), ids[indices])
        selected = probabilities[np.arange(len(indices)), ids[indices]].clip(0.01, 0.99)
        scores[indices] = expit(logit(scores[indices]) + _CONFIG.logit_weight * logit(selected))
        return replace(boxes, ids=ids, score=scores)
