"""The `spconv` backend: the papers' library, as an oracle and the baseline for speed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from spconv.core import ConvAlgo
from spconv.pytorch import ops as spconv
from torch import Tensor

from pt3_perception.ops.keys import pack_coords
from pt3_perception.ops.reference import (
    Activation,
    Backend,
    apply_epilogue,
    expand_partition_weight,
    needs_gradient,
)
from pt3_perception.ops.sites import Grid, Kernel, Neighbors
from pt3_perception.ops.weight_cache import WeightCache


class IndicePairs(NamedTuple):
    """spconv's neighbor map: for each tap, the input and output rows, and their count."""

    rows: Tensor
    counts: Tensor


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """spconv's CPU build computes wrong sums on more than one thread."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _build_indice_pairs(
    grid: Grid, kernel: Kernel, *, submanifold: bool
) -> tuple[Tensor, IndicePairs]:
    """The (N, 3) output coordinates, in spconv's order, and the pairs."""
    indices = torch.nn.functional.pad(grid.coords.int(), (1, 0))
    geometry = kernel.size, kernel.stride, kernel.padding, (kernel.dilation,) * 3, (0, 0, 0)
    with _use_one_thread():
        outputs, rows, counts = spconv.get_indice_pairs(
            indices,
            1,
            list(grid.indexable_shape),
            ConvAlgo.Native,
            *map(list, geometry),
            submanifold,
        )
    return outputs[:, 1:].long(), IndicePairs(rows, counts)


class SpconvBackend(Backend):
    """Convolutions and their neighbor search run in spconv; the rest is plain torch."""

    name = "spconv"
    folds_norms = False

    def __init__(self) -> None:
        self._filters = WeightCache(_convert_filter)
        self._full_kernels = WeightCache(expand_partition_weight)

    def build_strided_map(self, grid: Grid, kernel: Kernel) -> Neighbors:
        coords, pairs = _build_indice_pairs(grid, kernel, submanifold=False)
        keys, order = pack_coords(coords).sort()
        target = Grid(keys, kernel.get_output_shape(grid.shape))
        return Neighbors(self, kernel, grid, target, native=(pairs, order))

    def sparse_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        activation: Activation,
        residual: Tensor | None,
    ) -> Tensor:
        submanifold = neighbors.source is neighbors.target
        if submanifold and neighbors.native is None:
            pairs = _build_indice_pairs(neighbors.source, neighbors.kernel, submanifold=True)[1]
            neighbors.native = pairs, None
        if neighbors.native is None or needs_gradient(x, weight):
            return super().sparse_conv(x, weight, bias, neighbors, activation, residual)
        pairs, order = neighbors.native
        filters, count = self._filters(weight, neighbors.kernel), len(neighbors.target)
        with _use_one_thread():
            y = spconv.indice_conv(x.contiguous(), filters, *pairs, count, subm=submanifold)
        y = y if order is None else y.index_select(0, order)
        return apply_epilogue(y if bias is None else y + bias, activation, residual)

    def partition_conv(
        self,
        x: Tensor,
        weight: Tensor,
        embedding: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        """The paper's training form: a full kernel whose taps share their group's weight."""
        if needs_gradient(x, weight, embedding):
            return super().partition_conv(
                x, weight, embedding, bias, neighbors, activation, residual
            )
        expanded = self._full_kernels(weight, embedding, neighbors.kernel.size[0])
        x = torch.nn.functional.pad(x, (0, 1), value=1.0)
        return self.sparse_conv(x, expanded, bias, neighbors, activation, residual)


def _convert_filter(weight: Tensor, kernel: Kernel) -> Tensor:
    """From (taps, in, out) to spconv's (out, x, y, z, in)."""
    return weight.permute(2, 0, 1).reshape(-1, *kernel.size, weight.shape[1]).contiguous()
