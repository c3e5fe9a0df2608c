"""Builds the model and the `Task` of each single-object network."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import nn

from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.core.errors import InputError
from pt3_perception.io.datasets.index import DatasetSample, ObjectCrop
from pt3_perception.io.datasets.objects import ObjectSample
from pt3_perception.models.octree_transformer import network as octree
from pt3_perception.models.octree_transformer.metadata import ShapesMetadata
from pt3_perception.models.pct.metadata import ObjectMetadata
from pt3_perception.single_object.shape_model import voxelize_geometry
from pt3_perception.training.data.teachers import Teachers
from pt3_perception.training.data.validation import read_usable
from pt3_perception.training.initialization import initialize_object_model
from pt3_perception.training.objects import extraction, pct, shapes
from pt3_perception.training.recipe import Recipe
from pt3_perception.training.task import Task
from pt3_perception.training.tasks import choose_training_backend


def prepare_object_task(
    network: str,
    samples: list[ObjectSample],
    part_names: list[str],
    scans: tuple[list[DatasetSample], list[ObjectCrop]],
    recipe: Recipe,
    device: torch.device,
) -> tuple[Task, nn.Module]:
    """`samples` are stored objects. The classifier and `shapes` also extract some from `scans`."""
    recipe.validate_for_network(network)
    torch.manual_seed(recipe.seed)
    rng, is_paper = np.random.default_rng(recipe.seed), recipe.size == "paper"
    if network == "shapes":
        config = octree.OctreeConfig() if is_paper else octree.COMPACT
        resolution = config.resolution
        voxelized = read_usable(samples, lambda item: voxelize_geometry(item.read(), resolution))
        complete_shapes = ((sample.class_name, shape) for sample, shape in voxelized)
        bank = shapes.ShapeBank(
            chain(complete_shapes, extraction.extract_scanned_shapes(*scans, resolution, rng))
        )
        classes = tuple(sorted(bank.sizes))
        config = replace(config, classes=len(classes))
        sizes = tuple(float(np.median(bank.sizes[name])) for name in classes)
        new_metadata = ShapesMetadata(config=config, classes=classes, sizes=sizes)
        shapes_metadata, model = initialize_object_model(
            new_metadata, recipe, ("classes", "sizes"), ("classes",)
        )
        grids = shapes.ShapeDataset(shapes_metadata, bank)
        task = Task(shapes_metadata, grids, shapes.compute_shape_losses, grids.epoch_size)
        return task, model.to(device)

    metadata: ObjectMetadata
    if network == "classifier":
        teachers = Teachers(POINT_CLASSES, recipe.label_teacher, recipe.box_teacher, str(device))
        samples = samples + extraction.extract_objects(*scans, teachers, rng)
    if not samples:
        raise InputError(f"the training data has no objects for `pt3 train {network}`")
    if network == "classifier":
        metadata = pct.create_classifier_metadata(samples, is_paper=is_paper)
    elif network == "parts":
        metadata = pct.create_parts_metadata(samples, part_names, is_paper=is_paper)
    else:
        metadata = pct.create_normals_metadata(is_paper=is_paper)
    metadata, model = initialize_object_model(
        metadata, recipe, ("classes", "categories"), ("outputs", "categories")
    )
    dataset = pct.ObjectDataset(metadata, samples)
    loss = pct.ObjectLoss(metadata, choose_training_backend(recipe, device))
    return Task(metadata, dataset, loss, dataset.epoch_size), model.to(device)
