"""Small constant tensors, copied to a device once: a CUDA graph cannot capture such a copy."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor


def get_constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """`values` with the dtype and device of `like`. The tensor is shared: never modify it."""
    return _create_constant(values, like.dtype, like.device)


@cache
def _create_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(mode=False):  # autograd cannot save an inference tensor
        return torch.tensor(values, dtype=dtype, device=device)
