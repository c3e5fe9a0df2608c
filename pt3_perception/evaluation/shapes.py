"""`pt3 eval` on voxel shapes: bits per octree cell and upsampling IoU, each with a baseline."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import Scores
from pt3_perception.ops import octrees
from pt3_perception.ops.shape_voxelization import Shape
from pt3_perception.single_object.shape_model import ShapeModel

_UPSAMPLING_FACTOR = 4
_MAX_UPSAMPLED_SHAPES = 40


def _iterate_contexts(levels: list[octrees.Level]) -> Iterator[tuple[int, int]]:
    """Yield (context, value) per cell.

    A context packs the earlier siblings' values (from bit 7), the depth (bits 3 to 6) and the
    parent's octant (bits 0 to 2). Values are nonzero, so the siblings also give the cell's octant.
    """
    for depth, level in enumerate(levels):
        parent_octants = level.cells[::8] // 2 % 2 @ (4, 2, 1)
        digits = level.values.reshape(-1, 8) * 4 ** np.arange(8)
        contexts = (digits.cumsum(axis=1) - digits) * 128 + depth * 8 + parent_octants[:, None]
        yield from zip(contexts.ravel().tolist(), level.values.tolist(), strict=True)


def _compute_baseline_bits(trees: list[list[octrees.Level]]) -> float:
    """The code length under a model of value counts per context, with a pseudocount of 0.5.

    Each shape is coded with the counts of all the others, so the model is fitted to the test data.
    """
    shape_counts = [Counter(_iterate_contexts(levels)) for levels in trees]
    total_counts, bits = sum(shape_counts, Counter[tuple[int, int]]()), 0.0
    for counts, levels in zip(shape_counts, trees, strict=True):
        for (context, value), count in counts.items():
            is_leaf_level = context % 128 // 8 == len(levels) - 1
            values = (octrees.EMPTY, octrees.FULL, octrees.MIXED)[: 3 - is_leaf_level]
            weights = {v: total_counts[context, v] - counts[context, v] + 0.5 for v in values}
            bits -= count * np.log2(weights[value] / sum(weights.values()))
    return bits


def _compute_iou(a: Array, b: Array) -> float:
    return float(100 * (a & b).sum() / (a | b).sum())


def score_shapes(model: ShapeModel, shapes: Iterable[tuple[str, Shape]]) -> Scores:
    """Score the (class name, shape) pairs whose class `model` knows."""
    samples = [(name, shape) for name, shape in shapes if name in model.metadata.classes]
    if not samples:
        raise InputError(f"the data has no whole shape of {', '.join(model.metadata.classes)}")
    trees = [octrees.encode_grid(shape.grid) for _, shape in samples]
    cell_count = sum(len(level.values) for levels in trees for level in levels)
    model_bits = sum(
        model.compute_code_length(levels, name)
        for levels, (name, _) in zip(trees, samples, strict=True)
    )
    baseline_bits, ious, factor = (
        _compute_baseline_bits(trees),
        defaultdict(list),
        _UPSAMPLING_FACTOR,
    )
    for _, shape in samples[:: len(samples) // _MAX_UPSAMPLED_SHAPES + 1]:
        voxel_counts = octrees.sum_blocks(octrees.sum_blocks(shape.grid.astype(int)))
        is_occupied, is_majority = voxel_counts > 0, 2 * voxel_counts >= factor**3
        for name, grid in {
            "ours": model.upsample(shape._replace(grid=is_occupied)).grid,
            "nearest neighbour": octrees.upsample_grid(is_occupied, factor),
            "nearest neighbour, told the majority": octrees.upsample_grid(is_majority, factor),
        }.items():
            ious[name].append(_compute_iou(grid, shape.grid))
    mean_ious = {name: float(np.mean(values)) for name, values in ious.items()}
    return {
        "bits per cell": {
            "ours": model_bits / cell_count,
            "by counting": baseline_bits / cell_count,
            "saved (%)": 100 * (1 - model_bits / baseline_bits),
            "shapes": len(samples),
        },
        f"IoU, upsampled {factor} times": mean_ious | {"shapes": len(ious["ours"])},
    }
