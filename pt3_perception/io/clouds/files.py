"""Cloud files: finding them, reading one as a scan, and writing a plain PCD."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.core.scan import MAX_POINTS
from pt3_perception.io.clouds import binary, npy, pcd, ply, raw, text
from pt3_perception.io.clouds.chunks import CloudChunks
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.sensor_pose import is_in_world_frame
from pt3_perception.io.output_files import sort_naturally

_TEXT_SUFFIXES = (".csv", ".xyz", ".txt", ".pts", ".asc")
_SIDECAR_NAME = re.compile(
    r"(?i)(.*[-_. ])?(poses?|times|(time)?stamps(_ns)?|calib(ration)?|labels?)"
    r"|readme|license|columns|color|normal|segment|instance|strength"
)
"""The stem of a text or `.npy` file that describes the clouds beside it."""
READERS: dict[str, Callable[[Path, int], CloudChunks]] = {
    ".pcd": pcd.read_pcd,
    ".ply": ply.read_ply,
    ".las": binary.read_las,
    ".laz": binary.read_las,
    ".bin": raw.read_raw,
    ".npy": npy.read_npy,
    ".cdr": binary.read_cdr,
    **dict.fromkeys(_TEXT_SUFFIXES, text.read_text),
}
"""By suffix: a function of the path and the maximum number of points per chunk."""


def find_cloud_files(path: Path) -> list[Path]:
    """Return `path` if it is a cloud file, or the cloud files in that directory, sorted."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    files = [
        file
        for file in (path.iterdir() if path.is_dir() else [path])
        if file.suffix.lower() in READERS and not file.name.startswith("._")
    ]
    if not files:
        raise InputError(
            f"{path} is not a bag, a cloud file ({', '.join(READERS)}) or a directory of them"
        )
    return exclude_sidecar_files(files)


def exclude_sidecar_files(files: list[Path]) -> list[Path]:
    """Drop text and `.npy` files that accompany other clouds, as poses do, and sort naturally."""

    def select(suffixes: tuple[str, ...]) -> list[Path]:
        return [file for file in files if file.suffix.lower() in suffixes]

    def exclude(sidecars: Iterable[Path]) -> list[Path]:
        return list(set(files) - set(sidecars)) or files

    generic_suffixes = (*_TEXT_SUFFIXES, ".npy")
    files = exclude(select(generic_suffixes))
    files = exclude(file for file in select(generic_suffixes) if _SIDECAR_NAME.fullmatch(file.stem))
    if (arrays := select((".npy",))) and (texts := select(_TEXT_SUFFIXES)):
        files = max(arrays, texts, key=lambda group: sum(file.stat().st_size for file in group))
    for suffix in ".txt", ".csv":
        files = exclude(select((suffix,)))
    return sort_naturally(sorted(files))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any error in the block to an InputError that names `path`."""
    try:
        with np.errstate(all="ignore"):  # corrupt values overflow in conversions
            yield
    except Exception as error:  # each library has its own errors, and raises built-in ones too
        raise InputError(f"cannot read {path}: {error}") from error


def read_cloud(path: Path) -> Cloud:
    """Read a file as one scan, in the file's coordinates.

    `sensor_pose` is set if the header holds one and the points are not in the sensor's frame.
    Raises InputError if the file is invalid, or has more than `MAX_POINTS` points.
    """
    with translate_read_errors(path):
        count, clouds = READERS[path.suffix.lower()](path, MAX_POINTS + 1)
        if (count or 0) > MAX_POINTS or (cloud := next(clouds)).points.size > MAX_POINTS:
            raise ValueError(f"it has over {MAX_POINTS:,} points, the limit for a scan")
        if cloud.sensor_pose is not None:
            scan = cloud.untimed_scan
            if not is_in_world_frame(scan.xyz[scan.valid], cloud.sensor_pose):
                return replace(cloud, sensor_pose=None)
        return cloud


def write_pcd(path: Path, xyz: Array) -> None:
    """Write (N, 3) points to a new file: float32, or float64 if that would lose millimeters."""
    from pypcd4 import Encoding, PointCloud

    if path.exists():
        raise FileExistsError(f"{path} exists, and is not overwritten")
    dtype = np.float64 if np.abs(xyz).max(initial=0) > 1e4 else np.float32
    with write_atomically(path) as file:
        cloud = PointCloud.from_points(xyz.astype(dtype), tuple("xyz"), (dtype,) * 3)
        cloud.save(file, Encoding.BINARY)
