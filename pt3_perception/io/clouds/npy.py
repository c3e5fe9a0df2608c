"""Reader for `numpy.save` files. Nothing is unpickled."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.clouds.chunks import CloudChunks
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.columns import MAX_COLUMN_COUNT, name_columns


def read_npy(path: Path, chunk_size: int) -> CloudChunks:
    """Read a structured array, or rows or an image of columns, which may be on the first axis."""
    array = np.asarray(np.lib.format.open_memmap(path, "r"))
    if array.dtype.names:
        columns = {name: array[name] for name in array.dtype.names}
    else:
        array = _move_columns_last(array)
        first_rows = (
            array.reshape(-1, array.shape[-1]) if array.ndim == 2 else array[len(array) // 2]
        )
        names = name_columns(path, first_rows)
        columns = {name: array[..., index] for index, name in enumerate(names)}
    shape = array.shape if array.dtype.names else array.shape[:-1]
    columns = {name: values for name, values in columns.items() if values.dtype.kind in "biuf"}
    if not columns:
        raise ValueError(f"its dtype {array.dtype} has no numeric field")
    layout = [
        (name, _get_field_dtype(values.dtype), values.shape[len(shape) :])
        for name, values in columns.items()
    ]
    point_count = int(np.prod(shape))

    def read_chunks() -> Iterator[Cloud]:
        flat_columns = {name: columns[name].reshape(point_count, *dims) for name, _, dims in layout}
        for start in range(0, max(point_count, 1), chunk_size):
            points = np.empty(min(chunk_size, point_count - start), layout)
            for name, values in flat_columns.items():
                points[name] = values[start : start + chunk_size]
            is_organized = len(shape) == 2 and len(points) == point_count
            yield Cloud(points.reshape(shape) if is_organized else points[None])

    return point_count, read_chunks()


def _move_columns_last(array: Array) -> Array:
    """Return (N, C) or (H, W, C), for C from 3 to `MAX_COLUMN_COUNT`."""
    if array.dtype.kind in "iuf" and array.ndim in (2, 3):
        array = array[0] if array.ndim == 3 and len(array) == 1 else array
        is_pose_stack = array.ndim == 3 and array.shape[1:] in ((3, 4), (4, 4))
        for candidate in array, np.moveaxis(array, 0, -1):
            if 3 <= candidate.shape[-1] <= MAX_COLUMN_COUNT and not is_pose_stack:
                return candidate if len(candidate) else candidate.reshape(0, candidate.shape[-1])
    raise ValueError(
        f"it holds {array.dtype} of shape {array.shape}; a cloud is (N, C), (C, N) or (H, W, C) "
        f"numbers with C from 3 to {MAX_COLUMN_COUNT}, or a structured array with x, y and z"
    )


def _get_field_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The nearest type that a PointCloud2 field can have."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")
