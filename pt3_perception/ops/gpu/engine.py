"""A network from points to results as one CUDA graph: one replay and one wait for each scan."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pt3_perception.core.arrays import Array
from pt3_perception.ops.forward_pass import ForwardPass, Uploads, run_eagerly
from pt3_perception.ops.gpu.backend import TritonBackend
from pt3_perception.ops.gpu.static_backend import StaticBackend

_POINT_WIDTH = 5
_CHECK_POINTS = 3000


@dataclass(frozen=True)
class BucketLimits:
    point_capacities: tuple[int, ...] = (2**15, 2**16, 2**17, 2**18, 2**19)
    """From 16 beams to ten merged sweeps. On a larger scan, launches no longer bound the time."""
    memory_fraction: float = 0.15
    """Of the device's memory, for one network's buckets: a Jetson shares it with the host."""


class Bucket:
    """A forward pass for up to `point_capacity` points. Off a GPU it runs with no graph."""

    def __init__(
        self,
        forward: ForwardPass,
        backend: TritonBackend,
        device: torch.device,
        point_capacity: int,
    ) -> None:
        self._forward, self._backend, self.point_capacity = forward, backend, point_capacity
        self._points = torch.zeros(point_capacity + 1, _POINT_WIDTH, device=device)
        self._point_count = torch.zeros((), dtype=torch.int32, device=device)
        self._threshold = torch.zeros((), device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self.run_pass()  # compiles kernels and creates constants, which a capture cannot
        if device.type == "cuda":
            self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            # A capture allocates state of the process's random generator. As inference tensors,
            # that state would break the host program's own graphs.
            with (
                torch.inference_mode(mode=False),
                torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
                torch.inference_mode(),
            ):
                self.run_pass()

    def run_pass(self) -> None:
        """The captured region. It sets the outputs, and the rows that each capacity had to hold."""
        ops = StaticBackend(self._backend)
        outputs = self._forward(
            ops.pad_points(self._points, self._point_count), self._threshold, ops
        )
        self.capacities = np.array(list(ops.required_rows))
        self._outputs = [torch.stack(list(ops.required_rows.values())), *outputs]

    def enqueue(self, points: Tensor, threshold: float) -> list[Tensor]:
        """The required rows and then the padded outputs, on the host once the stream is done."""
        self._points[: len(points)] = points
        self._point_count.fill_(len(points))
        self._threshold.fill_(threshold)
        if self._graph is None:
            self.run_pass()
        else:
            self._graph.replay()
        return [output.to("cpu", non_blocking=True) for output in self._outputs]

    def can_hold(self, required_rows: Array) -> bool:
        return bool((required_rows < self.capacities).all())

    def remove_padding(self, outputs: Sequence[Array], required_rows: Array) -> list[Array]:
        row_counts = dict(zip(self.capacities.tolist(), required_rows.tolist(), strict=True))
        return [output[: row_counts.get(len(output))] for output in outputs]


class GraphEngine:
    """Runs `forward` on its own stream, in the smallest bucket that holds the scan.

    A scan that overflows a bucket runs again in the next, and past the last one eagerly, with exact
    sizes. The kernels are the same, so the result is too. Call it in `torch.inference_mode`.
    """

    def __init__(
        self,
        forward: ForwardPass,
        backend: TritonBackend,
        device: torch.device,
        limits: BucketLimits = BucketLimits(),
    ) -> None:
        self._forward, self._backend, self._device = forward, backend, device
        self._module: Any = torch.get_device_module(device)
        self._stream, self._lock = self._module.Stream(), Lock()
        self._first_index = 0  # the smallest bucket that held the previous scan
        self.buckets: list[Bucket] = []
        gc.collect()  # freeing an unreachable engine's graphs during a capture would abort it
        self._module.synchronize()  # the weights were copied on another stream
        budget, last_size = limits.memory_fraction * self._measure_memory()[1], 0
        with self._module.stream(self._stream):
            for capacity in limits.point_capacities:
                if 2 * last_size > budget:
                    break
                before = self._measure_memory()[0]
                self.buckets.append(Bucket(forward, backend, device, capacity))
                last_size = self._measure_memory()[0] - before
                budget -= last_size

    def _measure_memory(self) -> tuple[int, int]:
        """Bytes that tensors and graphs hold on the GPU, and that it has."""
        if self._device.type != "cuda":
            return 0, 0
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(self._device).total_memory
        return torch.cuda.memory_reserved(self._device), total

    @property
    def is_idle(self) -> bool:
        return self._device.type != "cuda" or bool(self._stream.query())

    def submit(
        self, points: Array, threshold: float, uploads: Uploads
    ) -> Callable[[], list[Array]]:
        """Start on (N, 5) float32 `points`; the returned function waits for the outputs."""
        indices = [
            i for i, bucket in enumerate(self.buckets) if len(points) <= bucket.point_capacity
        ]
        start = max(indices[0], self._first_index) if indices else len(self.buckets)
        return self._enqueue(start, points, threshold, uploads)

    def _enqueue(
        self, index: int, points: Array, threshold: float, uploads: Uploads
    ) -> Callable[[], list[Array]]:
        if index == len(self.buckets):
            return lambda: run_eagerly(
                self._forward, self._backend, self._device, points, threshold
            )
        bucket, finished = self.buckets[index], self._module.Event()
        with self._lock, self._module.stream(self._stream):
            downloads = bucket.enqueue(self._upload(points, uploads), threshold)
            finished.record()

        def wait_for_outputs() -> list[Array]:
            finished.synchronize()
            required_rows, *outputs = (tensor.numpy() for tensor in downloads)
            if not bucket.can_hold(required_rows):
                self._first_index = min(index + 1, len(self.buckets) - 1)
                return self._enqueue(index + 1, points, threshold, uploads)()
            self._first_index = [b.can_hold(required_rows) for b in self.buckets].index(True)
            return bucket.remove_padding(outputs, required_rows)

        return wait_for_outputs

    def _upload(self, points: Array, uploads: Uploads) -> Tensor:
        """The points on the device for this stream, copied only if no other engine has them."""
        tensor, key = torch.from_numpy(points), (id(points), self._device)
        if self._device.type != "cuda":
            return tensor
        if key not in uploads:
            staging = torch.empty_like(tensor, pin_memory=True)
            np.copyto(staging.numpy(), points)  # torch would wake its thread pool
            uploads[key] = (
                points,
                staging.to(self._device, non_blocking=True),
                self._stream.record_event(),
            )
        _, tensor, copied = uploads[key]
        self._stream.wait_event(copied)
        tensor.record_stream(self._stream)
        return tensor

    def check_replay(self, threshold: float) -> None:
        """Raise AssertionError unless a replay equals the eager result on clusters of points."""
        rng = np.random.default_rng(0)
        point_count = min(_CHECK_POINTS, self.buckets[0].point_capacity // 8)
        points = rng.uniform(0, (4, 2, 1.6, 0, 1), (point_count, _POINT_WIDTH)).astype(np.float32)
        points[:, :2] += rng.uniform(-20, 20, (6, 2))[rng.integers(6, size=point_count)]
        points[:, 3] = points[:, 2]
        expected = run_eagerly(self._forward, self._backend, self._device, points, threshold)
        for actual, reference in zip(self.submit(points, threshold, {})(), expected, strict=True):
            np.testing.assert_allclose(actual, reference, rtol=1e-3, atol=1e-3)
