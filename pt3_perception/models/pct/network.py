"""The Point Cloud Transformer (Guo et al., 2021), for single objects.

Points come in farthest-point order, so that every prefix is itself a farthest-point sample.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.models.layers.kpconv import gather
from pt3_perception.models.layers.sparse import Layer
from pt3_perception.ops.reference import Activation, Backend

_EPS, _LEAKY_RELU_SLOPE = 1e-5, 0.2


@dataclass(frozen=True)
class ObjectFrame:
    """Input normalization. The defaults are the paper's. Weights files store these fields."""

    points: int = 1024
    """Number of points sampled per object."""
    fit: Literal["unit sphere", "metres"] = "unit sphere"
    """`metres` keeps the scale, and rotates about z to put the principal axis along x."""

    def __call__(self, xyz: Array) -> tuple[Array, Array]:
        """The normalized (N, 3) float32 points, and the 3x3 rotation that right-multiplied them."""
        centered = xyz - xyz.mean(axis=0)
        if self.fit == "unit sphere":
            radius = np.linalg.norm(centered, axis=1).max() + 1e-9
            return (centered / radius).astype(np.float32), np.eye(3)
        x, y, _ = centered.T
        rotation = make_yaw_transform(np.arctan2(2 * x @ y, x @ x - y @ y) / 2)[:3, :3]
        rotated = centered @ rotation
        if (rotated[:, 0] ** 3).sum() < 0:  # resolves the axis's 180-degree ambiguity
            rotation[:, :2], rotated[:, :2] = -rotation[:, :2], -rotated[:, :2]
        return (rotated - (rotated.min(axis=0) + rotated.max(axis=0)) / 2).astype(
            np.float32
        ), rotation


@dataclass(frozen=True)
class PCTConfig:
    """The defaults are the paper's classifier for ModelNet40. Weights files store these fields."""

    outputs: int = 40
    """Output channels: classes, parts, or 3 for normals."""
    embedding: int = 64
    """Channels of the input embedding."""
    groups: tuple[tuple[int, int], ...] = ((512, 128), (256, 256))
    """Each sample-and-group stage's center count and width. With none, the network is SPCT."""
    neighbours: int = 32
    """Nearest neighbors per center."""
    fused: int = 1024
    """Channels of the layer that fuses the attention outputs."""
    head: tuple[int, int] = (512, 256)
    """Channels of the head's two hidden layers."""
    dropout: float = 0.5
    per_point: bool = False
    """Outputs for each point, as for parts and normals, and not for the whole object."""
    categories: int = 0
    """Length of the one-hot object category that part segmentation takes; 0 for none."""


PAPER_PARTS = PCTConfig(50, 128, (), per_point=True, categories=16)


class Pointwise(Layer):
    """A linear layer and a batch norm over the last axis: with its ReLU, the paper's LBR."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        activation: Activation = "relu",
        *,
        bias: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, bias=bias, eps=_EPS, activation=activation)

    def forward_batch(self, x: Tensor, ops: Backend) -> Tensor:
        """Apply the layer to `x` of shape (..., in)."""
        y: Tensor = self(x.reshape(-1, x.shape[-1]), ops)
        return y.reshape(*x.shape[:-1], -1)


class PointwisePair(nn.Module):
    """Two cascaded LBR layers."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = Pointwise(in_channels, out_channels)
        self.second = Pointwise(out_channels, out_channels)

    def forward(self, x: Tensor, ops: Backend) -> Tensor:
        return self.second.forward_batch(self.first.forward_batch(x, ops), ops)


class SampleAndGroup(nn.Module):
    """The paper's SG layer: max pooling over the nearest neighbors of the first points."""

    def __init__(
        self, in_channels: int, out_channels: int, center_count: int, neighbor_count: int
    ) -> None:
        super().__init__()
        self.center_count, self.neighbor_count = center_count, neighbor_count
        self.layers = PointwisePair(2 * in_channels, out_channels)

    def forward(self, x: Tensor, xyz: Tensor, ops: Backend) -> Tensor:
        object_count, point_count, _ = x.shape
        with torch.autocast(x.device.type, enabled=False):
            distances = torch.cdist(xyz[:, : self.center_count], xyz[:, :point_count])
        rows = distances.topk(self.neighbor_count, largest=False, sorted=False).indices
        rows = rows + point_count * torch.arange(object_count, device=x.device)[:, None, None]
        neighbor_features = gather(x.flatten(0, 1), rows)
        center_features = x[:, : self.center_count, None].expand_as(neighbor_features)
        return _reduce_max(
            self.layers(
                torch.cat([neighbor_features - center_features, center_features], dim=3), ops
            ),
            2,
        )


class OffsetAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.value = nn.Linear(width, width // 4, bias=False), nn.Linear(width, width)
        self.offset = Pointwise(width, width, bias=True)

    def forward(self, x: Tensor, ops: Backend) -> Tensor:
        query = self.query(x)
        weights = (query @ query.mT).softmax(dim=2)
        attended = weights.mT @ self.value(x) / (weights.sum(dim=1)[:, :, None] + 1e-9)
        return x + self.offset.forward_batch(x - attended, ops)


class PCT(nn.Module):
    def __init__(self, config: PCTConfig) -> None:
        super().__init__()
        self.config = config
        widths = [config.embedding, *(width for _, width in config.groups)]
        self.embed = PointwisePair(3, widths[0])
        self.groups = nn.ModuleList(
            SampleAndGroup(in_channels, out_channels, center_count, config.neighbours)
            for (in_channels, out_channels), (center_count, _) in zip(
                pairwise(widths), config.groups, strict=True
            )
        )
        self.before = PointwisePair(widths[-1], widths[-1]) if config.groups else None
        self.attention = nn.ModuleList(OffsetAttention(widths[-1]) for _ in range(4))
        self.fuse = Pointwise((4 + bool(config.groups)) * widths[-1], config.fused, "none")
        category_width = config.fused // 16 * bool(config.categories)
        self.category = (
            Pointwise(config.categories, category_width, "none") if category_width else None
        )
        in_channels = 3 * config.fused + category_width if config.per_point else config.fused
        self.first = Pointwise(in_channels, config.head[0], bias=config.per_point)
        self.second = Pointwise(*config.head, bias=True)
        self.head = Layer(config.head[1], config.outputs)

    def forward(self, xyz: Tensor, ops: Backend, categories: Tensor | None = None) -> Tensor:
        """(objects, outputs), or (objects, points, outputs), from (objects, points, 3)."""
        x = self.embed(xyz, ops)
        for group in self.groups:
            x = group(x, xyz, ops)
        stage_outputs = []
        if self.before:
            stage_outputs, x = [x], self.before(x, ops)
        for attention in self.attention:
            stage_outputs.append(x := attention(x, ops))
        x = functional.leaky_relu(
            self.fuse.forward_batch(torch.cat(stage_outputs, dim=2), ops), _LEAKY_RELU_SLOPE
        )
        x = (
            self._append_global_features(x, ops, categories)
            if self.config.per_point
            else _reduce_max(x, 1)
        )
        x = functional.dropout(self.first.forward_batch(x, ops), self.config.dropout, self.training)
        x = self.second.forward_batch(x, ops)
        x = functional.dropout(x, self.config.dropout, self.training and not self.config.per_point)
        outputs: Tensor = self.head(x.flatten(0, -2), ops)
        return outputs.reshape(*x.shape[:-1], -1)

    def _append_global_features(self, x: Tensor, ops: Backend, categories: Tensor | None) -> Tensor:
        global_features = [_reduce_max(x, 1), x.mean(dim=1)]
        if self.category and categories is not None:
            one_hot = functional.one_hot(categories, self.config.categories).float()
            global_features.append(
                functional.leaky_relu(self.category.forward_batch(one_hot, ops), _LEAKY_RELU_SLOPE)
            )
        return torch.cat(
            [x, torch.cat(global_features, dim=1)[:, None].expand(-1, x.shape[1], -1)], dim=2
        )


def _reduce_max(x: Tensor, axis: int) -> Tensor:
    """`max` has the cheaper gradient, and `amax` the cheaper value."""
    return x.max(dim=axis).values if x.requires_grad else x.amax(dim=axis)
