"""Training PCT on classes, parts or normals. A sample is many objects, for its batch norms."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import BACKGROUND
from pt3_perception.core.errors import InputError
from pt3_perception.io.datasets.objects import ObjectGeometry, ObjectSample
from pt3_perception.models.pct import network as pct
from pt3_perception.models.pct.metadata import (
    ClassifierMetadata,
    NormalsMetadata,
    ObjectMetadata,
    PartsMetadata,
)
from pt3_perception.ops.reference import Backend
from pt3_perception.ops.sampling import sample_farthest_points
from pt3_perception.training.augmentation.transforms import is_on_kept_beam
from pt3_perception.training.data.scan_sampler import WeightedChoice
from pt3_perception.training.data.validation import read_usable
from pt3_perception.training.task import Arrays, Batch, retry_draw

_log = logging.getLogger(__name__)
_OBJECTS_PER_SAMPLE = 32
_MAX_CACHED_OBJECTS = 60_000
_CLASSIFIER_CONFIG = pct.PCTConfig(1, 32, ((48, 64), (24, 96)), 8, 256, (128, 64), 0.1)
_PER_POINT_CONFIG = pct.PCTConfig(1, 32, ((192, 64),), 8, 128, (128, 64), 0.0, per_point=True)
_MIN_VISIBLE_POINTS = 12
_BACKGROUND_WEIGHT = 2.0  # background is far more varied than any class


def create_classifier_metadata(
    samples: list[ObjectSample], *, is_paper: bool
) -> ClassifierMetadata:
    classes = tuple(sorted({sample.class_name for sample in samples}))
    if len(classes) < 2:
        raise InputError(f"a classifier requires at least 2 classes, got only {classes[0]}")
    config = replace(pct.PCTConfig() if is_paper else _CLASSIFIER_CONFIG, outputs=len(classes))
    frame = pct.ObjectFrame() if is_paper else pct.ObjectFrame(96, "metres")
    return ClassifierMetadata(config=config, input=frame, classes=classes)


def create_parts_metadata(
    samples: list[ObjectSample], names: list[str], *, is_paper: bool
) -> PartsMetadata:
    parts_by_category: dict[str, set[int]] = defaultdict(set)
    for sample, parts in read_usable(samples, lambda item: item.read().parts):
        if parts is None or parts.min() < 0:
            raise InputError(
                "parts require ShapeNet-Part's layout, which `pt3 simulate --objects` writes"
            )
        parts_by_category[sample.class_name].update(parts.tolist())
    part_count = 1 + max(map(max, parts_by_category.values()))
    config = replace(
        pct.PAPER_PARTS if is_paper else _PER_POINT_CONFIG,
        outputs=part_count,
        categories=len(parts_by_category),
    )
    return PartsMetadata(
        config=config,
        input=pct.ObjectFrame(2048) if is_paper else pct.ObjectFrame(192, "metres"),
        classes=(*names, *map(str, range(len(names), part_count)))[:part_count],
        categories={
            name: tuple(sorted(parts_by_category[name])) for name in sorted(parts_by_category)
        },
    )


def create_normals_metadata(*, is_paper: bool) -> NormalsMetadata:
    config = replace(pct.PAPER_PARTS if is_paper else _PER_POINT_CONFIG, outputs=3, categories=0)
    return NormalsMetadata(
        config=config, input=pct.ObjectFrame() if is_paper else pct.ObjectFrame(192, "metres")
    )


class ObjectDataset:
    """A sample is `xyz` (objects, points, 3), its `target`, and for parts the `category_ids`."""

    def __init__(self, metadata: ObjectMetadata, samples: list[ObjectSample]) -> None:
        self.metadata, self._samples, self._geometries = (
            metadata,
            samples,
            dict[int, ObjectGeometry](),
        )
        self._is_paper = metadata.input.fit == "unit sphere"
        self.epoch_size = len(samples) / _OBJECTS_PER_SAMPLE
        self._names = [sample.class_name for sample in samples]
        _, class_ids, counts = np.unique(self._names, return_inverse=True, return_counts=True)
        # The paper samples objects uniformly; the compact recipe oversamples rare classes.
        weights = counts[class_ids] ** (0.0 if self._is_paper else -0.8)
        weights[np.equal(self._names, BACKGROUND)] *= _BACKGROUND_WEIGHT
        self._choice, self._unusable = WeightedChoice(weights), set[int]()

    def _try_load(self, index: int) -> tuple[ObjectGeometry, str] | None:
        """The geometry and the class name, or None for an unusable object."""
        if index in self._unusable:
            return None
        try:
            geometry = self._geometries.get(index) or self._samples[index].read().as_points()
        except InputError as error:
            self._unusable.add(index)
            _log.warning("skipped %s (%d so far)", error, len(self._unusable))
            return None
        if len(self._geometries) < _MAX_CACHED_OBJECTS:
            self._geometries[index] = geometry
        return geometry, self._names[index]

    def _augment_object(
        self, geometry: ObjectGeometry, name: str, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Return the input points, their rows in `geometry`, and the 3x3 transform of normals."""
        frame, rows = self.metadata.input, np.arange(len(geometry.xyz))
        if isinstance(self.metadata, ClassifierMetadata) and not self._is_paper:
            rows = _draw_visible_rows(geometry.xyz, rng)
        if self.metadata.config.per_point:
            rows = np.resize(rng.permutation(rows), frame.points)
        elif len(rows) > 4 * frame.points:
            rows = rng.choice(rows, 4 * frame.points, replace=False)
        if self._is_paper:
            xyz, rotation = frame(geometry.xyz[rows])
            stretch = rng.uniform(2 / 3, 1.5, 3)
            xyz = xyz * stretch + rng.uniform(-0.2, 0.2, 3)
            order = sample_farthest_points(xyz, frame.points)
            if not self.metadata.config.per_point:
                order[rng.random(len(order)) < rng.uniform(0, 0.875)] = order[0]
            return xyz[order], rows[order], rotation / stretch
        stretch = (
            rng.uniform(0.92, 1.1)
            * rng.uniform(0.95, 1.05, 3)
            * np.array([1, rng.choice([-1, 1]), 1])
        )
        stretch *= rng.uniform(0.8, 1.25, 3) if name == BACKGROUND else 1
        noise = rng.normal(0, rng.uniform(0, 0.015), (len(rows), 3))
        xyz, rotation = frame(
            geometry.xyz[rows] * stretch + noise * (not self.metadata.config.per_point)
        )
        order = sample_farthest_points(xyz, frame.points)
        return xyz[order], rows[order], rotation / stretch[:, None]

    def draw_sample(self, rng: np.random.Generator) -> Arrays:
        objects = [
            retry_draw(lambda: self._try_load(self._choice.draw_index(rng)), "a usable object")
            for _ in range(_OBJECTS_PER_SAMPLE)
        ]
        geometries, names = zip(*objects, strict=True)
        clouds, rows, normal_transforms = zip(
            *(self._augment_object(*pair, rng) for pair in objects),
            strict=True,
        )
        xyz, metadata = np.array(clouds, np.float32), self.metadata
        if isinstance(metadata, ClassifierMetadata):
            return {"xyz": xyz, "target": np.array(list(map(metadata.classes.index, names)))}
        if isinstance(metadata, PartsMetadata):
            category_ids = np.array(list(map(list(metadata.categories).index, names)))
            parts = [
                np.asarray(geometry.parts)[point_rows]
                for geometry, point_rows in zip(geometries, rows, strict=True)
            ]
            return {"xyz": xyz, "target": np.array(parts), "category_ids": category_ids}
        if any(geometry.normals is None for geometry in geometries):
            raise InputError("normals require meshes, ModelNet40, or `pt3 simulate --objects`")
        normals = [
            np.asarray(geometry.normals)[point_rows] @ matrix
            for geometry, point_rows, matrix in zip(
                geometries, rows, normal_transforms, strict=True
            )
        ]
        return {"xyz": xyz, "target": np.array(normals, np.float32)}


@dataclass(frozen=True)
class ObjectLoss:
    metadata: ObjectMetadata
    ops: Backend

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        xyz, target = batch["xyz"], batch["target"]
        if isinstance(self.metadata, ClassifierMetadata):
            smoothing = 0.2 if self.metadata.input.fit == "unit sphere" else 0.02
            logits = model(xyz, self.ops).float()
            return {"entropy": functional.cross_entropy(logits, target, label_smoothing=smoothing)}
        if isinstance(self.metadata, PartsMetadata):
            logits = model(xyz, self.ops, batch["category_ids"]).float().flatten(0, 1)
            return {"entropy": functional.cross_entropy(logits, target.flatten())}
        cosine = functional.cosine_similarity(model(xyz, self.ops).float(), target, dim=2)
        return {"sine": (1.001 - cosine**2).sqrt().mean(), "_distance": 1 - cosine.abs().mean()}


def _draw_visible_rows(xyz: Array, rng: np.random.Generator) -> Array:
    """Return the rows left by a random ground cut, beam thinning, dropout and occlusion."""
    x, y, z = xyz.T
    masks = [z > z.min() + rng.uniform(-0.15, 0.25)]
    if rng.random() < 0.35:
        step = rng.integers(2, 5)
        masks.append(is_on_kept_beam(x, y, z, step, rng))
    if rng.random() < 0.3:
        masks.append(rng.random(len(xyz)) < rng.uniform(0.3, 1))
    if rng.random() < 0.15:
        projection = xyz[:, :2] @ rng.normal(size=2)
        masks.append(projection < projection.max() - np.ptp(projection) * rng.uniform(0, 0.35))
    is_kept = np.ones(len(xyz), bool)
    for mask in masks:
        is_kept = is_kept & mask if (is_kept & mask).sum() >= _MIN_VISIBLE_POINTS else is_kept
    return np.flatnonzero(is_kept)
