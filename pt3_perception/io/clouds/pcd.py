"""PCD reader. pypcd4's own parser rejects old versions and tabs, and trusts a header's sizes."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.clouds.chunks import (
    CloudChunks,
    read_packed_rows,
    require_file_size,
    split_cloud,
)
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.sensor_pose import make_sensor_pose
from pt3_perception.io.clouds.text_rows import open_data_lines, parse_chunks, to_declared_types


@dataclass(frozen=True)
class _HeaderLimits:
    """Bounds that keep a corrupt header from causing a huge allocation."""

    max_bytes: int = 2**16
    """Of the header: the search for its DATA line stops here."""
    max_values_per_point: int = 10_000
    """The sum of COUNT, since each value becomes a dtype field."""
    max_compression_ratio: int = 90
    """LZF's upper bound, which gives the minimum file size for a point count."""


_LIMITS = _HeaderLimits()


def read_pcd(path: Path, chunk_size: int) -> CloudChunks:
    """Return the point count, and chunks of at most `chunk_size` points.

    An organized cloud that fits in one chunk keeps its height and width.
    """
    metadata, sensor_pose, offset = _read_header(path)
    dtype, count = metadata.build_dtype(), metadata.points
    if metadata.data == "binary" or not count:
        clouds = read_packed_rows(path, dtype, offset, count, chunk_size)[1]
    elif metadata.data == "ascii":
        require_file_size(path, offset + 2 * count * len(dtype) - 1, count)
        clouds = _read_ascii(path, dtype, offset, count, chunk_size)
    else:
        require_file_size(
            path, offset + 8 + count * dtype.itemsize // _LIMITS.max_compression_ratio, count
        )
        clouds = _read_compressed(path, offset, count * dtype.itemsize, chunk_size)
    height = metadata.height if 0 < metadata.height * metadata.width == count <= chunk_size else 1
    return count, (
        Cloud(cloud.points.reshape(height, -1), sensor_pose=sensor_pose) for cloud in clouds
    )


def _read_header(path: Path) -> tuple[Any, Array | None, int]:
    """Return the pypcd4 `MetaData`, the VIEWPOINT as a 4x4 pose, and the data's byte offset."""
    from pypcd4 import MetaData

    entries: dict[str, list[str]] = {}
    with path.open("rb") as file:
        while "DATA" not in entries:
            line = file.readline(_LIMITS.max_bytes)
            if not line or file.tell() > _LIMITS.max_bytes:
                raise ValueError("it has no PCD header that ends in a DATA line")
            name, *values = line.decode("utf-8-sig", "replace").split() or ["#"]
            entries[name.upper()] = values
        offset = file.tell()
    fields = entries.get("FIELDS") or entries.get("COLUMNS", [])
    defaults = {"SIZE": ["4"], "TYPE": ["F"], "COUNT": ["1"]}
    entries = {name: value * len(fields) for name, value in defaults.items()} | entries
    if not fields or any(len(entries[name]) != len(fields) for name in defaults):
        raise ValueError("its header needs FIELDS, with a SIZE, TYPE and COUNT for each")
    if sum(map(int, entries["COUNT"])) > _LIMITS.max_values_per_point:
        raise ValueError(f"its points have over {_LIMITS.max_values_per_point:,} values each")
    width, height = (int(entries.get(name, ["1"])[0]) for name in ("WIDTH", "HEIGHT"))
    metadata = MetaData(
        fields=[f"_{i}" if name == "_" else name for i, name in enumerate(fields)],
        **{name.lower(): entries[name] for name in defaults},
        points=entries.get("POINTS", [width * height])[0],
        width=width,
        height=height,
        data=entries["DATA"][0].lower(),
    )
    return metadata, _parse_viewpoint(entries.get("VIEWPOINT", [])), offset


def _parse_viewpoint(tokens: list[str]) -> Array | None:
    """Parse x, y, z and the quaternion w, x, y, z. Anything else is ignored."""
    try:
        values = np.array(tokens, np.float64).reshape(7)
    except ValueError:
        return None
    if not 0.5 < np.abs(values[3:]).clip(0, 2).sum() < 2.1 or not values[[0, 1, 2, 4, 5, 6]].any():
        return None
    from scipy.spatial.transform import Rotation

    return make_sensor_pose(Rotation.from_quat(np.roll(values[3:], -1)).as_matrix(), values[:3])


def _read_ascii(
    path: Path, dtype: np.dtype[Any], offset: int, count: int, chunk_size: int
) -> Iterator[Cloud]:
    parse = partial(np.loadtxt, ndmin=2, usecols=range(len(dtype.names or ())), comments=None)
    with open_data_lines(path, offset) as lines:
        for values in parse_chunks(lines, parse, chunk_size, count):
            yield Cloud(to_declared_types(values, dtype)[None])


def _read_compressed(
    path: Path, offset: int, expected_bytes: int, chunk_size: int
) -> Iterator[Cloud]:
    from pypcd4 import PointCloud

    with path.open("rb") as file:
        file.seek(offset)
        compressed_bytes, decompressed_bytes = struct.unpack("<II", file.read(8))
    if decompressed_bytes != expected_bytes or offset + 8 + compressed_bytes > path.stat().st_size:
        raise ValueError("its compressed block is truncated, or its size differs from the header's")
    yield from split_cloud(Cloud(PointCloud.from_path(path).pc_data[None]), chunk_size)
