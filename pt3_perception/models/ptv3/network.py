"""Point Transformer V3 (Wu et al., CVPR 2024): a U-Net of attention along space-filling curves."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from pt3_perception.models.layers.sparse import Foldable, Layer
from pt3_perception.models.layers.transformer import Transformer
from pt3_perception.ops.reference import Backend, apply_epilogue, get_backend
from pt3_perception.ops.sites import Kernel, Sites

_EPS = 1e-3
_HEAD_WIDTH = 16
_CPE_KERNEL = Kernel.centered(3)


@dataclass(frozen=True)
class PTv3Config:
    """The defaults are the paper's nuScenes network. Weights files store these fields.

    Tuples run from the finest level to the coarsest.
    """

    inputs: int = 4
    """Input channels per voxel."""
    classes: int = 16
    """Number of classes."""
    stem_size: int = 5
    """Kernel size of the embedding convolution, in voxels per axis."""
    widths: tuple[int, ...] = (32, 64, 128, 256, 512)
    """Channels of each encoder stage."""
    depths: tuple[int, ...] = (2, 2, 2, 6, 2)
    """Number of blocks in each encoder stage."""
    decoder_widths: tuple[int, ...] = (64, 64, 128, 256)
    decoder_depths: tuple[int, ...] = (2, 2, 2, 2)
    attention_from: int = 0
    """The first level with attention. Finer ones have only the convolution, which matters most."""
    patch: int = 1024
    """Voxels per attention patch."""
    curves: tuple[int, ...] = (0, 1, 2, 3)
    """Indices into `reference.CURVES`, used by successive blocks: the paper's shifted order."""
    shuffle_curves: bool = True
    """Shuffle `curves` per level in training. Inference never does, so that it is repeatable."""
    shift_dilation: int = 1
    """Every second block forms its patches from voxels this many steps apart along the curve."""
    shift_patch: bool = False
    """Every second block's patches start half a patch later."""
    mlp_ratio: int = 4
    drop_path: float = 0.3
    """The maximum stochastic depth rate."""
    wiring: Literal["v1.5.1", "v1.5.2"] = "v1.5.1"
    """In Pointcept v1.5.1 a block's convolution reads the previous MLP's output, not the sum."""


COMPACT = PTv3Config(
    inputs=16,
    classes=9,
    stem_size=3,
    widths=(32, 32, 64, 96, 128),
    depths=(0, 1, 1, 2, 2),
    decoder_widths=(32, 32, 64, 96),
    decoder_depths=(1, 1, 1, 0),
    attention_from=3,
    patch=128,
    mlp_ratio=2,
    drop_path=0.1,
    wiring="v1.5.2",
)


@dataclass
class Level:
    """One resolution's sites, with a cache of their serialized order along each curve."""

    sites: Sites
    curves: list[int]
    config: PTv3Config
    _orders: dict[int, Tensor] = field(default_factory=dict)

    def get_order(self, block_index: int) -> Tensor:
        """The permutation of the sites from which block `block_index` forms its patches."""
        curve = self.curves[block_index % len(self.curves)]
        ops = get_backend(self.sites)
        if curve not in self._orders:
            self._orders[curve] = ops.sort_along_curve(self.sites.grid.coords, curve)
        order, dilation = self._orders[curve], self.config.shift_dilation
        if block_index % 2 and (dilation > 1 or self.config.shift_patch):
            index, count = torch.arange(len(order), device=order.device), ops.get_row_count(order)
            order = order[ops.argsort(torch.where(index < count, index % dilation, dilation))]
            if self.config.shift_patch:
                order = order[(index + self.config.patch // 2) % (count + (count == 0))]
        return order


class PositionEncoding(Foldable):
    """xCPE: a sparse convolution, a linear layer and a layer norm, added to the features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Layer(width, width, _CPE_KERNEL.tap_count)
        self.linear: Layer | None = Layer(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, source: Tensor, sites: Sites) -> Tensor:
        """`x` plus the encoding of `source`, which `PTv3Config.wiring` selects."""
        ops = get_backend(sites)
        neighbors = sites.get_submanifold_map(_CPE_KERNEL)
        norm = (self.norm.weight, self.norm.bias)
        if self.linear is None:
            return ops.conv_layer_norm(source, self.conv.weight, self.conv.bias, neighbors, norm, x)
        return ops.layer_norm(self.linear(self.conv(source, neighbors), ops), *norm, x)

    def fold(self) -> None:
        if self.linear is not None:
            self.conv.weight.copy_(self.conv.weight @ self.linear.weight)
            self.conv.bias = nn.Parameter(self.linear(self.conv.bias, Backend()))
            self.linear = None


class Stage(nn.Module):
    """The blocks of one level."""

    def __init__(self, width: int, drop_rates: list[float], level: int, config: PTv3Config) -> None:
        super().__init__()
        self.cpe = nn.ModuleList(PositionEncoding(width) for _ in drop_rates)
        has_attention = level >= config.attention_from
        mlp_width, self.heads = config.mlp_ratio * width, width // _HEAD_WIDTH
        self.transformer = nn.ModuleList(
            Transformer(width, mlp_width, rate) for rate in drop_rates if has_attention
        )

    def forward(self, x: Tensor, source: Tensor, level: Level) -> Tensor:
        for block, cpe in enumerate(self.cpe):
            source = x = cpe(x, source, level.sites)
            if self.transformer:
                ops = get_backend(level.sites)
                order = level.get_order(block)
                patch = level.config.patch
                attend = partial(ops.patch_attention, order=order, heads=self.heads, patch=patch)
                x, mlp = self.transformer[block](x, attend, ops)
                source = mlp if level.config.wiring == "v1.5.1" else x
        return x


class Pooling(Foldable):
    """Grid pooling: a projection, the maximum over each parent voxel, batch norm and GELU."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.proj = Layer(in_channels, out_channels)
        self.norm: nn.BatchNorm1d | None = nn.BatchNorm1d(out_channels, _EPS, momentum=0.02)

    def forward(self, x: Tensor, parents: Tensor, coarse: Sites) -> Tensor:
        ops = get_backend(coarse)
        pooled = ops.pool_max(self.proj(x, ops), parents, len(coarse))
        return apply_epilogue(pooled if self.norm is None else self.norm(pooled), "gelu")

    def fold(self) -> None:
        # A negative scale would turn the maximum into a minimum.
        if self.norm is not None and self.norm.weight.min() >= 0:
            self.proj.norm, self.norm = self.norm, None
            self.proj.fold()


class Unpooling(nn.Module):
    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.proj = Layer(in_channels, out_channels, eps=_EPS, activation="gelu")
        self.skip = Layer(skip_channels, out_channels, eps=_EPS, activation="gelu")

    def forward(
        self, x: Tensor, encoded: Tensor, parents: Tensor, ops: Backend
    ) -> tuple[Tensor, Tensor]:
        """The skip features plus their parents' features, and the skip features alone."""
        skip = self.skip(encoded, ops)
        return ops.add_parents(skip, self.proj(x, ops), parents), skip


class PTv3(nn.Module):
    """Voxel features in, one row of class logits per voxel out."""

    def __init__(self, config: PTv3Config) -> None:
        super().__init__()
        self.config = config
        widths, decoder_widths = config.widths, (*config.decoder_widths, config.widths[-1])
        self.stem_kernel = Kernel.centered(config.stem_size)
        tap_count = self.stem_kernel.tap_count
        self.stem = Layer(
            config.inputs, widths[0], tap_count, bias=False, eps=_EPS, activation="gelu"
        )
        self.down = nn.ModuleList(map(Pooling, widths, widths[1:]))
        self.up = nn.ModuleList(map(Unpooling, decoder_widths[1:], widths, decoder_widths))
        self.encoder = self._make_stages(widths, config.depths, is_encoder=True)
        self.decoder = self._make_stages(decoder_widths, config.decoder_depths, is_encoder=False)
        self.head = Layer(decoder_widths[0], config.classes)

    def _make_stages(
        self, widths: tuple[int, ...], depths: tuple[int, ...], *, is_encoder: bool
    ) -> nn.ModuleList:
        rates = torch.linspace(0, self.config.drop_path, sum(depths), device="cpu").split(depths)
        return nn.ModuleList(
            Stage(
                widths[level], drop_rates.tolist()[:: 1 if is_encoder else -1], level, self.config
            )
            for level, drop_rates in enumerate(rates)
        )

    def _make_level(self, sites: Sites) -> Level:
        curves = list(self.config.curves)
        if self.training and self.config.shuffle_curves:
            curves = [curves[index] for index in torch.randperm(len(curves))]
        return Level(sites, curves, self.config)

    def rewire(self, wiring: Literal["v1.5.1", "v1.5.2"]) -> None:
        """Set `config.wiring`. Both values have the same tensors, so a checkpoint cannot tell."""
        self.config = replace(self.config, wiring=wiring)

    def forward(self, features: Tensor, sites: Sites) -> Tensor:
        levels = [self._make_level(sites)]
        parents = []
        for _ in self.down:
            coarse, rows = levels[-1].sites.downsample_by_two()
            levels.append(self._make_level(coarse))
            parents.append(rows)

        x = self.stem(features, sites.get_submanifold_map(self.stem_kernel))
        encoded = []
        for index, level in enumerate(levels):
            if index:
                x = self.down[index - 1](x, parents[index - 1], level.sites)
            x = self.encoder[index](x, x, level)
            encoded.append(x)
        for index in reversed(range(len(self.up))):
            x, skip = self.up[index](x, encoded[index], parents[index], get_backend(sites))
            x = self.decoder[index](x, skip, levels[index])
        logits: Tensor = self.head(x, get_backend(sites))
        return logits
