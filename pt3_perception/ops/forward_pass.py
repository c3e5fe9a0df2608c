"""A network as a function from points to results, which runs eagerly or in a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pt3_perception.core.arrays import Array
from pt3_perception.ops.reference import Backend

ForwardPass = Callable[[Tensor, Tensor, Backend], Sequence[Tensor]]
"""From (N, 5) points and a scalar score threshold to outputs.

Whatever has a size that depends on the points goes through the backend. The threshold is a tensor
so that it can change between the replays of a graph.
"""
Uploads = dict[tuple[int, torch.device], tuple[Array, Tensor, Any]]
"""One scan's arrays by `id` and GPU: the array, its copy there, and the copy's event."""


def run_eagerly(
    forward: ForwardPass, backend: Backend, device: torch.device, points: Array, threshold: float
) -> list[Array]:
    """The outputs on the host, from tensors of exact sizes."""
    inputs = torch.from_numpy(points).to(device)
    outputs = forward(inputs, inputs.new_full((), threshold), backend)
    return [output.cpu().numpy() for output in outputs]
