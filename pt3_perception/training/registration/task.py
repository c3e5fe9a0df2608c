"""The model and the `Task` of the registrar."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.models.flat.network import COMPACT
from pt3_perception.models.weights.metadata import RegistrarMetadata
from pt3_perception.training.initialization import initialize_model
from pt3_perception.training.recipe import Recipe
from pt3_perception.training.registration.dataset import RegistrationDataset
from pt3_perception.training.registration.loss import compute_registration_losses
from pt3_perception.training.task import Task


def _get_matching_overrides(metadata: RegistrarMetadata) -> dict[str, object]:
    """Weights of release 0.1 have other match scores than the loss trains, and no matchability."""
    names = "anchors", "scores", "max_superpoints"
    return {"config": replace(metadata.config, **{name: getattr(COMPACT, name) for name in names})}


def prepare_registrar(entries: list[DatasetSample], recipe: Recipe) -> tuple[Task, nn.Module]:
    config = replace(COMPACT, cross_attention=recipe.cross_attention or "geometric")
    metadata, model = initialize_model(
        RegistrarMetadata, RegistrarMetadata(config=config), recipe, _get_matching_overrides
    )
    dataset = RegistrationDataset(metadata.config, entries)
    return Task(
        metadata, dataset, compute_registration_losses, len(entries), is_batched=True
    ), model
