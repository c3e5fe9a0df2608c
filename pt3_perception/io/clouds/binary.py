"""Readers for LAS and LAZ, and for a CDR-serialized PointCloud2."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pt3_perception.io.clouds.chunks import CloudChunks, require_file_size, split_cloud
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros.topics import INPUT


def read_las(path: Path, chunk_size: int) -> CloudChunks:
    import laspy

    with laspy.open(path, read_evlrs=False) as file:
        header, point_count = file.header, file.header.point_count
    if header.are_points_compressed and not laspy.LazBackend.detect_available():
        raise ValueError(
            "LAZ decompression needs lazrs, which has no wheel for Python 3.15: use Python 3.14, "
            "`pip install lazrs` with a Rust compiler, or convert the file to .las"
        )
    if not header.are_points_compressed:
        require_file_size(
            path, header.offset_to_point_data + point_count * header.point_format.size, point_count
        )

    def read_chunks() -> Iterator[Cloud]:
        with laspy.open(path, read_evlrs=False) as file:
            for _ in range(0, max(point_count, 1), chunk_size):
                chunk, names = file.read_points(chunk_size), (*"xyz", "intensity")
                yield Cloud.from_columns({name: np.asarray(getattr(chunk, name)) for name in names})

    return point_count, read_chunks()


def read_cdr(path: Path, chunk_size: int) -> CloudChunks:
    from pt3_perception.io.ros.message_types import get_type_store

    if path.stat().st_size > 2**30:
        raise ValueError("its size is over 1 GiB, the limit for a serialized message")
    cloud = Cloud.from_message(
        get_type_store().deserialize_cdr(path.read_bytes(), INPUT.message_type)
    )
    return cloud.points.size, split_cloud(cloud, chunk_size)
