"""Layer norm of many narrow rows per program, and its gradients. torch gives each row a block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pt3_perception.ops.gpu import launch


def _get_block_shape(width: int) -> tuple[int, int]:
    columns = triton.next_power_of_2(width)
    return max(64 * launch.TILE_ROWS // columns, 1), columns


@triton.jit
def _normalize(
    x: tl.tensor, mask: tl.tensor, eps: float, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows at the pointers `x` with mean 0 and variance 1, and their inverse deviations."""
    values = tl.load(x, mask, other=0.0).to(tl.float32)
    centered = tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / WIDTH + eps)[:, None]
    return centered * inverse_std, inverse_std


@triton.jit(do_not_specialize=["capacity"])
def _layer_norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, y: tl.tensor,
    row_count: tl.tensor, capacity: int, eps: float,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.minimum(tl.load(row_count), capacity)
    if tl.program_id(0) * BLOCK_M < count:
        rows, columns = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
        mask = (rows < count)[:, None] & (columns < WIDTH)[None, :]
        offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        result = _normalize(x + offsets, mask, eps, WIDTH)[0]
        result *= tl.load(weight + columns, columns < WIDTH, other=0.0)[None, :]
        result += tl.load(bias + columns, columns < WIDTH, other=0.0)[None, :]
        if residual is not None:
            result += tl.load(residual + offsets, mask, other=0.0)
        tl.store(y + offsets, result, mask)


def apply_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, eps: float, row_count: Tensor
) -> Tensor:
    """`Backend.layer_norm` of contiguous tensors, in the dtype of `x`."""
    y, (rows, columns) = torch.empty_like(x), _get_block_shape(x.shape[1])
    launch.launch_kernel(
        _layer_norm, (launch.count_blocks(len(x), rows),),
        x, weight, bias, residual, y, row_count, len(x), eps, x.shape[1], rows, columns,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["row_count"])
def _layer_norm_gradients(
    x: tl.tensor, weight: tl.tensor, dy: tl.tensor, dx: tl.tensor, partial_sums: tl.tensor,
    row_count: int, eps: float, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    mask = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    normalized, inverse_std = _normalize(x + offsets, mask, eps, WIDTH)
    upstream = tl.load(dy + offsets, mask, other=0.0).to(tl.float32)
    scaled = upstream * tl.load(weight + columns, columns < WIDTH, other=0.0)[None, :]
    correction = tl.sum(scaled, 1)[:, None] + normalized * tl.sum(scaled * normalized, 1)[:, None]
    tl.store(dx + offsets, (scaled - correction / WIDTH) * inverse_std, mask)
    sums = partial_sums + tl.program_id(0) * 2 * WIDTH + columns
    tl.store(sums, tl.sum(upstream * normalized, 0), columns < WIDTH)
    tl.store(sums + WIDTH, tl.sum(upstream, 0), columns < WIDTH)


def compute_layer_norm_gradients(
    x: Tensor, weight: Tensor, dy: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For `x`, the weight and the bias."""
    rows, columns = _get_block_shape(x.shape[1])
    blocks = launch.count_blocks(len(x), rows)
    dx, partial_sums = torch.empty_like(x), weight.new_empty(blocks, 2, x.shape[1])
    launch.launch_kernel(
        _layer_norm_gradients, (blocks,),
        x, weight, dy, dx, partial_sums, len(x), eps, x.shape[1], rows, columns,
    )  # fmt: skip
    weight_gradient, bias_gradient = partial_sums.sum(dim=0)
    return dx, weight_gradient, bias_gradient
