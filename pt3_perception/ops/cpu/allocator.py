"""Settings of the C allocator."""

from __future__ import annotations

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def retain_freed_memory() -> None:
    """Let glibc keep up to 256 MB for reuse. Otherwise page faults add a fifth to every scan.

    This affects the whole process, so only this package's own entry points call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 256 << 20)
