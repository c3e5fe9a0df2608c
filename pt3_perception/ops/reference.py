"""Every operation in plain torch: differentiable, portable, and the oracle for the kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Literal, cast

import torch
from torch import Tensor
from torch.nn import functional

from pt3_perception.ops import footprints
from pt3_perception.ops.constants import get_constant
from pt3_perception.ops.keys import pack_coords, unpack_keys
from pt3_perception.ops.sites import Grid, Kernel, NeighborLists, Neighbors, Sites

Activation = Literal["none", "relu", "gelu"]
CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
"""PTv3's serialization orders. `-trans` swaps x and y."""
GROUP_COUNT = 27
"""The 3x3x3 groups of taps that share a weight in LargeKernel3D's partition convolution."""


def apply_epilogue(x: Tensor, activation: Activation, residual: Tensor | None = None) -> Tensor:
    """Add `residual`, then apply `activation`."""
    if residual is not None:
        x = x + residual
    if activation == "none":
        return x
    return functional.relu(x) if activation == "relu" else functional.gelu(x)


@cache
def get_tap_groups(size: int) -> Tensor:
    """(size ** 3,) group index of each tap of a centered kernel, from its offset's signs."""
    signs = Kernel.centered(size).compute_offsets().sign() + 1
    return signs[:, 0] * 9 + signs[:, 1] * 3 + signs[:, 2]


@cache
def _get_device_tap_groups(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(mode=False):  # autograd cannot save an inference tensor
        return get_tap_groups(size).to(device, copy=True)


def expand_partition_weight(
    weight: Tensor, embedding: Tensor, size: int, ones_channels: int = 1
) -> Tensor:
    """A partition convolution as a plain (size ** 3, in + `ones_channels`, out) kernel.

    The embedding's term depends only on occupancy, so it multiplies an added channel of ones. Any
    further such channels only align the width.
    """
    shared = weight.index_select(0, _get_device_tap_groups(size, weight.device))
    embedding_term = (embedding[:, :, None] * shared).sum(dim=1, keepdim=True)
    return torch.cat([shared, functional.pad(embedding_term, (0, 0, 0, ones_channels - 1))], dim=1)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd must record an operation on `tensors`."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


class Backend:
    """The `torch` backend. Subclasses override only the operations that they accelerate.

    Features are (rows, channels), with one row per site of a `Grid`.
    """

    name = "torch"
    precision = "float32"
    """The dtype of the operands of matrix products. Accumulation is float32."""
    folds_norms = True
    """Whether inference folds batch norms into the preceding weights."""

    def get_row_count(self, x: Tensor) -> int | Tensor:
        """The valid rows of `x`. A backend with padded tensors gives a scalar on the device."""
        return len(x)

    def select_points(self, points: Tensor, mask: Tensor) -> Tensor:
        """A copy of the points where the (N,) `mask` is true."""
        return points.index_select(0, self.find_rows(mask))

    def find_rows(self, mask: Tensor) -> Tensor:
        """The indices where the (N,) `mask` is true, in order."""
        return torch.nonzero(mask)[:, 0]

    def compute_bounds(self, points: Tensor) -> Tensor:
        """(2, C) minimum and maximum of each column of (N, C) `points`."""
        return torch.stack(torch.aminmax(points, dim=0))

    def compute_voxel_keys(
        self, points: Tensor, low: Tensor, voxel_size: Tensor, shape: Tensor
    ) -> Tensor:
        """(N,) keys of the voxels `floor(xyz / voxel_size) - low`, clamped to `shape`."""
        coords = torch.floor(points[:, :3] / voxel_size).long() - low
        return pack_coords(torch.minimum(coords.clamp(min=0), shape - 1))

    def argsort(self, keys: Tensor) -> Tensor:
        """A stable ascending sort of non-negative int64 `keys`."""
        return torch.argsort(keys, stable=True)

    def unique(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The sorted unique keys, and each key's index among them."""
        unique_keys, rows = torch.unique(keys, return_inverse=True)
        return unique_keys, rows

    def compute_curve_codes(self, coords: Tensor, depth: int, curve: int) -> Tensor:
        """Each voxel's position along `CURVES[curve]`, in a cube of side 2 ** depth."""
        axes = [coords[:, i] for i in ((1, 0, 2) if curve % 2 else (0, 1, 2))]
        is_hilbert = curve >= 2
        if is_hilbert:  # Skilling's transform
            for bit, k in itertools.product(range(depth - 1, 0, -1), range(3)):
                lower_bits = (1 << bit) - 1
                is_set = (axes[k] >> bit) & 1
                swap = (axes[0] ^ axes[k]) & lower_bits * (1 - is_set)
                axes[0] = axes[0] ^ (lower_bits * is_set) ^ swap
                axes[k] = axes[k] ^ swap
        code = torch.zeros_like(axes[0])
        for bit, k in itertools.product(range(depth), range(3)):
            code |= ((axes[k] >> bit) & 1) << (3 * bit + 2 - k)
        if is_hilbert:
            for shift in (1, 2, 4, 8, 16, 32):
                code ^= code >> shift
        return code

    def sort_along_curve(self, coords: Tensor, curve: int) -> Tensor:
        """The order of (N, 3) voxels along `CURVES[curve]`, in the smallest cube around them."""
        depth = max(int(coords.max()).bit_length(), 1)
        return self.argsort(self.compute_curve_codes(coords, depth, curve))

    def build_neighbor_table(self, source: Tensor, target: Tensor, kernel: Kernel) -> Tensor:
        """`Neighbors.table`, from the sorted keys `source` and `target`."""
        corners = pack_coords(unpack_keys(target) * target.new_tensor(kernel.stride))
        query_keys = pack_coords(kernel.compute_offsets()).to(target.device)[:, None] + corners
        rows = torch.searchsorted(source, query_keys).clamp(max=len(source) - 1)
        return torch.where(source[rows] == query_keys, rows, -1).int()

    def transpose_table(self, table: Tensor, source_count: int) -> Tensor:
        """The (taps, `source_count`) table of the transposed convolution."""
        targets = torch.arange(table.shape[1], device=table.device).int().expand_as(table)
        padded = table.new_full(
            (len(table), source_count + 1), -1
        )  # the first column takes the -1s
        return padded.scatter_(1, table.long() + 1, targets)[:, 1:].contiguous()

    def build_neighbor_lists(self, keys: Tensor, size: int) -> NeighborLists:
        """Each site's neighbors in a centered cube of `size` voxels per axis, in tap order."""
        # A column of the cube is a contiguous range of the sorted keys.
        column_offsets = pack_coords(Kernel.centered(size).compute_offsets()[::size]).to(
            keys.device
        )
        query_keys = (keys[:, None] + column_offsets).flatten()
        first = torch.searchsorted(keys, query_keys)
        counts = torch.searchsorted(keys, query_keys + size) - first
        ends = counts.cumsum(0)
        column = torch.repeat_interleave(counts)
        rows = (first - ends + counts)[column] + torch.arange(len(column), device=keys.device)
        taps = column % size**2 * size + keys[rows] - query_keys[column]
        starts = functional.pad(ends[size**2 - 1 :: size**2], (1, 0))
        return NeighborLists(starts, rows.int(), taps.short())

    def build_strided_map(self, grid: Grid, kernel: Kernel) -> Neighbors:
        """The map from `grid` to every output voxel whose receptive field holds a site."""
        keys = [keys[covers] for keys, covers in list_covering_voxels(grid, kernel)]
        target = Grid(self.unique(torch.cat(keys))[0], kernel.get_output_shape(grid.shape))
        return Neighbors(self, kernel, grid, target)

    def build_dense_bev(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """The keys of every bird's-eye cell (x, y, 0) of `grid`, and the row under each site."""
        length, width, _ = grid.shape
        axes = (torch.arange(n, device=grid.keys.device) for n in (length, width, 1))
        return pack_coords(torch.cartesian_prod(*axes)), grid.coords[:, 0] * width + grid.coords[
            :, 1
        ]

    def compute_moments(
        self, values: Tensor, rows: Tensor, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Size, mean and variance of `count` groups. `values[i]` is in group `rows[i]`."""
        sizes = torch.bincount(rows, minlength=count)[:, None]
        doubles = values.double()
        zeros = doubles.new_zeros(count, values.shape[1])
        mean = zeros.index_add(0, rows, doubles) / sizes
        variance = zeros.index_add(0, rows, doubles**2) / sizes - mean**2
        return sizes[:, 0].float(), mean.float(), variance.clamp(min=0).float()

    def average_first_rows(self, values: Tensor, rows: Tensor, count: int, limit: int) -> Tensor:
        """The mean of the first `limit` values of each group, as in `compute_moments`."""
        order, sizes = self.argsort(rows), torch.bincount(rows)
        ranks = torch.arange(len(rows), device=rows.device) - (sizes.cumsum(0) - sizes)[rows[order]]
        first = order[ranks < limit]
        return self.compute_moments(values[first], rows[first], count)[1]

    def select_top_class(self, logits: Tensor, temperature: float) -> tuple[Tensor, ...]:
        """Per row of (N, classes) `logits`: the uint8 argmax, its probability, and the softmax."""
        probabilities = (logits / temperature).softmax(dim=1)
        confidence, class_ids = probabilities.max(dim=1)
        return class_ids.to(torch.uint8), confidence, probabilities

    def merge_boxes(self, boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """NMS with box voting: see `footprints.merge_boxes`."""
        return footprints.merge_boxes(boxes, scores, classes)

    def suppress_boxes(
        self, boxes: Tensor, scores: Tensor, mask: Tensor, limits: footprints.SuppressionLimits
    ) -> Tensor:
        """The rows that greedy NMS keeps, by descending score, of (N, 5) footprints in `mask`."""
        rows = self.find_rows(mask)
        return rows[footprints.suppress_non_maxima(boxes[rows], scores[rows], *limits)]

    def pool_max(self, x: Tensor, parents: Tensor, count: int) -> Tensor:
        """(count, C) maximum of the rows of `x` with each index in (N,) `parents`."""
        index = parents[:, None].expand_as(x)
        pooled = x.new_full((count, x.shape[1]), -torch.inf)
        return pooled.scatter_reduce(0, index, x, "amax")

    def add_parents(self, x: Tensor, coarse: Tensor, parents: Tensor) -> Tensor:
        """Unpooling: `x + coarse[parents]`."""
        return x + coarse.index_select(0, parents)

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        """Normalize each row, then add `residual`."""
        return apply_epilogue(
            functional.layer_norm(x, weight.shape, weight, bias, eps), "none", residual
        )

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        """`activation(x @ weight + bias + residual)`. `weight` is (in, out)."""
        return apply_epilogue(functional.linear(x, weight.T, bias), activation, residual)

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        """Convolution with the epilogue of `linear`. `weight` is (taps, in, out)."""
        if neighbors.is_image:
            y = _convolve_image(x, weight, None if bias is None else bias.to(x.dtype), neighbors)
            return apply_epilogue(
                y.to(torch.promote_types(y.dtype, torch.float32)), activation, residual
            )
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
        """A convolution, a layer norm with the weight and bias `norm`, and then `residual`."""
        return self.layer_norm(self.conv(x, weight, bias, neighbors), *norm, residual)

    def sparse_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        activation: Activation,
        residual: Tensor | None,
    ) -> Tensor:
        """`conv` without the special case for dense images."""
        return self.table_conv(x, weight, bias, neighbors.table, activation, residual)

    def table_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        table: Tensor,
        activation: Activation,
        residual: Tensor | None,
    ) -> Tensor:
        """`conv` by gather, multiply and scatter over a `Neighbors.table`."""
        y = weight.new_zeros(table.shape[1], weight.shape[2])
        for rows, matrix in zip(table, weight, strict=True):
            (targets,) = torch.nonzero(rows >= 0, as_tuple=True)
            y.index_add_(0, targets, (x.index_select(0, rows[targets]) @ matrix).to(y.dtype))
        return apply_epilogue(y if bias is None else y + bias, activation, residual)

    def sum_groups(self, x: Tensor, embedding: Tensor, neighbors: Neighbors) -> Tensor:
        """(sites, 27 * in) sums of `x + embedding` over each group's occupied voxels."""
        starts, rows, taps = neighbors.lists
        groups = get_tap_groups(neighbors.kernel.size[0]).to(x.device)[taps.long()]
        slots = torch.repeat_interleave(starts.diff()) * GROUP_COUNT + groups
        values = x.index_select(0, rows) + embedding.index_select(0, taps.long())
        sums = values.new_zeros(len(x) * GROUP_COUNT, x.shape[1])
        return sums.index_add(0, slots, values).view(len(x), -1)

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
        """Spatial-wise partition convolution: `weight` is (27, in, out), `embedding` (taps, in)."""
        sums = self.sum_groups(x, embedding, neighbors)
        # Never a backend's 16-bit product: sums of thousands of neighbors could overflow it.
        return Backend.linear(self, sums, weight.flatten(0, 1), bias, activation, residual)

    def patch_attention(self, qkv: Tensor, order: Tensor, heads: int, patch: int) -> Tensor:
        """Self-attention within each `patch` consecutive rows along the permutation `order`.

        `qkv` is (N, 3 * width). The queries of a short last patch attend to the last `patch` rows.
        """
        count = len(qkv)
        patch = min(patch, count)
        full_patch_rows = count // patch * patch
        rows = qkv.index_select(0, order).view(count, 3, heads, -1)
        q, k, v = rows[:full_patch_rows].unflatten(0, (-1, patch)).permute(2, 0, 3, 1, 4)
        parts = [functional.scaled_dot_product_attention(q, k, v)]
        if full_patch_rows < count:
            q, k, v = rows[None, -patch:].permute(2, 0, 3, 1, 4)
            parts.append(
                functional.scaled_dot_product_attention(q[:, :, full_patch_rows - count :], k, v)
            )
        attended = torch.cat([part.transpose(1, 2).flatten(2).flatten(0, 1) for part in parts])
        return torch.empty_like(attended).index_copy(0, order, attended)


def get_backend(owner: Sites | Neighbors) -> Backend:
    """The backend of `owner` with all its operations; `owner` declares only the geometric ones."""
    return cast("Backend", owner.backend)


def list_covering_voxels(grid: Grid, kernel: Kernel) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (N,) candidate output keys, and whether each one's receptive field holds its site.

    There is one pair for each offset within `kernel.outputs_per_input`.
    """
    size, stride, padding, limit = (
        get_constant(values, grid.keys)
        for values in (
            kernel.size,
            kernel.stride,
            kernel.padding,
            kernel.get_output_shape(grid.shape),
        )
    )
    padded = grid.coords + padding
    for steps in itertools.product(*map(range, kernel.outputs_per_input)):
        coords = padded // stride - get_constant(steps, grid.keys)
        covers = (coords >= 0) & (coords < limit) & (coords * stride + size > padded)
        yield pack_coords(coords), covers.all(dim=1)


def _convolve_image(x: Tensor, weight: Tensor, bias: Tensor | None, neighbors: Neighbors) -> Tensor:
    """`conv` as a dense 2D convolution, for `neighbors.is_image`."""
    kernel = neighbors.kernel
    image = x.view(1, *neighbors.source.shape[:2], -1).permute(0, 3, 1, 2)
    taps = weight.unflatten(0, kernel.size[:2])
    geometry = kernel.stride[:2], kernel.padding[:2]
    if neighbors.transpose_of is None:
        image = functional.conv2d(image, taps.permute(3, 2, 0, 1), bias, *geometry)
    else:
        image = functional.conv_transpose2d(image, taps.permute(2, 3, 0, 1), bias, *geometry)
    return image[0].permute(1, 2, 0).flatten(0, 1)
