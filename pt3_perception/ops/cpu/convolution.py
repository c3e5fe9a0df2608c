"""Fused gather, multiply and scatter, one tile of output rows at a time.

A tile's sums stay in the cache, and only occupied taps are multiplied. Weights come from
`gemm.pack_weight`; the bias, the residual and the output have its padded output width.
"""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.cpu.activations import gelu
from pt3_perception.ops.cpu.gemm import INDEX_PADDING, allocate_aligned, multiply, quantize
from pt3_perception.ops.cpu.rows import normalize_rows
from pt3_perception.ops.cpu.simd import HAS_AVX512, LANES, compress_occupied, load, maximum, store
from pt3_perception.ops.jit import kernel, parallel_kernel, prange

ACTIVATIONS = {"none": 0, "relu": 1, "gelu": 2}
_TILE = 384
_LINEAR_TILE = 192
_GROUP_TILE = 64
Epilogue = tuple[Array, int, Array]
"""Bias, index in `ACTIVATIONS`, and residual. An absent residual has no rows."""


@kernel
def compact_occupied(rows: Array, source: Array, target: Array) -> np.int64:
    """Write the `rows` that are not -1 to `source` and their indices to `target`; return the count.

    All three arrays are int32.
    """
    count, vectorized_count = np.uint64(0), 0
    if HAS_AVX512:
        vectorized_count = len(rows) // LANES * LANES
        for i in range(0, vectorized_count, LANES):
            count = compress_occupied(rows, i, source, target, count)
    for i in range(vectorized_count, len(rows)):
        source[count], target[count] = rows[i], i
        count += np.uint64(rows[i] >= 0)
    return np.int64(count)


@parallel_kernel
def quantize_rows(x: Array) -> Array:
    """`gemm.quantize` in parallel."""
    y = np.empty((len(x), x.shape[1] + 2), np.int16)
    for tile in prange((len(x) + _TILE - 1) // _TILE):
        quantize(x[tile * _TILE : (tile + 1) * _TILE], y[tile * _TILE :])
    return y


@kernel
def _apply_epilogue(sums: Array, column: int, activation: int, residual: Array, y: Array) -> None:
    """Write `activation(sums + residual)` to the columns of `y` from `column` on."""
    width, outputs = sums.shape[1], y.shape[1]
    for i in range(len(y)):
        for c in range(0, width, LANES):
            value, offset = load(sums, i * width + c), i * outputs + column + c
            if len(residual):
                value = value + load(residual, offset)
            if activation == 1:
                value = maximum(0, value)
            elif activation == 2:
                value = gelu(value)
            store(y, offset, value)


@kernel
def _conv_tile(
    x: Array,
    weight: Array,
    source: Array,
    target: Array,
    counts: Array,
    epilogue: Epilogue,
    y: Array,
) -> None:
    """For each tap, accumulate its first `counts[tap]` pairs of `source` and `target` rows."""
    (bias, activation, residual), width = epilogue, weight.shape[3]
    sums = allocate_aligned(len(y) + 1, width, np.float32)
    for panel in range(len(weight)):
        for i in range(len(sums)):
            for c in range(0, width, LANES):
                store(sums, i * width + c, load(bias, panel * width + c))
        for tap in range(len(counts)):
            if counts[tap]:
                multiply(x, weight[panel, tap], sums, sums, source[tap], target[tap], counts[tap])
        _apply_epilogue(sums, panel * width, activation, residual, y)


@kernel
def _allocate_index_lists(tap_count: int, row_count: int) -> tuple[Array, Array, Array]:
    shape = tap_count, row_count + INDEX_PADDING
    return np.empty(shape, np.int32), np.empty(shape, np.int32), np.zeros(tap_count, np.int64)


@parallel_kernel
def conv(x: Array, weight: Array, table: Array, epilogue: Epilogue, norm: Array, y: Array) -> None:
    """`Backend.table_conv` into `y`.

    `norm` has no rows, or holds the weight and bias of a layer norm that precedes the residual.
    """
    bias, activation, residual = epilogue
    for tile in prange((len(y) + _TILE - 1) // _TILE):
        first, end = tile * _TILE, (tile + 1) * _TILE
        source, target, counts = _allocate_index_lists(len(table), _TILE)
        for tap in range(len(table)):
            counts[tap] = compact_occupied(table[tap, first:end], source[tap], target[tap])
        fused_residual = residual[first:first] if len(norm) else residual[first:end]
        _conv_tile(
            x, weight, source, target, counts, (bias, activation, fused_residual), y[first:end]
        )
        if len(norm):
            normalize_rows(y[first:end], norm[0], norm[1], residual[first:end], y[first:end])


@kernel
def _linear_tile(x: Array, weight: Array, epilogue: Epilogue, y: Array) -> None:
    (bias, activation, residual), width = epilogue, weight.shape[3]
    rows = x.view(weight.dtype)
    if weight.itemsize == 2:
        rows = np.empty((len(x), weight.shape[2]), weight.dtype)
        quantize(x, rows)
    sums, initial_sums = allocate_aligned(len(y) + 1, width, np.float32), bias.reshape(-1, 1, width)
    source, target = np.empty((2, len(y) + INDEX_PADDING), np.int32)
    for i in range(len(y)):
        source[i] = target[i] = i
    for panel in range(len(weight)):
        multiply(rows, weight[panel, 0], initial_sums[panel], sums, source, target, len(y))
        _apply_epilogue(sums, panel * width, activation, residual, y)


@parallel_kernel
def linear(x: Array, weight: Array, epilogue: Epilogue, y: Array) -> None:
    """`Backend.linear` into `y`. The width of `x` is a multiple of 16."""
    bias, activation, residual = epilogue
    for tile in prange((len(y) + _LINEAR_TILE - 1) // _LINEAR_TILE):
        first, end = tile * _LINEAR_TILE, (tile + 1) * _LINEAR_TILE
        _linear_tile(x[first:end], weight, (bias, activation, residual[first:end]), y[first:end])


@kernel
def sum_groups(
    x: Array, embedding: Array, starts: Array, rows: Array, taps: Array, groups: Array
) -> tuple[Array, Array]:
    """(27 * sites, in) group sums, and a (27, sites) table of their rows; -1 for an empty group."""
    site_count, width = len(starts) - 1, x.shape[1]
    sums = allocate_aligned(site_count * 27, width, np.float32)
    flat = sums.reshape(-1)
    for i in range(len(flat)):
        flat[i] = 0
    table = np.full((27, site_count), -1, np.int32)
    for site in range(site_count):
        for pair in range(np.uint64(starts[site]), np.uint64(starts[site + 1])):
            tap = np.uint64(taps[pair])
            slot = site * 27 + groups[tap]
            table[np.uint64(groups[tap]), site] = slot
            row = rows[pair] * width
            embedding_offset = taps[pair] * width
            offset = slot * width
            c = 0
            while True:  # usually one iteration, so a `for` loop's setup would cost more
                store(
                    sums,
                    offset + c,
                    load(sums, offset + c)
                    + (load(x, row + c) + load(embedding, embedding_offset + c)),
                )
                c += LANES
                if c == width:
                    break
    return sums, table


@parallel_kernel
def partition_conv(
    x: Array,
    weight: Array,
    embedding: Array,
    neighbor_lists: tuple[Array, Array, Array],
    groups: Array,
    epilogue: Epilogue,
    y: Array,
) -> None:
    """`Backend.partition_conv` into `y`. `groups` is the group of each tap."""
    (starts, rows, taps), (bias, activation, residual) = neighbor_lists, epilogue
    for tile in prange((len(y) + _GROUP_TILE - 1) // _GROUP_TILE):
        first, end = tile * _GROUP_TILE, (tile + 1) * _GROUP_TILE
        sums, table = sum_groups(x, embedding, starts[first : end + 1], rows, taps, groups)
        source, target, counts = _allocate_index_lists(27, _GROUP_TILE)
        for tap in range(27):
            counts[tap] = compact_occupied(table[tap], source[tap], target[tap])
        _conv_tile(
            sums,
            weight,
            source,
            target,
            counts,
            (bias, activation, residual[first:end]),
            y[first:end],
        )
