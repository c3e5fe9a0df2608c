"""KPConv (Thomas et al., ICCV 2019): an encoder and a decoder over a point pyramid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

POINT_INVARIANT_COUNT, PAIR_INVARIANT_COUNT = 8, 16
"""Input channels of a point, and of a point and its neighbor, in an `invariant` network."""
_LEAKY_RELU_SLOPE = 0.1
_LEARNED_KERNEL_WIDTHS = 24, 12  # hidden units, and kernel functions


@dataclass(frozen=True)
class KPConvConfig:
    """The defaults are CoFiNet's for KITTI, which FLAT uses. Weights files store these fields."""

    cell: float = 0.3
    """Voxel size (m) of the finest level. It doubles at each level."""
    radius: float = 4.25
    """Neighbor search radius, in voxels of the level."""
    influence: float = 2.0
    """The paper's sigma: the distance, in voxels, at which a kernel point's weight reaches 0."""
    neighbours: int = 68
    """Maximum neighbors per point."""
    widths: tuple[int, ...] = (128, 256, 512, 1024)
    """Encoder channels per level, from the finest."""
    decoder_widths: tuple[int, ...] = (32, 64, 128)
    """Decoder channels per level, from the finest."""
    norm: Literal["cloud", "point"] = "cloud"
    """Instance norm over the `cloud`, or layer norm per `point`, which is invariant to cropping."""
    upright: bool = False
    """For leveled clouds: add height as an input, and make the features invariant to yaw."""
    invariant: bool = False
    """For clouds in any orientation: learned kernels of rotation-invariant point pair features."""
    extra_blocks: int = 0
    """Additional residual blocks on each level but the finest."""

    @property
    def input_width(self) -> int:
        return POINT_INVARIANT_COUNT if self.invariant else 3 if self.upright else 1


class Neighborhood(NamedTuple):
    rows: Tensor
    """(queries, neighbors) support rows; a missing neighbor repeats the nearest one."""
    offsets: Tensor
    """(queries, neighbors, 3) from the query, in the units of the kernel points. For an
    `invariant` network, the point pair features instead."""
    weights: Tensor
    """(queries, neighbors, 1): 1 / the number of neighbors, or 0 for a missing one."""


@dataclass(frozen=True, eq=False)
class Pyramid:
    """A cloud at each resolution, with everything that depends only on its geometry."""

    features: Tensor
    """(N, channels) input features of the finest level."""
    points: list[Tensor]
    """(N, 3) per level, from the finest."""
    neighborhoods: list[Neighborhood]
    strided_neighborhoods: list[Neighborhood]
    """Entry `i` has the queries of level `i + 1` and the supports of level `i`."""
    upsample_rows: list[Tensor]
    """Entry `i` is the nearest point of level `i + 1` to each point of level `i`."""


def gather(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]` through `index_select`, whose backward pass is faster."""
    return values.index_select(0, rows.flatten()).view(*rows.shape, *values.shape[1:])


def _make_kernel_points(radius: float) -> Tensor:
    """(15, 3): the center and 14 points on a sphere, with a random yaw and jitter."""
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3) / 3**0.5
    shell = torch.cat([torch.zeros(1, 3), torch.eye(3), -torch.eye(3), corners]) * 0.66 * radius
    rotated = torch.view_as_real(
        torch.complex(shell[:, 0], shell[:, 1]) * torch.exp(2j * torch.pi * torch.rand(()))
    )
    return torch.cat([rotated, shell[:, 2:]], dim=1) + 0.01 * radius * torch.randn(len(shell), 3)


class KPConv(nn.Module):
    """A rigid kernel point convolution with linear influence."""

    def __init__(self, in_channels: int, out_channels: int, config: KPConvConfig) -> None:
        super().__init__()
        self.influence = config.influence
        self.points: Tensor
        self.register_buffer("points", _make_kernel_points(config.radius))
        self.linear = nn.Linear(len(self.points) * in_channels, out_channels, bias=False)

    def forward(self, x: Tensor, neighborhood: Neighborhood) -> Tensor:
        distances = torch.cdist(neighborhood.offsets.flatten(0, 1), self.points)
        weights = distances.mul_(-1 / self.influence).add_(1).clamp_(min=0)
        weights = weights.unflatten(0, neighborhood.rows.shape).mul_(neighborhood.weights)
        y: Tensor = self.linear((weights.transpose(1, 2) @ gather(x, neighborhood.rows)).flatten(1))
        return y


class InvariantConv(nn.Module):
    """KPConv with an MLP of point pair features in place of the kernel points' influence."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        hidden_width, kernel_count = _LEARNED_KERNEL_WIDTHS
        self.kernel = nn.Sequential(
            nn.Linear(PAIR_INVARIANT_COUNT, hidden_width),
            nn.ReLU(inplace=True),
            nn.Linear(hidden_width, kernel_count),
        )
        self.linear = nn.Linear(kernel_count * in_channels, out_channels, bias=False)

    def forward(self, x: Tensor, neighborhood: Neighborhood) -> Tensor:
        weights = self.kernel(neighborhood.offsets.flatten(0, 1))
        weights = weights.unflatten(0, neighborhood.rows.shape) * neighborhood.weights
        y: Tensor = self.linear((weights.transpose(1, 2) @ gather(x, neighborhood.rows)).flatten(1))
        return y


def _make_conv(in_channels: int, out_channels: int, config: KPConvConfig) -> nn.Module:
    if config.invariant:
        return InvariantConv(in_channels, out_channels)
    return KPConv(in_channels, out_channels, config)


class CloudNorm(nn.Module):
    """Instance normalization over a cloud's points, with no learned parameters."""

    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x, dim=0, correction=0)
        return (x - mean) * torch.rsqrt(variance + 1e-5)


def _make_norm(width: int, config: KPConvConfig, *, activate: bool = True) -> nn.Sequential:
    norm = CloudNorm() if config.norm == "cloud" else nn.LayerNorm(width)
    return nn.Sequential(norm, nn.LeakyReLU(_LEAKY_RELU_SLOPE) if activate else nn.Identity())


def _make_unary_block(
    in_channels: int, out_channels: int, config: KPConvConfig, *, activate: bool = True
) -> nn.Module:
    linear = nn.Linear(in_channels, out_channels, bias=False)
    return nn.Sequential(linear, _make_norm(out_channels, config, activate=activate))


class BottleneckBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, config: KPConvConfig) -> None:
        super().__init__()
        bottleneck_width = out_channels // 4
        self.reduce = _make_unary_block(in_channels, bottleneck_width, config)
        self.conv = _make_conv(bottleneck_width, bottleneck_width, config)
        self.norm = _make_norm(bottleneck_width, config)
        self.expand = _make_unary_block(bottleneck_width, out_channels, config, activate=False)
        self.shortcut = (
            nn.Identity()
            if in_channels == out_channels
            else _make_unary_block(in_channels, out_channels, config, activate=False)
        )

    def forward(self, x: Tensor, neighborhood: Neighborhood, *, strided: bool = False) -> Tensor:
        y = self.expand(self.norm(self.conv(self.reduce(x), neighborhood)))
        if strided:
            x = functional.embedding_bag(neighborhood.rows, x, mode="max")
        return functional.leaky_relu(y + self.shortcut(x), _LEAKY_RELU_SLOPE)


class Encoder(nn.Module):
    def __init__(self, config: KPConvConfig) -> None:
        super().__init__()
        stem_width = config.widths[0] // 2
        self.conv = _make_conv(config.input_width, stem_width, config)
        self.norm = _make_norm(stem_width, config)
        self.strided = nn.ModuleList(BottleneckBlock(n, n, config) for n in config.widths[:-1])
        self.blocks = nn.ModuleList(
            BottleneckBlock(in_channels, out_channels, config)
            for in_channels, out_channels in zip(
                (stem_width, *config.widths), config.widths, strict=False
            )
        )
        self.extra = nn.ModuleList(
            BottleneckBlock(n, n, config)
            for n in config.widths[1:]
            for _ in range(config.extra_blocks)
        )
        self._extra_count = config.extra_blocks

    def forward(self, pyramid: Pyramid) -> list[Tensor]:
        """Features at each level."""
        x = self.norm(self.conv(pyramid.features, pyramid.neighborhoods[0]))
        levels, extra_blocks = [], iter(self.extra)
        for level, block in enumerate(self.blocks):
            if level:
                x = self.strided[level - 1](
                    x, pyramid.strided_neighborhoods[level - 1], strided=True
                )
            x = block(x, pyramid.neighborhoods[level])
            for _ in range(self._extra_count if level else 0):
                x = next(extra_blocks)(x, pyramid.neighborhoods[level])
            levels.append(x)
        return levels


class Decoder(nn.Module):
    def __init__(self, in_channels: int, config: KPConvConfig) -> None:
        super().__init__()
        widths = (*config.decoder_widths, in_channels)
        input_widths = [a + b for a, b in zip(widths[1:], config.widths, strict=False)]
        self.layers = nn.ModuleList(
            _make_unary_block(n, widths[level], config) if level else nn.Linear(n, widths[0])
            for level, n in enumerate(input_widths)
        )

    def forward(self, x: Tensor, encoded: list[Tensor], pyramid: Pyramid) -> Tensor:
        """Features at the finest level, from `x` at the coarsest."""
        for level in reversed(range(len(self.layers))):
            x = self.layers[level](
                torch.cat([gather(x, pyramid.upsample_rows[level]), encoded[level]], dim=1)
            )
        return x
