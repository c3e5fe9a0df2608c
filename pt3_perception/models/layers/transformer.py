"""The transformer block of PTv3, ViT and the Octree Transformer. They differ in how they attend."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pt3_perception.models.layers.sparse import Layer
from pt3_perception.ops.reference import Backend


class Transformer(nn.Module):
    """A pre-norm block: attention and an MLP, each with a residual connection."""

    def __init__(
        self,
        width: int,
        mlp_width: int,
        drop_path: float = 0.0,
        eps: float = 1e-5,
        *,
        scaled: bool = False,
    ) -> None:
        """`scaled` multiplies each branch by learned factors: DINOv2's LayerScale."""
        super().__init__()
        self.scales = nn.Parameter(torch.ones(2, width)) if scaled else None
        self.drop_path = drop_path
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.qkv, self.proj = Layer(width, 3 * width), Layer(width, width)
        self.fc1, self.fc2 = Layer(width, mlp_width, activation="gelu"), Layer(mlp_width, width)

    def forward(
        self, x: Tensor, attend: Callable[[Tensor], Tensor], ops: Backend, sample_count: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The (N, width) output, and the MLP branch alone. `attend` takes (N, 3 * width) qkv.

        Stochastic depth drops each of `sample_count` equal ranges of rows, or with 0 single rows.
        """
        attended = attend(self.qkv(_apply_layer_norm(x, self.norm1, ops), ops))
        if self.training or self.scales is not None:
            x = x + self._scale_and_drop(0, self.proj(attended, ops), sample_count)
        else:
            x = self.proj(attended, ops, x)
        mlp = self._scale_and_drop(
            1, self.fc2(self.fc1(_apply_layer_norm(x, self.norm2, ops), ops), ops), sample_count
        )
        return x + mlp, mlp

    def _scale_and_drop(self, branch_index: int, x: Tensor, sample_count: int) -> Tensor:
        x = x if self.scales is None else x * self.scales[branch_index]
        if not self.training or not self.drop_path:
            return x
        keep_mask = nn.functional.dropout(x.new_ones(sample_count or len(x), 1), self.drop_path)
        return x * keep_mask.repeat_interleave(len(x) // len(keep_mask), dim=0)


def _apply_layer_norm(x: Tensor, norm: nn.LayerNorm, ops: Backend) -> Tensor:
    return ops.layer_norm(x, norm.weight, norm.bias, eps=norm.eps)
