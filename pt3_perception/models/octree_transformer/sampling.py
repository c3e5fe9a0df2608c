"""Sampling from the Octree Transformer, cell by cell, with a key-value cache."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.models.octree_transformer.network import KeyValueCache, OctreeTransformer
from pt3_perception.ops.octrees import EMPTY, MIXED, ROOT, Level, get_child_cells


def sample_octree(
    model: OctreeTransformer,
    category: int,
    temperature: float,
    rng: np.random.Generator,
    value_masks: Sequence[Array] = (),
) -> list[Level]:
    """Sample every level of a shape of class `category`. A `temperature` of 0 is greedy.

    `value_masks` constrains the first levels, which is how a coarse shape is given: each
    (n, n, n, 3) mask says whether a cell may be empty, mixed or full.
    """
    levels, caches = list[Level](), [KeyValueCache() for _ in model.blocks]
    token = model.starts[category, None]
    for level_index in range(len(model.schemes)):
        cells = levels[-1].children if levels else get_child_cells(ROOT)
        # The argmax of logits plus Gumbel noise is a sample from their softmax.
        noise = rng.gumbel(size=(len(cells), 3)) * temperature
        if level_index < len(value_masks):
            noise[~value_masks[level_index][tuple(cells.T)]] = -np.inf
        levels.append(Level(cells, np.full(len(cells), EMPTY)))
        sampler = _LevelSampler(model, levels, model.values.new_tensor(noise))
        for query in sampler.queries:
            token = sampler.sample_group(0, model.run_blocks(token + query, caches)[0])[None]
    return levels


class _LevelSampler:
    """`CompressionScheme.compute_logits` and `.compress` for one level, a cell at a time."""

    def __init__(self, model: OctreeTransformer, levels: list[Level], noise: Tensor) -> None:
        """Sampling writes to `levels[-1].values`. `noise` is (cells, 3), added to the logits."""
        level_index, self._model = len(levels) - 1, model
        self._scheme = scheme = model.level_schemes[level_index]
        self._groups, first = scheme.cell_groups, level_index - scheme.levels_above
        self._levels = levels[first:]
        self._positions = [
            model.embed_positions(level.cells, n) for n, level in enumerate(self._levels, first)
        ]
        self.queries = list(scheme.embed_queries(self._positions[0])) if len(noise) else []
        self._biases = noise + model.get_logit_mask(level_index) + scheme.head.bias
        self._causal_weights = [
            (group.onward * group.causal_mask).T.contiguous().chunk(group.size)
            for group in self._groups
        ]
        self._sampled_counts = [0] * len(self._groups)

    def sample_group(self, step: int, vector: Tensor) -> Tensor:
        """Sample all cells under the next group of `cell_groups[step]`, and return its summary."""
        group, values = self._groups[step], self._levels[step].values
        first = self._sampled_counts[step]
        self._sampled_counts[step] += group.size
        positions = self._positions[step][first : first + group.size]
        x = group.expand(vector).view_as(positions) + positions
        embedded, flat, is_last = [], x.view(-1), step == len(self._groups) - 1
        for row, (cell_vector, position, causal_weight) in enumerate(
            zip(x, positions, self._causal_weights[step], strict=True), first
        ):
            if is_last:
                logits = self._biases[row].addmv(
                    self._scheme.head.weight, functional.gelu(cell_vector)
                )
                values[row] = EMPTY + int(logits.argmax())
            if is_last or values[row] != MIXED:
                embedded.append(position + self._model.values[values[row]])
            else:
                embedded.append(self.sample_group(step + 1, cell_vector))
            if is_last or values[row] == MIXED:
                flat.addmv_(causal_weight.T, embedded[-1])
        summary: Tensor = group.reduce(torch.cat(embedded))
        return summary
