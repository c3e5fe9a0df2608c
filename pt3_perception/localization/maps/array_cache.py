"""Named arrays that are costly to compute, cached in an NPZ file with a CRC-32 for each."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import IO
from zipfile import ZipFile

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.localization.maps.tile_spill import open_scratch_file

_log = logging.getLogger(__name__)

ArraySource = Callable[[], Iterable[tuple[str, Array]]]


class ArrayCache:
    """Thread-safe. The file is verified when opened, and each array again when it is read.

    Args:
        path: The file, which is rebuilt if it is absent, corrupt or has another `key`. With None
            the arrays stay in memory.
        key: Identifies all that the result of `compute_arrays` depends on.
        compute_arrays: Yields names and arrays. Each is written before the next is requested.
    """

    def __init__(self, path: Path | None, key: str, compute_arrays: ArraySource) -> None:
        self.key, self._path, self._compute_arrays, self._lock = key, path, compute_arrays, Lock()
        if not (path and self._open_verified(path)):
            self._build()

    @property
    def names(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self._archive.namelist()]

    def read(self, name: str) -> Array:
        with self._lock:
            try:
                return self._read_member(name)
            except Exception as error:  # noqa: BLE001 (zipfile raises many types for corrupt data)
                _log.warning("rebuilding the corrupt map cache (%s)", error)
            self._build()
            return self._read_member(name)

    def _read_member(self, name: str) -> Array:
        # Reading the whole member verifies its CRC, whatever shape its header claims.
        return np.asarray(np.load(BytesIO(self._archive.read(f"{name}.npy"))))

    def _open(self, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)
        self._archive = ZipFile(file)

    def _open_verified(self, path: Path) -> bool:
        with suppress(Exception):  # zipfile raises many types for corrupt data
            self._open(path.open("rb"))
            return self._read_member("key") == self.key and self._archive.testzip() is None
        return False

    def _build(self) -> None:
        if self._path:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(self._path, durable=False) as file:
                    self._write(file)
                return self._open(self._path.open("rb"))
            except OSError as error:
                _log.warning(
                    "the map cannot be cached (%s), so each start prepares it again", error
                )
        file = open_scratch_file() if self._path else BytesIO()
        self._write(file)
        return self._open(file)

    def _write(self, file: IO[bytes]) -> None:
        with ZipFile(file, "w") as archive:

            def write_member(name: str, values: Array) -> None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)

            for name, values in self._compute_arrays():
                write_member(name, values)
            write_member("key", np.array(self.key))
