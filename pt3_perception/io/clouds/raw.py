"""`.bin` files: rows of floats with no header, so that the row's width must be detected.

The signs and exponents of a scan's values repeat with the period of its rows, since z and the
intensity are distributed unlike x and y. That holds whether or not the points are ordered.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.clouds.chunks import CloudChunks, read_packed_rows
from pt3_perception.io.clouds.columns import (
    COLUMNS_HINT,
    MAX_COLUMN_COUNT,
    infer_column_names,
    read_declared_columns,
)


@dataclass(frozen=True)
class _WidthRule:
    block_count: int = 96
    """Blocks that are sampled, spread over the file."""
    block_size: int = 48
    """Values per block: at least three rows."""
    min_evidence: float = 20.0
    """Log-likelihood ratio (nats) by which another width must beat the conventional one."""
    magnitudes: tuple[float, float] = (1e-7, 1e8)
    """Of a plausible nonzero coordinate (m). Bytes of another type mostly fall outside."""
    min_plausible_fraction: float = 0.9
    """Of the coordinates."""
    float64_fraction: float = 0.65
    """Of plausible values. The low word of a float64 is plausible at most half of the time."""
    max_distribution_distance: float = 0.25
    """Total variation distance within which two columns hold the same quantity."""
    max_azimuth_step: float = 0.05
    """Radians between consecutive points of an ordered scan."""


_RULE = _WidthRule()
_EXPONENTS = -6, 9  # clipped to this range, which covers 1 cm to 500 m
_SYMBOL_COUNT = 2 * (_EXPONENTS[1] - _EXPONENTS[0] + 1) + 1
_NUSCENES_NAMES = ("x", "y", "z", "intensity", "ring")
_COUNTS = np.arange(_RULE.block_count * _RULE.block_size)
# The log rising factorials of a Dirichlet(1/2) prior, by count.
_LOG_SYMBOL_WEIGHT = np.r_[0, np.log(_COUNTS + 0.5).cumsum()]
_LOG_COLUMN_WEIGHT = np.r_[0, np.log(_COUNTS + 0.5 * _SYMBOL_COUNT).cumsum()]


def read_raw(path: Path, chunk_size: int) -> CloudChunks:
    """Read packed rows, of the layout that is declared beside the file or else detected."""
    dtype = read_declared_columns(path) or _detect_layout(path)
    point_count, remainder = divmod(path.stat().st_size, dtype.itemsize)
    if remainder:
        raise ValueError(
            f"its size is not a multiple of its {dtype['x'].name} row of {dtype.itemsize} bytes, "
            f"so it is truncated; if its rows differ, {COLUMNS_HINT}"
        )
    return read_packed_rows(path, dtype, 0, point_count, chunk_size)


def _detect_layout(path: Path) -> np.dtype[Any]:
    """Return the rows' structured dtype. KITTI's 4 floats, or nuScenes' 5, win if in doubt."""
    is_nuscenes = path.name.lower().endswith(".pcd.bin")
    default_width = 5 if is_nuscenes else 4
    if (size := path.stat().st_size) < 8:
        return np.dtype([(name, "<f4") for name in _NUSCENES_NAMES[:default_width]])
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    values = content[: size // 4 * 4].view("<f4")
    if size % 8 == 0 and _is_float64(content.view("<f8")):
        values = content.view("<f8")
    width = _detect_width(values, default_width)
    rows = _sample_rows(values, width or default_width)
    if (
        len(rows) and _is_plausible(rows[:, :3]).mean() < _RULE.min_plausible_fraction
    ) or width == 2:
        raise ValueError(
            f"its values are not rows of float32 or float64 that start with x, y, z: {COLUMNS_HINT}"
            ", with any other type as in `ring:u2`"
        )
    if width is None and (rows[:, 3] < 0).any():
        raise ValueError(f"its values do not show how many floats a point has: {COLUMNS_HINT}")
    names = _NUSCENES_NAMES if is_nuscenes and rows.shape[1] == 5 else infer_column_names(rows)
    return np.dtype([(name, values.dtype) for name in names])


def _sample_rows(values: Array, width: int) -> Array:
    rows = values[: len(values) // width * width].reshape(-1, width)
    return rows[:: len(rows) // 512 | 1]


def _is_plausible(values: Array) -> Array:
    magnitudes, (low, high) = np.abs(values), _RULE.magnitudes
    return np.asarray(
        ~np.isfinite(values) | (values == 0) | (magnitudes > low) & (magnitudes < high)
    )


def _get_sample_indices(value_count: int) -> Array:
    if value_count <= _RULE.block_count * _RULE.block_size:
        return np.arange(value_count)
    starts = np.linspace(0, value_count - _RULE.block_size, _RULE.block_count).astype(np.int64)
    return (starts[:, None] + np.arange(_RULE.block_size)).ravel()


def _is_float64(doubles: Array) -> bool:
    """Whether `doubles` are plausible, while their low words, read as float32, are not."""
    sample = doubles[_get_sample_indices(len(doubles))]
    sample = sample[np.isfinite(sample) & (sample != 0)]
    low_words = sample.view("<f4")[::2]
    low_words, fraction = low_words[low_words != 0], _RULE.float64_fraction
    return bool(
        _is_plausible(sample).sum() > fraction * len(sample)
        and _is_plausible(low_words).sum() <= fraction * len(low_words)
    )


def _to_symbols(values: Array) -> Array:
    """The sign and the exponent of each value, as an index; 0 for zero and for non-finite ones."""
    exponents = np.frexp(values)[1].clip(*_EXPONENTS) - _EXPONENTS[0]
    return np.where(np.isfinite(values) & (values != 0), 1 + 2 * exponents + (values < 0), 0)


def _count_symbols(symbols: Array, columns: Array, width: int) -> Array:
    """(width, symbol) histogram."""
    counts = np.bincount(columns * _SYMBOL_COUNT + symbols, minlength=width * _SYMBOL_COUNT)
    return counts.reshape(width, _SYMBOL_COUNT)


def _detect_width(values: Array, default_width: int) -> int | None:
    """The period that best predicts the values' symbols; None if they show no period."""
    indices = _get_sample_indices(len(values))
    symbols, log_likelihoods = _to_symbols(values[indices]), {}
    for width in range(1, MAX_COLUMN_COUNT + 1):
        counts = _count_symbols(symbols, indices % width, width)
        log_likelihoods[width] = (
            _LOG_SYMBOL_WEIGHT[counts].sum() - _LOG_COLUMN_WEIGHT[counts.sum(axis=1)].sum()
        )
    best_width = max(log_likelihoods, key=log_likelihoods.__getitem__)
    if best_width == 1:
        return None
    is_close = log_likelihoods[best_width] - log_likelihoods[default_width] < _RULE.min_evidence
    if is_close and len(values) % default_width == 0:
        return default_width
    # Beams that fire alternately up and down give a period of several rows.
    rows = _sample_rows(values, best_width)
    divisors = (width for width in range(3, best_width) if best_width % width == 0)
    return next((width for width in divisors if _holds_points(rows, width)), best_width)


def _holds_points(rows: Array, width: int) -> bool:
    """Whether the second group of `width` columns starts with an x and a y, like the first."""
    first, second = rows[:, :2], rows[:, width : width + 2]
    is_valid = np.isfinite(first + second).all(axis=1) & first.any(axis=1) & second.any(axis=1)
    first, second = first[is_valid], second[is_valid]
    lengths = np.linalg.norm(rows[is_valid, width : width + 3], axis=1)
    if np.allclose(lengths, 1, atol=0.02):  # ray directions have the points' azimuths
        return False
    steps = np.arctan2(*first.T) - np.arctan2(*second.T)
    if np.median(np.cos(steps)) > math.cos(_RULE.max_azimuth_step):
        return True
    columns = np.tile([0, 1], len(first))
    counts = [_count_symbols(_to_symbols(xy.ravel()), columns, 2) for xy in (first, second)]
    distance = np.abs(counts[0] - counts[1]).sum() / (2 * len(columns))
    return bool(distance < _RULE.max_distribution_distance)
