"""Atomic file writes and temporary directories, whose remains a later process removes.

The owner of a temporary path holds a `flock`, which the kernel releases however the process ends.
An unlocked path is therefore abandoned, and a locked one is never removed.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from tempfile import gettempdir
from typing import IO
from uuid import uuid4

_ID_PATTERN = "[0-9a-f]" * 32


@contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a temporary file that is renamed to `path` if the block succeeds.

    If `durable`, the content reaches the disk first. A cache with a checksum can omit that.
    """
    _remove_abandoned_files_once(path.parent)
    try:
        with _create_locked_file(path.parent, ".", ".part") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            Path(file.name).replace(path)
    except OSError as error:
        if error.errno and str(error.filename or ".part").endswith(".part"):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def create_temporary_directory(purpose: str, parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty private directory in `parent`, by default the system's temporary directory.

    It is removed on exit or, if the process is killed, by the next call with the same `parent`.
    """
    parent = parent or Path(gettempdir())
    remove_abandoned_files(parent)
    with _create_locked_file(parent, f"pt3-{purpose}-", ".lock") as lock_file:
        directory = Path(lock_file.name).with_suffix("")
        try:
            directory.mkdir(0o700)
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files and directories that this user's dead processes left there."""
    for pattern in (f".{_ID_PATTERN}.part", f"pt3-*-{_ID_PATTERN}.lock"):
        for path in directory.glob(pattern):
            with suppress(OSError):  # it is locked, or another process has removed it
                _remove_if_unlocked(path)


_remove_abandoned_files_once = lru_cache(256)(remove_abandoned_files)


def _remove_if_unlocked(path: Path) -> None:
    if path.lstat().st_uid != os.geteuid():
        return
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if path.suffix == ".lock":
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
        path.unlink()


@contextmanager
def _create_locked_file(directory: Path, prefix: str, suffix: str) -> Iterator[IO[bytes]]:
    """Yield a new locked file, and unlink it on exit unless it has been renamed."""
    while True:
        path = directory / f"{prefix}{uuid4().hex}{suffix}"
        with path.open("xb") as file:
            try:
                with suppress(OSError):  # a file system without locks is never cleaned up
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # otherwise another process removed it before it was locked
                    yield file
                    return
            finally:
                path.unlink(missing_ok=True)
