"""Chunked reading, shared by the cloud file readers."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pt3_perception.io.clouds.cloud import Cloud

CloudChunks = tuple[int | None, Iterator[Cloud]]
"""The header's point count (None if the format has none), and a lazy iterator over the chunks."""


def require_file_size(path: Path, min_bytes: int, point_count: int) -> None:
    """Reject a header whose `point_count` needs more bytes than exist, before any allocation."""
    if (size := path.stat().st_size) < min_bytes:
        raise ValueError(
            f"it declares {point_count:,} points, more than its {size:,} bytes can hold"
        )


def read_packed_rows(
    path: Path, dtype: np.dtype[Any], offset: int, count: int, chunk_size: int
) -> CloudChunks:
    """Read `count` contiguous rows of `dtype` from the byte `offset`. Yields at least one chunk."""
    require_file_size(path, offset + count * dtype.itemsize, count)
    chunks = (
        np.fromfile(
            path, dtype, min(chunk_size, count - start), offset=offset + start * dtype.itemsize
        )
        for start in range(0, max(count, 1), chunk_size)
    )
    return count, (Cloud(rows[None]) for rows in chunks)


def split_cloud(cloud: Cloud, chunk_size: int) -> Iterator[Cloud]:
    """Split into chunks of at most `chunk_size` points. A cloud that fits keeps its shape."""
    if cloud.points.size <= chunk_size:
        yield cloud
    else:
        rows = cloud.points.ravel()
        yield from (
            Cloud(rows[None, start : start + chunk_size])
            for start in range(0, len(rows), chunk_size)
        )
