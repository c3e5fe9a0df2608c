"""The backend whose operations run as Numba kernels."""

from __future__ import annotations

from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, from_numpy

from pt3_perception.ops.cpu import (
    attention,
    convolution,
    gemm,
    geometry,
    suppression,
    torch_interface,
)
from pt3_perception.ops.cpu import rows as row_kernels
from pt3_perception.ops.cpu.simd import HAS_AVX2, HAS_BFLOAT16, LANES
from pt3_perception.ops.cpu.torch_interface import apply_function, as_array
from pt3_perception.ops.reference import (
    Activation,
    Backend,
    apply_epilogue,
    get_tap_groups,
    needs_gradient,
)
from pt3_perception.ops.sites import Grid, Kernel, NeighborLists, Neighbors
from pt3_perception.ops.weight_cache import WeightCache


class CpuBackend(Backend):
    """With `low_precision`, products are int16 on AVX2, and attention bfloat16 where supported.

    A width that is no multiple of `LANES` is padded, or falls back to the reference.
    """

    name = "cpu"

    def __init__(self, *, low_precision: bool = False) -> None:
        use_int16, self._use_bfloat16 = low_precision and HAS_AVX2, low_precision and HAS_BFLOAT16
        self.precision = "int16" if use_int16 else "float32"
        self._float_panels = WeightCache(partial(gemm.pack_weight, use_int16=False))
        self._panels = WeightCache(partial(gemm.pack_weight, use_int16=use_int16))

    def compute_bounds(self, points: Tensor) -> Tensor:
        return from_numpy(row_kernels.compute_bounds(as_array(points)))

    def compute_voxel_keys(
        self, points: Tensor, low: Tensor, voxel_size: Tensor, shape: Tensor
    ) -> Tensor:
        return from_numpy(
            geometry.compute_voxel_keys(
                as_array(points), as_array(low), as_array(voxel_size), as_array(shape)
            )
        )

    def argsort(self, keys: Tensor) -> Tensor:
        return from_numpy(geometry.argsort(as_array(keys)))

    def unique(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        unique_keys, rows = geometry.unique(as_array(keys))
        return from_numpy(unique_keys), from_numpy(rows)

    def compute_curve_codes(self, coords: Tensor, depth: int, curve: int) -> Tensor:
        return from_numpy(geometry.compute_curve_codes(as_array(coords), depth, curve))

    def build_neighbor_table(self, source: Tensor, target: Tensor, kernel: Kernel) -> Tensor:
        shape = kernel.size, kernel.stride, kernel.padding, kernel.dilation
        return from_numpy(geometry.build_neighbor_table(as_array(source), as_array(target), *shape))

    def transpose_table(self, table: Tensor, source_count: int) -> Tensor:
        return from_numpy(geometry.transpose_table(as_array(table), source_count))

    def build_neighbor_lists(self, keys: Tensor, size: int) -> NeighborLists:
        return NeighborLists(*map(from_numpy, geometry.build_neighbor_lists(as_array(keys), size)))

    def build_strided_map(self, grid: Grid, kernel: Kernel) -> Neighbors:
        shape = kernel.get_output_shape(grid.shape)
        keys = geometry.list_strided_keys(
            as_array(grid.keys), kernel.size, kernel.stride, kernel.padding, shape
        )
        return Neighbors(self, kernel, grid, Grid(from_numpy(geometry.unique(keys)[0]), shape))

    def compute_moments(
        self, values: Tensor, rows: Tensor, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        sizes, mean, variance = row_kernels.compute_moments(as_array(values), as_array(rows), count)
        return from_numpy(sizes), from_numpy(mean), from_numpy(variance)

    def select_top_class(self, logits: Tensor, temperature: float) -> tuple[Tensor, ...]:
        outputs = row_kernels.select_top_class(logits.numpy(), temperature)
        return tuple(map(from_numpy, outputs))

    def merge_boxes(self, boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        rows, merged = suppression.merge_boxes(as_array(boxes), as_array(scores), as_array(classes))
        return from_numpy(rows), from_numpy(merged)

    def pool_max(self, x: Tensor, parents: Tensor, count: int) -> Tensor:
        return cast("Tensor", apply_function(torch_interface.PoolMax, x, parents, count))

    def add_parents(self, x: Tensor, coarse: Tensor, parents: Tensor) -> Tensor:
        if needs_gradient(x, coarse):
            return super().add_parents(x, coarse, parents)
        y = torch.empty(x.shape)
        row_kernels.add_parents(as_array(x), as_array(coarse), as_array(parents), as_array(y))
        return y

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if needs_gradient(x, weight) or len(weight) % LANES:
            return super().layer_norm(x, weight, bias, residual, eps)
        y = torch.empty(x.shape)
        row_kernels.layer_norm(
            as_array(x), as_array(weight), as_array(bias), as_array(residual), eps, as_array(y)
        )
        return y

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        is_training = needs_gradient(x, weight)
        if len(weight) % LANES or (is_training and weight.shape[1] % LANES):
            return super().linear(x, weight, bias, activation, residual)
        if is_training:
            return apply_epilogue(
                apply_function(torch_interface.Linear, x, weight, bias), activation, residual
            )
        panels = self._panels(weight)
        return torch_interface.run_layer(x, panels, bias, None, activation, residual)[
            :, : weight.shape[1]
        ]

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        """Dense images too: the fused kernel is faster than torch's."""
        return self.sparse_conv(x, weight, bias, neighbors, activation, residual)

    def conv_layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        norm: tuple[Tensor, Tensor],
        residual: Tensor,
    ) -> Tensor:
        if needs_gradient(x, weight) or any(width % LANES for width in weight.shape[1:]):
            return super().conv_layer_norm(x, weight, bias, neighbors, norm, residual)
        panels, table = self._panels(weight), neighbors.table
        return torch_interface.run_layer(
            x, panels, bias, table, "none", residual, torch.stack(norm)
        )

    def table_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        table: Tensor,
        activation: Activation,
        residual: Tensor | None,
    ) -> Tensor:
        if needs_gradient(x, weight):
            return apply_epilogue(
                apply_function(torch_interface.Conv, x, weight, bias, table), activation, residual
            )
        # A narrow input is raw coordinates, which need float32 precision.
        panels = self._float_panels(weight) if x.shape[1] % LANES else self._panels(weight)
        return torch_interface.run_layer(x, panels, bias, table, activation, residual)[
            :, : weight.shape[2]
        ]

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
        _, inputs, outputs = weight.shape
        if inputs % LANES or outputs % LANES:
            return super().partition_conv(
                x, weight, embedding, bias, neighbors, activation, residual
            )
        starts, rows, taps = map(as_array, neighbors.lists)
        groups = as_array(get_tap_groups(neighbors.kernel.size[0]))
        if needs_gradient(x, weight, embedding):
            sums, table = apply_function(
                torch_interface.GroupSums, x, embedding, starts, rows, taps, groups
            )
            return self.table_conv(sums, weight, bias, table, activation, residual)
        y = torch.empty(len(x), outputs)
        epilogue = torch_interface.make_epilogue(y, bias, activation, residual)
        panels = self._float_panels(weight)
        convolution.partition_conv(
            as_array(x),
            panels,
            as_array(embedding),
            (starts, rows, taps),
            groups,
            epilogue,
            as_array(y),
        )
        return y

    def patch_attention(self, qkv: Tensor, order: Tensor, heads: int, patch: int) -> Tensor:
        if needs_gradient(qkv) or qkv.shape[1] != 3 * heads * attention.HEAD_WIDTH:
            return super().patch_attention(qkv, order, heads, patch)
        y = torch.empty(len(qkv), heads * attention.HEAD_WIDTH)
        dtype_template = np.empty(0, "u2" if self._use_bfloat16 else "f4")
        attention.patch_attention(
            as_array(qkv), as_array(order), min(patch, len(y)), dtype_template, as_array(y)
        )
        return y
