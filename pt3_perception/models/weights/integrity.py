"""Detection of damaged safetensors files, which have no checksum of their own."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

from pt3_perception.core.arrays import Array

CHECKSUM_KEY = "sha256"
"""The key of `compute_checksum`'s result in a file's metadata."""
_SECTOR_BYTES = 512
"""The smallest unit that an interrupted copy or a power failure leaves zeroed."""


def compute_checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of `description`, and of each CPU tensor's name, dtype, shape and content."""
    hasher = sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(_view_bytes(tensor).data)
    return hasher.hexdigest()


def has_zeroed_sector(stored: Mapping[str, Tensor], initial: Mapping[str, Tensor]) -> bool:
    """Whether `stored` has a sector of zero bytes where a new network's `initial` state has none.

    Training cannot cause that: a random weight that decays to zero keeps its sign bit.
    """
    names = [
        name for name in stored if name in initial and initial[name].shape == stored[name].shape
    ]
    names.sort(key=lambda name: (-stored[name].element_size(), name))  # the order in the file
    run_length = 0
    for name in names:
        content = _view_bytes(stored[name][initial[name] != 0])
        boundaries = np.concatenate([[-1 - run_length], np.flatnonzero(content), [len(content)]])
        run_lengths = np.diff(boundaries) - 1
        if run_lengths.max() >= _SECTOR_BYTES:
            return True
        run_length = int(run_lengths[-1])
    return False


def _view_bytes(tensor: Tensor) -> Array:
    if not tensor.numel():  # torch cannot reinterpret an empty tensor whose stride is 0
        return np.zeros(0, np.uint8)
    return tensor.reshape(-1).view(torch.uint8).numpy()
