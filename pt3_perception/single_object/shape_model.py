"""Generation and upsampling of voxel shapes with the Octree Transformer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.core.settings.networks import ModelSettings
from pt3_perception.io.clouds.shape_files import read_class_name
from pt3_perception.io.datasets.objects import ObjectGeometry, read_object_geometry
from pt3_perception.models.inference import Network
from pt3_perception.models.octree_transformer.metadata import ShapesMetadata
from pt3_perception.models.octree_transformer.network import OctreeTransformer
from pt3_perception.models.octree_transformer.sampling import sample_octree
from pt3_perception.ops import octrees
from pt3_perception.ops.octrees import Level
from pt3_perception.ops.shape_voxelization import (
    Shape,
    recover_voxel_grid,
    voxelize_mesh,
    voxelize_points,
)

_MIN_COMPONENT_FRACTION = 0.05  # of the largest connected component's voxel count
_MAX_ATTEMPTS = 10
_UPSAMPLING_TEMPERATURE = 0.7  # greedy decoding shrinks a shape


def voxelize_geometry(geometry: ObjectGeometry, resolution: int) -> Shape:
    """Voxelize a cloud or a mesh, with `resolution` voxels per side."""
    if geometry.faces is None:
        return voxelize_points(geometry.xyz, resolution)
    return voxelize_mesh(geometry.xyz, geometry.faces, resolution)


def read_shape(path: Path, max_resolution: int, resolution: int) -> Shape:
    """Read a voxel grid of up to `max_resolution` per side, or else voxelize at `resolution`."""
    geometry = read_object_geometry(path)
    shape = recover_voxel_grid(geometry.xyz, max_resolution) if geometry.faces is None else None
    return (shape or voxelize_geometry(geometry, resolution))._replace(name=read_class_name(path))


class ShapeModel(Network[ShapesMetadata]):
    """Class-conditional autoregressive model of octrees."""

    @classmethod
    def load(cls, weights: str | Path = "default", **settings: object) -> ShapeModel:
        """The default device is the CPU, because a GPU does not speed up cell-by-cell sampling."""
        values = {"weights": weights, "device": "cpu", "backend": "torch", **settings}
        return cls(parse_settings(ModelSettings, values), ShapesMetadata)

    @property
    def side(self) -> int:
        """Voxels per side of the shapes that it outputs."""
        return self.metadata.config.resolution

    def _get_class_id(self, name: str) -> int:
        classes = self.metadata.classes
        if name not in classes:
            raise InputError(f"class must be one of {', '.join(classes)}, got {name}")
        return classes.index(name)

    def _sample_grid(
        self, class_id: int, temperature: float, seed: int, value_masks: Sequence[Array] = ()
    ) -> Array:
        """An occupancy grid. `value_masks` constrain the cells of the first levels."""
        model, rng = cast("OctreeTransformer", self.model), np.random.default_rng(seed)
        with self.inference_context():
            levels = sample_octree(model, class_id, temperature, rng, value_masks)
        return np.asarray(octrees.decode_levels(levels) == octrees.FULL)

    def generate(self, name: str, seed: int = 0, temperature: float = 0.8) -> Shape:
        """A new shape of class `name` at its typical size, on z = 0, without small components."""
        class_id = self._get_class_id(name)
        for attempt in range(_MAX_ATTEMPTS):
            grid = self._sample_grid(class_id, temperature, seed * _MAX_ATTEMPTS + attempt)
            if grid.any():
                components = ndimage.label(grid, np.ones((3, 3, 3)))[0]
                counts = np.bincount(components.ravel())
                grid &= (counts > _MIN_COMPONENT_FRACTION * counts[1:].max())[components]
                bottom, size = grid.any(axis=(0, 1)).argmax(), self.metadata.sizes[class_id]
                return Shape(grid, size, np.array([0, 0, (0.5 - bottom / self.side) * size]), name)
        raise InputError(f"all {_MAX_ATTEMPTS} sampled shapes are empty: train the weights longer")

    def upsample(self, coarse: Shape, name: str | None = None) -> Shape:
        """A fine shape that intersects exactly the voxels of `coarse`.

        The class is `name`, or else that of `coarse`, or else the most likely one.
        """
        valid_shapes = [(2**n,) * 3 for n in range(1, self.side.bit_length() - 1)]
        if coarse.grid.shape not in valid_shapes:
            raise InputError(
                f"a coarse shape must be a cube of 2, 4, 8 ... {self.side // 2} voxels per side, "
                f"got {coarse.grid.shape}"
            )
        any_occupied = all_occupied = coarse.grid.astype(bool)
        if not any_occupied.any():
            raise InputError("the coarse shape is empty")
        if not name:
            is_known = coarse.name in self.metadata.classes
            name = coarse.name if is_known else self._infer_class(any_occupied)
        value_masks: list[Array] = []  # per level: whether each cell may be empty, mixed or full
        while len(any_occupied) > 1:
            value_masks.insert(0, np.stack([~any_occupied, any_occupied, all_occupied], axis=3))
            any_occupied = octrees.sum_blocks(any_occupied)
            all_occupied = ~octrees.sum_blocks(~all_occupied)
        grid = self._sample_grid(self._get_class_id(name), _UPSAMPLING_TEMPERATURE, 0, value_masks)
        return coarse._replace(grid=grid, name=name)

    def _infer_class(self, coarse_grid: Array) -> str:
        grid = octrees.upsample_grid(ndimage.binary_erosion(coarse_grid), 2)
        grid[::2, ::2, ::2] = coarse_grid  # one full child makes a surface voxel mixed
        levels = octrees.encode_grid(grid)[:-1]
        return min(self.metadata.classes, key=lambda name: self.compute_code_length(levels, name))

    def compute_code_length(self, levels: list[Level], name: str) -> float:
        """The negative log-likelihood (bits) of the octree `levels`, given the class `name`."""
        targets = np.concatenate([level.values for level in levels]) - octrees.EMPTY
        with self.inference_context():
            logits = torch.cat(self.model(levels, self._get_class_id(name))).cpu()
            nats = functional.cross_entropy(logits, torch.from_numpy(targets), reduction="sum")
        return float(nats / np.log(2))
