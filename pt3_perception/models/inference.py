"""Inference for every network: weights, device, backend, batch norm folding and CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.networks import ModelSettings
from pt3_perception.models.layers.sparse import fold_model
from pt3_perception.models.weights.file import load_weights
from pt3_perception.models.weights.metadata import ModelMetadata
from pt3_perception.ops.backend_selection import choose_backend, choose_device
from pt3_perception.ops.fallbacks import report_fallback
from pt3_perception.ops.forward_pass import Uploads, run_eagerly
from pt3_perception.ops.reference import Backend

if TYPE_CHECKING:
    from pt3_perception.ops.gpu.backend import TritonBackend
    from pt3_perception.ops.gpu.engine import GraphEngine

MetadataT = TypeVar("MetadataT", bound=ModelMetadata)


class Network(Generic[MetadataT]):
    """A model loaded for inference, with its metadata, device and backend."""

    def __init__(
        self, settings: ModelSettings, metadata_class: type[MetadataT], encoder: str | None = None
    ) -> None:
        """The weights must hold a `metadata_class`. `encoder` is as in `load_weights`."""
        self.device = choose_device(settings.device)
        self.metadata, self.model = load_weights(settings.weights, metadata_class, encoder)
        low_precision = settings.precision == "auto"
        self.backend = choose_backend(settings.backend, self.device, low_precision=low_precision)
        if self.backend.folds_norms:
            fold_model(self.model)
        self.model.requires_grad_(requires_grad=False).to(self.device)
        self.description = (
            f"weights {settings.weights} on {self.device}, backend {self.backend.name}, "
            f"{self.backend.precision}; terms: {self.metadata.terms}"
        )

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        """Inference mode on the device. GPU out-of-memory raises InputError for this scan only."""
        try:
            with torch.inference_mode(), ExitStack() as stack:
                if self.device.type == "cuda":
                    stack.enter_context(torch.cuda.device(self.device))
                    if self.backend.precision == "float32":
                        stack.enter_context(_disable_tf32())
                yield
        except torch.OutOfMemoryError as error:
            error.__traceback__ = None  # it would keep the scan's tensors alive
            torch.cuda.empty_cache()
            raise InputError(
                f"{self.device} ran out of memory on this scan: "
                "downsample it, or use smaller weights"
            ) from None


class ScanNetwork(Network[MetadataT]):
    """A network on a whole scan, which the `triton` backend replays as a CUDA graph."""

    engine: GraphEngine | None = None

    def forward(self, points: Tensor, threshold: Tensor, ops: Backend) -> list[Tensor]:
        """The `ForwardPass`: from (N, 5) `points` and a scalar score `threshold` to outputs."""
        raise NotImplementedError

    def capture_graphs(self, threshold: float = 0.0) -> None:
        """Capture every bucket, and keep them if a replay equals the eager result."""
        if self.device.type != "cuda" or self.backend.name != "triton":
            return
        from pt3_perception.ops.gpu.engine import GraphEngine

        try:
            with self.inference_context():
                engine = GraphEngine(self.forward, cast("TritonBackend", self.backend), self.device)
                engine.check_replay(threshold)
        except Exception as error:  # noqa: BLE001 (a compiler or a driver may raise anything)
            report_fallback(f"CUDA graphs failed on {self.device}, so scans run slower: {error}")
            self.description += "; no CUDA graphs, which failed"
        else:
            self.engine = engine

    def submit_points(
        self, points: Array, threshold: float = 0.0, uploads: Uploads | None = None
    ) -> Callable[[], list[Array]]:
        """Return a function that returns the outputs of `forward`. An idle GPU starts now.

        A busy GPU starts when that function is called, so that scans which a node drops never
        queue. `uploads` lets several networks share one copy of `points` on the GPU.
        """
        engine, upload_cache, pending = self.engine, {} if uploads is None else uploads, None
        if engine and engine.is_idle:
            with self.inference_context():
                pending = engine.submit(points, threshold, upload_cache)

        def get_outputs() -> list[Array]:
            with self.inference_context():
                if engine:
                    outputs = (pending or engine.submit(points, threshold, upload_cache))()
                else:
                    outputs = run_eagerly(
                        self.forward, self.backend, self.device, points, threshold
                    )
            if not all(np.isfinite(output).all() for output in outputs if output.dtype.kind == "f"):
                raise InputError(
                    f"the {self.metadata.role}'s outputs overflowed in {self.backend.precision}: "
                    "check the scan's units and the weights, or set `precision` to float32"
                )
            return outputs

        return get_outputs


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """cuDNN rounds float32 operands by default. From torch 2.9, reading the old flag can raise."""
    cudnn = torch.backends.cudnn
    owner, name, value = (
        (cudnn.conv, "fp32_precision", "ieee")
        if hasattr(cudnn, "conv")
        else (cudnn, "allow_tf32", False)
    )
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)
