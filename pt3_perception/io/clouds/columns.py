"""The meaning of columns that a file does not name: from `columns.txt`, or from their values."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.text_files import open_text

COLUMNS_FILE = "columns.txt"
COLUMNS_HINT = (
    f"name the columns in a file {COLUMNS_FILE} in the same directory, as in `x y z intensity ring`"
)
MAX_COLUMN_COUNT = 16
"""Of a layout that is detected. `COLUMNS_FILE` may name more."""
_MAX_COLUMNS_FILE_CHARACTERS = 2**12


@dataclass(frozen=True)
class _ColumnRule:
    sample_size: int = 1000
    """Rows that are examined."""
    min_index_rows: int = 8
    """Fewer distinct integers than this may be coordinates by coincidence."""
    min_stamp: float = 1e8
    """No coordinate on Earth is this large, in meters."""
    max_color_ratio: float = 1.5
    """Between the maxima of red, green and blue."""


_RULE = _ColumnRule()


def read_declared_columns(path: Path) -> np.dtype[Any] | None:
    """Return the row layout that `COLUMNS_FILE` declares for the cloud file `path`, if it exists.

    Each entry is `name` or `name:type`, with a NumPy type that defaults to float32.
    """
    if not (columns_path := path.with_name(COLUMNS_FILE)).is_file():
        return None
    with open_text(columns_path) as file:
        entries = file.read(_MAX_COLUMNS_FILE_CHARACTERS).lower().replace(",", " ").split()
    try:
        fields = [entry.partition(":") for entry in entries]
        dtype = np.dtype([(name, type_name or "<f4") for name, _, type_name in fields])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{columns_path} is invalid: {error}") from error
    names = dtype.names or ()
    if not set("xyz") <= set(names) or any(dtype[name].kind not in "fiu" for name in names):
        raise ValueError(f"{columns_path} must name x, y and z, and only numeric types")
    return dtype


def name_columns(path: Path, rows: Array) -> tuple[str, ...]:
    """Name each column of the (N, C) `rows` of `path`: as declared, or else by their values."""
    if (dtype := read_declared_columns(path)) is None:
        return infer_column_names(rows)
    if len(names := dtype.names or ()) != rows.shape[1]:
        raise ValueError(f"it has {rows.shape[1]} columns, but {COLUMNS_FILE} names {len(names)}")
    return names


def infer_column_names(rows: Array) -> tuple[str, ...]:
    """Name the (N, C) `rows`: an optional index or stamp, x, y, z, and an optional intensity."""
    sample = rows[:: len(rows) // _RULE.sample_size + 1].astype(np.float64)
    names = [*"xyz"]
    if sample.shape[1] > 3 and len(sample):
        if is_stamp(sample[:, 0]):
            names.insert(0, "time")
        elif np.isnan(sample[:, 0]).all() and np.isfinite(sample[:, 1]).any():
            names.insert(0, "name")
        elif _is_index(sample):
            names.insert(0, "index")
    extra = sample[:, len(names) :]
    has_triples = extra.shape[1] % 3 == 0
    if not _is_color_or_normal(extra[:, :3]) or (
        not has_triples and _is_color_or_normal(extra[:, 1:4])
    ):
        names.append("intensity")
    names += [f"column_{index}" for index in range(len(names), rows.shape[1])]
    return tuple(names[: rows.shape[1]])


def is_integral(values: Array) -> bool:
    """Whether all finite `values` are integers."""
    finite = values[np.isfinite(values)]
    return bool((finite == np.rint(finite)).all())


def is_stamp(values: Array) -> bool:
    """Whether all `values` are too large for coordinates, as Unix times are."""
    return bool((values > _RULE.min_stamp).all())


def _is_index(sample: Array) -> bool:
    """Whether the first column has distinct natural numbers, and the next two have fractions."""
    first = sample[:, 0]
    is_count = len(first) > 2 and first[0] in (0, 1) and (np.diff(first) == 1).all()
    is_distinct = _RULE.min_index_rows <= len(np.unique(first)) == len(first)
    is_natural = (first >= 0).all() and is_integral(first)
    has_fractions = not any(map(is_integral, sample[:, 1:3].T))
    return bool((is_count or is_distinct) and is_natural and has_fractions)


def _is_color_or_normal(columns: Array) -> bool:
    """Whether the (N, <= 3) `columns` are unit vectors, or three channels of a common range."""
    columns = columns[np.isfinite(columns).all(axis=1) & columns.any(axis=1)]
    if columns.shape[1] < 3 or not len(columns):
        return False
    is_normal = np.allclose(np.linalg.norm(columns, axis=1), 1, atol=0.02)
    maxima = columns.max(axis=0)
    is_color = columns.min() >= 0 and maxima.max() <= _RULE.max_color_ratio * maxima.min()
    is_8_bit = is_integral(columns) and columns.min() >= 0 and 128 <= maxima.min() <= 255
    return bool(is_normal or is_color or is_8_bit)
