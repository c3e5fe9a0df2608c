"""The map file: a plain binary PCD, with its version, checksum and metadata in comments.

Format 1 has the fields x, y and z, and only the version comment. Format 2 adds a checksum, a line
of JSON and optionally a `label` field. The checksum is the CRC-32 of the point data, followed by
the header from the JSON on.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.io.clouds.files import translate_read_errors
from pt3_perception.localization.maps.georeference import Georeference

MAP_FORMAT = 2
_VERSION_PREFIX = "# pt3_perception map, format "
_MAX_FLOAT32_COORDINATE = 1e4  # m; beyond it float32 loses millimeters
_MAX_LINE_LENGTH = 2**16
_BLOCK_SIZE = 2**22


@dataclass(frozen=True, eq=False)
class MapMetadata:
    class_names: tuple[str, ...] = ()
    """What the field `label` indexes; empty if there is no such field."""
    georeference: Georeference | None = None


def write_map(
    path: Path, chunks: Iterable[Array], metadata: MapMetadata, max_coordinate: float
) -> int:
    """Write a new file atomically, one chunk at a time, and return its number of points.

    Args:
        path: The file, which must not exist.
        chunks: (N, 3) arrays of x, y and z; (N, 4), with the label, if there are class names.
        metadata: Stored in the header.
        max_coordinate: A bound (m) on the magnitudes, which decides on float32 or float64.
    """
    if path.exists():
        raise FileExistsError(f"{path} exists, and is not overwritten")
    float_type = "<f8" if max_coordinate > _MAX_FLOAT32_COORDINATE else "<f4"
    # uint32, because PCL's PointXYZL does not load a label of another type.
    fields = [(axis, float_type) for axis in "xyz"] + [("label", "<u4")] * bool(
        metadata.class_names
    )
    point_count = 0
    with write_atomically(path) as file:
        file.write(_format_preamble(0) + _format_header(metadata, fields, 0))
        body_checksum = 0
        for chunk in chunks:
            rows = np.rec.fromarrays(list(chunk.T[: len(fields)]), fields)
            file.write(rows.data)
            body_checksum = zlib.crc32(rows.data, body_checksum)
            point_count += len(rows)
        header = _format_header(metadata, fields, point_count)
        file.seek(0)
        file.write(_format_preamble(zlib.crc32(header, body_checksum)) + header)
    return point_count


def write_points(path: Path, xyz: Array) -> None:
    """`write_map` for (N, 3) points with no metadata."""
    write_map(path, [xyz], MapMetadata(), float(np.abs(xyz).max(initial=0)))


def _format_preamble(checksum: int) -> bytes:
    return f"{_VERSION_PREFIX}{MAP_FORMAT}\n# crc32 {checksum:08x}\n".encode()


def _format_header(metadata: MapMetadata, fields: list[tuple[str, str]], count: int) -> bytes:
    """The header from the JSON on. The last comment pads it to one length for every `count`."""
    georeference = metadata.georeference and metadata.georeference.to_json()
    lines = [
        "# " + json.dumps({"class_names": metadata.class_names, "georeference": georeference}),
        "#" + "  " * (12 - len(str(count))),
        "VERSION 0.7",
        "FIELDS " + " ".join(name for name, _ in fields),
        "SIZE " + " ".join(code[2] for _, code in fields),
        "TYPE " + " ".join(code[1].upper() for _, code in fields),
        "COUNT" + " 1" * len(fields),
        f"WIDTH {count}",
        "HEIGHT 1",
        "VIEWPOINT 0 0 0 1 0 0 0",
        f"POINTS {count}",
        "DATA binary\n",
    ]
    return "\n".join(lines).encode()


def _read_version(file: IO[bytes]) -> int | None:
    match = re.fullmatch(rf"{_VERSION_PREFIX}(\d+)\n".encode(), file.readline(100))
    if match and int(match[1]) > MAP_FORMAT:
        raise InputError(f"it has map format {int(match[1])} (maximum {MAP_FORMAT}): upgrade pt3")
    return int(match[1]) if match else None


def read_metadata(path: Path) -> MapMetadata | None:
    """The metadata of a map that this package wrote; None for any other file."""
    with translate_read_errors(path), path.open("rb") as file:
        if (version := _read_version(file)) is None or version == 1:
            return MapMetadata() if version else None
        file.readline(_MAX_LINE_LENGTH)
        values = json.loads(file.readline(_MAX_LINE_LENGTH)[1:])
        georeference = values["georeference"] and Georeference.from_json(values["georeference"])
        return MapMetadata(tuple(values["class_names"]), georeference)


def verify_checksum(path: Path) -> None:
    """Raise InputError if `path` has a checksum that differs from that of its content."""
    with translate_read_errors(path), path.open("rb") as file:
        if (_read_version(file) or 1) == 1:
            return
        expected, header, checksum = file.readline(_MAX_LINE_LENGTH).split()[-1], b"", 0
        while len(header) < _MAX_LINE_LENGTH and (line := file.readline(_MAX_LINE_LENGTH)):
            header += line
            if line.startswith(b"DATA"):
                break
        for block in iter(partial(file.read, _BLOCK_SIZE), b""):
            checksum = zlib.crc32(block, checksum)
        if f"{zlib.crc32(header, checksum):08x}".encode() != expected:
            raise InputError(
                "its checksum does not match, so it is damaged: copy it again. If it was edited on "
                "purpose, delete its first line"
            )
