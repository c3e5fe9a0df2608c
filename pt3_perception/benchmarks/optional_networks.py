"""The times of PCT, ViT with RangeViT, and the Octree Transformer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from pt3_perception.benchmarks.timing import (
    OWN_CASE,
    Benchmark,
    BenchmarkCase,
    ResultRow,
    make_timing_row,
)
from pt3_perception.core.scan import Scan
from pt3_perception.models.vit.importer import load_vit
from pt3_perception.models.weights.hub import DINOV2
from pt3_perception.ops.backend_selection import choose_backend
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.segmenter import Segmenter
from pt3_perception.single_object.object_extraction import extract_clusters
from pt3_perception.single_object.object_networks import Classifier, NormalEstimator, PartSegmenter
from pt3_perception.single_object.shape_model import ShapeModel
from pt3_perception.terrain.leveling import normalize_scan

_MAX_OBJECT_COUNT, _SHAPE_COUNT = 20, 3
_Functions = dict[str, Callable[[Any], object]]


def benchmark_optional_networks(
    scans: Sequence[Scan], benchmark: Benchmark
) -> Iterator[tuple[str, ResultRow]]:
    """With torch's current thread count. The objects are clusters of the first scan."""
    device, thread_count = str(benchmark.device), torch.get_num_threads()

    def time_functions(functions: _Functions, inputs: Sequence[Any]) -> ResultRow:
        cases = {name: BenchmarkCase(run, thread_count) for name, run in functions.items()}
        return benchmark.measure_milliseconds(cases, inputs)

    points = normalize_scan(scans[0]).points
    clusters = [points[indices, :3] for indices in extract_clusters(points)]
    objects = clusters[:_MAX_OBJECT_COUNT] or [points[:200, :3]]
    classifier = Classifier.load(device=device)
    object_networks: _Functions = {
        "classifier": classifier,
        "parts": partial(PartSegmenter.load(device=device), category="car"),
        "normals": NormalEstimator.load(device=device),
    }
    times = time_functions(object_networks, objects)
    batch_time = time_functions({"batch": classifier.predict_probabilities}, [objects])["batch"]
    times["classifier, in a batch"] = batch_time / len(objects)
    yield "PCT, per object", make_timing_row(times)

    scan_networks: _Functions = {
        "detector": Detector.load(device=device, second_stage="off"),
        "with the second stage": Detector.load(device=device, second_stage="default"),
        "PTv3": Segmenter.load(device=device),
        "RangeViT": Segmenter.load("rangevit", device=device),
    }
    yield "per scan", make_timing_row(time_functions(scan_networks, scans))

    ops = choose_backend("auto", benchmark.device, low_precision=True)
    encoders: _Functions = {OWN_CASE: partial(load_vit(DINOV2).to(device), ops=ops)}
    if find_spec("transformers"):
        from transformers import AutoModel

        encoders["transformers"] = AutoModel.from_pretrained(DINOV2).to(benchmark.device)
    images = [torch.rand(1, 3, 224, 224, device=device)] * 3
    yield "DINOv2-S, per image", make_timing_row(time_functions(encoders, images), ["transformers"])

    model = ShapeModel.load()
    generate = partial(model.generate, model.metadata.classes[0])
    times = time_functions({"generate": generate}, range(_SHAPE_COUNT))
    coarse_shapes = [generate(seed).coarsened(16) for seed in range(_SHAPE_COUNT)]
    times |= time_functions({"upsample": model.upsample}, coarse_shapes)
    yield "per shape", make_timing_row(times)
