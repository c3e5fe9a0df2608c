"""Lines of numbers, parsed in small batches: as strings, they take many times their size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.clouds.point_times import TIME_FIELDS
from pt3_perception.io.text_files import iterate_lines

_BATCH_CHARACTERS = 2**20
_MAX_FLOAT32_VALUE = 1e4  # up to which float32 resolves a millimeter, or a millisecond
RowParser = Callable[[list[str]], Array]
"""Parses lines into an array with one row for each. Raises ValueError for an invalid line."""


@contextmanager
def open_data_lines(path: Path, offset: int) -> Iterator[Iterator[str]]:
    """Open the non-blank lines that follow a header of `offset` bytes."""
    with path.open(encoding="latin-1") as file:
        file.seek(offset)
        yield filter(str.strip, iterate_lines(file))


def parse_chunks(
    lines: Iterable[str], parse: RowParser, chunk_size: int, expected_count: int | None = None
) -> Iterator[Array]:
    """Yield the parsed `lines` in chunks of `chunk_size` rows; the last may be shorter.

    With `expected_count`, that many lines are consumed, and fewer are an error.
    """
    lines, row_count = iter(lines), 0
    while True:
        batches, end = [], row_count + chunk_size
        end = end if expected_count is None else min(end, expected_count)
        while row_count < end and (batch := _take_batch(lines, end - row_count)):
            batches.append(_parse_batch(batch, parse, row_count))
            row_count += len(batch)
        if row_count < end and expected_count is not None:
            raise ValueError(f"it declares {expected_count:,} points but holds {row_count:,}")
        if not batches:
            return
        yield np.concatenate(batches)


def to_declared_types(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert (N, C) float64 `values` to (N,) rows of the structured `dtype`.

    Large coordinates and times stay float64: text can be more precise than its declared type.
    """
    columns = dict(zip(dtype.names or (), values.T, strict=True))
    wide_names = [
        name
        for name, column in columns.items()
        if name.lower() in (*"xyz", *TIME_FIELDS) and (np.abs(column) > _MAX_FLOAT32_VALUE).any()
    ]
    rows = np.empty(len(values), [(n, "f8" if n in wide_names else dtype[n]) for n in columns])
    for name, column in columns.items():
        rows[name] = column
    return rows


def _take_batch(lines: Iterator[str], max_count: int) -> list[str]:
    batch, length = [], 0
    for line in lines:
        batch.append(line)
        length += len(line)
        if length > _BATCH_CHARACTERS or len(batch) == max_count:
            break
    return batch


def _parse_batch(batch: list[str], parse: RowParser, first_index: int) -> Array:
    """Parse `batch`. On an error, bisect it to name the first invalid row by its file index."""
    try:
        return parse(batch)
    except (ValueError, IndexError) as error:
        if len(batch) == 1:
            raise ValueError(
                f"its data row {first_index + 1:,} is incomplete or not numeric: {batch[0][:80]!r}"
            ) from error
    half = len(batch) // 2
    first_half = _parse_batch(batch[:half], parse, first_index)
    return np.concatenate([first_half, _parse_batch(batch[half:], parse, first_index + half)])
