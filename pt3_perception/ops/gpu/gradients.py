"""The kernels under autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pt3_perception.ops.gpu import layer_norm
from pt3_perception.ops.gpu.gemm import Epilogue, compute_weight_gradient, gather_gemm
from pt3_perception.ops.sites import Neighbors


class SparseConvolution(torch.autograd.Function):
    """`gather_gemm` in the dtype of `x`, with no epilogue. `all_rows` is at least every length."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, neighbors: Neighbors, all_rows: Tensor
    ) -> Tensor:
        x, weight = x.contiguous(), weight.to(x.dtype).contiguous()
        ctx.save_for_backward(x, weight)
        ctx.neighbors, ctx.all_rows = neighbors, all_rows
        return gather_gemm(x, weight, neighbors.table, all_rows, Epilogue(x.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), neighbors, dy = ctx.saved_tensors, ctx.neighbors, gradients[0].contiguous()
        dx = None
        if ctx.needs_input_grad[0]:
            if neighbors.source is neighbors.target:  # the transposed map mirrors the taps
                weight, table = weight.flip(0), neighbors.table
            else:
                table = (neighbors.transpose_of or neighbors.transpose()).table
            dx = gather_gemm(dy, weight.mT.contiguous(), table, ctx.all_rows, Epilogue(x.dtype))
        return dx, compute_weight_gradient(x, dy, neighbors.table), None, None


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, all_rows: Tensor
    ) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return layer_norm.apply_layer_norm(x, weight, bias, None, eps, all_rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy = ctx.saved_tensors, gradients[0].contiguous()
        return *layer_norm.compute_layer_norm_gradients(x, weight, dy, ctx.eps), None, None
