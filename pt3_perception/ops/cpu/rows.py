"""Kernels that reduce, normalize or copy rows, as `Backend` defines them."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.cpu.activations import exp2
from pt3_perception.ops.cpu.simd import LANES, load, store, sum_lanes
from pt3_perception.ops.jit import kernel, parallel_kernel, prange

_BLOCK_ROWS = 128
_LOG2_E = float(np.log2(np.e))


@parallel_kernel
def compute_bounds(points: Array) -> Array:
    bounds = np.empty((2, points.shape[1]), np.float32)
    for c in prange(points.shape[1]):
        low = high = points[0, c]
        for i in range(len(points)):
            low = points[i, c] if points[i, c] < low else low
            high = points[i, c] if points[i, c] > high else high
        bounds[0, c], bounds[1, c] = low, high
    return bounds


@kernel
def compute_moments(values: Array, rows: Array, count: int) -> tuple[Array, Array, Array]:
    width = values.shape[1]
    sizes = np.zeros(count, np.float32)
    totals = np.zeros((count, 2, width))
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        sizes[row] += 1
        for c in range(width):
            value = np.float64(values[i, c])
            totals[row, 0, c] += value
            totals[row, 1, c] += value * value
    mean, variance = np.empty((2, width, count), np.float32)  # callers work a column at a time
    for i in range(count):
        for c in range(width):
            average = totals[i, 0, c] / sizes[i]
            mean[c, i], variance[c, i] = average, max(totals[i, 1, c] / sizes[i] - average**2, 0)
    return sizes, mean.T, variance.T


@kernel
def pool_max(x: Array, parents: Array, count: int) -> Array:
    pooled = np.full((count, x.shape[1]), -np.inf, np.float32)
    for i in range(len(x)):
        maxima, row = pooled[parents[i]], x[i]
        for c in range(len(row)):
            maxima[c] = row[c] if row[c] > maxima[c] else maxima[c]
    return pooled


@kernel
def compute_pool_max_gradient(x: Array, parents: Array, pooled: Array, d_pooled: Array) -> Array:
    dx = np.empty_like(x)
    for i in range(len(x)):
        parent = np.uint64(parents[i])
        for c in range(x.shape[1]):
            dx[i, c] = d_pooled[parent, c] * (x[i, c] == pooled[parent, c])
    return dx


@parallel_kernel
def add_parents(x: Array, coarse: Array, parents: Array, y: Array) -> None:
    for i in prange(len(x)):
        parent = np.uint64(parents[i])
        for c in range(x.shape[1]):
            y[i, c] = x[i, c] + coarse[parent, c]


@parallel_kernel
def layer_norm(x: Array, weight: Array, bias: Array, residual: Array, eps: float, y: Array) -> None:
    """The width of `x` is a multiple of 16. An absent `residual` has no rows."""
    for block in prange((len(x) + _BLOCK_ROWS - 1) // _BLOCK_ROWS):
        first, end = block * _BLOCK_ROWS, (block + 1) * _BLOCK_ROWS
        normalize_rows(x[first:end], weight, bias, residual[first:end], y[first:end], eps)


@kernel
def normalize_rows(
    x: Array, weight: Array, bias: Array, residual: Array, y: Array, eps: float = 1e-5
) -> None:
    """Layer norm in three passes, so that one row's dependency chain does not stall the next."""
    width, inverse_width = x.shape[1], np.float32(1 / x.shape[1])
    means, scales = np.empty(len(x), np.float32), np.empty(len(x), np.float32)
    for i in range(len(x)):
        sums = load(x, i * width)
        for c in range(LANES, width, LANES):
            sums = sums + load(x, i * width + c)
        means[i] = sum_lanes(sums) * inverse_width
    for i in range(len(x)):
        centered = load(x, i * width) - means[i]
        squares = centered * centered
        for c in range(LANES, width, LANES):
            centered = load(x, i * width + c) - means[i]
            squares = squares + centered * centered
        scales[i] = np.float32(1) / np.sqrt(sum_lanes(squares) * inverse_width + np.float32(eps))
    for i in range(len(x)):
        for c in range(0, width, LANES):
            value = (load(x, i * width + c) - means[i]) * scales[i] * load(weight, c) + load(
                bias, c
            )
            store(
                y, i * width + c, value + load(residual, i * width + c) if len(residual) else value
            )


@parallel_kernel
def select_top_class(logits: Array, temperature: float) -> tuple[Array, Array, Array]:
    count, scale = len(logits), np.float32(_LOG2_E / temperature)
    class_ids = np.empty(count, np.uint8)
    confidence = np.empty(count + _BLOCK_ROWS, np.float32)
    probabilities = np.empty(logits.shape, np.float32)
    for block in prange((count + _BLOCK_ROWS - 1) // _BLOCK_ROWS):
        offset = block * _BLOCK_ROWS
        _select_top_class_block(
            logits[offset : offset + _BLOCK_ROWS],
            scale,
            class_ids[offset:],
            confidence[offset:],
            probabilities[offset:],
        )
    return class_ids, confidence[:count], probabilities


@kernel
def _select_top_class_block(
    logits: Array, scale: np.float32, class_ids: Array, confidence: Array, probabilities: Array
) -> None:
    columns = np.zeros(
        (logits.shape[1], _BLOCK_ROWS), np.float32
    )  # so that rows lie along the lanes
    for i in range(len(logits)):
        top_class, max_logit = 0, logits[i, 0]
        for c in range(len(columns)):
            value = columns[c, i] = logits[i, c]
            top_class, max_logit = (c if value > max_logit else top_class), max(max_logit, value)
        class_ids[i], confidence[i] = top_class, max_logit
    for i in range(0, len(logits), LANES):
        max_logits = load(confidence, i)
        sums = max_logits * 0
        for c in range(len(columns)):
            term = exp2((load(columns, c * _BLOCK_ROWS + i) - max_logits) * scale)
            store(columns, c * _BLOCK_ROWS + i, term)
            sums = sums + term
        store(confidence, i, 1 / sums)
    for i in range(len(logits)):
        for c in range(len(columns)):
            probabilities[i, c] = columns[c, i] * confidence[i]
