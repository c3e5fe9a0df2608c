"""LargeKernel3D (Chen et al., CVPR 2023): a large-kernel sparse backbone with a center head."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from pt3_perception.models.layers.sparse import (
    Foldable,
    Layer,
    PartitionLayer,
    get_affine_parameters,
)
from pt3_perception.ops.keys import AXIS_BITS, AXIS_MASK
from pt3_perception.ops.reference import apply_epilogue, get_backend
from pt3_perception.ops.sites import Grid, Kernel, Neighbors, Sites

_EPS = 1e-3
_HEAD_EPS = 1e-5
_KERNEL_3D = Kernel.centered(3)
_DILATED_KERNEL = Kernel.centered(3, dilation=2)
_KERNEL_2D = Kernel.centered(3, flat=True)
DOWNSAMPLE_KERNEL = Kernel((2, 2, 2), (2, 2, 2))
_UPSAMPLE_KERNEL_2D = Kernel((2, 2, 1), (2, 2, 1))


@dataclass(frozen=True)
class StageConfig:
    """One resolution of the backbone. Weights files store these fields."""

    width: int
    """Output channels."""
    opening: Kernel
    """The kernel of the stage's first convolution, which downsamples if it is strided."""
    blocks: int
    """Number of residual blocks after it."""
    size: int = 3
    """Their kernel size, in voxels per axis."""
    kind: Literal["plain", "partition", "dilated"] = "plain"
    """`partition` is the paper's layer; `dilated` is the released checkpoint's form of it."""


@dataclass(frozen=True)
class LargeKernel3DConfig:
    """The defaults are the released nuScenes network. Weights files store these fields."""

    inputs: int = 5
    """Input channels per voxel."""
    stages: tuple[StageConfig, ...] = (
        StageConfig(16, _KERNEL_3D, 2, 7, "dilated"),
        StageConfig(32, Kernel((5, 5, 5), (2, 2, 2), (2, 2, 2)), 2, 5),
        StageConfig(64, Kernel((5, 5, 5), (2, 2, 2), (2, 2, 2)), 2, 5),
        StageConfig(128, Kernel((3, 3, 3), (2, 2, 2), (1, 1, 0)), 2, 5),
        StageConfig(128, Kernel((1, 1, 3), (1, 1, 2)), 0),
    )
    layers: int = 2
    """Voxels along z in the last stage's grid, which the bird's-eye view stacks into channels."""
    dense: bool = True
    """Whether the neck and head run on every cell, or only above occupied voxels."""
    neck_widths: tuple[int, int] = (128, 256)
    """Channels of the neck's fine and coarse scale."""
    neck_depths: tuple[int, int] = (6, 6)
    """Number of convolutions at each scale."""
    neck_output: int = 256
    """Output channels of each scale."""
    head_width: int = 64
    """Hidden channels of the head."""
    tasks: tuple[int, ...] = (1, 2, 2, 1, 2, 2)
    """Number of classes in each of CenterPoint's task groups."""
    branches: tuple[tuple[str, int], ...] = (
        ("reg", 2),
        ("height", 1),
        ("dim", 3),
        ("rot", 2),
        ("vel", 2),
    )
    """Name and output channels of each regression branch. The heatmap, `hm`, is always added."""


COMPACT = LargeKernel3DConfig(
    inputs=16,
    stages=(
        StageConfig(16, _KERNEL_3D, 1, 7, "partition"),
        StageConfig(32, DOWNSAMPLE_KERNEL, 1),
        StageConfig(48, DOWNSAMPLE_KERNEL, 1),
        StageConfig(64, Kernel((1, 1, 6), (1, 1, 6)), 0),
    ),
    layers=1,
    dense=False,
    neck_widths=(64, 96),
    neck_depths=(2, 4),
    neck_output=48,
    head_width=48,
    tasks=(4,),
    branches=(("box", 10),),
)


class DilatedPair(Foldable):
    """The sum of a large convolution with untied taps and a dilated 3x3x3 one, batch-normalized."""

    def __init__(self, width: int, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.large = Layer(width, width, kernel.tap_count)
        self.dilated = Layer(width, width, _DILATED_KERNEL.tap_count)
        self.norm: nn.BatchNorm1d | None = nn.BatchNorm1d(width, _EPS)

    def forward(self, x: Tensor, sites: Sites, residual: Tensor | None = None) -> Tensor:
        y = self.large(
            x,
            sites.get_submanifold_map(self.kernel),
            self.dilated(x, sites.get_submanifold_map(_DILATED_KERNEL)),
        )
        return apply_epilogue(y if self.norm is None else self.norm(y), "relu", residual)

    def fold(self) -> None:
        if self.norm is not None:
            scale, shift = get_affine_parameters(self.norm)
            for parameter in (*self.large.parameters(), *self.dilated.parameters()):
                parameter.mul_(scale)
            assert self.large.bias is not None
            self.large.bias.add_(shift)
            self.norm = None


class ResidualBlock(nn.Module):
    """Two submanifold convolutions with an identity shortcut."""

    def __init__(self, stage: StageConfig) -> None:
        super().__init__()
        self.kernel = Kernel.centered(stage.size)
        self.conv1, self.conv2 = self._make_conv(stage), self._make_conv(stage)

    def _make_conv(self, stage: StageConfig) -> nn.Module:
        if stage.kind == "partition":
            return PartitionLayer(stage.width, stage.width, stage.size, eps=_EPS)
        if stage.kind == "dilated":
            return DilatedPair(stage.width, self.kernel)
        return Layer(stage.width, stage.width, self.kernel.tap_count, eps=_EPS, activation="relu")

    def forward(self, x: Tensor, sites: Sites) -> Tensor:
        geometry = (
            sites if isinstance(self.conv1, DilatedPair) else sites.get_submanifold_map(self.kernel)
        )
        y: Tensor = self.conv2(self.conv1(x, geometry), geometry, x)
        return y


def make_conv_bn_relu(in_channels: int, out_channels: int, kernel: Kernel | None) -> Layer:
    """A convolution, or with no `kernel` a linear layer, with batch norm and ReLU."""
    taps = None if kernel is None else kernel.tap_count
    return Layer(in_channels, out_channels, taps, bias=False, eps=_EPS, activation="relu")


class Stage(nn.Module):
    """A convolution, `opening`, that may downsample, and then residual blocks."""

    def __init__(self, in_channels: int, config: StageConfig) -> None:
        super().__init__()
        self.kernel = config.opening
        self.opening = make_conv_bn_relu(in_channels, config.width, config.opening)
        self.blocks = nn.ModuleList(ResidualBlock(config) for _ in range(config.blocks))

    def forward(self, x: Tensor, sites: Sites) -> tuple[Tensor, Sites]:
        if self.kernel.stride == (1, 1, 1):
            neighbors = sites.get_submanifold_map(self.kernel)
        else:
            sites, neighbors = sites.get_strided_map(self.kernel)
        x = self.opening(x, neighbors)
        for block in self.blocks:
            x = block(x, sites)
        return x, sites


class Neck(nn.Module):
    """Bird's-eye convolutions at two scales, concatenated at the finer one."""

    def __init__(self, in_channels: int, config: LargeKernel3DConfig) -> None:
        super().__init__()
        fine_width, coarse_width = config.neck_widths
        self.downsample_kernel = Kernel((3, 3, 1), (2, 2, 1), (1, 1, 0))
        self.fine, self.coarse = (
            nn.ModuleList(
                make_conv_bn_relu(width if i else first_width, width, _KERNEL_2D)
                for i in range(depth)
            )
            for first_width, width, depth in zip(
                (in_channels, fine_width), config.neck_widths, config.neck_depths, strict=True
            )
        )
        self.fine_out = make_conv_bn_relu(fine_width, config.neck_output, None)
        self.coarse_out = make_conv_bn_relu(coarse_width, config.neck_output, _UPSAMPLE_KERNEL_2D)

    def forward(self, x: Tensor, cells: Sites) -> Tensor:
        for layer in self.fine:
            x = layer(x, cells.get_submanifold_map(_KERNEL_2D))
        coarse_cells, strided_map = cells.get_strided_map(self.downsample_kernel)
        y = x
        for index, layer in enumerate(self.coarse):
            y = layer(y, coarse_cells.get_submanifold_map(_KERNEL_2D) if index else strided_map)
        upsample_map = Neighbors(
            cells.backend, _UPSAMPLE_KERNEL_2D, cells.grid, coarse_cells.grid
        ).transpose()
        return torch.cat(
            [self.fine_out(x, get_backend(cells)), self.coarse_out(y, upsample_map)], dim=1
        )


class Branch(nn.Module):
    """One output of the center head: two 3x3 convolutions."""

    def __init__(self, width: int, out_channels: int) -> None:
        super().__init__()
        self.hidden = Layer(width, width, _KERNEL_2D.tap_count, eps=_HEAD_EPS, activation="relu")
        self.output = Layer(width, out_channels, _KERNEL_2D.tap_count)

    def forward(self, x: Tensor, cells: Sites) -> Tensor:
        y: Tensor = self.output(
            self.hidden(x, cells.get_submanifold_map(_KERNEL_2D)),
            cells.get_submanifold_map(_KERNEL_2D),
        )
        return y


class LargeKernel3D(nn.Module):
    """The detector: sparse stages, a bird's-eye neck, and CenterPoint's head."""

    def __init__(self, config: LargeKernel3DConfig) -> None:
        super().__init__()
        self.config = config
        widths = [config.inputs, *(stage.width for stage in config.stages)]
        self.stages = nn.ModuleList(map(Stage, widths, config.stages))
        self.neck = Neck(widths[-1] * config.layers, config)
        width = config.head_width
        self.shared = Layer(
            2 * config.neck_output, width, _KERNEL_2D.tap_count, eps=_HEAD_EPS, activation="relu"
        )
        self.tasks = nn.ModuleList()
        for class_count in config.tasks:
            branches = {
                name: Branch(width, n) for name, n in (*config.branches, ("hm", class_count))
            }
            branches["hm"].output.bias = nn.Parameter(torch.full((class_count,), -2.19))
            self.tasks.append(nn.ModuleDict(branches))

    @property
    def stride(self) -> int:
        """Voxels per bird's-eye cell, along x and y."""
        return math.prod(stage.opening.stride[0] for stage in self.config.stages)

    def forward(self, x: Tensor, sites: Sites) -> tuple[Sites, list[dict[str, Tensor]]]:
        """The bird's-eye cells and, per task, each branch's (cells, channels) output by name."""
        for stage in self.stages:
            x, sites = stage(x, sites)
        cells, rows = self._project_to_bev(sites)
        stacked = x.new_zeros(len(cells), x.shape[1], self.config.layers)
        stacked[rows, :, sites.grid.keys & AXIS_MASK] = x
        x = self.shared(self.neck(stacked.flatten(1), cells), cells.get_submanifold_map(_KERNEL_2D))
        return cells, [
            {name: branch(x, cells) for name, branch in task.named_children()}
            for task in self.tasks
        ]

    def _project_to_bev(self, sites: Sites) -> tuple[Sites, Tensor]:
        """The bird's-eye cells, and the row of the cell under each site."""
        grid = sites.grid
        length, width, _ = grid.shape
        if self.config.dense:
            keys, rows = get_backend(sites).build_dense_bev(grid)
        else:
            keys, rows = sites.backend.unique(grid.keys >> AXIS_BITS << AXIS_BITS)
        return Sites(Grid(keys, (length, width, 1)), sites.backend), rows
