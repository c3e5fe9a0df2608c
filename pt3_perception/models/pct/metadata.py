"""Metadata of PCT's weights, for each of its three tasks."""

from __future__ import annotations

from typing import Literal

from pt3_perception.models.pct.network import PCT, ObjectFrame, PCTConfig
from pt3_perception.models.weights.metadata import ModelMetadata


class ObjectMetadata(ModelMetadata):
    config: PCTConfig
    input: ObjectFrame

    def build_model(self) -> PCT:
        return PCT(self.config)


class ClassifierMetadata(ObjectMetadata):
    role = "classifier"
    architecture: Literal["pct"] = "pct"
    classes: tuple[str, ...]


class PartsMetadata(ObjectMetadata):
    role = "parts"
    architecture: Literal["pct-parts"] = "pct-parts"
    classes: tuple[str, ...]
    """Part names."""
    categories: dict[str, tuple[int, ...]]
    """By object category, the indices of its parts in `classes`."""


class NormalsMetadata(ObjectMetadata):
    role = "normals"
    architecture: Literal["pct-normals"] = "pct-normals"
