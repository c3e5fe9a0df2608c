"""Patch attention for heads of 16 channels, with an online softmax over blocks of keys.

Queries lie along the SIMD lanes, so the softmax needs no horizontal reduction.
"""

from __future__ import annotations

import math

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.cpu.activations import exp2
from pt3_perception.ops.cpu.gemm import INDEX_PADDING, MAX_VECTORS, allocate_aligned, multiply
from pt3_perception.ops.cpu.simd import LANES, load, maximum, store, store_pair
from pt3_perception.ops.jit import kernel, parallel_kernel, prange

HEAD_WIDTH = LANES
_QUERY_BLOCK = min(MAX_VECTORS, 2) * LANES
_KEY_BLOCK = 128
_SCALE = math.log2(math.e) / math.sqrt(HEAD_WIDTH)
_MASKED_SCORE = -1e30


@parallel_kernel
def patch_attention(qkv: Array, order: Array, patch: int, dtype_template: Array, y: Array) -> None:
    """`Backend.patch_attention` into `y`. Products use the dtype of `dtype_template`."""
    heads = y.shape[1] // HEAD_WIDTH
    for job in prange((len(y) + patch - 1) // patch * heads):
        first, head = np.int64(job) // heads * patch, np.int64(job) % heads
        end = min(first + patch, len(y))
        _attend_one_head(
            qkv, order[first:end], order[end - patch : end], head * HEAD_WIDTH, dtype_template, y
        )


@kernel
def _pack_keys_and_values(
    qkv: Array, rows: Array, column: int, dtype_template: Array
) -> tuple[Array, Array]:
    """Keys as rows, and values transposed to HEAD_WIDTH rows per block. Both are zero-padded."""
    block_count, width = (len(rows) + _KEY_BLOCK - 1) // _KEY_BLOCK, qkv.shape[1] // 3
    keys = allocate_aligned(block_count * _KEY_BLOCK, HEAD_WIDTH, dtype_template.dtype)
    values = allocate_aligned(block_count * HEAD_WIDTH, _KEY_BLOCK, dtype_template.dtype)
    keys[len(rows) :], values[-HEAD_WIDTH:] = 0, 0
    value = np.empty(HEAD_WIDTH, dtype_template.dtype)
    for i, row in enumerate(rows):
        store(keys, i * HEAD_WIDTH, load(qkv, (3 * row + 1) * width + column))
        store(value, 0, load(qkv, (3 * row + 2) * width + column))
        for c in range(HEAD_WIDTH):
            values[np.uint64(i // _KEY_BLOCK * HEAD_WIDTH + c), np.uint64(i % _KEY_BLOCK)] = value[
                c
            ]
    return keys, values


@kernel
def _attend_one_head(
    qkv: Array, query_rows: Array, key_rows: Array, column: int, dtype_template: Array, y: Array
) -> None:
    """Attend within one patch, for the head whose channels start at `column`."""
    keys, values = _pack_keys_and_values(qkv, key_rows, column, dtype_template)
    queries = allocate_aligned(HEAD_WIDTH, _QUERY_BLOCK, dtype_template.dtype)
    weights = allocate_aligned(_KEY_BLOCK, _QUERY_BLOCK, dtype_template.dtype)
    scores = allocate_aligned(_KEY_BLOCK + 1, _QUERY_BLOCK, np.float32)
    accumulator = allocate_aligned(HEAD_WIDTH + 1, _QUERY_BLOCK, np.float32)
    zeros = np.zeros((1, _QUERY_BLOCK), np.float32)
    softmax_state = np.empty((2, _QUERY_BLOCK), np.float32)
    indices = np.empty((4, _KEY_BLOCK + INDEX_PADDING), np.int32)
    for i in range(_KEY_BLOCK):
        indices[:, i] = i
    for first in range(0, len(query_rows), _QUERY_BLOCK):
        rows = query_rows[first : first + _QUERY_BLOCK]
        for i in range(_QUERY_BLOCK):
            for c in range(HEAD_WIDTH):
                accumulator[c, i] = qkv[
                    np.uint64(rows[min(i, len(rows) - 1)]), np.uint64(column + c)
                ] * np.float32(_SCALE)
        for lane in range(0, _QUERY_BLOCK, LANES):
            for c in range(0, HEAD_WIDTH, 2):
                store_pair(
                    queries,
                    c,
                    lane,
                    load(accumulator, c * _QUERY_BLOCK + lane),
                    load(accumulator, (c + 1) * _QUERY_BLOCK + lane),
                )
        accumulator[:], softmax_state[0], softmax_state[1] = 0, _MASKED_SCORE, 0
        for block in range(len(keys) // _KEY_BLOCK):
            multiply(
                keys[block * _KEY_BLOCK :],
                queries,
                zeros,
                scores,
                indices[0],
                indices[1],
                _KEY_BLOCK,
            )
            scores[len(key_rows) - block * _KEY_BLOCK : _KEY_BLOCK] = _MASKED_SCORE
            _update_softmax(scores, softmax_state, accumulator, weights)
            multiply(
                values[block * HEAD_WIDTH :],
                weights,
                accumulator,
                accumulator,
                indices[2],
                indices[3],
                HEAD_WIDTH,
            )
        for i, row in enumerate(rows):
            inverse_total = np.float32(1) / softmax_state[1, i]
            for c in range(HEAD_WIDTH):
                y[np.uint64(row), np.uint64(column + c)] = accumulator[c, i] * inverse_total


@kernel
def _update_softmax(
    scores: Array, softmax_state: Array, accumulator: Array, weights: Array
) -> None:
    """Convert a block's `scores` to `weights`. `softmax_state` is each query's maximum and sum."""
    for lane in range(0, _QUERY_BLOCK, LANES):
        even = odd = previous_max = load(softmax_state, lane)
        for key in range(0, _KEY_BLOCK, 2):
            even = maximum(even, load(scores, key * _QUERY_BLOCK + lane))
            odd = maximum(odd, load(scores, (key + 1) * _QUERY_BLOCK + lane))
        new_max = maximum(even, odd)
        rescale = exp2(previous_max - new_max)
        for c in range(HEAD_WIDTH):
            store(
                accumulator,
                c * _QUERY_BLOCK + lane,
                load(accumulator, c * _QUERY_BLOCK + lane) * rescale,
            )
        total = load(softmax_state, _QUERY_BLOCK + lane) * rescale
        for key in range(0, _KEY_BLOCK, 2):
            a = exp2(load(scores, key * _QUERY_BLOCK + lane) - new_max)
            b = exp2(load(scores, (key + 1) * _QUERY_BLOCK + lane) - new_max)
            store_pair(weights, key, lane, a, b)
            total = total + (a + b)
        store(softmax_state, lane, new_max)
        store(softmax_state, _QUERY_BLOCK + lane, total)
