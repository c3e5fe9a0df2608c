"""A backend that counts the floating-point operations that a network needs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pt3_perception.ops.cpu.backend import CpuBackend
from pt3_perception.ops.reference import GROUP_COUNT, Backend, get_tap_groups
from pt3_perception.ops.sites import Neighbors


class FlopCountingBackend(CpuBackend):
    """Counts two operations per multiply-add in matrix products. Empty kernel taps count none."""

    flop_count = 0

    conv_layer_norm = Backend.conv_layer_norm  # unfused, so that its products are counted

    def linear(self, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.flop_count += 2 * len(x) * weight.numel()
        return super().linear(x, weight, *args, **kwargs)

    def table_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        table: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        self.flop_count += 2 * int((table >= 0).sum()) * weight[0].numel()
        return super().table_conv(x, weight, bias, table, *args, **kwargs)

    def partition_conv(
        self,
        x: Tensor,
        weight: Tensor,
        embedding: Tensor,
        bias: Tensor | None,
        neighbors: Neighbors,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        starts, _, taps = neighbors.lists
        site_indices = torch.repeat_interleave(starts.diff())
        groups = site_indices * GROUP_COUNT + get_tap_groups(neighbors.kernel.size[0])[taps.long()]
        self.flop_count += 2 * len(groups.unique()) * weight[0].numel()
        return super().partition_conv(x, weight, embedding, bias, neighbors, *args, **kwargs)

    def patch_attention(self, qkv: Tensor, order: Tensor, heads: int, patch: int) -> Tensor:
        self.flop_count += 4 * min(patch, len(qkv)) * qkv.numel() // 3
        return super().patch_attention(qkv, order, heads, patch)
