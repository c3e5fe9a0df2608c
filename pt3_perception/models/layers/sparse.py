"""Sparse layers that carry their own batch norm and activation, so that both can be fused."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor, nn

from pt3_perception.ops.reference import (
    GROUP_COUNT,
    Activation,
    Backend,
    apply_epilogue,
    get_backend,
)
from pt3_perception.ops.sites import Kernel, Neighbors

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def get_typed_children(modules: nn.ModuleList, module_class: type[ModuleT]) -> list[ModuleT]:
    """`modules` as a plain list, typed as `module_class`."""
    return [module for module in modules if isinstance(module, module_class)]


class Foldable(nn.Module):
    """A module with an equivalent but cheaper form for inference."""

    def fold(self) -> None:
        raise NotImplementedError


def fold_model(model: nn.Module) -> None:
    """Convert a trained `model` to its inference form, in place and irreversibly."""
    with torch.no_grad():
        for module in list(model.modules()):
            if isinstance(module, Foldable):
                module.fold()


def get_affine_parameters(norm: nn.BatchNorm1d) -> tuple[Tensor, Tensor]:
    """The scale and shift that a batch norm applies in evaluation."""
    assert norm.running_var is not None
    assert norm.running_mean is not None
    scale = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    return scale, norm.bias - norm.running_mean * scale


class Layer(Foldable):
    """A matrix product, optional batch norm, optional residual, and activation.

    With `tap_count` it is a sparse convolution with a (taps, in, out) weight, otherwise a linear
    layer with an (in, out) weight. `eps` is the batch norm's; None omits the norm.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        tap_count: int | None = None,
        *,
        bias: bool = True,
        eps: float | None = None,
        activation: Activation = "none",
    ) -> None:
        super().__init__()
        shape = (
            (in_channels, out_channels)
            if tap_count is None
            else (tap_count, in_channels, out_channels)
        )
        expected_occupied_taps = max(1.0, (tap_count or 1) / 3)
        self.weight = nn.Parameter(
            torch.randn(shape) / (2 * in_channels * expected_occupied_taps) ** 0.5
        )
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.norm = None if eps is None else nn.BatchNorm1d(out_channels, eps, momentum=0.02)
        self.activation = activation

    def forward(
        self, x: Tensor, context: Neighbors | Backend, residual: Tensor | None = None
    ) -> Tensor:
        """`context` is the neighbor map for a convolution, or the backend for a linear layer."""
        if self.norm is None:
            return self.apply_weights(x, context, self.activation, residual)
        return apply_epilogue(
            self.norm(self.apply_weights(x, context, "none", None)), self.activation, residual
        )

    def apply_weights(
        self,
        x: Tensor,
        context: Neighbors | Backend,
        activation: Activation,
        residual: Tensor | None,
    ) -> Tensor:
        if isinstance(context, Backend):
            return context.linear(x, self.weight, self.bias, activation, residual)
        return get_backend(context).conv(x, self.weight, self.bias, context, activation, residual)

    def fold(self) -> None:
        if self.norm is not None:
            scale, shift = get_affine_parameters(self.norm)
            self.weight.mul_(scale)
            self.bias = nn.Parameter(shift if self.bias is None else self.bias * scale + shift)
            self.norm = None


class PartitionLayer(Layer):
    """LargeKernel3D's spatial-wise partition convolution, with its position embedding."""

    def __init__(self, in_channels: int, out_channels: int, size: int, *, eps: float) -> None:
        super().__init__(in_channels, out_channels, GROUP_COUNT, eps=eps, activation="relu")
        tap_count = Kernel.centered(size).tap_count
        self.embedding = nn.Parameter(
            nn.init.trunc_normal_(torch.empty(tap_count, in_channels), std=0.02)
        )
        self.off_center: Tensor
        self.register_buffer(
            "off_center", torch.arange(tap_count)[:, None] != tap_count // 2, persistent=False
        )

    def apply_weights(
        self,
        x: Tensor,
        context: Neighbors | Backend,
        activation: Activation,
        residual: Tensor | None,
    ) -> Tensor:
        assert isinstance(context, Neighbors)
        embedding = self.embedding * self.off_center
        return get_backend(context).partition_conv(
            x, self.weight, embedding, self.bias, context, activation, residual
        )
