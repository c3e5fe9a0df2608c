"""The convolution kernels as torch functions, with gradients for training."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.ops.cpu import convolution, gemm, geometry, rows
from pt3_perception.ops.cpu import gradients as gradient_kernels
from pt3_perception.ops.cpu.simd import LANES
from pt3_perception.ops.reference import Activation

_NO_ROWS = np.empty((0, 0), np.float32)


def as_array(tensor: Tensor | None) -> Array:
    """A tensor's memory as a contiguous array; None becomes an array with no rows."""
    return _NO_ROWS if tensor is None else tensor.contiguous().numpy(force=True)


def pad_channels(tensor: Tensor, multiple: int = LANES) -> Tensor:
    """Pad the last axis with zeros to a multiple of the vector width."""
    padding = -tensor.shape[-1] % multiple
    return functional.pad(tensor, (0, padding)) if padding else tensor


def run_layer(
    x: Tensor,
    panels: Array,
    bias: Tensor | None,
    table: Tensor | None,
    activation: Activation = "none",
    residual: Tensor | None = None,
    norm: Tensor | None = None,
) -> Tensor:
    """A convolution or, with no `table`, a linear layer. The output has the width of `panels`."""
    use_int16 = panels.dtype == np.int16
    if x.shape[1] != (in_channels := panels.shape[2] - 2 * use_int16):
        raise ValueError(f"x has {x.shape[1]} channels, but the layer takes {in_channels}")
    y = torch.empty(len(x) if table is None else table.shape[1], len(panels) * panels.shape[3])
    epilogue = make_epilogue(y, bias, activation, residual)
    if table is None:
        convolution.linear(as_array(x), panels, epilogue, as_array(y))
        return y
    rows = convolution.quantize_rows(as_array(x)) if use_int16 else as_array(x)
    convolution.conv(rows, panels, as_array(table), epilogue, as_array(norm), as_array(y))
    return y


def make_epilogue(
    y: Tensor, bias: Tensor | None, activation: Activation, residual: Tensor | None
) -> convolution.Epilogue:
    return (
        np.zeros(y.shape[1], np.float32) if bias is None else as_array(pad_channels(bias)),
        convolution.ACTIVATIONS[activation],
        as_array(None if residual is None else pad_channels(residual)),
    )


def _run_float32_layer(
    x: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor | None
) -> Tensor:
    return run_layer(x, gemm.pack_weight(weight, use_int16=False), bias, table)[
        :, : weight.shape[-1]
    ]


class Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, table)
        return _run_float32_layer(x, weight, bias, table)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, table = ctx.saved_tensors
        dx = None
        if ctx.needs_input_grad[0]:
            transposed = torch.from_numpy(geometry.transpose_table(as_array(table), len(x)))
            dx = _run_float32_layer(dy, weight.transpose(1, 2), None, transposed)
        padded = gradient_kernels.compute_weight_gradient(
            as_array(pad_channels(x, 8)), as_array(pad_channels(dy)), as_array(table)
        )
        d_weight = torch.from_numpy(padded)[:, : weight.shape[1], : weight.shape[2]]
        return dx, d_weight, dy.sum(0) if ctx.needs_input_grad[2] else None, None


class Linear(torch.autograd.Function):
    """A linear layer on the Numba kernels, which suit tall, narrow matrices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run_float32_layer(x, weight, bias, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        identity_table = np.arange(len(x), dtype=np.int32)[None]
        d_weight = gradient_kernels.compute_weight_gradient(
            as_array(x), as_array(dy), identity_table
        )[0]
        d_bias = dy.sum(0) if ctx.needs_input_grad[2] else None
        return _run_float32_layer(dy, weight.T, None, None), torch.from_numpy(d_weight), d_bias


class GroupSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, embedding: Tensor, *lists: Array) -> tuple[Tensor, Tensor]:
        ctx.lists = lists
        sums, table = convolution.sum_groups(as_array(x), as_array(embedding), *lists)
        return torch.from_numpy(sums), torch.from_numpy(table)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        dx, d_embedding = gradient_kernels.compute_group_gradients(
            as_array(gradients[0]), *ctx.lists
        )
        return torch.from_numpy(dx), torch.from_numpy(d_embedding), *(None for _ in ctx.lists)


class PoolMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parents: Tensor, count: int) -> Tensor:
        pooled = torch.from_numpy(rows.pool_max(as_array(x), as_array(parents), count))
        ctx.save_for_backward(x, parents, pooled)
        return pooled

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, parents, pooled = map(as_array, ctx.saved_tensors)
        return (
            torch.from_numpy(rows.compute_pool_max_gradient(x, parents, pooled, as_array(dy))),
            None,
            None,
        )


def apply_function(function: type[torch.autograd.Function], *args: object) -> Any:
    """`function.apply`, with type annotations."""
    return function.apply(*args)
