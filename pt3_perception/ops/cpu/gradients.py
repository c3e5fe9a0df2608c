"""Backward kernels for the gradients that are not themselves convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.cpu.convolution import compact_occupied
from pt3_perception.ops.cpu.simd import HAS_AVX512, LANES, load, store
from pt3_perception.ops.jit import inlined, kernel, parallel_kernel, prange

_CHUNK_ROWS = 192
# Eight registers of accumulators saturate both FMA units; AVX2 needs two for one row, and has 16.
_BLOCK_ROWS = 8 if HAS_AVX512 else 4


@parallel_kernel
def compute_weight_gradient(x: Array, dy: Array, table: Array) -> Array:
    """(taps, in, out) gradient of `conv` for its weight. The width of `x` is a multiple of 8."""
    gradient = np.zeros((len(table), x.shape[1], dy.shape[1]), np.float32)
    for tap in prange(len(table)):
        source, target = np.empty(_CHUNK_ROWS + 1, np.int32), np.empty(_CHUNK_ROWS + 1, np.int32)
        for first in range(0, len(dy), _CHUNK_ROWS):
            count = compact_occupied(table[tap, first : first + _CHUNK_ROWS], source, target)
            _accumulate_outer_products(x, dy[first:], gradient[tap], source[:count], target)
    return gradient


@kernel
def _accumulate_outer_products(
    x: Array, dy: Array, gradient_sum: Array, source: Array, target: Array
) -> None:
    (inputs, outputs), flat = gradient_sum.shape, x.reshape(-1)
    for c in range(0, inputs, _BLOCK_ROWS):
        for column in range(0, outputs, LANES):
            offset, high_offset = c * outputs + column, (c + 4) * outputs + column
            low = _load_four_rows(gradient_sum, offset, outputs)
            high = _load_four_rows(gradient_sum, high_offset, outputs) if HAS_AVX512 else low
            for i in range(len(source)):
                row = np.uint64(source[i] * inputs + c)
                dy_vector = load(dy, target[i] * outputs + column)
                low = _multiply_add_four(low, flat, row, dy_vector)
                if HAS_AVX512:
                    high = _multiply_add_four(high, flat, row + np.uint64(4), dy_vector)
            for k in range(4):
                store(gradient_sum, offset + k * outputs, low[k])
                if HAS_AVX512:
                    store(gradient_sum, high_offset + k * outputs, high[k])


@inlined
def _load_four_rows(gradient_sum: Array, offset: int, row_stride: int) -> tuple[Any, ...]:
    first, second = load(gradient_sum, offset), load(gradient_sum, offset + row_stride)
    return (
        first,
        second,
        load(gradient_sum, offset + 2 * row_stride),
        load(gradient_sum, offset + 3 * row_stride),
    )


@inlined
def _multiply_add_four(
    sums: tuple[Any, ...], x: Array, row: np.uint64, dy_vector: Any
) -> tuple[Any, ...]:
    return (
        sums[0] + x[row] * dy_vector,
        sums[1] + x[row + np.uint64(1)] * dy_vector,
        sums[2] + x[row + np.uint64(2)] * dy_vector,
        sums[3] + x[row + np.uint64(3)] * dy_vector,
    )


@kernel
def compute_group_gradients(
    d_sums: Array, starts: Array, rows: Array, taps: Array, groups: Array
) -> tuple[Array, Array]:
    """The gradients of `convolution.sum_groups` for `x` and for `embedding`."""
    site_count, width = len(starts) - 1, d_sums.shape[1]
    dx = np.zeros((site_count, width), np.float32)
    d_embedding = np.zeros((len(groups), width), np.float32)
    for site in range(site_count):
        for pair in range(starts[site], starts[site + 1]):
            slot = (site * 27 + groups[taps[pair]]) * width
            row, embedding_offset = rows[pair] * width, taps[pair] * width
            for c in range(0, width, LANES):
                dy_vector = load(d_sums, slot + c)
                store(dx, row + c, load(dx, row + c) + dy_vector)
                store(
                    d_embedding,
                    embedding_offset + c,
                    load(d_embedding, embedding_offset + c) + dy_vector,
                )
    return dx, d_embedding
