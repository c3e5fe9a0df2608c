"""Labeled points, tracked boxes and a pose in a map, from any LiDAR."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pt3_perception.core.context import Context, GnssFix, ImuSamples
    from pt3_perception.core.errors import InputError
    from pt3_perception.core.pose_results import Fit, Fix
    from pt3_perception.core.results import Boxes, Labels, Result
    from pt3_perception.core.scan import Scan
    from pt3_perception.core.terrain import Terrain
    from pt3_perception.io.recording import read_scans
    from pt3_perception.io.results.stored_results import read_run
    from pt3_perception.localization.localizer import Localizer
    from pt3_perception.localization.registration.registrar import Registrar
    from pt3_perception.ops.shape_voxelization import Shape
    from pt3_perception.perception.detector import Detector
    from pt3_perception.perception.segmenter import Segmenter
    from pt3_perception.perception.tracker import Tracker
    from pt3_perception.runtime.pipeline import Pipeline
    from pt3_perception.runtime.recordings import read_recording
    from pt3_perception.single_object.object_networks import (
        Classifier,
        NormalEstimator,
        PartSegmenter,
    )
    from pt3_perception.single_object.shape_model import ShapeModel
    from pt3_perception.terrain.analyzer import TerrainAnalyzer

__version__ = "0.1.0"
__all__ = [
    "Boxes",
    "Classifier",
    "Context",
    "Detector",
    "Fit",
    "Fix",
    "GnssFix",
    "ImuSamples",
    "InputError",
    "Labels",
    "Localizer",
    "NormalEstimator",
    "PartSegmenter",
    "Pipeline",
    "Registrar",
    "Result",
    "Scan",
    "Segmenter",
    "Shape",
    "ShapeModel",
    "Terrain",
    "TerrainAnalyzer",
    "Tracker",
    "read_recording",
    "read_run",
    "read_scans",
]
_MODULE_BY_NAME = {
    "Detector": "perception.detector",
    "InputError": "core.errors",
    "Localizer": "localization.localizer",
    "Pipeline": "runtime.pipeline",
    "Registrar": "localization.registration.registrar",
    "Scan": "core.scan",
    "Segmenter": "perception.segmenter",
    "Shape": "ops.shape_voxelization",
    "ShapeModel": "single_object.shape_model",
    "Terrain": "core.terrain",
    "TerrainAnalyzer": "terrain.analyzer",
    "Tracker": "perception.tracker",
    "read_recording": "runtime.recordings",
    "read_run": "io.results.stored_results",
    "read_scans": "io.recording",
    **dict.fromkeys(
        ("Classifier", "NormalEstimator", "PartSegmenter"), "single_object.object_networks"
    ),
    **dict.fromkeys(("Boxes", "Labels", "Result"), "core.results"),
    **dict.fromkeys(("Context", "GnssFix", "ImuSamples"), "core.context"),
    **dict.fromkeys(("Fit", "Fix"), "core.pose_results"),
}


def __getattr__(name: str) -> object:
    """Import lazily, so that `pt3 --help` and the file readers do not import torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
