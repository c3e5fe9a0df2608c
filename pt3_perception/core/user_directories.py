"""This package's directories under the user's home, which a service's user may not have."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path, user_state_path


def find_cache_directory() -> Path | None:
    """None without a home directory. It may not exist yet, or be unwritable."""
    return _find_directory(user_cache_path)


def find_state_directory() -> Path | None:
    """As `find_cache_directory`, for what cannot be rebuilt."""
    return _find_directory(user_state_path)


def _find_directory(get_path: Callable[[str], Path]) -> Path | None:
    try:
        path = get_path("pt3_perception")
    except RuntimeError:
        return None
    return path if path.is_absolute() else None  # an older platformdirs returns `~/...`
