"""Running a map-style dataset in `DataLoader` worker processes."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from pt3_perception.core.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class _FunctionDataset(Dataset[Any]):
    function: Callable[[int], object]

    def __getitem__(self, index: int) -> object:
        try:
            return self.function(index)
        except InputError as error:  # DataLoader would put a traceback into its message
            return error


def map_in_workers(
    function: Callable[[int], T],
    indices: Iterable[int],
    worker_count: int,
    *,
    pin_memory: bool = False,
) -> Iterator[T]:
    """Yield `function(index)` in order. With workers, `function` must be picklable."""
    loader = DataLoader(
        _FunctionDataset(function),
        batch_size=None,
        sampler=indices,
        num_workers=worker_count,
        collate_fn=_identity,
        pin_memory=pin_memory,
        multiprocessing_context=_get_context() if worker_count else None,
        generator=torch.Generator(),  # leaves the global generator alone
    )
    for result in loader:
        if isinstance(result, InputError):
            raise result
        yield result


def _identity(value: T) -> T:
    return value


def _get_context() -> BaseContext:
    """Never `fork`: neither CUDA nor the OpenMP pools of torch and Numba survive it."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.tasks"])
    return context
