"""Creating output directories and files without overwriting, and sorting file names."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile

from pt3_perception.core.atomic_files import remove_abandoned_files
from pt3_perception.core.errors import InputError


def require_absent(directory: Path, *names: str) -> None:
    """Raise InputError if any of `names` exists in `directory`, even as a broken symlink."""
    if existing := [
        name for name in names if (directory / name).exists() or (directory / name).is_symlink()
    ]:
        raise InputError(
            f"{directory} already holds {', '.join(existing)}. "
            "Nothing is overwritten: choose a new --out"
        )


def require_writable(directory: Path) -> None:
    """Raise InputError unless `directory` could be created and written to. It is not created."""
    try:
        existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
        with TemporaryFile(dir=existing) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from error


def prepare_output_directory(directory: Path, *names: str, required_bytes: int = 0) -> None:
    """Create `directory`, and remove killed processes' temporary files. Call it before the work.

    Raises:
        InputError: one of `names` exists in it, it is not writable, or it has less free space
            than `required_bytes`.
    """
    remove_abandoned_files(directory)
    require_writable(directory)
    require_absent(directory, *names)
    directory.mkdir(parents=True, exist_ok=True)
    if required_bytes and (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise InputError(
            f"cannot write to {directory}: {free_bytes / 1e6:.1f} MB of disk space are free, and "
            f"{required_bytes / 1e6:.1f} MB are required"
        )


def sort_naturally(files: Iterable[Path]) -> list[Path]:
    """Sort by name, comparing digit sequences as integers unless they are a decimal fraction."""
    return sorted(
        files, key=lambda f: re.sub(r"(?<!\d)(?<!\d\.)\d+", lambda m: m[0].zfill(24), f.name)
    )
