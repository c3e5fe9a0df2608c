"""Training the Octree Transformer. A sample is one shape, stretched unevenly along each axis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.models.octree_transformer.metadata import ShapesMetadata
from pt3_perception.ops import octrees
from pt3_perception.ops.shape_voxelization import Shape
from pt3_perception.training.data.scan_sampler import WeightedChoice
from pt3_perception.training.task import Arrays, Batch

_DEPTH_WEIGHT = 0.6  # the coarse levels have few cells, and determine the overall shape
_STRETCH_STD = 0.06  # standard deviation of a knot's offset, as a fraction of the knot spacing


class ShapeBank:
    """Shapes by class, packed to one bit per voxel."""

    def __init__(self, shapes: Iterable[tuple[str, Shape]]) -> None:
        self.packed: dict[str, list[Array]] = defaultdict(list)
        self.sizes: dict[str, list[float]] = defaultdict(list)
        for name, shape in shapes:
            self.packed[name].append(np.packbits(shape.grid))
            self.sizes[name].append(shape.size)
        if not self.packed:
            raise InputError("the training data has no mesh, and no densely scanned road user")


class ShapeDataset:
    """A sample is a cubic `grid` of zeros and ones, and its `class_id`."""

    def __init__(self, metadata: ShapesMetadata, bank: ShapeBank) -> None:
        self._packed, self._resolution = (
            [bank.packed[name] for name in metadata.classes],
            metadata.config.resolution,
        )
        self.epoch_size = sum(map(len, self._packed))
        self._choice = WeightedChoice(np.sqrt(list(map(len, self._packed))))

    def draw_sample(self, rng: np.random.Generator) -> Arrays:
        class_id, resolution = self._choice.draw_index(rng), self._resolution
        class_shapes = self._packed[class_id]
        grid = np.unpackbits(class_shapes[rng.integers(len(class_shapes))]).reshape(
            resolution, resolution, resolution
        )
        for axis in range(3):
            knots = np.array([0, 1 / 3, 2 / 3, 1]) * resolution
            offsets = rng.normal(0, _STRETCH_STD * resolution / 3, 2).clip(
                -resolution / 8, resolution / 8
            )
            # Left-right symmetry is preserved.
            shifted_knots = knots + np.array(
                [0, offsets[0], -offsets[0] if axis == 1 else offsets[1], 0]
            )
            grid = grid.take(
                np.interp(np.arange(resolution) + 0.5, shifted_knots, knots).astype(int), axis
            )
        return {"grid": grid, "class_id": np.array(class_id)}


def compute_shape_losses(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    levels = octrees.encode_grid(batch["grid"].cpu().numpy())
    logits = model(levels, int(batch["class_id"]))
    target = np.concatenate([level.values for level in levels]) - octrees.EMPTY
    entropy = functional.cross_entropy(
        torch.cat(logits), torch.from_numpy(target).to(logits[0].device), reduction="none"
    )
    weights = entropy.new_tensor(
        np.repeat(_DEPTH_WEIGHT ** np.arange(len(logits)), list(map(len, logits)))
    )
    return {"entropy": entropy @ weights / weights.sum(), "_bits": entropy.mean() / np.log(2)}
