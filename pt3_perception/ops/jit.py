"""Numba decorators: kernels are cached, release the GIL, and use torch's thread count."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from threading import Lock
from typing import Any, ParamSpec, TypeVar, cast

import numba
import torch
from numba.core import event

from pt3_perception.ops.forking import register_fork_handler
from pt3_perception.ops.kernel_cache import KernelCache

P = ParamSpec("P")
R = TypeVar("R")

# Everything except the assumption that NaN and infinity never occur.
_FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}
_WORKQUEUE_LOCK = Lock()
_njit: Any = numba.njit
prange = cast("type[range]", numba.prange)


class _CompilationLogger(event.Listener):  # type: ignore[misc]
    """Logs once why a first start is slow. A kernel loaded from the cache fires no event."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        if not self.has_logged and compile_event.data["dispatcher"].py_func.__module__.startswith(
            "pt3_"
        ):
            self.has_logged = True
            cpu_name = compile_event.data["dispatcher"].targetctx.codegen().magic_tuple()[1]
            logging.getLogger(__name__).warning(
                "compiling kernels for the CPU %s; later starts reuse them", cpu_name
            )

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", _CompilationLogger())


def _compile_with_cache(function: Callable[P, R], **options: object) -> Callable[P, R]:
    dispatcher = _njit(nogil=True, fastmath=_FAST_MATH, error_model="numpy", **options)(function)
    dispatcher._cache = KernelCache(dispatcher)  # noqa: SLF001
    return cast("Callable[P, R]", dispatcher)


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that runs on one thread."""
    return _compile_with_cache(function)


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function into its callers, so that vectors stay in registers."""
    return cast("Callable[P, R]", _njit(forceinline=True, no_cpython_wrapper=True)(function))


def parallel_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function whose `prange` loop is shared among threads."""
    only_prange = dict.fromkeys(
        ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"),
        False,
    )
    compiled = _compile_with_cache(function, parallel=only_prange)
    numba_threads: Any = numba

    @wraps(function)
    def launch(*args: P.args, **kwargs: P.kwargs) -> R:
        register_fork_handler()
        thread_count = torch.get_num_threads()
        numba_threads.set_num_threads(min(thread_count, numba_threads.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != thread_count:  # starting Numba's pool resets OpenMP's count
            torch.set_num_threads(thread_count)
        # Numba's fallback pool, used where OpenMP is missing, aborts if two threads enter it.
        with _WORKQUEUE_LOCK if numba_threads.threading_layer() == "workqueue" else nullcontext():
            return compiled(*args, **kwargs)

    return launch
