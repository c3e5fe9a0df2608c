"""Patch attention with an online softmax, fused with the gather and scatter along a curve."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pt3_perception.ops.gpu import launch
from pt3_perception.ops.gpu.gemm import Tiling

HEAD_WIDTHS = (16, 32, 64)


def choose_tiling(qkv: Tensor, patch: int) -> Tiling:
    """`rows` queries attend to `depth` keys in each step."""
    is_large = patch >= 512 and qkv.dtype != torch.float32
    depth = launch.TILE_ROWS // 2 if qkv.dtype == torch.float32 else launch.TILE_ROWS
    return Tiling(
        launch.get_block_size(patch, (1 + is_large) * launch.TILE_ROWS),
        launch.get_block_size(patch, depth),
        0,
        4,
        3,
    )


@triton.jit(do_not_specialize=["capacity"])
def _patch_attention(
    qkv: tl.tensor, order: tl.tensor, y: tl.tensor, row_count: tl.tensor, capacity: int,
    scale: float, WIDTH: tl.constexpr, HEAD: tl.constexpr, PATCH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS_PER_PATCH: tl.constexpr = (PATCH + BLOCK_M - 1) // BLOCK_M
    count = tl.minimum(tl.load(row_count), capacity)
    start = tl.program_id(0) // BLOCKS_PER_PATCH * PATCH
    first, end = (
        start + tl.program_id(0) % BLOCKS_PER_PATCH * BLOCK_M,
        tl.minimum(start + PATCH, count),
    )
    if first < end:
        channels = tl.program_id(1) * HEAD + tl.arange(0, HEAD)
        positions = first + tl.arange(0, BLOCK_M)
        rows = tl.load(order + tl.minimum(positions, end - 1))
        q = tl.load(qkv + rows[:, None] * (3 * WIDTH) + channels[None, :])
        key_start = tl.maximum(end - PATCH, 0)  # a short last patch looks back
        maximum = tl.full((BLOCK_M,), float("-inf"), tl.float32)
        denominator, total = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, HEAD), tl.float32)
        for offset in range(0, PATCH, BLOCK_K):
            key_positions = key_start + offset + tl.arange(0, BLOCK_K)
            key_rows = tl.load(order + tl.minimum(key_positions, end - 1))
            pointers = qkv + key_rows[:, None] * (3 * WIDTH) + channels[None, :]
            k, v = tl.load(pointers + WIDTH), tl.load(pointers + 2 * WIDTH)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            scores += tl.where(key_positions < end, 0.0, float("-inf"))[None, :]
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            weights, rescale = (
                tl.exp2(scores - new_maximum[:, None]),
                tl.exp2(maximum - new_maximum),
            )
            denominator = denominator * rescale + tl.sum(weights, 1)
            total = tl.dot(weights.to(v.dtype), v, total * rescale[:, None], input_precision="ieee")
            maximum = new_maximum
        offsets = rows[:, None] * WIDTH + channels[None, :]
        tl.store(y + offsets, total / denominator[:, None], (positions < end)[:, None])


def apply_patch_attention(
    qkv: Tensor, order: Tensor, heads: int, patch: int, row_count: Tensor
) -> Tensor:
    """`Backend.patch_attention` of contiguous tensors, for heads of one of the `HEAD_WIDTHS`."""
    width, tiling = qkv.shape[1] // 3, choose_tiling(qkv, patch)
    y, scale = qkv.new_empty(len(qkv), width), math.log2(math.e) / math.sqrt(width // heads)
    blocks = launch.count_blocks(len(qkv), patch) * launch.count_blocks(patch, tiling.rows)
    launch.launch_kernel(
        _patch_attention, (blocks, heads), qkv, order, y, row_count, len(qkv), scale,
        width, width // heads, patch, tiling.rows, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return y
