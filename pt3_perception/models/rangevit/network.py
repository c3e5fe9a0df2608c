"""RangeViT (Ando et al., CVPR 2023): a ViT between convolutions over a range image, then KPConv."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from pt3_perception.models.layers.kpconv import KPConv, KPConvConfig
from pt3_perception.models.layers.sparse import Layer
from pt3_perception.models.rangevit.range_image import QueryPoints
from pt3_perception.models.vit.network import Encoder, ViTConfig
from pt3_perception.ops.reference import Backend

_REFINER_CONFIG = KPConvConfig(radius=0.6, influence=1.2)
_WINDOW_BATCH_SIZE = 4


@dataclass(frozen=True)
class RangeViTConfig:
    """The defaults are the paper's network. Weights files store these fields."""

    inputs: int = 5
    """Channels of the range image."""
    classes: int = 16
    """Number of classes."""
    context_width: int = 32
    """Channels of the stem's context blocks."""
    width: int = 256
    """Channels of the stem's output, the decoder and the refiner."""
    patch: tuple[int, int] = (2, 8)
    """Rows and columns of pixels per token."""
    window: int = 384
    """Columns per sliding window."""
    stride: int = 256
    """Columns between the starts of successive windows."""
    encoder: ViTConfig = field(default_factory=lambda: ViTConfig(drop_path=0.1))


COMPACT = RangeViTConfig(13, 9, 32, 32, patch=(8, 8), window=128, stride=96, encoder=ViTConfig())


def _make_conv_block(
    in_channels: int, out_channels: int, size: int, dilation: int = 1, *, norm: bool = True
) -> nn.Module:
    conv = nn.Conv2d(
        in_channels, out_channels, size, padding=dilation * (size - 1) // 2, dilation=dilation
    )
    return nn.Sequential(
        conv, nn.LeakyReLU(), *[nn.BatchNorm2d(out_channels, momentum=0.02)] * norm
    )


class ContextBlock(nn.Module):
    """SalsaNext's residual context block."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.shortcut = _make_conv_block(in_channels, width, 1, norm=False)
        self.convs = nn.Sequential(
            _make_conv_block(width, width, 3), _make_conv_block(width, width, 3, 2)
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.shortcut(x)
        return torch.add(y, self.convs(y))


class WideningBlock(nn.Module):
    """SalsaNext's residual block: three chained convolutions, concatenated and reduced."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.shortcut = _make_conv_block(in_channels, width, 1, norm=False)
        self.chain = nn.ModuleList(
            [
                _make_conv_block(in_channels, width, 3),
                _make_conv_block(width, width, 3, 2),
                _make_conv_block(width, width, 2, 2),
            ]
        )
        self.reduce = _make_conv_block(3 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        activations = [x]
        for conv in self.chain:
            activations.append(conv(activations[-1]))
        return torch.add(self.shortcut(x), self.reduce(torch.cat(activations[1:], dim=1)))


class RangeViT(nn.Module):
    def __init__(self, config: RangeViTConfig) -> None:
        super().__init__()
        self.config, context_width, width = config, config.context_width, config.width
        self.stem = nn.Sequential(
            *(
                ContextBlock(in_channels, context_width)
                for in_channels in (config.inputs, context_width, context_width)
            ),
            WideningBlock(context_width, width),
        )
        rows, columns = config.patch
        self.pool = nn.AvgPool2d((rows + 1, columns + 1), config.patch, (rows // 2, columns // 2))
        self.tokens = nn.Conv2d(width, config.encoder.width, 1)
        self.vit = Encoder(config.encoder)
        self.pixels = nn.Linear(config.encoder.width, rows * columns * width)
        self.join = nn.Sequential(
            _make_conv_block(2 * width, width, 3), _make_conv_block(width, width, 1)
        )
        self.refine = KPConv(width, width, _REFINER_CONFIG)
        self.norm = nn.BatchNorm1d(width, momentum=0.02)
        self.head = Layer(width, config.classes)

    def _decode_windows(self, windows: Tensor, ops: Backend) -> Tensor:
        skip = self.stem(windows.contiguous(memory_format=torch.channels_last))
        patches = self.tokens(self.pool(skip))
        pixels = self.pixels(self.vit(patches, ops)[:, 1:])
        pixels = pixels.view(len(skip), *patches.shape[2:], *self.config.patch, -1).transpose(2, 3)
        pixels = pixels.reshape(len(skip), *skip.shape[2:], -1).permute(0, 3, 1, 2)
        features: Tensor = self.join(torch.cat([pixels, skip], dim=1))
        return features

    def forward(
        self, image: Tensor, queries: QueryPoints, starts: list[int] | None = None
    ) -> Tensor:
        """(queries, classes) logits from a (channels, rows, columns) `image`.

        Windows begin at the columns `starts`, or by default every `config.stride` columns.
        """
        _, height, width = image.shape
        starts = starts or list(range(0, width, self.config.stride))
        columns = torch.tensor(starts)[:, None] + torch.arange(self.config.window)
        columns = columns.to(image.device) % width
        columns = columns[image.any(dim=0).any(dim=0)[columns].any(dim=1)]
        sums = image.new_zeros(width, height, self.config.width)
        for group in columns.split(_WINDOW_BATCH_SIZE):
            decoded = self._decode_windows(image[:, :, group].permute(2, 0, 1, 3), queries.backend)
            sums.index_add_(0, group.flatten(), decoded.permute(0, 3, 2, 1).flatten(0, 1).float())
        counts = torch.bincount(columns.flatten(), minlength=width).clamp(min=1)
        x = _sample_bilinear(sums / counts[:, None, None], queries.pixel_coords)
        x = functional.relu(self.norm(self.refine(x, queries.find_neighbors())))
        logits: Tensor = self.head(x, queries.backend)
        return logits


def _sample_bilinear(features: Tensor, pixel_coords: Tensor) -> Tensor:
    """Sample (columns, rows, channels) `features` at (N, 2) `pixel_coords`. Columns wrap around."""
    width, height, _ = features.shape
    corner, fraction = (pixel_coords - 0.5).floor().long(), (pixel_coords - 0.5) % 1
    offsets = corner.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    column, row = (corner[:, None] + offsets).unbind(2)
    weights = torch.where(offsets > 0, fraction[:, None], 1 - fraction[:, None]).prod(dim=2)
    pixels = column % width * height + row.clamp(0, height - 1)
    return functional.embedding_bag(
        pixels, features.flatten(0, 1), mode="sum", per_sample_weights=weights
    )
