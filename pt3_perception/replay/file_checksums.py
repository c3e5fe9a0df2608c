"""Checksums of a run's append-only files, so that a resumed run builds only on intact ones."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

Checksums = Mapping[str, Sequence[int]]
"""By relative path: the size of a file's prefix, and that prefix's CRC-32."""
_BLOCK_BYTES = 2**20


def extend_checksums(directory: Path, previous: Checksums, sizes: Mapping[str, int]) -> Checksums:
    """Cover the first `sizes[name]` bytes of each file. New bytes are read and synced to disk."""
    checksums = {}
    for name, size in sizes.items():
        covered_size, crc = previous.get(name, (0, 0))
        if size > covered_size:
            with (directory / name).open("rb") as file:
                file.seek(covered_size)
                crc = _compute_crc(file, size - covered_size, crc)
                os.fsync(file.fileno())
        checksums[name] = size, crc
    return checksums


def find_damaged_file(directory: Path, checksums: Checksums) -> Path | None:
    """The first file that is missing, truncated or changed within its prefix."""
    for name, (size, crc) in checksums.items():
        path = directory / name
        if not path.is_file() or path.stat().st_size < size:
            return path
        with path.open("rb") as file:
            if _compute_crc(file, size, 0) != crc:
                return path
    return None


def _compute_crc(file: BinaryIO, byte_count: int, crc: int) -> int:
    for offset in range(0, byte_count, _BLOCK_BYTES):
        crc = zlib.crc32(file.read(min(_BLOCK_BYTES, byte_count - offset)), crc)
    return crc
