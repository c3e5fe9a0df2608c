"""`pt3 eval` on single objects: classification, part segmentation and normals."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import BACKGROUND, BOX_CLASSES, resolve_box_class
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import Scores
from pt3_perception.evaluation.metrics.boxes import MATCHING, is_target
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.io.datasets.objects import ObjectGeometry, ObjectSample
from pt3_perception.single_object.object_extraction import (
    extract_clusters,
    is_object_point,
    transform_boxes_to_leveled,
)
from pt3_perception.single_object.object_networks import (
    MIN_POINTS,
    Classifier,
    NormalEstimator,
    PartSegmenter,
)
from pt3_perception.terrain.leveling import normalize_scan

_PCA_NEIGHBOR_COUNTS = (6, 10, 16, 24, 40, 64)
_BACKGROUND_MARGIN = 0.5  # meters between a box and any point of a background cluster


def extract_objects(samples: Iterable[DatasetSample]) -> Iterator[ObjectSample]:
    """Yield the points of each AP target and, as background, each cluster that touches no box."""
    for sample in samples:
        if sample.boxes is None:
            continue
        leveled = normalize_scan(scan := sample.read_scan()).require_ground()
        points, is_near_box = leveled.points, np.zeros(len(leveled.points), bool)
        for box in sample.boxes:
            (leveled_box,) = transform_boxes_to_leveled(box.values, leveled)
            is_near_box |= is_object_point(points, leveled_box, _BACKGROUND_MARGIN)
            object_xyz = points[is_object_point(points, leveled_box), :3]
            class_name = resolve_box_class(box.name, BOX_CLASSES)
            if (
                class_name in BOX_CLASSES
                and is_target(box.with_point_count(scan.xyz), sample.area)
                and len(object_xyz) >= MIN_POINTS
            ):
                yield ObjectSample(class_name, partial(ObjectGeometry, object_xyz))
        if sample.boxed_classes:  # a cluster with no box may be a road user of another class
            continue
        for indices in extract_clusters(points):
            centroid = scan.xyz[leveled.point_indices[indices]].mean(axis=0)
            if not is_near_box[indices].any() and sample.area.contains(
                centroid, MATCHING.max_range
            ):
                yield ObjectSample(BACKGROUND, partial(ObjectGeometry, points[indices, :3]))


def score_classifier(
    classifier: Classifier, groups: Mapping[str, Iterable[ObjectSample]]
) -> Scores:
    """Accuracies and the confusion matrix over all objects, and accuracies per group if several."""
    confusions = {
        group: Counter(
            (sample.class_name, classifier(sample.read().as_points().xyz).name)
            for sample in samples
        )
        for group, samples in groups.items()
    }
    _require_objects(total_confusion := sum(confusions.values(), Counter[tuple[str, str]]()))
    scores = {"classifier": _compute_accuracies(total_confusion)}
    for (true_class, predicted_class), count in sorted(total_confusion.items()):
        scores.setdefault(f"{true_class} is called", {})[predicted_class] = count
    group_scores = {
        f"classifier: {group}": _compute_accuracies(confusion)
        for group, confusion in confusions.items()
        if confusion
    }
    return scores | (group_scores if len(group_scores) > 1 else {})


def _compute_accuracies(confusion: Counter[tuple[str, str]]) -> dict[str, float]:
    """`confusion` counts objects by (true class, predicted class)."""
    class_counts = Counter(name for name, _ in confusion.elements())
    recalls = [confusion[name, name] / count for name, count in class_counts.items()]
    return {
        "balanced accuracy": 100 * float(np.mean(recalls)),
        "accuracy": 100 * sum(confusion[name, name] for name in class_counts) / confusion.total(),
        "objects": confusion.total(),
    }


def score_parts(segmenter: PartSegmenter, samples: Iterable[ObjectSample]) -> Scores:
    """ShapeNet-Part's instance mIoU, in which a part absent from prediction and truth has IoU 1."""
    category_mious: dict[str, list[float]] = defaultdict(list)
    part_counts: dict[str, Array] = defaultdict(lambda: np.zeros(2))  # intersection, union
    for sample in samples:
        if (geometry := sample.read()).parts is None:
            raise InputError(
                "--of parts needs ShapeNet-Part's layout, as `pt3 simulate --objects` writes"
            )
        parts, ious = segmenter(geometry.xyz, sample.class_name), []
        for part_id in segmenter.metadata.categories[sample.class_name]:
            predicted, expected = parts.ids == part_id, geometry.parts == part_id
            intersection, union = (predicted & expected).sum(), (predicted | expected).sum()
            ious.append(intersection / union if union else 1.0)
            part_counts[parts.class_names[part_id]] += intersection, union
        category_mious[sample.class_name].append(100 * float(np.mean(ious)))
    _require_objects(category_mious)
    all_mious = [miou for mious in category_mious.values() for miou in mious]
    return {
        "parts": {"instance mIoU": float(np.mean(all_mious)), "objects": len(all_mious)},
        "by category": {name: float(np.mean(mious)) for name, mious in category_mious.items()},
        "by part, pooled": {
            name: 100 * intersection / union
            for name, (intersection, union) in part_counts.items()
            if union
        },
    }


def _estimate_pca_normals(xyz: Array, neighbor_count: int) -> Array:
    neighbors = xyz[KDTree(xyz).query(xyz, min(neighbor_count, len(xyz)))[1]]
    offsets = neighbors - neighbors.mean(axis=1, keepdims=True)
    return np.asarray(np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets)[1][:, :, 0])


def score_normals(estimator: NormalEstimator, samples: Iterable[ObjectSample]) -> Scores:
    """Mean unoriented errors of `estimator`, and of PCA with its best neighbor count."""
    errors: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for sample in samples:
        if (geometry := sample.read().as_points()).normals is None:
            raise InputError("--of normals needs meshes, ModelNet40, or `pt3 simulate --objects`")
        estimates = {"normals": estimator(geometry.xyz)} | {
            f"PCA of {count} neighbours": _estimate_pca_normals(geometry.xyz, count)
            for count in _PCA_NEIGHBOR_COUNTS
        }
        for name, normals in estimates.items():
            cosine = np.abs((normals * geometry.normals).sum(axis=1)).clip(max=1)
            errors[name].append((np.degrees(np.arccos(cosine)).mean(), 1 - cosine.mean()))
    _require_objects(errors)
    means = {name: np.mean(rows, axis=0).tolist() for name, rows in errors.items()}
    best_baseline = min((name for name in means if name != "normals"), key=means.__getitem__)
    return {
        name: dict(zip(("error (degrees)", "cosine distance"), means[name], strict=True))
        for name in ("normals", best_baseline)
    }


def _require_objects(results: Sized) -> None:
    if not results:
        raise InputError("the data has no objects to score")
