"""A voxel's key: x, y and z packed in one integer, so that sorting orders by x, then y, then z."""

from __future__ import annotations

import torch
from torch import Tensor

AXIS_BITS = 21
AXIS_MASK = (1 << AXIS_BITS) - 1


def pack_coords(coords: Tensor) -> Tensor:
    """Keys of (N, 3) int64 coordinates. Packing is linear, so offsets can be packed and added."""
    return (coords[:, 0] << 2 * AXIS_BITS) + (coords[:, 1] << AXIS_BITS) + coords[:, 2]


def unpack_keys(keys: Tensor) -> Tensor:
    """The (N, 3) coordinates of non-negative (N,) `keys`."""
    return torch.stack(
        [keys >> 2 * AXIS_BITS, (keys >> AXIS_BITS) & AXIS_MASK, keys & AXIS_MASK], dim=1
    )


def halve_keys(keys: Tensor) -> Tensor:
    """The keys of `coords // 2`."""
    return (keys >> 1) & ~(1 << (AXIS_BITS - 1) | 1 << (2 * AXIS_BITS - 1))
