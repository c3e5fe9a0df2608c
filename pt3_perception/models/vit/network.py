"""The Vision Transformer (Dosovitskiy et al., ICLR 2021)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pt3_perception.models.layers.transformer import Transformer
from pt3_perception.ops.reference import Backend

_REFERENCE_BACKEND = Backend()


@dataclass(frozen=True)
class ViTConfig:
    """The defaults are ViT-S/16 for images of 224 pixels. Weights files store these fields."""

    width: int = 384
    """Channels of a token."""
    depth: int = 12
    """Number of blocks."""
    heads: int = 6
    hidden: int = 1536
    """Hidden channels of each MLP."""
    patch: int = 16
    """Pixels per patch, along each axis."""
    grid: int = 14
    """Patches per axis of the learned position embedding."""
    eps: float = 1e-6
    drop_path: float = 0.0
    """The maximum stochastic depth rate."""
    layer_scale: bool = False
    """Whether branches have learned scales, as in DINOv2."""


class Encoder(nn.Module):
    """Everything after the patches' projection, so that they may also come from a CNN."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + config.grid**2, width))
        drop_rates = torch.linspace(0, config.drop_path, config.depth).tolist()
        self.blocks = nn.ModuleList(
            Transformer(width, config.hidden, rate, config.eps, scaled=config.layer_scale)
            for rate in drop_rates
        )
        self.norm = nn.LayerNorm(width, config.eps)

    def _interpolate_positions(self, rows: int, columns: int) -> Tensor:
        grid = self.positions[:, 1:].mT.unflatten(2, (self.config.grid, -1))
        grid = functional.interpolate(grid, (rows, columns), mode="bicubic")
        return torch.cat([self.positions[:, :1], grid.flatten(2).mT], dim=1)

    def forward(self, patches: Tensor, ops: Backend = _REFERENCE_BACKEND) -> Tensor:
        """(images, 1 + rows * columns, width) tokens from (images, width, rows, columns)."""
        image_count, _, rows, columns = patches.shape
        x = torch.cat([self.class_token.expand(image_count, -1, -1), patches.flatten(2).mT], dim=1)
        x = (x + self._interpolate_positions(rows, columns)).flatten(0, 1)
        order, heads = torch.arange(len(x), device=x.device), self.config.heads
        attend = partial(ops.patch_attention, order=order, heads=heads, patch=1 + rows * columns)
        for block in self.blocks:
            x = block(x, attend, ops, image_count)[0]
        tokens: Tensor = self.norm(x).unflatten(0, (image_count, -1))
        return tokens


class ViT(nn.Module):
    """Tokens for (images, 3, height, width). With `classes`, `head` reads the first token."""

    def __init__(self, config: ViTConfig, classes: int = 0) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, config.width, config.patch, config.patch)
        self.encoder = Encoder(config)
        self.head = nn.Linear(config.width, classes) if classes else nn.Identity()

    def forward(self, images: Tensor, ops: Backend = _REFERENCE_BACKEND) -> Tensor:
        tokens: Tensor = self.encoder(self.patches(images), ops)
        return tokens
