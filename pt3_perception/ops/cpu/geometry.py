"""Kernels on voxel keys: sorting, curves and neighbor search, as `Backend` defines them."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.cpu.simd import LANES, count_below
from pt3_perception.ops.jit import kernel, parallel_kernel, prange
from pt3_perception.ops.keys import AXIS_BITS, AXIS_MASK
from pt3_perception.ops.sites import Triple

_RADIX_BITS = 11
_BLOCK_ROWS = 1024
_SENTINEL_KEY = 2**63 - 1


@parallel_kernel
def compute_voxel_keys(points: Array, low: Array, voxel_size: Array, shape: Array) -> Array:
    keys = np.empty(len(points), np.int64)
    for i in prange(len(points)):
        key = 0
        for axis in range(3):
            index = np.floor(points[i, axis] / voxel_size[axis]) - low[axis]
            key = (key << AXIS_BITS) + int(min(max(index, 0), shape[axis] - 1))
        keys[i] = key
    return keys


@kernel
def argsort(keys: Array) -> Array:
    """A stable radix sort of non-negative `keys` that skips the bits that all have in common."""
    varying_bits = 0
    for key in keys:
        varying_bits |= key ^ keys[0]
    order, scratch = np.arange(len(keys)), np.empty(len(keys), np.int64)
    digit_mask = (1 << _RADIX_BITS) - 1
    shift = 0
    while shift < 63 and varying_bits >> shift:
        while not (varying_bits >> shift) & 1:
            shift += 1
        starts = np.zeros(digit_mask + 2, np.int64)
        for key in keys:
            starts[((key >> shift) & digit_mask) + 1] += 1
        starts = np.cumsum(starts)
        for row in order:
            digit = (keys[row] >> shift) & digit_mask
            scratch[starts[digit]] = row
            starts[digit] += 1
        order, scratch = scratch, order
        shift += _RADIX_BITS
    return order


@kernel
def unique(keys: Array) -> tuple[Array, Array]:
    # Successive returns of a beam often share a voxel, so sort runs instead of points.
    runs, rows = np.empty_like(keys), np.empty_like(keys)
    count, previous = 0, -1
    for i in range(len(keys)):
        count += keys[i] != previous
        previous = runs[count - 1] = keys[i]
        rows[i] = count - 1
    unique_keys, run_rows = np.empty(count, np.int64), np.empty(count, np.int64)
    order = argsort(runs[:count])
    count, previous = 0, -1
    for run in order:
        count += runs[run] != previous
        unique_keys[count - 1] = runs[run]
        previous = unique_keys[count - 1]
        run_rows[run] = count - 1
    for i in range(len(keys)):
        rows[i] = run_rows[rows[i]]
    return unique_keys[:count], rows


@kernel
def compute_curve_codes(coords: Array, depth: int, curve: int) -> Array:
    codes = np.empty(len(coords), np.int64)
    for i in range(len(coords)):
        a, b, c = coords[i, curve % 2], coords[i, 1 - curve % 2], coords[i, 2]
        for bit in range(depth - 1 if curve >= 2 else 0, 0, -1):
            lower_bits = (1 << bit) - 1
            a ^= lower_bits * ((a >> bit) & 1)
            a, b = _apply_hilbert_step(a, b, bit)
            a, c = _apply_hilbert_step(a, c, bit)
        code = 0
        for bit in range(depth):
            code |= ((a >> bit & 1) << 2 | (b >> bit & 1) << 1 | (c >> bit & 1)) << 3 * bit
        if curve >= 2:
            for shift in (1, 2, 4, 8, 16, 32):
                code ^= code >> shift
        codes[i] = code
    return codes


@kernel
def _apply_hilbert_step(first: int, other: int, bit: int) -> tuple[int, int]:
    lower_bits, is_set = (1 << bit) - 1, (other >> bit) & 1
    swap = (first ^ other) & lower_bits * (1 - is_set)
    return first ^ (lower_bits * is_set) ^ swap, other ^ swap


@parallel_kernel
def build_neighbor_table(
    source: Array, target: Array, size: Triple, stride: Triple, padding: Triple, dilation: int
) -> Array:
    """Both key arrays are sorted, so one cursor per (x, y) kernel column finds every neighbor."""
    table = np.empty((size[0] * size[1] * size[2], len(target)), np.int32)
    padded_source = np.concatenate((source, np.full(LANES, _SENTINEL_KEY)))
    column_offsets = np.empty(size[0] * size[1], np.int64)
    for column in range(len(column_offsets)):
        column_offsets[column] = (
            ((column // size[1]) << 2 * AXIS_BITS) + ((column % size[1]) << AXIS_BITS)
        ) * dilation
    for block in prange((len(target) + _BLOCK_ROWS - 1) // _BLOCK_ROWS):
        first = np.int64(block) * _BLOCK_ROWS
        corners = _compute_corner_keys(target[first : first + _BLOCK_ROWS], stride, padding)
        _fill_table_block(padded_source, corners, column_offsets, dilation, table, first)
    return table


@kernel
def _compute_corner_keys(keys: Array, stride: Triple, padding: Triple) -> Array:
    """The input key of tap 0 for each of the output `keys`."""
    corners = np.empty_like(keys)
    for i, key in enumerate(keys):
        x = (key >> 2 * AXIS_BITS) * stride[0] - padding[0]
        y = (key >> AXIS_BITS & AXIS_MASK) * stride[1] - padding[1]
        corners[i] = (
            (x << 2 * AXIS_BITS) + (y << AXIS_BITS) + (key & AXIS_MASK) * stride[2] - padding[2]
        )
    return corners


@kernel
def _fill_table_block(
    source: Array,
    corners: Array,
    column_offsets: Array,
    dilation: int,
    table: Array,
    first: int | np.int64,
) -> None:
    """Fill `table` from target `first` on. The cursors are interleaved, to hide load latency."""
    height, one = len(table) // len(column_offsets), np.uint64(1)  # unsigned: no wraparound check
    cursors = np.searchsorted(source, corners[0] + column_offsets).astype(np.uint64)
    for i in range(len(corners)):
        for column in range(len(column_offsets)):
            query_key, row = corners[i] + column_offsets[column], cursors[column]
            row += count_below(source, row, query_key)
            while source[row] < query_key:
                row += count_below(source, row, query_key)
            cursors[column] = row
            if height == 3 and dilation == 1:  # the usual kernel, unrolled
                for z in range(3):
                    is_match = source[row] == query_key + z
                    table[np.uint64(3 * column + z), np.uint64(first + i)] = np.int32(row) | (
                        np.int32(is_match) - 1
                    )
                    row += np.uint64(is_match)
                continue
            for z in range(height):
                while dilation > 1 and source[row] < query_key:
                    row += one
                is_match = source[row] == query_key
                table[np.uint64(column * height + z), np.uint64(first + i)] = np.int32(row) | (
                    np.int32(is_match) - 1
                )
                row += np.uint64(is_match)
                query_key += dilation


@kernel
def transpose_table(table: Array, source_count: int) -> Array:
    transposed = np.full((len(table), source_count), -1, np.int32)
    for tap in range(len(table)):
        for target, row in enumerate(table[tap]):
            if row >= 0:
                transposed[tap, row] = target
    return transposed


@parallel_kernel
def build_neighbor_lists(keys: Array, size: int) -> tuple[Array, Array, Array]:
    block_count = (len(keys) + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    starts = np.zeros(len(keys) + 1, np.int64)
    parts = [(np.empty(0, np.int32), np.empty(0, np.int16)) for _ in range(block_count)]
    for block in prange(block_count):
        first = np.int64(block) * _BLOCK_ROWS
        parts[np.int64(block)] = _build_list_block(
            keys, first, size, starts[first + 1 : first + 1 + _BLOCK_ROWS]
        )
    for block_start in range(0, len(keys), _BLOCK_ROWS):
        starts[block_start + 1 : block_start + 1 + _BLOCK_ROWS] += starts[block_start]
    rows, taps = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.int16)
    for block in prange(block_count):
        block_rows, block_taps = parts[np.int64(block)]
        start = starts[block * _BLOCK_ROWS]
        for i in range(len(block_rows)):
            rows[np.uint64(start + i)], taps[np.uint64(start + i)] = block_rows[i], block_taps[i]
    return starts, rows, taps


@kernel
def _build_list_block(
    keys: Array, begin: int | np.int64, size: int, ends: Array
) -> tuple[Array, Array]:
    """Rows and taps for `len(ends)` sites from `begin`; `ends` receives the cumulative counts.

    Sites with the same x and y have the same candidates, which are gathered once for all of them.
    """
    radius, count, stop = size // 2, np.uint64(len(keys)), begin + len(ends)
    rows, taps = np.empty(64 * _BLOCK_ROWS, np.int32), np.empty(64 * _BLOCK_ROWS, np.int16)
    candidate_rows, candidate_z, candidate_taps = np.empty((3, len(keys)), np.int32)
    column_offsets = ((np.arange(size) - radius) << AXIS_BITS) - radius
    cursors = np.searchsorted(
        keys, ((keys[begin] >> AXIS_BITS) + column_offsets) << AXIS_BITS
    ).astype(np.uint64)
    first, entry_count, one = begin, np.uint64(0), np.uint64(1)
    while first < stop:
        column, end, candidate_count = keys[first] >> AXIS_BITS, first, np.uint64(0)
        while end < stop and keys[end] >> AXIS_BITS == column:
            end += 1
        for dx in range(size):
            low, row = column + column_offsets[dx], cursors[dx]
            while row < count and keys[row] >> AXIS_BITS < low:
                row += one
            cursors[dx] = row
            while row < count and keys[row] >> AXIS_BITS < low + size:
                candidate_rows[candidate_count] = row
                candidate_z[candidate_count] = keys[row] & AXIS_MASK
                candidate_taps[candidate_count] = (
                    dx * size + (keys[row] >> AXIS_BITS) - low
                ) * size
                candidate_count, row = candidate_count + one, row + one
        while entry_count + (end - first) * min(int(candidate_count), size**3) >= len(rows):
            rows, taps = np.concatenate((rows, rows)), np.concatenate((taps, taps))
        for site in range(first, end):
            min_z = (keys[site] & AXIS_MASK) - radius
            for j in range(candidate_count):
                dz = candidate_z[j] - min_z
                rows[entry_count], taps[entry_count] = candidate_rows[j], candidate_taps[j] + dz
                entry_count += np.uint64(np.uint64(dz) < np.uint64(size))
            ends[site - begin] = entry_count
        first = end
    return rows[:entry_count], taps[:entry_count]


@kernel
def list_strided_keys(
    keys: Array, size: Triple, stride: Triple, padding: Triple, shape: Triple
) -> Array:
    """The keys of the output voxels whose receptive fields hold each site, with duplicates."""
    max_outputs_per_input = 1
    for axis in range(3):
        max_outputs_per_input *= (size[axis] + stride[axis] - 1) // stride[axis]
    output_keys, count = np.empty(max_outputs_per_input * len(keys), np.int64), 0
    for key in keys:
        x0, x1 = _get_output_range(key >> 2 * AXIS_BITS, size[0], stride[0], padding[0], shape[0])
        y0, y1 = _get_output_range(
            key >> AXIS_BITS & AXIS_MASK, size[1], stride[1], padding[1], shape[1]
        )
        z0, z1 = _get_output_range(key & AXIS_MASK, size[2], stride[2], padding[2], shape[2])
        for x in range(x0, x1):
            for y in range(y0, y1):
                for z in range(z0, z1):
                    output_keys[count] = (x << 2 * AXIS_BITS) + (y << AXIS_BITS) + z
                    count += 1
    return output_keys[:count]


@kernel
def _get_output_range(
    index: int, size: int, stride: int, padding: int, limit: int
) -> tuple[int, int]:
    """The half-open range of outputs that read input `index`, along one axis."""
    first = np.uint32(max(index + padding - size + stride, 0)) // np.uint32(stride)
    return int(first), min(int(np.uint32(index + padding) // np.uint32(stride)) + 1, limit)
