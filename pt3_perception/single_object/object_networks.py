"""The Point Cloud Transformer on single objects: classification, parts and normals."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import UNLABELED
from pt3_perception.core.scan import MAX_POINTS, Scan
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.networks import ModelSettings
from pt3_perception.models.inference import Network
from pt3_perception.models.pct.metadata import (
    ClassifierMetadata,
    NormalsMetadata,
    ObjectMetadata,
    PartsMetadata,
)
from pt3_perception.ops.sampling import sample_farthest_points

MIN_POINTS = 5
_MIN_EXTENT, _MAX_EXTENT = 0.05, 40.0  # m
_POINTS_PER_BATCH = 16_384
_OVERSAMPLING = 8  # times the network's point count: farthest-point sampling needs no more
MetadataT = TypeVar("MetadataT", bound=ObjectMetadata)


class Classification(NamedTuple):
    name: str
    score: float


class Parts(NamedTuple):
    """One part per input row. Invalid rows have id 255 and confidence 0."""

    ids: Array
    confidence: Array
    class_names: tuple[str, ...]


class _ObjectNetwork(Network[MetadataT]):
    def _validate_points(self, xyz: npt.ArrayLike) -> tuple[Array, Array]:
        """The finite points of the (N, 3) `xyz` as float64, and their (N,) mask."""
        points = Scan(xyz).xyz
        if len(points) > MAX_POINTS:
            raise InputError(f"the object has {len(points):,} points; the limit is {MAX_POINTS:,}")
        is_valid = np.asarray(np.isfinite(points).all(axis=1))
        if is_valid.sum() < MIN_POINTS:
            raise InputError(f"the object has {is_valid.sum()} valid points (minimum {MIN_POINTS})")
        extent = np.ptp(points[is_valid], axis=0).max()
        if self.metadata.input.fit == "metres" and not _MIN_EXTENT < extent < _MAX_EXTENT:
            raise InputError(
                f"the points span {extent:.3g} (expected {_MIN_EXTENT:g} to {_MAX_EXTENT:g}): "
                "they must be one object, in meters"
            )
        return points[is_valid].astype(float), is_valid

    def _run_batches(self, clouds: Sequence[Array], category: int | None = None) -> Array:
        """The network's outputs for normalized `clouds` of equal size."""
        batches = torch.from_numpy(np.array(clouds)).split(_POINTS_PER_BATCH // len(clouds[0]) + 1)
        outputs = []
        with self.inference_context():
            for xyz in (batch.to(self.device) for batch in batches):
                ids = None if category is None else xyz.new_full((len(xyz),), category).long()
                outputs.append(self.model(xyz, self.backend, ids))
            return torch.cat(outputs).cpu().numpy()

    def _predict_per_point(self, xyz: Array, category: int | None = None) -> tuple[Array, Array]:
        """(N, channels) outputs, and the 3x3 rotation from the network's frame to that of `xyz`.

        Attention is quadratic in the point count, so `xyz` is split into random sparse subsets.
        """
        normalized, rotation = self.metadata.input(xyz)
        subset_size = self.metadata.input.points
        order = np.lexsort(xyz.T)[np.random.default_rng(0).permutation(len(xyz))]
        subsets = np.resize(order, (-(-len(xyz) // subset_size), subset_size))
        subset_outputs = self._run_batches(list(normalized[subsets]), category)
        outputs = np.empty((len(xyz), subset_outputs.shape[2]), np.float32)
        outputs[subsets] = subset_outputs
        return outputs, rotation


def _softmax(logits: Array) -> Array:
    return torch.from_numpy(logits).softmax(dim=1).numpy()


class Classifier(_ObjectNetwork[ClassifierMetadata]):
    """Classifies one object's (N, 3) points: in meters with z up, at any position and yaw."""

    @classmethod
    def load(cls, weights: str | Path = "default", **settings: object) -> Classifier:
        values = {"weights": weights, **settings}
        return cls(parse_settings(ModelSettings, values), ClassifierMetadata)

    def __call__(self, xyz: npt.ArrayLike) -> Classification:
        (probabilities,) = self.predict_probabilities([self._validate_points(xyz)[0]])
        name = self.metadata.classes[probabilities.argmax()]
        return Classification(name, float(probabilities.max()))

    def predict_probabilities(self, objects: Sequence[Array]) -> Array:
        """(objects, classes) probabilities, for (N, 3) clouds of finite points."""
        normalizer, class_count, clouds = self.metadata.input, len(self.metadata.classes), []
        for xyz in objects:
            normalized, _ = normalizer(xyz[:: len(xyz) // (_OVERSAMPLING * normalizer.points) + 1])
            clouds.append(normalized[sample_farthest_points(normalized, normalizer.points)])
            if normalizer.fit == "metres":  # test-time augmentation: mirroring keeps the class
                clouds.append(clouds[-1] * np.array([1, -1, 1], np.float32))
        if not clouds:
            return np.empty((0, class_count))
        probabilities = _softmax(self._run_batches(clouds)).reshape(len(objects), -1, class_count)
        return np.asarray(probabilities.mean(axis=1))


class PartSegmenter(_ObjectNetwork[PartsMetadata]):
    """Assigns a part to each of one object's (N, 3) points, given the object's category."""

    @classmethod
    def load(cls, weights: str | Path = "default", **settings: object) -> PartSegmenter:
        return cls(parse_settings(ModelSettings, {"weights": weights, **settings}), PartsMetadata)

    def __call__(self, xyz: npt.ArrayLike, category: str) -> Parts:
        categories = self.metadata.categories
        if category not in categories:
            raise InputError(f"category must be one of {', '.join(categories)}, got {category}")
        (points, is_valid), part_ids = self._validate_points(xyz), np.array(categories[category])
        logits, _ = self._predict_per_point(points, list(categories).index(category))
        probabilities = _softmax(logits[:, part_ids])
        ids, confidence = np.full(len(is_valid), UNLABELED, np.uint8), np.zeros(len(is_valid), "f4")
        ids[is_valid] = part_ids[probabilities.argmax(axis=1)]
        confidence[is_valid] = probabilities.max(axis=1)
        return Parts(ids, confidence, self.metadata.classes)


class NormalEstimator(_ObjectNetwork[NormalsMetadata]):
    """(N, 3) unit normals of one object, oriented toward `origin`. Invalid rows get NaN."""

    @classmethod
    def load(cls, weights: str | Path = "default", **settings: object) -> NormalEstimator:
        return cls(parse_settings(ModelSettings, {"weights": weights, **settings}), NormalsMetadata)

    def __call__(self, xyz: npt.ArrayLike, origin: npt.ArrayLike = (0, 0, 0)) -> Array:
        points, is_valid = self._validate_points(xyz)
        vectors, rotation = self._predict_per_point(points)
        vectors = vectors @ rotation.T
        faces_away = (vectors * (points - np.asarray(origin, float))).sum(axis=1, keepdims=True) > 0
        vectors = np.where(faces_away, -vectors, vectors)
        normals = np.full((len(is_valid), 3), np.nan, np.float32)
        normals[is_valid] = vectors / np.linalg.norm(vectors, axis=1)[:, None]
        return normals
