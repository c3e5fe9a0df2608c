"""Keeps torch and the parallel kernels usable in a child that `fork` creates.

GNU OpenMP's threads do not exist in the child, which would wait for them forever. A team of one
thread does not use them.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache

import torch


@cache
def register_fork_handler() -> None:
    """Call this before using threads, and not at import: a fork server's children keep theirs."""
    os.register_at_fork(after_in_child=_use_one_thread)


def _use_one_thread() -> None:
    torch.set_num_threads(1)
    # Numba terminates a child of the process that launched its pool, whatever the thread count.
    # Launching 0 threads only records this process as that owner.
    if pool := sys.modules.get("numba.np.ufunc.omppool"):
        ctypes.CFUNCTYPE(None, ctypes.c_int)(pool.launch_threads)(0)
