"""The operations on Triton kernels, with gradients.

Here every tensor has its exact size, which costs a host synchronization for each new set of
voxels. `StaticBackend` overrides only how sizes are chosen.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from pt3_perception.ops import footprints
from pt3_perception.ops.constants import get_constant
from pt3_perception.ops.gpu import attention, geometry, gradients, segments, suppression
from pt3_perception.ops.gpu.gemm import Epilogue, gather_gemm
from pt3_perception.ops.gpu.layer_norm import apply_layer_norm
from pt3_perception.ops.gpu.tile_plan import TilePlan, build_tile_plan
from pt3_perception.ops.keys import AXIS_BITS, AXIS_MASK, pack_coords
from pt3_perception.ops.reference import (
    GROUP_COUNT,
    Activation,
    Backend,
    apply_epilogue,
    expand_partition_weight,
    list_covering_voxels,
    needs_gradient,
)
from pt3_perception.ops.sites import Grid, Kernel, Neighbors
from pt3_perception.ops.weight_cache import WeightCache

PADDING_KEY = AXIS_MASK << 2 * AXIS_BITS
"""Sorts after the key of every voxel, and is none."""
_CHANNEL_MULTIPLE = 16
_MAX_BITMAP_VOXELS = 2**25  # 128 MB of marks


def _pad_channels(tensor: Tensor, axes: int = 1) -> Tensor:
    """Zeros to a multiple of `_CHANNEL_MULTIPLE` along each of the last `axes` axes."""
    padding = [n for size in tensor.shape[: -axes - 1 : -1] for n in (0, -size % _CHANNEL_MULTIPLE)]
    return functional.pad(tensor, padding) if any(padding) else tensor


def _convert_weight(dtype: torch.dtype, weight: Tensor) -> Tensor:
    """Always a copy: a view would keep its own key in `WeightCache` alive."""
    padded = _pad_channels(weight.detach().reshape(-1, *weight.shape[-2:]), 2)
    return padded.to(dtype, copy=True).contiguous()


@cache
def _get_all_rows(device: torch.device) -> Tensor:
    """The `row_count` of a tensor that has no padding."""
    return get_constant((2**31 - 1,), torch.empty(0, dtype=torch.int32, device=device))[0]


class TritonBackend(Backend):
    """With `low_precision`, convolutions give float16, and other layers keep their input's dtype.

    A width that is no multiple of 16 is raw coordinates or a network's output, and is float32.
    Under a GPU's `torch.autocast`, its dtype replaces float16.
    """

    name = "triton"

    def __init__(self, *, low_precision: bool = False) -> None:
        self.precision = "float16" if low_precision else "float32"
        self._weights = {
            dtype: WeightCache(partial(_convert_weight, dtype))
            for dtype in (torch.float16, torch.bfloat16, torch.float32)
        }
        self._biases = WeightCache(lambda bias: _pad_channels(bias.detach()).clone())
        self._partition_weights = WeightCache(expand_partition_weight)
        self._segments: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def allocate_rows(self, row_count: Tensor, capacity: float) -> int:  # noqa: ARG002
        """The tensor length for a new set of `row_count` rows; `capacity` is a usual bound."""
        return int(row_count)

    def get_device_count(self, x: Tensor) -> Tensor:
        """The kernels' `row_count` for `x`."""
        return _get_all_rows(x.device)

    def fill_padding(self, x: Tensor, value: float) -> Tensor:  # noqa: ARG002
        """`x` with `value` in the rows that are not valid."""
        return x

    def unique(self, keys: Tensor, capacity_ratio: float = 5 / 8) -> tuple[Tensor, Tensor]:
        """Each `PADDING_KEY` gets the first row past the valid ones.

        The default ratio is above what voxelizing or halving keeps of a LiDAR's surfaces.
        """
        sorted_keys, order = self.fill_padding(keys, PADDING_KEY).sort(stable=True)
        is_first = functional.pad(sorted_keys[1:] != sorted_keys[:-1], (1, 0), value=True)
        row_count = (is_first & (sorted_keys != PADDING_KEY)).sum(dtype=torch.int32)
        length = self.allocate_rows(row_count, capacity_ratio * len(keys))
        ranks = is_first.cumsum(0) - 1
        starts = torch.searchsorted(ranks, torch.arange(length + 1, device=keys.device))
        rows = torch.empty_like(ranks).scatter_(0, order, ranks.clamp(max=length - 1))
        self._segments[rows] = segments.Segments(order, starts)
        return sorted_keys[starts[:-1].clamp(max=len(keys) - 1)], rows

    def _find_marked(self, marks: Tensor, capacity: float) -> Tensor:
        """The indices of the ones among the zeros and ones of `marks`."""
        totals = marks.cumsum(0, dtype=torch.int32)
        length = self.allocate_rows(totals[-1].clone(), capacity)
        ranks = torch.arange(1, length + 1, dtype=torch.int32, device=marks.device)
        return torch.searchsorted(totals, ranks).clamp(max=len(marks) - 1)

    def _take_rows(self, x: Tensor, row_count: Tensor, capacity: int) -> Tensor:
        """The first `row_count` of the (N,) `x`, which is at most `capacity`, as a new set."""
        return functional.pad(x, (0, self.allocate_rows(row_count, capacity) - len(x)))

    def build_strided_map(self, grid: Grid, kernel: Kernel) -> Neighbors:
        shape, row_count = kernel.get_output_shape(grid.shape), self.get_device_count(grid.keys)
        copies, volume = math.prod(kernel.outputs_per_input), math.prod(shape)
        if copies > 1 and volume <= _MAX_BITMAP_VOXELS:  # faster than sorting the copies
            marks = geometry.mark_strided_outputs(grid.keys, kernel, shape, row_count)
            flat, (_, width, height) = self._find_marked(marks, min(len(grid), volume)), shape
            keys = pack_coords(
                torch.stack([flat // (width * height), flat // height % width, flat % height], 1)
            )
        else:
            parts = [
                self.fill_padding(keys.where(covers, PADDING_KEY), PADDING_KEY)
                for keys, covers in list_covering_voxels(grid, kernel)
            ]
            keys = self._merge_keys(parts)
        return Neighbors(self, kernel, grid, Grid(keys, shape))

    def _merge_keys(self, parts: list[Tensor]) -> Tensor:
        return self.unique(torch.cat(parts))[0]

    def compute_curve_codes(self, coords: Tensor, depth: int, curve: int) -> Tensor:
        max_coordinate = coords.new_full((), 2**depth - 1)
        return geometry.encode_curve(coords, max_coordinate, curve, self.get_device_count(coords))

    def sort_along_curve(self, coords: Tensor, curve: int) -> Tensor:
        max_coordinate = self.fill_padding(coords, 0).max()
        row_count = self.get_device_count(coords)
        return self.argsort(geometry.encode_curve(coords, max_coordinate, curve, row_count))

    def build_neighbor_table(self, source: Tensor, target: Tensor, kernel: Kernel) -> Tensor:
        row_counts = self.get_device_count(source), self.get_device_count(target)
        return geometry.build_neighbor_table(source, target, kernel, row_counts)

    def transpose_table(self, table: Tensor, source_count: int) -> Tensor:
        return super().transpose_table(self.fill_padding(table.T, -1).T, source_count)

    def _get_segments(self, rows: Tensor) -> tuple[segments.Segments, Tensor]:
        """The groups of the `rows` that `unique` returned, and their count on the device."""
        groups: segments.Segments = self._segments[rows]
        return groups, self.get_device_count(groups.starts[1:])

    def compute_moments(
        self,
        values: Tensor,
        rows: Tensor,
        count: int,  # noqa: ARG002
    ) -> tuple[Tensor, Tensor, Tensor]:
        groups, row_count = self._get_segments(rows)
        return groups.starts.diff().float(), *segments.reduce_moments(values, groups, row_count)

    def average_first_rows(self, values: Tensor, rows: Tensor, count: int, limit: int) -> Tensor:  # noqa: ARG002
        return segments.reduce_moments(values, *self._get_segments(rows), limit)[0]

    def pool_max(self, x: Tensor, parents: Tensor, count: int) -> Tensor:
        if needs_gradient(x):
            return super().pool_max(x.float(), parents, count).to(x.dtype)
        return segments.reduce_maximum(x.contiguous(), *self._get_segments(parents))

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        row_count = self.get_device_count(x)
        if needs_gradient(x, weight, residual):
            return apply_epilogue(
                gradients.LayerNorm.apply(x, weight, bias, eps, row_count), "none", residual
            )
        residual = None if residual is None else residual.contiguous()
        return apply_layer_norm(x.contiguous(), weight, bias, residual, eps, row_count)

    def _get_dtype(self, x: Tensor, width: int) -> torch.dtype:
        """For operands or features of this `width` on the device of `x`."""
        if width % _CHANNEL_MULTIPLE:
            return torch.float32
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            return torch.get_autocast_dtype("cuda")
        return cast("torch.dtype", getattr(torch, self.precision))

    def _multiply(
        self,
        x: Tensor,
        weight: Tensor,
        neighbors: Tensor | TilePlan | None,
        row_count: Tensor,
        epilogue: Epilogue,
    ) -> Tensor:
        """`gather_gemm` for any widths and dtypes."""
        dtype, bias, residual = self._get_dtype(x, x.shape[1]), epilogue.bias, epilogue.residual
        epilogue = epilogue._replace(
            bias=None if bias is None else self._biases(bias),
            residual=None if residual is None else _pad_channels(residual).contiguous(),
        )
        x = _pad_channels(x.to(dtype)).contiguous()
        y = gather_gemm(x, self._weights[dtype](weight), neighbors, row_count, epilogue)
        return y[:, : weight.shape[-1]]

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        if needs_gradient(x, weight, bias, residual):
            return super().linear(x, weight, bias, activation, residual)
        dtype = torch.float32 if weight.shape[1] % _CHANNEL_MULTIPLE else x.dtype
        epilogue = Epilogue(dtype, bias, residual, activation)
        return self._multiply(x, weight, None, self.get_device_count(x), epilogue)

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        """Dense images too, for the fused epilogue."""
        _, inputs, outputs = weight.shape
        dtype, row_count = self._get_dtype(x, outputs), self.get_device_count(neighbors.target.keys)
        if not needs_gradient(x, weight, bias, residual):
            epilogue = Epilogue(dtype, bias, residual, activation)
            return self._multiply(x, weight, self._get_table(neighbors), row_count, epilogue)
        x, weight = _pad_channels(x.to(self._get_dtype(x, inputs))), _pad_channels(weight, 2)
        y = gradients.SparseConvolution.apply(x, weight, neighbors, row_count)
        y = y[:, :outputs].to(dtype)
        return apply_epilogue(y if bias is None else y + bias.to(dtype), activation, residual)

    def _get_table(self, neighbors: Neighbors) -> Tensor | TilePlan:
        """Up to 3x3x3, a plan costs more than it saves."""
        if neighbors.kernel.tap_count <= GROUP_COUNT or neighbors.transpose_of is not None:
            return neighbors.table
        if neighbors.native is None:
            source, target = neighbors.source.keys, neighbors.target.keys
            row_counts = self.get_device_count(source), self.get_device_count(target)
            neighbors.native = build_tile_plan(source, target, neighbors.kernel, row_counts)
        return cast("TilePlan", neighbors.native)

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
        expand = (
            expand_partition_weight
            if needs_gradient(weight, embedding)
            else self._partition_weights
        )
        x = functional.pad(x, (0, _CHANNEL_MULTIPLE), value=1.0)
        expanded = expand(weight, embedding, neighbors.kernel.size[0], _CHANNEL_MULTIPLE)
        return self.conv(x, expanded, bias, neighbors, activation, residual)

    def patch_attention(self, qkv: Tensor, order: Tensor, heads: int, patch: int) -> Tensor:
        if needs_gradient(qkv) or qkv.shape[1] // (3 * heads) not in attention.HEAD_WIDTHS:
            return super().patch_attention(qkv, order, heads, patch)
        operands = qkv.to(self._get_dtype(qkv, qkv.shape[1])).contiguous()
        row_count = self.get_device_count(qkv)
        y = attention.apply_patch_attention(operands, order.contiguous(), heads, patch, row_count)
        return y.to(qkv.dtype)

    def suppress_boxes(
        self, boxes: Tensor, scores: Tensor, mask: Tensor, limits: footprints.SuppressionLimits
    ) -> Tensor:
        mask = self.fill_padding(mask, 0)
        order = scores.where(mask, -torch.inf).argsort(descending=True, stable=True)
        order, row_count = order[: limits.max_candidates], mask.sum(dtype=torch.int32)
        kept, count, _ = suppression.select_boxes(
            boxes[order].double(), limits.max_overlap, row_count, limits.max_kept
        )
        return self._take_rows(order[kept], count, limits.max_kept)

    def merge_boxes(self, boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        if not 0 < len(boxes) <= suppression.MAX_BOXES:
            return super().merge_boxes(boxes, scores, classes)
        order = self.fill_padding(scores, -torch.inf).argsort(descending=True, stable=True)
        boxes, row_count = boxes[order], self.get_device_count(boxes)
        leaders = suppression.select_boxes(
            footprints.get_footprints(boxes), classes[order], row_count
        )
        merged = suppression.average_votes(boxes, scores[order], leaders, row_count)
        kept, count, _ = suppression.select_boxes(
            footprints.get_footprints(merged, footprints.FOOTPRINT_SCALE),
            footprints.MAX_TOUCHING_IOU,
            leaders.kept_count,
        )
        kept = self._take_rows(kept, count, len(kept))
        return order[leaders.kept[kept]], merged[kept]
