"""A cache of weights converted to a backend's own layout or dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")


class WeightCache(Generic[T]):
    """Caches `convert(weight, *args)` until `weight` is modified or freed. `args` is not a key."""

    def __init__(self, convert: Callable[..., T]) -> None:
        self._convert = convert
        self._entries: Any = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, as for a worker process, starts empty."""
        return WeightCache, (self._convert,)

    def __call__(self, weight: Tensor, *args: object) -> T:
        version = 0 if weight.is_inference() else weight._version  # noqa: SLF001
        if weight not in self._entries or self._entries[weight][0] != version:
            self._entries[weight] = version, self._convert(weight, *args)
        return cast("T", self._entries[weight][1])
