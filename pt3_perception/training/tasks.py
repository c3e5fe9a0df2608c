"""Builds the model and the `Task` of the segmenter, the detector and the registrar."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.io.datasets.index import DatasetSample, ObjectCrop
from pt3_perception.models.inputs.voxelizer import Voxelizer
from pt3_perception.models.layers.sparse import fold_model
from pt3_perception.models.rangevit.metadata import RangeViTMetadata
from pt3_perception.models.weights.file import load_weights
from pt3_perception.models.weights.metadata import (
    DetectorMetadata,
    SegmenterMetadata,
)
from pt3_perception.ops.backend_selection import choose_backend
from pt3_perception.ops.reference import Backend
from pt3_perception.perception.out_of_distribution import get_out_of_distribution_reason
from pt3_perception.terrain.leveling import Heights
from pt3_perception.training import networks
from pt3_perception.training.data import validation
from pt3_perception.training.data.sample_cache import CacheOptions, SampleCache
from pt3_perception.training.data.teachers import Teachers
from pt3_perception.training.detection.dataset import DetectionDataset
from pt3_perception.training.detection.loss import DetectionLoss
from pt3_perception.training.detection.paper import PaperDetectionDataset, PaperDetectionLoss
from pt3_perception.training.initialization import initialize_model
from pt3_perception.training.recipe import Recipe
from pt3_perception.training.registration.task import prepare_registrar
from pt3_perception.training.segmentation.dataset import SegmentationDataset
from pt3_perception.training.segmentation.loss import SegmentationLoss
from pt3_perception.training.segmentation.paper import (
    PaperSegmentationDataset,
    PaperSegmentationLoss,
)
from pt3_perception.training.segmentation.rangevit import (
    RangeDataset,
    RangeLoss,
    create_rangevit_metadata,
)
from pt3_perception.training.task import Task

MetadataT = TypeVar("MetadataT", SegmenterMetadata, DetectorMetadata)
_MAX_INSPECTED_SCANS = 200
_MAX_INDOOR_FRACTION = 0.1


def prepare_task(
    network: str,
    entries: list[DatasetSample],
    crops: list[ObjectCrop],
    recipe: Recipe,
    device: torch.device,
    cache_directory: Path,
) -> tuple[Task, nn.Module]:
    """`cache_directory` stores the leveled scans, and must exist while the task is used."""
    recipe.validate_for_network(network)
    torch.manual_seed(recipe.seed)
    options = CacheOptions(cache_directory, recipe.count_workers(device.type))
    if network == "registrar":
        task, model = prepare_registrar(entries, recipe)
    else:
        prepare = _prepare_segmenter if network == "segmenter" else _prepare_detector
        task, model = prepare(entries, crops, recipe, device, options)
    return task, model.to(device)


def choose_training_backend(recipe: Recipe, device: torch.device) -> Backend:
    """The CPU's kernels take float32 only."""
    needs_reference = recipe.mixed_precision and device.type == "cpu"
    return choose_backend("torch" if needs_reference else "auto", device)


def _prepare_segmenter(
    entries: list[DatasetSample],
    crops: list[ObjectCrop],
    recipe: Recipe,
    device: torch.device,
    options: CacheOptions,
) -> tuple[Task, nn.Module]:
    is_rangevit = recipe.architecture == "rangevit"
    new_metadata, encoder_state = (
        create_rangevit_metadata(recipe)
        if is_rangevit
        else (networks.create_segmenter_metadata(recipe), {})
    )
    metadata, model = initialize_model(
        SegmenterMetadata, new_metadata, recipe, partial(_get_class_overrides, recipe=recipe)
    )
    model.load_state_dict(encoder_state, strict=False)
    validation.validate_labels(entries, metadata.classes)
    teacher = _load_teacher(SegmenterMetadata, metadata, recipe, device)
    ops = choose_training_backend(recipe, device)
    if not (recipe.teacher or recipe.label_teacher):
        entries = [entry for entry in entries if entry.labels or entry.boxes is not None]
    cache = SampleCache(
        entries, _load_teachers(metadata.classes, metadata.heights, recipe, device), options
    )
    if not isinstance(metadata, RangeViTMetadata) and not isinstance(metadata.input, Voxelizer):
        sweeps = PaperSegmentationDataset(cache, has_teacher=bool(recipe.label_teacher))
        return Task(metadata, sweeps, PaperSegmentationLoss(metadata, ops), len(entries)), model
    metadata = metadata.model_copy(update={"indoors": metadata.indoors or _has_indoor_scans(cache)})
    dataset = SegmentationDataset(metadata.classes, cache, crops, recipe)
    if isinstance(metadata, RangeViTMetadata):
        return Task(
            metadata, RangeDataset(metadata, dataset), RangeLoss(metadata, ops), len(entries)
        ), model
    assert isinstance(metadata.input, Voxelizer)
    loss = SegmentationLoss(metadata.input, ops, teacher)
    return Task(metadata, dataset, loss, len(entries), is_batched=True), model


def _prepare_detector(
    entries: list[DatasetSample],
    crops: list[ObjectCrop],
    recipe: Recipe,
    device: torch.device,
    options: CacheOptions,
) -> tuple[Task, nn.Module]:
    new_metadata = networks.create_detector_metadata(recipe)
    metadata, model = initialize_model(
        DetectorMetadata, new_metadata, recipe, partial(_get_class_overrides, recipe=recipe)
    )
    validation.validate_boxes(
        entries, crops if isinstance(metadata.input, Voxelizer) else [], metadata.classes
    )
    teacher = _load_teacher(DetectorMetadata, metadata, recipe, device)
    ops = choose_training_backend(recipe, device)
    if not isinstance(metadata.input, Voxelizer):
        frames = PaperDetectionDataset(metadata.classes, entries)
        return Task(metadata, frames, PaperDetectionLoss(metadata, ops), len(entries)), model
    cache = SampleCache(
        entries, _load_teachers(POINT_CLASSES, metadata.heights, recipe, device), options
    )
    dataset = DetectionDataset(metadata.classes, metadata.input, cache, crops, recipe)
    loss = DetectionLoss(metadata.input, ops, teacher)
    return Task(metadata, dataset, loss, len(entries), is_batched=True), model


def _load_teachers(
    classes: tuple[str, ...], heights: Heights, recipe: Recipe, device: torch.device
) -> Teachers:
    """Load the offline teachers now, so that bad weights are not reported as unusable scans."""
    teachers = Teachers(classes, recipe.label_teacher, recipe.box_teacher, str(device), heights)
    _ = teachers.segmenter, teachers.detector
    return teachers


def _load_teacher(
    metadata_class: type[MetadataT], student: MetadataT, recipe: Recipe, device: torch.device
) -> nn.Module | None:
    """Load the network to distill, which must predict the student's classes on its sites."""
    if not recipe.teacher:
        return None
    if not isinstance(student.input, Voxelizer):
        raise InputError("--teacher is for a compact or large network on voxels")
    metadata, model = load_weights(recipe.teacher, metadata_class)
    for name, expected in _get_interface(student).items():
        if (actual := _get_interface(metadata)[name]) != expected:
            raise InputError(f"--teacher {recipe.teacher} has {name} {actual}, expected {expected}")
    fold_model(model)
    return model.requires_grad_(requires_grad=False).to(device)


def _get_interface(metadata: SegmenterMetadata | DetectorMetadata) -> dict[str, object]:
    interface: dict[str, object] = {"classes": metadata.classes, "input": metadata.input}
    if isinstance(metadata, DetectorMetadata):
        interface["downsampling"] = [stage.opening for stage in metadata.config.stages]
    return interface


def _has_indoor_scans(cache: SampleCache) -> bool:
    indices = [
        index for index in cache.list_cached_indices() if not cache.entries[index].is_simulated
    ]
    indices = indices[:: len(indices) // _MAX_INSPECTED_SCANS + 1]
    indoor_count = sum(
        bool(get_out_of_distribution_reason(cache.load_sample(index).points)) for index in indices
    )
    return indoor_count > _MAX_INDOOR_FRACTION * len(indices)


def _get_class_overrides(metadata: Any, recipe: Recipe) -> dict[str, object]:
    """Return the fields of `metadata` that the recipe's classes change."""
    if recipe.classes:
        return {
            "classes": tuple(recipe.classes),
            "ground": tuple(recipe.ground or (n for n in recipe.classes if n in metadata.ground)),
            "movable": tuple(
                recipe.movable or (n for n in recipe.classes if n in metadata.movable)
            ),
            "label_ids": recipe.label_set,
            "config": replace(metadata.config, classes=len(recipe.classes)),
        }
    if recipe.box_classes and tuple(recipe.box_classes) != metadata.classes:
        tasks = (len(recipe.box_classes),)
        return {
            "classes": tuple(recipe.box_classes),
            "config": replace(metadata.config, tasks=tasks),
        }
    return {}
