"""Metadata of the Octree Transformer's weights."""

from __future__ import annotations

from typing import Literal

from pt3_perception.models.octree_transformer.network import OctreeConfig, OctreeTransformer
from pt3_perception.models.weights.metadata import ModelMetadata


class ShapesMetadata(ModelMetadata):
    role = "shapes"
    architecture: Literal["octree"] = "octree"
    config: OctreeConfig
    classes: tuple[str, ...]
    """Class names, in the order of the start tokens."""
    sizes: tuple[float, ...]
    """The longest edge of a typical object of each class, which scales a generated shape."""

    def build_model(self) -> OctreeTransformer:
        return OctreeTransformer(self.config)
