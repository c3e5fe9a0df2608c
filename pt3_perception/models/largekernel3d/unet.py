"""LargeKernel3D as a segmenter: a MinkowskiNet-34 U-Net whose encoder has the large kernels."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pt3_perception.models.largekernel3d.network import (
    DOWNSAMPLE_KERNEL,
    ResidualBlock,
    Stage,
    StageConfig,
    make_conv_bn_relu,
)
from pt3_perception.models.layers.sparse import Layer
from pt3_perception.ops.reference import get_backend
from pt3_perception.ops.sites import Grid, Kernel, Neighbors, Sites


@dataclass(frozen=True)
class UNetConfig:
    """The defaults have the paper's ScanNet sizes. Weights files store these fields.

    Tuples run from the finest level to the coarsest.
    """

    inputs: int = 3
    """Input channels per voxel."""
    classes: int = 20
    """Number of classes."""
    stem: StageConfig = StageConfig(32, Kernel.centered(5), 0)  # noqa: RUF009 (it is frozen)
    size: int = 7
    """Kernel size of the encoder's partition convolutions, in voxels per axis."""
    widths: tuple[int, ...] = (32, 64, 128, 256)
    """Channels of each encoder stage."""
    depths: tuple[int, ...] = (2, 3, 4, 6)
    """Number of residual blocks in each encoder stage."""
    decoder_widths: tuple[int, ...] = (96, 96, 128, 256)
    decoder_depth: int = 2
    """Number of residual blocks in every decoder stage."""


COMPACT = UNetConfig(
    inputs=16,
    classes=9,
    stem=StageConfig(32, Kernel.centered(3), 0),
    widths=(32, 48, 64, 96),
    depths=(1, 1, 1, 1),
    decoder_widths=(32, 32, 48, 64),
    decoder_depth=1,
)
_KERNEL_3D = Kernel.centered(3)


class DecoderStage(nn.Module):
    """An inverse convolution, concatenation with the skip features, and residual blocks."""

    def __init__(self, in_channels: int, skip_channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.up = make_conv_bn_relu(in_channels, width, DOWNSAMPLE_KERNEL)
        self.first = make_conv_bn_relu(width + skip_channels, width, _KERNEL_3D)
        self.second = make_conv_bn_relu(width, width, _KERNEL_3D)
        self.shortcut = Layer(width + skip_channels, width, bias=False, eps=1e-3)
        self.blocks = nn.ModuleList(
            ResidualBlock(StageConfig(width, _KERNEL_3D, 1)) for _ in range(depth - 1)
        )

    def forward(self, x: Tensor, skip: Tensor, strided_map: Neighbors, sites: Sites) -> Tensor:
        x = torch.cat([self.up(x, strided_map.transpose()), skip], dim=1)
        neighbors = sites.get_submanifold_map(_KERNEL_3D)
        y: Tensor = self.second(
            self.first(x, neighbors), neighbors, self.shortcut(x, get_backend(sites))
        )
        for block in self.blocks:
            y = block(y, sites)
        return y


class LargeKernelUNet(nn.Module):
    """Voxel features in, one row of class logits per voxel out."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        widths = (config.stem.width, *config.widths)
        decoder_widths = (*config.decoder_widths, config.widths[-1])
        self.stem = Stage(config.inputs, config.stem)
        self.encoder = nn.ModuleList(
            Stage(
                in_channels, StageConfig(width, DOWNSAMPLE_KERNEL, depth, config.size, "partition")
            )
            for in_channels, width, depth in zip(widths, config.widths, config.depths, strict=False)
        )
        self.decoder = nn.ModuleList(
            DecoderStage(in_channels, skip_channels, width, config.decoder_depth)
            for in_channels, skip_channels, width in zip(
                decoder_widths[1:], widths, decoder_widths, strict=False
            )
        )
        self.head = Layer(decoder_widths[0], config.classes)

    def forward(self, features: Tensor, sites: Sites) -> Tensor:
        # Stride 2 drops the last voxel of an odd axis, so pad the grid to be even at every level.
        x, y, z = (n + -n % 2 ** len(self.encoder) for n in sites.grid.shape)
        levels = [self.stem(features, Sites(Grid(sites.grid.keys, (x, y, z)), sites.backend))]
        for stage in self.encoder:
            levels.append(stage(*levels[-1]))
        decoded = levels.pop()[0]
        for decoder_stage, (skip, fine_sites) in zip(self.decoder[::-1], levels[::-1], strict=True):
            decoded = decoder_stage(
                decoded, skip, fine_sites.get_strided_map(DOWNSAMPLE_KERNEL)[1], fine_sites
            )
        logits: Tensor = self.head(decoded, get_backend(sites))
        return logits
