"""The one way in which kernels are launched.

Every kernel takes `row_count`, an int32 scalar on the device, and `capacity`, the rows that its
tensors have. Rows past the smaller of the two are padding, which is neither read nor written. A
launch therefore depends on capacities alone, and a CUDA graph can replay it for any scan.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

TILE_ROWS = 64
"""Rows of the smallest tile: those of one Hopper matrix instruction."""


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: object, **options: object
) -> None:
    """Run `kernel` on the device of its `first` argument: Triton itself uses the current one."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, enable_fp_fusion=True, **options)


def count_blocks(length: int, block_size: int) -> int:
    return -(-length // block_size)


def get_block_size(width: int, limit: int) -> int:
    """The power of two from 16 to `limit` that is next above `width`."""
    return min(max(16, 1 << (width - 1).bit_length()), limit)
