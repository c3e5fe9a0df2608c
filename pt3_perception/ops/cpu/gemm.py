"""The matrix product inside every convolution, linear layer and attention.

Operands are float32, bfloat16 or int16. The last two multiply twice as fast; sums are float32.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.ops.cpu import simd
from pt3_perception.ops.cpu.register_block import make_register_block
from pt3_perception.ops.cpu.simd import LANES, load, store, sum_lanes
from pt3_perception.ops.jit import kernel

INDEX_PADDING = 8
"""Entries that `multiply` may write past `count` in `source` and `target`."""
MAX_VECTORS = 4 if simd.HAS_AVX512 else 1
_BLOCK_ROWS = 8 if simd.HAS_AVX512 else 6  # 6 x 16 sums fill 12 of AVX2's 16 registers
# Rows and columns of int16 are scaled to this L2 norm, so that no dot product overflows 32 bits.
_QUANTIZED_NORM, _MIN_SCALE = 32_000, 1e-15


_multiply_1_vector = make_register_block(_BLOCK_ROWS, 1)
_multiply_2_vectors = make_register_block(_BLOCK_ROWS, 2)
_multiply_3_vectors = make_register_block(_BLOCK_ROWS, 3)
_multiply_4_vectors = make_register_block(6, 4)


@kernel
def multiply(
    x: Array, weight: Array, initial: Array, sums: Array, source: Array, target: Array, count: int
) -> None:
    """`sums[target[i]] = initial[target[i]] + x[source[i]] @ weight` for i < `count`.

    `initial` may be `sums`, or one row that is broadcast. The last row of `sums` is scratch space.
    """
    for i in range(count, count + INDEX_PADDING):
        source[i], target[i] = source[0], len(sums) - 1
    vector_count = weight.shape[1] // LANES
    if MAX_VECTORS == 1 or vector_count == 1:
        for i in range(0, count, _BLOCK_ROWS):
            _multiply_1_vector(x, weight, initial, sums, source, target, i)
    elif vector_count == 2:
        for i in range(0, count, _BLOCK_ROWS):
            _multiply_2_vectors(x, weight, initial, sums, source, target, i)
    elif vector_count == 3:
        for i in range(0, count, _BLOCK_ROWS):
            _multiply_3_vectors(x, weight, initial, sums, source, target, i)
    else:
        for i in range(0, count, 6):
            _multiply_4_vectors(x, weight, initial, sums, source, target, i)


@kernel
def allocate_aligned(rows: int, columns: int, dtype: Any) -> Array:
    """An uninitialized matrix aligned to 64 bytes, so that no vector straddles two cache lines."""
    buffer = np.empty(rows * columns + 2 * LANES, dtype)
    offset = np.int64(-buffer.ctypes.data % 64) // buffer.itemsize
    return buffer[offset : offset + rows * columns].reshape(rows, columns)


@kernel
def quantize(x: Array, y: Array) -> None:
    """Write each row of `x` to `y` as int16, and its float32 scale to the two extra columns."""
    width, scales = x.shape[1], np.empty(len(x), np.float32)
    for i in range(len(x)):
        squares = load(x, i * width) * load(x, i * width)
        for c in range(LANES, width, LANES):
            squares = squares + load(x, i * width + c) * load(x, i * width + c)
        scales[i] = sum_lanes(squares)
    for i in range(len(x)):
        scales[i] = np.sqrt(scales[i]) * np.float32(1 / _QUANTIZED_NORM) + np.float32(_MIN_SCALE)
    words = y.reshape(-1).view(np.float32)
    for i in range(len(x)):
        inverse_scale, start = np.float32(1) / scales[i], i * (width + 2)
        for c in range(0, width, LANES):
            store(y, start + c, load(x, i * width + c) * inverse_scale)
        words[np.uint64(start + width) >> np.uint64(1)] = scales[i]


def pack_weight(weight: Tensor, *, use_int16: bool) -> Array:
    """A (taps, in, out) weight as (panels, taps, in, width), as wide as the registers allow.

    With `use_int16`, pairs of rows are interleaved, and two extra rows hold each column's scale.
    """
    weight = functional.pad(weight.detach(), (0, -weight.shape[-1] % LANES))
    weight = weight.reshape(-1, *weight.shape[-2:])  # a linear layer has one tap
    width = max(v * LANES for v in range(1, MAX_VECTORS + 1) if weight.shape[2] % (v * LANES) == 0)
    packed = weight.unflatten(2, (-1, width)).permute(2, 0, 1, 3).contiguous()
    if use_int16:
        scales = packed.norm(dim=2, keepdim=True) / _QUANTIZED_NORM + _MIN_SCALE
        pairs = (packed / scales).round().short().unflatten(2, (-1, 2)).transpose(3, 4).flatten(3)
        packed = torch.cat([pairs, scales.view(torch.int16)], dim=2).view(
            *packed.shape[:2], -1, width
        )
    return np.asarray(packed.numpy())
